"""Records a plain run for Tune Cache, in a cache's place."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...base.notices import Report
from ...base.schedule import Schedule
from ...comm.layout import Layout
from ...runtime.optimization import Optimization, Predict
from ...runtime.workload import Workload
from .search import Tracks, sample_of
from .stepping import Stepping
from .velocity import velocity


@dataclass
class Tape:
    workload: Any = None
    seen: dict[int, list[list[Tensor]]] = field(default_factory=dict)
    is_like_euler = True
    """Whether the sampler has behaved so that Auto Cache will correct its skipped steps."""

    def tracks(self) -> Tracks:
        if not self.seen:
            raise ValueError(
                "The sampler made no prediction that Auto Cache could forecast, so nothing can be tuned."
            )
        steps = [
            self.seen[min(self.seen, key=lambda at: abs(at - step))]
            for step in range(self.workload.setup.steps)
        ]
        velocities, pictures = (
            list(map(torch.stack, zip(*kind, strict=True))) for kind in zip(*steps, strict=True)
        )
        if not all(track.isfinite().all() for track in pictures):
            raise ValueError(
                "The plain run gives NaN or infinite values, so there is nothing to tune for."
            )
        return Tracks(velocities, pictures, self.is_like_euler)


class Recording(Optimization):
    name, predicts = "cache", True

    def __init__(self, settings: Tape, workload: Workload) -> None:
        settings.workload = workload
        self._tape = settings
        self._schedule = Schedule(workload.setup.sigmas)
        self._stepping = Stepping(workload.setup.sigmas, workload.latent_rounding, workload.mask)

    def predict(self, x: Tensor, sigma: float, regime: Hashable, model: Predict) -> Tensor:
        workload = self._tape.workload
        self._stepping.measure(x, self._schedule.position(sigma))
        denoised = model(x, sigma)
        self._stepping.remember(x, denoised[0])
        self._tape.is_like_euler = self._stepping.is_like_euler
        if sigma > 0 and (step := self._schedule.step(sigma)) not in self._tape.seen:
            values = velocity(x, denoised[0], sigma, workload.flow), denoised[0]
            self._tape.seen[step] = [sample_of(value, workload.streams) for value in values]
        return denoised

    def summary(self, layout: Layout, all_stats: Sequence[Any]) -> Report:
        return Report(f"recorded {len(self._tape.seen)} steps", [], {})
