"""The nodes that the editor adds. It can't ask ComfyUI for their schemas."""

from .graph import NodeType

ACCELERATE = NodeType(
    id="BlockstrideAccelerate",
    title="Accelerate",
    inputs={"model": "MODEL"},
    outputs={"MODEL": "MODEL"},
    widgets={"quality": "close", "devices": "auto", "work_ahead": True},
    size=(340, 340),
)
VAE = NodeType(
    id="BlockstrideVAE",
    title="Parallel VAE",
    inputs={"vae": "VAE", "config": "PARALLEL_CONFIG"},
    outputs={"VAE": "VAE"},
    widgets={
        "mode": "exact",
        "tile_size": 512,
        "overlap": 64,
        "temporal_size": 64,
        "temporal_overlap": 8,
    },
    size=(340, 300),
)
UPSCALE_MODEL = NodeType(
    id="BlockstrideUpscaleModel",
    title="Parallel Upscale Model",
    inputs={"upscale_model": "UPSCALE_MODEL", "config": "PARALLEL_CONFIG"},
    outputs={"UPSCALE_MODEL": "UPSCALE_MODEL"},
    widgets={"precision": "full"},
    size=(340, 210),
)
CONFIG = "BlockstrideParallelConfig"
CONFIG_OUTPUT = 1
