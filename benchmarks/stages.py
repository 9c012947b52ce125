"""The cases for the VAE, the text encoder and ControlNets, at real widths with random weights."""

import json
import uuid
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..testbed import models
from ..testbed.graph import Graph, Link
from .cases import TEXT, Case, Inputs, Subject, Way, flux

_T5_XXL = {
    "d_model": 4096,
    "d_kv": 64,
    "d_ff": 10240,
    "num_heads": 64,
    "vocab_size": 32128,
    "model_type": "t5",
}
_T5_XXL |= {"dense_act_fn": "gelu_pytorch_tanh", "is_gated_act": True}


def _config(graph: Graph, node: Inputs) -> Link:
    return [graph.add("BlockstrideParallelConfig", devices=node["devices"])[0], 1]


def _saved(graph: Graph, value: Link) -> Any:
    graph.add("RigSave", value=value)
    return graph.nodes


@dataclass(frozen=True)
class VAECase(Case):
    """A node with no `devices` is the stock tiled one."""

    kind: str = "Decode"

    def workflow(self, node: Inputs | None = None, warm_up: bool = False) -> Any:
        graph = Graph()
        inputs = dict(node or {})
        channels, *frames, height, width = self.subject.latent
        if warm_up:
            frames = [1] * len(frames)
            height, width = 8, 2
        vae = graph.vae(self.subject.file.partition("/")[2])
        if inputs.get("devices"):
            config = _config(graph, {"devices": inputs.pop("devices")})
            vae = graph.add("BlockstrideVAE", vae=vae, config=config, **inputs)
            inputs = {}
        if self.kind == "Decode":
            inputs["samples"] = graph.latent(1, channels, *frames, height, width, scale=1.0)
        else:
            pixel_frames = 4 * frames[0] - 3 if frames else 1
            inputs["pixels"] = graph.pixels(pixel_frames, 8 * height, 8 * width)
        suffix = "Tiled" if "tile_size" in inputs else ""
        return _saved(graph, graph.add(f"VAE{self.kind}{suffix}", vae=vae, **inputs))


@dataclass(frozen=True)
class EncoderCase(Case):
    spec: str = ""

    def workflow(self, node: Inputs | None = None, warm_up: bool = False) -> Any:
        graph = Graph()
        clip = graph.add("RigEncoder", spec=self.spec)
        if node:
            config = _config(graph, node)
            clip = graph.add("BlockstrideTextEncoder", clip=clip, config=config, smallest_gb=0)
        clip = graph.add("RigFresh", value=clip, nonce=uuid.uuid4().hex)
        words = 1 if warm_up else TEXT[0] - 1
        return _saved(graph, graph.add("CLIPTextEncode", clip=clip, text="red " * words))


@dataclass(frozen=True)
class ControlCase(Case):
    def workflow(self, node: Inputs | None = None, warm_up: bool = False) -> Any:
        graph = Graph()
        side = 8 if warm_up else self.subject.latent[-1]
        model = graph.model("controlled")
        text = graph.text(0, 8 if warm_up else TEXT[0], TEXT[1])
        if node:
            model = graph.add(
                "BlockstrideParallelConfig", model=model, devices=node["devices"], ulysses=2
            )
        net = graph.add("ControlNetLoader", control_net_name="flux.safetensors")
        if node and node["parallel"]:
            net = graph.add("BlockstrideControlNet", control_net=net)
        hint = graph.pixels(1, 8 * side, 8 * side)
        text = graph.add(
            "ControlNetApply", conditioning=text, control_net=net, image=hint, strength=1.0
        )
        latent = graph.latent(1, 16, side, side)
        return _saved(graph, graph.sample(model, text, text, latent, steps=self.steps, cfg=1.0))


def cases(devices: str) -> dict[str, Case]:
    cpu = "cpu" in devices
    by_name: dict[str, Case] = {}

    def vae(name: str, *latent: int) -> Subject:
        size = f"{8 * latent[-1]} x {8 * latent[-2]}"
        if name == "wan":
            about = f"Wan 2.1's VAE, {size} x {4 * latent[0] - 3} frames"
            write = partial(models.wan_vae, width=96)
        else:
            about = f"Flux.1's VAE, {size}"
            write = partial(models.flux_vae, width=128, encoder=True)
        return Subject(about, f"vae/{name}", write, (16, *latent))

    exact = {"devices": devices, "mode": "exact"}
    tiles = {
        "tile_size": 128 if cpu else 512,
        "overlap": 32 if cpu else 64,
        "temporal_size": 64,
        "temporal_overlap": 8,
    }
    for kind, wide in (("Decode", 1), ("Encode", 2)):  # an encode is half the work
        still, clip = ((64, 32 * wide), (2, 32, 16 * wide)) if cpu else ((256, 256), (21, 90, 160))
        tiled = (
            {"stock tiled": Way(tiles), "tiled": Way(exact | tiles | {"mode": "tiled"})}
            if kind == "Decode"
            else {}
        )
        for name, subject in (("flux", vae("flux", *still)), ("wan", vae("wan", *clip))):
            by_name[f"{kind.lower()}-{name}"] = VAECase(
                "paired", subject, {"exact": Way(exact, 0.9)}, kind=kind
            )
            by_name[f"peak-{kind.lower()}-{name}"] = VAECase(
                "peak", subject, {"exact": Way(exact, 0.6), **tiled}, kind=kind
            )
        short = vae("wan", 5, *((16, 4) if cpu else clip[1:]))
        by_name[f"frames-{kind.lower()}"] = VAECase(
            "frames", short, {"exact": Way(exact, 11)}, kind=kind
        )

    # With fewer layers the vocabulary weighs more. Qwen's is cut in the same proportion as its
    # layers.
    qwen = {"num_hidden_layers": 8, "vocab_size": 151936 * 8 // 36} if cpu else {}
    for name, about, model, config in (
        ("t5", "T5-XXL", "t5.T5", _T5_XXL | {"num_layers": 4 if cpu else 24}),
        ("qwen", "Qwen3 4B", "llama.Qwen3_4B", qwen),
    ):
        subject = Subject(f"{about}'s width, {TEXT[0]} tokens", "", lambda path: None, ())
        spec = json.dumps({"model": model, "config": config})
        by_name[f"text-{name}"] = EncoderCase(
            "stage", subject, {"tensor": Way({"devices": devices}, 1.6)}, spec=spec
        )

    base = flux("controlled", 24, 1 if cpu else 2, 0, 80 if cpu else 128)
    blocks = 3 if cpu else 6

    def write(path: Path) -> None:
        base.write(path)
        models.flux_controlnet(
            path.parents[1] / "controlnet/flux.safetensors", 24, TEXT[1], blocks, 0
        )

    subject = Subject(f"{base.about}, and a ControlNet of {blocks}", base.file, write, base.latent)
    ways = {
        name: Way({"devices": devices, "parallel": bool(target)}, target)
        for name, target in (("ours", 1.7), ("stock", None))
    }
    return by_name | {"controlnet": ControlCase("control", subject, ways, steps=1 if cpu else 8)}
