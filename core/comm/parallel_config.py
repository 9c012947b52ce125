"""The parallelism that a workflow asks for, and how it is fitted to what a machine has."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from ..base.notices import THIS_PROCESS, Notice
from ..base.wording import counted
from .devices import MAX_RANKS, machine_of, without_machine
from .layout import AXES, COMMUNICATION_HEAVY, Degrees, Layout

SINGLE_DEVICE = "single_device"
"""The code of the notice that there is no second device, though nothing is wrong."""

_AXES_BY_PRIORITY = ("pipeline", "tensor", "ulysses", "ring", "cfg", "data")
"""With too few devices, axes that save memory stay longest, then those that help any prompt."""

_NO_SUCH_DEVICE = "no_such_device"
_WORKER_NOT_JOINED = "worker_not_joined"
_TOO_MANY_LOCAL_RANKS = "too_many_local_ranks"


class FittedLayout(NamedTuple):
    """What a machine can do of a config."""

    layout: Layout
    notices: list[Notice]
    """A notice for each thing that was given up."""


@dataclass(frozen=True)
class ParallelConfig(Degrees):
    """The degrees and devices that a user asks for.

    What is wrong on any machine is an error here. What only one machine lacks is left to `fit`.
    """

    devices: tuple[str, ...] | None = None
    """The device of each rank, or None for all GPUs."""
    speeds: tuple[float, ...] = ()
    """The relative speed of each listed device. Empty leaves them to be measured."""
    warmup_steps: int = 2
    """The number of first steps that are not cut into bands."""
    records: bool = True
    """Whether the model's spec may be used to shard it."""
    same_rounding: bool = False
    """Whether the planner must keep the dtype, and quantised weights rounded as on one device."""
    optional: bool = False
    """Whether nobody asked for ranks by name.

    They must then pay for their start, and their failure fails nothing.
    """
    whole_calls: bool = False
    """Whether each model call must stay on one rank."""

    def __post_init__(self) -> None:
        for name in (*AXES, "bands"):
            degree = getattr(self, name)
            if degree < 1:
                raise ValueError(f"{name} is {degree}. Set it to 1 for off, or to more.")
        if self.bands > 1 and self.pipeline == 1:
            raise ValueError(
                f"bands is {self.bands}, and bands flow through a pipeline. "
                "Set pipeline to 2 or more."
            )
        demand = f"{_describe(self.degrees)} needs {self.size()} ranks"
        if self.size() > MAX_RANKS:
            raise ValueError(f"{demand}, and the limit is {MAX_RANKS}. Lower a degree.")
        if self.devices is not None and self.size() > len(self.devices):
            raise ValueError(
                f"{demand}, but devices lists {len(self.devices)}. "
                "Lower a degree or add to devices; a device may repeat."
            )
        if self.speeds and len(self.speeds) != len(self.devices or ()):
            listed = f"devices lists {len(self.devices)}" if self.devices else "devices is auto"
            raise ValueError(
                f"speeds has {len(self.speeds)} entries, but {listed}. "
                "Give one for each listed device."
            )

    @property
    def is_fully_automatic(self) -> bool:
        """Whether the config names neither devices nor degrees."""
        return self.devices is None and self.size() == 1

    def fit(
        self,
        gpus: Sequence[str],
        remote: Sequence[str] = (),
        limit: int = MAX_RANKS,
        own_process: str = THIS_PROCESS,
    ) -> FittedLayout:
        """Return the layout on a machine with these GPUs, and notices of what it had to give up.

        Each `remote` device takes one rank, and the machine itself takes `limit` ranks. With all
        degrees at 1 the layout keeps every device, machine by machine, for the planner to choose
        from. `own_process` is what notices call the host's process.
        """
        wanted = self._wanted_devices(gpus, remote)
        available, notices = _find_available(wanted, gpus, remote, limit)
        if not notices and len(available) < 2:
            notices.append(self._single_device_notice(gpus, own_process))

        has_degrees = self.size() > 1
        if not has_degrees:
            available.sort(key=lambda position: machine_of(wanted[position]))
        devices = tuple(wanted[position] for position in available)
        speeds = tuple(self.speeds[position] for position in available) if self.speeds else ()
        layout = Layout(devices, speeds)
        if not has_degrees:
            return FittedLayout(layout, notices)

        layout = layout.with_degrees(**self._largest_degrees_within(max(len(available), 1)))
        if layout.pipeline > 1:
            layout = replace(layout, bands=self.bands)
        notices += self._layout_notices(layout)
        return FittedLayout(layout, notices)

    def _wanted_devices(self, gpus: Sequence[str], remote: Sequence[str]) -> list[str]:
        """Return the listed devices or else all GPUs, with local GPUs named by their real make."""
        remote_gpus = [device for device in remote if without_machine(device) != "cpu"]
        devices = self.devices or [*gpus, *remote_gpus][:MAX_RANKS]
        real_names = {f"cuda:{gpu.partition(':')[2]}": gpu for gpu in gpus}
        return [real_names.get(device, device) for device in devices]

    def _single_device_notice(self, gpus: Sequence[str], own_process: str) -> Notice:
        if self.devices:
            cause = "devices lists one device"
        elif gpus:
            cause = "This machine has one GPU"
        else:
            cause = "This machine has no GPU"
        return Notice(SINGLE_DEVICE, f"{cause}, so {own_process} does the work.")

    def _largest_degrees_within(self, rank_count: int) -> dict[str, int]:
        """Return the degrees, none above those asked for, that use the most of so many ranks."""
        choices = [range(1, self.degrees[axis] + 1) for axis in _AXES_BY_PRIORITY]
        fitting = (degrees for degrees in product(*choices) if math.prod(degrees) <= rank_count)
        # Among those of one size, comparing the tuples prefers the axes of higher priority.
        best = max(fitting, key=lambda degrees: (math.prod(degrees), degrees))
        return dict(zip(_AXES_BY_PRIORITY, best, strict=True))

    def _layout_notices(self, layout: Layout) -> list[Notice]:
        notices = []
        if layout.size() < self.size():
            remaining = _describe(layout.degrees) or "one process"
            text = f"{_describe(self.degrees)} shrank to {remaining}."
            notices.append(Notice("layout_shrank", text))
        if layout.crosses_machines(*COMMUNICATION_HEAVY):
            text = (
                "ulysses or tensor spans machines, which is slow. "
                "List each machine's devices together."
            )
            notices.append(Notice("heavy_axis_spans_machines", text))
        return notices


def _find_available(
    wanted: Sequence[str], gpus: Sequence[str], remote: Sequence[str], limit: int
) -> tuple[list[int], list[Notice]]:
    """Return the indices of the wanted devices that can have a rank, and notices about the rest."""
    free_remote = Counter(remote)
    free_local = limit
    available = []
    missing_by_code: defaultdict[str, set[str]] = defaultdict(set)
    for position, device in enumerate(wanted):
        if machine_of(device):
            if free_remote[device]:
                free_remote[device] -= 1
                available.append(position)
            else:
                missing_by_code[_WORKER_NOT_JOINED].add(device)
        elif device != "cpu" and device not in gpus:
            missing_by_code[_NO_SUCH_DEVICE].add(device)
        elif free_local > 0:
            free_local -= 1
            available.append(position)
        else:
            missing_by_code[_TOO_MANY_LOCAL_RANKS].add(device)
    return available, [
        _missing_devices_notice(code, devices, limit) for code, devices in missing_by_code.items()
    ]


def _missing_devices_notice(code: str, devices: set[str], limit: int) -> Notice:
    names = " or ".join(sorted(devices))
    if code == _NO_SUCH_DEVICE:
        return Notice(code, f"This machine has no {names}.")
    if code == _WORKER_NOT_JOINED:
        return Notice(code, f"No worker has joined for {names}.")
    ranks = counted(limit, "rank")
    return Notice(code, f"This machine starts at most {ranks} (BLOCKSTRIDE_MAX_RANKS).")


def _describe(degrees: Mapping[str, int]) -> str:
    """Return the degrees above 1 by their inputs' names, innermost first: `ulysses 4 x cfg 2`."""
    innermost_first = reversed(list(degrees.items()))
    return " x ".join(f"{axis} {degree}" for axis, degree in innermost_first if degree > 1)
