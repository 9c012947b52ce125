"""Checks a faster attention kernel against the usual one, on the run's own tensors and card.

A kernel is used only while its results are finite and close, and only for the sizes at which it is
faster. Which sizes those are is timed once and then stored, so that a rerun uses the same kernels
and gives the same picture.
"""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ..comm import cards

BoundKernel = Callable[[], Tensor]
"""One call of a kernel, with its arguments bound."""
KernelSpeeds = dict[str, str]
"""`FASTER` or `SLOWER`, for each key from `make_timing_key`."""
FASTER = "faster"
SLOWER = "slower"

_MIN_SPEEDUP = 1.05
_TIMING_ROUNDS = 5
_TIMING_SECONDS = 0.2
_MAX_ERROR_CHARACTERS = 200


class KernelTrial:
    """The state of one kernel's trial, in one process and for one run."""

    def __init__(self, tolerance: float, speeds: KernelSpeeds) -> None:
        """`tolerance` is the largest relative error that passes. New timings go into `speeds`."""
        self._tolerance = tolerance
        self._speeds = speeds
        self._compared_keys: set[str] = set()
        self.is_rehearsal = False
        """Whether every call is to be compared, and to get the usual kernel's result."""
        self.served = 0
        """How many calls got the faster kernel's result."""
        self.was_slower = False
        """Whether the kernel was passed over at some size because it gained nothing there."""
        self.failure = ""
        """Why the kernel is out for the rest of the run, if it is."""

    def attend(self, timing_key: str, faster: BoundKernel, usual: BoundKernel) -> Tensor:
        """Return the result of `faster` if that has passed its checks, and else that of `usual`."""
        if self._speeds.get(timing_key) == SLOWER:
            self.was_slower = True
            return usual()
        if self.failure:
            return usual()
        result = self._finite_result(faster)
        if result is None:
            return usual()
        if self.is_rehearsal or timing_key not in self._compared_keys:
            self._compared_keys.add(timing_key)
            expected = usual()
            if not self._check_closeness(result, expected):
                return expected
            if not self._check_speed(timing_key, faster, usual, result.device):
                return expected
            if self.is_rehearsal:
                return expected
        self.served += 1
        return result

    def _finite_result(self, faster: BoundKernel) -> Tensor | None:
        """Return the kernel's result, or note why it has failed and return None."""
        try:
            result = faster()
        except Exception as error:
            cause = str(error).partition("\n")[0][:_MAX_ERROR_CHARACTERS]
            self.failure = f"it failed ({type(error).__name__}: {cause})"
            return None
        if not result.sum(dtype=torch.float32).isfinite():
            self.failure = "it gave NaN or infinite values on this model"
            return None
        return result

    def _check_closeness(self, result: Tensor, expected: Tensor) -> bool:
        """Return whether the result is within the tolerance. If not, the kernel is out."""
        error = float(torch.linalg.vector_norm(result - expected, dtype=torch.float32))
        size = float(torch.linalg.vector_norm(expected, dtype=torch.float32))
        if error > self._tolerance * size:
            self.failure = "its result on this model is too far from the usual kernel's"
        return not self.failure

    def _check_speed(
        self, timing_key: str, faster: BoundKernel, usual: BoundKernel, device: torch.device
    ) -> bool:
        """Return whether the kernel is faster at this size. It is timed unless that is known."""
        if timing_key not in self._speeds:
            usual_seconds = seconds_of(usual, device)
            faster_seconds = seconds_of(faster, device)
            is_faster = usual_seconds > _MIN_SPEEDUP * faster_seconds
            self._speeds[timing_key] = FASTER if is_faster else SLOWER
        if self._speeds[timing_key] == SLOWER:
            self.was_slower = True
        return self._speeds[timing_key] == FASTER


def make_timing_key(kernels: str, q: Tensor, k: Tensor) -> str:
    """Return the key of a stored timing. Sizes within a factor of about 1.4 share one."""
    sizes = [round(2 * math.log2(max(size, 1))) for size in (*q.shape, *k.shape)]
    return f"{kernels} on {cards.identity(q.device)} in {q.dtype} at {sizes}"


def seconds_of(attention: BoundKernel, device: torch.device) -> float:
    """Return the shortest time of a few calls of a kernel that has run before."""
    timings: list[float] = []
    while len(timings) < _TIMING_ROUNDS and sum(timings) < _TIMING_SECONDS:
        cards.synchronize(device)
        start = time.perf_counter()
        attention()
        cards.synchronize(device)
        timings.append(time.perf_counter() - start)
    return min(timings)
