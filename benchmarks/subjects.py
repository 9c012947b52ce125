"""The models that the quality benchmark samples, in this process, through ComfyUI's own samplers."""

import math
import random
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..testbed import models, train  # isort: skip  (it sets ComfyUI's flags)

import comfy.sd
import numpy as np
import torch
from comfy import latent_formats, samplers
from comfy.model_patcher import ModelPatcher
from comfy.nested_tensor import NestedTensor
from comfy.utils import load_torch_file
from torch import Tensor, nn

from ..core.base.metrics import psnr
from ..core.optimizations.block_cache.optimization import BlockCache
from ..core.optimizations.block_cache.settings import BlockSettings
from ..core.optimizations.step_cache.auto_cache import AutoCache, AutoCacheSettings
from ..demo import pack, published, vocabulary
from ..hosts.comfy.models.spec_lookup import spec_of
from ..hosts.comfy.report import Reporter
from ..hosts.comfy.sampling.requests import with_optimization
from ..hosts.comfy.tuning.runs import SamplerInputs
from ..testbed.miniatures import WITH_RECORD

SCORING, TUNING = 5000, 2000
"""Where prompts and noise come from. No default was chosen on the first."""
_SHIFTS = {"demo": 8.0, "rough": 3.0, "rougher": 3.0, "flux": math.exp(1.15), "minimax": 12.0}
_JITTER = {"rough": 0.03, "rougher": 0.5}


@dataclass(frozen=True)
class Sample:
    streams: list[Tensor]
    """The pictures, or the latents of video and audio."""
    blocks: int
    seconds: float


def shifted(model: str, steps: int) -> list[float]:
    """Return the sigmas that a flow model is usually sampled with."""
    shift = _SHIFTS[model]
    return [
        shift * time / (1 + (shift - 1) * time) for time in np.linspace(1, 0, steps + 1).tolist()
    ]


def _load(name: str) -> Any:
    if name == "ddpm":
        return pack.load(str(published.fetch(published.UNET)))
    if name == "flux":  # too narrow for the stock loader to detect
        model, cpu = models.build("Flux", train.CONFIG), torch.device("cpu")
        model.diffusion_model.load_state_dict(load_torch_file(str(train.FILE)))
        return ModelPatcher(model, cpu, cpu)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = (
            models.DEMO
            if name == "demo"
            else Path(folder, "diffusion_models", f"{name}.safetensors")
        )
        if name in _JITTER:
            models.rough(path, _JITTER[name])
        if name == "minimax":
            spec = WITH_RECORD[name]
            models.miniature(
                Path(folder), name, replace(spec, config=spec.config | {"num_layers": 12})
            )
        return comfy.sd.load_diffusion_model(str(path), {"dtype": torch.float32})


class Subject:
    """A model, with a counter inside each of its blocks: no cache is trusted to report its own work."""

    def __init__(self, name: str, seeds: int) -> None:
        self.model, self.name, self._seeds, self._blocks = _load(name), name, seeds, 0
        self._decoded: dict[bytes, Tensor] = {}
        self._vae = comfy.sd.VAE(
            load_torch_file(str(next(models.DEMO.parents[1].glob("vae/*")))), dtype=torch.float32
        )
        transformer = self.model.model.diffusion_model
        spec, _ = spec_of(transformer)
        self.has_blocks = name != "ddpm"
        for block in (
            [block for _, block in spec.blocks(transformer)]
            if spec and self.has_blocks
            else [transformer]
        ):
            next(m for m in block.modules() if isinstance(m, nn.Linear)).register_forward_hook(
                self._count
            )

    def _count(self, layer: nn.Module, args: Any, output: Tensor) -> None:
        self._blocks += 1 if self.name == "minimax" else len(output) // self._seeds

    def cached(self, settings: AutoCacheSettings | BlockSettings) -> Any:
        kind = BlockCache if isinstance(settings, BlockSettings) else AutoCache
        return with_optimization(self.model, kind, settings, Reporter("", None))

    def job(self, source: int, cfg: float, sampler: str) -> SamplerInputs:
        """A batch of seeds, each with a prompt of its own. MiniMax H3 takes only one."""
        rng = random.Random(source)
        prompts = [
            " ".join(rng.choice(words) for words in vocabulary.SLOTS.values())
            for _ in range(self._seeds)
        ]
        text = torch.stack([vocabulary.embed(prompt) for prompt in prompts])
        latent: Any = torch.zeros(self._seeds, 16, *[1] * (self.name != "flux"), 16, 16)
        if self.name == "ddpm":
            latent = torch.zeros(self._seeds, 3, 32, 32)
        if self.name == "minimax":
            text = text[:1, :, :16]
            latent = NestedTensor([torch.zeros(1, 24, 4, 16, 16), torch.zeros(1, 32, 2, 8)])
        branches = [[[side, {"pooled_output": None}]] for side in (text, torch.zeros_like(text))]
        return SamplerInputs(
            branches[0], branches[1], {"samples": latent}, cfg, samplers.sampler_object(sampler)
        )

    def sample(self, model: Any, job: SamplerInputs, slices: Sequence[Tensor], seed: int = SCORING) -> Sample:
        """Each slice of the sigmas is a sampler of its own, which continues the one before."""
        self._blocks, start = 0, time.perf_counter()
        for sigmas in slices:
            latents = job.run(model, sigmas, seed)
            job = replace(job, latent={"samples": latents[0]}, add_noise=False)
        seconds = time.perf_counter() - start
        if self.name == "ddpm":
            return Sample([pack.pictures(latents[0])], self._blocks, seconds)
        if self.name == "flux":  # it was trained in the demo's latent space
            latents = [
                latent_formats.Wan21().process_out(
                    latent_formats.Flux().process_in(latents[0])[:, :, None]
                )
            ]
        return Sample(
            latents if len(latents) > 1 else [self._pictures(latents[0])], self._blocks, seconds
        )

    def _pictures(self, latent: Tensor) -> Tensor:
        """Many settings come to the same latent, and decoding takes longer than a short run."""
        if (key := latent.numpy().tobytes()) not in self._decoded:
            self._decoded[key] = self._vae.decode(latent)
        return self._decoded[key]

    @staticmethod
    def scores(sample: Sample, plain: Sample) -> list[float]:
        peak = 1.0 if len(plain.streams) == 1 else None
        return [
            psnr(ours, theirs, peak)
            for ours, theirs in zip(sample.streams, plain.streams, strict=True)
        ]
