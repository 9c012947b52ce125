"""Calls the model in this process, inside the optimizations' runners."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..base.model_call import ModelCall
from .adapter import ForwardPass, PreparedCall
from .host import HostCall
from .optimization import Optimization
from .pass_hooks import install_hooks, route_attention_without_spec
from .runner import MakeRunner, RunnerContext, chain_runners, make_runners


class LocalExecutor:
    """The `Executor` for one process. It copies nothing, and never waits for the device."""

    def __init__(self, context: RunnerContext, runner_factories: Mapping[str, MakeRunner]) -> None:
        self._context = context
        self._runners = make_runners(runner_factories, context)
        self._stats: dict[str, Any] = {}
        self.kernel_speeds: dict[str, str] = {}

    def execute(
        self,
        calls: Sequence[HostCall],
        model_calls: Sequence[ModelCall | None],
        optimizations: Mapping[str, Optimization],
    ) -> list[Any]:
        """Make the calls one after another, and return the output of each."""
        return [
            self._call(call, model_call, optimizations)
            for call, model_call in zip(calls, model_calls, strict=True)
        ]

    def stats_of(self, name: str) -> list[Any]:
        """Return the latest stats of an optimization's runner, if it has been used."""
        return [self._stats[name]] if name in self._stats else []

    def end(self) -> None:
        """Free the runners and their tensors. The stats stay."""
        self._runners.clear()
        self._context.adapter.close()

    def _call(
        self,
        call: HostCall,
        model_call: ModelCall | None,
        optimizations: Mapping[str, Optimization],
    ) -> Any:
        call_args = {
            name: optimization.call_args(model_call)
            for name, optimization in optimizations.items()
            if model_call and optimization.make_runner
        }
        prepared = self._context.adapter.local_work(call.payload)
        proceed = chain_runners(self._runners, call_args, partial(self._forward, prepared))
        output = proceed(ForwardPass(constraints=call.constraints, spec=self._context.spec))

        if model_call:
            for name in call_args:
                self._stats[name] = self._runners[name].stats
                optimizations[name].done(model_call, self._stats[name])
        self.kernel_speeds |= self._context.kernel_speeds
        return output

    def _forward(self, prepared: PreparedCall, forward_pass: ForwardPass) -> Any:
        """Run the model's own forward, with the hooks that the runners have asked for."""
        with ExitStack() as stack:
            hooks = [*forward_pass.hooks, *prepared.inside(stack, forward_pass)]
            route_attention_without_spec(stack, self._context, forward_pass)
            install_hooks(stack, self._context.model, forward_pass, hooks)
            return prepared.function(*prepared.args, **prepared.kwargs)
