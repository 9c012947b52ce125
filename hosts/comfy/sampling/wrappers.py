"""The wrappers through which ComfyUI's sampler drives a run."""

import time
import traceback
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from comfy.model_patcher import create_model_options_clone
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key
from torch import Tensor, nn

from ....core.run.host import HostCall
from ....core.run.run import SETBACKS, Run
from ..models import patches
from ..models.weights import reserving
from ..server.panels import Panels
from . import forecasting
from .conditionings import apart
from .host import ComfyHost
from .on_ranks import LABEL, OnRanks
from .wishes import Wishes, requests_of
from .workload import ComfyWorkload, setup_of

KEY = "blockstride"


def sample(executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: Any, *args: Any, **kwargs: Any) -> Any:
    """The OUTER_SAMPLE wrapper."""
    guider, start, given = executor.class_obj, time.perf_counter(), executor.class_obj.model_patcher
    wishes = Wishes(guider)
    guider.model_patcher = patcher = wishes.patcher
    if wishes.config or wishes.goal:
        patches.take_off_modules(patcher)
    with ExitStack() as whole:
        whole.callback(setattr, guider, "model_patcher", given)
        shapes = kwargs.get("latent_shapes") or [noise.shape]
        host = ComfyHost(ComfyWorkload(guider, setup_of(patcher, sampler, sigmas), shapes))
        run = whole.enter_context(closing(Run(host, wishes.granted.values(), wishes.config, wishes.goal, wishes.taken)))
        before = host.patches_now(guider.model_options)
        while True:
            try:
                with ExitStack() as stack:
                    _install(stack, guider, run, host, wishes)
                    output = executor(noise, latent, sampler, sigmas, *args, **kwargs)
                break
            except SETBACKS as error:
                run.give_up(error)
                run.restart()
                before.restore()
            except BaseException as error:  # ComfyUI holds on to it, and through its frames to the stored tensors
                traceback.clear_frames(error.__traceback__)
                raise
        wishes.report(run, time.perf_counter() - start)
    if second := getattr(guider, "uncond_model_patcher", None):
        for request in requests_of(second).values():
            request.reporter.say("not used", ["A dual-model guider runs its second model without this node."])
    return output


def _install(stack: ExitStack, guider: Any, run: Run, host: ComfyHost, wishes: Wishes) -> None:
    """On the guider's own copy of the options, so that another attempt starts clean."""
    layout, techniques = run.placement.layout, run.techniques.values()
    ranks = stack.enter_context(closing(OnRanks(run, host))) if layout.size() > 1 else None
    stack.callback(vars(guider).update, model_options=guider.model_options, conds=guider.conds)
    guider.model_options = options = create_model_options_clone(guider.model_options)
    guider.conds = {name: [dict(cond) for cond in group] for name, group in guider.conds.items()}
    wishes.adjust(options["transformer_options"], run)
    model = (ranks.stand_in if ranks else host.patcher).model

    def wrap(kind: str, wrapper: Any, *args: Any) -> None:
        add_wrapper_with_key(kind, KEY, partial(wrapper, *args), options, is_model_options=True)

    wrap(WrappersMP.PREDICT_NOISE, _predict, run, Panels(wishes.watched(), run))
    if not (ranks or wishes.is_timed or any(technique.on_rank for technique in techniques)):
        return
    wrap(WrappersMP.APPLY_MODEL, _apply, run, host.workload, model)
    wrap(WrappersMP.PREPARE_SAMPLING, *((ranks.prepare,) if ranks else (_prepare, run, model)))
    if ranks and layout.cfg > 1:
        wrap(WrappersMP.CALC_COND_BATCH, apart, model, host.workload.may_take_apart, ranks.together)
    elif layout.bands > 1 or any(offer.sides_apart for offer in run.offers):
        wrap(
            WrappersMP.CALC_COND_BATCH,
            apart,
            model,
            host.workload.may_take_apart,
            lambda tasks: [task() for task in tasks],
        )


def _prepare(run: Run, model: nn.Module, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """ComfyUI leaves room for the stored tensors when it decides what to load."""
    with reserving(model, sum(offer.memory for offer in run.offers)):
        return executor(*args, **kwargs)


def _predict(run: Run, panels: Panels, executor: Any, x: Tensor, timestep: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The sigma is read first, when that makes no one wait for the card."""
    run.numbering.predicting(sigma := float(timestep.flatten()[0]), x)
    forecasts = any(technique.predicts for technique in run.techniques.values())
    denoised = (partial(forecasting.predict, run, sigma, executor) if forecasts else executor)(
        x, timestep, *args, **kwargs
    )
    panels.update(sigma)
    return denoised


def _apply(run: Run, workload: ComfyWorkload, model: nn.Module, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if executor.class_obj is not model:
        return executor(*args, **kwargs)
    x, sigma, concat, context, control, options = args
    label = workload.label(x, sigma, control, options, kwargs.get("latent_shapes"))
    if run.placement.layout.size() > 1:
        return executor(x, sigma, concat, context, control, {**options, LABEL: label}, **kwargs)
    needs = patches.needs(workload.model, options, workload.author)
    return run.call([HostCall(partial(executor, *args, **kwargs), label, needs)])[0]
