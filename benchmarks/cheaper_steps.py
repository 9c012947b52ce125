"""The cases for Bake Model and for upscale models, at real sizes with random weights."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..demo.server import Server, Workflow
from ..testbed import models
from ..testbed.graph import Graph
from .cases import Case, Inputs, Subject, Way, wan
from .measures import Round, Servers, error_of, timed

_SCALE = 4
_LARGEST_LAYER_BYTES = 1536 * 8960 * 4
"""That of Wan 1.3B, in fp32."""


@dataclass(frozen=True)
class UpscaleCase(Case):
    """The subject's `latent` is the images' `[frames, height, width]`."""

    def workflow(self, node: Inputs | None = None, warm_up: bool = False) -> Any:
        graph = Graph()
        inputs = dict(node or {})
        file = f"{self.subject.file.partition('/')[2]}.safetensors"
        model = graph.add("UpscaleModelLoader", model_name=file)
        image = graph.pixels(*((2, 16, 16) if warm_up else self.subject.latent))
        kind = inputs.pop("kind", "")
        if "devices" in inputs:
            config, _ = graph.add("BlockstrideParallelConfig", devices=inputs.pop("devices"))
            inputs["config"] = [config, 1]
        if kind == "UpscaleModel":
            model = graph.add("BlockstrideUpscaleModel", upscale_model=model, **inputs)
        if kind == "Upscale":
            result = graph.add("BlockstrideUpscale", upscale_model=model, image=image, **inputs)
        else:
            result = graph.add("ImageUpscaleWithModel", upscale_model=model, image=image)
        graph.add("RigSave", value=result)
        return graph.nodes


def _peak_bytes(server: Server, workflow: Workflow, last_node: str) -> int:
    """Return how far the memory of the fullest process rises while a node runs."""
    nodes = {name: node for name, node in workflow.items() if name not in ("RigSave", "KSampler")}
    nodes["RigPeaks"] = {"class_type": "RigPeaks", "inputs": {"value": [last_node, 0]}}
    return int(max(server.run(nodes).outputs["RigPeaks"]["peaks"]))


def upscale_memory(case: Case, servers: Servers) -> Round:
    """Measure how the peak memory grows from some frames to four times as many."""
    frames, height, width = case.subject.latent
    longer = replace(case, subject=replace(case.subject, latent=(4 * frames, height, width)))
    added_result_bytes = 3 * frames * height * width * _SCALE**2 * 3 * 4
    figures: Round = {}
    for name, way in case.ways.items():
        last_node = "BlockstrideUpscale" if way.node else "ImageUpscaleWithModel"
        with servers.fresh("--cache-none") as server:
            _peak_bytes(server, case.workflow(way.node), last_node)  # it loads the model
            short_peak = _peak_bytes(server, case.workflow(way.node), last_node)
            long_peak = _peak_bytes(server, longer.workflow(way.node), last_node)
        figures[name] = {"times the result's growth": (long_peak - short_peak) / added_result_bytes}
    return figures


def baked(case: Case, servers: Servers) -> Round:
    """Measure sampling with a baked model against the plain one."""
    plain = timed(servers.main, case)
    figures: Round = {"plain": {"seconds": plain.seconds}}
    for name, way in case.ways.items():
        result = timed(servers.main, case, way.node)
        speed_up = plain.seconds / result.seconds
        figures[name] = {"largest error": error_of(result, plain), "speed-up": speed_up}
    return figures


def baking_cost(case: Case, servers: Servers) -> Round:
    """Measure the time and the memory that writing a file takes, beyond the loaded base."""
    ((name, way),) = case.ways.items()
    workflow = case.workflow(way.node)
    with servers.fresh() as server:
        for file in (server.base / "models" / "blockstride_baked").glob("*"):
            file.unlink()
        _peak_bytes(server, workflow, "UNETLoader")
        nodes = {key: workflow[key] for key in ("UNETLoader", "BlockstrideBake")}
        nodes["RigPeaks"] = {"class_type": "RigPeaks", "inputs": {"value": ["BlockstrideBake", 0]}}
        result = server.run(nodes)
        base_bytes = (server.base / "models" / f"{case.subject.file}.safetensors").stat().st_size
    (peak,) = result.outputs["RigPeaks"]["peaks"]
    file = Path(result.reports()["BlockstrideBake"]["file"])
    return {
        name: {
            "seconds": result.seconds,
            "share of the base's size": file.stat().st_size / base_bytes,
            "layers at the peak": peak / _LARGEST_LAYER_BYTES,
        }
    }


def cases(devices: str) -> dict[str, Case]:
    cpu = "cpu" in devices

    def upscaler(architecture: str, *shape: int, **config: Any) -> Subject:
        about = f"{architecture}, {shape[0]} frames of {shape[2]} x {shape[1]}"
        write = partial(models.upscaler, architecture=architecture, **config)
        return Subject(about, f"upscale_models/{architecture}", write, shape)

    node = {"kind": "Upscale", "devices": devices}
    ways = {"node": Way(node, 0.9), "model": Way(node | {"kind": "UpscaleModel"}, 0.9)}
    if not cpu:
        ways["half"] = Way(node | {"precision": "half"})
    clip = upscaler("ESRGAN", *((8, 64, 96) if cpu else (16, 480, 832)), scale=_SCALE)
    side = 992 if cpu else 1952
    picture = upscaler("Compact", 1, side, side, upscale=_SCALE)
    small_frames = upscaler("Compact", 32, 64, 96, upscale=_SCALE)
    memory_ways = {"stock": Way({}), "node": Way(node, 1.1)}
    in_int8 = {"int8": Way({"precision": "int8"})}
    short_wan = wan("wan", 4, 1, 16, 16) if cpu else wan("deep_wan", 30, 9, 60, 104)
    whole_wan = wan("whole_wan", 30, 1, 8, 8, half=True)
    return {
        "upscale-clip": UpscaleCase("paired", clip, ways),
        "upscale-picture": UpscaleCase("paired", picture, ways),
        "upscale-memory": UpscaleCase("upscale_memory", small_frames, memory_ways),
        "bake-wan": Case(
            "baked", short_wan, in_int8, steps=1 if cpu else 4, kind="Bake", text=64 if cpu else 512
        ),
        "bake-cost": Case("baking_cost", whole_wan, in_int8, kind="Bake"),
    }
