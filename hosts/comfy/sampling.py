"""Where our nodes meet a sampler.

A node only leaves its settings on the model. They are read when sampling starts, so the order of nodes does not
matter, and all state belongs to one run.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from comfy.model_patcher import ModelPatcher, create_model_options_clone
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

from ...core.cache.settings import DBCacheSettings
from ...core.parallel.layout import ParallelConfig
from ...core.workers.wire import CannotSend
from . import patches, ranks
from .cache_run import CacheRun
from .families import family_of, unknown
from .parallel_run import ParallelRun
from .report import Reporter

_KEY, _CACHE, _PARALLEL = "blockstride", "blockstride_cache", "blockstride_parallel"


@dataclass(frozen=True)
class _Request:
    settings: Any
    reporter: Reporter
    replaced: tuple[Reporter, ...]


def with_cache(model: ModelPatcher, settings: DBCacheSettings, reporter: Reporter) -> ModelPatcher:
    transformer = model.get_model_object("diffusion_model")
    if family := family_of(transformer):
        settings.middle(family.depth(transformer))  # a bad setting fails on its own node, before anything loads
    return _attach(model, _CACHE, settings, reporter)


def with_ranks(model: ModelPatcher, config: ParallelConfig, reporter: Reporter) -> ModelPatcher:
    if family_of(model.get_model_object("diffusion_model")):
        ranks.start_early(config)
    return _attach(model, _PARALLEL, config, reporter)


def _attach(model: ModelPatcher, name: str, settings: Any, reporter: Reporter) -> ModelPatcher:
    model, earlier = model.clone(), model.get_attachment(name)
    model.set_attachments(name, _Request(settings, reporter, (*earlier.replaced, earlier.reporter) if earlier else ()))
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, _KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, _sample)
    return model


def _sample(executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: Any, *args: Any, **kwargs: Any) -> Any:
    """The OUTER_SAMPLE wrapper."""
    guider, start = executor.class_obj, time.perf_counter()
    patcher, sample = guider.model_patcher, partial(executor, noise, latent, sampler, sigmas, *args, **kwargs)
    cache, parallel = patcher.get_attachment(_CACHE), patcher.get_attachment(_PARALLEL)
    transformer = patcher.get_model_object("diffusion_model")
    family = family_of(transformer)
    caching = cache.settings if cache and family else None
    layout, notices = parallel.settings.fit(ranks.gpus()) if parallel and family else (None, list[str]())

    def attempt(spread: ParallelRun | None) -> tuple[Any, CacheRun | None]:
        cached = CacheRun(caching, sigmas, family, transformer) if caching and family else None
        options, conds = guider.model_options, guider.conds
        guider.model_options = create_model_options_clone(options)
        guider.conds = {name: [dict(cond) for cond in group] for name, group in conds.items()}
        wrap = partial(add_wrapper_with_key, key=_KEY, transformer_options=guider.model_options, is_model_options=True)
        model = (spread.stand_in if spread else patcher).model
        try:
            if cached:
                wrap(WrappersMP.PREDICT_NOISE, wrapper=cached.predict)
                wrap(WrappersMP.APPLY_MODEL, wrapper=partial(cached.apply, model, bool(spread)))
            if spread:
                wrap(WrappersMP.PREPARE_SAMPLING, wrapper=spread.prepare)
            if spread and layout and layout.cfg > 1:
                wrap(WrappersMP.CALC_COND_BATCH, wrapper=partial(_apart, model, spread.together))
            elif caching and caching.threshold > 0:
                wrap(WrappersMP.CALC_COND_BATCH, wrapper=partial(_apart, model, lambda tasks: [t() for t in tasks]))
            return sample(), cached
        finally:
            guider.model_options, guider.conds = options, conds
            if spread:
                spread.close()

    spread = None
    if layout and len(layout.devices) > 1:
        try:
            spread = ParallelRun(patcher, layout, caching)
            output, cached = attempt(spread)
        except CannotSend as error:
            spread = None
            notices.append(f"The model ran in ComfyUI's own process, because {error}.")
    if spread is None:
        output, cached = attempt(None)

    seconds = time.perf_counter() - start
    if family is None:
        notices.append(unknown(transformer))
    if cache:
        line, remarks, figures = cached.summary() if cached else ("skipped nothing", notices, {})
        _report(cache, line, remarks, figures, seconds)
    if parallel:
        line, remarks, figures = spread.summary() if spread else ("one process", [], {"devices": []})
        _report(parallel, line, notices + remarks, figures, seconds)
    return output


def _report(request: _Request, line: str, notices: list[str], figures: dict[str, Any], seconds: float) -> None:
    request.reporter.say(line, notices, figures, seconds)
    for reporter in request.replaced:
        reporter.say("not used", [f"Of two such nodes in a chain, the later (node {request.reporter.node}) counts."])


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
