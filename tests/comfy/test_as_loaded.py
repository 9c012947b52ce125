"""Precisions, loaders, LoRAs, guiders and memory."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file

from blockstride.dev import ROOT
from blockstride.rig import models
from blockstride.rig.graph import Graph

EXACT = 1e-4
WAN = {"dim": 256, "num_heads": 2, "ffn_dim": 256, "num_layers": 3, "text_dim": 16}
FORMATS = {
    "fp8": ("float8_e4m3fn", {}),
    "fp8_e5m2": ("float8_e5m2", {}),
    "mxfp8": ("mxfp8", {}),
    "nvfp4": ("nvfp4", {}),
    "int8": ("int8_tensorwise", {}),
    "int8_convrot": ("int8_tensorwise", {"per_channel": True, "convrot": True}),
    "w4a4": ("convrot_w4a4", {}),
}


def lora(name="wan_a", strength=1.0, kind="LoraLoaderModelOnly"):
    return kind, {"lora_name": f"{name}.safetensors", "strength_model": strength}


def on_ranks(comfy, make, *degrees):
    """`make(*steps)` builds a workflow. Returns its plain run, once ranks have matched it."""
    plain = comfy.run(make())
    for one in degrees or ({"ulysses": 2}, {"cfg": 2}):
        spread = comfy.run(make(comfy.parallel(2, **one)))
        assert len(spread.report("ParallelConfig")["devices"]) == 2, spread.notices("ParallelConfig")
        assert spread.differs_by(plain) < EXACT
    return plain


def with_loader(graph, kind, **inputs):
    graph.nodes["UNETLoader"] = {"class_type": kind, "inputs": inputs}
    return graph


@pytest.fixture(scope="module")
def files(model_folder):
    folder = model_folder / "diffusion_models"
    models.wan(folder / "wide.safetensors", **WAN)
    models.lora(model_folder / "loras/wide.safetensors", "blocks.1.ffn.0", 256, 256)
    for name, (format, options) in FORMATS.items():
        models.quantised(folder / "wide.safetensors", folder / f"{name}.safetensors", format, **options)
    weights = load_file(folder / "flux.safetensors")
    models.save(folder / "flux_other.safetensors", {name: value.flip(0) for name, value in weights.items()})
    vae = {f"vae.{name}": value for name, value in load_file(model_folder / "vae/flux.safetensors").items()}
    both = vae | {f"model.diffusion_model.{name}": value for name, value in weights.items()}
    models.save(model_folder / "checkpoints/flux.safetensors", both)
    return folder


def assert_within_own_noise(comfy, make, noise):
    """Rounding grows through coarse layers, so the yardstick is what a rounding-sized nudge does to the plain run."""
    plain, nudged = comfy.run(make()), make(comfy.patch("nudge", size=noise))
    spread = comfy.run(make(comfy.parallel(2)))
    assert spread.report("ParallelConfig")["ulysses"] == 2
    assert spread.differs_by(plain) <= max(EXACT, 3 * comfy.run(nudged).differs_by(plain))
    cached = [comfy.run(make(("DBCache", {"threshold": threshold}))) for threshold in (0.0, 9.0)]
    assert torch.equal(cached[0].value, plain.value)
    assert cached[1].report("DBCache")["skipped_steps"] == [2]
    assert cached[1].value.isfinite().all()
    return plain


@pytest.mark.parametrize(
    ("stored", "computed"),
    [("float16", "fp16"), ("bfloat16", "bf16"), ("float8_e4m3fn", "bf16"), ("float8_e5m2", "fp32")],
)
def test_half_and_plain_fp8_weights(comfy, stored, computed):
    def make(*steps):
        graph = comfy.workflow("wan", lora(), *steps, ("ModelComputeDtype", {"dtype": computed}))
        return with_loader(graph, "LoadAs", name="wan", dtype=stored)

    plain = assert_within_own_noise(comfy, make, {"fp16": 1e-3, "bf16": 8e-3, "fp32": 1e-6}[computed])
    assert plain.differs_by(comfy.sample("wan", lora())) > 10 * EXACT


@pytest.mark.parametrize("name", FORMATS)
def test_quantised_weights(comfy, files, name):
    def make(*steps):
        return comfy.workflow(name, lora("wide"), comfy.patch("multiply_quantised"), *steps)

    plain = assert_within_own_noise(comfy, make, 1e-6)
    assert plain.differs_by(comfy.sample("wide", lora("wide"))) > 10 * EXACT


def test_nvfp4_layers_scale_their_input_by_all_ranks_rows(comfy, files, watch):
    def first_scales(*steps):
        seen = watch()
        comfy.sample("nvfp4", comfy.patch("multiply_quantised", path=str(seen.path)), *steps, steps=1)
        return list({call["pid"]: call["scale"] for call in reversed(seen.calls())}.values())

    (plain,) = first_scales()
    assert plain > 0
    assert first_scales(comfy.parallel(3)) == pytest.approx([plain] * 3, rel=1e-5)


@pytest.mark.parametrize("name", ["wan", "fp8", "int8"])
def test_a_model_with_no_recipe_reaches_the_ranks(comfy, files, name):
    steps = lora("wan_a" if name == "wan" else "wide"), comfy.parallel(2)
    from_file, graph = comfy.sample(name, *steps), comfy.workflow(name, comfy.patch("forget_the_recipe"), *steps)
    sent = comfy.run(with_loader(graph, "LoadAs", name=name, dtype="float32"))  # a model that no rank has yet
    assert sent.report("ParallelConfig")["devices"] == ["cpu", "cpu"], sent.notices("ParallelConfig")
    assert torch.equal(sent.value, from_file.value)


@pytest.mark.parametrize(
    ("steps", "shared"), [((), "flux_other.safetensors"), (("forget_the_recipe",), "blockstride-")]
)
def test_ranks_share_the_pages_of_their_weights(comfy, files, steps, shared):
    graph = comfy.workflow("flux", *map(comfy.patch, steps), comfy.parallel(2))
    comfy.run(with_loader(graph, "LoadAs", name="flux_other", dtype="float" if steps else "float32"))
    size = (files / "flux_other.safetensors").stat().st_size
    mapped = [sum(m.rss - m.anonymous for m in rank.memory_maps() if shared in m.path) for rank in comfy.ranks()]
    assert sum(pages > 0.9 * size for pages in mapped) >= 2


def test_a_merge_reaches_the_ranks(comfy, files):
    def make(*steps):
        graph = comfy.workflow("flux", *steps)
        merged = {"model1": graph.model("flux"), "model2": graph.model("flux_other"), "ratio": 0.7}
        return with_loader(graph, "ModelMergeSimple", **merged)

    assert on_ranks(comfy, make).differs_by(comfy.sample("flux")) > 100 * EXACT


def test_an_all_in_one_checkpoint_samples_and_decodes_on_ranks(comfy, files):
    def make(*steps):
        graph = with_loader(comfy.workflow("flux", *steps), "CheckpointLoaderSimple", ckpt_name="flux.safetensors")
        config = {"config": ["BlockstrideParallelConfig", 1]} if steps else {}
        kind = "BlockstrideVAEDecode" if steps else "VAEDecode"
        graph.nodes["RigSave"]["inputs"]["value"] = graph.add(
            kind, samples=["KSampler", 0], vae=["UNETLoader", 2], **config
        )
        return graph

    on_ranks(comfy, make)
    assert comfy.run(make(comfy.parallel(2))).report("VAEDecode")["devices"] == ["cpu", "cpu"]


def test_stacked_and_bypass_loras_change_strength_without_the_file(comfy, model_folder):
    path = model_folder / "diffusion_models/wan.safetensors"
    on_ranks(comfy, lambda *steps: comfy.workflow("wan", *steps))
    saved, plains = path.with_suffix(".kept"), []
    os.rename(path, saved)
    path.touch()  # the loaders list it, but nothing could read it
    try:
        for first, second in ((1.0, 1.0), (1.0, -0.5), (0.3, -0.5)):
            loras = lora("wan_a", first), lora("wan_b", second, "LoraLoaderBypassModelOnly"), lora("wan_b", 0.2)
            plains.append(
                on_ranks(comfy, lambda *steps, loras=loras: comfy.workflow("wan", loras[0], *steps, *loras[1:]))
            )
        on_ranks(comfy, lambda *steps: comfy.workflow("wan", *steps))
    finally:
        os.replace(saved, path)
    assert min(plains[0].differs_by(plains[1]), plains[1].differs_by(plains[2])) > 100 * EXACT


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_hook_lora_acts_on_its_own_conditioning_and_schedule(comfy, scheduled):
    def hooked(graph, positive, negative):
        hooks = graph.add("CreateHookLoraModelOnly", **lora()[1])
        if scheduled:
            first = graph.add("CreateHookKeyframe", strength_mult=1.0, start_percent=0.0)
            frames = graph.add("CreateHookKeyframe", strength_mult=-1.0, start_percent=0.3, prev_hook_kf=first)
            hooks = graph.add("SetHookKeyframes", hooks=hooks, hook_kf=frames)
        settings = {"strength": 1.0, "set_cond_area": "default", "hooks": hooks}
        return graph.add("ConditioningSetProperties", cond_NEW=positive, **settings), negative

    plain = on_ranks(comfy, lambda *steps: comfy.workflow("wan", *steps, conditioning=hooked))
    assert plain.differs_by(on_ranks(comfy, lambda *steps: comfy.workflow("wan", *steps))) > 100 * EXACT


EASY_CACHE = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}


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
    plain = on_ranks(comfy, lambda *steps: comfy.workflow("wan", *steps, step, steps=5))
    assert plain.differs_by(comfy.sample("wan", steps=5)) > 100 * EXACT


def test_a_wrapper_around_the_transformer_runs_on_the_host(comfy):
    step = "EasyCache", EASY_CACHE
    plain = on_ranks(comfy, lambda *steps: comfy.workflow("wan", *steps, step, steps=5), {"ulysses": 2})
    assert plain.differs_by(comfy.sample("wan", steps=5)) > 100 * EXACT


@pytest.mark.parametrize("guider", ["DualCFGGuider", "PerpNegGuider", "BasicGuider", "DualModelGuider"])
def test_custom_samplers_and_guiders(comfy, guider):
    def make(*steps):
        graph = Graph()
        model, (a, b, c) = comfy.chain(graph, graph.model("wan"), steps), [graph.text(n, 5 + n, 16) for n in range(3)]
        inputs = {
            "DualCFGGuider": {"cond1": a, "cond2": b, "negative": c, "cfg_conds": 2.0, "cfg_cond2_negative": 1.5, "style": "regular"},
            "PerpNegGuider": {"positive": a, "negative": b, "empty_conditioning": c, "cfg": 2.0, "neg_scale": 1.0},
            "BasicGuider": {"conditioning": a},
            "DualModelGuider": {"positive": a, "negative": b, "model_negative": graph.model("one_head"), "cfg": 2.0},
        }[guider]  # fmt: skip
        parts = {
            "guider": graph.add(guider, model=model, **inputs),
            "noise": graph.add("RandomNoise", noise_seed=1),
            "sampler": graph.add("KSamplerSelect", sampler_name="res_multistep"),
            "sigmas": graph.add("BasicScheduler", model=model, scheduler="beta", steps=4, denoise=1.0),
        }
        graph.add(
            "RigSave", value=graph.add("SamplerCustomAdvanced", latent_image=graph.latent(1, 16, 3, 6, 10), **parts)
        )
        return graph

    on_ranks(comfy, make)
    assert comfy.run(make(("DBCache", {"threshold": 9.0}))).report("DBCache")["skipped_steps"] == [2, 3]


@pytest.mark.parametrize(
    ("name", "node", "vae"),
    [
        ("qwen", "QwenImageDiffsynthControlnet", "wan"),
        ("z_image", "ZImageFunControlnet", "flux"),
        ("wan_t2v", "WanUni3CControlnetApply", "wan"),
    ],
)
def test_model_patch_controlnets_run_on_the_ranks(comfy, name, node, vae):
    """The picture is not the latent's size, so the patch encodes it again, with its VAE, in the middle of a call."""

    def control(graph):
        picture = graph.add("EmptyImage", width=64, height=64, batch_size=1, color=0x40A0F0)
        span = (
            {"render_video": picture, "start_percent": 0.0, "end_percent": 1.0} if "Wan" in node else {"image": picture}
        )
        return node, {
            "model_patch": graph.add("ControlPatch", family=name),
            "vae": graph.vae(vae),
            "strength": 1.0,
            **span,
        }

    plain = comfy.scene(name, None, control)
    assert plain.differs_by(comfy.scene(name, None)) > 100 * EXACT
    for degrees in ({"ulysses": 2}, {"cfg": 2}):
        spread = comfy.scene(name, None, comfy.parallel(2, **degrees), control)
        assert len(spread.report("ParallelConfig")["devices"]) == 2, spread.notices("ParallelConfig")
        assert spread.differs_by(plain) < EXACT * max(1, plain.value.std())


def test_two_experts_share_one_pool(comfy):
    def make(*steps):
        graph = Graph()
        latent, texts = (
            graph.latent(1, 16, 3, 6, 10),
            {"positive": graph.text(0, 7, 16), "negative": graph.text(1, 7, 16)},
        )
        for start, name in ((0, "wan"), (3, "one_head")):
            span = {"start_at_step": start, "end_at_step": start + 3, "steps": 6, "noise_seed": 1, "cfg": 2.0}
            span |= {"add_noise": "disable" if start else "enable", "return_with_leftover_noise": "enable"}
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
    on_ranks(comfy, make)
    assert comfy.run(make(comfy.parallel(2))).report("ParallelConfig2")["devices"] == ["cpu", "cpu"]
    assert comfy.ranks() == ranks


@pytest.mark.parametrize("share", [0.5, 1.0])
def test_ranks_give_way_in_the_middle_of_a_run_and_keep_their_loras(comfy, share):
    loras = lora("wan_a"), lora("wan_b")
    on_ranks(comfy, lambda *steps: comfy.workflow("wan", *loras, *steps, comfy.patch("need_room", share=share)))


@pytest.mark.parametrize(("name", "blocks"), [("minimax", "blocks"), ("ltx2", "transformer_blocks")])
def test_a_skipped_blocks_weights_are_never_fetched(comfy, watch, name, blocks):
    seen = watch()
    steps = comfy.patch("prefetch", path=str(seen.path), blocks=blocks), ("DBCache", {"threshold": 9.0})
    assert comfy.scene(name, None, *steps, steps=4, cfg=1.0).report("DBCache")["skipped_steps"] == [2, 3]
    assert [call["block"] for call in seen.calls()] == [0, 1, 2, 0, 1, 2, 0, 0]


def test_select_model_device_leaves_the_ranks_to_parallel_config(comfy):
    on_ranks(comfy, lambda *steps: comfy.workflow("wan", ("SelectModelDevice", {"device": "cpu"}), *steps))


def test_comfyuis_own_split_goes_first_and_both_nodes_say_so(comfy):
    run = comfy.sample("wan", ("DBCache", {"threshold": 9.0}), comfy.parallel(2), comfy.patch("split_like_comfyui"))
    assert run.differs_by(comfy.sample("wan")) < EXACT
    assert "MultiGPU CFG Split" in run.notices("DBCache")
    assert "MultiGPU CFG Split" in run.notices("ParallelConfig")


def test_a_unet_gets_cfg_parallel_and_a_notice_from_the_cache(comfy):
    run = comfy.sample("SmallUNet", ("DBCache", {"threshold": 9.0}), comfy.parallel(3))
    assert run.differs_by(comfy.sample("SmallUNet")) < EXACT * run.value.std()
    assert [run.report("ParallelConfig")[key] for key in ("cfg", "calls", "rounds")] == [2, 6, 3]
    assert "UNet" in run.notices("DBCache")
    assert "only one" in comfy.sample("SmallUNet", comfy.parallel(2), cfg=1.0).notices("ParallelConfig")


def test_a_block_that_has_outgrown_its_record_gets_a_notice_and_the_right_picture(comfy):
    steps = comfy.patch("change_the_class", new_argument=True), comfy.parallel(2), ("DBCache", {"threshold": 0.0})
    run = comfy.sample("wan", *steps)
    assert run.differs_by(comfy.sample("wan")) < EXACT
    assert run.report("ParallelConfig")["ulysses"] == 1
    assert "new argument per_token_gate" in run.notices("ParallelConfig")


def documented_record():
    return json.loads((ROOT / "docs/families.md").read_text().split("blockstride_family = ")[1].split("```")[0])


def test_another_pack_can_add_a_record(comfy, watch):
    seen, plain = watch(), comfy.scene("kandinsky", None)
    steps = comfy.patch("change_the_class", record=documented_record()), comfy.parallel(3)
    spread = comfy.scene("kandinsky", None, *steps, seen.layer("visual_transformer_blocks.2.feed_forward.in_layer"))
    assert spread.report("ParallelConfig")["ulysses"] == 3, spread.notices("ParallelConfig")
    assert spread.differs_by(plain) < EXACT
    assert len({call["pid"] for call in seen.calls()}) == 3


@pytest.mark.parametrize(
    ("change", "notice"),
    [
        ({"blocks": "gone"}, "no longer fits"),
        ({"role": "odd"}, "not a valid record"),
        ({"attention": {"feed_forward": "heads"}}, "own process"),
    ],
)
def test_a_wrong_record_gets_a_notice_and_the_right_picture(comfy, change, notice):
    record = documented_record()
    record["stages"][0] |= change
    run = comfy.scene("kandinsky", None, comfy.patch("change_the_class", record=record), comfy.parallel(2))
    assert run.differs_by(comfy.scene("kandinsky", None)) < EXACT
    assert notice in run.notices("ParallelConfig")
