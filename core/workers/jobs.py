"""What a job is, and the jobs by which a pool looks after its own ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..base.errors import ExchangeError
from ..comm.mesh import Members
from .rank import Rank
from .worker import Worker, members

Job = tuple[Any, ...]
"""A function and its arguments. A rank calls it with its `Rank` before those."""
Poll = Callable[[], None]
"""Is called again and again while the host waits. It raises to cancel."""
Groups = Sequence[Sequence[Worker]]
"""The workers of each group that will exchange data."""

_MAX_PROBLEM_LENGTH = 200


def groups_containing(worker: Worker, groups: Groups) -> list[Members]:
    """Return the members of each group that a worker shares with others."""
    return [members(group) for group in groups if worker in group and len(group) > 1]


def form_groups(rank: Rank, groups: list[Members], pipelines: list[Members]) -> str:
    """Form and test a rank's groups. Return what went wrong, or "" if nothing did."""
    try:
        for group in groups:
            rank.group(group)
        for group in pipelines:
            rank.group(group).connect_pairs()
    except ExchangeError as error:
        first_line, _, _ = str(error).strip().partition("\n")
        return first_line[:_MAX_PROBLEM_LENGTH] or "no reason was given"
    return ""


def set_threads(rank: Rank, threads: int | None) -> None:
    """Set the number of torch's CPU threads, unless it is None."""
    if threads and threads != torch.get_num_threads():
        torch.set_num_threads(threads)


def release_buffers(rank: Rank) -> None:
    """Give back a rank's cached tensors and its shared memory."""
    rank.tensor_cache.clear()
    rank.inbox.release()
    rank.outbox.release()
