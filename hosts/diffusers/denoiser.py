"""Passes a denoiser's calls to its run.

A pipeline calls the model for one CFG branch after the other. To compute both at once under `cfg`,
the positive call is deferred until the negative one arrives.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...core.base.model_call import NEGATIVE, POSITIVE, Constraints
from ...core.base.torch_private import tree_leaves, tree_map_only
from ...core.patches import foreign
from ...core.patches.reachability import is_stateless
from ...core.runtime.host import HostCall
from ...core.session.run import Run
from .arguments import Arguments, fills_kv_cache
from .batch import samples_in
from .workload import CFG_BRANCHES, DiffusersWorkload

_KV_CACHE = "kv_cache"
_filling_calls: WeakKeyDictionary[Any, HostCall] = WeakKeyDictionary()
"""For each `kv_cache`, the call that filled it on ranks. That may have been in an earlier run."""


class _LazyResult(Tensor):
    """Stands for the result of a deferred call. Any use of it makes the call at once."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def resolve(lazy: "_LazyResult") -> Any:
            return vars(lazy)["resolve"]()

        args, kwargs = tree_map_only(_LazyResult, resolve, (args, kwargs or {}))
        return func(*args, **kwargs)


@dataclass(eq=False)
class _DeferredCall:
    """A positive branch's call, and its output once it has been made."""

    call: HostCall
    output: Any = None


def _mutable_objects(kwargs: Arguments) -> list[Any]:
    """Return the objects among a call's arguments that the call might change."""
    return [
        leaf
        for leaf in tree_leaves(dict(kwargs))
        if not (isinstance(leaf, Tensor | type) or is_stateless(leaf))
    ]


def _processor_containers(kwargs: Arguments) -> list[Any]:
    """Return the containers and tensors that a program hands its own attention processors.

    The model copies only `attention_kwargs` itself, so a processor can change what is in it.
    """
    containers: list[Any] = []
    for name, options in kwargs.items():
        if name.endswith("attention_kwargs") and options:
            values = options.values()
            containers.extend(value for value in values if isinstance(value, dict | list | Tensor))
    return containers


class Denoiser:
    """One transformer or UNet, for the length of one run."""

    def __init__(self, run: Run, workload: DiffusersWorkload) -> None:
        self.run = run
        self.is_direct = run.leaves_calls_alone
        """Whether the model is to be called just as the pipeline called it."""
        self._workload = workload
        self._deferred: _DeferredCall | None = None
        self._has_run = False

    def call(self, kwargs: Arguments, context: str | None, sigma: float) -> Any:
        """Return the model's output for a call that the pipeline has named `context`.

        Each CFG branch keeps to its half of the model groups. A batch of both is shared among all.
        """
        branch = CFG_BRANCHES.get(context or "") if self._workload.guided else None
        label = self._workload.label(kwargs, context, sigma)
        kv_cache = kwargs.get(_KV_CACHE) if "kv_cache_mode" in kwargs else None
        mutable_objects = _mutable_objects(kwargs)
        to_sync = [*mutable_objects, *_processor_containers(kwargs)]
        state = [value for value in mutable_objects if value is not kv_cache]

        has_code = any(callable(value) and foreign.is_undeclared(value) for value in state)
        constraints = Constraints(foreign.name_of(state[0]) if state else "", tokens=has_code)
        cfg_group = (branch[0], len(CFG_BRANCHES)) if branch else (0, 1)
        call = HostCall(kwargs, label, constraints, samples_in(kwargs), cfg_group, kwargs, to_sync)
        if kv_cache is not None:
            call = self._with_kv_cache(call, kv_cache)
        return self._submit(call, branch, has_state=bool(state))

    def _submit(self, call: HostCall, branch: tuple[int, ...] | None, has_state: bool) -> Any:
        """Make a call beside the deferred one, or defer it, or make it alone."""
        deferred = self._deferred
        self._deferred = None
        if deferred:
            if branch == NEGATIVE and not has_state and not self.run.has_changes():
                deferred.output, output = self.run.call([deferred.call, call])
                return output
            self._run_alone(deferred)

        returns_tuple = call.payload.get("return_dict") is False
        if branch == POSITIVE and returns_tuple and not has_state and self._prepare_to_defer():
            return (self._defer(call),)
        self._has_run = True
        (output,) = self.run.call([call])
        return output

    def _with_kv_cache(self, call: HostCall, kv_cache: Any) -> HostCall:
        """Return the call, tied to the ranks' copies of its `kv_cache`.

        Ranks fill their own copies, and the pipeline's stays empty.
        """
        if fills_kv_cache(call.payload):
            _filling_calls.pop(kv_cache, None)
            call = call._replace(store=object())
            if self.run.placement.layout.size() > 1:
                # The entry must not refer to its weak key, or neither would ever be freed.
                payload = {**call.payload, _KV_CACHE: None}
                _filling_calls[kv_cache] = call._replace(payload=payload, arguments={}, patches=())
            return call

        filling_call = _filling_calls.get(kv_cache)
        if filling_call is None:
            return call
        payload = {**filling_call.payload, _KV_CACHE: kv_cache}
        refill = filling_call._replace(payload=payload, arguments=payload, patches=call.patches)
        return call._replace(store=filling_call.store, filling=refill)

    def _prepare_to_defer(self) -> bool:
        """Give the ranks the model as it is now, and return whether a call may be deferred.

        Under a user's hook the first call may not, since it shows whether the hook keeps state.
        """
        if self.run.placement.layout.cfg <= 1:
            return False
        self.run.update()
        if self.run.placement.layout.cfg <= 1:  # the update may have placed the run anew
            return False
        state_sync = self.run.host.state_sync
        return self._has_run or not (state_sync and state_sync.code)

    def _defer(self, call: HostCall) -> _LazyResult:
        # The pipeline goes on, and may change the arguments in place.
        arguments = tree_map_only(Tensor, Tensor.clone, dict(call.payload))
        self._deferred = _DeferredCall(call._replace(payload=arguments, arguments=arguments))
        lazy = torch.empty(0).as_subclass(_LazyResult)
        vars(lazy)["resolve"] = partial(self._resolve, self._deferred)
        return lazy

    def _run_alone(self, deferred: _DeferredCall) -> None:
        """Make a deferred call on the model as it was when the pipeline asked for it."""
        (deferred.output,) = self.run.call([deferred.call], updates=False)

    def _resolve(self, deferred: _DeferredCall) -> Any:
        """Return a deferred call's prediction, making the call if it still waits."""
        if self._deferred is deferred:
            self._deferred = None
            self._run_alone(deferred)
        return deferred.output[0]
