"""Precisions, loaders and LoRAs."""

import os
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from blockstride.demo.server import Failed
from blockstride.testbed import models
from blockstride.testbed.miniatures import MINIATURES

EXACT = 1e-4
WAN = {"dim": 256, "num_heads": 2, "ffn_dim": 256, "num_layers": 3, "text_dim": 16}
SPLIT_WEIGHTS = {"tensor": 2}, {"pipeline": 2}
FORMATS = {
    "fp8": ("float8_e4m3fn", {}),
    "fp8_e5m2": ("float8_e5m2", {}),
    "mxfp8": ("mxfp8", {}),
    "nvfp4": ("nvfp4", {}),
    "int8": ("int8_tensorwise", {}),
    "int8_convrot": ("int8_tensorwise", {"per_channel": True, "convrot": True}),
    "w4a4": ("convrot_w4a4", {}),
}


def with_loader(graph, kind, **inputs):
    graph.nodes["UNETLoader"] = {"class_type": kind, "inputs": inputs}
    return graph


@pytest.fixture(scope="module")
def files(model_folder):
    folder = model_folder / "diffusion_models"
    models.wan(folder / "wide.safetensors", **WAN)
    models.lora(model_folder / "loras/wide.safetensors", "blocks.1.ffn.0", 256, 256)
    for name, (format, options) in FORMATS.items():
        models.quantised(
            folder / "wide.safetensors", folder / f"{name}.safetensors", format, **options
        )
    weights = load_file(folder / "flux.safetensors")
    models.save(
        folder / "flux_other.safetensors", {name: value.flip(0) for name, value in weights.items()}
    )
    vae = {
        f"vae.{name}": value
        for name, value in load_file(model_folder / "vae/flux.safetensors").items()
    }
    both = vae | {f"model.diffusion_model.{name}": value for name, value in weights.items()}
    models.save(model_folder / "checkpoints/flux.safetensors", both)
    return folder


def assert_within_own_noise(comfy, make, noise):
    """Rounding grows through coarse layers, so the yardstick is what a rounding-sized nudge does to
    the plain run.
    """
    plain, nudged = comfy.run(make()), make(comfy.patch("nudge", size=noise))
    spread = comfy.run(make(comfy.parallel(2)))
    assert spread.report("ParallelConfig")["ulysses"] == 2
    assert spread.differs_by(plain) <= max(EXACT, 3 * comfy.run(nudged).differs_by(plain))
    cached = [comfy.run(make(("DBCache", {"threshold": threshold}))) for threshold in (0.0, 9.0)]
    assert torch.equal(cached[0].value, plain.value)
    assert cached[1].report("DBCache")["skipped_steps"] == [2]
    assert cached[1].value.isfinite().all()
    return plain


@pytest.mark.long(unless=["bfloat16-bf16", "float8_e4m3fn-bf16", "float8_e5m2-fp32"])
@pytest.mark.slow(unless=["bfloat16-bf16", "float8_e5m2-fp32"])
@pytest.mark.parametrize(
    ("stored", "computed"),
    [("float16", "fp16"), ("bfloat16", "bf16"), ("float8_e4m3fn", "bf16"), ("float8_e5m2", "fp32")],
)
def test_half_and_plain_fp8_weights(comfy, stored, computed):
    def make(*steps):
        graph = comfy.workflow(
            "wan", comfy.lora(), *steps, ("ModelComputeDtype", {"dtype": computed})
        )
        return with_loader(graph, "LoadAs", name="wan", dtype=stored)

    plain = assert_within_own_noise(
        comfy, make, {"fp16": 1e-3, "bf16": 8e-3, "fp32": 1e-6}[computed]
    )
    assert plain.differs_by(comfy.sample("wan", comfy.lora())) > 10 * EXACT


@pytest.mark.long(unless=["fp8", "fp8_e5m2", "w4a4"])
@pytest.mark.slow(unless=["fp8"])
@pytest.mark.parametrize("name", FORMATS)
def test_quantised_weights(comfy, files, name):
    def make(*steps):
        return comfy.workflow(name, comfy.lora("wide"), comfy.patch("multiply_quantised"), *steps)

    plain = assert_within_own_noise(comfy, make, 1e-6)
    assert plain.differs_by(comfy.sample("wide", comfy.lora("wide"))) > 10 * EXACT


@pytest.mark.slow
def test_nvfp4_layers_scale_their_input_by_all_ranks_rows(comfy, files, watch):
    def first_scales(*steps):
        seen = watch()
        comfy.sample(
            "nvfp4", comfy.patch("multiply_quantised", path=str(seen.path)), *steps, steps=1
        )
        return list({call["pid"]: call["scale"] for call in reversed(seen.calls())}.values())

    (plain,) = first_scales()
    assert plain > 0
    assert first_scales(comfy.parallel(3)) == pytest.approx([plain] * 3, rel=1e-5)


@pytest.mark.slow(unless=["wan", "fp8"])
@pytest.mark.parametrize("name", ["wan", "fp8", "int8"])
def test_a_model_with_no_recipe_reaches_the_ranks(comfy, files, name):
    steps = comfy.lora("wan_a" if name == "wan" else "wide"), comfy.parallel(2)
    from_file, graph = (
        comfy.sample(name, *steps),
        comfy.workflow(name, comfy.patch("forget_the_recipe"), *steps),
    )
    sent = comfy.run(
        with_loader(graph, "LoadAs", name=name, dtype="float32")
    )  # a model that no rank has yet
    assert sent.report("ParallelConfig")["devices"] == ["cpu", "cpu"], sent.notices(
        "ParallelConfig"
    )
    assert torch.equal(sent.value, from_file.value)


@pytest.mark.parametrize(
    ("steps", "shared"), [((), "flux_other.safetensors"), (("forget_the_recipe",), "blockstride-")]
)
def test_ranks_share_the_pages_of_their_weights(comfy, files, steps, shared):
    graph = comfy.workflow("flux", *map(comfy.patch, steps), comfy.parallel(2))
    comfy.run(
        with_loader(graph, "LoadAs", name="flux_other", dtype="float" if steps else "float32")
    )
    size = (files / "flux_other.safetensors").stat().st_size
    mapped = [
        sum(m.rss - m.anonymous for m in rank.memory_maps() if shared in m.path)
        for rank in comfy.ranks()
    ]
    assert sum(pages > 0.9 * size for pages in mapped) >= 2


def test_a_merge_reaches_the_ranks(comfy, files):
    def make(*steps):
        graph = comfy.workflow("flux", *steps)
        merged = {"model1": graph.model("flux"), "model2": graph.model("flux_other"), "ratio": 0.7}
        return with_loader(graph, "ModelMergeSimple", **merged)

    assert (
        comfy.on_ranks(make, {"ulysses": 2}, *SPLIT_WEIGHTS).differs_by(comfy.sample("flux"))
        > 100 * EXACT
    )


def test_an_all_in_one_checkpoint_samples_and_decodes_on_ranks(comfy, files):
    def make(*steps):
        graph = with_loader(
            comfy.workflow("flux", *steps), "CheckpointLoaderSimple", ckpt_name="flux.safetensors"
        )
        config = {"config": ["BlockstrideParallelConfig", 1], "mode": "exact"} if steps else {}
        kind = "BlockstrideVAEDecode" if steps else "VAEDecode"
        graph.nodes["RigSave"]["inputs"]["value"] = graph.add(
            kind, samples=["KSampler", 0], vae=["UNETLoader", 2], **config
        )
        return graph

    comfy.on_ranks(make)
    assert comfy.run(make(comfy.parallel(2))).report("VAEDecode")["devices"] == ["cpu", "cpu"]


@pytest.mark.slow
def test_stacked_and_bypass_loras_change_strength_without_the_file(comfy, model_folder):
    path = model_folder / "diffusion_models/wan.safetensors"
    comfy.on_ranks(lambda *steps: comfy.workflow("wan", *steps))
    saved, plains = path.with_suffix(".kept"), []
    os.rename(path, saved)
    path.touch()  # the loaders list it, but nothing could read it
    try:
        for first, second in ((1.0, 1.0), (1.0, -0.5), (0.3, -0.5)):
            loras = (
                comfy.lora("wan_a", first),
                comfy.lora("wan_b", second, "LoraLoaderBypassModelOnly"),
                comfy.lora("wan_b", 0.2),
            )
            plains.append(
                comfy.on_ranks(
                    lambda *steps, loras=loras: comfy.workflow("wan", loras[0], *steps, *loras[1:])
                )
            )
        comfy.on_ranks(lambda *steps: comfy.workflow("wan", *steps))
    finally:
        os.replace(saved, path)
    assert min(plains[0].differs_by(plains[1]), plains[1].differs_by(plains[2])) > 100 * EXACT


@pytest.mark.slow(unless=["True"])
@pytest.mark.parametrize("scheduled", [False, True])
def test_a_hook_lora_acts_on_its_own_conditioning_and_schedule(comfy, scheduled):
    def hooked(graph, positive, negative):
        hooks = graph.add("CreateHookLoraModelOnly", **comfy.lora()[1])
        if scheduled:
            first = graph.add("CreateHookKeyframe", strength_mult=1.0, start_percent=0.0)
            frames = graph.add(
                "CreateHookKeyframe", strength_mult=-1.0, start_percent=0.3, prev_hook_kf=first
            )
            hooks = graph.add("SetHookKeyframes", hooks=hooks, hook_kf=frames)
        settings = {"strength": 1.0, "set_cond_area": "default", "hooks": hooks}
        return graph.add("ConditioningSetProperties", cond_NEW=positive, **settings), negative

    degrees = {"ulysses": 2}, {"cfg": 2}, *SPLIT_WEIGHTS
    plain = comfy.on_ranks(
        lambda *steps: comfy.workflow("wan", *steps, conditioning=hooked), *degrees
    )
    assert (
        plain.differs_by(comfy.on_ranks(lambda *steps: comfy.workflow("wan", *steps))) > 100 * EXACT
    )


@pytest.mark.slow(unless=["lokr"])
@pytest.mark.parametrize("kind", ["lokr", "diff", "stretch"])
def test_tensor_parallel_slices_weight_patches(comfy, kind):
    plain = comfy.on_ranks(
        lambda *steps: comfy.workflow("flux", comfy.patch("adapt", kind=kind), *steps),
        *SPLIT_WEIGHTS,
    )
    assert plain.differs_by(comfy.sample("flux")) > 100 * EXACT


@pytest.mark.slow(
    unless=[
        "steps0-float32-{'pipeline': 2}",
        "steps1-float16-{'pipeline': 2}",
        "steps2-float32-{'tensor': 2}",
    ]
)
@pytest.mark.parametrize("degrees", SPLIT_WEIGHTS, ids=str)
@pytest.mark.parametrize(
    ("steps", "dtype"), [((), "float32"), ((), "float16"), (("forget_the_recipe",), "float32")]
)
def test_a_rank_holds_only_its_share_of_the_weights(comfy, files, degrees, steps, dtype):
    def run(*more):
        graph = comfy.workflow(
            "wide", *map(comfy.patch, steps), ("ModelComputeDtype", {"dtype": "fp32"}), *more
        )
        return comfy.run(with_loader(graph, "LoadAs", name="wide", dtype=dtype))

    whole, split = run(comfy.parallel(2)), run(comfy.parallel(2, **degrees))
    assert split.differs_by(run()) < EXACT
    (size, _), shares = (one.report("ParallelConfig")["weight_bytes"] for one in (whole, split))
    assert size < sum(shares) < 1.25 * size
    assert max(shares) < 0.75 * size


@pytest.mark.slow(unless=["mxfp8", "nvfp4", "w4a4"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_pipeline_takes_any_format_and_tensor_says_which_it_cannot(comfy, files, name):
    steps = comfy.lora("wide"), comfy.patch("multiply_quantised")
    assert torch.equal(
        *(comfy.sample(name, *steps, *more).value for more in ([], [comfy.parallel(3, pipeline=3)]))
    )
    if name.startswith("fp8"):
        comfy.on_ranks(lambda *steps: comfy.workflow(name, *steps), {"tensor": 2})
    elif not name.startswith("int8"):
        with pytest.raises(
            Failed,
            match=f"BlockstrideParallelConfig: .* weights are {FORMATS[name][0]}.* pipeline to 2",
        ):
            comfy.sample(name, comfy.parallel(2, tensor=2))


@pytest.mark.parametrize("name", ["fp8", "wide"])
def test_a_lora_on_sliced_fp8_weights_is_as_near_to_full_precision_as_on_whole_ones(
    comfy, files, name
):
    def run(*steps):
        graph = comfy.workflow(name, comfy.lora("wide", 3.0), *steps)
        return comfy.run(
            graph
            if name == "fp8"
            else with_loader(graph, "LoadAs", name=name, dtype="float8_e4m3fn")
        )

    true, sliced = comfy.sample("wide", comfy.lora("wide", 3.0)), run(comfy.parallel(2, tensor=2))
    assert sliced.report("ParallelConfig")["tensor"] == 2
    assert sliced.error(true) < 1.2 * run().error(true) < comfy.sample("wide").error(true)


@pytest.mark.long(unless=["int8-16", "int8_convrot-8"])
@pytest.mark.slow(unless=["int8_convrot-8"])
@pytest.mark.parametrize(
    ("name", "heads"), [("int8", 16), ("int8_convrot", 24), ("int8_convrot", 8)]
)
def test_tensor_slices_int8_with_a_lora_and_is_as_near_to_full_precision(
    comfy, model_folder, name, heads
):
    """H3's MLP never calls its closing layer.

    24 heads are three groups of ConvRot, and 8 only one.
    """
    wide = {"hidden_size": 256, "num_attention_heads": heads, "ffn_hidden_size": 1024}
    spec = replace(
        MINIATURES["minimax"], config=MINIATURES["minimax"].config | wide, layer="blocks.1.mlp.fc2"
    )
    full, folder = f"h3_{heads}", model_folder / "diffusion_models"
    models.miniature(model_folder, full, spec)
    (format, options), file = FORMATS[name], folder / f"{full}_int8.safetensors"
    models.quantised(folder / f"{full}.safetensors", file, format, **options)

    def run(model, *steps):
        return comfy.scene(
            model, None, *steps, comfy.patch("multiply_quantised"), spec=spec, cfg=1.0
        )

    lora, tensor = comfy.lora(full, 3.0), comfy.parallel(2, tensor=2)
    true, plain, sliced = run(full, lora), run(file.stem, lora), run(file.stem, lora, tensor)
    report = sliced.report("ParallelConfig")
    assert (report["tensor"], report["splits"]["replicated"]) == (2, 0)
    assert 0 < sliced.error(true) < 1.2 * plain.error(true) < run(full).error(true) / 3
    if heads == 16:  # this patch needs all heads, so each layer takes and gives its whole width
        across = comfy.patch("across_heads")
        assert run(file.stem, across, tensor).error(run(file.stem, across)) < 2 * plain.error(true)
