"""Parallel Upscale and Parallel Upscale Model, against the stock node in a real server."""

import json

import pytest

from blockstride.testbed import models
from blockstride.testbed.graph import Graph

EXACT = 1e-4
ARCHITECTURES = {
    "Compact": {"num_feat": 8, "num_conv": 2, "upscale": 2},
    "ESRGAN": {"num_filters": 8, "num_blocks": 1, "scale": 2},
    "SPAN": {"num_in_ch": 3, "num_out_ch": 3, "feature_channels": 8, "upscale": 2, "norm": False},
    "SwinIR": {
        "embed_dim": 12,
        "depths": [2],
        "num_heads": [2],
        "window_size": 8,
        "upscale": 2,
        "upsampler": "pixelshuffledirect",
    },
}
TILED = 2, 600, 530
"""Two frames of four tiles, all of different sizes."""
CLIP = 24, 30, 44
NODES = "Upscale", "UpscaleModel"


@pytest.fixture(scope="module")
def upscale(comfy, model_folder):
    for name, config in ARCHITECTURES.items():
        models.upscaler(model_folder / f"upscale_models/{name}.safetensors", name, **config)

    def upscale(name, shape, node=None, ranks=0, on_model=None, on_image=None, **inputs):
        graph = Graph()
        model = graph.add("UpscaleModelLoader", model_name=f"{name}.safetensors")
        model = on_model(graph, model) if on_model else model
        image = on_image(graph, graph.pixels(*shape)) if on_image else graph.pixels(*shape)
        if ranks:
            inputs["config"] = comfy.config(graph, ranks)
        if node == "UpscaleModel":
            model = graph.add("BlockstrideUpscaleModel", upscale_model=model, **inputs)
        if node == "Upscale":
            result = graph.add("BlockstrideUpscale", upscale_model=model, image=image, **inputs)
        else:
            result = graph.add("ImageUpscaleWithModel", upscale_model=model, image=image)
        graph.add("RigSave", value=result)
        return comfy.run(graph)

    return upscale


def altered(name, argument=None):
    return lambda graph, value: graph.add(
        "AlterUpscale", value=value, how=json.dumps([name, argument])
    )


@pytest.mark.long(unless=["Compact-Upscale", "Compact-UpscaleModel", "SPAN-Upscale"])
@pytest.mark.parametrize("node", NODES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_two_ranks_give_the_stock_nodes_picture(upscale, name, node):
    shape = (1, 520, 21) if name == "SwinIR" else TILED
    plain = upscale(name, shape)
    spread = upscale(name, shape, node, ranks=2)
    assert spread.report(node)["devices"] == ["cpu", "cpu"], spread.notices(node)
    assert spread.differs_by(plain) < EXACT < plain.value.std() / 10


@pytest.mark.parametrize(("node", "ranks"), [("Upscale", 0), ("Upscale", 2), ("UpscaleModel", 2)])
def test_frames_are_batched_and_shared(comfy, upscale, watch, node, ranks):
    log = watch()
    plain = upscale("Compact", CLIP)
    run = upscale("Compact", CLIP, node, ranks, altered("log_tiles", str(log.path)))
    assert run.differs_by(plain) < EXACT and run.report(node)["notices"] == []
    tiles = log.by_process("tiles")
    assert len(tiles) == (ranks or 1) and (comfy.server.process.pid in tiles) == (not ranks)
    assert sum(tiles.values()) <= 24 + len(tiles) and len(log.calls()) < 12


def test_a_model_that_mixes_a_batch_gets_single_tiles(upscale):
    mixing = altered("mix_the_batch")
    plain = upscale("Compact", CLIP, on_model=mixing)
    assert upscale("Compact", CLIP, "Upscale", on_model=mixing).differs_by(plain) < EXACT


@pytest.mark.parametrize("node", NODES)
def test_half_is_taken_where_a_first_tile_agrees(upscale, node):
    plain = upscale("Compact", (3, 30, 44))
    half = upscale("Compact", (3, 30, 44), node, precision="half")
    assert half.report(node)["precision"] == "half" and 0 < half.differs_by(plain) < 2 / 255


@pytest.mark.parametrize(
    ("name", "change", "code"),
    [
        ("SwinIR", None, "upscale_half_unsupported"),
        ("Compact", "lose_digits", "upscale_half_differs"),
    ],
)
def test_otherwise_it_stays_in_full_precision(upscale, name, change, code):
    options = {"on_model": altered(change)} if change else {}
    run = upscale(name, (2, 16, 24), "Upscale", precision="half", **options)
    assert run.codes("Upscale") == [code]
    assert run.differs_by(upscale(name, (2, 16, 24), **options)) == 0


@pytest.mark.long(unless=["Upscale"])
@pytest.mark.slow
@pytest.mark.parametrize("node", NODES)
def test_a_rank_that_fails_costs_only_time(comfy, upscale, node):
    failing = altered("fail_outside", comfy.server.process.pid)
    run = upscale("Compact", (4, 30, 44), node, 2, failing)
    assert run.codes(node) == ["upscale_ranks_failed"]
    assert run.differs_by(upscale("Compact", (4, 30, 44))) < EXACT


@pytest.mark.long
@pytest.mark.parametrize("node", NODES)
def test_without_memory_for_a_tile_the_stock_nodes_smaller_ones_run(upscale, node):
    short = altered("lack_memory_for_large_tiles")
    plain = upscale("Compact", (2, 300, 40), on_model=short)
    assert upscale("Compact", (2, 300, 40), node, 2, short).differs_by(plain) < EXACT


@pytest.mark.parametrize("view", ["later_frames", "crop", "channels_first"])
def test_the_model_gives_the_right_tiles_for_any_view_of_an_image(upscale, view):
    cut = altered(view)
    plain = upscale("Compact", (4, 530, 40), on_image=cut)
    spread = upscale("Compact", (4, 530, 40), "UpscaleModel", 2, on_image=cut)
    assert spread.differs_by(plain) < EXACT


def test_on_one_device_the_model_changes_nothing(upscale):
    run = upscale("Compact", TILED, "UpscaleModel")
    assert run.differs_by(upscale("Compact", TILED)) == 0
    assert run.report("UpscaleModel")["tiles"] == 8 and run.codes("UpscaleModel") == []
