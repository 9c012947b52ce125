"""The CUDA path, which `dev.py test --gpu` runs. Two ranks share the card if there is only one.

What most users meet comes first, since a run may be cut off.
"""

import json
import os
import re

import pytest
import torch

from blockstride.core.comm.layout import AXES
from blockstride.testbed import models, queues
from blockstride.testbed.gpu import BOUND, excess
from blockstride.testbed.graph import Graph
from blockstride.testbed.miniatures import WITH_RECORD

DEVICES = os.environ.get("BLOCKSTRIDE_TEST_DEVICES")
STOCK_UPSCALE = "ImageUpscaleWithModel"
pytestmark = pytest.mark.skipif(not DEVICES, reason="dev.py test --gpu runs these")


def on_cards(start_comfyui, *flags, **options):
    return start_comfyui(
        *flags, *["--cpu"] * ("cpu" in DEVICES), env={"NVIDIA_TF32_OVERRIDE": "0"}, **options
    )


@pytest.fixture(scope="module")
def gpu(start_comfyui, driver):
    """In fp32."""
    with on_cards(start_comfyui) as server:
        yield driver(server)


@pytest.fixture(scope="module")
def halved(start_comfyui, driver):
    with on_cards(start_comfyui, usual=["--use-pytorch-cross-attention", "--bf16-unet"]) as server:
        yield driver(server)


def ranks(**degrees):
    return "ParallelConfig", {"devices": DEVICES, **degrees}


CACHES = {
    "AutoCache": {},
    "DBCache": {"threshold": 9.0, "warmup_steps": 2},
    "DBPrune": {"threshold": 9.0, "warmup_steps": 2},
}


@pytest.fixture(scope="module")
def wide(model_folder):
    """Dynamic VRAM leaves layers of under 16 KB alone, and ConvRot rotates groups of 256."""
    folder = model_folder / "diffusion_models"
    models.wan(
        folder / "wide.safetensors", dim=256, num_heads=2, ffn_dim=512, num_layers=6, text_dim=16
    )
    models.lora(model_folder / "loras/wide.safetensors", "blocks.1.ffn.0", 512, 256)
    for name, options in {"int8": {}, "convrot": {"per_channel": True, "convrot": True}}.items():
        models.quantised(
            folder / "wide.safetensors",
            folder / f"{name}.safetensors",
            "int8_tensorwise",
            **options,
        )


def test_dynamic_vram_is_on_as_for_users(gpu):
    assert ("DynamicVRAM support detected" in gpu.server.log.read_text("utf-8")) == (
        "cpu" not in DEVICES
    )


@pytest.mark.parametrize("node", CACHES)
def test_each_cache_on_a_card_matches_the_cpu(gpu, comfy, wide, watch, node):
    def run(where, *steps):
        seen = watch()
        return where.sample(
            "wide", where.lora("wide"), *steps, seen.work(), steps=8
        ), seen.by_process().total()

    (card, work), (cpu, _), (_, all_work) = (
        run(gpu, (node, CACHES[node])),
        run(comfy, (node, CACHES[node])),
        run(gpu),
    )
    assert card.error(cpu) < 1e-3
    assert work < 0.8 * all_work


@pytest.mark.parametrize("name", ["int8", "convrot"])
@pytest.mark.parametrize("node", ["ranks", *CACHES, "Compile"])
def test_int8_with_a_lora_is_as_near_to_full_precision_with_each_node(
    gpu, wide, record_property, name, node
):
    step = ranks(ulysses=2) if node == "ranks" else (node, CACHES.get(node, {}))
    if node.startswith("DB"):  # a line through two quantised residuals magnifies their rounding
        step = node, step[1] | {"forecast": "none"}
    alone = [step] * (node in CACHES)  # what a cache changes is no fault of int8
    exact, usual = (
        gpu.sample("wide", gpu.lora("wide"), *alone, steps=6),
        gpu.sample(name, gpu.lora("wide"), steps=6),
    )
    yardstick = usual.error(gpu.sample("wide", gpu.lora("wide"), steps=6))
    ours = gpu.sample(name, gpu.lora("wide"), step, steps=6)
    record_property(node, figure := ours.error(exact) / yardstick)
    assert figure <= BOUND
    report = ours.report(step[0])
    assert (
        report["ulysses"] == 2
        if node == "ranks"
        else report.get("graphs") or ours.differs_by(usual) > 1e-4
    )


def test_a_model_baked_on_the_card_is_close_to_the_plain_one_also_on_ranks(halved, gpu, wide):
    lora = gpu.lora("wide", 4.0)
    exact, usual = gpu.sample("wide", lora), halved.sample("wide", lora)
    same = halved.sample("wide", lora, ("Bake", {"precision": "same"}))
    assert same.report("Bake")["file"] and same.error(exact) < BOUND * usual.error(exact)
    for steps in ([], [ranks(ulysses=2)]):
        baked = halved.sample("wide", lora, ("Bake", {"precision": "int8"}), *steps)
        assert steps or baked.report("Bake")["int8_layers"] == 60
        assert baked.error(exact) < 0.02 + usual.error(exact)
    assert "times as fast" in halved.sample("wide", ("Bake", {})).report("Bake")["reason"]


@pytest.mark.parametrize("precision", ["full", "half"])
@pytest.mark.parametrize("node", ["Upscale", "UpscaleModel"])
def test_an_upscale_on_cards_matches_the_stock_node(gpu, model_folder, node, precision):
    models.upscaler(model_folder / "upscale_models/on_cards.safetensors", "Compact", num_feat=8)

    def upscale(node=None):
        graph = Graph()
        model = graph.add("UpscaleModelLoader", model_name="on_cards.safetensors")
        ours = {"config": gpu.config(graph, DEVICES), "precision": precision}
        if node == "UpscaleModel":
            model = graph.add("BlockstrideUpscaleModel", upscale_model=model, **ours)
        kind, inputs = ("BlockstrideUpscale", ours) if node == "Upscale" else (STOCK_UPSCALE, {})
        image = graph.pixels(9, 530, 24)
        graph.add("RigSave", value=graph.add(kind, upscale_model=model, image=image, **inputs))
        return gpu.run(graph)

    spread = upscale(node)
    assert (len(spread.report(node)["devices"]), spread.report(node)["precision"]) == (2, precision)
    assert spread.differs_by(upscale()) < (1e-4 if precision == "full" else 2 / 255)


def test_a_card_that_is_too_small_gives_the_same_with_each_node(gpu, start_comfyui, driver, wide):
    """All of the card is reserved, so every weight is fetched for every use."""
    gibibytes = 0 if "cpu" in DEVICES else torch.cuda.get_device_properties(0).total_memory / 2**30
    with on_cards(start_comfyui, "--reserve-vram", str(gibibytes)) as server:
        for steps in (
            [],
            *([one] for one in CACHES.items()),
            [ranks(ulysses=2)],
            [("Compile", {})],
        ):
            small, large = (
                one.sample("wide", one.lora("wide"), *steps, steps=6)
                for one in (driver(server), gpu)
            )
            assert small.error(large) < 1e-3, steps
            assert [small.notices(kind) for kind, _ in steps] == [
                large.notices(kind) for kind, _ in steps
            ]


def each_axis_matches(gpu, name, threshold):
    steps = gpu.lora(f"{name}_a"), ("DBCache", {"threshold": threshold})
    shape = (2, 16, 10, 14) if name == "flux" else (2, 16, 3, 6, 10)
    plain = gpu.sample(name, *steps, shape=shape)
    for axis in AXES:
        spread = gpu.sample(name, *steps, ranks(**{axis: 2}), shape=shape)
        assert len(spread.report("ParallelConfig")["devices"]) == 2, axis
        assert spread.differs_by(plain) < 1e-4, axis


@pytest.mark.parametrize("threshold", [0.0, 9.0])
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_each_axis_matches_one_process_in_fp32(gpu, name, threshold):
    each_axis_matches(gpu, name, threshold)


@pytest.mark.parametrize("flag", ["--disable-dynamic-vram", "--highvram"])
def test_the_same_without_dynamic_vram(start_comfyui, driver, flag):
    with on_cards(start_comfyui, *[flag] * ("cpu" not in DEVICES)) as server:
        each_axis_matches(driver(server), "wan", 9.0)


def test_bands_on_cards_match_the_band_loop_in_one_process(gpu):
    bands = gpu.sample("wan", ranks(pipeline=2, bands=3, warmup_steps=1))
    assert bands.differs_by(gpu.sample("wan", gpu.patch("band_loop", bands=3, warmup=1))) < 1e-4


@pytest.mark.parametrize(("axis", "store"), [("ulysses", "ram"), ("tensor", "device")])
def test_windows_and_compiled_blocks_on_cards_match_the_cpu(gpu, comfy, axis, store):
    run, steps = (
        {"steps": 8, "shape": (1, 16, 4, 12, 14)},
        [comfy.lora(), ("FastAttention", {"store": store})],
    )
    card = gpu.sample("wan", *steps, ranks(**{axis: 2}), ("Compile", {}), **run)
    assert card.report("Compile")["graphs"] == 1 and card.report("FastAttention")["saved"] > 0
    assert card.error(comfy.sample("wan", *steps, **run)) < 1e-3


def test_the_planner_measures_the_cards(gpu):
    reason = gpu.sample("wan", ranks()).report("ParallelConfig")["reason"]
    gain, seconds = r"\d+\.\d\dx", r"should take \d\S* s"  # so small a model may stay on one card
    assert re.search(f"planner .* ({gain}|{seconds})", reason)
    (found,) = json.loads((gpu.server.base / "user/blockstride/devices.json").read_bytes()).values()
    assert [card["device"] for card in found["cards"]] == DEVICES.split(",")
    assert all(1e9 < card["together"] < 1.5 * card["alone"] < 1e16 for card in found["cards"])
    assert 1e7 < found["links"][0]["bandwidth"] < 1e13 and 1e-6 < found["links"][0]["latency"] < 0.1


@pytest.mark.parametrize("node", ["DBCache", "DBPrune"])
@pytest.mark.parametrize("forecast", ["linear", "chebyshev"])
def test_a_store_in_ram_gives_the_same_result_as_on_the_card(gpu, node, forecast):
    settings = {"threshold": 9.0, "forecast": forecast, "warmup_steps": 4}
    card, ram = (
        gpu.sample("flux", (node, settings | {"store": store}), steps=8)
        for store in ("device", "ram")
    )
    assert ram.report(node)["skipped_blocks"] == card.report(node)["skipped_blocks"] > 0
    assert torch.equal(ram.value, card.value)


@pytest.mark.parametrize(("name", "shape"), [("flux", (1, 16, 12, 9)), ("wan", (1, 16, 4, 7, 5))])
def test_bands_on_cards_match_the_untiled_decode(gpu, name, shape):
    spread = gpu.decode(name, shape, DEVICES)
    assert len(spread.report("VAEDecode")["devices"]) == 2
    assert spread.differs_by(gpu.decode(name, shape, kind="VAEDecode")) < 1e-4


@pytest.mark.parametrize("mode", ["exact", "tiled"])
def test_encodes_on_cards_match_the_stock_ones(gpu, mode):
    def encode(ours):
        graph, tiles = (
            Graph(),
            {"tile_size": 64, "overlap": 16, "temporal_size": 8, "temporal_overlap": 4},
        )
        vae, stock = graph.vae("wan"), tiles if mode == "tiled" else {}
        vae = (
            graph.add("BlockstrideVAE", vae=vae, config=gpu.config(graph, DEVICES), mode="exact")
            if ours
            else vae
        )
        encoded = graph.add(
            f"VAEEncode{'Tiled' * bool(stock)}", vae=vae, pixels=graph.pixels(9, 96, 72), **stock
        )
        graph.add("RigSave", value=encoded)
        return gpu.run(graph)

    spread = encode(True)
    assert len(spread.report("VAE")["devices"]) == 2
    assert spread.differs_by(encode(False)) < 1e-4


@pytest.mark.parametrize("name", WITH_RECORD)
def test_every_family_in_bf16_on_each_axis_and_with_a_cache(
    gpu, halved, watch, record_property, name
):
    spec, bf16 = WITH_RECORD[name], ("ModelComputeDtype", {"dtype": "bf16"})
    scene = next((scene for scene in spec.scenes if scene != "face"), None)
    lora = "LoraLoaderModelOnly", {"lora_name": f"{name}.safetensors", "strength_model": 2.0}
    cache = "DBCache", {"step_mask": "110", "mask_mode": "static"}

    def round_guidance(graph, *texts):
        """bf16 would round the usual 3,500, which random weights turn into a large error."""
        return [graph.add("FluxGuidance", conditioning=text, guidance=1.0) for text in texts]

    def run(where, *steps):
        return where.scene(name, scene, *steps, conditioning=round_guidance)

    for steps, axes in (
        ([lora], ("ulysses", "ring", "tensor", "pipeline")),
        ([lora, cache], ("ulysses",)),
    ):
        exact, usual = run(gpu, *steps), run(halved, bf16, *steps)
        assert 1e-4 < usual.error(exact) < 0.1
        for axis in axes:
            seen = watch()
            spread = run(halved, bf16, *steps, ranks(**{axis: 2}), seen.work())
            record_property(axis, figure := excess(spread.value, usual.value, exact.value))
            assert figure <= BOUND, axis
            assert len(seen.by_process()) == 2, spread.notices("ParallelConfig")
            assert cache not in steps or spread.report("DBCache")["skipped_steps"] == [2]


def test_a_queue_that_two_cards_share_saves_the_plain_queues_pictures(gpu):
    def run(seeds, **options):
        graphs = [queues.picture_prompt(seed, DEVICES, steps=20, **options) for seed in seeds]
        return queues.run_queue(gpu.server, [graph.nodes for graph in graphs])

    for first_seed in range(0, 200, 20):  # the worker starts meanwhile
        seeds = range(first_seed, first_seed + 20)
        finished = run(seeds)
        if any(prompt.ran_ahead for prompt in finished):
            break
    assert any(prompt.ran_ahead for prompt in finished)
    for prompt, plain in zip(finished, run(seeds, work_ahead=False), strict=True):
        assert max(abs(a - b) for a, b in zip(prompt.pixels(), plain.pixels(), strict=True)) <= 1
