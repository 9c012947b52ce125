"""Every way of doing less work that the quality benchmark compares, each over a range of its
settings.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .subjects import SCORING, TUNING, Subject  # isort: skip  (it sets ComfyUI's flags)

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_easycache import EasyCacheNode, LazyCacheNode
from torch import Tensor

from ..core.base.torch_private import tree_map
from ..core.optimizations.block_cache.settings import (
    BlockSettings,
    DBCacheSettings,
    DBPruneSettings,
)
from ..core.optimizations.step_cache.auto_cache import AutoCacheSettings
from ..core.optimizations.step_cache.plan import CachePlan
from ..core.optimizations.step_cache.tuner import Tuner
from ..hosts.comfy.sampling.workload import is_flow, setup_of
from ..hosts.comfy.tuning.runs import SamplerInputs, TuningRuns
from ..hosts.comfy.tuning.schedules import scheduled, thinned

SPEEDUPS = 1.5, 2.0, 3.0
SOLVERS = "euler", "res_multistep", "ipndm", "ipndm_v", "uni_pc"
_WINDOWS = (0.15, 0.95), (0.0, 0.95), (0.0, 0.85)
_THRESHOLDS = 1.0, 0.6, 0.35, 0.2, 0.1, 0.05


@dataclass(frozen=True)
class Scene:
    """A model and the settings that it is sampled with."""

    model: str
    slices: Sequence[Sequence[float]]
    cfg: float = 1.0
    sampler: str = "euler"
    seeds: int = 8
    scheduler: str | None = None
    """ComfyUI's, in place of the slices' sigmas, which then give only the number of steps."""


@dataclass(frozen=True)
class Point:
    """The speed and quality of one method at one setting."""

    method: str
    setting: str
    work: float
    """How many times fewer blocks ran."""
    clock: float
    psnr: Sequence[float]
    """Of the pictures, or of video and audio."""


def _with_a_copy(executor: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Pass on a copy of the latent. In fp32 EasyCache overwrites it, ruining its own score."""
    return executor(tree_map(torch.clone, x), *args, **kwargs)


class Contest:
    """Scores the methods in one scene against its plain run."""

    def __init__(self, subject: Subject, scene: Scene) -> None:
        self._subject = subject
        self._scene = scene
        self._job = subject.job(SCORING, scene.cfg, scene.sampler)
        self._slices = [
            self._scheduled(len(sigmas) - 1) if scene.scheduler else torch.tensor(sigmas)
            for sigmas in scene.slices
        ]
        subject.sample(subject.model, self._job, [thinned(self._slices[0], 1)])  # a warm-up
        self._plain = subject.sample(subject.model, self._job, self._slices)

    def baselines(self) -> Iterator[Point]:
        """Yield Auto Cache, then fewer steps and evenly spaced forecasts at the work it did."""
        sigmas = self._slices[0]
        for speedup in SPEEDUPS:
            auto_cache = self._cached("Auto Cache", f"{speedup:g}", AutoCacheSettings(speedup))
            yield auto_cache
            counts = self._step_counts(auto_cache.work)
            fewer = self._fewer_steps(self._scene.sampler, counts)
            yield replace(fewer, method="fewer steps", setting=auto_cache.setting)
            if len(self._slices) == 1:
                even = [index * (len(sigmas) - 1) // counts[0] for index in range(counts[0])]
                plan = CachePlan(setup_of(self._subject.model, self._job.sampler, sigmas), even)
                yield self._cached("even spacing", auto_cache.setting, AutoCacheSettings(plan=plan))

    def solvers(self, speedups: Sequence[float] = SPEEDUPS) -> Iterator[Point]:
        """Yield every solver at each distinct number of steps that the speed-ups come to."""
        for counts in dict.fromkeys(self._step_counts(speedup) for speedup in speedups):
            for solver in SOLVERS:
                yield self._fewer_steps(solver, counts)

    def rivals(self) -> Iterator[Point]:
        """Yield the tuned plans, the block caches and ComfyUI's own caches."""
        yield from self._tuned()
        nodes = [LazyCacheNode]
        # A UNet has no blocks to skip, and the one used here has no place for EasyCache.
        if self._subject.has_blocks:
            nodes = [EasyCacheNode, LazyCacheNode]
            for name, defaults in (("DBCache", DBCacheSettings()), ("DBPrune", DBPruneSettings())):
                for factor in (0.5, 1, 2, 4):
                    settings = replace(defaults, threshold=factor * defaults.threshold)
                    label = "default" if factor == 1 else f"{settings.threshold:g}"
                    yield self._cached(name, label, settings)
        for node in nodes:
            for window in _WINDOWS:
                yield from _until_slow(partial(self._stock, node, window), _THRESHOLDS)

    def _step_counts(self, speedup: float) -> tuple[int, ...]:
        """Return how many steps each sampler may take at this speed-up."""
        return tuple(max(1, round((len(sigmas) - 1) / speedup)) for sigmas in self._slices)

    def _cached(
        self, method: str, setting: str, settings: AutoCacheSettings | BlockSettings
    ) -> Point:
        return self._point(method, setting, self._subject.cached(settings))

    def _fewer_steps(self, solver: str, counts: Sequence[int]) -> Point:
        """Score the same sigmas thinned out, or the scheduler's own, whichever is better."""
        job = self._subject.job(SCORING, self._scene.cfg, solver)
        schedules = [list(map(thinned, self._slices, counts))]
        if self._scene.scheduler:
            schedules.append([self._scheduled(counts[0])])
        points = [
            self._point("best solver", solver, self._subject.model, job, slices)
            for slices in schedules
        ]
        return max(points, key=lambda point: point.psnr[0])

    def _scheduled(self, steps: int) -> Tensor:
        return scheduled(
            self._subject.model, self._scene.sampler, str(self._scene.scheduler), steps, 1.0
        )

    def _tuned(self) -> Iterator[Point]:
        """Yield the plans that the tuning node finds for 3x, on other prompts and seeds."""
        model = self._subject.model
        sigmas = self._slices[0]
        if len(self._slices) > 1 or len(sigmas) <= 4:
            return
        job = self._subject.job(TUNING, self._scene.cfg, self._scene.sampler)
        runs = TuningRuns(
            model, job, lambda steps: thinned(sigmas, steps) if steps else sigmas, TUNING
        )
        tuner = Tuner(runs, setup_of(model, job.sampler, sigmas), is_flow(model), seeds=1)
        for point in tuner.tune(speedup=3.0, floor=0.0).curve:
            label = str(list(point.plan.computed))
            yield self._cached("tuned plan", label, AutoCacheSettings(plan=point.plan))

    def _stock(self, node: Any, window: tuple[float, float], threshold: float) -> Point:
        """Score one of ComfyUI's own cache nodes."""
        model = self._subject.model.clone()
        model.add_wrapper(WrappersMP.DIFFUSION_MODEL, _with_a_copy)
        (model,) = node.execute(model, threshold, *window, False).args
        holder = model.model_options["transformer_options"]["easycache"]
        # It usually looks at an eighth of each side, which is too little of latents this small.
        holder.subsample_factor = 1
        return self._point(holder.name, f"{threshold:g} in {window}", model)

    def _point(
        self,
        method: str,
        setting: str,
        model: ModelPatcher,
        job: SamplerInputs | None = None,
        slices: Sequence[Tensor] | None = None,
    ) -> Point:
        """Sample with this model, and score the result against the plain run."""
        sample = self._subject.sample(model, job or self._job, slices or self._slices)
        return Point(
            method,
            setting,
            work=self._plain.blocks / sample.blocks,
            clock=self._plain.seconds / sample.seconds,
            psnr=Subject.scores(sample, self._plain),
        )


def _until_slow(measure: Callable[[float], Point], thresholds: Iterable[float]) -> Iterator[Point]:
    """Yield a point for each threshold, until one is slower than the least speed-up of interest."""
    for threshold in thresholds:
        point = measure(threshold)
        yield point
        if point.work < SPEEDUPS[0]:
            break
