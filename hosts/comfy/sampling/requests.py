"""What a node calls. It only leaves a request on the model, so the order of nodes does not matter.

Of two requests with one name in a chain, the later counts.
"""

from functools import partial
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ....core.comm.layout import ParallelConfig
from ....core.policy.presets import ACCELERATE, Goal
from ....core.policy.layouts import RECORDS_OFF, check
from ....core.runtime.optimization import PARALLEL, Technique, Wish
from ..models.spec_lookup import family_of
from ..ranks import pool
from ..ranks.preload import read_early
from ..report import Reporter
from .host import why_not_tensor
from .node_requests import CACHE, RULE, Request, requests_of, stock_cache
from .wrappers import KEY, sample


def with_technique(model: ModelPatcher, kind: type[Technique], settings: Any, reporter: Reporter) -> ModelPatcher:
    transformer = model.get_model_object("diffusion_model")
    if family := family_of(transformer)[0]:
        kind.check(settings, len(family.blocks(transformer)))  # a bad setting fails on its own node
    return _with_request(model, kind.name, Wish(kind, settings), reporter)


def with_ranks(model: ModelPatcher, config: ParallelConfig, reporter: Reporter) -> ModelPatcher:
    (layout, _), transformer = pool.fit(config), model.get_model_object("diffusion_model")
    family = family_of(transformer)[0]
    if family or not config.records:  # and again when sampling starts, for the patches after this node
        check(
            layout, transformer, family if config.records else None, RECORDS_OFF, partial(why_not_tensor, model, family)
        )
    pool.start_early(config)
    read_early(model, layout)
    return _with_request(model, PARALLEL, config, reporter)


def with_goal(model: ModelPatcher, goal: Goal, reporter: Reporter) -> ModelPatcher:
    return _with_request(model, ACCELERATE, goal, reporter)


def without(model: ModelPatcher, *names: str) -> ModelPatcher:
    """Without our cache, it also has none of ComfyUI's own."""
    model = model.clone()
    for name in names:
        model.attachments.pop(f"{KEY}_{name}", None)
    if CACHE in names:
        model.model_options["transformer_options"].pop("easycache", None)
        for kind, key in [(kind, key) for kind in model.wrappers for key in ("easycache", "lazycache")]:
            model.remove_wrappers_with_key(kind, key)
    return model


def _with_request(model: ModelPatcher, name: str, wish: Any, reporter: Reporter) -> ModelPatcher:
    earlier = requests_of(model).get(name)
    replaced, notices = ((*earlier.replaced, earlier.reporter), earlier.notices) if earlier else ((), ())
    if name == CACHE and (stock := stock_cache(model)):
        notices = (f"{RULE.format('cache')}, so the {stock} before this node is off.",)
    model = without(model, name)
    model.set_attachments(f"{KEY}_{name}", Request(name, wish, reporter, replaced, notices))
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, sample)
    return model
