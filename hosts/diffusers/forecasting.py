"""Lets a technique predict at the scheduler's step, where the guided prediction is known."""

import inspect
import math
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from ...core.session.run import Run


class Forecasting:
    """For one call of a pipeline. In a skipped step the model's calls return their last outputs, which go unused."""

    def __init__(self, run: Run, scheduler: Any) -> None:
        self._run, self._predicts = run, scheduler.config.get("prediction_type")
        self._scaled = (
            float(getattr(scheduler, "init_noise_sigma", 1)) == 1 and not run.host.workload.flow
        )
        self._outputs: dict[Hashable, Any] = {}
        self._now: tuple[float, Hashable] | None = None

    def call(self, sigma: float, model: Hashable, key: Hashable, compute: Callable[[], Any]) -> Any:
        self._now = sigma, model
        skipped = any(
            optimization.will_forecast(sigma, model)
            for optimization in self._run.optimizations.values()
        )
        if not (skipped and (model, key) in self._outputs):
            self._outputs[model, key] = compute()
        return self._outputs[model, key]

    def step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Around the scheduler's step."""
        bound, now, self._now = inspect.signature(stock).bind(*args, **kwargs), self._now, None
        if now is None:
            return stock(*args, **kwargs)
        (sigma, model), output, x = (
            now,
            bound.arguments["model_output"],
            bound.arguments["sample"].float(),
        )
        if output.shape != x.shape or not sigma:
            return stock(*args, **kwargs)
        norm, computed = math.hypot(1, sigma), list[Tensor]()
        x, kinds = (
            x * norm if self._scaled else x,
            {"v_prediction": (norm**-2, -sigma / norm), "sample": (0.0, 1.0)},
        )
        kept, weight = kinds.get(self._predicts, (1.0, -sigma))

        def denoised(*where: Any) -> Tensor:
            computed.append((kept * x + weight * output.float())[None])
            return computed[0]

        result = self._run.predict(x, sigma, model, denoised)
        if not computed or result is not computed[0]:
            bound.arguments["model_output"] = ((result[0] - kept * x) / weight).to(output.dtype)
        return stock(*bound.args, **bound.kwargs)
