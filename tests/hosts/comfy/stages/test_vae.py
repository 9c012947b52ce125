import asyncio
import json
import uuid

import aiohttp
import pytest
import torch

from blockstride.testbed import models
from blockstride.testbed.graph import Graph

EXACT = 1e-4
FILES = "flux", "wan"
# The latent's channels, the pixels of a latent row, and the frames of a latent frame.
KINDS = {
    "flux": (16, 8, 0),
    "sd": (4, 8, 0),
    "flux2": (128, 16, 0),
    "wan": (16, 8, 4),
    "wan22": (48, 16, 4),
    "hunyuan": (16, 8, 4),
    "hunyuan15": (32, 16, 4),
    "ltx": (128, 32, 8),
}
TILES = {"tile_size": 64, "overlap": 16, "temporal_size": 8, "temporal_overlap": 4}
LTX_TILES = TILES | {"tile_size": 128, "overlap": 32}


def load(graph, name, own=False):
    """With `own`, no other prompt gets this VAE."""
    if name == "minimax" and not hasattr(models.supported_models, "MiniMaxH3"):
        pytest.skip("this ComfyUI has no MiniMax H3")
    if name in FILES:
        return graph.vae(name)
    vae = graph.add("NarrowVAE", name=name)
    graph.nodes[vae[0]]["inputs"]["name"] += f" {uuid.uuid4().hex}" * own
    return vae


def run(comfy, name, shape, kind, ranks=0, change=None, ours=None, **inputs):
    """`kind` is a stock node. With `ranks`, it gets a Parallel VAE whose inputs are `ours`."""
    graph = Graph()
    vae = change(graph, load(graph, name, own=True)) if change else load(graph, name)
    if ranks and kind == "BlockstrideVAEDecode":
        inputs["config"] = comfy.config(graph, ranks)
    elif ranks:
        vae = graph.add(
            "BlockstrideVAE",
            vae=vae,
            config=comfy.config(graph, ranks),
            **ours or {"mode": "exact"},
        )
    source = (
        {"pixels": graph.pixels(*shape)}
        if "Encode" in kind
        else {"samples": graph.latent(*shape, scale=1.0)}
    )
    graph.add("RigSave", value=graph.add(kind, vae=vae, **source, **inputs))
    return comfy.run(graph)


def unclipped(result):
    return (
        (result.value > 0) & (result.value < 1)
    ).float().mean() > 0.6  # clipping would hide errors


@pytest.mark.long(unless=["flux", "sd", "flux2", "wan", "ltx"])
@pytest.mark.slow(unless=["sd", "flux2"])
@pytest.mark.parametrize("name", KINDS)
def test_bands_match_the_untiled_decode(comfy, name):
    channels, _, video = KINDS[name]
    for ranks, (batch, frames, rows) in ((2, (2, 1, 5)), (3, (1, 4, 7))):
        shape = batch, channels, *[frames] * bool(video), rows, 3
        plain = run(comfy, name, shape, "VAEDecode")
        spread = run(comfy, name, shape, "BlockstrideVAEDecode", ranks, mode="exact")
        assert spread.report("VAEDecode")["summary"].startswith(f"{ranks} exact bands"), (
            spread.notices("VAEDecode")
        )
        assert unclipped(plain)
        assert spread.differs_by(plain) < EXACT


@pytest.mark.long(unless=["sd", "flux2", "wan", "wan22", "ltx"])
@pytest.mark.slow(unless=["sd", "ltx"])
@pytest.mark.parametrize("name", KINDS)
def test_bands_match_the_untiled_encode_of_pixels_that_need_cropping(comfy, name):
    _, side, video = KINDS[name]
    for ranks, (frames, rows) in ((2, (1, 5)), (3, (2 * video + 3, 7))):
        shape = frames, rows * side + 3, 2 * side + 5
        spread = run(comfy, name, shape, "VAEEncode", ranks)
        assert spread.report("VAE")["summary"].startswith(f"{ranks} exact bands"), spread.notices(
            "VAE"
        )
        assert spread.differs_by(run(comfy, name, shape, "VAEEncode")) < EXACT


@pytest.mark.slow(unless=["ltx"])
@pytest.mark.parametrize("name", ["ltx", "ltx_noisy"])
def test_uneven_bands_cut_time_at_the_same_frames_and_share_the_decoders_noise(comfy, name):
    def chunks(size):
        comfy.server.run({"1": {"class_type": "ChunkBytes", "inputs": {"size": str(size)}}})

    chunks(70_000)
    try:
        for kind, shape in (("SeededDecode", (1, 128, 4, 7, 2)), ("VAEEncode", (25, 224, 64))):
            spread = run(comfy, name, shape, kind, 3)
            assert len(spread.report("VAE")["devices"]) == 3
            assert spread.differs_by(run(comfy, name, shape, kind)) < EXACT
    finally:
        chunks(2**27)


@pytest.mark.slow(
    unless=[
        "sd-VAEDecode-shape0-inputs0",
        "sd-VAEEncode-shape1-inputs1",
        "minimax-VAEDecode-shape3-inputs3",
    ]
)
@pytest.mark.parametrize(
    ("name", "kind", "shape", "inputs"),
    [
        ("sd", "VAEDecode", (1, 4, 32, 4), {}),
        ("sd", "VAEEncode", (1, 256, 32), {}),
        ("hunyuan", "VAEDecodeTiled", (1, 16, 2, 14, 14), TILES),
        ("minimax", "VAEDecode", (1, 24, 2, 10, 10), {}),
    ],
)
def test_the_ranks_share_the_work_and_the_host_does_none(comfy, watch, name, kind, shape, inputs):
    whole, seen = watch(), watch()
    run(comfy, name, shape, kind, change=whole.on, **inputs)
    run(comfy, name, shape, kind, 2, change=seen.on, **inputs)
    work, total = seen.by_process(), whole.by_process().total()
    assert len(work) == 2
    assert comfy.server.process.pid not in work
    assert work.total() == pytest.approx(total, 0.02)
    assert (
        inputs or name == "minimax" or max(work.values()) < 0.55 * total
    )  # tiles go to whoever is idle


@pytest.mark.long(unless=["svd-shape1", "ltx-shape3"])
@pytest.mark.slow(unless=["ltx-shape3"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("flux2", (2, 128, 7, 5)),
        ("svd", (2, 4, 9, 9)),
        ("wan", (2, 16, 3, 11, 7)),
        ("ltx", (1, 128, 3, 6, 3)),
    ],
)
def test_tiles_on_ranks_are_the_stock_tiled_decode(comfy, name, shape):
    tiles = LTX_TILES if name == "ltx" else TILES
    plain = run(comfy, name, shape, "VAEDecodeTiled", **tiles)
    for ranks in (1, 2, 3):
        spread = run(comfy, name, shape, "BlockstrideVAEDecode", ranks, mode="tiled", **tiles)
        assert len(spread.report("VAEDecode")["devices"]) == ranks * (ranks > 1), spread.notices(
            "VAEDecode"
        )
        assert spread.differs_by(plain) < 1e-5
    assert unclipped(plain)
    assert plain.differs_by(run(comfy, name, shape, "VAEDecode")) > 0.01


@pytest.mark.slow(unless=["sd-shape0"])
@pytest.mark.parametrize(("name", "shape"), [("sd", (2, 90, 72)), ("wan", (14, 90, 72))])
def test_tiled_encodes_go_to_the_ranks_whether_the_caller_or_the_mode_asks(comfy, name, shape):
    plain = run(comfy, name, shape, "VAEEncodeTiled", **TILES)
    asked = run(comfy, name, shape, "VAEEncodeTiled", 3, **TILES)
    for spread in (asked, run(comfy, name, shape, "VAEEncode", 2, ours={"mode": "tiled", **TILES})):
        assert spread.report("VAE")["tiles"] > 3
        assert spread.differs_by(plain) < 1e-5


@pytest.mark.parametrize(
    ("kind", "shape", "ranks", "tiles"),
    [
        ("VAEDecode", (2, 24, 12, 7, 4), 3, 4),
        ("VAEDecode", (1, 24, 1, 7, 7), 2, 4),
        ("VAEEncode", (22, 112, 64), 3, 4),
        ("VAEEncode", (1, 112, 64), 3, 2),
    ],
)
def test_minimax_h3s_own_tiles_and_chunks_are_dealt_out(comfy, kind, shape, ranks, tiles):
    spread = run(comfy, "minimax", shape, kind, ranks, ours={"mode": "auto"})
    assert (spread.report("VAE")["tiles"], len(spread.report("VAE")["devices"])) == (
        tiles,
        min(ranks, tiles),
    )
    assert spread.differs_by(run(comfy, "minimax", shape, kind)) < EXACT


def test_a_latent_with_too_few_rows_uses_fewer_ranks(comfy):
    for rows, ranks in ((5, 2), (3, 0)):
        spread = comfy.decode("flux", (1, 16, rows, 4), 3)
        assert spread.differs_by(comfy.decode("flux", (1, 16, rows, 4), kind="VAEDecode")) < EXACT
        assert len(spread.report("VAEDecode")["devices"]) == ranks
        assert "rows" in spread.notices("VAEDecode")


@pytest.mark.parametrize(
    ("name", "shape", "ranks", "mode", "notice"),
    [
        ("svd", (1, 4, 8, 8), 2, "exact", "can't split"),
        ("flux", (1, 16, 8, 8), 2, "auto", "too few to gain"),
        ("wan", (1, 16, 2, 8, 8), 2, "tiled", "only one tile"),
    ],
)
def test_what_would_not_gain_gets_the_stock_decode_and_a_notice(
    comfy, name, shape, ranks, mode, notice
):
    ours = run(comfy, name, shape, "BlockstrideVAEDecode", ranks, mode=mode)
    assert torch.equal(ours.value, run(comfy, name, shape, "VAEDecode").value)
    assert notice in ours.notices("VAEDecode")


def test_without_a_second_gpu_it_is_the_stock_decode_and_nothing_to_worry_about(comfy):
    ours = run(comfy, "flux", (1, 16, 8, 8), "BlockstrideVAEDecode", 0, mode="auto")
    assert torch.equal(ours.value, run(comfy, "flux", (1, 16, 8, 8), "VAEDecode").value)
    assert ours.codes("VAEDecode") == [] and "as usual" in ours.report("VAEDecode")["summary"]


@pytest.mark.long(unless=["change0-None", "change1-A band would need"])
@pytest.mark.parametrize(
    ("change", "notice"),
    [
        (("set", {}), None),
        (("estimate", 2**27), "A band would need"),
        (("run_out_of_memory", 15), "ran out of memory, so tiles took over"),
    ],
)
def test_auto_is_exact_where_that_fits_and_tiled_where_not(comfy, change, notice):
    shape, tiles = (1, 48, 1, 32, 32), TILES | {"tile_size": 192, "overlap": 32}
    ours = run(
        comfy,
        "wan22",
        shape,
        "BlockstrideVAEDecode",
        2,
        lambda *link: comfy.alter(*link, *change),
        **tiles,
    )
    assert len(ours.report("VAEDecode")["devices"]) == 2
    assert notice in ours.notices("VAEDecode") if notice else not ours.notices("VAEDecode")
    plain = (
        run(comfy, "wan22", shape, "VAEDecodeTiled", **tiles)
        if notice
        else run(comfy, "wan22", shape, "VAEDecode")
    )
    assert ours.differs_by(plain) < EXACT


def test_exact_stays_exact_when_a_rank_runs_out_of_memory(comfy):
    def short(graph, vae):
        return comfy.alter(graph, vae, "run_out_of_memory", -1)

    ours = run(comfy, "wan22", (1, 48, 1, 8, 4), "BlockstrideVAEDecode", 2, short, mode="exact")
    assert "ran out of memory, so ComfyUI's own process took over" in ours.notices("VAEDecode")
    assert torch.equal(ours.value, run(comfy, "wan22", (1, 48, 1, 8, 4), "VAEDecode").value)


def test_exact_starts_no_band_that_would_not_fit(comfy):
    def hungry(graph, vae):
        return comfy.alter(graph, vae, "estimate", 2**33)

    ours = run(comfy, "wan22", (1, 48, 1, 8, 4), "VAEDecode", 2, hungry)
    assert "A band would need" in ours.notices("VAE")
    assert torch.equal(ours.value, run(comfy, "wan22", (1, 48, 1, 8, 4), "VAEDecode").value)


@pytest.mark.slow(unless=["True"])
@pytest.mark.parametrize("fits", [True, False])
def test_an_unknown_vae_gets_tiles_from_auto_only_if_it_would_not_fit(comfy, fits):
    def unknown(graph, vae):
        return comfy.alter(
            graph, comfy.alter(graph, vae, "disguise"), "estimate", 1 if fits else 2**27
        )

    shape, tiles = (1, 48, 1, 32, 32), TILES | {"tile_size": 192, "overlap": 32}
    ours = run(comfy, "wan22", shape, "BlockstrideVAEDecode", 2, unknown, **tiles)
    stock = (
        run(comfy, "wan22", shape, "VAEDecode")
        if fits
        else run(comfy, "wan22", shape, "VAEDecodeTiled", **tiles)
    )
    assert ("so tiles took over" in ours.notices("VAEDecode")) != fits
    assert ours.differs_by(stock) < EXACT


@pytest.mark.slow
def test_large_frames_return_in_pieces_while_a_progress_bar_runs(comfy):
    graph, shape = Graph(), (1, 48, 2, 48, 48)  # two of its frames make a piece
    inputs = {
        "vae": load(graph, "wan22"),
        "config": comfy.config(graph, 2),
        "samples": graph.latent(*shape, scale=1.0),
    }
    graph.add("RigSave", value=graph.add("BlockstrideVAEDecode", **inputs))

    async def listen():
        progress = []
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{comfy.server.url}/ws?clientId=me") as ws,
        ):
            prompt = comfy.server.submit(graph.nodes, "me")
            while True:
                data = (await ws.receive(timeout=120)).data
                if isinstance(data, str) and (message := json.loads(data))["type"] == "progress":
                    progress.append(message["data"]["value"])
                elif isinstance(data, str) and message["type"] in (
                    "execution_success",
                    "execution_error",
                ):
                    return progress, comfy.server.wait(prompt).outputs["RigSave"]["saved"][0]

    progress, saved = asyncio.run(listen())
    assert progress in (
        [1, 3, 5],
        [1, 5],
    )  # ComfyUI leaves out an update that follows another at once
    assert (torch.load(saved) - run(comfy, "wan22", shape, "VAEDecode").value).abs().max() < EXACT


def test_a_decoder_that_has_learnt_to_change_its_frames_is_not_streamed(comfy):
    def later(graph, vae):
        return comfy.alter(graph, vae, "brighten")

    shape = 1, 48, 2, 4, 2
    plain, ours = (run(comfy, "wan22", shape, "VAEDecode", ranks, later) for ranks in (0, 2))
    assert "changes the frames" in ours.notices("VAE")
    assert torch.equal(ours.value, plain.value)
    assert plain.differs_by(run(comfy, "wan22", shape, "VAEDecode")) > 0.1


@pytest.mark.parametrize("mode", ["exact", "tiled"])
def test_the_picture_of_a_latent_with_sound_is_decoded(comfy, mode):
    graph, shape = Graph(), (1, 128, 2, 6, 3)
    inputs = {
        "vae": load(graph, "ltx"),
        "config": comfy.config(graph, 2),
        "mode": mode,
        **LTX_TILES,
    }
    samples = graph.add("WithSound", samples=graph.latent(*shape, scale=1.0))
    graph.add("RigSave", value=graph.add("BlockstrideVAEDecode", samples=samples, **inputs))
    plain = (
        run(comfy, "ltx", shape, "VAEDecodeTiled", **LTX_TILES)
        if mode == "tiled"
        else run(comfy, "ltx", shape, "VAEDecode")
    )
    assert comfy.run(graph).differs_by(plain) < EXACT


def test_an_audio_vae_stays_stock(comfy):
    def sound(graph, vae):
        return comfy.alter(graph, vae, "set", {"output_channels": 2})

    ours = run(comfy, "sd", (1, 4, 8, 8), "VAEDecode", 2, sound)
    assert (ours.report("VAE")["devices"], "no pictures" in ours.notices("VAE")) == ([], True)


def test_a_node_that_encodes_inside_uses_the_ranks_and_the_users_vae_does_not(comfy):
    def make(ours):
        graph = Graph()
        stock = vae = graph.vae("wan")
        vae = (
            graph.add("BlockstrideVAE", vae=vae, config=comfy.config(graph, 2), mode="exact")
            if ours
            else vae
        )
        texts = {"positive": graph.text(0, 7, 16), "negative": graph.text(1, 7, 16)}
        size = {
            "width": 48,
            "height": 80,
            "length": 9,
            "batch_size": 1,
            "start_image": graph.pixels(1, 80, 48),
        }
        graph.add("RigSave", value=graph.add("WanImageToVideo", vae=vae, **texts, **size))
        graph.add(
            "RigSave", value=graph.add("VAEEncode", vae=stock, pixels=graph.pixels(1, 80, 48))
        )
        return comfy.run(graph)

    spread = make(True)
    assert [
        (one["call"], len(one["devices"]))
        for one in spread.outputs["BlockstrideVAE"]["blockstride"]
    ] == [("encode", 2)]
    assert spread.differs_by(make(False)) < EXACT
