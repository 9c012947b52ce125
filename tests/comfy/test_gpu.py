"""The CUDA path. Two ranks share the card if there is only one, and use NCCL if there are two."""

import pytest
import torch

from blockstride.core.parallel.layout import AXES
from blockstride.rig.graph import Graph

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
DEVICES = "0,1" if torch.cuda.device_count() > 1 else "0,0"


@pytest.fixture(scope="module", params=[(), ("--disable-dynamic-vram",), ("--highvram",)], ids=str)
def gpu(request, start_comfyui, driver):
    with start_comfyui(*request.param, env={"NVIDIA_TF32_OVERRIDE": "0"}) as server:
        yield driver(server)


@pytest.mark.parametrize("degrees", [{axis: 2} for axis in AXES], ids=str)
@pytest.mark.parametrize("threshold", [0.0, 9.0])
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_ranks_on_cards_match_one_process(gpu, name, threshold, degrees):
    lora = "LoraLoaderModelOnly", {"lora_name": f"{name}_a.safetensors", "strength_model": 1.0}
    steps = lora, ("DBCache", {"threshold": threshold})
    shape = (2, 16, 10, 14) if name == "flux" else (2, 16, 3, 6, 10)
    spread = gpu.sample(name, *steps, ("ParallelConfig", {"devices": DEVICES, **degrees}), shape=shape)
    assert len(spread.report("ParallelConfig")["devices"]) == 2
    assert spread.differs_by(gpu.sample(name, *steps, shape=shape)) < 1e-4


def test_bands_on_cards_match_the_band_loop_in_one_process(gpu):
    ranks = "ParallelConfig", {"devices": DEVICES, "pipeline": 2, "bands": 3, "warmup_steps": 1}
    assert gpu.sample("wan", ranks).differs_by(gpu.sample("wan", gpu.patch("band_loop", bands=3, warmup=1))) < 1e-4


@pytest.mark.parametrize("degrees", [None, {"ulysses": 2}, {"tensor": 2}], ids=str)
@pytest.mark.parametrize("store", ["device", "ram"])
def test_windows_and_compiled_blocks_on_cards_match_the_cpu(gpu, comfy, degrees, store):
    run, steps = {"steps": 8, "shape": (1, 16, 4, 12, 14)}, [comfy.lora(), ("FastAttention", {"store": store})]
    ranks = [("ParallelConfig", {"devices": DEVICES, **degrees})] if degrees else []
    card = gpu.sample("wan", *steps, *ranks, ("Compile", {}), **run)
    assert card.report("Compile")["graphs"] == 1 and card.report("FastAttention")["saved"] > 0
    assert card.error(comfy.sample("wan", *steps, **run)) < 1e-3


def test_the_planner_measures_the_cards(gpu):
    assert "planner" in gpu.sample("wan", ("ParallelConfig", {"devices": DEVICES})).report("ParallelConfig")["reason"]


@pytest.mark.parametrize("node", ["DBCache", "DBPrune"])
@pytest.mark.parametrize("forecast", ["linear", "chebyshev"])
def test_a_store_in_ram_gives_the_same_result_as_on_the_card(gpu, node, forecast):
    settings = {"threshold": 9.0, "forecast": forecast, "warmup_steps": 4}
    card, ram = (gpu.sample("flux", (node, settings | {"store": store}), steps=8) for store in ("device", "ram"))
    assert ram.report(node)["skipped_blocks"] == card.report(node)["skipped_blocks"] > 0
    assert torch.equal(ram.value, card.value)


def test_auto_cache_on_a_card_matches_the_cpu(gpu, comfy):
    card, cpu = (one.sample("wan", ("AutoCache", {}), steps=8) for one in (gpu, comfy))
    assert card.error(cpu) < 1e-2


@pytest.mark.parametrize(("name", "shape"), [("flux", (1, 16, 12, 9)), ("wan", (1, 16, 4, 7, 5))])
def test_bands_on_cards_match_the_untiled_decode(gpu, name, shape):
    spread = gpu.decode(name, shape, DEVICES)
    assert len(spread.report("VAEDecode")["devices"]) == 2
    assert spread.differs_by(gpu.decode(name, shape, kind="VAEDecode")) < 1e-4


@pytest.mark.parametrize("mode", ["exact", "tiled"])
def test_encodes_on_cards_match_the_stock_ones(gpu, mode):
    def encode(ours):
        graph, tiles = Graph(), {"tile_size": 64, "overlap": 16, "temporal_size": 8, "temporal_overlap": 4}
        vae, stock = graph.vae("wan"), tiles if mode == "tiled" else {}
        vae = graph.add("BlockstrideVAE", vae=vae, config=gpu.config(graph, DEVICES), mode="exact") if ours else vae
        encoded = graph.add(f"VAEEncode{'Tiled' * bool(stock)}", vae=vae, pixels=graph.pixels(9, 96, 72), **stock)
        graph.add("RigSave", value=encoded)
        return gpu.run(graph)

    spread = encode(True)
    assert len(spread.report("VAE")["devices"]) == 2
    assert spread.differs_by(encode(False)) < 1e-4
