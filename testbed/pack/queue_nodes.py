"""Nodes for queues: a detailer as other packs have, and a card with room for only one model."""

import time
from typing import Any, ClassVar

from comfy import model_management

import nodes


class RigDetailer:
    """Samples the middle of a picture again. Like Impact Pack's, it also gives a pipe of models."""

    RETURN_TYPES = ("IMAGE", "RIG_PIPE")
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        types = {"image": "IMAGE", "model": "MODEL", "vae": "VAE", "seed": "INT"}
        types |= {"positive": "CONDITIONING", "negative": "CONDITIONING"}
        return {"required": {name: (link_type, {}) for name, link_type in types.items()}}

    def run(
        self, image: Any, model: Any, vae: Any, seed: int, positive: Any, negative: Any
    ) -> tuple[Any, ...]:
        result = image.clone()
        for picture in result:
            middle = picture[32:96, 32:96]
            latent = {"samples": vae.encode(middle[None])}
            settings = (seed, 4, 1.0, "euler", "simple", positive, negative)
            (latent,) = nodes.common_ksampler(model, *settings, latent, denoise=0.4)
            middle.copy_(vae.decode(latent["samples"]).reshape(middle.shape))
        return result, (model, vae)


class RigSmallCard:
    """Makes the CPU stand in for a card that holds one large model, and takes time to load one.

    It counts the loads, which the next one of these nodes reports.
    """

    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True
    _stock: ClassVar[dict[str, Any]] = {}
    _resident: ClassVar[list[Any]] = []
    _loads: ClassVar[list[str]] = []

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"load_seconds": ("FLOAT", {}), "nonce": ("STRING", {})}}

    def run(self, load_seconds: float, nonce: str) -> dict[str, Any]:
        """With `load_seconds` at 0, the card is the CPU again."""
        vars(model_management).update(self._stock)
        loads = list(self._loads)
        self._loads.clear()
        self._resident.clear()
        if load_seconds:
            self._install(load_seconds)
        return {"ui": {"loads": loads}}

    def _install(self, load_seconds: float) -> None:
        load_models_gpu = model_management.load_models_gpu
        self._stock["load_models_gpu"] = load_models_gpu
        self._stock["minimum_inference_memory"] = model_management.minimum_inference_memory

        def load(patchers: Any, *args: Any, **kwargs: Any) -> Any:
            for patcher in patchers:
                is_vae = hasattr(patcher.model, "decode")
                if not is_vae and patcher.model not in self._resident:
                    self._resident[:] = [patcher.model]
                    self._loads.append(type(patcher.model).__name__)
                    time.sleep(load_seconds)
            return load_models_gpu(patchers, *args, **kwargs)

        model_management.load_models_gpu = load
        model_management.minimum_inference_memory = model_management.get_total_memory
