"""The state of one pass through a scheduler's steps, with a run for each denoiser that it calls."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from ...core.base.notices import Report
from ...core.base.torch_private import COMPILED_CALL_IMPL
from ...core.policy.presets import ACCELERATE
from .arguments import first_tensor
from .clock import Clock
from .denoiser import Denoiser
from .forecasting import Forecasting
from .model_lookup import compiled_blocks


class SamplingLoop:
    """One sampling loop. A pipeline with two experts has two denoisers in it."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.denoisers: dict[str, Denoiser] = {}
        """By the pipeline's name for the model, in the order of their first calls."""
        self._report_names: dict[str, list[str]] = {}
        self._forecasting: Forecasting | None = None
        self._start_time = time.perf_counter()
        self._last_call_time = self._start_time

    @property
    def seconds(self) -> float:
        """The time from the start of the first model call to the end of the latest."""
        return self._last_call_time - self._start_time

    @property
    def is_finished(self) -> bool:
        """Whether the scheduler has made its last step."""
        scheduler = self.clock.scheduler
        if not scheduler:
            return False
        steps_done = getattr(scheduler, "step_index", None) or 0
        return steps_done >= len(scheduler.timesteps)

    def add_denoiser(self, name: str, denoiser: Denoiser, report_names: list[str]) -> None:
        self.denoisers[name] = denoiser
        self._report_names[name] = report_names
        if any(optimization.predicts for optimization in denoiser.run.optimizations.values()):
            self._forecasting = Forecasting(denoiser.run, self.clock.scheduler)

    def denoise(
        self,
        name: str,
        model: nn.Module,
        stock_call: Callable[[], Any],
        kwargs: Mapping[str, Any],
        context: str | None,
        sigma: float,
    ) -> Any:
        """Make one call of a denoiser, unless its step is forecast.

        `stock_call` makes it just as the pipeline did, and `kwargs` has all its arguments by name.
        `context` is the pipeline's name for the call, such as `cond`.
        """
        compute = partial(
            self._compute, self.denoisers[name], model, stock_call, kwargs, context, sigma
        )
        key = context, first_tensor(kwargs).shape
        if self._forecasting:
            return self._forecasting.call(sigma, name, key, compute)
        return compute()

    def step(self, stock_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make the scheduler's step, which ends an evaluation of the denoisers."""
        if self._forecasting:
            result = self._forecasting.step(stock_step, *args, **kwargs)
        else:
            result = stock_step(*args, **kwargs)
        for denoiser in self.denoisers.values():
            denoiser.run.numbering.end_evaluation()
        return result

    def reports(self) -> Iterator[tuple[str, Report]]:
        """Yield each report with its name. Those of a later expert also name the model."""
        for index, (model_name, denoiser) in enumerate(self.denoisers.items()):
            for name in self._report_names[model_name]:
                full_name = name if index == 0 else f"{name} of {model_name}"
                report = denoiser.run.summary(name)
                if name == ACCELERATE:
                    report.figures["next_step"] = denoiser.run.next_step()
                yield full_name, report

    def _compute(
        self,
        denoiser: Denoiser,
        model: nn.Module,
        stock_call: Callable[[], Any],
        kwargs: Mapping[str, Any],
        context: str | None,
        sigma: float,
    ) -> Any:
        if denoiser.is_direct:
            output = denoiser.run.timed(stock_call)
        else:
            with ExitStack() as stack:
                for block in compiled_blocks(model):  # their graphs would hold our hooks
                    compiled_call = vars(block).pop(COMPILED_CALL_IMPL)
                    stack.callback(vars(block).update, {COMPILED_CALL_IMPL: compiled_call})
                output = denoiser.call(kwargs, context, sigma)
        self._last_call_time = time.perf_counter()
        return output
