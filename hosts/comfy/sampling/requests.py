"""What a node leaves on a model, and the rule for chains: of two nodes of one kind, the later counts."""

from dataclasses import dataclass
from typing import Any

from comfy.model_patcher import ModelPatcher

from ..server.report import Reporter

CACHE, PARALLEL = "blockstride_cache", "blockstride_parallel"
FAST, BACKEND, COMPILE = "blockstride_fast_attention", "blockstride_backend", "blockstride_compile"
WORK_UNITS = (
    "ComfyUI's MultiGPU CFG Split has this model, and goes first. Remove it and set cfg to 2 in Parallel Config."
)
_STOCK_CACHES = "easycache", "lazycache"
_RULE = "Of two {}s in a chain the later counts"


@dataclass(frozen=True)
class Request:
    settings: Any
    reporter: Reporter
    replaced: tuple[Reporter, ...]
    notices: tuple[str, ...]
    kind: str

    def report(self, line: str, notices: list[str], figures: dict[str, Any], seconds: float, reason: str = "") -> None:
        self.reporter.say(line, [*self.notices, *notices], figures, seconds, reason)
        for reporter in self.replaced:
            reporter.say("not used", [f"{_RULE.format(self.kind)}: node {self.reporter.node}."])


def stock_cache(model: ModelPatcher) -> str:
    """The name of ComfyUI's own cache node, if the model has one."""
    holder = model.model_options["transformer_options"].get("easycache")
    return "" if holder is None else str(getattr(holder, "name", "EasyCache"))


def outranked(model: ModelPatcher) -> str:
    """Why our cache stands down, if it does. A stock cache before it is gone by now."""
    return f"{_RULE.format('cache')}: {stock_cache(model)}." if stock_cache(model) else ""


def uncached(model: ModelPatcher) -> ModelPatcher:
    model = model.clone()
    model.attachments.pop(CACHE, None)
    model.model_options["transformer_options"].pop("easycache", None)
    for kind in list(model.wrappers):
        for key in _STOCK_CACHES:
            model.remove_wrappers_with_key(kind, key)
    return model


def attach(model: ModelPatcher, name: str, settings: Any, reporter: Reporter) -> ModelPatcher:
    earlier, stock = model.get_attachment(name), stock_cache(model) if name == CACHE else ""
    replaced, notices = ((*earlier.replaced, earlier.reporter), earlier.notices) if earlier else ((), ())
    if stock:
        notices = (f"{_RULE.format('cache')}, so the {stock} before this node is off.",)
    model = uncached(model) if name == CACHE else model.clone()
    kind = {CACHE: "cache", PARALLEL: "Parallel Config"}.get(name, f"{reporter.title} node")
    model.set_attachments(name, Request(settings, reporter, replaced, notices, kind))
    return model
