"""Nodes that stand in for other packs, and that look inside ComfyUI's process."""

import gc
import inspect
import json
import sys
from pathlib import Path

import torch

from . import (  # noqa: F401
    axis_patches,
    cache_patches,
    composed,
    habits,
    holders,
    kinds,
    newer,
    patches,
    stages,
    step_patches,
    validation,
)
from .sources import ControlPatch, LoadAs, LoadNarrow, Scene, SmallUNet
from .upscalers import AlterUpscale

sys.path.append(str(Path(__file__).resolve().parents[1] / "newer"))
gc.freeze()  # ComfyUI collects garbage every ten seconds, and the probes look through all objects


class Patch:
    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {
            "required": {"model": ("MODEL", {}), "name": ("STRING", {}), "options": ("STRING", {})}
        }

    def run(self, model, name, options):
        model = model.clone()
        home = next(
            module
            for module in (
                axis_patches,
                cache_patches,
                composed,
                habits,
                holders,
                step_patches,
                kinds,
                newer,
                patches,
            )
            if hasattr(module, name)
        )
        getattr(home, name)(model, **json.loads(options))
        return (model,)


class Inspect:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {
            "required": {"nonce": ("STRING", {})},
            "optional": {"after": ("*", {}), "model": ("MODEL", {})},
        }

    def run(self, nonce, after=None, model=None):
        def left(module):
            """ComfyUI itself leaves a class's own method on an instance when it undoes a patch."""
            return any(
                not inspect.ismethod(vars(module)[name])
                for name in vars(module).keys() & {"forward", "modules", "state_dict"}
            )

        modules = model.model.named_modules() if model else ()
        seen = {"loaded": patches.loaded(), "in_group": torch.distributed.is_initialized()}
        return {
            "ui": {"seen": [seen | {"wrapped": [name for name, module in modules if left(module)]}]}
        }


class CountCaches(Inspect):
    def run(self, nonce, after=None):
        models = sum(type(thing).__name__ == "WanAttentionBlock" for thing in gc.get_objects())
        return {"ui": {"live": [cache_patches.live_caches()], "blocks": [models]}}


class AskRanks(Inspect):
    """The bytes that each of a rank's models has loaded, by the rank's own count."""

    def run(self, nonce, after=None):
        pool = next(
            module.POOL
            for name, module in sys.modules.items()
            if name.endswith(".hosts.comfy.ranks.pool")
        )
        job = (lambda rank: [model.patcher.loaded_size() for model in rank.kept.values()],)
        return {"ui": {"bytes": pool.call(dict.fromkeys(pool.workers, job), lambda: None)}}


class SlowText:
    """A text encoder that is not done until two ranks hold a model."""

    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("CONDITIONING", {})}}

    def run(self, value):
        assert sum(map(bool, AskRanks().run("")["ui"]["bytes"])) == 2, "the ranks have no model yet"
        return (value,)


NODE_CLASS_MAPPINGS = {
    node.__name__: node
    for node in (
        Patch,
        Inspect,
        CountCaches,
        AskRanks,
        SlowText,
        ControlPatch,
        LoadAs,
        LoadNarrow,
        Scene,
        SmallUNet,
        AlterUpscale,
        *stages.NODES,
    )
}
