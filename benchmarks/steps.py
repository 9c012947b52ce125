"""The cases for Fast Attention and compilation, with their measures."""

import math
import random
import shutil
import statistics
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..core.attention.window import Picture
from ..core.base.metrics import psnr
from ..core.base.plan_format import SamplingSetup
from ..core.optimizations.fast_attention.inputs import AttentionInputs
from ..core.optimizations.fast_attention.plan import AttentionPlan
from ..demo import vocabulary
from ..testbed import models
from ..testbed.graph import Graph
from .cases import Case, Inputs, Subject, Way, flux, wan
from .measures import Round, Servers, error_of, report_of, seconds_of, timed

_PROMPTS = 8


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask
    ).transpose(1, 2)


def kernel(case: Case, servers: Servers) -> Round:
    """Time all that a windowed step does, in this process.

    That includes its gathering, the residual and the text's own queries.
    """
    torch.set_num_threads(1)
    placement: Any = (
        {"device": "cuda", "dtype": torch.bfloat16} if torch.cuda.is_available() else {}
    )

    def measure(grid: tuple[int, ...], text: int) -> dict[str, float]:
        total = text + math.prod(grid)
        q, k, v = torch.randn(3, 1, total, 12, 128, **placement)
        asked = AttentionInputs(0, Picture(grid, text, total), [(0, total)], q, k, v, None, _attend)
        residual, pairs = asked.windowed(1 / 8)
        full = seconds_of(asked.full)
        windowed = seconds_of(
            lambda: asked.with_other_queries(asked.windowed(1 / 8)[0].add_(residual))
        )
        return {
            "seconds in full": full,
            "share of the pairs": (pairs + text * total) / total**2,
            "speed-up": full / windowed,
        }

    return {name: measure(**way.node) for name, way in case.ways.items()}


def steps(case: Case, servers: Servers) -> Round:
    """Time whole prompts, after one that compiles if there is something to compile."""
    ((name, way),) = case.ways.items()
    first = servers.main.run(case.workflow(way.node)) if case.kind == "Compile" else None
    plain = timed(servers.main, case)
    result = servers.main.run(case.workflow(way.node))
    report = report_of(result)
    figures = {"seconds": plain.seconds}
    if first:
        figures |= {key: report[key] for key in ("blocks", "graphs", "new_graphs")}
        figures |= {
            "seconds compiling": max(first.seconds - result.seconds, 0),
            "largest error": error_of(result, plain),
        }
    else:
        figures["attention saved"] = report["saved"]
    return {name: figures | {"speed-up": plain.seconds / result.seconds}}


def _demo(kind: str, prompt: str, cfg: float, inputs: Inputs, fast: Inputs | None = None) -> Any:
    graph = Graph()
    model = graph.model("demo")
    model = model if fast is None else graph.add("BlockstrideFastAttention", model=model, **fast)
    positive, negative = (graph.add("BlockstrideDemoPrompt", text=text) for text in (prompt, ""))
    links = {
        "model": model,
        "positive": positive,
        "negative": negative,
        "latent_image": graph.latent(1, 16, 1, 16, 16),
    }
    usual = {
        "steps": 20,
        "cfg": cfg,
        "sampler_name": "euler",
        "scheduler": "simple",
        "denoise": 1.0,
    }
    sampled = graph.add(kind, **links, **usual, **inputs)
    if kind == "KSampler" and inputs["seed"]:
        graph.add(
            "RigSave",
            value=graph.add("VAEDecode", samples=sampled, vae=graph.vae("blockstride_demo_vae")),
        )
    elif kind == "KSampler":
        graph.add("RigSave", value=sampled)
    return graph.nodes


def planned(case: Case, servers: Servers) -> Round:
    """Calibrate on one prompt, and score the pictures of other prompts and seeds."""
    run = servers.main.run
    rng = random.Random(0)
    by_way = {}
    first, *prompts = (
        " ".join(map(rng.choice, vocabulary.SLOTS.values())) for _ in range(_PROMPTS + 1)
    )

    def pictures(fast: Inputs | None) -> tuple[list[Tensor], Any]:
        results = [
            run(_demo("KSampler", text, case.cfg, {"seed": 10 + index}, fast))
            for index, text in enumerate(prompts)
        ]
        return [torch.load(result.outputs["RigSave"]["saved"][0]) for result in results], results[0]

    plain, _ = pictures(None)
    for name, way in case.ways.items():
        figures: dict[str, float] = {}
        fast = {}
        if way.node:
            seconds = statistics.median(
                run(_demo("KSampler", first, case.cfg, {"seed": 0})).seconds for _ in range(3)
            )
            calibrated = run(_demo("BlockstrideCalibrateAttention", first, case.cfg, way.node))
            figures["cost in plain runs"] = calibrated.seconds / seconds
            fast = {"plan": report_of(calibrated)["plan"]}
        images, result = pictures(fast)
        scores = [
            psnr(image, reference, 1.0) for image, reference in zip(images, plain, strict=True)
        ]
        figures |= {"attention saved": report_of(result)["saved"], "least dB": min(scores)}
        by_way[name] = figures | {"dB": statistics.mean(scores)}
    return by_way


def cases(devices: str) -> dict[str, Case]:
    cpu = "cpu" in devices
    nothing = Subject(
        "12 heads of 128 and 16,000 tokens, with a window of an eighth", "", lambda path: None, ()
    )
    shapes = {
        "video": Way({"grid": (10, 40, 40), "text": 0}, 3),
        "joint": Way({"grid": (121, 128), "text": 512}, 3),
    }
    depth, long = (1, (10, 80, 80)) if cpu else (30, (21, 60, 104))
    rows = ["F" * depth, "W" * depth]
    plan = AttentionPlan(
        SamplingSetup(f"WAN21_T2V with {depth} blocks", "euler", (1, 0.999, 0)), (1,), 1 / 8, rows
    )
    windows = {"one full step, two in windows": Way({"plan": plan.to_json()})}

    def copy(path: Any) -> None:
        path.parent.mkdir(exist_ok=True)
        shutil.copy(models.DEMO, path)

    demo = Subject("the embedded model, 20 steps", "diffusion_models/demo", copy, ())
    half = Case("planned", demo, {"calibrated": Way({"saving": 0.5}, 30), "built in": Way({})})
    compiled = {"inductor": Way({"backend": "inductor"})}
    count = 1 if cpu else 4
    video = wan("wan", 4, 2, 64, 64) if cpu else wan("deep_wan", 30, 9, 60, 104)
    still = flux("flux", 24, 1, 2, 80) if cpu else flux("flux", 24, 4, 8, 128)
    return {
        "window": Case("kernel", nothing, shapes),
        "window-wan": Case(
            "steps", wan("long_wan", depth, *long), windows, steps=3, kind="FastAttention"
        ),
        "plan-demo": half,
        "plan-demo-cfg": replace(half, cfg=4.0),
        "compile-wan": Case("steps", video, compiled, count, kind="Compile"),
        "compile-flux": Case("steps", still, compiled, count, kind="Compile"),
    }
