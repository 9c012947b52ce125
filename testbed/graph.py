"""Builds workflows in ComfyUI's API format."""

import uuid
from typing import Any

from ..demo.server import Workflow

Link = list[Any]
"""A node's id and the index of one of its outputs."""


class Graph:
    """A workflow under construction. Each method adds a node and returns its first output."""

    def __init__(self) -> None:
        self.nodes: Workflow = {}

    def add(self, class_type: str, /, **inputs: Any) -> Link:
        """Add a node. Its id is its class, numbered from the second on: KSampler, KSampler2."""
        count = sum(node["class_type"] == class_type for node in self.nodes.values())
        node_id = f"{class_type}{count + 1}" if count else class_type
        self.nodes[node_id] = {"class_type": class_type, "inputs": inputs}
        return [node_id, 0]

    def model(self, name: str) -> Link:
        return self.add("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")

    def vae(self, name: str) -> Link:
        return self.add("VAELoader", vae_name=f"{name}.safetensors")

    def text(self, seed: int, tokens: int, width: int) -> Link:
        """Add a conditioning of seeded noise, [1, tokens, width]."""
        return self.add("RigText", seed=seed, tokens=tokens, width=width)

    def latent(self, *shape: int, scale: float = 0.0) -> Link:
        """Add a latent that ComfyUI never caches, so all that follows it runs again."""
        return self.add(
            "RigLatent", shape=" ".join(map(str, shape)), scale=scale, nonce=uuid.uuid4().hex
        )

    def pixels(self, *shape: int) -> Link:
        """Add an image that ComfyUI never caches. `shape` is [batch, height, width]."""
        return self.add("RigPixels", shape=" ".join(map(str, shape)), nonce=uuid.uuid4().hex)

    def sample(
        self, model: Link, positive: Link, negative: Link, latent: Link, **settings: Any
    ) -> Link:
        """Add a short KSampler run. `settings` override its inputs."""
        defaults = {
            "seed": 1,
            "steps": 3,
            "cfg": 2.0,
            "sampler_name": "euler",
            "scheduler": "simple",
            "denoise": 1.0,
        }
        links = {"model": model, "positive": positive, "negative": negative, "latent_image": latent}
        return self.add("KSampler", **links, **defaults | settings)
