"""Finds a model call's place in a sampler's schedule from its sigma."""

import math
from collections.abc import Sequence
from itertools import chain


def same_sigma(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-4)


class Schedule:
    """It follows one run, so a sigma that the schedule holds twice is found where the run has got to."""

    def __init__(self, sigmas: Sequence[float]) -> None:
        """Where the schedule is not known beforehand, the caller adds to `sigmas` as the run goes on."""
        self.sigmas, self._reached = sigmas, 0

    @property
    def steps(self) -> int:
        return max(1, len(self.sigmas) - 1)

    def position(self, sigma: float) -> float:
        """In steps: 2.5 is a call halfway through the third."""
        for step in chain(range(self._reached, len(self.sigmas)), reversed(range(self._reached))):
            start, end = self.sigmas[step], self.sigmas[min(step + 1, len(self.sigmas) - 1)]
            at_start = same_sigma(sigma, start)
            if at_start or (
                min(start, end) < sigma < max(start, end) and not same_sigma(sigma, end)
            ):
                self._reached = step
                return step if at_start else step + (sigma - start) / (end - start)
        return min(range(self.steps), key=lambda step: abs(self.sigmas[step] - sigma))

    def step(self, sigma: float) -> int:
        return min(int(self.position(sigma)), self.steps - 1)
