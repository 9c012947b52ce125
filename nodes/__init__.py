"""The nodes' schemas and wiring.

Workflows store widget values by position, so a new input goes last and is optional.
"""

from pathlib import Path

import folder_paths
from comfy_api.latest import ComfyExtension, io

from .cache import ApplyAutoCache, ApplyDBCache, ApplyDBPrune
from .demo import DemoPrompt
from .parallel import ParallelConfigNode, ParallelVAEDecode
from .tuning import LoadCachePlan, TuneCache


class Extension(ComfyExtension):  # type: ignore[misc]
    async def on_load(self) -> None:
        for kind in ("diffusion_models", "vae"):
            folder_paths.add_model_folder_path(kind, str(Path(__file__).parents[1] / "demo" / "models" / kind))

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        caches = ApplyAutoCache, ApplyDBCache, ApplyDBPrune, TuneCache, LoadCachePlan
        return [*caches, ParallelConfigNode, ParallelVAEDecode, DemoPrompt]
