"""Builds workflows in ComfyUI's API format."""

import uuid
from typing import Any

from ..demo.server import Workflow

Link = list[Any]


class Graph:
    def __init__(self) -> None:
        self.nodes: Workflow = {}

    def add(self, kind: str, /, **inputs: Any) -> Link:
        """Returns the node's first output. The node's id is its kind, numbered from the second on."""
        count = sum(node["class_type"] == kind for node in self.nodes.values())
        key = f"{kind}{count + 1 if count else ''}"
        self.nodes[key] = {"class_type": kind, "inputs": inputs}
        return [key, 0]

    def model(self, name: str) -> Link:
        return self.add("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")

    def vae(self, name: str) -> Link:
        return self.add("VAELoader", vae_name=f"{name}.safetensors")

    def text(self, seed: int, tokens: int, width: int) -> Link:
        return self.add("RigText", seed=seed, tokens=tokens, width=width)

    def latent(self, *shape: int, scale: float = 0.0) -> Link:
        """Never served from ComfyUI's cache, so all that follows it runs again."""
        return self.add(
            "RigLatent", shape=" ".join(map(str, shape)), scale=scale, nonce=uuid.uuid4().hex
        )

    def pixels(self, *shape: int) -> Link:
        """As fresh as a latent."""
        return self.add("RigPixels", shape=" ".join(map(str, shape)), nonce=uuid.uuid4().hex)

    def sample(
        self, model: Link, positive: Link, negative: Link, latent: Link, **settings: Any
    ) -> Link:
        usual = {
            "seed": 1,
            "steps": 3,
            "cfg": 2.0,
            "sampler_name": "euler",
            "scheduler": "simple",
            "denoise": 1.0,
        }
        links = {"model": model, "positive": positive, "negative": negative, "latent_image": latent}
        return self.add("KSampler", **links, **usual | settings)
