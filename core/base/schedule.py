"""Finds a model call's place in a sampler's schedule from its sigma."""

import math
from collections.abc import Sequence
from itertools import chain


def same_sigma(first: float, second: float) -> bool:
    """Return whether two sigmas are equal up to rounding."""
    return math.isclose(first, second, rel_tol=1e-4)


class Schedule:
    """Follows one run through its sigmas, so a repeated sigma is found where the run is."""

    def __init__(self, sigmas: Sequence[float]) -> None:
        """If the schedule is not known beforehand, the caller adds to `sigmas` during the run."""
        self.sigmas = sigmas
        self._current_step = 0

    @property
    def steps(self) -> int:
        return max(1, len(self.sigmas) - 1)

    def position(self, sigma: float) -> float:
        """Return how many steps lie before `sigma`: 2.5 is a call halfway through the third.

        A sigma outside the schedule gets the step that starts nearest to it.
        """
        steps_ahead = range(self._current_step, len(self.sigmas))
        steps_behind = reversed(range(self._current_step))
        for step in chain(steps_ahead, steps_behind):
            start = self.sigmas[step]
            end = self.sigmas[min(step + 1, len(self.sigmas) - 1)]
            if same_sigma(sigma, start):
                self._current_step = step
                return step
            if min(start, end) < sigma < max(start, end) and not same_sigma(sigma, end):
                self._current_step = step
                return step + (sigma - start) / (end - start)
        return min(range(self.steps), key=lambda step: abs(self.sigmas[step] - sigma))

    def step(self, sigma: float) -> int:
        """Return the index of the step that a call at `sigma` belongs to."""
        return min(int(self.position(sigma)), self.steps - 1)
