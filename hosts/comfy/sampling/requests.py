"""What a node calls. It only leaves a request on the model, so the order of nodes does not matter.

Of two requests with one name in a chain, the later counts.
"""

from functools import partial

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ....core.base.notices import Notice
from ....core.comm.parallel_config import ParallelConfig
from ....core.policy.layouts import RECORDS_OFF, check_layout
from ....core.policy.precedence import CACHE
from ....core.policy.presets import ACCELERATE, Preset
from ....core.runtime.optimization import PARALLEL, Optimization, OptimizationConfig
from ..models.spec_lookup import spec_of
from ..ranks import pool
from ..ranks.preload import read_early
from ..report import Reporter
from .host import why_not_tensor
from .node_requests import NodeRequest, later_counts, requests_of, stock_cache_name
from .wrappers import KEY, outer_sample

_STOCK_CACHE_WRAPPERS = "easycache", "lazycache"


def with_optimization(
    model: ModelPatcher, kind: type[Optimization], settings: object, reporter: Reporter
) -> ModelPatcher:
    """Return a clone that requests an optimization. A bad setting fails now, on its own node."""
    transformer = model.get_model_object("diffusion_model")
    spec, _ = spec_of(transformer)
    if spec:
        kind.check(settings, len(spec.blocks(transformer)))
    return _with_request(model, kind.name, OptimizationConfig(kind, settings), reporter)


def with_ranks(model: ModelPatcher, config: ParallelConfig, reporter: Reporter) -> ModelPatcher:
    """Return a clone that requests ranks, and let them start while the workflow goes on.

    The layout is checked again when sampling starts, for the patches that come after this node.
    """
    layout, _ = pool.fit(config)
    transformer = model.get_model_object("diffusion_model")
    spec, _ = spec_of(transformer)
    if spec or not config.records:
        allowed_spec = spec if config.records else None
        why_not_sliced = partial(why_not_tensor, model, spec)
        check_layout(layout, transformer, allowed_spec, RECORDS_OFF, why_not_sliced)
    pool.start_early(config)
    read_early(model, layout)
    return _with_request(model, PARALLEL, config, reporter)


def with_preset(model: ModelPatcher, preset: Preset, reporter: Reporter) -> ModelPatcher:
    """Return a clone that requests Accelerate."""
    return _with_request(model, ACCELERATE, preset, reporter)


def without_requests(model: ModelPatcher, *names: str) -> ModelPatcher:
    """Return a clone without these requests. Without our cache, it has none of ComfyUI's either."""
    model = model.clone()
    for name in names:
        model.attachments.pop(_attachment_key(name), None)
    if CACHE in names:
        model.model_options["transformer_options"].pop("easycache", None)
        for wrapper_type in list(model.wrappers):
            for key in _STOCK_CACHE_WRAPPERS:
                model.remove_wrappers_with_key(wrapper_type, key)
    return model


def _with_request(
    model: ModelPatcher,
    name: str,
    config: OptimizationConfig | ParallelConfig | Preset,
    reporter: Reporter,
) -> ModelPatcher:
    """Return a clone with this request in place of any earlier one of the same name."""
    replaced: tuple[Reporter, ...] = ()
    notices: tuple[Notice, ...] = ()
    earlier = requests_of(model).get(name)
    if earlier:
        replaced = (*earlier.replaced, earlier.reporter)
        notices = earlier.notices
    stock_cache = stock_cache_name(model) if name == CACHE else ""
    if stock_cache:
        text = f"{later_counts('cache')}, so the {stock_cache} before this node is off."
        notices = (Notice("earlier_stock_cache_off", text),)

    model = without_requests(model, name)
    request = NodeRequest(name, config, reporter, replaced, notices)
    model.set_attachments(_attachment_key(name), request)
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, outer_sample)
    return model


def _attachment_key(name: str) -> str:
    return f"{KEY}_{name}"
