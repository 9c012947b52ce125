"""Reads and sets a process's random generators, and runs jobs that draw from the host's."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from ..base.errors import CannotSend
from ..base.torch_switches import set_switches, switches
from .contents import Contents, difference
from .tensor_memory import bytes_of, from_bytes
from .views import StateView


class RngState(StateView):
    """A process's random generators, and the switches that change how torch rounds."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._device_module = None
        if device.type in ("cuda", "xpu"):
            self._device_module = torch.get_device_module(device)

    def read(self) -> Contents:
        # Arrays and tensors become bytes, which `difference` compares by value.
        algorithm, keys, *counters = np.random.get_state()
        contents: Contents = {
            "python": random.getstate(),
            "numpy": (algorithm, np.asarray(keys).tobytes(), *counters),
            "cpu": bytes_of(torch.get_rng_state()),
            "switches": tuple(switches().items()),
        }
        if self._device_module and self._device_module.is_initialized():
            contents[self._device.type] = bytes_of(self._device_module.get_rng_state(self._device))
        return contents

    def write(self, change: Contents) -> None:
        for name, value in change.items():
            if name == "python":
                random.setstate(value)
            elif name == "numpy":
                algorithm, key_bytes, position, has_gauss, cached_gauss = value
                keys = np.frombuffer(key_bytes, np.uint32)
                np.random.set_state((algorithm, keys, position, has_gauss, cached_gauss))
            elif name == "cpu":
                torch.set_rng_state(from_bytes(value))
            elif name == "switches":
                set_switches(dict(value))
            elif self._device_module and name == self._device.type:
                self._device_module.set_rng_state(from_bytes(value), self._device)


class _Rank(Protocol):
    @property
    def device(self) -> torch.device: ...


class ResultWithRng(NamedTuple):
    """The result of a job that may have drawn random numbers."""

    result: Any
    rng: Contents
    """The new states of the generators that it drew from."""


def with_rng(rank: _Rank, state: Contents, job: Callable[..., Any], *args: Any) -> ResultWithRng:
    """Run `job(rank, *args)` with the generators in this state.

    They are put back afterwards, since the rank may be the host's own process.
    """
    rng = RngState(rank.device)
    original = rng.read()
    rng.write(state)
    before_job = rng.read()
    try:
        result = job(rank, *args)
        return ResultWithRng(result, difference(before_job, rng.read()))
    finally:
        rng.write(original)


def results_with_noise(answers: Sequence[ResultWithRng], rng: RngState) -> list[Any]:
    """Return the results of ranks that each drew all of the noise, and advance `rng` alike."""
    if any(difference(answers[0].rng, answer.rng) for answer in answers):
        raise CannotSend("it draws noise, which these devices draw in different ways")
    rng.write(answers[0].rng)
    return [answer.result for answer in answers]


def result_without_noise(answer: ResultWithRng) -> Any:
    """Return the result of a job that had only a part of the work.

    Such a job can't have drawn the plain run's noise, so it must have drawn none.
    """
    if answer.rng:
        raise CannotSend("it draws noise, which would not be the same in parts")
    return answer.result
