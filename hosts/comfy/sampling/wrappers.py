"""Where our nodes meet a sampler.

A node only leaves its settings on the model. They are read when sampling starts, so the order of nodes does not
matter, and all state belongs to one run.
"""

import time
import traceback
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from comfy.model_patcher import ModelPatcher, create_model_options_clone
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

from ....core.blocks.family import Family, Misfit
from ....core.cache.settings import BlockSettings
from ....core.parallel.layout import SEQUENCE, TEAM, Layout, ParallelConfig
from ....core.run.savings import Summary
from ....core.techniques.auto_cache import AutoCacheSettings
from ....core.workers.pool import NoCollectives
from ....core.workers.wire import CannotSend
from ..models.families import family_of, is_unet
from ..ranks import pool
from ..ranks.preload import read_early
from ..server.panels import Live
from ..server.report import Reporter
from .cache_run import CacheRun
from .conditionings import apart
from .forecasting import AutoRun, setup_of, streams_of
from .host import ParallelRun
from .requests import BACKEND, CACHE, COMPILE, FAST, PARALLEL, WORK_UNITS, Request, attach, outranked
from .step_run import StepRun, Steps, settle
from .workload import Placement, check, place

CacheSettings = BlockSettings | AutoCacheSettings
_KEY = "blockstride"
_HERE = Placement(Layout(()))
_NAMES = CACHE, PARALLEL, FAST, BACKEND, COMPILE
_UNUSED: dict[str, Summary] = {CACHE: ("skipped nothing", [], {}), PARALLEL: ("one process", [], {"devices": []})}


def with_cache(model: ModelPatcher, settings: CacheSettings, reporter: Reporter) -> ModelPatcher:
    transformer = model.get_model_object("diffusion_model")
    if isinstance(settings, BlockSettings) and (family := family_of(transformer)[0]):
        settings.middle(len(family.blocks(transformer)))  # a bad setting fails on its own node, before anything loads
    return with_request(model, CACHE, settings, reporter)


def with_ranks(model: ModelPatcher, config: ParallelConfig, reporter: Reporter) -> ModelPatcher:
    layout, _ = pool.fit(config)
    if family := family_of(model.get_model_object("diffusion_model"))[0]:
        check(model, layout, family)  # and again when sampling starts, for the patches after this node
    pool.start_early(config)
    read_early(model, layout)
    return with_request(model, PARALLEL, config, reporter)


def with_request(model: ModelPatcher, name: str, settings: Any, reporter: Reporter) -> ModelPatcher:
    model = attach(model, name, settings, reporter)
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, _KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, _sample)
    return model


def _sample(executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: Any, *args: Any, **kwargs: Any) -> Any:
    """The OUTER_SAMPLE wrapper."""
    guider, start = executor.class_obj, time.perf_counter()
    patcher, sample = guider.model_patcher, partial(executor, noise, latent, sampler, sigmas, *args, **kwargs)
    requests = {name: request for name in _NAMES if (request := patcher.get_attachment(name))}
    family, no_record = family_of(patcher.get_model_object("diffusion_model"))
    shapes, setup = kwargs.get("latent_shapes") or [noise.shape], setup_of(patcher, sampler, sigmas)
    caching, cache_notices = _plan_cache(requests.get(CACHE), patcher, no_record)
    outside = set(requests) == {CACHE} and not isinstance(caching, BlockSettings)  # a whole compiled model suits it
    steps = Steps() if outside else settle(guider, family, no_record, setup, shapes)
    plan_ranks = partial(_plan_ranks, requests.get(PARALLEL), guider, shapes, family, no_record, steps)
    placement, notices = plan_ranks()

    def attempt() -> tuple[Any, dict[str, Summary]]:
        layout = placement.layout
        blocks = caching if isinstance(caching, BlockSettings) else None
        cached: AutoRun | CacheRun | None = CacheRun(blocks, guider, sigmas, family, shapes) if blocks else None
        if isinstance(caching, AutoCacheSettings):
            cached = AutoRun(caching, patcher, setup, streams_of(shapes))
        cheaper = StepRun(steps, guider, sigmas, family, shapes)
        spread = ParallelRun(patcher, placement, family, blocks, steps.compile, sigmas) if layout.size() > 1 else None
        options, conds = guider.model_options, guider.conds
        guider.model_options = create_model_options_clone(options)
        guider.conds = {name: [dict(cond) for cond in group] for name, group in conds.items()}
        wrap = partial(add_wrapper_with_key, key=_KEY, transformer_options=guider.model_options, is_model_options=True)
        model = (spread.stand_in if spread else patcher).model
        try:
            cheaper.adjust(guider.model_options["transformer_options"])
            runs = {name: run for name, run in {CACHE: cached, PARALLEL: spread}.items() if run}
            panels = [(requests[name].reporter, run) for name, run in runs.items() if requests[name].reporter.watched]
            if panels:
                wrap(WrappersMP.PREDICT_NOISE, wrapper=Live(panels, setup.sigmas, placement.reason).predict)
            if cached:
                wrap(WrappersMP.PREDICT_NOISE, wrapper=cached.predict)
            for run in (cheaper if steps.wanted else None, cached):
                if isinstance(run, StepRun | CacheRun):
                    wrap(WrappersMP.APPLY_MODEL, wrapper=partial(run.apply, model, bool(spread)))
                    wrap(WrappersMP.PREPARE_SAMPLING, wrapper=partial(run.prepare, model, layout.size(*SEQUENCE)))
            if spread:
                wrap(WrappersMP.PREPARE_SAMPLING, wrapper=spread.prepare)
            if spread and layout.cfg > 1:
                wrap(WrappersMP.CALC_COND_BATCH, wrapper=partial(apart, model, spread.together))
            elif layout.bands > 1 or (blocks and blocks.can_skip) or cheaper.orders:
                wrap(WrappersMP.CALC_COND_BATCH, wrapper=partial(apart, model, lambda tasks: [t() for t in tasks]))
            output = sample()
            summaries = {name: run.summary() for name, run in runs.items()}
            return output, summaries | cheaper.summaries(layout, list(spread.saved.values()) if spread else [])
        except BaseException as error:
            if cached or steps.fast:  # ComfyUI holds on to the error, and through its frames to the stored tensors
                traceback.clear_frames(error.__traceback__)
            raise
        finally:
            guider.model_options, guider.conds = options, conds
            for one in filter(None, (cached, cheaper, spread)):
                one.close()

    while True:  # each failure gives one thing up, and the run starts again
        try:
            output, summaries = attempt()
            break
        except (CannotSend, Misfit) as error:
            if isinstance(error, NoCollectives) and placement.layout.size(*TEAM) > 1:
                placement, notices = plan_ranks()
            elif placement.layout.size() > 1:
                placement = _HERE
                notices.append(f"The model ran in ComfyUI's own process, because {error}.")
            elif caching:
                caching, cache_notices = None, [f"The cache does not fit this model, because {error}."]
            elif not steps.give_up(f"It does not fit this model, because {error}."):
                raise

    earlier = {CACHE: cache_notices, PARALLEL: notices, **steps.notices}
    _report(requests, summaries, earlier, time.perf_counter() - start, placement.reason)
    if second := getattr(guider, "uncond_model_patcher", None):
        for request in set(map(second.get_attachment, _NAMES)) - {None}:
            request.reporter.say("not used", ["A dual-model guider runs its second model without this node."])
    return output


def _report(
    requests: Mapping[str, Request], summaries: Mapping[str, Summary], earlier: Mapping[str, list[str]], seconds: float,
    reason: str,
) -> None:  # fmt: skip
    for name, request in requests.items():
        line, remarks, figures = summaries.get(name) or _UNUSED.get(name, ("not used", [], {}))
        notices = earlier[name] + remarks
        if COMPILE not in requests and name == next(iter(requests)):  # TorchCompileModel has no report of its own
            notices += earlier[COMPILE]
            if COMPILE in summaries:
                told, remarks, compiled = summaries[COMPILE]
                notices += [f"TorchCompileModel was applied block by block: {told}.", *remarks]
                figures = figures | {"compiled": compiled}
        request.report(line, notices, figures, seconds, reason if name == PARALLEL else "")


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
        return None, [WORK_UNITS]
    if is_unet(patcher.get_model_object("diffusion_model")):
        return None, [f"{no_record}, which has no chain of like blocks to skip. Apply Auto Cache works on it."]
    return request.settings, [f"{no_record}, so the cache looked for its blocks itself."] if no_record else []


def _plan_ranks(
    request: Request | None, guider: Any, shapes: Sequence[Any], family: Family | None, no_record: str, steps: Steps
) -> tuple[Placement, list[str]]:
    if request is None:
        return _HERE, []
    if guider.model_patcher.get_additional_models_with_key("multigpu"):
        return _HERE, [WORK_UNITS]
    return place(request.settings, guider, shapes, family, no_record, steps.shares)
