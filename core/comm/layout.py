"""From what a workflow asks for to what this machine can do."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from ..base.notices import THIS_PROCESS, Notice
from .devices import MAX_RANKS, machine_of, on_its_machine

AXES = "cfg", "data", "pipeline", "ring", "ulysses", "tensor"
"""Outermost first, so that the axes that talk most join neighbouring devices."""
SEQUENCE = "ring", "ulysses"
MODEL_PARALLEL = AXES[2:]
"""The ranks along these axes make one model call together."""
CHATTY = "ulysses", "tensor"
"""These wait for an exchange several times in every block."""
MAX_BANDS = 64
SINGLE_DEVICE = "single_device"
"""The code of the notice that there is no second device, though nothing is wrong."""
_TITLES = {"cfg": "CFG", "ring": "Ring", "ulysses": "Ulysses"}
_KEPT_LONGEST = (
    "pipeline",
    "tensor",
    "ulysses",
    "ring",
    "cfg",
    "data",
)  # memory, then what helps any prompt


@dataclass(frozen=True, kw_only=True)
class Degrees:
    cfg: int = 1
    data: int = 1
    pipeline: int = 1
    ring: int = 1
    ulysses: int = 1
    tensor: int = 1
    bands: int = 1

    @cached_property
    def degrees(self) -> Mapping[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    def size(self, *axes: str) -> int:
        return math.prod(self.degrees[axis] for axis in axes or AXES)

    @property
    def title(self) -> str:
        titles = _TITLES | ({"pipeline": "PipeFusion"} if self.bands > 1 else {})
        axes = [
            f"{titles.get(axis, axis)} {degree}"
            for axis, degree in self.degrees.items()
            if degree > 1
        ]
        return (" x ".join(axes) or "one process") + (
            f" in {self.bands} bands" if self.bands > 1 else ""
        )


@dataclass(frozen=True)
class Layout(Degrees):
    """A grid of ranks. A rank's *place* is its index in `devices`."""

    devices: tuple[str, ...]
    speeds: tuple[float, ...] = ()
    """Relative, for each rank. Empty means equal."""

    def index(self, place: int, *axes: str) -> int:
        """Which of its peers along these axes a rank is."""
        index, stride = 0, self.size()
        for axis, degree in self.degrees.items():
            stride //= degree
            if axis in axes:
                index = index * degree + place // stride % degree
        return index

    def peers(self, place: int, *axes: str) -> list[int]:
        """The places that differ from this one only along these axes, in order."""
        others = [axis for axis in AXES if axis not in axes]
        return [
            peer
            for peer in range(self.size())
            if self.index(peer, *others) == self.index(place, *others)
        ]

    def least(self, values: Sequence[float], *axes: str) -> tuple[float, ...]:
        """For each index along these axes, the least value of any rank with it: all those get one share."""
        found = [math.inf] * self.size(*axes)
        for place, value in enumerate(values):
            index = self.index(place, *axes)
            found[index] = min(found[index], value)
        return tuple(found)

    def weights(self, *axes: str) -> tuple[float, ...]:
        return self.least(self.speeds, *axes) if self.speeds else (1.0,) * self.size(*axes)

    def along(self, place: int, *axes: str) -> "Layout":
        """The layout of a rank's peers."""
        peers, others = self.peers(place, *axes), {axis: 1 for axis in AXES if axis not in axes}
        speeds = tuple(self.speeds[peer] for peer in peers if self.speeds)
        return replace(
            self, devices=tuple(self.devices[peer] for peer in peers), speeds=speeds, **others
        )

    def crosses_machines(self, *axes: str) -> bool:
        model_groups = (self.peers(place, *axes) for place in range(self.size()))
        return any(map(machine_of, self.devices)) and any(
            len({machine_of(self.devices[at]) for at in model_group}) > 1
            for model_group in model_groups
        )

    def with_degrees(self, **degrees: int) -> "Layout":
        """On as many of the first devices as that takes."""
        changed = replace(self, **degrees)  # type: ignore[arg-type]
        return replace(
            changed, devices=self.devices[: changed.size()], speeds=self.speeds[: changed.size()]
        )

    def __str__(self) -> str:
        return f"{self.title} on {', '.join(self.devices)}" if self.size() > 1 else self.title


@dataclass(frozen=True)
class ParallelConfig(Degrees):
    """What is wrong on any machine is an error here. What only one machine lacks is left to `fit`."""

    devices: tuple[str, ...] | None = None
    speeds: tuple[float, ...] = ()
    warmup_steps: int = 2
    records: bool = True
    same_rounding: bool = False
    """Whether the planner must keep the dtype, and leave quantised weights rounded as they are on one device."""
    optional: bool = False
    """Whether nobody asked for ranks by name. They must then pay for their start, and their failure fails nothing."""
    whole_calls: bool = False
    """Whether each model call must stay on one rank."""

    def __post_init__(self) -> None:
        for name in (*AXES, "bands"):
            if getattr(self, name) < 1:
                raise ValueError(
                    f"{name} is {getattr(self, name)}. Set it to 1 for off, or to more."
                )
        if self.bands > 1 and self.pipeline == 1:
            raise ValueError(
                f"bands is {self.bands}, and bands flow through a pipeline. Set pipeline to 2 or more."
            )
        constraints = f"{_named(self.degrees)} needs {self.size()} ranks"
        if self.size() > MAX_RANKS:
            raise ValueError(f"{constraints}, and the limit is {MAX_RANKS}. Lower a degree.")
        if self.devices is not None and self.size() > len(self.devices):
            advice = "Lower a degree or add to devices; a device may repeat."
            raise ValueError(f"{constraints}, but devices lists {len(self.devices)}. {advice}")
        if self.speeds and len(self.speeds) != len(self.devices or ()):
            listed = f"devices lists {len(self.devices)}" if self.devices else "devices is auto"
            raise ValueError(
                f"speeds has {len(self.speeds)} entries, but {listed}. Give one for each listed device."
            )

    @property
    def leaves_all_open(self) -> bool:
        """Whether it names neither devices nor degrees."""
        return self.devices is None and self.size() == 1

    def fit(
        self,
        gpus: Sequence[str],
        remote: Sequence[str] = (),
        limit: int = MAX_RANKS,
        own_process: str = THIS_PROCESS,
    ) -> tuple[Layout, list[str]]:
        """The layout on a machine with these GPUs, and a notice for each thing that it had to give up.

        Each `remote` device takes one rank, and the machine itself `limit`. With all degrees at 1 it keeps every
        device, machine by machine, for the planner to choose from.
        """
        named = {f"cuda:{gpu.partition(':')[2]}": gpu for gpu in gpus}
        cards = [*gpus, *(device for device in remote if on_its_machine(device) != "cpu")][
            :MAX_RANKS
        ]
        wanted = [named.get(device, device) for device in self.devices or cards]
        seats, present, problems = Counter([*remote, *[""] * limit]), [], dict[str, list[str]]()
        for place, device in enumerate(wanted):
            seat = device if machine_of(device) else ""
            if not (seat or device == "cpu" or device in gpus):
                problems.setdefault("This machine has no {}.", []).append(device)
            elif not seats[seat]:
                too_many = f"This machine starts at most {limit} ranks (BLOCKSTRIDE_MAX_RANKS)."
                problems.setdefault(
                    "No worker has joined for {}." if seat else too_many, []
                ).append(device)
            else:
                seats[seat] -= 1
                present.append(place)
        if self.size() == 1:
            present.sort(key=lambda place: machine_of(wanted[place]))
        layout = Layout(
            tuple(wanted[at] for at in present),
            tuple(self.speeds[at] for at in present if self.speeds),
        )
        notices = [
            problem.format(" or ".join(sorted(set(devices))))
            for problem, devices in problems.items()
        ]
        if not notices and len(present) < 2:
            found = "This machine has one GPU" if gpus else "This machine has no GPU"
            cause = "devices lists one device" if self.devices else found
            notices.append(Notice(SINGLE_DEVICE, f"{cause}, so {own_process} does the work."))
        if self.size() == 1:
            return layout, notices

        smaller = product(*(range(1, self.degrees[axis] + 1) for axis in _KEPT_LONGEST))
        _, best = max(
            (math.prod(some), some) for some in smaller if math.prod(some) <= max(len(present), 1)
        )
        layout = layout.with_degrees(**dict(zip(_KEPT_LONGEST, best, strict=True)))
        layout = replace(layout, bands=self.bands if layout.pipeline > 1 else 1)
        if layout.size() < self.size():
            notices.append(
                f"{_named(self.degrees)} shrank to {_named(layout.degrees) or 'one process'}."
            )
        if layout.crosses_machines(*CHATTY):
            notices.append(
                "ulysses or tensor spans machines, which is slow. List each machine's devices together."
            )
        return layout, notices


def _named(degrees: Mapping[str, int]) -> str:
    return " x ".join(
        f"{axis} {degree}" for axis, degree in reversed(list(degrees.items())) if degree > 1
    )
