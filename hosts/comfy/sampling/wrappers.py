"""The wrappers through which ComfyUI's sampler drives a run."""

import logging
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from comfy.model_patcher import create_model_options_clone
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key
from comfy.samplers import CFGGuider, Sampler
from torch import Tensor, nn

from ....core.base.torch_private import tree_map_only
from ....core.patches.state import Snapshot
from ....core.policy.presets import ACCELERATE
from ....core.runtime.host import HostCall
from ....core.session.run import Run
from ..models import patches
from ..models.conditionings import evaluate_separately
from ..models.weights import reserving_memory
from ..queue.service import before_sampling
from .forecasting import Forecasting
from .host import ComfyHost
from .node_reports import report_failed_plan, report_run, report_second_model
from .node_requests import ResolvedRequests, requests_of
from .on_ranks import LABEL_KEY, OnRanks
from .panels import Panels
from .workload import ComfyWorkload, Shape, setup_of

KEY = "blockstride"
"""The key of all our wrappers."""


class _SharedPartial(partial[Any]):
    """A function of ours among a guider's options.

    Some packs deep-copy those options, and the copy must serve the same run.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> "_SharedPartial":
        return self


@dataclass(frozen=True)
class _PlannedRun:
    """One call of a sampler, as it has been planned."""

    resolved: ResolvedRequests
    host: ComfyHost
    run: Run
    patches_before: Snapshot


def outer_sample(
    executor: WrapperExecutor,
    noise: Tensor,
    latent: Tensor,
    sampler: Sampler,
    sigmas: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Act as the OUTER_SAMPLE wrapper: plan the run, sample, and report to the nodes."""
    start = time.perf_counter()
    guider = executor.class_obj
    stock_sample = partial(executor, **kwargs)
    inputs = noise, latent, sampler, sigmas, *args
    with ExitStack() as stack:
        try:
            mask = args[0] if args else kwargs.get("denoise_mask")
            shapes = kwargs.get("latent_shapes") or [noise.shape]
            planned = _plan_run(stack, guider, sampler, sigmas, shapes, mask)
        except Exception as error:
            # Accelerate alone never fails a run, but another node's settings may be wrong.
            if requests_of(guider.model_patcher).keys() - {ACCELERATE}:
                raise
            planned = None
            logging.debug("Blockstride could not plan a run.", exc_info=True)
            report_failed_plan(guider.model_patcher, error)
        if planned is None:
            return stock_sample(*inputs)
        output = _sample_until_done(planned, guider, stock_sample, inputs)
        planned.run.confirm_failure()
        report_run(planned.resolved, planned.run, time.perf_counter() - start)
    second_model = getattr(guider, "uncond_model_patcher", None)
    if second_model:
        report_second_model(second_model)
    return output


def _plan_run(
    stack: ExitStack,
    guider: CFGGuider,
    sampler: Sampler,
    sigmas: Tensor,
    shapes: Sequence[Shape],
    mask: object,
) -> _PlannedRun:
    """Plan a run that lasts until the stack closes."""
    resolved = ResolvedRequests(guider)
    stack.callback(setattr, guider, "model_patcher", guider.model_patcher)
    guider.model_patcher = resolved.patcher
    with patches.without_object_patches(resolved.patcher):
        workload = ComfyWorkload(guider, setup_of(resolved.patcher, sampler, sigmas), shapes)
        workload.mask = mask if isinstance(mask, Tensor) else None
        host = ComfyHost(workload, resolved.user_setup, resolved.decision)
        if resolved.preset:
            before_sampling(host)
        run = Run(
            host,
            resolved.optimizations.values(),
            resolved.parallel_config,
            resolved.preset,
            resolved.decision.left_to_others,
        )
    stack.callback(run.close)
    if run.is_idle:
        return _PlannedRun(resolved, host, run, Snapshot([]))
    snapshot = host.snapshot_patches(guider, sampler, with_tensors=_uses_ranks(run))
    return _PlannedRun(resolved, host, run, snapshot)


def _sample_until_done(
    planned: _PlannedRun,
    guider: CFGGuider,
    stock_sample: Callable[..., Any],
    inputs: tuple[Any, ...],
) -> Any:
    """Sample, and start again whenever the run gives something up.

    Once the run has nothing left to do, nothing is installed.
    """
    run = planned.run
    while not run.is_idle:
        # A sampler may work in place.
        unchanged_inputs = tree_map_only(Tensor, Tensor.clone, inputs)
        try:
            with ExitStack() as stack:
                _install(stack, guider, planned)
                return stock_sample(*inputs)
        except BaseException as error:
            tries_again = isinstance(error, Exception) and run.give_up(error)
            # ComfyUI keeps an error, and would keep our tensors through its frames.
            traceback.clear_frames(error.__traceback__)
            if not tries_again:
                raise
        inputs = unchanged_inputs
        run.restart()
        planned.patches_before.restore()
    return run.timed(partial(stock_sample, *inputs))


def _install(stack: ExitStack, guider: CFGGuider, planned: _PlannedRun) -> None:
    """Install the wrappers for one attempt, until the stack closes.

    They go on a copy of the guider's options, so that another attempt starts clean.
    """
    run = planned.run
    ranks = None
    if _uses_ranks(run):
        ranks = stack.enter_context(closing(OnRanks(run, planned.host)))
    stack.callback(vars(guider).update, model_options=guider.model_options, conds=guider.conds)
    options = create_model_options_clone(guider.model_options)
    guider.model_options = options
    guider.conds = {name: list(map(dict, conds)) for name, conds in guider.conds.items()}
    planned.resolved.apply_to_options(options["transformer_options"], run)

    _wrap_predictions(options, run, Panels(planned.resolved.watched_reporters(), run))
    if not run.leaves_calls_alone:
        _wrap_model_calls(options, run, planned.host, ranks)


def _wrap_predictions(options: dict[str, Any], run: Run, panels: Panels) -> None:
    forecasting = Forecasting(run)
    _add_wrapper(options, WrappersMP.PREDICT_NOISE, _predict_noise, run, forecasting, panels)
    if not _forecasts(run):
        return
    _add_wrapper(options, WrappersMP.CALC_COND_BATCH, forecasting.calc_cond_batch)
    if "context_handler" in options:
        function = _SharedPartial(forecasting.calc_cond_batch_before_windows)
        options.setdefault("sampler_calc_cond_batch_function", function)


def _wrap_model_calls(
    options: dict[str, Any], run: Run, host: ComfyHost, ranks: OnRanks | None
) -> None:
    layout = run.placement.layout
    model = ranks.proxy.model if ranks else host.patcher.model
    _add_wrapper(options, WrappersMP.APPLY_MODEL, _apply_model, run, host.workload, model)
    if ranks:
        _add_wrapper(options, WrappersMP.PREPARE_SAMPLING, ranks.prepare_sampling)
        _add_wrapper(options, WrappersMP.SAMPLER_SAMPLE, _sample_on_ranks, host)
    else:
        _add_wrapper(options, WrappersMP.PREPARE_SAMPLING, _prepare_sampling, run, model)

    # Each conditioning becomes a model call of its own, if anything needs that.
    needs_separate_calls = layout.bands > 1 or any(
        requirements.separate_branches for requirements in run.all_requirements
    )
    may_unbatch = host.workload.may_unbatch
    wrapper_type = WrappersMP.CALC_COND_BATCH
    if ranks and layout.cfg > 1:
        _add_wrapper(
            options, wrapper_type, evaluate_separately, model, may_unbatch, ranks.run_side_by_side
        )
    elif needs_separate_calls:
        _add_wrapper(options, wrapper_type, evaluate_separately, model, may_unbatch, _run_in_turn)


def _add_wrapper(
    options: dict[str, Any], wrapper_type: str, wrapper: Callable[..., Any], *bound_args: object
) -> None:
    function = _SharedPartial(wrapper, *bound_args)
    add_wrapper_with_key(wrapper_type, KEY, function, options, is_model_options=True)


def _prepare_sampling(
    run: Run, model: nn.Module, executor: WrapperExecutor, /, *args: Any, **kwargs: Any
) -> Any:
    """Make ComfyUI leave memory for the run's stored tensors when it decides what to load."""
    with reserving_memory(model, sum(requirements.memory for requirements in run.all_requirements)):
        return executor(*args, **kwargs)


def _sample_on_ranks(
    host: ComfyHost, executor: WrapperExecutor, /, *args: Any, **kwargs: Any
) -> Any:
    with host.refusing_writes():
        return executor(*args, **kwargs)


def _predict_noise(
    run: Run,
    forecasting: Forecasting,
    panels: Panels,
    executor: WrapperExecutor,
    x: Tensor,
    timestep: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Compute or forecast one evaluation of the denoiser."""
    sigma = float(timestep.flatten()[0])  # read first, while no work is queued on the card
    run.numbering.begin_prediction(sigma, x)
    if _forecasts(run):
        denoised = forecasting.predict(sigma, executor, x, timestep, *args, **kwargs)
    else:
        denoised = run.timed(partial(executor, x, timestep, *args, **kwargs))
    panels.update(sigma)
    return denoised


def _apply_model(
    run: Run,
    workload: ComfyWorkload,
    model: nn.Module,
    executor: WrapperExecutor,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Label one model call, and hand it to the run. With ranks, the proxy hands it on."""
    if executor.class_obj is not model:
        return executor(*args, **kwargs)
    x, sigma, concat, context, control, options = args
    label = workload.label(x, sigma, control, options, kwargs.get("latent_shapes"))
    if _uses_ranks(run):
        return executor(x, sigma, concat, context, control, {**options, LABEL_KEY: label}, **kwargs)
    constraints = patches.constraints(workload.model, options, workload.author)
    payload = partial(executor, *args, **kwargs), options
    (output,) = run.call([HostCall(payload, label, constraints)])
    return output


def _run_in_turn(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    return [task() for task in tasks]


def _uses_ranks(run: Run) -> bool:
    return run.placement.layout.size() > 1


def _forecasts(run: Run) -> bool:
    return any(optimization.predicts for optimization in run.optimizations.values())
