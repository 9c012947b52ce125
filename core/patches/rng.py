"""The random generators of a process, and jobs that draw from the host's."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..base.errors import CannotSend
from ..base.torch_switches import set_switches, switches
from .state import Contents, View, bytes_of, difference, from_bytes


class RngState(View):
    """A process's random generators, and the switches that change how torch rounds."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._card = torch.get_device_module(device) if device.type in ("cuda", "xpu") else None

    def read(self) -> Contents:
        name, keys, *rest = np.random.get_state()
        found: Contents = {
            "python": random.getstate(),
            "numpy": (name, np.asarray(keys).tobytes(), *rest),
            "cpu": bytes_of(torch.get_rng_state()),
            "switches": tuple(switches().items()),
        }
        if self._card and self._card.is_initialized():
            found[self._device.type] = bytes_of(self._card.get_rng_state(self._device))
        return found

    def write(self, change: Contents) -> None:
        for name, value in change.items():
            if name == "python":
                random.setstate(value)
            elif name == "numpy":
                np.random.set_state(
                    (value[0], np.frombuffer(value[1], np.uint32), value[2], value[3], value[4])
                )
            elif name == "cpu":
                torch.set_rng_state(from_bytes(value))
            elif name == "switches":
                set_switches(dict(value))
            elif self._card and name == self._device.type:
                self._card.set_rng_state(from_bytes(value), self._device)


class Drawn(NamedTuple):
    """The result of a job that may have drawn random numbers."""

    result: Any
    rng: Contents
    """The new states of the generators that it drew from."""


def with_rng(rank: Any, state: Contents, job: Callable[..., Any], *args: Any) -> Drawn:
    """Run a job with the generators in this state. They are put back afterwards, since a rank may be the host."""
    rng = RngState(rank.device)
    own = rng.read()
    rng.write(state)
    before = rng.read()
    try:
        return Drawn(job(rank, *args), difference(before, rng.read()))
    finally:
        rng.write(own)


def results_with_noise(answers: Sequence[Drawn], rng: RngState) -> list[Any]:
    """Return the results of ranks that each drew all of the noise, and advance the host's generators as they did."""
    if any(difference(answers[0].rng, answer.rng) for answer in answers):
        raise CannotSend("it draws noise, which these devices draw in different ways")
    rng.write(answers[0].rng)
    return [answer.result for answer in answers]


def result_without_noise(answer: Drawn) -> Any:
    """Return the result of a job that had only a part of the work, and so can't have drawn the plain run's noise."""
    if answer.rng:
        raise CannotSend("it draws noise, which would not be the same in parts")
    return answer.result
