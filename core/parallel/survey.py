"""Measures devices and the links between them. These are jobs for ranks, and take about a second each."""

import math
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

from ..workers.pool import Poll
from ..workers.rank import Members, Rank
from ..workers.worker import members
from .cards import wait_for
from .planner import Card, Link, Machine

_SECONDS = 0.3
_PARCEL = 16 << 20


def _timed(work: Callable[[], Any], device: torch.device, repeats: int) -> float:
    """The seconds that `work` takes, by the median of some rounds, after one to warm up."""
    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        wait_for(device)
        rounds.append((time.perf_counter() - start) / repeats)
    return sorted(rounds[1:])[2]


def flops(rank: Rank, dtype: torch.dtype, threads: int = 0) -> float:
    """`threads` stands in for the rank's own share of the host's."""
    side, usual = 768 if rank.device.type == "cpu" else 4096, torch.get_num_threads()
    matrix = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(rank.device, dtype)
    torch.set_num_threads(threads or usual)
    once = _timed(lambda: matrix @ matrix, rank.device, 1)
    seconds = _timed(lambda: matrix @ matrix, rank.device, math.ceil(_SECONDS / 6 / once))
    torch.set_num_threads(usual)
    return 2 * side**3 / seconds


def upload(rank: Rank) -> float:
    """On a CPU the weights are already where they are used."""
    if rank.device.type == "cpu":
        return 1e15
    parcel = torch.zeros(4 * _PARCEL, dtype=torch.uint8, pin_memory=True)
    return len(parcel) / _timed(lambda: parcel.to(rank.device, non_blocking=True), rank.device, 2)


def link(rank: Rank, pair: Members) -> Link:
    group = rank.group(pair)

    def swap(size: int, repeats: int) -> float:
        parcel, sizes = torch.zeros(size, dtype=torch.uint8, device=rank.device), [size, size]
        sizes[group.rank] = 0
        return _timed(lambda: group.exchange(parcel, sizes, sizes)(), rank.device, repeats)

    return Link(_PARCEL / swap(_PARCEL, 1), swap(64, 10))


def machine(
    pool: Any, poll: Poll, devices: Sequence[str], dtype: torch.dtype, memory: Callable[[str], float]
) -> Machine:
    workers = pool.start(devices, poll)
    pairs = list(pairwise(workers))
    pool.join(workers, pairs, poll)
    together = pool.call(dict.fromkeys(workers, (flops, dtype)), poll)
    alone, uploads = {}, {}
    for device, worker in {worker.device: worker for worker in workers}.items():
        (alone[device],) = pool.call({worker: (flops, dtype, 0 if worker.seat else torch.get_num_threads())}, poll)
        (uploads[device],) = pool.call({worker: (upload,)}, poll)
    cards = (Card(d, memory(d), alone[d], own, uploads[d]) for d, own in zip(devices, together, strict=True))
    links = (pool.call(dict.fromkeys(pair, (link, members(pair))), poll)[0] for pair in pairs)
    return Machine(tuple(cards), tuple(links))
