"""Models that take turns on a card, and the nodes that place them."""

import pytest
import torch
from comfy.model_patcher import ModelPatcher

from blockstride.core.base.errors import CannotSend
from blockstride.hosts.comfy.ranks.model_lifecycle import hand_over
from blockstride.testbed.graph import Graph

EXACT = 1e-4


def test_two_experts_share_one_pool(comfy):
    def make(*steps):
        graph = Graph()
        latent, texts = (
            graph.latent(1, 16, 3, 6, 10),
            {"positive": graph.text(0, 7, 16), "negative": graph.text(1, 7, 16)},
        )
        for start, name in ((0, "wan"), (3, "one_head")):
            span = {
                "start_at_step": start,
                "end_at_step": start + 3,
                "steps": 6,
                "noise_seed": 1,
                "cfg": 2.0,
            }
            span |= {
                "add_noise": "disable" if start else "enable",
                "return_with_leftover_noise": "enable",
            }
            model = comfy.chain(graph, graph.model(name), [("DBCache", {"threshold": 9.0}), *steps])
            latent = graph.add(
                "KSamplerAdvanced",
                model=model,
                latent_image=latent,
                sampler_name="euler",
                scheduler="simple",
                **texts,
                **span,
            )
        graph.add("RigSave", value=latent)
        return graph

    comfy.sample("wan", comfy.parallel(2))
    ranks = comfy.ranks()
    comfy.on_ranks(make)
    assert comfy.run(make(comfy.parallel(2))).report("ParallelConfig2")["devices"] == ["cpu", "cpu"]
    assert comfy.ranks() == ranks


@pytest.mark.parametrize("last", [0, 1, 2])
def test_on_a_full_card_the_hosts_model_and_two_on_ranks_take_turns(comfy, last):
    """The host's model stands for a text encoder."""
    turns = [("one_head", []), ("wan", [comfy.parallel(2)]), ("vace", [comfy.parallel(2)])]
    graph = Graph()
    latent = graph.latent(1, 16, 3, 6, 10)
    for name, steps in turns + turns[: last + 1]:
        model = comfy.chain(graph, graph.model(name), [*steps, comfy.patch("full_card")])
        latent = graph.sample(model, graph.text(0, 7, 16), graph.text(1, 7, 16), latent, steps=1)
    for node in ("Inspect", "AskRanks"):
        graph.add(node, nonce="", after=latent)
    outputs = comfy.server.run(graph.nodes).outputs
    assert [name for name, _ in outputs["Inspect"]["seen"][0]["loaded"]] == [
        "ModelOnRanks" if last else "WAN21"
    ]
    assert sum(size > 0 for rank in outputs["AskRanks"]["bytes"] for size in rank) == (
        2 if last else 0
    )


@pytest.mark.parametrize("share", [0.5, 1.0])
def test_ranks_give_way_in_the_middle_of_a_run_and_keep_their_loras(comfy, watch, share):
    loras, seen = (comfy.lora("wan_a"), comfy.lora("wan_b")), watch()
    need_room = comfy.patch("need_room", share=share, path=str(seen.path))
    comfy.on_ranks(lambda *steps: comfy.workflow("wan", *loras, *steps, need_room))
    assert sum(before > 1e6 for before, _ in seen.calls()) >= 2
    assert all(after <= (1 - share) * before for before, after in seen.calls())


@pytest.mark.parametrize(
    ("name", "blocks"), [("minimax", "blocks"), ("ltx2", "transformer_blocks")]
)
def test_a_skipped_blocks_weights_are_never_fetched(comfy, watch, name, blocks):
    seen = watch()
    steps = (
        comfy.patch("prefetch", path=str(seen.path), blocks=blocks),
        ("DBCache", {"threshold": 9.0}),
    )
    assert comfy.scene(name, None, *steps, steps=4, cfg=1.0).report("DBCache")["skipped_steps"] == [
        2,
        3,
    ]
    assert [call["block"] for call in seen.calls()] == [0, 1, 2, 0, 1, 2, 0, 0]


def test_select_model_device_leaves_the_ranks_to_parallel_config(comfy):
    comfy.on_ranks(
        lambda *steps: comfy.workflow("wan", ("SelectModelDevice", {"device": "cpu"}), *steps)
    )


def test_comfyuis_own_split_goes_first_and_both_nodes_say_so(comfy):
    run = comfy.sample(
        "wan", ("DBCache", {"threshold": 9.0}), comfy.parallel(2), comfy.patch("split_like_comfyui")
    )
    assert run.differs_by(comfy.sample("wan")) < EXACT
    assert "MultiGPU CFG Split" in run.notices("DBCache")
    assert "MultiGPU CFG Split" in run.notices("ParallelConfig")


@pytest.mark.parametrize("device", ["default", "gpu:1"])
def test_select_vae_device_leaves_the_ranks_to_parallel_config(comfy, device):
    graph, shape = Graph(), (1, 16, 8, 6)
    vae = graph.add("SelectVAEDevice", vae=graph.vae("flux"), device=device)
    ours = {"config": comfy.config(graph, 2), "mode": "exact"}
    decoded = graph.add(
        "BlockstrideVAEDecode", samples=graph.latent(*shape, scale=1.0), vae=vae, **ours
    )
    graph.add("RigSave", value=decoded)
    spread = comfy.run(graph)
    assert spread.report("VAEDecode")["devices"] == ["cpu", "cpu"]
    assert spread.differs_by(comfy.decode("flux", shape, kind="VAEDecode")) < EXACT


def test_a_model_or_vae_assigned_to_the_cpu_is_kept_off_cards():
    cpu = torch.device("cpu")
    patcher = ModelPatcher(torch.nn.Linear(1, 1), cpu, cpu)
    hand_over(patcher, ["cpu", "cpu"])
    with pytest.raises(CannotSend, match="assigned to the CPU"):
        hand_over(patcher, ["cuda:0", "cuda:1"])
