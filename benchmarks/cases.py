"""What is measured: stock workflows on models of a real width, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..rig import models
from ..rig.graph import Graph

TEXT = 512, 4096  # tokens and width, as T5 gives them to both families


@dataclass(frozen=True)
class Case:
    about: str
    file: str
    write: Callable[[Path], None]
    latent: tuple[int, ...]
    node: dict[str, Any]
    """The inputs of the Blockstride node under test."""
    target: float
    steps: int = 1
    cfg: float = 1.0
    kind: str = "ParallelConfig"

    @property
    def cached(self) -> bool:
        return self.kind != "ParallelConfig"

    def workflow(self, ours: bool, warm_up: bool = False) -> Graph:
        """A warm-up loads everything and starts the ranks, on a small latent."""
        graph, (folder, name) = Graph(), self.file.split("/")
        latent = graph.latent(*self.latent[:-2], *((8, 8) if warm_up else self.latent[-2:]), scale=1.0)
        if folder == "vae":
            config = {"config": [graph.add("BlockstrideParallelConfig", **self.node)[0], 1]} if ours else {}
            result = graph.add(
                "BlockstrideVAEDecode" if ours else "VAEDecode", samples=latent, vae=graph.vae(name), **config
            )
        else:
            model = graph.model(name)
            if ours:
                model = graph.add(f"Blockstride{self.kind}", model=model, **self.node)
            texts = graph.text(0, *TEXT), graph.text(1, *TEXT)
            result = graph.sample(model, *texts, latent, steps=1 if warm_up else self.steps, cfg=self.cfg)
        graph.add("RigSave", value=result)
        return graph


def cases(devices: str) -> dict[str, Case]:
    """A CPU gets a few blocks and about 2,000 tokens. A GPU gets more of both, so that a run takes seconds."""
    cpu, ranks = "cpu" in devices, {"devices": devices}
    blocks, video, steps = (4, (1, 16, 2, 64, 64), 1) if cpu else (30, (1, 16, 9, 60, 104), 4)
    double, single, picture = (1, 2, (1, 16, 80, 80)) if cpu else (4, 8, (1, 16, 128, 128))
    still, clip = ((1, 16, 64, 64), (1, 16, 2, 32, 32)) if cpu else ((1, 16, 256, 256), video)
    wan = (
        f"Wan 1.3B's width, {blocks} blocks, {video[2] * video[3] * video[4] // 4} tokens",
        "diffusion_models/wan",
        partial(models.wan, dim=1536, num_heads=12, ffn_dim=8960, num_layers=blocks),
        video,
    )
    # What runs outside the blocks is never skipped, so the caches are timed at the real depth.
    frames = (1, 16, 1, 32, 32) if cpu else video
    deep = (
        f"Wan 1.3B, 30 blocks, {frames[2] * frames[3] * frames[4] // 4} tokens",
        "diffusion_models/deep_wan",
        partial(models.wan, dim=1536, num_heads=12, ffn_dim=8960, num_layers=30),
        frames,
    )
    # Random weights say nothing about when to skip, so the threshold lets every step after the warm-up go.
    eager = {"threshold": 10.0, "warmup_steps": 2}
    flux = (
        f"Flux.1's width, {double} + {single} blocks, {picture[2] * picture[3] // 4 + TEXT[0]} tokens",
        "diffusion_models/flux",
        partial(models.flux, heads=24, double=double, single=single, text=TEXT[1]),
        picture,
    )
    flux_vae = f"Flux.1's VAE, {8 * still[3]} x {8 * still[2]}", "vae/flux", partial(models.flux_vae, width=128), still
    size = f"{8 * clip[4]} x {8 * clip[3]} x {4 * clip[2] - 3} frames"
    wan_vae = f"Wan 2.1's VAE, {size}", "vae/wan", partial(models.wan_vae, width=96), clip
    return {
        "ulysses-wan": Case(*wan, ranks, 1.85, steps),
        "cfg-wan": Case(*wan, ranks | {"cfg": 2}, 1.9, steps, cfg=5.0),
        "dbcache-wan": Case(*deep, eager, 0.97, steps=8, kind="DBCache"),
        "dbprune-wan": Case(*deep, eager | {"memory_gb": 64.0}, 0.97, steps=8, kind="DBPrune"),
        "auto-wan": Case(*deep, {"speedup": 2.67}, 0.97, steps=8, kind="AutoCache"),
        "ulysses-flux": Case(*flux, ranks, 1.85, steps),
        "vae-flux": Case(*flux_vae, ranks, 1.75),
        "vae-wan": Case(*wan_vae, ranks, 1.75),
    }
