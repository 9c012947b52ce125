"""What a node calls. It only leaves a request on the model, so the order of nodes does not matter.

Of two requests with one name in a chain, the later counts.
"""

from functools import partial
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ....core.comm.layout import ParallelConfig
from ....core.policy.layouts import RECORDS_OFF, check
from ....core.policy.presets import ACCELERATE, Preset
from ....core.runtime.optimization import PARALLEL, Optimization, OptimizationConfig
from ..models.spec_lookup import spec_of
from ..ranks import pool
from ..ranks.preload import read_early
from ..report import Reporter
from .host import why_not_tensor
from .node_requests import CACHE, RULE, Request, requests_of, stock_cache
from .wrappers import KEY, sample


def with_optimization(
    model: ModelPatcher, kind: type[Optimization], settings: Any, reporter: Reporter
) -> ModelPatcher:
    transformer = model.get_model_object("diffusion_model")
    if spec := spec_of(transformer)[0]:
        kind.check(settings, len(spec.blocks(transformer)))  # a bad setting fails on its own node
    return _with_request(model, kind.name, OptimizationConfig(kind, settings), reporter)


def with_ranks(model: ModelPatcher, config: ParallelConfig, reporter: Reporter) -> ModelPatcher:
    (layout, _), transformer = pool.fit(config), model.get_model_object("diffusion_model")
    spec = spec_of(transformer)[0]
    if (
        spec or not config.records
    ):  # and again when sampling starts, for the patches after this node
        check(
            layout,
            transformer,
            spec if config.records else None,
            RECORDS_OFF,
            partial(why_not_tensor, model, spec),
        )
    pool.start_early(config)
    read_early(model, layout)
    return _with_request(model, PARALLEL, config, reporter)


def with_preset(model: ModelPatcher, preset: Preset, reporter: Reporter) -> ModelPatcher:
    return _with_request(model, ACCELERATE, preset, reporter)


def without(model: ModelPatcher, *names: str) -> ModelPatcher:
    """Without our cache, it also has none of ComfyUI's own."""
    model = model.clone()
    for name in names:
        model.attachments.pop(f"{KEY}_{name}", None)
    if CACHE in names:
        model.model_options["transformer_options"].pop("easycache", None)
        for kind, key in [
            (kind, key) for kind in model.wrappers for key in ("easycache", "lazycache")
        ]:
            model.remove_wrappers_with_key(kind, key)
    return model


def _with_request(
    model: ModelPatcher, name: str, optimization_config: Any, reporter: Reporter
) -> ModelPatcher:
    earlier = requests_of(model).get(name)
    replaced, notices = (
        ((*earlier.replaced, earlier.reporter), earlier.notices) if earlier else ((), ())
    )
    if name == CACHE and (stock := stock_cache(model)):
        notices = (f"{RULE.format('cache')}, so the {stock} before this node is off.",)
    model = without(model, name)
    model.set_attachments(
        f"{KEY}_{name}", Request(name, optimization_config, reporter, replaced, notices)
    )
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, sample)
    return model
