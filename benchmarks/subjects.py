"""The models that the quality benchmarks sample in this process, with ComfyUI's own samplers."""

import math
import random
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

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

# The seeds that prompts and noise come from. No default was chosen on the scoring seed.
SCORING = 5000
TUNING = 2000
_SHIFTS = {"demo": 8.0, "rough": 3.0, "rougher": 3.0, "flux": math.exp(1.15), "minimax": 12.0}
_JITTER = {"rough": 0.03, "rougher": 0.5}


@dataclass(frozen=True)
class Sample:
    """The result of a sampling run, with the number of blocks that ran and the time it took."""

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


def _load(name: str) -> ModelPatcher:
    if name == "ddpm":
        return pack.load(str(published.fetch(published.UNET)))
    if name == "flux":  # too narrow for the stock loader to detect
        model = models.build("Flux", train.CONFIG)
        cpu = torch.device("cpu")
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
    """A model, with a counter inside each of its blocks: no cache is trusted to report its own
    work.
    """

    def __init__(self, name: str, seeds: int) -> None:
        self.model = _load(name)
        self.name = name
        self._seeds = seeds
        self._blocks = 0
        self._decoded: dict[bytes, Tensor] = {}
        vae_file = next(models.DEMO.parents[1].glob("vae/*"))
        self._vae = comfy.sd.VAE(load_torch_file(str(vae_file)), dtype=torch.float32)
        self.has_blocks = name != "ddpm"
        transformer = self.model.model.diffusion_model
        spec, _ = spec_of(transformer)
        blocks = [transformer]
        if spec and self.has_blocks:
            blocks = [block for _, block in spec.blocks(transformer)]
        for block in blocks:
            first_linear = next(layer for layer in block.modules() if isinstance(layer, nn.Linear))
            first_linear.register_forward_hook(self._count)

    def _count(self, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        """Count a block once for each CFG branch in the batch."""
        self._blocks += 1 if self.name == "minimax" else len(output) // self._seeds

    def cached(self, settings: AutoCacheSettings | BlockSettings) -> ModelPatcher:
        """Return a clone of the model with the cache that these settings are for."""
        kind = BlockCache if isinstance(settings, BlockSettings) else AutoCache
        return with_optimization(self.model, kind, settings, Reporter("", None))

    def job(self, source: int, cfg: float, sampler: str) -> SamplerInputs:
        """Return inputs for a batch of seeds, each with its own prompt. MiniMax H3 takes one."""
        rng = random.Random(source)
        prompts = [
            " ".join(rng.choice(words) for words in vocabulary.SLOTS.values())
            for _ in range(self._seeds)
        ]
        text = torch.stack([vocabulary.embed(prompt) for prompt in prompts])
        latent: Tensor | NestedTensor
        if self.name == "ddpm":
            latent = torch.zeros(self._seeds, 3, 32, 32)
        elif self.name == "flux":
            latent = torch.zeros(self._seeds, 16, 16, 16)
        elif self.name == "minimax":
            text = text[:1, :, :16]
            latent = NestedTensor([torch.zeros(1, 24, 4, 16, 16), torch.zeros(1, 32, 2, 8)])
        else:
            latent = torch.zeros(self._seeds, 16, 1, 16, 16)  # a video of one frame
        positive = [[text, {"pooled_output": None}]]
        negative = [[torch.zeros_like(text), {"pooled_output": None}]]
        return SamplerInputs(
            positive, negative, {"samples": latent}, cfg, samplers.sampler_object(sampler)
        )

    def sample(
        self, model: ModelPatcher, job: SamplerInputs, slices: Sequence[Tensor], seed: int = SCORING
    ) -> Sample:
        """Run one sampler for each slice of the sigmas, each continuing the one before."""
        self._blocks = 0
        start = time.perf_counter()
        for sigmas in slices:
            latents = job.run(model, sigmas, seed)
            job = replace(job, latent={"samples": latents[0]}, add_noise=False)
        seconds = time.perf_counter() - start
        if self.name == "ddpm":
            return Sample([pack.pictures(latents[0])], self._blocks, seconds)
        if self.name == "flux":  # it was trained in the demo's latent space
            normalised = latent_formats.Flux().process_in(latents[0])
            latents = [latent_formats.Wan21().process_out(normalised[:, :, None])]
        streams = latents if len(latents) > 1 else [self._pictures(latents[0])]
        return Sample(streams, self._blocks, seconds)

    def _pictures(self, latent: Tensor) -> Tensor:
        """Decode a latent only once.

        Many settings come to the same latent, and decoding takes longer than a short run.
        """
        key = latent.numpy().tobytes()
        if key not in self._decoded:
            self._decoded[key] = self._vae.decode(latent)
        return self._decoded[key]

    @staticmethod
    def scores(sample: Sample, plain: Sample) -> list[float]:
        """Return the PSNR of each stream against the plain run's."""
        peak = 1.0 if len(plain.streams) == 1 else None
        return [
            psnr(stream, reference, peak)
            for stream, reference in zip(sample.streams, plain.streams, strict=True)
        ]
