"""What is measured: stock workflows on models of a real width, with random weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..testbed import models
from ..testbed.graph import Graph

TEXT = 512, 4096  # tokens and width, as T5 gives them to both families
Inputs = Mapping[str, Any]


@dataclass(frozen=True)
class Subject:
    """A model to measure, with the shape of the latent that it runs on."""

    about: str
    file: str
    write: Callable[[Path], None]
    """Writes the model's weights to a path."""
    latent: tuple[int, ...]
    states: tuple[float, float, float] = 0, 0, 0
    """The numbers in one hidden state, the blocks, and the attentions and MLPs in all of them."""


@dataclass(frozen=True)
class Way:
    """One configuration of the node under test, with the target for its last figure."""

    node: Inputs
    """The inputs of the Blockstride node under test."""
    target: float | None = None
    slowed: bool = False
    """Whether the second rank shares its core with a busy process."""


@dataclass(frozen=True)
class Case:
    """A workload, the ways to run it, and the function that measures them."""

    measure: str
    """A function in `measures.py`, or in the module that has the case."""
    subject: Subject
    ways: Mapping[str, Way]
    steps: int = 1
    cfg: float = 1.0
    batch: int = 1
    kind: str = "ParallelConfig"
    text: int = TEXT[0]
    patched: bool = False
    """Whether another pack's code runs in every block."""

    def workflow(self, node: Inputs | None = None, warm_up: bool = False) -> Any:
        """Return the workflow, which is the plain one without `node`.

        A warm-up loads everything and starts the ranks, on small inputs.
        """
        graph = Graph()
        *leading_dims, height, width = self.subject.latent
        size = (8, 8) if warm_up else (height, width)
        latent = graph.latent(self.batch, *leading_dims, *size, scale=1.0)
        model = graph.model(self.subject.file.partition("/")[2])
        if self.patched:
            model = graph.add("RigPatchBlocks", model=model)
        if node:
            model = graph.add(f"Blockstride{self.kind}", model=model, **node)
        positive, negative = (
            graph.text(seed, 8 if warm_up else self.text, TEXT[1]) for seed in range(2)
        )
        result = graph.sample(
            model, positive, negative, latent, steps=1 if warm_up else self.steps, cfg=self.cfg
        )
        graph.add("RigSave", value=result)
        return graph.nodes


def wan(name: str, blocks: int, *latent: int, **options: Any) -> Subject:
    """Return a Wan model of 1.3B's width, on a latent of [frames, height, width]."""
    tokens = latent[0] * latent[1] * latent[2] // 4
    write = partial(models.wan, dim=1536, num_heads=12, ffn_dim=8960, num_layers=blocks, **options)
    about = f"Wan 1.3B's width, {blocks} blocks, {tokens} tokens"
    return Subject(
        about, f"diffusion_models/{name}", write, (16, *latent), (tokens * 1536, blocks, 3 * blocks)
    )


def flux(
    name: str, heads: int, double: int, single: int, side: int, text: int = TEXT[0]
) -> Subject:
    """Return a Flux.1 model with so many double and single blocks, on a square latent."""
    tokens = side**2 // 4 + text
    write = partial(models.flux, heads=heads, double=double, single=single, text=TEXT[1])
    about = f"Flux.1, {heads} heads, {double} + {single} blocks, {tokens} tokens"
    states = tokens * heads * 128, double + single, 2 * double + single
    return Subject(about, f"diffusion_models/{name}", write, (16, side, side), states)


def in_int8(subject: Subject) -> Subject:
    """Return the same model with its weights quantised to int8."""

    def write(path: Path) -> None:
        full = path.with_stem("unquantised")
        subject.write(full)
        models.quantised(full, path, "int8_tensorwise", per_channel=True, convrot=True)

    return replace(subject, about=f"{subject.about}, in int8 with ConvRot", write=write)


def cases(devices: str) -> dict[str, Case]:
    """Return the basic cases by name.

    A CPU gets a few blocks and about 2,000 tokens. A GPU gets more of both, so that a run takes
    seconds.
    """
    cpu = "cpu" in devices
    video = (2, 64, 64) if cpu else (9, 60, 104)
    steps = 1 if cpu else 4
    short_wan = wan("wan", 4, *video) if cpu else wan("deep_wan", 30, *video)
    wide_flux = flux("flux", 24, 1, 2, 80) if cpu else flux("flux", 24, 4, 8, 128)
    # What runs outside the blocks is never skipped, so the caches are timed at the real depth.
    deep_wan = wan("deep_wan", 30, *((1, 32, 32) if cpu else video))
    # Random weights say nothing about when to skip, so the threshold lets every step after the
    # warm-up go.
    always_skip = {"threshold": 10.0, "warmup_steps": 2}

    def ways(**targets: float | None) -> dict[str, Way]:
        """Return a way for each named axis at degree 2. The planner chooses its own degrees."""
        degrees = {name: {} if name == "planner" else {name: 2} for name in targets}
        return {
            name: Way({"devices": devices, **degrees[name]}, target)
            for name, target in targets.items()
        }

    def cache(kind: str, node: Inputs) -> Case:
        return Case("cache", deep_wan, {kind: Way(node, 0.97)}, steps=8, kind=kind)

    narrow_flux = flux("narrow_flux", 12, 2, 4, 88) if cpu else wide_flux
    gather_kv_ways = ways(ulysses=None) | {
        "lean": Way({"devices": devices, "ulysses": 2, "records": False}, 1.6)
    }
    gather_kv_ways["lean's traffic"] = Way({}, 1.5)
    layout_ways = ways(ulysses=0.97, ring=0.95, tensor=0.92, planner=0.95)
    slowed = {
        "ulysses": Way({"devices": devices, "ulysses": 2, "speeds": "1, 0.5"}, 0.9, slowed=True)
    }
    slowed |= {"ulysses, equal shares": Way({"devices": devices, "ulysses": 2}, slowed=True)}
    bands = {
        "4 bands": Way({"devices": devices, "pipeline": 2, "bands": 4, "warmup_steps": 1}, 0.9)
    }
    first_device = devices.partition(",")[0]
    one_device = {
        name: Way({"quality": name, "devices": first_device}, 2)
        for name in ("exact", "close", "fast")
    }
    small_flux = flux("narrow_flux", 12, 2, 4, 32, text=128)
    thin_flux = flux("thin_flux", 1, 19, 38, 128)
    return {
        "wan": Case("ranks", short_wan, layout_ways, steps),
        "flux": Case("ranks", wide_flux, layout_ways, steps),
        "paired-flux": Case(
            "paired", narrow_flux, ways(ulysses=0.95, ring=0.93, tensor=0.92), steps
        ),
        "small-picture": Case(
            "paired", small_flux, ways(ulysses=0.9, tensor=0.9, cfg=0.9), steps=4, cfg=4.0, text=128
        ),
        "patched-flux": Case("paired", narrow_flux, ways(ulysses=0.75), steps, patched=True),
        "unknown-flux": Case("unknown", wide_flux, gather_kv_ways, steps),
        "unknown-wan": Case("unknown", short_wan, gather_kv_ways, steps),
        "proof-flux": Case(
            "proof",
            narrow_flux,
            ways(ulysses=1.5, tensor=1.5) | {"lean": replace(gather_kv_ways["lean"], target=1.5)},
        ),
        "cfg-wan": Case(
            "ranks", short_wan, ways(cfg=0.98, ulysses=None, planner=0.95), steps, cfg=5.0
        ),
        "data-wan": Case("ranks", short_wan, ways(data=0.98), steps, batch=2),
        **({"slowed-wan": Case("ranks", short_wan, slowed)} if cpu else {}),
        "bands-wan": Case("bands", short_wan, bands, steps=3),
        "bands-flux": Case(
            "bands", flux("even_flux", 24, 2, 2, 80) if cpu else wide_flux, bands, steps=2
        ),
        "weights-wan": Case(
            "weights", wan("half_wan", 10, 1, 8, 8, half=True), ways(tensor=0.6, pipeline=0.6)
        ),
        "weights-int8": Case(
            "held",
            in_int8(wan("int8_wan", 30, 1, 8, 8, half=True)),
            ways(ulysses=None, tensor=0.55),
        ),
        "overhead-flux": Case("overhead", thin_flux, ways(ring=4), steps=5),
        "overhead-patched": Case("overhead", thin_flux, ways(ring=10), steps=5, patched=True),
        "nothing-chosen": Case(
            "nothing_chosen",
            flux("small_flux", 1, 19, 38, 16),
            one_device,
            steps=2,
            kind="Accelerate",
        ),
        "warm-flux": Case("warm", thin_flux, ways(ring=0.2)),
        "mapped-wan": Case(
            "mapped",
            short_wan,
            {"ulysses 4": Way({"devices": f"{devices},{devices}", "ulysses": 4}, 1.3)},
        ),
        "dbcache-wan": cache("DBCache", always_skip),
        "dbprune-wan": cache("DBPrune", always_skip | {"memory_gb": 64.0}),
        "auto-wan": cache("AutoCache", {"speedup": 2.67}),
    }
