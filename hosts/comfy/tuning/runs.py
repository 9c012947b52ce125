"""Makes the runs of Tune Cache, through ComfyUI's own sampling."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import comfy.sample
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from comfy.samplers import Sampler
from comfy.utils import ProgressBar
from torch import Tensor

from ....core.base.metrics import psnr
from ....core.optimizations.step_cache.auto_cache import AutoCache, AutoCacheSettings
from ....core.optimizations.step_cache.plan import CachePlan
from ....core.optimizations.step_cache.recording import Recording, Tape
from ....core.optimizations.step_cache.search import Tracks
from ....core.policy.presets import ACCELERATE, EXACT
from ..report import Reporter
from ..sampling.node_requests import requests_of
from ..sampling.requests import with_optimization, with_preset, without_requests

Conditioning = Sequence[Any]
"""ComfyUI's CONDITIONING: pairs of an embedding and its options."""
_QUIET = Reporter("Tune Cache", None)
SEEDS = 2**64
"""How many seeds there are. The one after the last is 0."""

StepCallback = Callable[[int, Tensor, Tensor, int], None]
"""ComfyUI calls it after each step, with the step, the prediction, the latent and the number of
steps.
"""
SigmasFor = Callable[[int | None], Tensor]
"""Returns the schedule for a number of steps, or for None the user's own."""


@dataclass(frozen=True)
class SamplerInputs:
    """What a sampler node is given, apart from the model, the sigmas and the seed."""

    positive: Conditioning
    negative: Conditioning
    latent: Mapping[str, Any]
    cfg: float
    sampler: Sampler
    add_noise: bool = True

    def start(self, model: ModelPatcher) -> Any:
        """Return the latent to start from.

        An empty one gets the channels and size that the model needs.
        """
        spatial = self.latent.get("downscale_ratio_spacial")
        temporal = self.latent.get("downscale_ratio_temporal")
        return comfy.sample.fix_empty_latent_channels(
            model, self.latent["samples"], spatial, temporal
        )

    def run(
        self, model: ModelPatcher, sigmas: Tensor, seed: int, callback: StepCallback | None = None
    ) -> list[Tensor]:
        """Sample, and return the picture's latent, followed by the sound's if there is one."""
        start = self.start(model)
        noise = comfy.sample.prepare_noise(start, seed, self.latent.get("batch_index"))
        if not self.add_noise:
            noise = noise * 0  # it may be nested, which has no zeros_like
        result = comfy.sample.sample_custom(
            model,
            noise,
            self.cfg,
            self.sampler,
            sigmas.clone(),
            self.positive,
            self.negative,
            start,
            noise_mask=self.latent.get("noise_mask"),
            callback=callback,
            disable_pbar=True,
            seed=seed,
        )
        return list(result.unbind()) if result.is_nested else [result]


def worst_psnr(latents: Sequence[Tensor], plain_latents: Sequence[Tensor]) -> float:
    """Return the PSNR of the picture or of the sound, whichever is lower."""
    pairs = zip(latents, plain_latents, strict=True)
    return min(psnr(latent, plain) for latent, plain in pairs if plain.numel())


class TuningRuns:
    """Makes the runs that the tuner asks for. Its seeds count from the user's first one."""

    def __init__(
        self, model: ModelPatcher, inputs: SamplerInputs, sigmas_for: SigmasFor, first_seed: int
    ) -> None:
        accelerate = requests_of(model).get(ACCELERATE)
        if accelerate:  # its cache must go, and its ranks may stay
            exact = replace(accelerate.optimization_config, quality=EXACT)
            model = with_preset(without_requests(model, ACCELERATE), exact, _QUIET)
        self._model = without_requests(model, AutoCache.name)
        self._inputs = inputs
        self._sigmas_for = sigmas_for
        self._first_seed = first_seed
        self._plain_latents: dict[int, list[Tensor]] = {}
        self._progress_bar = ProgressBar(1)
        self._done = 0

    def progress(self, done: int, total: int) -> None:
        """Show the progress in model calls, and raise if the user has cancelled."""
        model_management.throw_exception_if_processing_interrupted()
        if (done, total) != (self._done, self._progress_bar.total):
            self._done = done
            self._progress_bar.update_absolute(done, total)

    def record(self, seed: int) -> Tracks:
        """Make the plain run for this seed, and return what it predicted in each step."""
        tape = Tape()
        model = with_optimization(self._model, Recording, tape, _QUIET)
        sigmas = self._sigmas_for(None)
        self._plain_latents[seed] = self._run(model, sigmas, seed, len(sigmas) - 1)
        return tape.tracks()

    def planned(self, seed: int, plan: CachePlan) -> float:
        """Return the PSNR of a run with this plan."""
        model = with_optimization(self._model, AutoCache, AutoCacheSettings(plan=plan), _QUIET)
        latents = self._run(model, self._sigmas_for(None), seed, len(plan.computed))
        return worst_psnr(latents, self._plain_latents[seed])

    def shortened(self, seed: int, steps: int) -> float:
        """Return the PSNR of a run with fewer steps and no cache."""
        latents = self._run(self._model, self._sigmas_for(steps), seed, steps)
        return worst_psnr(latents, self._plain_latents[seed])

    def _run(
        self, model: ModelPatcher, sigmas: Tensor, seed: int, model_calls: int
    ) -> list[Tensor]:
        def show_progress(step: int, denoised: Tensor, x: Tensor, steps: int) -> None:
            calls_done = model_calls * min(step + 1, steps) // steps
            self._progress_bar.update_absolute(self._done + calls_done)

        return self._inputs.run(model, sigmas, (self._first_seed + seed) % SEEDS, show_progress)
