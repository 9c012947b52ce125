"""The cases for a cache, ranks and the parallel VAE together, and for the pack's fixed costs, with
their measures.
"""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..dev import ROOT
from ..testbed import models
from ..testbed.graph import Graph
from .cases import TEXT, Case, Inputs, Way, wan
from .measures import Round, Servers, report_of, timed


@dataclass(frozen=True)
class StackCase(Case):
    """A node's inputs here are `devices`, and the parts to use: `sample` with `cache` and `ranks`,
    and `decode`.
    """

    vae: str = "wan"

    def workflow(self, node: Inputs | None = None, warm_up: bool = False) -> Any:
        graph = Graph()
        node = node or {}
        channels, *size = self.subject.latent
        if warm_up:
            size = [1, 8, 8]
        value = graph.latent(1, channels, *size, scale=1.0)
        if node.get("sample"):
            model = graph.model(self.subject.file.partition("/")[2])
            if node.get("cache"):  # random weights say nothing about when to skip, so a mask does
                mask = {"step_mask": "10" * (self.steps // 2), "mask_mode": "static"}
                model = graph.add("BlockstrideDBCache", model=model, **mask)
            if node.get("ranks"):
                model = graph.add(
                    "BlockstrideParallelConfig", model=model, devices=node["devices"], ulysses=2
                )
            text = graph.text(0, 8 if warm_up else TEXT[0], TEXT[1])
            value = graph.sample(
                model, text, text, value, steps=1 if warm_up else self.steps, cfg=1.0
            )
        if node.get("decode") == "parallel":
            config = [graph.add("BlockstrideParallelConfig", devices=node["devices"])[0], 1]
            value = graph.add(
                "BlockstrideVAEDecode",
                samples=value,
                vae=graph.vae(self.vae),
                config=config,
                mode="exact",
            )
        elif node.get("decode"):
            value = graph.add("VAEDecode", samples=value, vae=graph.vae(self.vae))
        graph.add("RigSave", value=value)
        return graph.nodes


_ALL = {"sample": True, "cache": True, "ranks": True, "decode": "parallel"}


def _seconds(case: Case, servers: Servers, **parts: Any) -> float:
    (way,) = case.ways.values()
    result = timed(servers.main, case, {**way.node, **parts})
    for report in result.reports().values():
        if len(report.get("devices", "ok")) != 2 or not report.get("skipped_blocks", 1):
            raise SystemExit(f"A node was not used: {report['notices']}")
    return result.seconds


def stack(case: Case, servers: Servers) -> Round:
    """Each gain is timed on its own stage. Together they should give the sampler's product, and the
    decode's own.

    The product of the three gains of the whole prompt is a lower bar, since each is diluted by the
    other stage.
    """
    cached = _seconds(case, servers, sample=True, cache=True)
    sampling = _seconds(case, servers, sample=True, plain=True)
    on_ranks = _seconds(case, servers, sample=True, ranks=True)
    together = _seconds(case, servers, **_ALL)
    decoding = _seconds(case, servers, decode="plain")
    banded = _seconds(case, servers, decode="parallel")
    whole = sampling + decoding
    diluted = whole**3 / (cached + decoding) / (on_ranks + decoding) / (sampling + banded)
    figures = {"cache": sampling / cached, "ranks": sampling / on_ranks, "VAE": decoding / banded}
    figures |= {
        "speed-up": whole / together,
        "share of the prompts' product": whole / together / diluted,
    }
    figures |= {"share of the product": (cached * on_ranks / sampling + banded) / together}
    return {
        "plain": {"seconds sampling": sampling, "seconds decoding": decoding},
        next(iter(case.ways)): figures,
    }


def idle(case: Case, servers: Servers) -> Round:
    """Measure what a cache costs when it skips nothing.

    A machine's noise is more than the target, so the blocks are also clocked, and the time outside
    them is compared.
    """

    def run(node: Inputs | None) -> tuple[float, float]:
        nodes = case.workflow(node)
        nodes["RigClock"] = {
            "class_type": "RigClock",
            "inputs": {"model": nodes["KSampler"]["inputs"]["model"]},
        }
        nodes["KSampler"]["inputs"]["model"] = ["RigClock", 0]
        result = servers.main.run(nodes)
        if node and (
            report_of(result)["skipped_blocks"] or report_of(result)["changes"][-1] is None
        ):
            raise SystemExit("The cache was to measure every step and skip none.")
        return result.seconds, result.seconds - result.outputs["RigSave"]["in_blocks"][0]

    servers.main.run(case.workflow(warm_up=True))
    plain, outside = run(None)
    figures = {}
    for name, way in case.ways.items():
        seconds, outside_with_cache = run(way.node)
        figures[name] = {
            "times as long": seconds / plain,
            "percent added": 100 * (outside_with_cache - outside) / plain,
        }
    return figures


def growth(case: Case, servers: Servers) -> Round:
    """Measure how time grows with steps and tokens.

    The model is narrow, so that any cost of Blockstride's that grows faster would show.
    """
    channels, frames, *size = case.subject.latent
    figures = {}
    longer = replace(case.subject, latent=(channels, 10 * frames, *size))
    larger = {
        "steps": replace(case, steps=10 * case.steps),
        "tokens": replace(case, subject=longer),
    }
    for name, large in larger.items():
        for way, parts in {"plain": {"sample": True, "decode": "plain"}, "ours": _ALL}.items():
            if name == "steps":  # a decode does not grow with the steps
                parts = parts | {"decode": ""}
            before = _seconds(case, servers, **parts)
            seconds = _seconds(large, servers, **parts)
            after = _seconds(case, servers, **parts)
            figures[f"{name}, {way}"] = 2 * seconds / (before + after)
    worst = max(figures[f"{name}, ours"] / figures[f"{name}, plain"] for name in larger)
    return {next(iter(case.ways)): figures | {"times the model's growth": worst}}


def start(case: Case, servers: Servers) -> Round:
    """Time loading a copy of the pack with its bytecode, as every start but the first finds it."""
    with tempfile.TemporaryDirectory() as folder:
        pack = shutil.copytree(
            ROOT, Path(folder, "pack"), ignore=shutil.ignore_patterns(".*", "output")
        )
        compileall.compile_dir(pack, quiet=1)
        Path(folder, "user").mkdir()
        script = (
            sys.executable,
            "-m",
            f"{__package__}.start",
            str(pack),
            "--cpu",
            "--base-directory",
            folder,
        )
        stock, added = map(
            float, subprocess.check_output(script, stderr=subprocess.DEVNULL).split()[-2:]
        )
    return {
        "plain": {"seconds for ComfyUI's own nodes": stock},
        next(iter(case.ways)): {"seconds added": added},
    }


def cases(devices: str) -> dict[str, Case]:
    cpu = "cpu" in devices
    whole = wan("deep_wan", 30, *((2, 32, 32) if cpu else (9, 60, 104)))

    def with_vae(path: Path) -> None:
        if not (model := path.with_stem("deep_wan")).exists():
            whole.write(model)
        os.link(model, path)
        models.wan_vae(path.parents[1] / "vae/wan.safetensors", 96)

    def narrow(path: Path) -> None:
        models.wan(path, dim=256, num_heads=2, ffn_dim=1024, num_layers=12)
        models.wan_vae(path.parents[1] / "vae/narrow.safetensors", 8)

    subject = replace(whole, file="diffusion_models/stack_wan", write=with_vae)
    small = replace(wan("narrow", 12, 2, 16, 16), about="a narrow Wan, 128 tokens", write=narrow)
    measuring = {"threshold": 1e-9, "warmup_steps": 0}
    deep = wan("deep_wan", 30, *((1, 32, 32) if cpu else (9, 60, 104)))
    steps = 4 if cpu else 10
    return {
        "stack-wan": StackCase(
            "stack", subject, {"together": Way({"devices": devices}, 0.92)}, steps
        ),
        "idle-dbcache": Case("idle", deep, {"DBCache": Way(measuring, 1)}, 3, kind="DBCache"),
        "idle-dbprune": Case(
            "idle", deep, {"DBPrune": Way(measuring | {"memory_gb": 64}, 1)}, 3, kind="DBPrune"
        ),
        "growth": StackCase(
            "growth", small, {"together": Way({"devices": devices}, 1)}, 10, vae="narrow"
        ),
        "start": Case(
            "start", replace(small, about="loading the pack"), {"Blockstride": Way({}, 0.1)}
        ),
    }
