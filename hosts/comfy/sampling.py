"""Where our nodes meet a sampler.

A node only leaves its settings on the model. They are read when sampling starts, so the order of nodes does not
matter, and all state belongs to one run.
"""

import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from comfy.model_patcher import ModelPatcher, create_model_options_clone
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

from ...core.blocks.family import Misfit
from ...core.cache.auto import AutoCacheSettings
from ...core.cache.settings import BlockSettings
from ...core.parallel.layout import Layout, ParallelConfig
from ...core.workers.wire import CannotSend
from . import patches, ranks
from .auto_run import AutoRun, setup_of, streams_of
from .cache_run import CacheRun, has_one_side
from .families import family_of, is_unet
from .parallel_run import ParallelRun
from .report import Reporter
from .requests import CACHE, PARALLEL, Request, attach, outranked

CacheSettings = BlockSettings | AutoCacheSettings
_Summary = tuple[str, list[str], dict[str, Any]]
_KEY = "blockstride"
_WORK_UNITS = (
    "ComfyUI's MultiGPU CFG Split has this model, and goes first. Remove it and set cfg to 2 in Parallel Config."
)


def with_cache(model: ModelPatcher, settings: CacheSettings, reporter: Reporter) -> ModelPatcher:
    transformer = model.get_model_object("diffusion_model")
    if isinstance(settings, BlockSettings) and (family := family_of(transformer)[0]):
        settings.middle(len(family.blocks(transformer)))  # a bad setting fails on its own node, before anything loads
    return _attach(model, CACHE, settings, reporter)


def with_ranks(model: ModelPatcher, config: ParallelConfig, reporter: Reporter) -> ModelPatcher:
    ranks.start_early(config, splits=family_of(model.get_model_object("diffusion_model"))[0] is not None)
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
    layout, notices = _plan_ranks(parallel, guider, no_record)

    def attempt(layout: Layout | None) -> tuple[Any, _Summary | None, _Summary | None]:
        blocks = caching if isinstance(caching, BlockSettings) else None
        cached: AutoRun | CacheRun | None = CacheRun(blocks, guider, sigmas, family, shapes) if blocks else None
        if isinstance(caching, AutoCacheSettings):
            cached = AutoRun(caching, patcher, setup_of(patcher, sampler, sigmas), streams_of(shapes))
        spread = ParallelRun(patcher, layout, family, blocks) if layout else None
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
                wrap(
                    WrappersMP.PREPARE_SAMPLING, wrapper=partial(cached.prepare, model, layout.ulysses if layout else 1)
                )
            if spread:
                wrap(WrappersMP.PREPARE_SAMPLING, wrapper=spread.prepare)
            if spread and layout and layout.cfg > 1:
                wrap(WrappersMP.CALC_COND_BATCH, wrapper=partial(_apart, model, spread.together))
            elif blocks and blocks.can_skip:
                wrap(WrappersMP.CALC_COND_BATCH, wrapper=partial(_apart, model, lambda tasks: [t() for t in tasks]))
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
            output, cached, spread = attempt(layout)
            break
        except (CannotSend, Misfit) as error:
            if layout:
                layout = None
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
        parallel.report(line, notices + remarks, figures, seconds)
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


def _plan_ranks(request: Request | None, guider: Any, no_record: str) -> tuple[Layout | None, list[str]]:
    if request is None:
        return None, []
    if guider.model_patcher.get_additional_models_with_key("multigpu"):
        return None, [_WORK_UNITS]
    layout, notices = request.settings.fit(ranks.gpus())
    if no_record and layout.ulysses > 1:
        layout = layout.without_ulysses()
        notices.append(f"{no_record}, so ranks share its conditionings and not its tokens.")
        if has_one_side(guider):
            return None, [*notices, "At a cfg of 1 there is only one."]
    return layout if len(layout.devices) > 1 else None, notices


def _apart(
    ours: Any, run: Callable[[Sequence[Any]], list[Any]], executor: Any, model: Any, conds: Any, *rest: Any
) -> Any:
    """The CALC_COND_BATCH wrapper: evaluates each conditioning by itself.

    ComfyUI batches them or not by free memory and prompt length, which must decide neither what the cache skips nor
    whether ranks work. Patches inside blocks, such as NAG, may need the batch, and keep it.
    """
    live = [index for index, cond in enumerate(conds) if cond]
    if model is not ours or len(live) < 2 or patches.in_blocks(rest[-1].get("transformer_options", {})):
        return executor(model, conds, *rest)
    alone = [[cond if other == index else None for other, cond in enumerate(conds)] for index in live]
    results = dict(zip(live, run([partial(executor, model, one, *rest) for one in alone]), strict=True))
    return [results.get(index, results[live[0]])[index] for index in range(len(conds))]
