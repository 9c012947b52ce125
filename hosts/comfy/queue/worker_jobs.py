"""The jobs by which ComfyUI's process reaches a worker.

A rank imports this file as it reads its first job, so the evaluator and ComfyUI's nodes are
imported only once the set-up has run.
"""

import gc
from collections.abc import Sequence
from typing import TYPE_CHECKING

from comfy import model_management

from ....core.workers.rank import Rank
from . import worker_setup

if TYPE_CHECKING:
    from .evaluation import Evaluation, Failure, Request
    from .evaluator import Evaluator
    from .packs import Pack

_KEY = "evaluator"


def set_up(rank: Rank, settings: worker_setup.WorkerSettings) -> None:
    """Make a rank ready for prompts."""
    worker_setup.set_up(rank, settings)
    from .evaluator import Evaluator

    if _KEY not in rank.kept:
        rank.kept[_KEY] = Evaluator(rank)
    _evaluator(rank).begin(settings)
    gc.freeze()  # the nodes stay for good, and each look through them takes half a second


def load_packs(rank: Rank, packs: "Sequence[Pack]") -> None:
    _evaluator(rank).load_packs(packs)


def evaluate(rank: Rank, request: "Request") -> "Evaluation | Failure":
    return _evaluator(rank).evaluate(request)


def unload(rank: Rank, frees_ram: bool) -> None:
    """Do as ComfyUI does when it is told to unload its models, or to free its memory."""
    model_management.unload_all_models()
    if frees_ram:
        _evaluator(rank).forget_outputs()
        gc.collect()
    model_management.soft_empty_cache()


def end(rank: Rank) -> None:
    """Leave the rank as the pool needs it for splitting."""
    unload(rank, frees_ram=True)
    _evaluator(rank).end()


def _evaluator(rank: Rank) -> "Evaluator":
    evaluator: Evaluator = rank.kept[_KEY]
    return evaluator
