"""All that has been switched on for one pipeline or bare transformer, and its hooks into them."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from diffusers import DiffusionPipeline, SchedulerMixin
from torch import nn

from ...core.base.notices import Report, codes_of
from ...core.base.torch_private import CALL_IMPL, COMPILED_CALL_IMPL
from ...core.models.block_hooks import MethodWrapper, wrapped
from ...core.runtime.optimization import PARALLEL
from ...core.workers.peers import Peers
from .arguments import arguments_by_name, first_tensor
from .class_hooks import around_steps, subclassed
from .clock import Clock
from .compat import EXECUTION_DEVICE_PROPERTY
from .denoiser import Denoiser
from .model_lookup import (
    Target,
    calling_pipeline_frame,
    denoisers_of,
    is_compiled_in_place,
    uncompiled,
)
from .parallel_settings import ParallelSettings, parallel_stages
from .peer_inputs import check_same_latent, share_rng_state
from .run_planning import plan_run
from .sampling_loop import SamplingLoop
from .send_model import Resident
from .stages import ParallelStage
from .workload import DiffusersWorkload

SESSION_ATTRIBUTE = "_blockstride"
"""The attribute under which a target keeps its session."""
_log = logging.getLogger("blockstride")


class Session:
    """Holds a target's settings and hooks, from the first `enable_` function until `disable`."""

    def __init__(self, target: Target) -> None:
        self.target = target
        """The latest of `targets` that was used."""
        self.targets: list[Any] = [target]
        """The first target, and the pipelines that share its transformer."""
        self.bare = isinstance(target, nn.Module)
        """Whether the target is a transformer, which the user's own loop calls."""
        self.settings: dict[str, Any] = {}
        """By subject: an `OptimizationConfig`, the `ParallelSettings`, or Accelerate's `Preset`."""
        self.scheduler: SchedulerMixin | None = None
        """The scheduler of the user's own loop, for a bare transformer."""

        # These last until the user swaps a part.
        self._hooks = ExitStack()
        self._hooked_parts: list[object] = []
        self._stages: list[ParallelStage] = []
        self._residents: dict[str, Resident] = {}

        # These belong to one call of the pipeline.
        self._reports: dict[str, dict[str, Any]] = {}
        self._loop: SamplingLoop | None = None
        self._in_pipeline_call = False
        self._has_negative_prompt = True
        self._cache_context_name: str | None = None
        self._adopted_call = ExitStack()
        """Ends a pipeline's call that was first noticed in its middle."""

    def change(self, name: str, settings: object, scheduler: SchedulerMixin | None = None) -> None:
        """Replace the settings of one subject. None switches it off."""
        self._adopted_call.close()
        self._finish_loop()
        earlier = self.settings.pop(name, None)
        self.scheduler = scheduler or self.scheduler
        if settings is not None:
            # Keeping the earlier of two equal objects keeps the models on the ranks.
            has_same_ranks = name == PARALLEL and earlier == settings
            self.settings[name] = earlier if has_same_ranks else settings
        self._install()

    def switch_to(self, target: Target) -> None:
        """Make this the current target, and let it find its session."""
        self._adopted_call.close()
        self.target = target
        others = [other for other in self.targets if other is not target]
        self.targets = [*others, target]
        target.__dict__[SESSION_ATTRIBUTE] = self

    def report(self) -> dict[str, dict[str, Any]]:
        """Return the reports of the latest call, by name."""
        self._collect_reports()
        return dict(self._reports)

    def close(self) -> None:
        """Remove all hooks, and take the models back from the ranks."""
        self._adopted_call.close()
        self._uninstall()
        for name in list(self._residents):
            self._residents.pop(name).take_back()

    @property
    def _parallel(self) -> ParallelSettings | None:
        return self.settings.get(PARALLEL)

    @property
    def _torchrun_peers(self) -> Peers | None:
        pool = self._parallel.ranks.pool if self._parallel else None
        return pool if isinstance(pool, Peers) else None

    # Installing the hooks

    def _install(self) -> None:
        """Install the hooks, or install them anew if the user has swapped a part since."""
        parts = self._parts_to_hook()
        if list(map(id, parts)) == list(map(id, self._hooked_parts)):
            return
        parallel = self._parallel
        models = denoisers_of(self.target)
        self._uninstall()
        self._release_stale_residents(models)
        self._hooked_parts = parts

        for name, model in models.items():
            if parallel and name not in self._residents:
                self._residents[name] = Resident(uncompiled(model), parallel.ranks)
            self._hook_denoiser(name, model)
        if self.bare:
            if self.scheduler is not None:
                self._hooks.enter_context(around_steps(self.scheduler, self._step))
            return
        for pipeline in self.targets:
            overrides = self._pipeline_overrides(type(pipeline))
            self._hooks.enter_context(subclassed(pipeline, **overrides))
        if parallel:
            self._stages = list(parallel_stages(self.target, parallel, self._add_report))
        for stage in self._stages:
            stage.install(self._hooks)

    def _uninstall(self) -> None:
        self._finish_loop()
        self._hooks.close()
        self._hooked_parts = []
        self._stages = []

    def _parts_to_hook(self) -> list[object]:
        """Return the objects that the hooks depend on. If one is replaced, they are stale."""
        components = [self.scheduler] if self.bare else self.target.components.values()
        models = denoisers_of(self.target).values()
        compiled_calls = [getattr(model, COMPILED_CALL_IMPL) for model in models]
        return [*components, *sorted(self.targets, key=id), self._parallel, *compiled_calls]

    def _release_stale_residents(self, models: Mapping[str, nn.Module]) -> None:
        """Take back from the ranks each model that was swapped, or whose ranks have changed."""
        ranks = self._parallel.ranks if self._parallel else None
        for name, resident in list(self._residents.items()):
            if resident.model is not uncompiled(models.get(name)) or resident.ranks != ranks:
                self._residents.pop(name).take_back()

    def _hook_denoiser(self, name: str, user_model: nn.Module) -> None:
        """Wrap a denoiser outside its module hooks, and outside the user's torch.compile."""
        method = COMPILED_CALL_IMPL if is_compiled_in_place(user_model) else CALL_IMPL
        wrapper = partial(self._denoise, name, user_model)
        self._hooks.enter_context(wrapped(user_model, wrapper, method))
        model = uncompiled(user_model)
        if hasattr(model, "cache_context"):
            self._hooks.enter_context(wrapped(model, self._cache_context, "cache_context"))

    def _pipeline_overrides(self, pipeline_class: Any) -> dict[str, Any]:
        """Return the members of our subclass of a pipeline. Python looks these up on the class."""

        @wraps(pipeline_class.__call__)
        def call(pipeline: DiffusionPipeline, *args: Any, **kwargs: Any) -> Any:
            self.switch_to(pipeline)
            with self._pipeline_call(kwargs):
                return pipeline_class.__call__(pipeline, *args, **kwargs)

        def execution_device(pipeline: DiffusionPipeline) -> Any:
            """Return the device that the parts were on before they went to wait in RAM."""
            stage_residents = [stage.resident for stage in self._stages]
            for resident in (*self._residents.values(), *stage_residents):
                if resident.home:
                    return resident.home
            return getattr(pipeline_class, EXECUTION_DEVICE_PROPERTY).fget(pipeline)

        return {"__call__": call, EXECUTION_DEVICE_PROPERTY: property(execution_device)}

    # The hooks

    @contextmanager
    def _pipeline_call(self, kwargs: Mapping[str, Any]) -> Iterator[None]:
        """Surround one call of the pipeline, which has these arguments."""
        self._finish_loop()
        self._install()
        self._reports = {}
        self._in_pipeline_call = True
        self._has_negative_prompt = any(
            name.startswith("negative_prompt") and value is not None
            for name, value in kwargs.items()
        )
        if self._torchrun_peers:
            share_rng_state(self._torchrun_peers)
        try:
            with around_steps(self.target.scheduler, self._step):
                yield
        finally:
            self._finish_loop()
            self._in_pipeline_call = False
            self._has_negative_prompt = True
            for stage in self._stages:
                stage.rest()
        for name, entry in self._reports.items():
            if entry["notices"]:
                _log.warning("Blockstride, %s: %s", name, " ".join(entry["notices"]))

    @contextmanager
    def _cache_context(
        self, stock: Callable[..., Any], name: str, *args: Any, **kwargs: Any
    ) -> Iterator[None]:
        """Note the name that a pipeline gives to the model calls inside, such as `cond`."""
        self._cache_context_name = name
        try:
            with stock(name, *args, **kwargs):
                yield
        finally:
            self._cache_context_name = None

    @torch.no_grad()
    def _denoise(
        self,
        name: str,
        user_model: nn.Module,
        stock: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Surround one call of a denoiser."""
        if not self._follows_steps:
            # A pipeline that `from_pipe` has made is first met here, in the middle of its call.
            caller = calling_pipeline_frame(user_model)
            if caller:
                self.switch_to(caller.f_locals["self"])
                self._adopted_call.enter_context(self._pipeline_call(caller.f_locals))
                return user_model(*args, **kwargs)
            if PARALLEL not in self.settings:
                return stock(*args, **kwargs)

        model = uncompiled(user_model)
        stock_call = partial(stock, *args, **kwargs)
        arguments = arguments_by_name(model, args, kwargs)
        timestep = arguments.get("timestep", arguments.get("t", 0))
        sigma = self._loop.clock.sigma(timestep) if self._loop else None
        if self._loop and sigma is not None:
            loop = self._loop
        else:  # no loop is running, or the timestep is not one of its own
            loop = self._start_loop(timestep, arguments)
            sigma = loop.clock.sigma(timestep) or 0.0
        if name not in loop.denoisers:
            self._start_run(loop, name, user_model, arguments)
        return loop.denoise(name, model, stock_call, arguments, self._cache_context_name, sigma)

    def _step(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Surround the scheduler's step."""
        if self._loop is None:
            return stock(*args, **kwargs)
        result = self._loop.step(stock, *args, **kwargs)
        if self._loop and self._loop.is_finished:
            self._finish_loop()  # now, so that the VAE has the memory
            self._adopted_call.close()
        return result

    # Sampling loops and their runs

    @property
    def _follows_steps(self) -> bool:
        """Whether a model call is part of a known loop. Any other call gets only the ranks."""
        return self.bare or self._in_pipeline_call

    def _start_loop(self, timestep: Any, arguments: Mapping[str, Any]) -> SamplingLoop:
        self._finish_loop()
        scheduler = self.target.scheduler if self._in_pipeline_call else self.scheduler
        # Models with these arguments count time from noise at 0 to the picture at 1.
        time_rises = "t" in arguments or "timestep_indices" in arguments
        self._loop = SamplingLoop(Clock(scheduler, timestep, time_rises))
        return self._loop

    def _start_run(
        self, loop: SamplingLoop, name: str, user_model: nn.Module, arguments: Mapping[str, Any]
    ) -> None:
        """Plan a denoiser's run at its first call in a loop."""
        for earlier_expert in loop.denoisers.keys() & self._residents:
            self._residents[earlier_expert].rest()  # under offloading, two experts take turns
        if self._torchrun_peers:
            check_same_latent(self._torchrun_peers, first_tensor(arguments))

        parallel = self._parallel
        workload = DiffusersWorkload(
            uncompiled(user_model),
            parallel.record if parallel else None,
            parallel.declared if parallel else None,
            loop.clock,
            arguments,
            self._expects_negative_call(),
        )
        settings = self.settings if self._follows_steps else {PARALLEL: parallel}
        resident = self._residents.get(name)
        is_later_expert = bool(loop.denoisers)
        planned = plan_run(settings, user_model, workload, resident, is_later_expert)
        if resident and planned.run.leaves_calls_alone:
            resident.take_back()
        loop.add_denoiser(name, Denoiser(planned.run, workload), planned.report_names)

    def _expects_negative_call(self) -> bool:
        """Return whether the current model call is a positive one that a negative will follow."""
        uses_cfg = True
        if self._in_pipeline_call:
            default = self._has_negative_prompt
            uses_cfg = bool(getattr(self.target, "do_classifier_free_guidance", default))
        return uses_cfg and self._cache_context_name == "cond"

    def _finish_loop(self) -> None:
        """Keep the reports of the running loop, if there is one, and close its runs."""
        self._collect_reports()
        if self._loop is None:
            return
        denoisers = self._loop.denoisers
        self._loop = None
        for name, denoiser in denoisers.items():
            denoiser.run.close()
            if name in self._residents:
                self._residents[name].rest()

    def _collect_reports(self) -> None:
        if self._loop:
            for name, report in self._loop.reports():
                self._add_report(name, report, self._loop.seconds)

    def _add_report(self, name: str, report: Report, seconds: float) -> None:
        summary, notices, figures = report
        self._reports[name] = {
            "summary": summary,
            "notices": list(map(str, notices)),
            "notice_codes": codes_of(notices),
            "seconds": seconds,
            **figures,
        }


def session_of(target: Target) -> Session | None:
    """Return a target's session, or that of the pipeline whose transformer this pipeline shares."""
    session: Session | None = getattr(target, "__dict__", {}).get(SESSION_ATTRIBUTE)
    # A copy of a target has the attribute too, but is not among the session's targets.
    if session and any(known is target for known in session.targets):
        return session
    if isinstance(target, nn.Module):
        return None
    for model in denoisers_of(target).values():
        for method in (CALL_IMPL, COMPILED_CALL_IMPL):
            hook = vars(model).get(method)
            # The hook's function is the bound method `Session._denoise`.
            owner = (
                getattr(hook.func, "__self__", None) if isinstance(hook, MethodWrapper) else None
            )
            if isinstance(owner, Session) and not owner.bare:
                return owner
    return None
