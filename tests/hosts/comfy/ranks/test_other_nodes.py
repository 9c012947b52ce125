"""Guiders, samplers and control nodes."""

from functools import partial

import pytest

from blockstride.testbed import models
from blockstride.testbed.graph import Graph

EXACT = 1e-4
EASY_CACHE = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}


@pytest.mark.slow(unless=["CFGZeroStar", "Patch", "LazyCache"])
@pytest.mark.parametrize(
    "step",
    [
        ("CFGNorm", {"strength": 0.9}),
        ("CFGZeroStar", {}),
        ("ModelSamplingAuraFlow", {"shift": 2.0}),
        ("Patch", {"name": "halve_a_weight", "options": "{}"}),
        ("LazyCache", EASY_CACHE),
    ],
    ids=lambda step: step[0],
)
def test_guidance_and_sampling_nodes_keep_their_effect(comfy, step):
    plain = comfy.on_ranks(lambda *steps: comfy.workflow("wan", *steps, step, steps=5))
    assert plain.differs_by(comfy.sample("wan", steps=5)) > 100 * EXACT


def test_a_wrapper_around_the_transformer_runs_on_the_host(comfy):
    step = "EasyCache", EASY_CACHE
    plain = comfy.on_ranks(
        lambda *steps: comfy.workflow("wan", *steps, step, steps=5), {"ulysses": 2}
    )
    assert plain.differs_by(comfy.sample("wan", steps=5)) > 100 * EXACT


@pytest.mark.slow(unless=["DualCFGGuider", "BasicGuider"])
@pytest.mark.parametrize(
    "guider", ["DualCFGGuider", "PerpNegGuider", "BasicGuider", "DualModelGuider"]
)
def test_custom_samplers_and_guiders(comfy, guider):
    def make(*steps):
        graph = Graph()
        model, (a, b, c) = (
            comfy.chain(graph, graph.model("wan"), steps),
            [graph.text(n, 5 + n, 16) for n in range(3)],
        )
        inputs = {
            "DualCFGGuider": {"cond1": a, "cond2": b, "negative": c, "style": "regular"}
            | {"cfg_conds": 2.0, "cfg_cond2_negative": 1.5},
            "PerpNegGuider": {
                "positive": a,
                "negative": b,
                "empty_conditioning": c,
                "cfg": 2.0,
                "neg_scale": 1.0,
            },
            "BasicGuider": {"conditioning": a},
            "DualModelGuider": {
                "positive": a,
                "negative": b,
                "model_negative": graph.model("one_head"),
                "cfg": 2.0,
            },
        }[guider]
        parts = {
            "guider": graph.add(guider, model=model, **inputs),
            "noise": graph.add("RandomNoise", noise_seed=1),
            "sampler": graph.add("KSamplerSelect", sampler_name="res_multistep"),
            "sigmas": graph.add(
                "BasicScheduler", model=model, scheduler="beta", steps=4, denoise=1.0
            ),
        }
        graph.add(
            "RigSave",
            value=graph.add(
                "SamplerCustomAdvanced", latent_image=graph.latent(1, 16, 3, 6, 10), **parts
            ),
        )
        return graph

    comfy.on_ranks(make)
    assert comfy.run(make(("DBCache", {"threshold": 9.0}))).report("DBCache")["skipped_steps"] == [
        2,
        3,
    ]


@pytest.mark.long(unless=["qwen-QwenImageDiffsynthControlnet-wan"])
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "node", "vae"),
    [
        ("qwen", "QwenImageDiffsynthControlnet", "wan"),
        ("z_image", "ZImageFunControlnet", "flux"),
        ("wan_t2v", "WanUni3CControlnetApply", "wan"),
    ],
)
def test_model_patch_controlnets_run_on_the_ranks(comfy, name, node, vae):
    """The picture is not the latent's size, so the patch encodes it again, with its VAE, in the
    middle of a call.
    """

    def control(graph):
        picture = graph.add("EmptyImage", width=64, height=64, batch_size=1, color=0x40A0F0)
        span = (
            {"render_video": picture, "start_percent": 0.0, "end_percent": 1.0}
            if "Wan" in node
            else {"image": picture}
        )
        return node, {
            "model_patch": graph.add("ControlPatch", spec=name),
            "vae": graph.vae(vae),
            "strength": 1.0,
            **span,
        }

    plain = comfy.scene(name, None, control)
    assert plain.differs_by(comfy.scene(name, None)) > 100 * EXACT
    for degrees in ({"ulysses": 2}, {"cfg": 2}, {"pipeline": 2}, {"tensor": 2}):
        spread = comfy.scene(name, None, comfy.parallel(2, **degrees), control)
        assert len(spread.report("ParallelConfig")["devices"]) == 2, spread.notices(
            "ParallelConfig"
        )
        assert spread.differs_by(plain) < EXACT * max(1, plain.value.std())


def test_a_controlnet_that_borrows_the_models_layers_gets_them_with_their_lora(comfy, model_folder):
    models.qwen_controlnet(model_folder / "controlnet/qwen.safetensors", 3, 32)
    models.lora(model_folder / "loras/qwen_input.safetensors", "img_in", 96, 64)

    def sample(*steps):
        return comfy.scene("qwen", None, comfy.lora("qwen_input"), *steps, conditioning=control)

    control = partial(comfy.controlnet, name="qwen", vae="wan")
    plain = sample()
    assert plain.differs_by(comfy.scene("qwen", None, comfy.lora("qwen_input"))) > 100 * EXACT
    for degrees in ({"ulysses": 2}, {"cfg": 2}):
        spread = sample(comfy.parallel(2, **degrees))
        assert len(spread.report("ParallelConfig")["devices"]) == 2, spread.notices(
            "ParallelConfig"
        )
        assert spread.differs_by(plain) < EXACT
        assert not spread.outputs["Inspect"]["seen"][0]["wrapped"]
