"""The nodes' schemas and wiring.

Workflows store widget values by position, so a new input goes last and is optional. A node whose output reports
later is `not_idempotent`, or ComfyUI would give it the cached output of a twin with another id.
"""

import folder_paths
from comfy_api.latest import ComfyExtension, io

from ..hosts.comfy import installation, ranks
from .cache import ApplyAutoCache, ApplyDBCache, ApplyDBPrune
from .demo import DemoPrompt
from .parallel import ParallelConfigNode
from .stages import ParallelControlNet, ParallelTextEncoder, ParallelVAE, ParallelVAEDecode
from .tuning import LoadCachePlan, TuneCache


class Extension(ComfyExtension):  # type: ignore[misc]
    async def on_load(self) -> None:
        for kind, folder in installation.DEMO_MODELS.items():
            folder_paths.add_model_folder_path(kind, folder)
        ranks.open_lobby()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        caches = ApplyAutoCache, ApplyDBCache, ApplyDBPrune, TuneCache, LoadCachePlan
        stages = ParallelVAEDecode, ParallelVAE, ParallelTextEncoder, ParallelControlNet
        return [*caches, ParallelConfigNode, *stages, DemoPrompt]
