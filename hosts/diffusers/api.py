"""The functions of `import blockstride`.

A `target` is a diffusers pipeline or a bare transformer. Arguments are named as the inputs of the
ComfyUI nodes are. Calling a function again replaces its setting, and notices go to the logger
`blockstride`.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...core.attention.sparse import SparseSettings
from ...core.base.plan_format import is_blank
from ...core.base.sizes import parse_sizes
from ...core.comm.devices import parse_devices, parse_speeds
from ...core.comm.parallel_config import ParallelConfig
from ...core.models.compiled import CompileSettings
from ...core.optimizations.backend import Backend
from ...core.optimizations.block_cache.optimization import BlockCache
from ...core.optimizations.block_cache.settings import DBCacheSettings, DBPruneSettings
from ...core.optimizations.compilation import Compilation
from ...core.optimizations.fast_attention.config import fast_attention_config
from ...core.optimizations.fast_attention.plan import DEFAULT_WINDOW
from ...core.optimizations.fast_attention.settings import METHODS, FastAttentionSettings
from ...core.optimizations.step_cache.auto_cache import AutoCache, AutoCacheSettings
from ...core.optimizations.step_cache.plan import CachePlan
from ...core.policy.presets import ACCELERATE, CLOSE, Preset
from ...core.runtime.optimization import PARALLEL
from . import tuning
from .attention import BackendChoice
from .clock import Scheduler
from .configure import (
    Target,
    change_setting,
    enable_optimization,
    enable_ranks,
    models_of,
    open_session,
)
from .parallel_settings import ParallelSettings
from .ranks import Ranks
from .session import SESSION_ATTRIBUTE, Session, session_of
from .spec_lookup import spec_of
from .vae import MODES

_DEFAULT_SPEEDUP = 2.0
_BYTE_ORDER_MARK = "\ufeff"


def accelerate(
    target: Target,
    *,
    quality: str = CLOSE,
    devices: Any = "auto",
    scheduler: Scheduler | None = None,
) -> None:
    """Let Blockstride choose how to speed up each call.

    The `enable_` functions overrule its choice on their own subjects.

    Args:
        target: A pipeline, or a bare transformer.
        quality: How far the result may move from the plain run: `"exact"`, `"close"` or `"fast"`.
        devices: The devices that it may use, as a list or a string such as `"0,1"`.
        scheduler: Your loop's scheduler. A bare transformer needs it.
    """
    quality = quality.replace(_BYTE_ORDER_MARK, "").strip().lower()
    preset = Preset(quality, ParallelConfig(parse_devices(_comma_separated(devices))))
    change_setting(target, ACCELERATE, preset, scheduler)

    parallel = open_session(target).settings.get(PARALLEL)
    if parallel is None or parallel.by_accelerate:
        enable_ranks(target, ParallelSettings(Ranks.of(preset.config), by_accelerate=True))


def enable_cache(
    target: Target,
    *,
    speedup: float | None = None,
    plan: str = "",
    scheduler: Scheduler | None = None,
    **settings: Any,
) -> None:
    """Switch on Auto Cache if you give `speedup` or `plan`, and otherwise DBCache.

    Args:
        target: A pipeline, or a bare transformer.
        speedup: The speed-up that Auto Cache aims for, by skipping whole steps.
        plan: A plan for Auto Cache, as `tune_cache` returns it.
        scheduler: Your loop's scheduler. Auto Cache needs it for a bare transformer.
        **settings: The inputs of the Apply DBCache node, such as `threshold`.
    """
    if speedup is None and is_blank(plan):
        enable_optimization(target, BlockCache, DBCacheSettings(**settings), scheduler)
        return
    if settings:
        raise ValueError(
            f"{min(settings)} is for the block cache, and speedup and plan for Auto Cache. "
            "Give one kind."
        )
    if speedup is None:
        speedup = _DEFAULT_SPEEDUP
    parsed_plan = None if is_blank(plan) else CachePlan.from_json(plan)
    enable_optimization(target, AutoCache, AutoCacheSettings(speedup, parsed_plan), scheduler)


def enable_pruning(target: Target, *, scheduler: Scheduler | None = None, **settings: Any) -> None:
    """Switch on DBPrune, in place of any other cache.

    Args:
        target: A pipeline, or a bare transformer.
        scheduler: Your loop's scheduler, for a bare transformer.
        **settings: The inputs of the Apply DBPrune node.
    """
    enable_optimization(target, BlockCache, DBPruneSettings(**settings), scheduler)


def enable_fast_attention(
    target: Target,
    *,
    plan: str = "",
    memory_gb: float = FastAttentionSettings.memory_gb,
    store: str = "auto",
    scheduler: Scheduler | None = None,
    method: str = METHODS[0],
    keep: float = SparseSettings.keep,
) -> None:
    """Switch on Fast Attention, which computes only a part of the attention.

    `method`, `keep`, `memory_gb` and `store` are as on the Apply Fast Attention node.

    Args:
        target: A pipeline, or a bare transformer.
        plan: A plan, as `calibrate_attention` returns it.
        scheduler: Your loop's scheduler. A bare transformer needs it.
    """
    kind, settings = fast_attention_config(method, keep, plan, memory_gb, store)
    enable_optimization(target, kind, settings, scheduler)


def enable_attention_backend(target: Target, backend: str = "native") -> None:
    """Compute attention with one of diffusers' backends, such as `"flash"` or `"sage"`."""
    enable_optimization(target, Backend, BackendChoice.named(backend))


def enable_compile(
    target: Target, *, backend: str = "inductor", sizes: str = "auto", autotune: bool = False
) -> None:
    """Compile the transformer block by block, so that caches and ranks still work.

    `backend`, `sizes` and `autotune` are the inputs of the Compile Blocks node.
    """
    enable_optimization(target, Compilation, CompileSettings.typed(backend, sizes, autotune))


def enable_parallel(
    target: Target,
    *,
    devices: Any = "auto",
    speeds: Any = "auto",
    plan: Mapping[str, Any] | None = None,
    text_encoder: bool = False,
    controlnet: bool = False,
    vae: bool | str = False,
    smallest_gb: float = 2.0,
    records: bool = True,
    **degrees: Any,
) -> None:
    """Spread the transformer, and other parts if you ask, over several devices.

    Args:
        target: A pipeline, or a bare transformer.
        devices: A list, or a string such as `"0,1"`. Leave it out under torchrun.
        speeds: The relative speed of each device, as a list or a string.
        plan: For a model that Blockstride does not know, either a record in plain data or a
            context-parallel plan in diffusers' format.
        text_encoder: Whether to spread the text encoders too.
        controlnet: Whether to spread the ControlNets too.
        vae: Whether to spread the VAE too, or how: `"auto"`, `"exact"` or `"tiled"`.
        smallest_gb: A text encoder whose blocks take less memory stays in your process.
        records: False splits the model as an unknown one, which is slower.
        **degrees: The other inputs of the Parallel Config node, such as `ulysses=2` or `cfg=2`.
    """
    config = ParallelConfig(
        parse_devices(_comma_separated(devices)),
        parse_speeds(_comma_separated(speeds)),
        records=records,
        **degrees,
    )
    vae_mode = _parse_vae_mode(vae)
    parallel = ParallelSettings(
        Ranks.of(config),
        text_encoder=text_encoder,
        controlnet=controlnet,
        vae=vae_mode,
        smallest_gb=smallest_gb,
    )
    enable_ranks(target, parallel, plan)


def calibrate_attention(
    pipe: Any,
    *,
    threshold: float = 0.1,
    saving: float = 0.0,
    window: float = DEFAULT_WINDOW,
    share_branches: bool = True,
    **call: Any,
) -> str:
    """Call the pipeline once, in this process and without caches, to measure its attention.

    `threshold`, `saving`, `window` and `share_branches` are as on the Calibrate Attention node.

    Args:
        pipe: A pipeline with one transformer.
        **call: The arguments to call it with, such as `prompt`.

    Returns:
        A plan for `enable_fast_attention`, as JSON.
    """
    model, *other_models = models_of(pipe)
    spec, why_no_spec = spec_of(model)
    if spec is None or other_models or isinstance(pipe, nn.Module):
        reason = why_no_spec or "It needs a pipeline with one transformer"
        raise ValueError(f"{reason}, so nothing can be calibrated.")
    with _temporary_session(pipe) as session:
        return tuning.calibrate(session, call, threshold, saving, window, share_branches)


def tune_cache(
    pipe: Any,
    *,
    speedup: float = _DEFAULT_SPEEDUP,
    psnr_floor: float = 0.0,
    first_seed: int = 0,
    seeds: int = 2,
    **call: Any,
) -> str:
    """Call the pipeline for about ten runs' time, to find the steps that are best skipped.

    Args:
        pipe: A pipeline.
        speedup: The speed-up to aim for.
        psnr_floor: Above 0, it finds the fastest plan whose latent keeps so many dB.
        first_seed: The first of the seeds to try.
        seeds: How many seeds to try.
        **call: The arguments to call the pipeline with, except `generator` and `latents`.

    Returns:
        A plan for `enable_cache`, as JSON.
    """
    if isinstance(pipe, nn.Module):
        raise TypeError("Tuning calls a pipeline many times, so it can't take a bare transformer.")
    if not (isinstance(seeds, int) and seeds >= 1 and psnr_floor >= 0):
        raise ValueError(
            f"seeds is {seeds!r} and psnr_floor {psnr_floor!r}. Set them from 1 and from 0 up."
        )
    for name in ("generator", "latents"):
        if call.get(name) is not None:
            raise ValueError(
                f"Tuning draws its own noise, so it takes no {name}. Set first_seed in its place."
            )
    with _temporary_session(pipe) as session:
        checked_speedup = AutoCacheSettings(speedup).speedup
        return tuning.tune(session, call, checked_speedup, psnr_floor, first_seed, seeds)


def warm_up(pipe: Any, sizes: Any = None, *, steps: int = 3, **call: Any) -> list[dict[str, Any]]:
    """Call the pipeline briefly at each size, so that the first real call finds all prepared.

    Args:
        pipe: A pipeline.
        sizes: Sizes such as `1024x1024`, or `832x480x33` for a video.
        steps: The steps of each call.
        **call: Further arguments to call the pipeline with.

    Returns:
        The `report` of each call.
    """
    models_of(pipe)
    if isinstance(pipe, nn.Module):
        raise TypeError(
            "A warm-up calls a pipeline. For a bare transformer, call it once yourself."
        )
    parameters = inspect.signature(pipe.__call__).parameters
    frames_name = "video_length" if "video_length" in parameters else "num_frames"

    reports = []
    for size in parse_sizes(sizes, ("width", "height", frames_name)):
        defaults: dict[str, Any] = {} if "prompt_embeds" in call else {"prompt": "a photograph"}
        defaults["num_inference_steps"] = steps
        defaults["generator"] = torch.Generator().manual_seed(0)
        pipe(**(defaults | call | size))
        reports.append(report(pipe))
    return reports


def report(target: Target) -> dict[str, dict[str, Any]]:
    """Return what each optimization and each spread part did in the latest call.

    Each entry has the keys of the nodes' reports, such as `summary` and `notices`.
    """
    session = session_of(target)
    if session and session.target is target:
        return session.report()
    return {}


def disable(target: Target) -> None:
    """Put everything back as it was, in all pipelines that share the target's transformer.

    Call it before you copy or pickle a pipeline. The workers forget the model, and stay for the
    next one.
    """
    session = session_of(target)
    if not session:
        return
    session.close()
    for sharing_target in session.targets:
        vars(sharing_target).pop(SESSION_ATTRIBUTE, None)


def _comma_separated(value: Any) -> str:
    """Return a list, or a single value, as it would be typed into a node."""
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return str(value)


def _parse_vae_mode(vae: bool | str) -> str:
    """Return one of `MODES`, or an empty string if the VAE stays in this process."""
    if vae in (False, ""):
        return ""
    mode = vae.strip().lower() if isinstance(vae, str) else {True: "auto"}.get(vae, "")
    if mode not in MODES:
        raise ValueError(f"vae is {vae!r}. Choose True, False or one of {', '.join(MODES)}.")
    return mode


@contextmanager
def _temporary_session(pipe: Any) -> Iterator[Session]:
    """Yield the pipeline's session, and remove it afterwards if it had none before."""
    was_enabled = bool(session_of(pipe))
    session = open_session(pipe)
    session.switch_to(pipe)
    try:
        yield session
    finally:
        if not was_enabled:
            disable(pipe)
