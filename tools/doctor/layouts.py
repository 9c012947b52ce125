"""Samples in a ComfyUI of its own, which writes only to a temporary folder: plainly, and in each layout."""

import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...demo.server import Failed, Server, Workflow
from ...hosts.comfy.install import hidden_cards
from ...hosts.comfy.install.paths import DEMO_MODELS, PACK

_STEPS = 4
_ROUNDING = 0.05  # half precision, over all blocks and steps. A wrong exchange is off by about 1.


def _sampling(
    scene: Mapping[str, Any], cfg: float, steps: int, config: Mapping[str, Any] | None
) -> Workflow:
    links = {
        "model": ["ranks" if config else "scene", 0],
        "positive": ["scene", 1],
        "negative": ["scene", 2],
    }
    settings = {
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
        "sampler": ("KSampler", {**links, **settings, "latent_image": ["fresh", 0]}),
        "result": ("DoctorResult", {"latent": ["sampler", 0], "plain": not config}),
    }
    return {
        key: {"class_type": kind, "inputs": dict(inputs)} for key, (kind, inputs) in nodes.items()
    }


def _verdict(outputs: Mapping[str, Any]) -> tuple[str, str]:
    """A word, and what ran."""
    report, (error,) = outputs["ranks"]["blockstride"][-1], outputs["result"]["error"]
    what = " ".join(
        [f"{report['summary'].rpartition(', ')[0] or report['summary']}.", *report["notices"]]
    )
    if not report["devices"]:
        return "not split", what
    return (
        "ok" if error < _ROUNDING else "FAILED",
        f"{what} It differs from one process by {error:.0e}.",
    )


def _timed(
    server: Server, scene: Mapping[str, Any], devices: Sequence[str], cfg: float
) -> Iterator[str]:
    def run(config: Mapping[str, Any] | None) -> Any:
        server.run(_sampling(scene, cfg, 1, config))  # loads the model, and starts the ranks
        return server.run(_sampling(scene, cfg, _STEPS, config))

    plain, count = run(None), len(devices)
    (shape,) = plain.outputs["result"]["shape"]
    yield f"{Path(scene['path']).name}, a latent of {shape}, cfg {cfg:g}: {plain.seconds / _STEPS:.3g} s a step"
    if count == 1:
        yield "With one device there is no layout to time. --devices 0,0 or cpu,cpu tries them anyway."
        return
    layouts = [{axis: count} for axis in ("ulysses", "ring", "tensor", "pipeline")]
    for degrees in [*layouts, *[{"cfg": 2, "ulysses": count // 2}] * (cfg > 1), {}]:
        name = (
            " x ".join(f"{axis} {degree}" for axis, degree in degrees.items() if degree > 1)
            or "the planner's"
        )
        try:
            result = run({"devices": ",".join(devices), **degrees})
        except (
            Failed
        ) as error:  # a layout that this model or these cards can't take is a finding too
            yield f"{name} can't run. {error}"
        else:
            word, what = _verdict(result.outputs)
            yield f"{word}: {name} is {plain.seconds / result.seconds:.2f}x as fast. {what}"


def tested(
    comfyui: Path,
    ranks: Sequence[str],
    timed: Sequence[str],
    model: Path | None,
    size: Mapping[str, int],
    cfg: float,
) -> Iterator[str]:
    packs = {"blockstride": PACK, "doctor": PACK / "tools" / "doctor" / "pack"}
    flags = (
        ["--cpu", "--use-pytorch-cross-attention"]
        if "cpu" in ranks
        else hidden_cards.flags(comfyui)
    )
    miniature = {
        "path": str(next(Path(DEMO_MODELS["diffusion_models"]).iterdir())),
        "width": 128,
        "height": 128,
    }
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as base,
        Server(Path(base), flags, packs, comfyui=comfyui) as server,
    ):
        server.run(_sampling(miniature, 2, _STEPS, None))
        both = server.run(
            _sampling(miniature, 2, _STEPS, {"devices": ",".join(ranks[:2]), "ulysses": 2})
        )
        word, what = _verdict(both.outputs)
        yield f"{'ok' if word == 'ok' else 'FAILED'}: the embedded miniature, {what}"
        if model:
            yield from _timed(server, {"path": str(model.resolve()), **size}, timed, cfg)
