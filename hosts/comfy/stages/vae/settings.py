"""What a VAE node was asked for."""

from dataclasses import dataclass

from .....core.comm.layout import ParallelConfig
from ...report import Reporter

MODES = "auto", "exact", "tiled"


@dataclass(frozen=True)
class Settings:
    config: ParallelConfig
    reporter: Reporter
    mode: str = "auto"
    tile_size: int = 512
    overlap: int = 64
    temporal_size: int = 64
    temporal_overlap: int = 8

    @property
    def tiles(self) -> tuple[int, int, int, int]:
        return (
            self.tile_size,
            min(self.overlap, self.tile_size // 4),
            self.temporal_size,
            self.temporal_overlap,
        )
