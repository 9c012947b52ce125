"""The library's functions. Each takes a diffusers pipeline or a bare transformer, and arguments named as the nodes'."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ...core.attention.sparse import SparseSettings
from ...core.base.plan_format import is_blank
from ...core.base.sizes import parse_sizes
from ...core.comm.devices import parse_devices, parse_speeds
from ...core.comm.layout import ParallelConfig
from ...core.models.compiled import CompileSettings, blocks_of
from ...core.models.spec import ModelSpec
from ...core.optimizations.backend import Backend
from ...core.optimizations.block_cache.optimization import BlockCache
from ...core.optimizations.block_cache.settings import DBCacheSettings, DBPruneSettings
from ...core.optimizations.compilation import Compilation
from ...core.optimizations.fast_attention.adaptive import SparseAttention
from ...core.optimizations.fast_attention.plan import USUAL_WINDOW
from ...core.optimizations.fast_attention.scheduling import METHODS, FastSettings
from ...core.optimizations.fast_attention.windowed import FastAttention, wish_for
from ...core.optimizations.step_cache.auto_cache import AutoCache, AutoCacheSettings
from ...core.optimizations.step_cache.plan import Plan
from ...core.policy import layouts
from ...core.policy.presets import ACCELERATE, CLOSE, Preset
from ...core.runtime.optimization import PARALLEL, Optimization, OptimizationConfig
from . import tuning
from .attention import Choice
from .cp_plan import modules_of
from .ranks import Ranks
from .send_model import why_not_tensor
from .session import ATTRIBUTE, Parallel, Session, denoisers, inner, session_of
from .specs import spec_of
from .vae import MODES


def _models(target: Any) -> list[nn.Module]:
    if not (found := denoisers(target)) or not (
        isinstance(target, nn.Module) or hasattr(target, "scheduler")
    ):
        raise TypeError(
            f"{type(target).__name__} is neither a diffusers pipeline with a transformer nor a transformer."
        )
    return list(map(inner, found.values()))


def _own_session(target: Any) -> Session:
    _models(target)
    parts = [] if isinstance(target, nn.Module) else denoisers(target).values()
    if any(map(session_of, parts)) or (
        not session_of(target) and any("_call_impl" in vars(m) for m in denoisers(target).values())
    ):
        raise ValueError(
            "Blockstride is already on for this transformer, by itself or in a pipeline. Disable that first."
        )
    if shared := session_of(target):
        shared.turn_to(target)
    return shared or Session(target)


def change(target: Any, name: str, settings: Any, scheduler: Any = None) -> None:
    """`settings` are a `OptimizationConfig`, or for the ranks a `Parallel`. None switches it off."""
    session = _own_session(target)
    needs_steps = (
        getattr(settings, "kind", None) in (AutoCache, FastAttention, SparseAttention)
        or name == ACCELERATE
    )
    if needs_steps and session.bare and not (scheduler or session.scheduler):
        raise ValueError(
            "This needs to know the steps. Pass the pipeline, or your loop's scheduler as scheduler."
        )
    session.change(name, settings, scheduler)
    session.turn_to(target)


def _enable(target: Any, kind: type[Optimization], settings: Any, scheduler: Any = None) -> None:
    for model in _models(target):
        if spec := spec_of(model)[0]:
            kind.check(settings, len(spec.blocks(model)))
    change(target, kind.name, OptimizationConfig(kind, settings), scheduler)


@contextmanager
def _for_own_calls(pipe: Any) -> Iterator[Session]:
    """It leaves the pipeline as it found it."""
    is_on, session = session_of(pipe), _own_session(pipe)
    session.turn_to(pipe)
    try:
        yield session
    finally:
        if not is_on:
            disable(pipe)


def accelerate(
    target: Any, *, quality: str = CLOSE, devices: Any = "auto", scheduler: Any = None
) -> None:
    """Chooses what to do in each call. The `enable_` functions overrule it on their own subjects."""
    preset = Preset(
        quality.replace("\ufeff", "").strip().lower(),
        ParallelConfig(parse_devices(_listed(devices))),
    )
    change(target, ACCELERATE, preset, scheduler)
    if getattr(_own_session(target).settings.get(PARALLEL), "by_accelerate", True):
        spread(target, Parallel(Ranks.of(preset.config), by_accelerate=True))


def _listed(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def enable_cache(
    target: Any,
    *,
    speedup: float | None = None,
    plan: str = "",
    scheduler: Any = None,
    **settings: Any,
) -> None:
    """With `speedup` or `plan` it is Auto Cache, and otherwise DBCache with these settings."""
    if speedup is None and is_blank(plan):
        return _enable(target, BlockCache, DBCacheSettings(**settings), scheduler)
    if settings:
        raise ValueError(
            f"{min(settings)} is for the block cache, and speedup and plan for Auto Cache. Give one kind."
        )
    auto = AutoCacheSettings(
        2.0 if speedup is None else speedup, None if is_blank(plan) else Plan.from_json(plan)
    )
    _enable(target, AutoCache, auto, scheduler)


def enable_pruning(target: Any, *, scheduler: Any = None, **settings: Any) -> None:
    """DBPrune, in place of any other cache."""
    _enable(target, BlockCache, DBPruneSettings(**settings), scheduler)


def enable_fast_attention(
    target: Any,
    *,
    plan: str = "",
    memory_gb: float = FastSettings.memory_gb,
    store: str = "auto",
    scheduler: Any = None,
    method: str = METHODS[0],
    keep: float = SparseSettings.keep,
) -> None:
    _enable(target, *wish_for(method, keep, plan, memory_gb, store), scheduler)


def enable_attention_backend(target: Any, backend: str = "native") -> None:
    """Any that diffusers knows."""
    _enable(target, Backend, Choice.named(backend))


def enable_compile(
    target: Any, *, backend: str = "inductor", sizes: str = "auto", autotune: bool = False
) -> None:
    _enable(target, Compilation, CompileSettings.typed(backend, sizes, autotune))


def enable_parallel(
    target: Any, *, devices: Any = "auto", speeds: Any = "auto", plan: Mapping[str, Any] | None = None,
    text_encoder: bool = False, controlnet: bool = False, vae: bool | str = False, smallest_gb: float = 2.0,
    records: bool = True, **degrees: Any,
) -> None:  # fmt: skip
    """`plan` is a record in plain data, or a context-parallel plan in diffusers' format. `vae` may be a mode."""
    config = ParallelConfig(
        parse_devices(_listed(devices)), parse_speeds(_listed(speeds)), records=records, **degrees
    )
    mode = vae.strip().lower() if isinstance(vae, str) else "auto" * vae
    if vae and mode not in MODES:
        raise ValueError(f"vae is {vae!r}. Choose True, False or one of {', '.join(MODES)}.")
    spread(
        target,
        Parallel(Ranks.of(config), None, None, text_encoder, controlnet, mode, smallest_gb),
        plan,
    )


def spread(target: Any, parallel: Parallel, plan: Mapping[str, Any] | None = None) -> None:
    try:
        record = ModelSpec.from_data(plan) if plan and "stages" in plan else None
    except (TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"plan is not a valid record ({error!r}).") from None
    layout, _ = parallel.ranks.fit()
    for model in _models(target):
        spec, why_no_spec = spec_of(model, record)
        if record and not spec:
            raise ValueError(f"{why_no_spec}.")
        if missing := next(
            (path for path in plan or () if not (record or modules_of(model, path))), None
        ):
            raise ValueError(f"plan names {missing!r}, which {type(model).__name__} does not have.")
        why, spec = (
            partial(why_not_tensor, blocks_of(model, spec)),
            None if plan and not record else spec,
        )
        why_no_spec = f"{why_no_spec or 'A plan has no blocks'}, and no record is given as plan"
        layouts.check(
            layout,
            model,
            *(
                (spec, why_no_spec)
                if parallel.ranks.config.records
                else (None, layouts.RECORDS_OFF)
            ),
            why,
        )
    change(target, PARALLEL, replace(parallel, record=record, declared=None if record else plan))
    if len(layout.devices) > 1 and not parallel.by_accelerate:
        parallel.ranks.pool.start(layout.devices)  # they import torch while the script goes on


def calibrate_attention(
    pipe: Any, *, threshold: float = 0.1, saving: float = 0.0, window: float = USUAL_WINDOW,
    share_branches: bool = True, **call: Any,
) -> str:  # fmt: skip
    """Calls the pipeline once with `call`, in this process and without caches, and returns a plan."""
    model, *others = _models(pipe)
    spec, why_no_spec = spec_of(model)
    if spec is None or others or isinstance(pipe, nn.Module):
        raise ValueError(
            f"{why_no_spec or 'It needs a pipeline with one transformer'}, so nothing can be calibrated."
        )
    with _for_own_calls(pipe) as session:
        return tuning.calibrated(session, call, threshold, saving, window, share_branches)


def tune_cache(
    pipe: Any,
    *,
    speedup: float = 2.0,
    psnr_floor: float = 0.0,
    first_seed: int = 0,
    seeds: int = 2,
    **call: Any,
) -> str:
    """Calls the pipeline with `call` for about ten runs' time, and returns a plan for `enable_cache`."""
    if isinstance(pipe, nn.Module):
        raise TypeError("Tuning calls a pipeline many times, so it can't take a bare transformer.")
    if not (isinstance(seeds, int) and seeds >= 1 and psnr_floor >= 0):
        raise ValueError(
            f"seeds is {seeds!r} and psnr_floor {psnr_floor!r}. Set them from 1 and from 0 up."
        )
    if fixed := next(
        (name for name in ("generator", "latents") if call.get(name) is not None), None
    ):
        raise ValueError(
            f"Tuning draws its own noise, so it takes no {fixed}. Set first_seed in its place."
        )
    with _for_own_calls(pipe) as session:
        return tuning.tuned(
            session, call, AutoCacheSettings(speedup).speedup, psnr_floor, first_seed, seeds
        )


def warm_up(pipe: Any, sizes: Any = None, *, steps: int = 3, **call: Any) -> list[dict[str, Any]]:
    """Calls the pipeline for a few steps at each size, such as `1024x1024` or `832x480x33`, and returns the reports."""
    _models(pipe)
    if isinstance(pipe, nn.Module):
        raise TypeError(
            "A warm-up calls a pipeline. For a bare transformer, call it once yourself."
        )
    takes, found = inspect.signature(pipe.__call__).parameters, []
    usual: dict[str, Any] = {} if "prompt_embeds" in call else {"prompt": "a photograph"}
    for size in parse_sizes(
        sizes, ("width", "height", "video_length" if "video_length" in takes else "num_frames")
    ):
        own = {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(0)}
        pipe(**usual | own | call | size)
        found.append(report(pipe))
    return found


def report(target: Any) -> dict[str, dict[str, Any]]:
    """What each thing that is on did in the latest call, with the keys of the nodes' reports."""
    session = session_of(target)
    return session.report() if session and session.target is target else {}


def disable(target: Any) -> None:
    """Puts everything back as it was, in all pipelines that share its transformer.

    The ranks forget the model, and stay for the next.
    """
    if session := session_of(target):
        session.close()
        for one in session.targets:
            vars(one).pop(ATTRIBUTE, None)
