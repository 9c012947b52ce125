"""One sampling run with Auto Cache. It sits outside guidance, so it needs no blocks and no ranks."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ....core.plans import Setup, model_name
from ....core.techniques.auto_cache import AutoCache, AutoCacheSettings
from ..models import patches
from . import conditionings

_HOOKS = "sampler_post_cfg_function"


def setup_of(patcher: ModelPatcher, sampler: Any, sigmas: Tensor) -> Setup:
    name = getattr(getattr(sampler, "sampler_function", None), "__name__", type(sampler).__name__)
    name = name.removeprefix("sample_").removesuffix("_function").lower()
    churns = getattr(sampler, "extra_options", {}).get("s_churn")
    model = model_name(type(patcher.model.model_config), patcher.get_model_object("diffusion_model"))
    return Setup(model, f"{name} with churn" if churns else name, sigmas.tolist())


def is_flow(patcher: ModelPatcher) -> bool:
    return float(patcher.get_model_object("model_sampling").sigma_max) < 1.01


def streams_of(shapes: Sequence[Sequence[int]]) -> list[int]:
    """Video and audio are packed, one after the other, along the last axis."""
    return [math.prod(shape[1:]) for shape in shapes] if len(shapes) > 1 else []


def _switches(cond: dict[str, Any], sigma: float) -> Iterator[bool]:
    yield cond.get("timestep_end", 0) <= sigma <= cond.get("timestep_start", math.inf)
    for control in conditionings.controls(cond):
        high, low = getattr(control, "timestep_range", None) or (math.inf, 0)
        yield low <= sigma <= high


def _regime(guider: Any, sigma: float, options: dict[str, Any]) -> Hashable:
    """What is known to make the prediction jump when it changes."""
    switches = tuple(on for group in guider.conds.values() for cond in group or () for on in _switches(cond, sigma))
    return switches, repr(getattr(guider, "cfg", None)), patches.signature(options.get("transformer_options", {}))


def _rescheduled(options: dict[str, Any], sigma: float, at: float) -> dict[str, Any]:
    """Some models and patches look a call's sigma up in the schedule, to learn its step."""
    inner = options.get("transformer_options", {})
    if (sigmas := inner.get("sample_sigmas")) is None:
        return options
    moved = sigmas.masked_fill(torch.isclose(sigmas, sigmas.new_tensor(sigma)), at)
    return options | {"transformer_options": inner | {"sample_sigmas": moved}}


class AutoRun:
    def __init__(self, settings: AutoCacheSettings, patcher: ModelPatcher, setup: Setup, streams: list[int]) -> None:
        self._cache = AutoCache(settings, setup, is_flow(patcher), streams)

    def summary(self) -> tuple[str, list[str], dict[str, Any]]:
        return self._cache.summary()

    def close(self) -> None:
        del self._cache

    def predict(self, executor: Any, x: Tensor, timestep: Tensor, model_options: Any = None, seed: Any = None) -> Any:
        """The PREDICT_NOISE wrapper.

        A CFG++ sampler reads the unguided predictions through a hook of its own, so those are forecast too.
        """
        guider, sigma, options = executor.class_obj, float(timestep.flatten()[0]), model_options or {}
        hooks = options.get(_HOOKS, [])[len(guider.model_options.get(_HOOKS, [])) :]
        sides: list[Tensor] = []
        computed = False

        def tap(args: dict[str, Any]) -> Any:
            sides[:] = args["cond_denoised"], args["uncond_denoised"]
            return args["denoised"]

        def model(latent: Tensor, at: float) -> Tensor:
            nonlocal computed
            computed, own = True, options | {_HOOKS: [*options[_HOOKS], tap]} if hooks else options
            call = (timestep, own) if at == sigma else (torch.full_like(timestep, at), _rescheduled(own, sigma, at))
            return torch.stack([executor(latent, *call, seed), *sides])

        denoised, *unguided = self._cache.predict(x, sigma, (len(hooks), _regime(guider, sigma, options)), model)
        if unguided and not computed:
            args = {"denoised": denoised, "cond_denoised": unguided[0], "uncond_denoised": unguided[1], "input": x}
            args |= {"cond": guider.conds.get("positive"), "uncond": guider.conds.get("negative"), "sigma": timestep}
            for hook in hooks:
                hook(args | {"cond_scale": guider.cfg, "model": guider.inner_model, "model_options": options})
        return denoised
