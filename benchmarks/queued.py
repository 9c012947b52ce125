"""Measures whole queues with and without Accelerate, through real ComfyUI servers.

Each round runs every way once, one after another, after a queue that has started the workers. A
figure is the median of the rounds' own ratios, with their range.
"""

import argparse
import itertools
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ..core.comm.cards import local_device
from ..demo.server import Server, Workflow
from ..dev import ROOT
from ..testbed import queues, table
from ..testbed.graph import Graph, Link
from .run import server

_TEXTS = [
    f"a {colour} {thing} on sand at noon"
    for colour in ("red", "blue", "green", "white")
    for thing in ("house", "tree", "boat", "ball")
]
_SECOND_MODEL = "second"
_BATCH = 4
_LOAD_SECONDS = 0.5
_LONE_PROMPTS = 8
_seeds = itertools.count()

MakeQueue = Callable[[str | None], list[Workflow]]
"""Returns prompts with new seeds. They have Accelerate on the given devices, or none."""


@dataclass(frozen=True)
class Servers:
    accelerated: Server
    plain: Server
    twin: Server
    """A second plain ComfyUI, on the other device."""


def few_steps(devices: str | None) -> list[Workflow]:
    """Return 24 prompts of 4 to 8 steps."""
    return [
        queues.picture_prompt(
            next(_seeds), devices, _TEXTS[index % len(_TEXTS)], 4 + 2 * (index % 3), _BATCH
        ).nodes
        for index in range(24)
    ]


def mixed(devices: str | None) -> list[Workflow]:
    """Return 24 prompts on two models, of which some have a detailer and some a second pass."""
    finishers = (queues.detail, _upscale, queues.unchanged)
    return [
        queues.picture_prompt(
            next(_seeds),
            devices,
            _TEXTS[index % len(_TEXTS)],
            steps=6,
            batch=_BATCH // 2,
            model_name=(queues.DEMO_MODEL, _SECOND_MODEL)[index // 2 % 2],
            on_picture=finishers[index % 3],
        ).nodes
        for index in range(24)
    ]


def _upscale(graph: Graph, picture: Link) -> Link:
    larger = graph.add("ImageScaleBy", image=picture, upscale_method="lanczos", scale_by=1.5)
    first = graph.nodes["KSampler"]["inputs"]
    vae = ["VAELoader", 0]
    latent = graph.add("VAEEncode", pixels=larger, vae=vae)
    texts = first["positive"], first["negative"]
    sampled = graph.sample(first["model"], *texts, latent, seed=first["seed"], cfg=1.0, denoise=0.3)
    return graph.add("VAEDecode", samples=sampled, vae=vae)


def measure_queue(servers: Servers, make_queue: MakeQueue, devices: str) -> dict[str, float]:
    plain = queues.seconds_of(queues.run_queue(servers.plain, make_queue(None)))
    finished = queues.run_queue(servers.accelerated, make_queue(devices))
    accelerated = queues.seconds_of(finished)

    halves = zip(make_queue(None), itertools.cycle((servers.plain, servers.twin)))
    submitted = [(half, half.submit(workflow)) for workflow, half in halves]
    two_servers = queues.seconds_of([queues.finished(*prompt) for prompt in submitted])
    return {
        "prompts that ran ahead": sum(prompt.ran_ahead for prompt in finished),
        "speed-up": plain / accelerated,
        "speed-up of two ComfyUIs": plain / two_servers,
        "share of two ComfyUIs": two_servers / accelerated,
    }


def measure_lone_prompts(servers: Servers, devices: str) -> dict[str, float]:
    """Time prompts that wait for nothing, while the queue's worker is still there."""
    seconds: dict[bool, list[float]] = defaultdict(list)
    for works_ahead in (True, False) * _LONE_PROMPTS:
        graph = queues.picture_prompt(next(_seeds), devices, batch=_BATCH, work_ahead=works_ahead)
        chosen = servers.accelerated if works_ahead else servers.plain
        seconds[works_ahead].append(chosen.run(graph.nodes).seconds)
    return {"speed-up": statistics.median(seconds[False]) / statistics.median(seconds[True])}


def measure_loads(servers: Servers) -> dict[str, float]:
    """Count the loads of 16 different texts, on a simulated card that holds one model."""

    def run(devices: str | None) -> tuple[int, Sequence[queues.Finished]]:
        servers.plain.run(queues.small_card(_LOAD_SECONDS))
        workflows = [queues.encoded_prompt(next(_seeds), text, devices).nodes for text in _TEXTS]
        finished = queues.run_queue(servers.plain, workflows)
        loads = servers.plain.run(queues.small_card(0)).outputs["RigSmallCard"]["loads"]
        return len(loads), finished

    plain_loads, plain = run(None)
    loads, accelerated = run("0")
    return {
        "loads": loads,
        "plain loads": plain_loads,
        "delay of the first picture, s": (
            queues.seconds_of(accelerated[:1]) - queues.seconds_of(plain[:1])
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py queue", description=__doc__)
    table.add_options(parser)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    options = parser.parse_args()
    cards = table.devices_of(options)[:2]
    devices = ",".join(cards)
    is_cpu = "cpu" in cards
    caption = f"{table.hardware(cards)} The demo's model, one thread for each process on a CPU."
    results = table.Table(options, "queue", caption, ("Queue", "Figure", "Median", "Range"))

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        models = folder / "models" / "diffusion_models"
        models.mkdir(parents=True)
        demo_file = ROOT / "demo/models/diffusion_models" / f"{queues.DEMO_MODEL}.safetensors"
        shutil.copy(demo_file, models / f"{_SECOND_MODEL}.safetensors")
        second_card = local_device(cards[1]).index or None
        servers = Servers(
            accelerated=stack.enter_context(server(folder, is_cpu)),
            plain=stack.enter_context(server(folder, is_cpu)),
            twin=stack.enter_context(server(folder, is_cpu, card=second_card)),
        )
        measures: dict[str, Callable[[], dict[str, float]]] = {
            "24 prompts of 4 to 8 steps": lambda: measure_queue(servers, few_steps, devices),
            "A lone prompt": lambda: measure_lone_prompts(servers, devices),
            "A mixed queue": lambda: measure_queue(servers, mixed, devices),
            "16 texts on one small card": lambda: measure_loads(servers),
        }
        for name, measure in measures.items():
            first, *rounds = [measure() for _ in range(1 + options.rounds)]
            rows = []
            for figure in first:
                values = [figures[figure] for figures in rounds]
                spread = f"{min(values):.3g} to {max(values):.3g}; first round {first[figure]:.3g}"
                rows.append((name, figure, f"{statistics.median(values):.3g}", spread))
                print("{:28} {:30} {:>6}  {}".format(*rows[-1]), flush=True)
            results.put(name, *rows)
    results.finish()


if __name__ == "__main__":
    main()
