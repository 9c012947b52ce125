"""Reads what the nodes have left on a model, sets aside what ComfyUI's own nodes overrule, and reports back to them."""

from dataclasses import dataclass
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ....core.base.notices import Report
from ....core.models.compiled import CompileSettings
from ....core.optimizations.backend import Backend
from ....core.optimizations.chunks import Chunks
from ....core.optimizations.compilation import Compilation
from ....core.optimizations.fast_attention.adaptive import SparseAttention
from ....core.optimizations.step_cache.auto_cache import AutoCache
from ....core.policy.presets import ACCELERATE
from ....core.runtime.optimization import PARALLEL, OptimizationConfig
from ....core.session import gains
from ....core.session.run import Run
from ..models import backends, compiling
from ..report import Reporter
from .users_setup import UsersSetup

CACHE, BACKEND, COMPILE = AutoCache.name, Backend.name, Compilation.name
RULE = "Of two {}s in a chain the later counts"
_WORK_UNITS = "ComfyUI's MultiGPU CFG Split has this model, and goes first. Remove it and set cfg to 2 in Parallel Config."


@dataclass(frozen=True)
class Request:
    """What a node leaves on a model."""

    name: str
    optimization_config: Any
    """A `OptimizationConfig`, or for the ranks a `ParallelConfig`."""
    reporter: Reporter
    replaced: tuple[Reporter, ...]
    notices: tuple[str, ...]


def requests_of(model: ModelPatcher) -> dict[str, Request]:
    return {one.name: one for one in model.attachments.values() if isinstance(one, Request)}


def stock_cache(model: ModelPatcher) -> str:
    """The name of ComfyUI's own cache node, if the model has one."""
    holder = model.model_options["transformer_options"].get("easycache")
    return "" if holder is None else str(getattr(holder, "name", "EasyCache"))


def _reaches_inside(request: Request) -> bool:
    """Return whether it is a specialist's node that hooks the model's blocks or its attention."""
    if request.name == ACCELERATE:
        return False
    return request.name == PARALLEL or not request.optimization_config.kind.predicts


def _gained(figures: dict[str, Any]) -> str:
    if "plain_seconds" not in figures:
        return ""
    own, plain = figures["sampling_seconds"], figures["plain_seconds"]
    against = f", against an estimated {plain:.1f} s without Accelerate" * (plain > 1.05 * own)
    return f"Sampling took {own:.1f} s{against}."


class NodeRequests:
    """Of one run."""

    def __init__(self, guider: Any) -> None:
        self.patcher = patcher = guider.model_patcher
        """The one to sample with."""
        self._requests = requests_of(patcher)
        self.granted: dict[str, Any] = {
            name: request.optimization_config for name, request in self._requests.items()
        }
        self.preset = self.granted.pop(ACCELERATE, None)
        self._notices = {name: list(request.notices) for name, request in self._requests.items()}
        if CACHE in self.granted and (
            stock := stock_cache(patcher)
        ):  # one before our node is gone by now
            self._refuse(CACHE, f"{RULE.format('cache')}: {stock}.")
        if BACKEND in self.granted:
            typed, theirs = (
                self.granted[BACKEND].settings,
                guider.model_options["transformer_options"].get(backends.OVERRIDE),
            )
            if found := backends.Choice.find(typed, theirs):
                self.granted[BACKEND] = OptimizationConfig(Backend, found)
                notice = "Another node overrides attention. It is handed this backend, and decides."
                self._notices[BACKEND] += [notice] * bool(theirs)
            else:
                self._refuse(BACKEND, backends.lacking(typed))
        # A graph of the whole model would hold our layers, but suits what stays outside the model.
        inside = [name for name, request in self._requests.items() if _reaches_inside(request)]
        self._stock_compile = compiling.stock_settings(patcher.model_options) if inside else None
        if inside and hasattr(
            patcher.object_patches.get("diffusion_model"), "_orig_mod"
        ):  # by another pack
            self.patcher, self._stock_compile = (
                patcher.clone(),
                self._stock_compile or CompileSettings(),
            )
            del self.patcher.object_patches["diffusion_model"]
        if self._stock_compile and COMPILE in self.granted:
            self._notices[COMPILE].append("This node goes before TorchCompileModel, which is off.")
        elif self._stock_compile:
            self.granted[COMPILE] = OptimizationConfig(Compilation, self._stock_compile)
        is_split = patcher.get_additional_models_with_key("multigpu")
        if not is_split:
            self.granted[Chunks.name] = OptimizationConfig(Chunks, None)
        if is_split:
            for name, optimization_config in list(self.granted.items()):
                if name == PARALLEL or not (optimization_config.kind.predicts or name == BACKEND):
                    self._refuse(name, _WORK_UNITS)
        self.taken = self._taken(bool(is_split)) if self.preset else {}
        self._running = {*self.granted, ACCELERATE}
        self.users_setup = UsersSetup(
            self.patcher,
            guider.model_options,
            backend_node=self._requests[BACKEND].reporter.title if BACKEND in self.granted else "",
            is_compile_overruled=bool(self._stock_compile),
            is_comfy_compiler_overruled=any(name != BACKEND for name in inside),
        )
        self.config = self.granted.pop(PARALLEL, None)

    def _taken(self, is_split: bool) -> dict[str, str]:
        """Return the subjects on which another node overrules Accelerate, each with that node's title."""
        taken = {
            name: request.reporter.title
            for name, request in self._requests.items()
            if name != ACCELERATE
        }
        if cache := stock_cache(self.patcher):
            taken[CACHE] = cache
        if is_split:
            taken |= dict.fromkeys((PARALLEL, SparseAttention.name, BACKEND), "MultiGPU CFG Split")
        return taken

    def adjust(self, options: dict[str, Any], run: Run) -> None:
        """Changes the run's own `transformer_options`."""
        if BACKEND in run.optimizations and (
            backend := run.optimizations[BACKEND].requirements.backend
        ):
            options[backends.OVERRIDE] = backend
        if self._stock_compile:
            options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, {}).pop(
                compiling.STOCK_KEY, None
            )

    def watched(self) -> dict[str, Reporter]:
        """The nodes whose panels a browser shows."""
        running = (request for name, request in self._requests.items() if name in self._running)
        return {
            one.name: one.reporter for one in running if one.reporter.panel and one.reporter.watched
        }

    def report(self, run: Run, seconds: float) -> None:
        for place, (name, request) in enumerate(self._requests.items()):
            line, notices, figures = self._summary(run, name)
            if (
                not place and self._stock_compile and COMPILE not in self._requests
            ):  # it has no report of its own
                told, remarks, compiled = self._summary(run, COMPILE)
                if compiled:
                    notices.append(f"TorchCompileModel was applied block by block: {told}.")
                    figures = figures | {"compiled": compiled}
                notices += remarks
            if not place and Chunks.name in run.optimizations:
                told, remarks, chunks = run.summary(Chunks.name)
                notices += remarks
                if chunks["chunked_calls"]:
                    line = f"{line}, and {told}"
                    figures = figures | chunks
            if not (place or self.preset):
                line = ", and ".join([line, *gains.gave_way(run)])
            request.reporter.say(line, notices, figures, seconds, _gained(figures))
            kind = {CACHE: "cache", PARALLEL: "Parallel Config"}.get(
                name, f"{request.reporter.title} node"
            )
            for reporter in request.replaced:
                reporter.say("not used", [f"{RULE.format(kind)}: node {request.reporter.node}."])

    def _refuse(self, name: str, why: str) -> None:
        del self.granted[name]
        self._notices.setdefault(name, []).append(why)

    def _summary(self, run: Run, name: str) -> Report:
        unused = AutoCache.unused if name == CACHE else Backend.unused
        line, notices, figures = (
            run.summary(name) if name in {*self._running, PARALLEL} else (unused, [], {})
        )
        return Report(line, [*self._notices.get(name, ()), *notices], figures)
