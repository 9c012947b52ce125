import json

import pytest

from blockstride.testbed import models
from blockstride.testbed.miniatures import MINIATURES

EXACT = 1e-4
UNET = {
    "in_channels": 4,
    "model_channels": 32,
    "channel_mult": [1],
    "num_res_blocks": [1],
    "transformer_depth": [1],
}
UNET |= {
    "transformer_depth_middle": 1,
    "image_size": 32,
    "context_dim": 16,
    "use_spatial_transformer": True,
}
UNET |= {"legacy": False, "num_heads": 8}
# The model that each is for, and the VAE of its hint.
KINDS = {
    "flux_union": ("flux1", "flux"),
    "qwen": ("qwen", "wan"),
    "qwen_fun": ("qwen", "wan"),
    "sd3": ("sd35", "flux"),
    "sd35_x": ("sd35", "flux"),
    "sd35_y": ("sd35", "flux"),
}


def load(graph, kind):
    if kind in ("flux", "qwen_fun"):
        return graph.add("ControlNetLoader", control_net_name=f"{kind}.safetensors")
    config = UNET if kind == "unet" else MINIATURES[KINDS[kind][0]].config
    net = graph.add("NarrowControl", name=kind, config=json.dumps(config), nonce="")
    return (
        graph.add("SetUnionControlNetType", control_net=net, type="depth")
        if kind == "flux_union"
        else net
    )


def controls(comfy, *links, ranks=2, vae_ranks=0):
    """Each link is a kind, whether it is parallel, and the inputs of the node that applies it."""

    def apply(graph, positive, negative):
        for number, (kind, parallel, inputs) in enumerate(links):
            net, inputs = kind(graph) if callable(kind) else load(graph, kind), dict(inputs)
            if parallel:
                net = graph.add(
                    "BlockstrideControlNet", control_net=net, config=comfy.config(graph, ranks)
                )
            if kind in KINDS:
                inputs["vae"] = graph.vae(KINDS[kind][1])
            if vae_ranks:
                inputs["vae"] = graph.add(
                    "BlockstrideVAE", vae=inputs["vae"], config=comfy.config(graph, 2), mode="exact"
                )
            inputs = {
                "strength": 0.8,
                "start_percent": 0.0,
                "end_percent": 1.0,
                "control_net": net,
            } | inputs
            image = graph.pixels(1, 80 + 16 * number, 112)
            node, _ = graph.add(
                "ControlNetApplyAdvanced",
                positive=positive,
                negative=negative,
                image=image,
                **inputs,
            )
            positive, negative = [node, 0], [node, 1]
        return positive, negative

    return apply


def stayed(run, ranks, node="ControlNet"):
    report = run.report(node)
    return (len(report["devices"]), report["returned_bytes"], report["calls"] > 0) == (
        ranks,
        0,
        True,
    )


@pytest.mark.long(unless=["qwen", "qwen_fun"])
@pytest.mark.slow(unless=["qwen_fun"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_matches_the_plain_run_on_the_models_ranks(comfy, model_folder, kind):
    models.qwen_controlnet(model_folder / "controlnet/qwen_fun.safetensors", 3, 32)
    name = KINDS[kind][0]
    scene, lora = {"flux1": "kontext", "qwen": "edit"}.get(name, "plain"), comfy.lora(name)
    plain = comfy.scene(name, scene, lora, conditioning=controls(comfy, (kind, False, {})))
    assert plain.differs_by(comfy.scene(name, scene, lora)) > 0.01
    for ranks in (2, 3):
        spread = comfy.scene(
            name, scene, lora, comfy.parallel(ranks), conditioning=controls(comfy, (kind, True, {}))
        )
        assert stayed(spread, ranks)
        assert not spread.notices("ControlNet")
        assert spread.differs_by(plain) < EXACT


@pytest.mark.long(unless=["ulysses", "tensor"])
@pytest.mark.slow(unless=["ulysses"])
@pytest.mark.parametrize("axis", ["ulysses", "ring", "tensor", "pipeline", "data", "cfg"])
def test_under_every_axis_each_rank_does_half_of_the_controlnets_work(comfy, watch, axis):
    def sample(log, parallel, *steps):
        def net(graph):
            return log.on(
                graph, graph.add("NarrowControl", name="flux", config=config, nonce=str(log.path))
            )

        return comfy.sample(
            "flux", *steps, shape=(2, 16, 10, 14), conditioning=controls(comfy, (net, parallel, {}))
        )

    whole, seen, config = watch(), watch(), json.dumps(MINIATURES["flux1"].config)
    plain, spread = sample(whole, False), sample(seen, True, comfy.parallel(2, **{axis: 2}))
    assert stayed(spread, 2)
    assert spread.differs_by(plain) < EXACT
    assert comfy.server.process.pid not in seen.by_process()
    assert [
        0.45 < work / whole.by_process().total() < 0.65 for work in seen.by_process().values()
    ] == [True] * 2


@pytest.mark.slow(unless=["parallel1"])
@pytest.mark.parametrize("parallel", [(True, True), (False, True), (True, False)])
def test_a_chain_keeps_its_strengths_and_spans(comfy, parallel):
    def chain(first, second):
        late = {"strength": 0.5, "start_percent": 0.3}
        return controls(comfy, ("flux", first, {"end_percent": 0.6}), ("flux", second, late))

    plain = comfy.sample("flux", conditioning=chain(False, False), steps=5)
    spread = comfy.sample("flux", comfy.parallel(2), conditioning=chain(*parallel), steps=5)
    assert spread.differs_by(plain) < EXACT
    assert 0 < spread.report("ControlNet")["calls"] < spread.report("ParallelConfig")["calls"]
    assert stayed(spread, 2) == parallel[1]
    assert parallel[1] or "another node reads them" in spread.notices("ControlNet")


@pytest.mark.slow
def test_it_works_with_a_cache_and_with_bands(comfy):
    for steps in (
        [("DBCache", {"threshold": 9.0}), comfy.parallel(2)],
        [comfy.parallel(2, pipeline=2, bands=2)],
    ):
        host, ranks = (
            comfy.sample(
                "flux", *steps, conditioning=controls(comfy, ("flux", parallel, {})), steps=4
            )
            for parallel in (False, True)
        )
        assert stayed(ranks, 2)
        assert ranks.differs_by(host) < EXACT


def test_beside_a_model_in_comfyuis_process_it_uses_its_own_config_and_says_what_that_costs(comfy):
    plain, spread, alone = (
        comfy.sample("flux", conditioning=controls(comfy, ("flux", bool(ranks), {}), ranks=ranks))
        for ranks in (0, 3, 1)
    )
    assert len(spread.report("ControlNet")["devices"]) == 3
    assert "Add Parallel Config" in spread.notices("ControlNet")
    assert alone.report("ControlNet")["devices"] == []
    assert max(spread.differs_by(plain), alone.differs_by(plain)) < EXACT


def test_it_follows_a_model_that_has_to_leave_the_ranks(comfy):
    patch = comfy.patch("hold_a_socket")
    plain = comfy.sample("flux", patch, conditioning=controls(comfy, ("flux", False, {})))
    ours = comfy.sample(
        "flux", patch, comfy.parallel(2), conditioning=controls(comfy, ("flux", True, {}))
    )
    assert ours.report("ParallelConfig")["devices"] == []
    assert ours.differs_by(plain) < EXACT


def test_a_unets_controlnet_goes_with_its_conditioning(comfy):
    plain = comfy.sample("SmallUNet", conditioning=controls(comfy, ("unet", False, {})))
    spread = comfy.sample(
        "SmallUNet", comfy.parallel(2, cfg=2), conditioning=controls(comfy, ("unet", True, {}))
    )
    assert stayed(spread, 2)
    assert spread.differs_by(plain) < EXACT < plain.differs_by(comfy.sample("SmallUNet"))


def test_a_parallel_vae_encodes_the_hint_in_the_middle_of_a_run(comfy):
    plain = comfy.scene(
        "flux1",
        "plain",
        comfy.lora("flux1"),
        conditioning=controls(comfy, ("flux_union", False, {})),
    )
    control = controls(comfy, ("flux_union", True, {}), vae_ranks=2)
    spread = comfy.scene(
        "flux1", "plain", comfy.lora("flux1"), comfy.parallel(2, cfg=2), conditioning=control
    )
    assert len(spread.report("VAE")["devices"]) == 2
    assert spread.differs_by(plain) < EXACT


@pytest.mark.parametrize("what", ["eps", "numbers"])
def test_an_edit_of_the_loaded_controlnet_reaches_ranks_that_have_it_already(comfy, what):
    def own(graph):
        return graph.add("NarrowControl", name="unet", config=json.dumps(UNET), nonce=what)

    def edited(graph):
        return graph.add("Edit", value=own(graph), what=what)

    ranks = comfy.parallel(2, cfg=2)
    before = comfy.sample("SmallUNet", ranks, conditioning=controls(comfy, (own, True, {})))
    spread = comfy.sample("SmallUNet", ranks, conditioning=controls(comfy, (edited, True, {})))
    plain = comfy.sample("SmallUNet", conditioning=controls(comfy, (edited, False, {})))
    assert stayed(spread, 2)
    assert spread.differs_by(plain) < EXACT < spread.differs_by(before) / 10
