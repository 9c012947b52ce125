"""Lets a technique predict outside guidance, where it needs no blocks and no ranks."""

import math
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....core.run.run import Run
from ..models import patches
from . import conditionings

_HOOKS = "sampler_post_cfg_function"


def _switches(cond: dict[str, Any], sigma: float) -> Iterator[bool]:
    yield cond.get("timestep_end", 0) <= sigma <= cond.get("timestep_start", math.inf)
    for control in conditionings.controls(cond):
        high, low = getattr(control, "timestep_range", None) or (math.inf, 0)
        yield low <= sigma <= high


def _regime(guider: Any, sigma: float, options: dict[str, Any]) -> Hashable:
    """What is known to make the prediction jump when it changes."""
    switches = tuple(on for group in guider.conds.values() for cond in group or () for on in _switches(cond, sigma))
    inner = options.get("transformer_options", {})
    modes = tuple(item for item in (*options.items(), *inner.items()) if isinstance(item[1], str | bool))
    prompts = tuple(id(cond.get("cross_attn")) for group in guider.conds.values() for cond in group or ())
    return switches, modes, prompts, repr(getattr(guider, "cfg", None)), patches.signature(inner)


def _rescheduled(options: dict[str, Any], sigma: float, at: float) -> dict[str, Any]:
    """Some models and patches look a call's sigma up in the schedule, to learn its step."""
    inner = options.get("transformer_options", {})
    if (sigmas := inner.get("sample_sigmas")) is None:
        return options
    moved = sigmas.masked_fill(torch.isclose(sigmas, sigmas.new_tensor(sigma)), at)
    return options | {"transformer_options": inner | {"sample_sigmas": moved}}


class _NotALatent(Exception):
    """The guider has returned something else than a prediction of the latent."""

    def __init__(self, result: Any) -> None:
        self.result = result


def predict(
    run: Run, sigma: float, executor: Any, x: Tensor, timestep: Tensor, model_options: Any = None, seed: Any = None
) -> Any:
    """Return the guider's prediction or a forecast of it. What can't be forecast passes through as it is."""
    try:
        return _predict(run, sigma, executor, x, timestep, model_options or {}, seed)
    except _NotALatent as unknown:
        for name in [name for name, technique in run.techniques.items() if technique.predicts]:
            run.drop(name, "The guider's results are of a kind that can't be forecast, so every step was computed.")
        return unknown.result


def _predict(
    run: Run, sigma: float, executor: Any, x: Tensor, timestep: Tensor, options: dict[str, Any], seed: Any
) -> Any:
    """A CFG++ sampler reads the unguided predictions through a hook of its own, so those are forecast too."""
    guider = executor.class_obj
    hooks = options.get(_HOOKS, [])[len(guider.model_options.get(_HOOKS, [])) :]
    sides: list[Any] = []
    computed = False

    def tap(args: dict[str, Any]) -> Any:
        sides[:] = args.get("cond_denoised"), args.get("uncond_denoised")
        return args["denoised"]

    def model(latent: Tensor, at: float) -> Tensor:
        nonlocal computed
        computed = True
        own = options | {_HOOKS: [*options[_HOOKS], tap]} if hooks else options
        call = (timestep, own) if at == sigma else (torch.full_like(timestep, at), _rescheduled(own, sigma, at))
        result = run.timed(partial(executor, latent, *call, seed))
        if all(type(part) is Tensor and part.shape == latent.shape for part in (result, *sides)):
            return torch.stack([result, *sides])
        is_samplers_call = latent is x and at == sigma
        raise _NotALatent(result if is_samplers_call else executor(x, timestep, options, seed))

    denoised, *unguided = run.predict(x, sigma, (len(hooks), _regime(guider, sigma, options)), model)
    if unguided and not computed:
        args = {"denoised": denoised, "cond_denoised": unguided[0], "uncond_denoised": unguided[1], "input": x}
        args |= {"cond": guider.conds.get("positive"), "uncond": guider.conds.get("negative"), "sigma": timestep}
        for hook in hooks:
            hook(args | {"cond_scale": guider.cfg, "model": guider.inner_model, "model_options": options})
    return denoised
