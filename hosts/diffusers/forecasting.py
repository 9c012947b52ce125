"""Lets a step cache forecast at the scheduler's step, where the guided prediction is known."""

import inspect
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from ...core.session.run import Run
from .clock import Scheduler


class _Evaluation(NamedTuple):
    """The denoiser evaluation that the scheduler's next step belongs to."""

    sigma: float
    model: Hashable


class Forecasting:
    """Skips steps in one call of a pipeline.

    In a skipped step the model's calls return their last outputs. Those go unused, since the
    scheduler gets the forecast in place of what the pipeline makes of them.
    """

    def __init__(self, run: Run, scheduler: Scheduler) -> None:
        self._run = run
        self._prediction_type = scheduler.config.get("prediction_type")
        starts_at_unit_variance = float(getattr(scheduler, "init_noise_sigma", 1)) == 1
        self._is_variance_preserving = starts_at_unit_variance and not run.host.workload.flow
        self._last_outputs: dict[Hashable, Any] = {}
        self._evaluation: _Evaluation | None = None

    def call(self, sigma: float, model: Hashable, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, or in a skipped step the last output of the call with this `key`."""
        self._evaluation = _Evaluation(sigma, model)
        is_skipped = any(
            optimization.will_forecast(sigma, model)
            for optimization in self._run.optimizations.values()
        )
        if not is_skipped or (model, key) not in self._last_outputs:
            self._last_outputs[model, key] = compute()
        return self._last_outputs[model, key]

    def step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Take the scheduler's step, with the forecast as the model's output if there is one."""
        bound = inspect.signature(original).bind(*args, **kwargs)
        evaluation = self._evaluation
        self._evaluation = None
        if evaluation is None:
            return original(*args, **kwargs)

        sigma = evaluation.sigma
        output = bound.arguments["model_output"]
        x = bound.arguments["sample"].float()
        if output.shape != x.shape or not sigma:
            return original(*args, **kwargs)
        if self._is_variance_preserving:  # the caches expect `denoised + sigma * noise`
            x = x * math.hypot(1, sigma)
        x_weight, output_weight = self._denoising_weights(sigma)

        computed: list[Tensor] = []

        def denoise(*_: Any) -> Tensor:
            """Return the denoised latent as `[1, *x.shape]`, since guidance has left one branch."""
            computed.append((x_weight * x + output_weight * output.float())[None])
            return computed[0]

        denoised = self._run.predict(x, sigma, evaluation.model, denoise)
        if not computed or denoised is not computed[0]:
            forecast = (denoised[0] - x_weight * x) / output_weight
            bound.arguments["model_output"] = forecast.to(output.dtype)
        return original(*bound.args, **bound.kwargs)

    def _denoising_weights(self, sigma: float) -> tuple[float, float]:
        """Return `a` and `b` such that the denoised latent is `a * x + b * model_output`."""
        if self._prediction_type == "v_prediction":
            norm = math.hypot(1, sigma)
            return norm**-2, -sigma / norm
        if self._prediction_type == "sample":
            return 0.0, 1.0
        return 1.0, -sigma
