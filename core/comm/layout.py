"""How ranks are arranged in a grid, with one axis for each kind of parallelism."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from .devices import machine_of

AXES = ("cfg", "data", "pipeline", "ring", "ulysses", "tensor")
"""The axes, outermost first, so that those that communicate most join neighbouring devices."""
SEQUENCE = ("ring", "ulysses")
"""The ranks along these axes each hold a shard of the tokens."""
MODEL_PARALLEL = ("pipeline", "ring", "ulysses", "tensor")
"""The ranks along these axes make one model call together."""
COMMUNICATION_HEAVY = ("ulysses", "tensor")
"""The ranks along these axes wait for an exchange several times in every block."""
MAX_BANDS = 64

_TITLES = {"cfg": "CFG", "ring": "Ring", "ulysses": "Ulysses"}


@dataclass(frozen=True, kw_only=True)
class Degrees:
    """The number of ranks along each axis. Degree 1 means off."""

    cfg: int = 1
    data: int = 1
    pipeline: int = 1
    ring: int = 1
    ulysses: int = 1
    tensor: int = 1
    bands: int = 1
    """The number of pieces in which PipeFusion sends the tokens down a pipeline. It is no axis."""

    @cached_property
    def degrees(self) -> Mapping[str, int]:
        """The degree of each axis, outermost first."""
        return {axis: getattr(self, axis) for axis in AXES}

    def size(self, *axes: str) -> int:
        """Return the number of ranks along these axes, or in the whole grid if none is given."""
        return math.prod(self.degrees[axis] for axis in axes or AXES)

    @property
    def title(self) -> str:
        """The degrees as users read them, such as `CFG 2 x Ulysses 4`."""
        titles = dict(_TITLES)
        suffix = ""
        if self.bands > 1:
            titles["pipeline"] = "PipeFusion"
            suffix = f" in {self.bands} bands"
        factors = [
            f"{titles.get(axis, axis)} {degree}"
            for axis, degree in self.degrees.items()
            if degree > 1
        ]
        return (" x ".join(factors) or "one process") + suffix


@dataclass(frozen=True)
class Layout(Degrees):
    """A grid of ranks, in row-major order. A rank's *position* is its index in `devices`."""

    devices: tuple[str, ...]
    speeds: tuple[float, ...] = ()
    """The relative speed of each rank. Empty means equal."""

    def index(self, position: int, *axes: str) -> int:
        """Return a rank's index among its peers along these axes."""
        index = 0
        stride = self.size()
        for axis, degree in self.degrees.items():
            stride //= degree
            if axis in axes:
                coordinate = position // stride % degree
                index = index * degree + coordinate
        return index

    def peers(self, position: int, *axes: str) -> list[int]:
        """Return, in order, the positions that differ from this one only along these axes."""
        other_axes = [axis for axis in AXES if axis not in axes]
        other_index = self.index(position, *other_axes)
        return [peer for peer in range(self.size()) if self.index(peer, *other_axes) == other_index]

    def least(self, values: Sequence[float], *axes: str) -> tuple[float, ...]:
        """Reduce a value for each rank to the minimum for each index along these axes.

        All ranks with one index get the same share of the work, so the weakest sets its size.
        """
        minima = [math.inf] * self.size(*axes)
        for position, value in enumerate(values):
            index = self.index(position, *axes)
            minima[index] = min(minima[index], value)
        return tuple(minima)

    def weights(self, *axes: str) -> tuple[float, ...]:
        """Return the proportions in which work is shared along these axes."""
        if not self.speeds:
            return (1.0,) * self.size(*axes)
        return self.least(self.speeds, *axes)

    def along(self, position: int, *axes: str) -> "Layout":
        """Return the layout of a rank's peers along these axes."""
        peers = self.peers(position, *axes)
        devices = tuple(self.devices[peer] for peer in peers)
        speeds = tuple(self.speeds[peer] for peer in peers) if self.speeds else ()
        other_degrees = {axis: 1 for axis in AXES if axis not in axes}
        return replace(self, devices=devices, speeds=speeds, **other_degrees)

    def crosses_machines(self, *axes: str) -> bool:
        """Return whether any peers along these axes are on different machines."""
        if not any(machine_of(device) for device in self.devices):
            return False
        for position in range(self.size()):
            machines = {machine_of(self.devices[peer]) for peer in self.peers(position, *axes)}
            if len(machines) > 1:
                return True
        return False

    def with_degrees(self, **degrees: int) -> "Layout":
        """Return a layout with these degrees, on as many of the first devices as they take."""
        changed = replace(self, **degrees)  # type: ignore[arg-type]
        size = changed.size()
        return replace(changed, devices=self.devices[:size], speeds=self.speeds[:size])

    def __str__(self) -> str:
        if self.size() > 1:
            return f"{self.title} on {', '.join(self.devices)}"
        return self.title
