"""Runs seeded prompts of mixed sizes, layouts, LoRAs and cancels on CPU ranks, with faults planted
in the ranks.

It fails on a hang, a wrong picture, a late or vague error, a stray process, or anything that keeps
growing.
"""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from ..demo.server import Failed, Server
from ..dev import ROOT
from . import models, queue_campaign
from .graph import Graph

FAULTS = ROOT / "testbed" / "faults"
PHASES = "start", "load", "step", "decode"
CAUSES = {
    "raise": "planted fault",
    "kill": "signal 9",
    "stop": "no sign of life",
    "memory": "OutOfMemoryError",
    "hang": "froze for",
}
FREEZE_SECONDS = 6
_LAYOUTS = "ulysses", "ring", "tensor", "pipeline", "cfg", "data"
_ALLOWED_GROWTH = {
    "host MB": 40,
    "host handles": 2,
    "host threads": 2,
    "host shared MB": 0.1,
    "rank MB": 40,
    "rank handles": 2,
    "rank shared MB": 0.1,
}


class Wrong(AssertionError):
    """A check of the campaign failed."""


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise Wrong(otherwise)


@dataclass(frozen=True)
class Prompt:
    """Holds the settings of one randomly drawn workflow."""

    shape: tuple[int, ...]
    lora: float
    axis: str
    ranks: int
    cached: bool
    steps: int = 2

    @staticmethod
    def drawn(rng: random.Random) -> "Prompt":
        shape = 2, 16, rng.choice([1, 2]), rng.choice([6, 8, 10]), rng.choice([2, 4, 6])
        axis = rng.choice(_LAYOUTS)
        cached = rng.random() < 0.3
        ranks = 3 if axis not in ("cfg", "data") and rng.random() < 0.25 else 2
        return Prompt(shape, rng.choice([0, 0.5, 1]), axis, ranks, cached, 4 if cached else 2)

    def workflow(self, plain: bool = False) -> Any:
        graph = Graph()
        decode = {}
        model = graph.add(
            "LoraLoaderModelOnly",
            model=graph.model("wan"),
            lora_name="wan.safetensors",
            strength_model=self.lora,
        )
        if self.cached:
            model = graph.add("BlockstrideDBCache", model=model, threshold=9.0)
        if not plain:
            degrees = {"devices": ",".join(["cpu"] * self.ranks), self.axis: self.ranks}
            model = graph.add("BlockstrideParallelConfig", model=model, **degrees)
            decode = {"config": [model[0], 1], "mode": "exact"}
        texts = graph.text(0, 7, 16), graph.text(1, 7, 16)
        latent = graph.sample(model, *texts, graph.latent(*self.shape), steps=self.steps)
        kind = "VAEDecode" if plain else "BlockstrideVAEDecode"
        graph.add("RigSave", value=graph.add(kind, samples=latent, vae=graph.vae("wan"), **decode))
        return graph.nodes


def _mapped_bytes(process: psutil.Process) -> int:
    """Return how much of our shared memory a process has mapped."""
    mappings = process.memory_maps()
    return sum(mapping.size for mapping in mappings if "shm/blockstride" in mapping.path)


def _wait_until(holds: Callable[[], Any], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        _require(time.monotonic() < deadline, f"{what} did not happen in {seconds:g} s")
        time.sleep(0.02)


def _alive(process: Any) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


class Campaign:
    """Runs prompts on one server and checks each. Faults are ordered by files in `orders`."""

    def __init__(self, server: Server, orders: Path) -> None:
        self._server = server
        self._orders = orders
        self._host = psutil.Process(server.process.pid)
        self._plain: dict[Prompt, torch.Tensor] = {}
        self.seen: set[Any] = set()
        self.figures: dict[str, list[float]] = defaultdict(list)

    def _picture(self, workflow: Any) -> Any:
        result = self._server.run(workflow, patience=120)
        return torch.load(result.outputs["RigSave"]["saved"][0]), result.reports()

    def _run_and_compare(self, prompt: Prompt) -> Any:
        """Run the prompt, check its picture against one process's, and return the reports."""
        key = replace(prompt, axis="", ranks=1)
        if key not in self._plain:
            self._plain[key] = self._picture(prompt.workflow(plain=True))[0]
        picture, reports = self._picture(prompt.workflow())
        error = float((picture - self._plain[key]).abs().max())
        self.figures["largest error"].append(error)
        _require(error < 1e-4, f"the picture is off by {error}")
        return reports

    def clean(self, prompt: Prompt) -> None:
        """Run the prompt undisturbed, and check that it used the ranks."""
        reports = self._run_and_compare(prompt)
        for node in ("BlockstrideParallelConfig", "BlockstrideVAEDecode"):
            _require(
                len(reports[node]["devices"]) == prompt.ranks,
                f"the ranks were not used: {reports[node]}",
            )

    def fault(self, prompt: Prompt, phase: str, kind: str) -> None:
        """Run the prompt with a fault, and check that its cause is reported promptly."""
        if phase == "start":  # a rank that dies while idle is replaced without a word
            for rank in self._host.children():
                rank.kill()
            _wait_until(lambda: not self._host.children(), "the end of the idle ranks")
        (self._orders / phase).write_text(kind)
        if phase == "decode":  # ComfyUI's own process takes over
            notices = " ".join(self._run_and_compare(prompt)["BlockstrideVAEDecode"]["notices"])
            (self._orders / "struck").unlink()
            cause = "A rank ran out of memory" if kind == "memory" else CAUSES[kind]
            return _require(cause in notices, f"the notices are {notices}")
        try:
            self._server.run(prompt.workflow(), patience=120)
            raise Wrong("the prompt did not fail")
        except Failed as error:
            struck = json.loads((self._orders / "struck").read_text())
            message = str(error)
        (self._orders / "struck").unlink()
        (entry,) = json.loads(self._server.get("/history?max_items=1")).values()
        seconds = (
            dict(entry["status"]["messages"])["execution_error"]["timestamp"] / 1000
            - struck["time"]
        )
        _require(
            f"rank {struck['rank']} on cpu failed" in message and CAUSES[kind] in message,
            f"the error is {message}",
        )
        frozen = kind in ("stop", "hang")
        allowance = FREEZE_SECONDS if frozen else 0
        self.figures["seconds past the freeze limit" if frozen else "seconds to the error"].append(
            seconds - allowance
        )
        _require(seconds < 5 + allowance, f"the error took {seconds:.1f} s")
        _require(not any(map(_alive, self._host.children())), "a rank outlived the error")

    def cancel(self, prompt: Prompt, delay: float) -> None:
        """Cancel the prompt after `delay` seconds, and check that the ranks survive."""
        ranks = set(self._host.children())
        name = self._server.submit(replace(prompt, steps=2000).workflow())
        _wait_until(
            lambda: json.loads(self._server.get("/queue"))["queue_running"], "the prompt's start"
        )
        time.sleep(delay)
        asked = time.time()
        self._server.get("/interrupt", {})
        with suppress(Failed):
            self._server.wait(name, patience=120)
        events = dict(json.loads(self._server.get(f"/history/{name}"))[name]["status"]["messages"])
        _require("execution_interrupted" in events, f"the cancelled prompt ended with {events}")
        seconds = events["execution_interrupted"]["timestamp"] / 1000 - asked
        self.figures["seconds to cancel"].append(seconds)
        _require(seconds < 2, f"the cancel took {seconds:.1f} s")
        _require(all(map(_alive, ranks)), "a cancel ended a rank")

    def usage(self) -> dict[str, float]:
        """Measure the resources that must not keep growing."""
        time.sleep(0.1)  # ranks tidy up after the prompt
        ranks = self._host.children()[:2]
        files = (path for folder in self._shared_folders() for path in folder.iterdir())
        file_bytes = sum(path.stat().st_size for path in files)
        return {
            "host MB": self._host.memory_info().rss / 1e6,
            "host handles": self._host.num_fds() - 3 * len(self._host.children()),
            "host threads": self._host.num_threads() - 3 * len(self._host.children()),
            "host shared MB": (file_bytes + _mapped_bytes(self._host)) / 1e6,
            "rank MB": max(rank.memory_info().rss for rank in ranks) / 1e6,
            "rank handles": max(rank.num_fds() for rank in ranks),
            # Each group of ranks keeps its ring buffers for as long as their pool lives.
            "rank shared MB": sum(map(_mapped_bytes, ranks)) / 1e6,
        }

    def _shared_folders(self) -> set[Path]:
        return set(Path("/dev/shm").glob(f"blockstride-{self._host.pid}-*"))

    def check_leftovers(self) -> None:
        _wait_until(lambda: not any(map(_alive, self.seen)), "the end of the ranks", 10)
        _require(
            not self._shared_folders()
            and not list(self._orders.parent.glob("temporary/blockstride-*")),
            "a folder was left",
        )

    def note_ranks(self) -> None:
        self.seen |= set(self._host.children(recursive=True))
        _require(sum(map(_alive, self.seen)) <= 3, "there are more ranks than any prompt asked for")
        _require(len(self._shared_folders()) <= 1, "an ended pool has left its folder")


def _faults() -> Iterator[tuple[str, str]]:
    """Yield phases and kinds of fault. Any twenty in a row are every kind in every phase."""
    return zip(itertools.cycle(PHASES), itertools.cycle(CAUSES))


def _early_and_late_usage(
    usages: dict[int, dict[str, float]], prompts: int
) -> dict[str, tuple[float, float]]:
    """Return each resource's median in an early window of prompts, and in the last window."""

    def window(name: str, start: int, width: int) -> list[float]:
        return [usage[name] for number, usage in usages.items() if start <= number < start + width]

    medians = {}
    for name in _ALLOWED_GROWTH:
        if name.startswith("rank"):  # from the second third of the last pool's life
            start = prompts * 5 // 6
            width = prompts // 12
        else:  # from the second eighth of the host's life
            start = prompts // 8
            width = prompts // 8
        early = window(name, start, width)
        late = window(name, prompts - width, width)
        if min(len(early), len(late)) >= 5:
            medians[name] = statistics.median(early), statistics.median(late)
    return medians


def run(folder: Path, prompts: int, faults: int, seed: int) -> dict[str, Any]:
    """Run a campaign and return its figures.

    Faults fall in the first three quarters, so that one pool lives through the last.
    """
    rng = random.Random(seed)
    kinds = _faults()
    usages: dict[int, dict[str, float]] = {}
    models.wan(
        folder / "models/diffusion_models/wan.safetensors",
        dim=96,
        num_heads=3,
        ffn_dim=192,
        num_layers=4,
        text_dim=16,
    )
    models.wan_vae(folder / "models/vae/wan.safetensors", 8)
    models.lora(folder / "models/loras/wan.safetensors", "blocks.0.self_attn.v", 96, 96)
    for name in ("orders", "temporary"):
        (folder / name).mkdir()
    env = {
        "PYTHONPATH": str(FAULTS),
        "RIG_FAULTS": str(folder / "orders"),
        "TMPDIR": str(folder / "temporary"),
    }
    env |= {"BLOCKSTRIDE_FREEZE_SECONDS": str(FREEZE_SECONDS), "OMP_NUM_THREADS": "1"}
    struck = set(rng.sample(range(prompts * 3 // 4), faults))
    cancelled = set(rng.sample(sorted(set(range(prompts - 1)) - struck), -(-prompts // 10)))
    flags = ["--cpu", "--use-pytorch-cross-attention", "--deterministic"]
    packs = {"blockstride": ROOT, "testbed": ROOT / "testbed" / "pack"}
    with Server(folder, flags, packs, env) as server:
        campaign = Campaign(server, folder / "orders")
        for number in range(prompts):
            prompt = Prompt.drawn(rng)
            delay = rng.uniform(0.1, 1)
            fault = next(kinds) if number in struck else None
            try:
                if fault:
                    campaign.fault(prompt, *fault)
                elif number in cancelled:
                    campaign.cancel(prompt, delay)
                else:
                    campaign.clean(prompt)
                    usages[number] = campaign.usage()
                campaign.note_ranks()
            except (Wrong, Failed, TimeoutError) as error:
                log = server.log.read_text("utf-8", "replace")[-3000:]
                raise Wrong(f"Prompt {number}, {prompt}, fault {fault}: {error}\n{log}") from error
    campaign.check_leftovers()
    figures: dict[str, Any] = {name: max(values) for name, values in campaign.figures.items()}
    figures |= {
        "pictures": len(usages),
        "faults": faults,
        "cancels": len(cancelled),
        "processes": len(campaign.seen),
    }
    return figures | _early_and_late_usage(usages, prompts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py faults", description=__doc__)
    for name, default in (("prompts", 200), ("faults", 50), ("queue-faults", 15), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if not 0 <= options.faults <= options.prompts * 3 // 4 or options.prompts < 8:
        parser.error("it takes eight prompts or more, and faults in at most three quarters of them")
    with tempfile.TemporaryDirectory() as folder:
        figures = run(Path(folder), options.prompts, options.faults, options.seed)
        figures |= queue_campaign.run(Path(folder), options.queue_faults, options.seed)
    grown = []
    for name, value in figures.items():
        if name in _ALLOWED_GROWTH:
            early, late = value
            print(f"{name:32}{early:.5g} early, {late:.5g} late")
            if late - early > _ALLOWED_GROWTH[name]:
                grown.append(name)
        else:
            print(f"{name:32}{value:.3g}")
    if grown:
        raise SystemExit(f"These grew: {', '.join(grown)}.")


if __name__ == "__main__":
    main()
