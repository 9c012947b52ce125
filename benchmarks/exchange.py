"""The exchange between two ranks: by shared memory, by gloo, and beside a plain copy of as many
bytes.
"""

import os
import statistics
import time
from contextlib import ExitStack, closing
from typing import Any
from unittest import mock

import torch

from ..core.comm import cards
from ..core.comm.mesh import Members
from ..core.workers.pool import Pool
from ..core.workers.rank import Rank
from ..core.workers.worker import members
from .cases import Case, Subject, Way
from .measures import Round

_BYTES = 64 << 20
_REPEATS = 40
_WARM_UP_REPEATS = 2


def cases(devices: str) -> dict[str, Case]:
    subject = Subject("64 MB each way at once", "", lambda path: None, ())
    return {
        "exchange": Case("exchange", subject, {"shared memory": Way({"devices": devices}, 2.0)})
    }


def _timed(rank: Rank, model_group: Members, copying: bool) -> float:
    """Time an exchange or a copy into memory already in use, as a GPU's allocator gives it."""
    group = rank.group(model_group)
    if "parcels" not in rank.kept:
        rank.kept["parcels"] = torch.ones(2, _BYTES, dtype=torch.uint8, device=rank.device)
    sent, received = rank.kept["parcels"]
    peer = 1 - group.rank
    group.sum(torch.ones(1, device=rank.device)).item()
    start = time.perf_counter()
    if copying:
        received.copy_(sent)
    else:
        for wait in (group._start_receive(received, peer), group.send(sent, peer)):
            wait()
    cards.synchronize(rank.device)
    return time.perf_counter() - start


def exchange(case: Case, servers: Any) -> Round:
    """Time shared memory, gloo and a plain copy, taking turns."""
    with ExitStack() as stack:
        ways = {}
        for name in ("shared", "gloo"):
            with mock.patch.dict(os.environ, BLOCKSTRIDE_EXCHANGE=name):
                pool = stack.enter_context(closing(Pool(lambda: (cards.__name__, None))))
                workers = pool.start(case.ways["shared memory"].node["devices"].split(","))
            pool.join(workers, [workers], lambda: None)
            ways[name] = pool, dict.fromkeys(workers, (_timed, members(workers), False))
        ways["copy"] = pool, dict.fromkeys(workers, (_timed, members(workers), True))

        milliseconds: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(_REPEATS):
            for name, (pool, jobs) in ways.items():
                slowest_rank_seconds = max(pool.call(jobs, lambda: None))
                milliseconds[name].append(1000 * slowest_rank_seconds)

    shared = statistics.median(milliseconds["shared"][_WARM_UP_REPEATS:])
    gloo = statistics.median(milliseconds["gloo"][_WARM_UP_REPEATS:])
    copy = statistics.median(milliseconds["copy"][_WARM_UP_REPEATS:])
    figures = {
        "milliseconds": shared,
        "times as fast as gloo": gloo / shared,
        "plain copies": shared / copy,
    }
    return {
        "gloo": {"milliseconds": gloo},
        "plain copy": {"milliseconds": copy},
        "shared memory": figures,
    }
