"""ComfyUI's dynamic VRAM, which every NVIDIA user runs, with a card that holds about half of the
model.
"""

import json
from collections import Counter
from dataclasses import replace

import pytest

from blockstride.dev import ROOT
from blockstride.testbed import models
from blockstride.testbed.miniatures import MINIATURES

EXACT, LAYER, BUDGET = 1e-4, 256 * 256 * 4, 6 << 20
WAN = {"dim": 256, "num_heads": 2, "ffn_dim": 256, "num_layers": 4, "text_dim": 16}
WIDE = {"hidden_size": 256, "num_attention_heads": 16, "ffn_hidden_size": 512}
H3 = replace(MINIATURES["minimax"], config=MINIATURES["minimax"].config | WIDE)


@pytest.fixture(scope="module")
def small(start_comfyui, driver, model_folder, tmp_path_factory):
    card, folder = tmp_path_factory.mktemp("card"), model_folder / "diffusion_models"
    models.wan(folder / "dynamic.safetensors", **WAN)
    models.lora(model_folder / "loras/dynamic.safetensors", "blocks.1.ffn.0", 256, 256)
    models.miniature(model_folder, "dynamic_h3", H3)
    models.quantised(
        folder / "dynamic_h3.safetensors", folder / "dynamic_int8.safetensors", "int8_tensorwise"
    )
    env = {"RIG_CARD": str(card), "PYTHONPATH": str(ROOT / "tests" / "dynamic_vram")}
    with start_comfyui("--cpu", "--fast-disk", env=env) as server:
        comfy = driver(server)

        def watched(graph, room=28 * LAYER):
            """The run, and what the card saw of it."""
            (card / "room").write_text(str(room))
            (card / "log").write_text("")
            return comfy.run(graph), [
                json.loads(line) for line in (card / "log").read_text().splitlines()
            ]

        comfy.watched = watched
        yield comfy


def total(events, kind):
    return sum(one["bytes"] for one in events if one["event"] == kind)


@pytest.mark.long(unless=["{'tensor': 2}", "{'pipeline': 2}"])
@pytest.mark.parametrize("degrees", [{"ulysses": 2}, {"tensor": 2}, {"pipeline": 2}], ids=str)
def test_ranks_stay_exact_and_a_second_prompt_reloads_and_pins_nothing(small, degrees):
    steps, room = (
        [small.lora("dynamic"), small.parallel(2, **degrees)],
        (28 if "ulysses" in degrees else 14) * LAYER,
    )
    plain, _ = small.watched(small.workflow("dynamic", steps[0]))
    spread, first = small.watched(small.workflow("dynamic", *steps), room)
    assert spread.differs_by(plain) < EXACT
    assert total(first, "loaded") > 1.8 * room
    _, second = small.watched(small.workflow("dynamic", *steps), room)
    assert total(second, "fetched") > total(first, "pinned") > 0
    assert total(second, "loaded") == total(second, "unloaded") == 0
    assert (
        total(second, "pinned") < LAYER / 8
    )  # ComfyUI pins a LoRA's factors anew whenever it loads
    assert (
        sum({one["pid"]: one["most_pinned"] for one in second if "most_pinned" in one}.values())
        <= BUDGET * 2 / 3
    )


def test_ranks_give_up_only_the_room_that_comfyui_asks_for(small, watch):
    need_room = small.patch("need_room", share=0.03, path=str((seen := watch()).path))
    small.watched(small.workflow("dynamic", small.parallel(2), need_room, steps=2, cfg=1.0))
    ((before, after),) = seen.calls()
    assert before > 52 * LAYER
    assert 0.9 * before < after < before


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_skipped_block_fetches_nothing(small, ranks):
    steps = [("DBCache", {"threshold": 9.0}), *[small.parallel(2)] * (ranks > 1)]
    graph = small.staged("dynamic_h3", None, *steps, spec=H3, steps=4, cfg=1.0)
    small.watched(graph, 0)  # the proof runs blocks twice
    run, events = small.watched(
        small.staged("dynamic_h3", None, *steps, spec=H3, steps=4, cfg=1.0), 0
    )
    assert run.report("DBCache")["skipped_steps"] == [2, 3]
    fetched = Counter(one.get("layer") for one in events)
    assert [fetched[f"diffusion_model.blocks.{at}.mlp.fc2"] / ranks for at in range(3)] == [4, 2, 2]


def test_compiled_int8_blocks_are_one_graph_and_keep_their_weights_on_the_card(small):
    def run(*steps):
        return small.watched(
            small.staged("dynamic_int8", None, *steps, spec=H3, steps=1, cfg=1.0), 1 << 30
        )

    (plain, loading), (compiled, events) = run(), run(("Compile", {"backend": "eager"}))
    assert compiled.differs_by(plain) < EXACT
    assert compiled.report("Compile")["graphs"] == 1
    assert total(loading, "fetched") > total(events, "fetched") == 0


def test_an_mlp_in_chunks_fetches_its_weights_once(small):
    scene, no_room = (
        {"shape": (1, 16, 8, 64, 66), "steps": 1, "cfg": 1.0},
        {"memory_mb": 1, "activations_mb": 1},
    )
    steps = (
        small.lora("dynamic"),
        small.patch("pretend", **no_room),
        ("Accelerate", {}),
        small.patch("attend_briefly"),
    )
    (plain, _), (run, events) = (
        small.watched(small.workflow("dynamic", *some, **scene), 0) for some in (steps[::3], steps)
    )
    assert (run.report("Accelerate")["chunked_calls"], run.differs_by(plain) < EXACT) == (4, True)
    assert Counter(one.get("layer") for one in events)["diffusion_model.blocks.1.ffn.0"] == 1


@pytest.mark.slow
def test_a_model_that_has_streamed_is_baked_and_its_lora_is_no_longer_applied(small):
    lora = small.lora("dynamic", 4.0)
    plain, _ = small.watched(small.workflow("dynamic", lora), 14 * LAYER)
    same, _ = small.watched(small.workflow("dynamic", lora, ("Bake", {"precision": "same"})))
    assert same.report("Bake")["folded"] == 1 and same.differs_by(plain) < EXACT
    assert "0 patches attached" in small.server.log.read_text("utf-8").rpartition("Staged")[2]
    in_int8, _ = small.watched(small.workflow("dynamic", lora, ("Bake", {"precision": "int8"})))
    assert in_int8.report("Bake")["int8_layers"] == 40 and 0 < in_int8.error(plain) < 0.02
