"""Builds prompts on the demo's model, and runs queues of them."""

import io
import json
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlencode

import numpy as np
from PIL import Image

from ..demo.server import Server, Workflow
from .graph import Graph, Link

DEMO_MODEL = "blockstride_demo_transformer"
ACCELERATE = "BlockstrideAccelerate"
_SMALL_T5 = {
    "model_type": "t5",
    "vocab_size": 32128,
    "d_model": 32,  # the width of the demo's conditioning
    "d_kv": 16,
    "d_ff": 64,
    "num_heads": 2,
    "num_layers": 2,
    "dense_act_fn": "gelu_pytorch_tanh",
    "is_gated_act": True,
}

T = TypeVar("T")
Edit = Callable[[Graph, Link], Link]
"""Puts nodes behind a link, and returns the link that takes its place."""


def unchanged(graph: Graph, link: Link) -> Link:
    return link


def picture_prompt(
    seed: int,
    devices: str | None = "cpu,cpu",
    text: str = "a red house on grass at noon",
    steps: int = 4,
    batch: int = 1,
    model_name: str = DEMO_MODEL,
    on_model: Edit = unchanged,
    on_latent: Edit = unchanged,
    on_picture: Edit = unchanged,
    **accelerate: Any,
) -> Graph:
    """Return a prompt that saves a picture. Without `devices`, it has no Accelerate."""
    graph = Graph()
    model = on_model(graph, graph.model(model_name))
    if devices:
        model = graph.add(
            ACCELERATE, model=model, devices=devices, **{"quality": "exact"} | accelerate
        )
    positive = graph.add("BlockstrideDemoPrompt", text=text)
    negative = graph.add("BlockstrideDemoPrompt", text="")
    size = {"width": 128, "height": 128, "length": 1, "batch_size": batch}
    latent = on_latent(graph, graph.add("EmptyHunyuanLatentVideo", **size))
    sampled = graph.sample(model, positive, negative, latent, seed=seed, steps=steps, cfg=1.0)
    picture = graph.add("VAEDecode", samples=sampled, vae=graph.vae("blockstride_demo_vae"))
    graph.add("SaveImage", images=on_picture(graph, picture), filename_prefix="queue")
    return graph


def encoded_prompt(seed: int, text: str, devices: str | None = "auto", **options: Any) -> Graph:
    """Return a prompt whose text goes through a T5 with random weights."""
    graph = picture_prompt(seed, devices, **options)
    clip = graph.add("RigEncoder", spec=json.dumps({"model": "t5.T5", "config": _SMALL_T5}))
    graph.nodes["KSampler"]["inputs"]["positive"] = graph.add(
        "CLIPTextEncode", clip=clip, text=text
    )
    del graph.nodes["BlockstrideDemoPrompt"]
    return graph


def small_card(load_seconds: float) -> Workflow:
    """Return a prompt that switches `RigSmallCard`, and reports the loads since the last one."""
    graph = Graph()
    graph.add("RigSmallCard", load_seconds=load_seconds, nonce=uuid.uuid4().hex)
    return graph.nodes


def detail(graph: Graph, picture: Link, node: str = "RigDetailer", **inputs: Any) -> Link:
    """Add another pack's detailer, which works with the prompt's own model and texts."""
    sampler = graph.nodes["KSampler"]["inputs"]
    shared = {name: sampler[name] for name in ("model", "positive", "negative", "seed")}
    return graph.add(node, image=picture, vae=["VAELoader", 0], **shared, **inputs)


@dataclass(frozen=True)
class Finished:
    """A prompt's entry in the history."""

    server: Server
    entry: dict[str, Any]

    @property
    def events(self) -> dict[str, Any]:
        return dict(self.entry["status"]["messages"])

    @property
    def files(self) -> list[str]:
        return [image["filename"] for image in self.entry["outputs"]["SaveImage"]["images"]]

    @property
    def queue_report(self) -> dict[str, Any]:
        reports = self.entry["outputs"].get(ACCELERATE, {}).get("blockstride", [{}])
        return dict(reports[-1].get("queue", {}))

    @property
    def ran_ahead(self) -> bool:
        return bool(self.queue_report.get("ran_ahead"))

    def images(self) -> list[Image.Image]:
        queries = (urlencode({"filename": name}) for name in self.files)
        return [Image.open(io.BytesIO(self.server.get(f"/view?{query}"))) for query in queries]

    def pixels(self) -> bytes:
        return np.stack([np.asarray(image) for image in self.images()]).tobytes()


def wait_until(condition: Callable[[], T], seconds: float = 60, pause: float = 0.05) -> T:
    """Return the condition's value once it is true."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"It did not happen within {seconds:g} s.")
        time.sleep(pause)
    return value


def finished(server: Server, prompt_id: str, seconds: float = 600) -> Finished:
    """Wait for a prompt to end, in whatever way."""

    def entry() -> Any:
        return json.loads(server.get(f"/history/{prompt_id}")).get(prompt_id)

    return Finished(server, wait_until(entry, seconds, pause=0.2))


def run_queue(server: Server, workflows: Sequence[Workflow]) -> list[Finished]:
    """Queue all workflows at once, and wait for them."""
    prompt_ids = [server.submit(workflow) for workflow in workflows]
    return [finished(server, prompt_id) for prompt_id in prompt_ids]


def seconds_of(prompts: Sequence[Finished]) -> float:
    """Return the time from the first prompt's start to the last one's end."""
    start = min(prompt.events["execution_start"]["timestamp"] for prompt in prompts)
    end = max(prompt.events["execution_success"]["timestamp"] for prompt in prompts)
    return float(end - start) / 1000


def queue_state(server: Server, client: str = "") -> dict[str, Any]:
    """Return what the cards are doing for the queue."""
    return dict(json.loads(server.get(f"/blockstride/queue?{urlencode({'client_id': client})}")))
