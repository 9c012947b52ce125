"""Passes a denoiser's calls to its run. Under `cfg`, the positive's waits for the negative's."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...core.run.call import NEGATIVE, POSITIVE
from ...core.run.host import HostCall
from ...core.run.run import Run
from .batch import samples_in
from .workload import SIDES, DiffusersWorkload


class _Later(Tensor):
    """The positive's result, while its call waits. Any use of it makes the call at once."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(_Later, lambda later: vars(later)["value"](), (args, kwargs or {}))
        return func(*args, **kwargs)


@dataclass(eq=False)
class _Waiting:
    call: HostCall
    output: Any = None


class Denoiser:
    def __init__(self, run: Run, workload: DiffusersWorkload) -> None:
        self.run, self._workload = run, workload
        self._waiting: _Waiting | None = None

    def call(self, kwargs: Mapping[str, Any], context: str | None, sigma: float) -> Any:
        """A side keeps to its half of the teams. A batch of both is shared among all."""
        side, label = self._workload.guided and SIDES.get(context or ""), self._workload.label(kwargs, context, sigma)
        call = HostCall(kwargs, label, samples=samples_in(kwargs), lane=(side[0], 2) if side else (0, 1))
        waiting, self._waiting = self._waiting, None
        if waiting and side == NEGATIVE:
            waiting.output, output = self.run.call([waiting.call, call])
            return output
        if waiting:
            (waiting.output,) = self.run.call([waiting.call])
        if side == POSITIVE and self.run.placement.layout.cfg > 1 and kwargs.get("return_dict") is False:
            self._waiting, later = _Waiting(call), torch.empty(0).as_subclass(_Later)
            vars(later)["value"] = partial(self._result, self._waiting)
            return (later,)
        return self.run.call([call])[0]

    def _result(self, waiting: _Waiting) -> Any:
        if self._waiting is waiting:
            self._waiting = None
            (waiting.output,) = self.run.call([waiting.call])
        return waiting.output[0]
