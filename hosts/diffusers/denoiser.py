"""Passes a denoiser's calls to its run. Under `cfg`, the positive's waits for the negative's."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...core.base.model_call import NEGATIVE, POSITIVE, Constraints
from ...core.base.torch_private import tree_leaves, tree_map_only
from ...core.patches import foreign
from ...core.patches.state import is_value
from ...core.runtime.host import HostCall
from ...core.session.run import Run
from .batch import samples_in
from .specs import fills_its_store
from .workload import SIDES, DiffusersWorkload

_STORE = "kv_cache"
_fillings: WeakKeyDictionary[Any, HostCall] = WeakKeyDictionary()
"""For each store, the call that filled it on ranks. It may be of an earlier run."""


class _Later(Tensor):
    """The positive's result, while its call waits. Any use of it makes the call at once."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(
            _Later, lambda later: vars(later)["value"](), (args, kwargs or {})
        )
        return func(*args, **kwargs)


@dataclass(eq=False)
class _Waiting:
    call: HostCall
    output: Any = None


def _state_in(kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the objects among a call's arguments that the call might change."""
    return [
        leaf
        for leaf in tree_leaves(dict(kwargs))
        if not (isinstance(leaf, Tensor | type) or is_value(leaf))
    ]


def _containers_in(kwargs: Mapping[str, Any]) -> list[Any]:
    """Return what a program hands its own processors, as in `attention_kwargs`. The model copies only that dict."""
    given = (
        options.values()
        for name, options in kwargs.items()
        if name.endswith("attention_kwargs") and options
    )
    return [
        value for values in given for value in values if isinstance(value, dict | list | Tensor)
    ]


class Denoiser:
    def __init__(self, run: Run, workload: DiffusersWorkload) -> None:
        self.run, self._workload = run, workload
        self._waiting: _Waiting | None = None
        self._has_run = False
        self.is_direct = run.leaves_calls_alone
        """Whether the model is to be called just as the pipeline called it."""

    def call(self, kwargs: Mapping[str, Any], context: str | None, sigma: float) -> Any:
        """A side keeps to its half of the teams. A batch of both is shared among all."""
        side, label = (
            self._workload.guided and SIDES.get(context or ""),
            self._workload.label(kwargs, context, sigma),
        )
        state = _state_in(kwargs)
        store = kwargs.get(_STORE) if "kv_cache_mode" in kwargs else None
        held = [*state, *_containers_in(kwargs)]
        state = [value for value in state if value is not store]
        has_code = any(callable(value) and foreign.is_undeclared(value) for value in state)
        constraints = Constraints(foreign.name_of(state[0]) if state else "", tokens=has_code)
        cfg_group = (side[0], 2) if side else (0, 1)
        call = HostCall(kwargs, label, constraints, samples_in(kwargs), cfg_group, kwargs, held)
        call = call if store is None else self._with_store(call, store)
        waiting, self._waiting = self._waiting, None
        if waiting and side == NEGATIVE and not (state or self.run.has_changes()):
            waiting.output, output = self.run.call([waiting.call, call])
            return output
        if waiting:
            (waiting.output,) = self.run.call([waiting.call], updates=False)
        if (
            side == POSITIVE
            and kwargs.get("return_dict") is False
            and not state
            and self._may_wait()
        ):
            kept = tree_map_only(
                Tensor, Tensor.clone, dict(kwargs)
            )  # the pipeline goes on, and may change them
            self._waiting, later = (
                _Waiting(call._replace(payload=kept, arguments=kept)),
                torch.empty(0).as_subclass(_Later),
            )
            vars(later)["value"] = partial(self._result, self._waiting)
            return (later,)
        self._has_run = True
        return self.run.call([call])[0]

    def _with_store(self, call: HostCall, store: Any) -> HostCall:
        """Ranks fill their own copies of it, and the pipeline's stays empty."""
        if fills_its_store(call.payload):
            _fillings.pop(store, None)
            call = call._replace(store=object())
            if self.run.placement.layout.size() > 1:
                _fillings[store] = call._replace(
                    payload={**call.payload, _STORE: None}, arguments={}, patches=()
                )
            return call
        if (filling := _fillings.get(store)) is None:
            return call
        kwargs = {**filling.payload, _STORE: store}
        return call._replace(
            store=filling.store,
            filling=filling._replace(payload=kwargs, arguments=kwargs, patches=call.patches),
        )

    def _may_wait(self) -> bool:
        """The ranks get the model as it is now. Under a hook, the first call shows whether that keeps state."""
        if self.run.placement.layout.cfg > 1:
            self.run.update()
        state_sync = self.run.host.state_sync
        return self.run.placement.layout.cfg > 1 and (
            self._has_run or not (state_sync and state_sync.code)
        )

    def _result(self, waiting: _Waiting) -> Any:
        if self._waiting is waiting:
            self._waiting = None
            (waiting.output,) = self.run.call([waiting.call], updates=False)
        return waiting.output[0]
