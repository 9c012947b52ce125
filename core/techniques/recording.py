"""Records a plain run for Tune Cache, in a cache's place."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..cache.schedule import Schedule
from ..cache.search import sample_of
from ..cache.velocity import velocity
from ..parallel.layout import Layout
from ..run.technique import Predict, Summary, Technique
from ..run.workload import Workload


@dataclass
class Tape:
    workload: Any = None
    seen: dict[int, list[list[Tensor]]] = field(default_factory=dict)

    def tracks(self) -> tuple[list[Tensor], list[Tensor]]:
        """The velocities and the pictures, `[steps, numbers]` for each stream."""
        if not self.seen:
            raise ValueError("The sampler made no prediction that Auto Cache could forecast, so nothing can be tuned.")
        steps = [self.seen[min(self.seen, key=lambda at: abs(at - step))] for step in range(self.workload.setup.steps)]
        velocities, pictures = (list(map(torch.stack, zip(*kind, strict=True))) for kind in zip(*steps, strict=True))
        if not all(track.isfinite().all() for track in pictures):
            raise ValueError("The plain run gives NaN or infinite values, so there is nothing to tune for.")
        return velocities, pictures


class Recording(Technique):
    name, predicts = "cache", True

    def __init__(self, settings: Tape, workload: Workload) -> None:
        self._tape, self._schedule, settings.workload = settings, Schedule(workload.setup.sigmas), workload

    def predict(self, x: Tensor, sigma: float, regime: Hashable, model: Predict) -> Tensor:
        denoised, workload = model(x, sigma), self._tape.workload
        if sigma > 0 and (step := self._schedule.step(sigma)) not in self._tape.seen:
            values = velocity(x, denoised[0], sigma, workload.flow), denoised[0]
            self._tape.seen[step] = [sample_of(value, workload.streams) for value in values]
        return denoised

    def summary(self, layout: Layout, accounts: Sequence[Any]) -> Summary:
        return f"recorded {len(self._tape.seen)} steps", [], {}
