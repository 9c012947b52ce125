"""Checks a faster attention kernel against the usual one, on the run's own tensors and on this card.

A kernel is used only while its results are finite and close, and only for the sizes at which it is faster. Which
sizes those are is timed once and then stored, so that a rerun uses the same kernels and gives the same picture.
"""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ..comm import cards

Attention = Callable[[], Tensor]
"""One call of a kernel, with its arguments bound."""
KernelSpeeds = dict[str, str]
"""For each card, kernel and rough size: `FASTER` or `SLOWER`."""
FASTER, SLOWER = "faster", "slower"
_LEAST_GAIN = 1.05
_TIMING_ROUNDS = 5
_TIMING_SECONDS = 0.2


class KernelTrial:
    """The state of one kernel's trial, in one process and for one run."""

    def __init__(self, tolerance: float, speeds: KernelSpeeds) -> None:
        """`tolerance` is the largest relative error that passes. New timings are added to `speeds`."""
        self._tolerance = tolerance
        self._speeds = speeds
        self._compared: set[str] = set()
        self.is_rehearsal = False
        """Whether every call is to be compared, and to get the usual kernel's result."""
        self.served = 0
        """How many calls got the faster kernel's result."""
        self.was_slower = False
        self.failure = ""
        """Why the kernel is out for the rest of the run, if it is."""

    def attend(self, case: str, faster: Attention, usual: Attention) -> Tensor:
        """Return the result of `faster` if that has earned it, and otherwise that of `usual`."""
        if self._speeds.get(case) == SLOWER:
            self.was_slower = True
            return usual()
        result = None if self.failure else self._finite_result(faster)
        if result is None:
            return usual()
        if self.is_rehearsal or case not in self._compared:
            self._compared.add(case)
            expected = usual()
            passes = self._is_close(result, expected) and self._is_faster(
                case, faster, usual, result.device
            )
            if self.is_rehearsal or not passes:
                return expected
        self.served += 1
        return result

    def _finite_result(self, faster: Attention) -> Tensor | None:
        try:
            result = faster()
        except Exception as error:
            cause = str(error).partition("\n")[0][:200]
            self.failure = f"it failed ({type(error).__name__}: {cause})"
            return None
        if not result.sum(dtype=torch.float32).isfinite():
            self.failure = "it gave NaN or infinite values on this model"
            return None
        return result

    def _is_close(self, result: Tensor, expected: Tensor) -> bool:
        gap = float(torch.linalg.vector_norm(result - expected, dtype=torch.float32))
        size = float(torch.linalg.vector_norm(expected, dtype=torch.float32))
        if gap > self._tolerance * size:
            self.failure = "its result on this model is too far from the usual kernel's"
        return not self.failure

    def _is_faster(
        self, case: str, faster: Attention, usual: Attention, device: torch.device
    ) -> bool:
        if case not in self._speeds:
            gains = seconds_of(usual, device) > _LEAST_GAIN * seconds_of(faster, device)
            self._speeds[case] = FASTER if gains else SLOWER
        self.was_slower |= self._speeds[case] == SLOWER
        return self._speeds[case] == FASTER


def case_of(kernels: str, q: Tensor, k: Tensor) -> str:
    """Return the name under which a timing is stored. Sizes within a factor of about 1.4 share one."""
    sizes = [round(2 * math.log2(max(size, 1))) for size in (*q.shape, *k.shape)]
    return f"{kernels} on {cards.identity(q.device)} in {q.dtype} at {sizes}"


def seconds_of(attention: Attention, device: torch.device) -> float:
    """Return the shortest of a few calls of a kernel that has run before."""
    rounds: list[float] = []
    while len(rounds) < _TIMING_ROUNDS and sum(rounds) < _TIMING_SECONDS:
        cards.wait_for(device)
        start = time.perf_counter()
        attention()
        cards.wait_for(device)
        rounds.append(time.perf_counter() - start)
    return min(rounds)
