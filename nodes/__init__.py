"""The nodes' schemas and wiring.

Workflows store widget values by position, so a new input goes last and is optional. A node whose
output reports later is `not_idempotent`, or ComfyUI would give it the cached output of a twin with
another id. The engine is imported where a node runs, since importing all of it would slow ComfyUI's
start.
"""

import folder_paths
from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from ..hosts.comfy.install import paths
from ..hosts.comfy.queue import service as queue_service
from ..hosts.comfy.ranks import pool
from ..hosts.comfy.server import input_order, routes
from ..hosts.comfy.server.warm_up import install as install_warm_up
from .accelerate import Accelerate
from .bake import BakeModel
from .cache import ApplyAutoCache, ApplyDBCache, ApplyDBPrune
from .compare import Compare
from .demo import DemoPrompt
from .parallel import ParallelConfigNode
from .pipelines import LoadPipeline, RunPipeline
from .stages import ParallelControlNet, ParallelTextEncoder, ParallelVAE, ParallelVAEDecode
from .steps import ApplyFastAttention, AttentionBackend, CompileBlocks
from .tuning import CalibrateAttention, LoadCachePlan, TuneCache
from .upscale import ParallelUpscale, ParallelUpscaleModel
from .warm_up import WarmUpSteps


class Extension(ComfyExtension):  # type: ignore[misc]
    async def on_load(self) -> None:
        for kind, folder in paths.DEMO_MODELS.items():
            folder_paths.add_model_folder_path(kind, folder)
        pool.open_lobby()
        server = getattr(PromptServer, "instance", None)
        if server:
            server.add_on_prompt_handler(input_order.model_first)
            routes.install(server)
            install_warm_up(server)
            queue_service.install(server)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            Accelerate,
            BakeModel,
            ApplyAutoCache,
            ApplyDBCache,
            ApplyDBPrune,
            TuneCache,
            LoadCachePlan,
            ApplyFastAttention,
            CalibrateAttention,
            AttentionBackend,
            CompileBlocks,
            ParallelConfigNode,
            ParallelVAEDecode,
            ParallelVAE,
            ParallelUpscale,
            ParallelUpscaleModel,
            ParallelTextEncoder,
            ParallelControlNet,
            Compare,
            LoadPipeline,
            RunPipeline,
            DemoPrompt,
            WarmUpSteps,
        ]
