"""Where our nodes meet a sampler.

A node only leaves its settings on the model. They are read when sampling starts, so the order of nodes does not
matter, and all state belongs to one run.
"""

import time
import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any

from comfy.model_patcher import ModelPatcher, create_model_options_clone
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

from ...core.blocks.family import Family, Misfit
from ...core.cache.auto import AutoCacheSettings
from ...core.cache.settings import BlockSettings
from ...core.parallel.layout import SEQUENCE, TEAM, Layout, ParallelConfig
from ...core.workers.pool import NoCollectives
from ...core.workers.wire import CannotSend
from . import ranks
from .auto_run import AutoRun, setup_of, streams_of
from .cache_run import CacheRun
from .conditionings import apart
from .families import family_of, is_unet
from .parallel_run import ParallelRun
from .placement import Placement, check, place
from .report import Reporter
from .requests import CACHE, PARALLEL, Request, attach, outranked

CacheSettings = BlockSettings | AutoCacheSettings
_Summary = tuple[str, list[str], dict[str, Any]]
_KEY = "blockstride"
_HERE = Placement(Layout(()))
_WORK_UNITS = (
    "ComfyUI's MultiGPU CFG Split has this model, and goes first. Remove it and set cfg to 2 in Parallel Config."
)


def with_cache(model: ModelPatcher, settings: CacheSettings, reporter: Reporter) -> ModelPatcher:
    transformer = model.get_model_object("diffusion_model")
    if isinstance(settings, BlockSettings) and (family := family_of(transformer)[0]):
        settings.middle(len(family.blocks(transformer)))  # a bad setting fails on its own node, before anything loads
    return _attach(model, CACHE, settings, reporter)


def with_ranks(model: ModelPatcher, config: ParallelConfig, reporter: Reporter) -> ModelPatcher:
    layout, _ = ranks.fit(config)
    if family := family_of(model.get_model_object("diffusion_model"))[0]:
        check(model, layout, family)  # and again when sampling starts, for the patches after this node
    ranks.start_early(config)
    return _attach(model, PARALLEL, config, reporter)


def _attach(model: ModelPatcher, name: str, settings: Any, reporter: Reporter) -> ModelPatcher:
    model = attach(model, name, settings, reporter)
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, _KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, _sample)
    return model


def _sample(executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: Any, *args: Any, **kwargs: Any) -> Any:
    """The OUTER_SAMPLE wrapper."""
    guider, start = executor.class_obj, time.perf_counter()
    patcher, sample = guider.model_patcher, partial(executor, noise, latent, sampler, sigmas, *args, **kwargs)
    cache, parallel = patcher.get_attachment(CACHE), patcher.get_attachment(PARALLEL)
    family, no_record = family_of(patcher.get_model_object("diffusion_model"))
    shapes = kwargs.get("latent_shapes") or [noise.shape]
    caching, cache_notices = _plan_cache(cache, patcher, no_record)
    placement, notices = _plan_ranks(parallel, guider, shapes, family, no_record)

    def attempt() -> tuple[Any, _Summary | None, _Summary | None]:
        layout = placement.layout
        blocks = caching if isinstance(caching, BlockSettings) else None
        cached: AutoRun | CacheRun | None = CacheRun(blocks, guider, sigmas, family, shapes) if blocks else None
        if isinstance(caching, AutoCacheSettings):
            cached = AutoRun(caching, patcher, setup_of(patcher, sampler, sigmas), streams_of(shapes))
        spread = ParallelRun(patcher, placement, family, blocks, sigmas) if layout.size() > 1 else None
        options, conds = guider.model_options, guider.conds
        guider.model_options = create_model_options_clone(options)
        guider.conds = {name: [dict(cond) for cond in group] for name, group in conds.items()}
        wrap = partial(add_wrapper_with_key, key=_KEY, transformer_options=guider.model_options, is_model_options=True)
        model = (spread.stand_in if spread else patcher).model
        try:
            if cached:
                wrap(WrappersMP.PREDICT_NOISE, wrapper=cached.predict)
            if isinstance(cached, CacheRun):
                wrap(WrappersMP.APPLY_MODEL, wrapper=partial(cached.apply, model, bool(spread)))
                wrap(WrappersMP.PREPARE_SAMPLING, wrapper=partial(cached.prepare, model, layout.size(*SEQUENCE)))
            if spread:
                wrap(WrappersMP.PREPARE_SAMPLING, wrapper=spread.prepare)
            if spread and layout.cfg > 1:
                wrap(WrappersMP.CALC_COND_BATCH, wrapper=partial(apart, model, spread.together))
            elif layout.bands > 1 or (blocks and blocks.can_skip):
                wrap(WrappersMP.CALC_COND_BATCH, wrapper=partial(apart, model, lambda tasks: [t() for t in tasks]))
            return sample(), cached.summary() if cached else None, spread.summary() if spread else None
        except BaseException as error:
            if cached:  # ComfyUI holds on to the error, and through its frames to the stored tensors
                traceback.clear_frames(error.__traceback__)
            raise
        finally:
            guider.model_options, guider.conds = options, conds
            for run in filter(None, (cached, spread)):
                run.close()

    while True:  # each failure gives one thing up, and the run starts again
        try:
            output, cached, spread = attempt()
            break
        except (CannotSend, Misfit) as error:
            if isinstance(error, NoCollectives) and placement.layout.size(*TEAM) > 1:
                placement, notices = _plan_ranks(parallel, guider, shapes, family, no_record)
            elif placement.layout.size() > 1:
                placement = _HERE
                notices.append(f"The model ran in ComfyUI's own process, because {error}.")
            elif caching:
                caching, cache_notices = None, [f"The cache does not fit this model, because {error}."]
            else:
                raise

    seconds = time.perf_counter() - start
    if cache:
        line, remarks, figures = cached or ("skipped nothing", [], {})
        cache.report(line, cache_notices + remarks, figures, seconds)
    if parallel:
        line, remarks, figures = spread or ("one process", [], {"devices": []})
        parallel.report(line, notices + remarks, figures, seconds, placement.reason)
    if second := getattr(guider, "uncond_model_patcher", None):
        for request in {second.get_attachment(CACHE), second.get_attachment(PARALLEL)} - {None}:
            request.reporter.say("not used", ["A dual-model guider runs its second model without this node."])
    return output


def _plan_cache(
    request: Request | None, patcher: ModelPatcher, no_record: str
) -> tuple[CacheSettings | None, list[str]]:
    if request is None:
        return None, []
    if rule := outranked(patcher):
        return None, [rule]
    if isinstance(request.settings, AutoCacheSettings):
        return request.settings, []
    if patcher.get_additional_models_with_key("multigpu"):
        return None, [_WORK_UNITS]
    if is_unet(patcher.get_model_object("diffusion_model")):
        return None, [f"{no_record}, which has no chain of like blocks to skip. Apply Auto Cache works on it."]
    return request.settings, [f"{no_record}, so the cache looked for its blocks itself."] if no_record else []


def _plan_ranks(
    request: Request | None, guider: Any, shapes: Sequence[Any], family: Family | None, no_record: str
) -> tuple[Placement, list[str]]:
    if request is None:
        return _HERE, []
    if guider.model_patcher.get_additional_models_with_key("multigpu"):
        return _HERE, [_WORK_UNITS]
    return place(request.settings, guider, shapes, family, no_record)
