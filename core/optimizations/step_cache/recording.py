"""Records a plain run for Tune Cache."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.notices import Report
from ...base.schedule import Schedule
from ...comm.layout import Layout
from ...runtime.optimization import Optimization, Predict
from ...runtime.workload import Workload
from .euler_check import EulerCheck
from .search import Tracks
from .velocity import velocity

_MAX_VALUES_PER_STREAM = 1 << 16


class _RecordedStep(NamedTuple):
    """A sample of one step's prediction. Each list has a tensor `[values]` for each stream."""

    velocities: list[Tensor]
    pictures: list[Tensor]


@dataclass
class Tape:
    """What a `Recording` writes to. The caller passes an empty one as the settings."""

    workload: Any = None
    """The run's `Workload`, once the run has started."""
    recorded_steps: dict[int, _RecordedStep] = field(default_factory=dict)
    is_like_euler: bool = True
    """Whether the sampler has behaved so that Auto Cache will correct its skipped steps."""

    def tracks(self) -> Tracks:
        """Return the whole run. A step that had no prediction takes the nearest recorded one."""
        if not self.recorded_steps:
            raise ValueError(
                "The sampler made no prediction that Auto Cache could forecast, "
                "so nothing can be tuned."
            )
        steps = [self._nearest_recorded(step) for step in range(self.workload.setup.steps)]
        velocities = _stack_by_stream([step.velocities for step in steps])
        pictures = _stack_by_stream([step.pictures for step in steps])
        if not all(track.isfinite().all() for track in pictures):
            raise ValueError(
                "The plain run gives NaN or infinite values, so there is nothing to tune for."
            )
        return Tracks(velocities, pictures, self.is_like_euler)

    def _nearest_recorded(self, step: int) -> _RecordedStep:
        nearest = min(self.recorded_steps, key=lambda recorded: abs(recorded - step))
        return self.recorded_steps[nearest]


class Recording(Optimization):
    """Takes a cache's place, skips nothing, and writes each step's first prediction to a tape."""

    name = "cache"
    predicts = True

    def __init__(self, settings: Tape, workload: Workload) -> None:
        sigmas = workload.setup.sigmas
        self._tape = settings
        self._tape.workload = workload
        self._schedule = Schedule(sigmas)
        self._euler_check = EulerCheck(sigmas, workload.latent_rounding, workload.mask)

    def predict(self, x: Tensor, sigma: float, regime: Hashable, model: Predict) -> Tensor:
        self._euler_check.measure(x, self._schedule.position(sigma))
        denoised = model(x, sigma)
        self._euler_check.remember(x, denoised[0])
        self._tape.is_like_euler = self._euler_check.is_like_euler
        if sigma > 0:
            self._record(x, sigma, denoised[0])
        return denoised

    def summary(self, layout: Layout, all_stats: Sequence[object]) -> Report:
        return Report(f"recorded {len(self._tape.recorded_steps)} steps", [], {})

    def _record(self, x: Tensor, sigma: float, picture: Tensor) -> None:
        step = self._schedule.step(sigma)
        if step in self._tape.recorded_steps:
            return
        workload = self._tape.workload
        self._tape.recorded_steps[step] = _RecordedStep(
            velocities=_subsample(velocity(x, picture, sigma, workload.flow), workload.streams),
            pictures=_subsample(picture, workload.streams),
        )


def _subsample(latent: Tensor, stream_lengths: Sequence[int]) -> list[Tensor]:
    """Return scattered values of each stream, from the same places in every call."""
    streams = latent.split(list(stream_lengths), -1) if stream_lengths else [latent]
    generator = torch.Generator().manual_seed(0)
    samples = []
    for stream in streams:
        if not stream.numel():
            continue
        values = stream.flatten()
        if len(values) > _MAX_VALUES_PER_STREAM:
            indices = torch.randint(len(values), (_MAX_VALUES_PER_STREAM,), generator=generator)
            values = values[indices]
        samples.append(values.float().cpu())
    return samples


def _stack_by_stream(steps: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Turn each step's list of streams into one tensor `[steps, values]` for each stream."""
    return [torch.stack(stream) for stream in zip(*steps, strict=True)]
