"""From what a workflow asks for to what this machine can do."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product


@dataclass(frozen=True)
class Layout:
    """One device for each rank. Each run of `ulysses` neighbours shares a sequence, and there are `cfg` such runs."""

    devices: tuple[str, ...]
    ulysses: int = 1
    cfg: int = 1

    def without_ulysses(self) -> "Layout":
        """For a model whose tokens can't be split."""
        cfg = min(max(self.cfg, 2), len(self.devices))
        return Layout(self.devices[:cfg], cfg=cfg)

    def __str__(self) -> str:
        axes = [f"{name} {degree}" for name, degree in (("CFG", self.cfg), ("Ulysses", self.ulysses)) if degree > 1]
        return f"{' x '.join(axes)} on {', '.join(self.devices)}" if axes else "one process"


@dataclass(frozen=True)
class ParallelConfig:
    """What is wrong on any machine is an error here. What only one machine lacks is left to `fit`."""

    devices: tuple[str, ...] | None = None
    ulysses: int = 1
    cfg: int = 1

    def __post_init__(self) -> None:
        for name in ("ulysses", "cfg"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} is {getattr(self, name)}. Set it to 1 for off, or to more.")
        if self.devices is not None and self.ulysses * self.cfg > len(self.devices):
            raise ValueError(
                f"ulysses {self.ulysses} x cfg {self.cfg} needs {self.ulysses * self.cfg} ranks, but devices lists "
                f"{len(self.devices)}. Lower a degree or add to devices; a device may repeat."
            )

    def fit(self, gpus: Sequence[str]) -> tuple[Layout, list[str]]:
        """The layout on a machine with these GPUs, and a notice for each thing that it had to give up."""
        wanted = tuple(gpus) if self.devices is None else self.devices
        devices = tuple(device for device in wanted if device == "cpu" or device in gpus)
        notices = []
        if missing := sorted(set(wanted) - set(devices)):
            notices.append(f"This machine has no {' or '.join(missing)}.")
        elif len(devices) < 2:
            found = "devices lists one device" if self.devices else f"This machine has {'one' if gpus else 'no'} GPU"
            notices.append(f"{found}, so ComfyUI's own process does the work.")

        if self.ulysses == self.cfg == 1:
            return Layout(devices, ulysses=max(len(devices), 1)), notices
        room = max(len(devices), 1)
        smaller = product(range(1, min(self.ulysses, room) + 1), range(1, min(self.cfg, room) + 1))
        # Ulysses wins a tie, since it also helps at cfg 1.
        ranks, ulysses, cfg = max((u * c, u, c) for u, c in smaller if u * c <= room)
        if ranks < self.ulysses * self.cfg:
            notices.append(f"ulysses {self.ulysses} x cfg {self.cfg} shrank to {ulysses} x {cfg}.")
        return Layout(devices[:ranks], ulysses, cfg), notices
