"""Runners: the halves of optimizations that live beside the model, in this process or on a rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from ..attention.trial import KernelSpeeds
from ..comm.mesh import GroupMember
from ..models.block_lists import blocks_of
from ..models.spec import ModelSpec
from .adapter import Adapter, ForwardPass
from .null_mesh import NULL_RANK

Proceed = Callable[[ForwardPass], Any]
"""Makes a pass through the remaining runners and the model, and returns the model's output."""


class RunnerContext:
    """What a runner is given when it is made. All runners of one process share it for one run."""

    def __init__(
        self,
        adapter: Adapter,
        spec: ModelSpec | None,
        device: torch.device,
        kernel_speeds: Mapping[str, str],
        rank: GroupMember = NULL_RANK,
    ) -> None:
        self.adapter = adapter
        self.model = adapter.model
        self.spec = spec
        self.device = device
        self.rank = rank
        """Forms groups, for a runner that must talk to other ranks."""
        self.kernel_speeds: KernelSpeeds = dict(kernel_speeds)
        """The stored timings of attention kernels. What runners add is stored after the run."""
        self.uncompiled: set[nn.Module] = set()
        """The modules that runners wrap, and that must therefore stay outside a compiled graph."""

    @cached_property
    def inspected_blocks(self) -> list[nn.Module]:
        """The blocks as they are found without a spec, once the host's patches are on."""
        return blocks_of(self.model, None)


class OptimizationRunner(ABC):
    """An optimization's half in a process that runs the model. It holds any stored tensors."""

    stats: Any = None
    """What it has to tell its `Optimization`, which gets this after each call."""

    @abstractmethod
    def around(self, call_args: Any, forward_pass: ForwardPass, proceed: Proceed, /) -> Any:
        """Make one pass by calling `proceed`, and return the model's output.

        `call_args` is what `Optimization.call_args` returned for this call.
        """


MakeRunner = Callable[[RunnerContext], OptimizationRunner]


def make_runners(
    factories: Mapping[str, MakeRunner], context: RunnerContext
) -> dict[str, OptimizationRunner]:
    """Return a runner for each optimization's name, in the same order."""
    return {name: make_runner(context) for name, make_runner in factories.items()}


def chain_runners(
    runners: Mapping[str, OptimizationRunner], call_args: Mapping[str, Any], forward: Proceed
) -> Proceed:
    """Return `forward` inside the runners that `call_args` names. The first runner is outermost."""
    proceed = forward
    for name, runner in reversed(list(runners.items())):
        if name in call_args:
            proceed = partial(_enter_runner, runner, call_args[name], proceed)
    return proceed


def _enter_runner(
    runner: OptimizationRunner, call_args: Any, proceed: Proceed, forward_pass: ForwardPass
) -> Any:
    return runner.around(call_args, forward_pass, proceed)
