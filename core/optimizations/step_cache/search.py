"""Searches for the steps to compute, by replaying Auto Cache on recorded runs. No model is called.

A replay sees each forecast's error, but not how the model would answer it. So it proposes, and real runs decide.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from .spacing import Vector, clock, usual_steps
from .velocity import HOLD_BELOW, extrapolation, interpolation

Steps = tuple[int, ...]
_SAMPLES = 1 << 16  # of each stream's numbers are recorded
_FEEDBACK = (
    0.3,
    0.0,
    3.0,
)  # how much an error counts for each computed step that it enters, beside the final latent's


@dataclass(frozen=True)
class Tracks:
    """A recorded run. Each tensor is `[steps, numbers]`, for one stream."""

    velocities: Sequence[Tensor]
    pictures: Sequence[Tensor]
    is_like_euler: bool


def sample_of(latent: Tensor, streams: Sequence[int]) -> list[Tensor]:
    """The same scattered numbers of each stream in every call."""
    parts = [
        part.flatten()
        for part in (latent.split(list(streams), -1) if streams else [latent])
        if part.numel()
    ]
    generator = torch.Generator().manual_seed(0)
    picks = [
        torch.randint(len(p), (_SAMPLES,), generator=generator) if len(p) > _SAMPLES else ...
        for p in parts
    ]
    return [part[pick].float().cpu() for part, pick in zip(parts, picks, strict=True)]


def _condensed(tracks: Sequence[Tensor], sizes: Sequence[Tensor]) -> Vector:
    """`[steps, steps]` with the inner products of the tracks' steps, in which each track weighs the same."""
    scaled = [
        track.double() / size.clamp_min(1e-12) for track, size in zip(tracks, sizes, strict=True)
    ]
    strengths, axes = np.linalg.eigh(
        torch.stack([track @ track.T for track in scaled]).sum(0).numpy()
    )
    return np.asarray(axes * np.sqrt(strengths.clip(0)))


class Replay:
    def __init__(
        self,
        times: Sequence[float],
        velocities: Sequence[Tensor],
        pictures: Sequence[Tensor],
        corrects: bool,
    ) -> None:
        """Each of the tensors is `[steps, numbers]`, for one stream of one run."""
        sizes = [track.double().norm() for track in velocities]
        self._times, self._places = times, clock(times)
        self._velocities, self._pictures = (
            _condensed(velocities, sizes),
            _condensed(pictures, sizes),
        )
        moves = np.linalg.norm(np.diff(self._pictures, axis=0), axis=1) / times[1:-1]
        turns = np.linalg.norm(np.diff(self._velocities, axis=0), axis=1)
        self._corrects, self._holds = (
            corrects,
            not corrects and np.median(moves - HOLD_BELOW * turns) < 0,
        )
        self._drift = cache(self._stretch)

    def proposals(self, count: int, poll: Callable[[], None]) -> list[Steps]:
        """The best choices of so many steps that the replay finds, the likeliest first, then Auto Cache's own."""
        usual = (*usual_steps(self._times, count), len(self._velocities))
        found = [*(self._descend(usual, feedback, poll) for feedback in _FEEDBACK), usual]
        return list(dict.fromkeys(steps[:-1] for steps in found))

    def _descend(self, steps: Steps, feedback: float, poll: Callable[[], None]) -> Steps:
        """Here and below, `steps` also has the end of the run."""
        best, improved = self._cost(steps, feedback), True
        while improved:
            improved = False
            for moved in _shifts(len(steps)):
                poll()
                other = tuple(step + move for step, move in zip(steps, moved, strict=True))
                if len(set(other)) == len(other) and (cost := self._cost(other, feedback)) < best:
                    steps, best, improved = other, cost, True
        return steps

    def _cost(self, steps: Steps, feedback: float) -> float:
        drifts = np.array(
            [self._drift(steps[max(0, end - 2) : end + 1]) for end in range(1, len(steps))]
        )
        after = drifts[:, 1].cumsum(0)  # each computed step, which has mended what it could
        entering = after - drifts[:, 1] + drifts[:, 0]
        return float(np.square(after[-1]).sum() + feedback * np.square(entering).sum())

    def _stretch(self, steps: Steps) -> Vector:
        """How far the skips between the last two of `steps` move the latent, before and after the correction."""
        places, known = (
            [self._places[step] for step in steps],
            self._velocities.take(steps, 0, mode="clip"),
        )
        corrects = self._corrects and steps[-1] < len(self._velocities)
        drift = np.zeros((2, known.shape[1]))
        for step in range(steps[-2] + 1, steps[-1]):
            time, place = self._times[step], self._places[step]
            if self._holds:
                errors = [(self._pictures[step] - self._pictures[steps[-2]]) / time] * 2
            else:
                used = extrapolation(places[:-1], place) @ known[:-1]
                mended = interpolation(places, place) @ known if corrects else used
                errors = [used - self._velocities[step], mended - self._velocities[step]]
            drift += (self._times[step + 1] - time) * np.array(errors)
        return drift


def _shifts(count: int) -> Iterator[list[int]]:
    """Each run of inner steps, moved by one either way."""
    for first, end in combinations(range(1, count), 2):
        for move in (-1, 1):
            yield [move if first <= index < end else 0 for index in range(count)]
