"""Lets a compiled graph call ordinary Python, through one opaque operation and with no break.

Such a function is here called a *job*, which has nothing to do with a rank's jobs. The graph knows
it only by its name. The function behind the name may change with every call, and that causes no
recompilation.
"""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..base.torch_private import disable_dynamo_lazily

Jobs = Mapping[str, Callable[..., Any]]

_SCHEMA = (
    "(str job, Tensor[] tensors, SymInt[] shape, str constants, Tensor(a!) sequencer) -> Tensor"
)
_active_jobs: ContextVar[Jobs] = ContextVar("jobs")
_parse_constants = cache(ast.literal_eval)


@contextmanager
def serving(jobs: Jobs) -> Iterator[None]:
    """Let graphs call these jobs, and those that are added to the mapping meanwhile."""
    token = _active_jobs.set(jobs)
    try:
        yield
    finally:
        _active_jobs.reset(token)


def _run_job(
    job: str, tensors: Sequence[Tensor], shape: Sequence[int], constants: str, sequencer: Tensor
) -> Tensor:
    result: Tensor = _active_jobs.get()[job](*tensors, **_parse_constants(constants))
    return result.to(tensors[0].dtype).contiguous()


def _fake_result(
    job: str, tensors: Sequence[Tensor], shape: Sequence[int], constants: str, sequencer: Tensor
) -> Tensor:
    return tensors[0].new_empty(shape)


@cache
def register_operation() -> object:
    """Register the operation with torch, once. That takes a fifth of a second, so not on import."""
    operation = torch.library.custom_op(
        "blockstride::outside", _run_job, mutates_args=["sequencer"], schema=_SCHEMA
    )
    operation.register_fake(_fake_result)
    return operation


@dataclass(frozen=True)
class GraphExit:
    """Calls a job from within a graph."""

    job: str
    sequencer: Tensor
    """A dummy that every exit claims to change. That keeps the exits in order, as collectives must
    be, and keeps CUDA graphs away."""

    def __call__(self, tensors: Sequence[Tensor], shape: Sequence[int], **constants: Any) -> Tensor:
        """Return `job(*tensors, **constants)`, in the first tensor's dtype.

        The result must have this `shape`, and the constants must be Python literals.
        """
        items = "".join([f"{name!r}: {value!r}, " for name, value in constants.items()])
        result: Tensor = torch.ops.blockstride.outside(
            self.job, tensors, shape, f"{{{items}}}", self.sequencer
        )
        return result


@disable_dynamo_lazily
def call_between_graphs(job: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a job whose arguments no `GraphExit` can take. That breaks the graph."""
    return _active_jobs.get()[job](*args, **kwargs)
