"""What the user gives the upscale nodes."""

from dataclasses import dataclass

from .....core.comm.parallel_config import ParallelConfig
from ...report import Reporter

FULL = "full"
HALF = "half"
PRECISIONS = FULL, HALF


@dataclass(frozen=True)
class Settings:
    config: ParallelConfig
    precision: str
    reporter: Reporter

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision is {self.precision[:40]!r}. Choose {FULL} or {HALF}.")
