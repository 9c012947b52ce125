"""Every way of doing less work that the quality benchmark compares, each over a range of its settings."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .subjects import SCORING, TUNING, Subject  # isort: skip  (it sets ComfyUI's flags)

import torch
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_easycache import EasyCacheNode, LazyCacheNode
from torch import Tensor
from torch.utils._pytree import tree_map

from ..core.optimizations.block_cache.settings import (
    BlockSettings,
    DBCacheSettings,
    DBPruneSettings,
)
from ..core.optimizations.step_cache.auto_cache import AutoCacheSettings
from ..core.optimizations.step_cache.plan import Plan
from ..core.optimizations.step_cache.tuner import Tuner
from ..hosts.comfy.sampling.workload import is_flow, setup_of
from ..hosts.comfy.tuning.runs import TuningRuns
from ..hosts.comfy.tuning.schedules import scheduled, thinned

SPEEDUPS = 1.5, 2.0, 3.0
SOLVERS = "euler", "res_multistep", "ipndm", "ipndm_v", "uni_pc"
_WINDOWS = (0.15, 0.95), (0.0, 0.95), (0.0, 0.85)
_THRESHOLDS = 1.0, 0.6, 0.35, 0.2, 0.1, 0.05


@dataclass(frozen=True)
class Scene:
    model: str
    slices: Sequence[Sequence[float]]
    cfg: float = 1.0
    sampler: str = "euler"
    seeds: int = 8
    scheduler: str | None = None
    """ComfyUI's, in place of the slices' sigmas, which then give only the number of steps."""


@dataclass(frozen=True)
class Point:
    method: str
    setting: str
    work: float
    """How many times fewer blocks ran."""
    clock: float
    psnr: Sequence[float]
    """Of the pictures, or of video and audio."""


def _with_a_copy(executor: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """In fp32 EasyCache writes over the sampler's latent, which would ruin its score."""
    return executor(tree_map(torch.clone, x), *args, **kwargs)


class Contest:
    def __init__(self, subject: Subject, scene: Scene) -> None:
        self._subject, self._scene = subject, scene
        self._job = subject.job(SCORING, scene.cfg, scene.sampler)
        self._slices = [
            self._scheduled(len(one) - 1) if scene.scheduler else torch.tensor(one)
            for one in scene.slices
        ]
        subject.sample(subject.model, self._job, [thinned(self._slices[0], 1)])  # a warm-up
        self._plain = subject.sample(subject.model, self._job, self._slices)

    def baselines(self) -> Iterator[Point]:
        """Auto Cache, and at the very work that it did, the two things that need no choice of steps."""
        model, (sigmas, *later) = self._subject.model, self._slices
        for speedup in SPEEDUPS:
            yield (ours := self.ours("Auto Cache", f"{speedup:g}", AutoCacheSettings(speedup)))
            counts = [max(1, round((len(one) - 1) / ours.work)) for one in self._slices]
            yield replace(
                self.fewer(self._scene.sampler, counts), method="fewer steps", setting=ours.setting
            )
            if not later:
                even = [index * (len(sigmas) - 1) // counts[0] for index in range(counts[0])]
                plan = Plan(setup_of(model, self._job.sampler, sigmas), even)
                yield self.ours("even spacing", ours.setting, AutoCacheSettings(plan=plan))

    def solvers(self, speedups: Sequence[float] = SPEEDUPS) -> Iterator[Point]:
        for counts in dict.fromkeys(
            tuple(max(1, round((len(s) - 1) / x)) for s in self._slices) for x in speedups
        ):
            for solver in SOLVERS:
                yield self.fewer(solver, counts)

    def rivals(self) -> Iterator[Point]:
        """A UNet has no blocks to skip, and this one no place for EasyCache."""
        yield from self._tuned()
        blocks = self._subject.has_blocks
        for name, usual in (
            ("DBCache", DBCacheSettings()),
            ("DBPrune", DBPruneSettings()),
        ) * blocks:
            for times in (0.5, 1, 2, 4):
                settings = replace(usual, threshold=times * usual.threshold)
                yield self.ours(
                    name, "default" if times == 1 else f"{settings.threshold:g}", settings
                )
        for node in [EasyCacheNode] * blocks + [LazyCacheNode]:
            for window in _WINDOWS:
                yield from _until_slow(partial(self._stock, node, window), _THRESHOLDS)

    def ours(self, method: str, setting: str, settings: AutoCacheSettings | BlockSettings) -> Point:
        return self._point(method, setting, self._subject.cached(settings))

    def fewer(self, solver: str, counts: Sequence[int]) -> Point:
        """On the same sigmas thinned out, or on the scheduler's own for so many steps, whichever is better."""
        job, ways = (
            self._subject.job(SCORING, self._scene.cfg, solver),
            [list(map(thinned, self._slices, counts))],
        )
        ways += [[self._scheduled(counts[0])]] if self._scene.scheduler else []
        points = [
            self._point("best solver", solver, self._subject.model, job, slices) for slices in ways
        ]
        return max(points, key=lambda point: point.psnr[0])

    def _scheduled(self, steps: int) -> Tensor:
        return scheduled(
            self._subject.model, self._scene.sampler, str(self._scene.scheduler), steps, 1.0
        )

    def _tuned(self) -> Iterator[Point]:
        """As the node does it, for 3x, on other prompts and seeds."""
        model, (sigmas, *later) = self._subject.model, self._slices
        if not later and len(sigmas) > 4:
            job = self._subject.job(TUNING, self._scene.cfg, self._scene.sampler)
            runs = TuningRuns(
                model, job, lambda steps: thinned(sigmas, steps) if steps else sigmas, TUNING
            )
            for point in Tuner(
                runs, setup_of(model, job.sampler, sigmas), is_flow(model), seeds=1
            ).tune(3.0, 0.0)[1]:
                yield self.ours(
                    "tuned plan", str(list(point.plan.computed)), AutoCacheSettings(plan=point.plan)
                )

    def _stock(self, node: Any, window: tuple[float, float], threshold: float) -> Point:
        model = self._subject.model.clone()
        model.add_wrapper(WrappersMP.DIFFUSION_MODEL, _with_a_copy)
        (model,) = node.execute(model, threshold, *window, False).args
        holder = model.model_options["transformer_options"]["easycache"]
        holder.subsample_factor = (
            1  # its usual eighth of each side is too few on latents this small
        )
        return self._point(holder.name, f"{threshold:g} in {window}", model)

    def _point(
        self, method: str, setting: str, model: Any, job: Any = None, slices: Any = None
    ) -> Point:
        sample, plain = (
            self._subject.sample(model, job or self._job, slices or self._slices),
            self._plain,
        )
        gains = plain.blocks / sample.blocks, plain.seconds / sample.seconds
        return Point(method, setting, *gains, Subject.scores(sample, plain))


def _until_slow(measure: Callable[[float], Point], thresholds: Iterable[float]) -> Iterator[Point]:
    for threshold in thresholds:
        yield (point := measure(threshold))
        if point.work < SPEEDUPS[0]:
            break
