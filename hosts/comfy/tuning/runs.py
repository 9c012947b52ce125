"""The runs that Tune Cache makes, through ComfyUI's own sampling."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import comfy.sample
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from comfy.utils import ProgressBar
from torch import Tensor

from ....core.base.metrics import psnr
from ....core.optimizations.step_cache.auto_cache import AutoCache, AutoCacheSettings
from ....core.optimizations.step_cache.plan import Plan
from ....core.optimizations.step_cache.recording import Recording, Tape
from ....core.optimizations.step_cache.search import Tracks
from ....core.policy.presets import ACCELERATE, EXACT
from ..report import Reporter
from ..sampling.node_requests import requests_of
from ..sampling.requests import with_optimization, with_preset, without

_QUIET = Reporter("Tune Cache", None)


@dataclass(frozen=True)
class Job:
    """What a sampler node is given, but for the model, the sigmas and the seed."""

    positive: Any
    negative: Any
    latent: Mapping[str, Any]
    cfg: float
    sampler: Any
    add_noise: bool = True

    def start(self, model: ModelPatcher) -> Any:
        ratios = (self.latent.get(f"downscale_ratio_{axis}") for axis in ("spacial", "temporal"))
        return comfy.sample.fix_empty_latent_channels(model, self.latent["samples"], *ratios)

    def run(
        self, model: ModelPatcher, sigmas: Tensor, seed: int, callback: Any = None
    ) -> list[Tensor]:
        """The picture's latent, and the sound's if there is one."""
        start = self.start(model)
        noise = (
            comfy.sample.prepare_noise(start, seed, self.latent.get("batch_index")) * self.add_noise
        )
        inputs = (
            model,
            noise,
            self.cfg,
            self.sampler,
            sigmas.clone(),
            self.positive,
            self.negative,
            start,
        )
        result = comfy.sample.sample_custom(
            *inputs, self.latent.get("noise_mask"), callback, True, seed
        )
        return list(result.unbind()) if result.is_nested else [result]


class Runs:
    """A `Sampling` for the tuner. With video and audio, a score is that of the worse."""

    def __init__(
        self, model: ModelPatcher, job: Job, sigmas: Callable[[int | None], Tensor], seed: int
    ) -> None:
        """`sigmas` gives the schedule for fewer steps, or for None the user's own."""
        if accelerated := requests_of(model).get(ACCELERATE):  # its ranks stay
            model = with_preset(
                without(model, ACCELERATE),
                replace(accelerated.optimization_config, quality=EXACT),
                _QUIET,
            )
        self._model, self._job, self._sigmas, self._seed = (
            without(model, AutoCache.name),
            job,
            sigmas,
            seed,
        )
        self._plain: dict[int, list[Tensor]] = {}
        self._bar, self._done = ProgressBar(1), 0

    def progress(self, done: int, total: int) -> None:
        model_management.throw_exception_if_processing_interrupted()
        if (done, total) != (self._done, self._bar.total):
            self._done = done
            self._bar.update_absolute(done, total)

    def record(self, seed: int) -> Tracks:
        model, sigmas = (
            with_optimization(self._model, Recording, tape := Tape(), _QUIET),
            self._sigmas(None),
        )
        self._plain[seed] = self._run(model, sigmas, seed, len(sigmas) - 1)
        return tape.tracks()

    def planned(self, seed: int, plan: Plan) -> float:
        model = with_optimization(self._model, AutoCache, AutoCacheSettings(plan=plan), _QUIET)
        return self._score(seed, self._run(model, self._sigmas(None), seed, len(plan.computed)))

    def shortened(self, seed: int, steps: int) -> float:
        return self._score(seed, self._run(self._model, self._sigmas(steps), seed, steps))

    def _score(self, seed: int, result: Sequence[Tensor]) -> float:
        return min(
            psnr(ours, plain)
            for ours, plain in zip(result, self._plain[seed], strict=True)
            if plain.numel()
        )

    def _run(self, model: ModelPatcher, sigmas: Tensor, seed: int, work: int) -> list[Tensor]:
        def stepped(step: int, denoised: Any, x: Any, steps: int) -> None:
            self._bar.update_absolute(self._done + work * min(step + 1, steps) // steps)

        return self._job.run(model, sigmas, (self._seed + seed) % 2**64, stepped)
