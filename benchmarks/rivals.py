"""The library beside cache-dit and diffusers' own caches, on the embedded model as a diffusers
pipeline.

Every rival setting is scored on the very seeds that count, so each is tuned in its own favour. A
method is read off at a speed-up in wall-clock time, as the best of its settings that are at least
so fast, or a mix of two.
"""

import argparse
import json
import logging
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import cache_dit
import diffusers
import numpy as np
import torch
from diffusers import hooks

from ..core.base.metrics import psnr
from ..demo import vocabulary
from ..dev import ROOT
from ..hosts.diffusers import api
from ..testbed import pipelines

_STEPS = 28
_SEEDS = 4
_TARGETS = (2, 3)  # speed-ups
_LEAD = 3  # dB over the best rival
Setting = tuple[str, Callable[[Any], Any]]


class Point(NamedTuple):
    speed: float
    score: float


def _diffusers(config: Any) -> Callable[[Any], None]:
    return lambda pipe: pipe.transformer.enable_cache(config(pipe))


def _mag_ratios(call: dict[str, Any]) -> Any:
    """What MagCache's own calibration measures: how the size of the blocks' residual changes from
    step to step.
    """
    pipe = pipelines.demo()
    ends: list[torch.Tensor] = []
    pipe.transformer.blocks[0].register_forward_pre_hook(lambda _, args: ends.append(args[0]))
    pipe.transformer.blocks[-1].register_forward_hook(lambda _, args, output: ends.append(output))
    pipe(**call)
    sizes = torch.stack(
        [(end - start).norm(dim=-1) for start, end in zip(ends[::2], ends[1::2], strict=True)]
    )
    return torch.cat([torch.ones(1), (sizes[1:] / sizes[:-1]).flatten(1).mean(1)])


def _cache_dit(order: int, mask: list[int] | None = None, **settings: Any) -> Callable[[Any], None]:
    static = {"steps_computation_mask": mask, "steps_computation_policy": "static"} if mask else {}
    config = cache_dit.DBCacheConfig(
        Fn_compute_blocks=1, enable_separate_cfg=False, **settings, **static
    )
    taylor = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=order) if order else None
    return lambda pipe: cache_dit.enable_cache(pipe, cache_config=config, calibrator_config=taylor)


def settings(call: dict[str, Any]) -> Iterator[Setting]:
    for speedup in (2, 2.2, 2.4, 2.8, 3.1, 3.5, 4):
        yield (
            "Blockstride, speedup",
            lambda pipe, speedup=speedup: api.enable_cache(pipe, speedup=speedup),  # type: ignore[misc]
        )
    for threshold in (0.06, 0.09, 0.12, 0.18, 0.25, 0.4):
        yield (
            "Blockstride, threshold",
            lambda pipe, threshold=threshold: api.enable_cache(pipe, threshold=threshold),  # type: ignore[misc]
        )
        yield (
            "FirstBlockCache",
            _diffusers(lambda _, threshold=threshold: hooks.FirstBlockCacheConfig(threshold)),
        )
        for order, warmup in product((0, 1, 2), (2, 4)):
            yield (
                "cache-dit",
                _cache_dit(order, residual_diff_threshold=threshold, max_warmup_steps=warmup),
            )
    for order, computed, bend in product((1, 2), (7, 9, 11, 13), (1, 0.7)):
        steps = {
            0,
            1,
            *np.round(1 + (_STEPS - 2) * np.linspace(0, 1, computed - 1) ** bend)
            .astype(int)
            .tolist(),
        }
        yield (
            "cache-dit",
            _cache_dit(order, [int(step in steps) for step in range(_STEPS)], max_warmup_steps=2),
        )
    for interval, order in product((2, 3, 4, 6), (1, 2)):
        taylor = {
            "cache_interval": interval,
            "disable_cache_before_step": 2,
            "max_order": order,
            "use_lite_mode": True,
        }
        yield (
            "TaylorSeer",
            _diffusers(
                lambda _, config=taylor: hooks.TaylorSeerCacheConfig(
                    **config, taylor_factors_dtype=torch.float32
                )
            ),
        )
    ratios = _mag_ratios(call)
    for threshold, skips in product((0.01, 0.03, 0.08, 0.2), (2, 4)):
        mag = {
            "threshold": threshold,
            "max_skip_steps": skips,
            "retention_ratio": 0.05,
            "mag_ratios": ratios,
        }
        yield (
            "MagCache",
            _diffusers(
                lambda _, config=mag: hooks.MagCacheConfig(**config, num_inference_steps=_STEPS)
            ),
        )
    for threshold, most in product((0.15, 0.25, 0.4, 0.7, 2), (2, 3, 5)):
        sea = {"threshold": threshold, "max_consecutive_cached": most, "retention_steps": 2}
        yield "SeaCache", _diffusers(lambda _, config=sea: hooks.SeaCacheConfig(**config))
    for skip in (2, 4):
        broadcast = {
            "spatial_attention_block_skip_range": skip,
            "spatial_attention_timestep_skip_range": (0, 1000),
        }
        yield (
            "Pyramid Attention Broadcast",
            _diffusers(
                lambda pipe, config=broadcast: hooks.PyramidAttentionBroadcastConfig(
                    **config, current_timestep_callback=lambda: pipe.current_timestep
                )
            ),
        )
    for steps_run in (14, 12, 9, 7):
        yield "fewer steps", lambda pipe, count=steps_run: {"num_inference_steps": count}  # type: ignore[misc]


def read_off(points: list[Point], speed: float) -> float | None:
    """Return the best score at this speed-up, of one setting or of a mix of two."""
    fast = [point for point in points if point.speed >= speed]
    slow = [point for point in points if point.speed < speed]
    scores = [point.score for point in fast]
    for low, high in product(slow, fast):
        scores.append(
            low.score + (high.score - low.score) * (speed - low.speed) / (high.speed - low.speed)
        )
    return max(scores, default=None)


def caches(rounds: int) -> dict[str, list[Point]]:
    rng = random.Random(1000)
    prompts = [" ".join(map(rng.choice, vocabulary.SLOTS.values())) for _ in range(_SEEDS)]
    call: dict[str, Any] = {
        "prompt_embeds": torch.stack(list(map(vocabulary.embed, prompts))),
        "guidance_scale": 1.0,
    }
    call |= {
        "height": 128,
        "width": 128,
        "num_frames": 1,
        "num_inference_steps": _STEPS,
        "output_type": "latent",
    }
    call["latents"] = pipelines.noise(_SEEDS, 16, 1, 16, 16)

    def timed(pipe: Any, changes: Any = None) -> tuple[torch.Tensor, float]:
        start = time.perf_counter()
        overrides = changes if isinstance(changes, dict) else {}
        latents = pipe(**(call | overrides))[0]
        return latents, time.perf_counter() - start

    points: dict[str, list[Point]] = {}
    stock = pipelines.demo()
    stock.__class__ = type(
        "WanPipeline", (diffusers.WanPipeline,), {"__call__": diffusers.WanPipeline.__call__}
    )
    plain, _ = timed(stock)
    plain_seconds: list[float] = []
    for index, (method, enable) in enumerate(settings(call)):
        if index % 3 == 0:  # the machine's speed wanders, so keep the two latest plain times
            plain_seconds = [*plain_seconds[-1:], timed(stock)[1]]
        try:
            pipe = pipelines.demo()
            changes = enable(pipe)
            runs = [timed(pipe, changes) for _ in range(rounds)]
            speed = min(plain_seconds) / min(seconds for _, seconds in runs)
            points.setdefault(method, []).append(Point(speed, psnr(runs[0][0], plain)))
        except Exception as error:
            print(
                f"{method} does not run on this model: {type(error).__name__}: {str(error)[:200]}"
            )
        if method == "cache-dit":
            cache_dit.disable_cache(pipe)
    return points


def one_rank(method: str) -> None:
    """Under torchrun: blocks of Wan 1.3B's width, whole in each process and then with one method's
    Ulysses.
    """
    rank = int(os.environ["RANK"])
    on_gpus = torch.cuda.device_count() > 1
    placement: dict[str, Any] = (
        {"device": f"cuda:{rank}", "dtype": torch.bfloat16} if on_gpus else {}
    )
    model = pipelines.randomised(
        diffusers.WanTransformer3DModel(
            num_attention_heads=12, ffn_dim=8960, num_layers=4 if on_gpus else 2
        )
    ).to(**placement)
    latent = pipelines.noise(1, 16, 2, 64, 32).to(**placement)
    text = pipelines.noise(1, 512, 4096).to(**placement)

    def call() -> tuple[torch.Tensor, float]:
        start = time.perf_counter()
        with torch.no_grad():
            (result,) = model(
                latent, torch.tensor([500.0], device=latent.device), text, return_dict=False
            )
        return result.float().cpu(), time.perf_counter() - start

    plain, alone = min((call() for _ in range(3)), key=lambda run: run[1])
    if method == "Blockstride":
        api.enable_parallel(model, ulysses=2)
    else:
        torch.distributed.init_process_group("nccl" if on_gpus else "gloo")
    if method == "diffusers":
        model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
    if method == "cache-dit":
        cache_dit.enable_cache(
            model, parallelism_config=cache_dit.ParallelismConfig(ulysses_size=2)
        )
    result, seconds = min((call() for _ in range(4)), key=lambda run: run[1])
    if not rank:
        print(f"RESULT {alone / seconds:.2f}x, largest error {(result - plain).abs().max():.1e}")


def parallel() -> Iterator[tuple[str, str]]:
    for method in ("Blockstride", "diffusers", "cache-dit"):
        command = (
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        )
        done = subprocess.run(
            [*command, "-m", __spec__.name, "--rank-of", method], capture_output=True, text=True
        )
        results = [
            line.removeprefix("RESULT ")
            for line in done.stdout.splitlines()
            if line.startswith("RESULT")
        ]
        errors = [
            line.partition(": ")[2]
            for line in done.stderr.splitlines()
            if line.startswith("[rank") and "Error" in line
        ]
        yield (
            method,
            results[0]
            if results
            else f"does not run here ({(errors or ['no message'])[-1][:200]})",
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py rivals", description=__doc__)
    parser.add_argument("--only", choices=["caches", "parallel"])
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=2, metavar="N")
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    if options.rank_of:
        return one_rank(options.rank_of)
    if options.only != "parallel":
        points = caches(options.rounds)
        (ROOT / "output").mkdir(exist_ok=True)
        (ROOT / "output" / "rivals.json").write_text(json.dumps(points))
        for speed in _TARGETS:
            scores = {
                method: score
                for method, method_points in points.items()
                if (score := read_off(method_points, speed)) is not None
            }
            rivals = [
                score
                for method, score in scores.items()
                if not method.startswith(("Blockstride", "fewer"))
            ]
            lead = scores["Blockstride, speedup"] - max(rivals)
            print(
                f"\nAt {speed}x, a lead of {lead:.1f} dB, target {_LEAD}: "
                f"{'met' if lead >= _LEAD else 'MISSED'}"
            )
            for method, method_points in points.items():
                result = (
                    f"{scores[method]:.1f} dB"
                    if method in scores
                    else f"reaches only {max(method_points).speed:.2f}x"
                )
                print(f"  {method:30} {result}, of {len(method_points)} settings")
    if options.only != "caches":
        print("\nUlysses on two ranks, against one")
        for method, line in parallel():
            print(f"  {method:12} {line}", flush=True)


if __name__ == "__main__":
    main()
