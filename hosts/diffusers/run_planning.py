"""Turns what is switched on into the run of one denoiser, by the rules of precedence."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from torch import nn

from ...core.models.compiled import CompileSettings, is_compiled
from ...core.policy import precedence
from ...core.policy.precedence import CHUNKS, HostFacts, Request, UserAttention, UserSetup
from ...core.policy.presets import ACCELERATE
from ...core.runtime.optimization import PARALLEL, OptimizationConfig
from ...core.session.run import Run
from ...core.workers.peers import Peers
from .attention import has_own_backend
from .host import DiffusersHost
from .model_lookup import compiled_blocks, is_compiled_in_place, uncompiled
from .parallel_settings import ParallelSettings
from .send_model import Resident
from .workload import DiffusersWorkload


class PlannedRun(NamedTuple):
    """A denoiser's run, and the names of the reports that the user gets from it."""

    run: Run
    report_names: list[str]


def plan_run(
    settings: Mapping[str, Any],
    user_model: nn.Module,
    workload: DiffusersWorkload,
    resident: Resident | None,
    is_later_expert: bool,
) -> PlannedRun:
    """Return the run of a denoiser under a session's `settings`.

    `user_model` is the denoiser as the user holds it, perhaps inside `torch.compile`. Forecasts
    span all experts of a pipeline, and so belong to the first one's run.
    """
    parallel: ParallelSettings | None = settings.get(PARALLEL)
    preset = settings.get(ACCELERATE)
    facts = HostFacts(
        other_forecaster="the first expert" if is_later_expert else "",
        convertible_compile=partial(_user_compile_settings, user_model),
        any_request_overrules_compile=True,
        compiler_of_attention="enable_compile",
    )
    decision = precedence.resolve(_requests(settings, parallel), facts)
    user_setup = UserSetup(
        is_compiled=cache(partial(is_compiled, user_model)),
        attention=partial(_user_attention, workload.model),
    )
    host = DiffusersHost(workload, resident, user_setup, decision)

    # Without a config, Accelerate weighs whether ranks pay for their start.
    config = None
    is_torchrun = isinstance(host.pool, Peers)
    if parallel and precedence.uses_ranks_outright(user_setup, decision, is_torchrun):
        config = parallel.ranks.config
    run = Run(host, decision.optimizations.values(), config, preset, decision.left_to_others)

    # Nobody requests chunks, so they have a report only if the run uses them.
    report_names = [name for name in decision.optimizations if name != CHUNKS]
    if CHUNKS in run.optimizations:
        report_names.append(CHUNKS)
    if decision.grants_ranks:
        report_names.append(PARALLEL)
    if preset:
        report_names.append(ACCELERATE)
    return PlannedRun(run, report_names)


def _requests(settings: Mapping[str, Any], parallel: ParallelSettings | None) -> dict[str, Request]:
    """Return what the `enable_` functions have requested, by subject."""
    requests = {
        subject: Request("another function", config)
        for subject, config in settings.items()
        if isinstance(config, OptimizationConfig)
    }
    if parallel and not parallel.by_accelerate:
        requests[PARALLEL] = Request("enable_parallel")
    return requests


def _user_compile_settings(user_model: nn.Module) -> CompileSettings | None:
    """Return the default settings if the user has compiled the denoiser or its blocks."""
    model = uncompiled(user_model)
    if user_model is not model or is_compiled_in_place(user_model) or compiled_blocks(model):
        return CompileSettings()
    return None


def _user_attention(model: nn.Module) -> UserAttention:
    return UserAttention("your attention backend" if has_own_backend(model) else "")
