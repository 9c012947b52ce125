"""All that has been switched on for one pipeline or bare transformer, and its hooks into them."""

import logging
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from types import FrameType
from typing import Any

import torch
from diffusers import DiffusionPipeline
from torch import nn

from ...core.base.notices import Report, codes_of
from ...core.models.block_hooks import Wrapper, wrapped
from ...core.models.compiled import CompileSettings, is_compiled
from ...core.models.spec import ModelSpec
from ...core.optimizations.backend import Backend
from ...core.optimizations.chunks import Chunks
from ...core.optimizations.compilation import Compilation
from ...core.optimizations.step_cache.auto_cache import AutoCache
from ...core.policy.presets import ACCELERATE
from ...core.runtime.optimization import PARALLEL, OptimizationConfig
from ...core.session.run import Run
from ...core.workers.peers import Peers
from .clock import Clock, around_steps, subclassed
from .cp_plan import Plan
from .denoiser import Denoiser
from .forecasting import Forecasting
from .host import DiffusersHost
from .ranks import Ranks
from .send_model import Resident
from .specs import first_tensor
from .stages import ControlNet, Spread, TextEncoder, named
from .vae import VAE
from .workload import DiffusersWorkload

_DENOISERS = "transformer", "transformer_2", "unet"
ATTRIBUTE, _ENTRIES = "_blockstride", ("_call_impl", "_compiled_call_impl")
_log = logging.getLogger("blockstride")


@dataclass(frozen=True)
class Parallel:
    ranks: Ranks
    record: ModelSpec | None = None
    declared: Plan | None = None
    text_encoder: bool = False
    controlnet: bool = False
    vae: str = ""
    smallest_gb: float = 2.0
    by_accelerate: bool = False


def denoisers(target: Any) -> dict[str, nn.Module]:
    """As the user holds them, which may be inside what `torch.compile` returns."""
    if isinstance(target, nn.Module):
        return {"transformer": target}
    return {
        name: model
        for name in _DENOISERS
        if isinstance(model := getattr(target, name, None), nn.Module)
    }


def inner(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


class Session:
    def __init__(self, target: Any) -> None:
        self.target, self.bare = target, isinstance(target, nn.Module)
        self.targets = [target]
        """With the pipelines that share its transformer. `target` is the latest in use."""
        self._midway = ExitStack()
        self.settings: dict[str, Any] = {}
        self.scheduler: Any = None
        self._stack, self._installed = ExitStack(), list[Any]()
        self._stages: list[Spread] = []
        self._residents: dict[str, Resident] = {}
        self._reports: dict[str, dict[str, Any]] = {}
        self._runs: dict[str, tuple[Denoiser, list[str]]] = {}
        """By model, each with the names of its reports."""
        self._clock: Clock | None = None
        self._auto: Forecasting | None = None
        self._context: str | None = None
        self._in_call, self._guided, self._start, self._last = False, True, 0.0, 0.0

    def change(self, name: str, settings: Any, scheduler: Any = None) -> None:
        """None switches it off."""
        self._midway.close()
        self._finish()
        earlier, self.scheduler = self.settings.pop(name, None), scheduler or self.scheduler
        if settings is not None:  # an equal one keeps the models on the ranks
            self.settings[name] = earlier if name == PARALLEL and earlier == settings else settings
        self.install()

    def turn_to(self, target: Any) -> None:
        self._midway.close()
        self.target, self.targets = (
            target,
            [*(one for one in self.targets if one is not target), target],
        )
        vars(target)[ATTRIBUTE] = self

    def close(self) -> None:
        self._midway.close()
        self._uninstall(keeping=())

    def _uninstall(self, keeping: Collection[Any]) -> None:
        """The ranks go on `keeping` some models."""
        self._finish()
        self._stack.close()
        self._installed, self._stages = [], []
        for name in [
            name
            for name, one in self._residents.items()
            if (name, one.model, one.ranks) not in keeping
        ]:
            self._residents.pop(name).come_home()

    def report(self) -> dict[str, dict[str, Any]]:
        self._write_up()
        return dict(self._reports)

    def _parts(self) -> list[Any]:
        parts = [self.scheduler] if self.bare else list(self.target.components.values())
        return [
            *parts,
            *sorted(self.targets, key=id),
            self.settings.get(PARALLEL),
            *(one._compiled_call_impl for one in denoisers(self.target).values()),
        ]

    def install(self) -> None:
        """Again whenever the user has swapped a part."""
        if list(map(id, parts := self._parts())) == list(map(id, self._installed)):
            return
        stack, parallel, models = self._stack, self.settings.get(PARALLEL), denoisers(self.target)
        self._uninstall(
            [(name, inner(model), parallel.ranks) for name, model in models.items() if parallel]
        )
        self._installed = parts
        for name, model in models.items():
            if parallel and name not in self._residents:
                self._residents[name] = Resident(inner(model), parallel.ranks)
            entry = "_compiled_call_impl" if model._compiled_call_impl else "_call_impl"
            stack.enter_context(wrapped(model, partial(self._denoise, name, model), entry))
            if hasattr(inner(model), "cache_context"):
                stack.enter_context(wrapped(inner(model), self._named_call, "cache_context"))
        if self.bare and self.scheduler is not None:
            stack.enter_context(around_steps(self.scheduler, self._step))
        if not self.bare:
            for pipe in self.targets:
                stack.enter_context(subclassed(pipe, **self._members(type(pipe))))
            self._stages = list(self._spread(parallel)) if parallel else []
        for stage in self._stages:
            stage.install(stack)

    def _spread(self, parallel: Parallel) -> Iterator[Spread]:
        for name, part in self.target.components.items():
            ranks, report = parallel.ranks, partial(self._say, name)
            if name.startswith("text_encoder") and parallel.text_encoder and part is not None:
                yield TextEncoder(part, ranks, report, parallel.smallest_gb)
            elif name == "controlnet" and parallel.controlnet and part is not None:
                yield from (
                    ControlNet(one, ranks, report)
                    for one in dict.fromkeys(getattr(part, "nets", [part]))
                )
            elif name == "vae" and parallel.vae and part is not None:
                yield VAE(part, ranks, report, parallel.vae)

    def _members(self, kind: Any) -> dict[str, Any]:
        """Python looks for `__call__` on the class."""

        @wraps(kind.__call__)
        def call(pipe: Any, *args: Any, **kwargs: Any) -> Any:
            self.turn_to(pipe)
            with self._one_call(kwargs):
                return kind.__call__(pipe, *args, **kwargs)

        def device(pipe: Any) -> Any:
            """Where the parts were, before they went to wait in RAM."""
            residents = *self._residents.values(), *(stage.resident for stage in self._stages)
            return next(
                (one.home for one in residents if one.home), None
            ) or kind._execution_device.fget(pipe)

        return {"__call__": call, "_execution_device": property(device)}

    @contextmanager
    def _one_call(self, kwargs: Mapping[str, Any]) -> Iterator[None]:
        self._finish()
        self.install()
        negative = any(
            name.startswith("negative_prompt") and value is not None
            for name, value in kwargs.items()
        )
        self._reports, self._in_call, self._guided = {}, True, negative
        if (parallel := self.settings.get(PARALLEL)) and isinstance(parallel.ranks.pool, Peers):
            _seed_alike(parallel.ranks.pool)
        try:
            with around_steps(self.target.scheduler, self._step):
                yield
        finally:
            self._finish()
            self._in_call, self._guided = False, True
            for stage in self._stages:
                stage.rest()
        for name, entry in self._reports.items():
            if entry["notices"]:
                _log.warning("Blockstride, %s: %s", name, " ".join(entry["notices"]))

    @contextmanager
    def _named_call(
        self, stock: Callable[..., Any], name: str, *args: Any, **kwargs: Any
    ) -> Iterator[None]:
        self._context = name
        try:
            with stock(name, *args, **kwargs):
                yield
        finally:
            self._context = None

    @torch.no_grad()
    def _denoise(
        self, name: str, outer: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """A pipeline's model that is called by no pipeline gets only the ranks."""
        if not (self.bare or self._in_call) and (caller := _calling_pipeline(outer)):
            self.turn_to(caller.f_locals["self"])
            self._midway.enter_context(self._one_call(caller.f_locals))
            return outer(*args, **kwargs)
        model, ours = inner(outer), self.bare or self._in_call
        if not (ours or PARALLEL in self.settings):
            return stock(*args, **kwargs)
        as_given = partial(stock, *args, **kwargs)
        kwargs = named(model, args, kwargs)
        timestep = kwargs.get("timestep", kwargs.get("t", 0))
        if (sigma := self._clock.sigma(timestep) if self._clock else None) is None:
            self._finish()
            scheduler = self.target.scheduler if self._in_call else self.scheduler
            self._clock = clock = Clock(
                scheduler, timestep, "t" in kwargs or "timestep_indices" in kwargs
            )
            sigma, self._start = clock.sigma(timestep) or 0.0, time.perf_counter()
        if name not in self._runs:
            self._begin(name, outer, kwargs, ours)
        compute = partial(self._compute, self._runs[name][0], as_given, model, kwargs, sigma)
        key = self._context, first_tensor(kwargs).shape
        return self._auto.call(sigma, name, key, compute) if self._auto else compute()

    def _compute(
        self,
        denoiser: Denoiser,
        as_given: Callable[[], Any],
        model: nn.Module,
        kwargs: Mapping[str, Any],
        sigma: float,
    ) -> Any:
        if denoiser.is_direct:
            output = denoiser.run.timed(as_given)
        else:
            with ExitStack() as stack:
                for block in _compiled_blocks(model):  # their graphs would hold our layers
                    stack.callback(
                        vars(block).update,
                        _compiled_call_impl=vars(block).pop("_compiled_call_impl"),
                    )
                output = denoiser.call(kwargs, self._context, sigma)
        self._last = time.perf_counter()
        return output

    def _step(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = self._auto.step(stock, *args, **kwargs) if self._auto else stock(*args, **kwargs)
        for denoiser, _ in self._runs.values():
            denoiser.run.numbering.end_evaluation()
        scheduler = self._clock and self._clock.scheduler
        if scheduler and (getattr(scheduler, "step_index", None) or 0) >= len(scheduler.timesteps):
            self._finish()  # so the VAE has the room
            self._midway.close()
        return result

    def _begin(self, name: str, outer: Any, kwargs: Mapping[str, Any], ours: bool) -> None:
        """What predicts spans all experts, and so belongs to the first one's run."""
        assert self._clock
        model, parallel = inner(outer), self.settings.get(PARALLEL)
        for other in (
            self._runs.keys() & self._residents
        ):  # under offloading, two experts take turns
            self._residents[other].rest()
        if parallel and isinstance(parallel.ranks.pool, Peers):
            _check_alike(parallel.ranks.pool, first_tensor(kwargs))
        given = [
            one for one in self.settings.values() if ours and isinstance(one, OptimizationConfig)
        ]
        optimization_configs = {
            optimization_config.kind.name: optimization_config
            for optimization_config in given
            if not (self._runs and optimization_config.kind.predicts)
        }
        own_ranks = parallel is not None and not parallel.by_accelerate
        keeps_compile = not (given or own_ranks) and is_compiled(outer)
        if not keeps_compile and (
            outer is not model or outer._compiled_call_impl or _compiled_blocks(model)
        ):
            optimization_configs.setdefault(
                Compilation.name, OptimizationConfig(Compilation, CompileSettings())
            )
        guided = (
            getattr(self.target, "do_classifier_free_guidance", self._guided)
            if self._in_call
            else True
        )
        guided = bool(guided) and self._context == "cond"
        record, declared = (parallel.record, parallel.declared) if parallel else (None, None)
        workload = DiffusersWorkload(model, record, declared, self._clock, kwargs, guided)
        host = DiffusersHost(workload, self._residents.get(name), keeps_compile)
        preset = self.settings.get(ACCELERATE) if ours else None
        taken = {
            subject: "another function"
            for subject in self.settings
            if subject not in (ACCELERATE, PARALLEL)
        }
        if own_ranks:
            taken[PARALLEL] = "enable_parallel"
        if Compilation.name in optimization_configs:  # a trial can't be compiled
            taken.setdefault(Backend.name, "enable_compile")
        if self._runs:
            taken[AutoCache.name] = "the first expert"
        # Accelerate weighs the start of ranks, unless torchrun has started them.
        has_config = parallel is not None and (
            own_ranks or (isinstance(host.pool, Peers) and not keeps_compile)
        )
        config = parallel.ranks.config if parallel and has_config else None
        run = Run(
            host,
            [*optimization_configs.values(), OptimizationConfig(Chunks, None)],
            config,
            preset,
            taken,
        )
        if run.leaves_calls_alone and name in self._residents:
            self._residents[name].come_home()
        names = [*optimization_configs, *{Chunks.name} & {*run.optimizations}]
        if own_ranks:
            names.append(PARALLEL)
        if preset:
            names.append(ACCELERATE)
        self._runs[name] = Denoiser(run, workload), names
        if any(optimization.predicts for optimization in run.optimizations.values()):
            self._auto = Forecasting(run, self._clock.scheduler)

    def _say(self, name: str, summary: Report, seconds: float) -> None:
        line, notices, figures = summary
        self._reports[name] = {
            "summary": line,
            "notices": list(map(str, notices)),
            "notice_codes": codes_of(notices),
            "seconds": seconds,
            **figures,
        }

    def _write_up(self) -> None:
        for place, (model, (denoiser, names)) in enumerate(self._runs.items()):
            for name in names:
                self._say(
                    f"{name} of {model}" if place else name,
                    denoiser.run.summary(name),
                    self._last - self._start,
                )

    def _finish(self) -> None:
        self._write_up()
        runs, self._runs, self._clock, self._auto = self._runs, {}, None, None
        for name, (denoiser, _) in runs.items():
            denoiser.run.close()
            if name in self._residents:
                self._residents[name].rest()


def session_of(target: Any) -> Session | None:
    """Its own, or for a pipeline that of the one whose transformer it shares."""
    if (found := getattr(target, "__dict__", {}).get(ATTRIBUTE)) and any(
        one is target for one in found.targets
    ):
        return found  # type: ignore[no-any-return]
    hooks = (vars(model).get(name) for model in denoisers(target).values() for name in _ENTRIES)
    sessions = (getattr(hook.func, "__self__", None) for hook in hooks if isinstance(hook, Wrapper))
    return next(
        (
            one
            for one in sessions
            if isinstance(one, Session) and not (one.bare or isinstance(target, nn.Module))
        ),
        None,
    )


def _calling_pipeline(model: nn.Module) -> FrameType | None:
    """One that `from_pipe` made is first met in the middle of its call."""
    frames = (
        frame
        for frame, _ in traceback.walk_stack(sys._getframe(1))
        if frame.f_code.co_name == "__call__"
    )
    callers = (
        frame for frame in frames if isinstance(frame.f_locals.get("self"), DiffusionPipeline)
    )
    return next((one for one in callers if model in denoisers(one.f_locals["self"]).values()), None)


def _compiled_blocks(model: nn.Module) -> list[nn.Module]:
    lists = (child for child in model.children() if isinstance(child, nn.ModuleList))
    return [block for some in lists for block in some if vars(block).get("_compiled_call_impl")]


def _seed_alike(peers: Peers) -> None:
    """Without a generator, each process would draw noise of its own."""
    card = None if peers.rank.device.type == "cpu" else torch.get_device_module(peers.rank.device)
    here, there = peers.everyones((torch.get_rng_state(), card and card.get_rng_state()))[0]
    torch.set_rng_state(here)
    if card and there is not None:
        card.set_rng_state(there)


def _check_alike(peers: Peers, latent: torch.Tensor) -> None:
    first, *others = peers.everyones(latent.flatten()[:256].float().cpu())
    if not all(
        one.shape == first.shape and torch.allclose(one, first, 0.01, 0.01) for one in others
    ):
        raise ValueError(
            "The processes have different latents. Under torchrun, give all the same inputs and seed."
        )
