"""Reads what the nodes have left on a model, and carries out the rules of precedence on it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy.samplers import CFGGuider

from ....core.base.notices import Notice
from ....core.base.torch_private import COMPILED_ORIGINAL
from ....core.comm.parallel_config import ParallelConfig
from ....core.models.compiled import CompileSettings
from ....core.optimizations.backend import Backend
from ....core.policy import precedence
from ....core.policy.precedence import BACKEND, COMPILE, HostFacts, Refusal
from ....core.policy.presets import ACCELERATE, Preset
from ....core.runtime.optimization import PARALLEL, OptimizationConfig
from ....core.session.run import Run
from ..models import backends, compiling
from ..report import Reporter
from .users_setup import user_setup_of

_STOCK_SPLIT = "MultiGPU CFG Split"


@dataclass(frozen=True)
class NodeRequest:
    """What a node leaves on a model."""

    name: str
    optimization_config: Any
    """An `OptimizationConfig`, or a `ParallelConfig` for the ranks, or Accelerate's `Preset`."""
    reporter: Reporter
    replaced: tuple[Reporter, ...]
    """The earlier nodes in the chain that made a request of the same name."""
    notices: tuple[Notice, ...]


def requests_of(model: ModelPatcher) -> dict[str, NodeRequest]:
    """Return the requests on a model by name, in the order of their nodes."""
    return {
        attachment.name: attachment
        for attachment in model.attachments.values()
        if isinstance(attachment, NodeRequest)
    }


def stock_cache_name(model: ModelPatcher) -> str:
    """Return the name of ComfyUI's own cache node, or an empty string if the model has none."""
    holder = model.model_options["transformer_options"].get("easycache")
    return "" if holder is None else str(getattr(holder, "name", "EasyCache"))


def later_counts(node_kind: str) -> str:
    """Return the start of a notice about two nodes of one kind."""
    return f"Of two {node_kind}s in a chain the later counts"


class ResolvedRequests:
    """The nodes' requests for one run, after precedence has been applied."""

    def __init__(self, guider: CFGGuider) -> None:
        patcher = guider.model_patcher
        self.requests = requests_of(patcher)
        self.notices = {name: list(request.notices) for name, request in self.requests.items()}
        """By subject, what its node is told besides the run's own notices."""
        facts = _host_facts(patcher)
        self.decision = precedence.resolve(self._specialist_requests(), facts)

        self.optimizations = dict(self.decision.optimizations)
        self.preset: Preset | None = None
        if ACCELERATE in self.requests:
            self.preset = self.requests[ACCELERATE].optimization_config
        self.parallel_config: ParallelConfig | None = None
        if self.decision.grants_ranks:
            self.parallel_config = self.requests[PARALLEL].optimization_config
        if BACKEND in self.optimizations:
            self._look_up_backend(guider.model_options["transformer_options"])

        self.patcher = patcher
        """The model to sample with."""
        if self.decision.converted_compile:
            self._take_off_user_compile()
        for name, refusal in self.decision.refusals.items():
            self.notices.setdefault(name, []).append(_refusal_notice(refusal, facts))

        has_backend = BACKEND in self.optimizations
        backend_node = self.requests[BACKEND].reporter.title if has_backend else ""
        self.user_setup = user_setup_of(self.patcher, guider.model_options, backend_node)

    def is_granted(self, name: str) -> bool:
        """Return whether a subject was handed to the run."""
        if name == PARALLEL:
            return self.decision.grants_ranks
        return name == ACCELERATE or name in self.optimizations

    def apply_to_options(self, transformer_options: dict[str, Any], run: Run) -> None:
        """Put our backend into the run's copy of the options, and take the stock compile out."""
        if BACKEND in run.optimizations:
            backend = run.optimizations[BACKEND].requirements.backend
            if backend:
                transformer_options[backends.OVERRIDE] = backend
        if self.decision.converted_compile:
            wrappers = transformer_options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, {})
            wrappers.pop(compiling.STOCK_KEY, None)

    def watched_reporters(self) -> dict[str, Reporter]:
        """Return the reporters of the running nodes whose panels a browser follows live."""
        return {
            name: request.reporter
            for name, request in self.requests.items()
            if self.is_granted(name) and request.reporter.live and request.reporter.watched
        }

    def _specialist_requests(self) -> dict[str, precedence.Request]:
        """Return all requests but Accelerate's, in the terms of the rules of precedence."""
        requests = {}
        for name, request in self.requests.items():
            if name != ACCELERATE:
                optimization = None if name == PARALLEL else request.optimization_config
                requests[name] = precedence.Request(request.reporter.title, optimization)
        return requests

    def _look_up_backend(self, transformer_options: dict[str, Any]) -> None:
        """Replace the backend's name by its function, or drop the request if there is none."""
        backend_name = self.optimizations[BACKEND].settings
        other_override = transformer_options.get(backends.OVERRIDE)
        backend = backends.Choice.find(backend_name, other_override)
        if not backend:
            del self.optimizations[BACKEND]
            self.notices[BACKEND].append(
                Notice("backend_not_installed", backends.unavailable_notice(backend_name))
            )
            return
        self.optimizations[BACKEND] = OptimizationConfig(Backend, backend)
        if other_override:
            text = "Another node overrides attention. It is handed this backend, and decides."
            self.notices[BACKEND].append(Notice("attention_overridden", text))

    def _take_off_user_compile(self) -> None:
        """Remove another pack's compiled transformer. ComfyUI's own goes in `apply_to_options`."""
        if _has_compiled_transformer(self.patcher):
            self.patcher = self.patcher.clone()
            del self.patcher.object_patches["diffusion_model"]
        if COMPILE in self.requests:
            text = "This node goes before TorchCompileModel, which is off."
            self.notices[COMPILE].append(Notice("stock_compile_off", text))


def _host_facts(patcher: ModelPatcher) -> HostFacts:
    is_split = patcher.get_additional_models_with_key("multigpu")
    return HostFacts(
        host_cache=stock_cache_name(patcher),  # one that came before our node is gone by now
        host_split=_STOCK_SPLIT if is_split else "",
        convertible_compile=partial(_user_compile_settings, patcher),
    )


def _user_compile_settings(patcher: ModelPatcher) -> CompileSettings | None:
    """Return the settings of a torch.compile around the whole transformer, if there is one."""
    settings = compiling.stock_settings(patcher.model_options)
    if settings is None and _has_compiled_transformer(patcher):
        return CompileSettings()
    return settings


def _has_compiled_transformer(patcher: ModelPatcher) -> bool:
    """Return whether another pack has replaced the transformer by what `torch.compile` returns."""
    return hasattr(patcher.object_patches.get("diffusion_model"), COMPILED_ORIGINAL)


def _refusal_notice(refusal: Refusal, facts: HostFacts) -> Notice:
    if refusal is Refusal.HOST_CACHE:
        return Notice("later_stock_cache", f"{later_counts('cache')}: {facts.host_cache}.")
    assert refusal is Refusal.HOST_SPLIT
    return Notice(
        "stock_cfg_split",
        f"ComfyUI's {_STOCK_SPLIT} has this model, and goes first. "
        "Remove it and set cfg to 2 in Parallel Config.",
    )
