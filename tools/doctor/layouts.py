"""Samples plainly and in each layout, in a ComfyUI that writes only to a temporary folder."""

import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...demo.server import Failed, Result, Server, Workflow
from ...hosts.comfy.install import hidden_cards
from ...hosts.comfy.install.paths import DEMO_MODELS, PACK

_STEPS = 4
_MINIATURE_CFG = 2
_MAX_ERROR = 0.05  # half precision over all blocks and steps; a wrong exchange is off by about 1

Inputs = Mapping[str, Any]
"""The inputs of a node: a scene is those of `DoctorScene`, and a config those of Parallel Config.
"""


class _Verdict(NamedTuple):
    word: str
    details: str


def tested(
    comfyui: Path,
    ranks: Sequence[str],
    timed_devices: Sequence[str],
    model: Path | None,
    size: Mapping[str, int],
    cfg: float,
) -> Iterator[str]:
    """Yield the result of the embedded miniature on two ranks, and then the timings
    of any model.
    """
    packs = {"blockstride": PACK, "doctor": PACK / "tools" / "doctor" / "pack"}
    flags = (
        ["--cpu", "--use-pytorch-cross-attention"]
        if "cpu" in ranks
        else hidden_cards.required_flags(comfyui)
    )
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as base,
        Server(Path(base), flags, packs, comfyui=comfyui) as server,
    ):
        yield _test_miniature(server, ranks)
        if model:
            scene = {"path": str(model.resolve()), **size}
            yield from _time_layouts(server, scene, timed_devices, cfg)


def _test_miniature(server: Server, ranks: Sequence[str]) -> str:
    file = next(Path(DEMO_MODELS["diffusion_models"]).iterdir())
    scene = {"path": str(file), "width": 128, "height": 128}
    config = {"devices": ",".join(ranks[:2]), "ulysses": 2}
    server.run(_workflow(scene, _MINIATURE_CFG, _STEPS, None))
    verdict = _verdict(server.run(_workflow(scene, _MINIATURE_CFG, _STEPS, config)))
    word = "ok" if verdict.word == "ok" else "FAILED"
    return f"{word}: the embedded miniature, {verdict.details}"


def _time_layouts(
    server: Server, scene: Inputs, devices: Sequence[str], cfg: float
) -> Iterator[str]:
    def run(config: Inputs | None) -> Result:
        server.run(_workflow(scene, cfg, 1, config))  # it loads the model, and starts the ranks
        return server.run(_workflow(scene, cfg, _STEPS, config))

    plain = run(None)
    (shape,) = plain.outputs["result"]["shape"]
    yield (
        f"{Path(scene['path']).name}, a latent of {shape}, cfg {cfg:g}: "
        f"{plain.seconds / _STEPS:.3g} s a step"
    )
    if len(devices) == 1:
        yield (
            "With one device there is no layout to time. --devices 0,0 or cpu,cpu tries them "
            "anyway."
        )
        return
    for degrees in _layouts_to_try(len(devices), cfg):
        axes = [f"{axis} {degree}" for axis, degree in degrees.items() if degree > 1]
        name = " x ".join(axes) or "the planner's"
        try:
            result = run({"devices": ",".join(devices), **degrees})
        except Failed as error:
            # A layout that this model or these cards can't take is a finding too.
            yield f"{name} can't run. {error}"
        else:
            verdict = _verdict(result)
            speedup = plain.seconds / result.seconds
            yield f"{verdict.word}: {name} is {speedup:.2f}x as fast. {verdict.details}"


def _layouts_to_try(ranks: int, cfg: float) -> list[dict[str, int]]:
    """Return the degrees of each layout.

    The last has none, and so leaves the choice to the planner.
    """
    layouts = [{axis: ranks} for axis in ("ulysses", "ring", "tensor", "pipeline")]
    if cfg > 1:
        layouts.append({"cfg": 2, "ulysses": ranks // 2})
    return [*layouts, {}]


def _workflow(scene: Inputs, cfg: float, steps: int, config: Inputs | None) -> Workflow:
    """Return a workflow that samples the scene. Without a config, it makes the plain result."""
    sampler = {
        "model": ["ranks" if config else "scene", 0],
        "positive": ["scene", 1],
        "negative": ["scene", 2],
        "latent_image": ["fresh", 0],
        "seed": 0,
        "steps": steps,
        "cfg": cfg,
        "sampler_name": "euler",
        "scheduler": "simple",
        "denoise": 1,
    }
    nodes = {
        "scene": ("DoctorScene", scene),
        "fresh": ("DoctorFresh", {"latent": ["scene", 3], "nonce": uuid.uuid4().hex}),
        "ranks": ("BlockstrideParallelConfig", {"model": ["scene", 0], **(config or {})}),
        "sampler": ("KSampler", sampler),
        "result": ("DoctorResult", {"latent": ["sampler", 0], "plain": not config}),
    }
    return {
        node_id: {"class_type": class_type, "inputs": dict(inputs)}
        for node_id, (class_type, inputs) in nodes.items()
    }


def _verdict(result: Result) -> _Verdict:
    report = result.outputs["ranks"]["blockstride"][-1]
    (error,) = result.outputs["result"]["error"]
    summary_without_seconds, *_ = report["summary"].rsplit(", ", 1)
    details = " ".join([f"{summary_without_seconds}.", *report["notices"]])
    if not report["devices"]:
        return _Verdict("not split", details)
    word = "ok" if error < _MAX_ERROR else "FAILED"
    return _Verdict(word, f"{details} It differs from one process by {error:.0e}.")
