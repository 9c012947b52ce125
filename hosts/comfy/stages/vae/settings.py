"""What a VAE node was asked for."""

from dataclasses import dataclass

from .....core.comm.parallel_config import ParallelConfig
from ...report import Reporter

MODES = ("auto", "exact", "tiled")


@dataclass(frozen=True)
class Settings:
    """The inputs of a VAE node. The sizes are in pixels and frames, and matter only for tiles."""

    config: ParallelConfig
    reporter: Reporter
    mode: str = "auto"
    tile_size: int = 512
    overlap: int = 64
    temporal_size: int = 64
    temporal_overlap: int = 8

    def tiled_node_arguments(self) -> tuple[int, int, int, int]:
        """Return the sizes as ComfyUI's tiled nodes take them, overlapping at most a quarter."""
        overlap = min(self.overlap, self.tile_size // 4)
        return self.tile_size, overlap, self.temporal_size, self.temporal_overlap
