"""Searches for the steps to compute, by replaying Auto Cache on recorded runs.

No model is called. A replay sees each forecast's error, but not how the model would answer it. So
it only proposes steps, and real runs decide among the proposals.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from .spacing import Vector, default_computed_steps, forecast_clock
from .velocity import HOLD_ERROR_RATIO, extrapolation_weights, interpolation_weights

Steps = tuple[int, ...]

_FEEDBACK_WEIGHTS = (0.3, 0.0, 3.0)
"""How much the latent's error counts at each computed step, beside that of the final latent.
There is one search for each weight, and the first is the likeliest."""


@dataclass(frozen=True)
class Tracks:
    """A recorded run. Each tensor is `[steps, values]`, and belongs to one stream."""

    velocities: Sequence[Tensor]
    pictures: Sequence[Tensor]
    is_like_euler: bool


def _compress(tracks: Sequence[Tensor], norms: Sequence[Tensor]) -> Vector:
    """Return a short vector for each step, `[steps, steps]`, that stands for all tracks' values.

    The vectors have the same inner products as the steps themselves. Each track is first divided
    by its entry of `norms`, so that all weigh the same.
    """
    scaled = [
        track.double() / norm.clamp_min(1e-12) for track, norm in zip(tracks, norms, strict=True)
    ]
    gram_matrix = torch.stack([track @ track.T for track in scaled]).sum(0)
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix.numpy())
    return np.asarray(eigenvectors * np.sqrt(eigenvalues.clip(0)))


class Replay:
    """Estimates the error of any choice of computed steps, and searches for the least.

    Its methods call a choice *boundaries*: the computed steps, followed by the end of the run.
    """

    def __init__(
        self,
        times: Sequence[float],
        velocities: Sequence[Tensor],
        pictures: Sequence[Tensor],
        corrects: bool,
    ) -> None:
        """Each tensor is `[steps, values]`, and belongs to one stream of one run.

        `corrects` says whether a computed call will correct the skipped steps before it.
        """
        norms = [track.double().norm() for track in velocities]
        self._times = times
        self._clock = forecast_clock(times)
        self._velocities = _compress(velocities, norms)
        self._pictures = _compress(pictures, norms)
        self._corrects = corrects
        self._holds_picture = not corrects and self._is_picture_steadier()
        self._cached_stride_drift = cache(self._stride_drift)

    def proposals(self, count: int, poll: Callable[[], None]) -> list[Steps]:
        """Return good choices of `count` steps: the likeliest first, and Auto Cache's own last.

        `poll` is called often, and may raise to cancel the search.
        """
        default = (*default_computed_steps(self._times, count), len(self._velocities))
        candidates = [self._local_search(default, weight, poll) for weight in _FEEDBACK_WEIGHTS]
        candidates.append(default)
        return list(dict.fromkeys(boundaries[:-1] for boundaries in candidates))

    def _is_picture_steadier(self) -> bool:
        """Return whether the last picture usually stands in better than a velocity does."""
        picture_changes = np.linalg.norm(np.diff(self._pictures, axis=0), axis=1)
        picture_errors = picture_changes / self._times[1:-1]
        velocity_errors = np.linalg.norm(np.diff(self._velocities, axis=0), axis=1)
        return bool(np.median(picture_errors - HOLD_ERROR_RATIO * velocity_errors) < 0)

    def _local_search(
        self, boundaries: Steps, feedback_weight: float, poll: Callable[[], None]
    ) -> Steps:
        """Shift the boundaries for as long as that lowers their cost, and return them."""
        best_cost = self._cost(boundaries, feedback_weight)
        has_improved = True
        while has_improved:
            has_improved = False
            for shifts in _possible_shifts(len(boundaries)):
                poll()
                shifted = tuple(
                    step + shift for step, shift in zip(boundaries, shifts, strict=True)
                )
                if len(set(shifted)) < len(shifted):
                    continue
                cost = self._cost(shifted, feedback_weight)
                if cost < best_cost:
                    boundaries = shifted
                    best_cost = cost
                    has_improved = True
        return boundaries

    def _cost(self, boundaries: Steps, feedback_weight: float) -> float:
        """Return the final latent's squared error, plus a weight of those that the model sees."""
        stride_drifts = []
        for end in range(1, len(boundaries)):
            last_three = boundaries[max(0, end - 2) : end + 1]
            stride_drifts.append(self._cached_stride_drift(last_three))
        uncorrected, corrected = np.array(stride_drifts).swapaxes(0, 1)  # each [strides, steps]

        # The latent's error after each computed step, and when the model sees it.
        error_after = corrected.cumsum(0)
        error_before = error_after - corrected + uncorrected
        final_cost = np.square(error_after[-1]).sum()
        return float(final_cost + feedback_weight * np.square(error_before).sum())

    def _stride_drift(self, boundaries: Steps) -> Vector:
        """Return how far the skips between the last two of two or three boundaries move the latent.

        The result is `[2, steps]`: before the next computed step has corrected it, and after.
        """
        start, end = boundaries[-2:]
        clocks = [self._clock[step] for step in boundaries]
        # The end of the run has no velocity. What is clipped into its place is never used.
        computed = self._velocities.take(boundaries, 0, mode="clip")
        corrects = self._corrects and end < len(self._velocities)

        drift = np.zeros((2, computed.shape[1]))
        for step in range(start + 1, end):
            time = self._times[step]
            if self._holds_picture:
                error = (self._pictures[step] - self._pictures[start]) / time
                corrected_error = error
            else:
                forecast = extrapolation_weights(clocks[:-1], self._clock[step]) @ computed[:-1]
                error = forecast - self._velocities[step]
                corrected_error = error
                if corrects:
                    interpolated = interpolation_weights(clocks, self._clock[step]) @ computed
                    corrected_error = interpolated - self._velocities[step]
            drift += (self._times[step + 1] - time) * np.array([error, corrected_error])
        return drift


def _possible_shifts(count: int) -> Iterator[list[int]]:
    """Yield the shifts that move an unbroken run of inner boundaries by one step, either way."""
    for first, end in combinations(range(1, count), 2):
        for shift in (-1, 1):
            yield [shift if first <= index < end else 0 for index in range(count)]
