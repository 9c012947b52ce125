import copy
import inspect
import os
import subprocess
import sys
import textwrap
from itertools import pairwise

import accelerate
import diffusers
import pytest
import torch
from peft import LoraConfig

import blockstride
from blockstride.dev import ROOT, link
from blockstride.hosts.diffusers.ranks import POOL
from blockstride.testbed.pipelines import MINIATURES, WIDTH, noise, randomised

WAN, FLUX = MINIATURES["wan"], MINIATURES["flux1"]
SKIPPING = {"threshold": 100.0, "warmup_steps": 2, "max_skips_in_a_row": 1}


def error(one, other):
    return float((one - other).norm() / other.norm())


def two(pipe, **more):
    blockstride.enable_parallel(pipe, devices="cpu,cpu", **more)


def on_two(pipe, part="parallel"):
    report = blockstride.report(pipe)[part]
    return len(report["devices"]) == 2 or pytest.fail(str(report))


def test_disable_restores_everything_and_a_second_call_replaces_the_first():
    def state():
        owners = (
            pipe,
            pipe.scheduler,
            *pipe.transformer.modules(),
            *pipe.transformer.attn_processors.values(),
        )
        return (
            type(pipe),
            type(pipe.scheduler),
            [
                {
                    name: id(one)
                    for name, one in vars(owner).items()
                    if callable(one) or "backend" in name
                }
                for owner in owners
            ],
        )

    pipe = WAN.build()
    plain, before, signature = WAN.run(pipe), state(), inspect.signature(pipe.__call__)
    blockstride.enable_cache(pipe, **SKIPPING)
    blockstride.enable_attention_backend(pipe, " _Native_Math ")
    blockstride.enable_fast_attention(pipe)
    two(pipe, tensor=2)
    two(pipe, ulysses=2)
    assert error(WAN.run(pipe), plain) > 1e-3 and inspect.signature(pipe.__call__) == signature
    assert (
        blockstride.report(pipe)["parallel"]["ulysses"],
        blockstride.report(pipe)["parallel"]["tensor"],
    ) == (2, 1)
    blockstride.enable_cache(pipe, threshold=0)
    WAN.run(pipe)
    assert blockstride.report(pipe)["cache"]["skipped_blocks"] == 0
    keys = set(POOL.workers[0].notes)
    blockstride.disable(pipe)
    assert (
        state() == before
        and blockstride.report(pipe) == {}
        and len(set(POOL.workers[0].notes)) == len(keys) - 1
    )
    assert torch.equal(WAN.run(pipe), plain)


def test_a_run_after_an_error_is_bit_identical_and_callbacks_change_the_latents():
    def halve(pipe, step, timestep, given):
        steps.append(step)
        if step == 2 and fail:
            raise KeyboardInterrupt
        return {"latents": given["latents"] * 0.5}

    pipe, steps, fail = WAN.build(), [], False
    blockstride.enable_cache(pipe, **SKIPPING)
    here = WAN.run(pipe, callback_on_step_end=halve)
    two(pipe, cfg=2)
    first, fail = WAN.run(pipe, callback_on_step_end=halve), True
    with pytest.raises(KeyboardInterrupt):
        WAN.run(pipe, callback_on_step_end=halve)
    fail = False
    assert (
        torch.equal(WAN.run(pipe, callback_on_step_end=halve), first) and error(first, here) < 1e-5
    )
    report = blockstride.report(pipe)["parallel"]
    assert steps[-4:] == [0, 1, 2, 3] and (report["calls"], report["rounds"]) == (8, 4)


@pytest.mark.slow(unless=["tensor"])
@pytest.mark.parametrize("axis", ["ulysses", "tensor", "pipeline"])
def test_loras_reach_the_ranks_when_added_scaled_fused_or_removed(axis):
    pipes, seen = (FLUX.build(), FLUX.build()), []

    def both(change=lambda model: None, **call):
        for pipe in pipes:
            torch.manual_seed(0)
            change(pipe.transformer)
        here, spread = (FLUX.run(pipe, **call) for pipe in pipes)
        assert on_two(pipes[1]) and error(spread, here) < 1e-5
        seen.append(here)

    two(pipes[1], **{axis: 2})
    targets = ["to_q", "to_out.0", "proj_out", "norm.linear"]
    both()
    both(
        lambda model: model.add_adapter(
            LoraConfig(r=4, target_modules=targets, init_lora_weights=False), "a"
        )
    )
    sent = dict(POOL.workers[0].notes)
    both(lambda model: model.set_adapters("a", 0.3))
    both(joint_attention_kwargs={"scale": 2.0})
    assert POOL.workers[0].notes == sent
    both(lambda model: model.fuse_lora(3.0))
    both(lambda model: model.unload_lora())
    assert all(error(one, other) > 1e-3 for one, other in pairwise(seen[:5]))


@pytest.mark.slow(unless=["model"])
@pytest.mark.parametrize("offload", ["model", "sequential"])
def test_cpu_offload_keeps_working(offload):
    pipe = WAN.build()
    blockstride.enable_cache(pipe, **SKIPPING)
    cached = WAN.run(pipe)
    if offload == "model":
        pipe.enable_model_cpu_offload(device="cpu")
    else:  # the pipeline's own method can't offload from a CPU to a CPU
        accelerate.cpu_offload(pipe.transformer, torch.device("cpu"))
    assert torch.equal(WAN.run(pipe), cached)
    two(pipe, tensor=2)
    assert all(error(WAN.run(pipe), cached) < 1e-5 and on_two(pipe) for _ in range(2))
    blockstride.disable(pipe)
    assert torch.equal(WAN.run(pipe), WAN.run(WAN.build())) and hasattr(
        pipe.transformer, "_hf_hook"
    )


def test_a_copy_of_the_scheduler_is_its_own():
    def copy_it(pipe, step, timestep, given):
        twin = copy.deepcopy(pipe.scheduler)
        if step < 7:
            twin.step(given["latents"], timestep, given["latents"])
        return {}

    pipe = WAN.build()
    blockstride.enable_cache(pipe, speedup=2)
    assert torch.equal(
        WAN.run(pipe, num_inference_steps=8, callback_on_step_end=copy_it),
        WAN.run(pipe, num_inference_steps=8),
    )


def test_layerwise_casting_keeps_the_model_here():
    pipe = WAN.build()
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    plain = WAN.run(pipe)
    two(pipe, ulysses=2)
    assert torch.equal(WAN.run(pipe), plain)
    assert "has a hook or another forward" in blockstride.report(pipe)["parallel"]["notices"][0]


@pytest.mark.slow
def test_a_bare_transformer_finds_its_runs_and_steps():
    pipe, whole = WAN.build(), WAN.build()
    for target in (pipe.transformer, whole):
        blockstride.enable_cache(target, **SKIPPING)
    two(pipe.transformer, ulysses=2)
    for _ in range(2):
        assert (
            error(WAN.run(pipe, num_inference_steps=6), WAN.run(whole, num_inference_steps=6))
            < 1e-5
        )
        assert blockstride.report(pipe.transformer)["cache"]["skipped_steps"] == [2, 4] and on_two(
            pipe.transformer
        )
    with pytest.raises(ValueError, match="your loop's scheduler"):
        blockstride.enable_cache(pipe.transformer, speedup=2)
    with pytest.raises(ValueError, match="already on"):
        blockstride.enable_cache(pipe)
    blockstride.enable_cache(pipe.transformer, speedup=2, scheduler=pipe.scheduler)
    blockstride.enable_cache(whole, speedup=2)
    assert (
        error(WAN.run(pipe, num_inference_steps=10), WAN.run(whole, num_inference_steps=10)) < 1e-5
    )


def test_two_experts_each_get_their_cache_and_ranks():
    def experts():
        return WAN.build(transformer_2=WAN.build().transformer, boundary_ratio=0.5)

    here, spread = experts(), experts()
    for pipe in (here, spread):
        blockstride.enable_cache(pipe, **SKIPPING)
    two(spread, ring=2)
    assert (
        error(WAN.run(spread, num_inference_steps=8), WAN.run(here, num_inference_steps=8)) < 1e-5
    )
    assert on_two(spread, "parallel of transformer_2")
    assert blockstride.report(spread)["cache of transformer_2"]["skipped_steps"] == [5, 7]


@pytest.mark.slow
def test_the_planner_bands_idle_ranks_and_missing_cards():
    pipe = WAN.build()
    plain = WAN.run(pipe, 2)
    two(pipe)
    assert (
        error(WAN.run(pipe, 2), plain) < 1e-5
        and "planner" in blockstride.report(pipe)["parallel"]["reason"]
    )
    two(pipe, pipeline=2, bands=3, warmup_steps=2)
    assert (
        1e-5 < error(WAN.run(pipe, 2), plain) < 0.2
        and blockstride.report(pipe)["parallel"]["calls_in_bands"] == 4
    )
    two(pipe, data=2)
    assert error(WAN.run(pipe), WAN.run(WAN.build())) < 1e-5
    assert "Some ranks idled" in blockstride.report(pipe)["parallel"]["notices"][0]
    blockstride.enable_parallel(pipe, devices="6, 7", ulysses=2)
    assert (
        torch.equal(WAN.run(pipe, 2), plain)
        and "no cuda:6" in blockstride.report(pipe)["parallel"]["notices"][0]
    )


FROM_SPEC = {
    "name": "mine",
    "tokens": ["video"],
    "stages": [
        {
            "blocks": "blocks",
            "streams": {"hidden_states": ["video"]},
            "returns": "hidden_states",
            "per_token": {
                "rotary_emb": lambda parts, rows: tuple(rows.take(part, 1) for part in parts)
            },
            "shared": ["encoder_hidden_states", "temb"],
            "attention": {"attn1": "heads"},
        }
    ],
}


@pytest.mark.slow(unless=["ltx-declared-degrees1", "qwen-given-degrees2", "wan-record-degrees3"])
@pytest.mark.parametrize(
    ("name", "how", "degrees"),
    [
        ("wan", "declared", {"ulysses": 2}),
        ("ltx", "declared", {"ring": 2}),
        ("qwen", "given", {"ulysses": 2}),
        ("wan", "record", {"pipeline": 2}),
        ("wan", "record", {"ring": 2}),
    ],
)
def test_an_unknown_model_is_cached_by_inspection_and_split_by_a_plan(name, how, degrees):
    spec = MINIATURES[name]
    pipe, known = spec.build(), spec.build()
    kind = type(pipe.transformer)
    pipe.transformer.__class__ = type(
        "Unknown", (kind,), {} if how == "declared" else {"_cp_plan": None}
    )
    for one in (pipe, known):
        blockstride.enable_cache(one, **SKIPPING, forecast="none")
    expected = spec.run(known)
    assert error(spec.run(pipe), expected) < 1e-5
    assert "looked for its blocks itself" in blockstride.report(pipe)["cache"]["notices"][0]
    two(pipe, plan={"given": kind._cp_plan, "record": FROM_SPEC}.get(how), **degrees)
    assert error(spec.run(pipe), expected) < 1e-5 and on_two(pipe)
    assert blockstride.report(pipe)["parallel"]["exchanged_bytes"] > 1e4


@pytest.mark.parametrize(
    "scheduler",
    [
        "DDIMScheduler",
        "EulerDiscreteScheduler",
        "DPMSolverMultistepScheduler",
        "UniPCMultistepScheduler",
    ],
)
@pytest.mark.parametrize("predicts", ["epsilon", "v_prediction"])
def test_auto_cache_reads_each_kind_of_prediction(scheduler, predicts):
    """A model that always sees one picture has a straight path, which a forecast must follow."""

    class Sure(torch.nn.Module):
        def forward(self, x, timestep):
            calls.append(1)
            signal = steps.alphas_cumprod[int(timestep)]
            found = (x - signal.sqrt() * picture) / (1 - signal).sqrt()
            return (
                found
                if predicts == "epsilon"
                else signal.sqrt() * found - (1 - signal).sqrt() * picture
            )

    def sample():
        steps.set_timesteps(12)
        x, path = noise(1, 4, 8, 9) * steps.init_noise_sigma, []
        for timestep in steps.timesteps:
            path.append(
                x := steps.step(model(steps.scale_model_input(x, timestep), timestep), timestep, x)[
                    0
                ]
            )
        return torch.stack(path)

    model, picture, calls = Sure(), 0.3 * noise(1, 4, 9, 8).mT, []
    steps = getattr(diffusers, scheduler)(prediction_type=predicts, timestep_spacing="leading")
    plain = sample()
    blockstride.enable_cache(model, speedup=2, scheduler=steps)
    assert error(sample(), plain) < 2e-3 and len(calls) == 12 + 6


@pytest.mark.slow
def test_compiled_blocks_a_backend_and_a_warm_up_work_here_and_on_ranks():
    pipe = FLUX.build()
    blockstride.enable_cache(pipe, threshold=100.0, max_skips=1)
    blockstride.enable_fast_attention(pipe)
    pipe.transformer.add_adapter(
        LoraConfig(r=4, target_modules=["to_q"], init_lora_weights=False), "a"
    )
    eager = FLUX.run(pipe, num_inference_steps=12)
    blockstride.enable_compile(pipe, backend="aot_eager", sizes="fixed")
    blockstride.enable_attention_backend(pipe, "_native_math")
    for degrees in ({}, {"ring": 2}):
        two(pipe, **degrees) if degrees else None
        (warm,) = blockstride.warm_up(
            pipe, "112 x 96", **FLUX.texts(1), true_cfg_scale=2.0, output_type="latent"
        )
        assert (warm["compile"]["graphs"], warm["cache"]["steps"]) == (2, 3)
        assert error(FLUX.run(pipe, num_inference_steps=12), eager) < 1e-5
        pipe.transformer.set_adapters("a", 0.5)
        assert error(FLUX.run(pipe, num_inference_steps=12), eager) > 1e-4
        pipe.transformer.set_adapters("a", 1.0)
        report = blockstride.report(pipe)
        assert report["compile"]["new_graphs"] == 0 and report["fast_attention"]["saved"] > 0
    assert "gathered all keys" in report["backend"]["notices"][0]
    blockstride.enable_attention_backend(pipe, "sage")
    FLUX.run(pipe)
    assert blockstride.report(pipe)["backend"]["notices"] == [
        "The backend 'sage' is not installed."
    ]


def with_a_unet():
    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D"],
    }
    unet = diffusers.UNet2DConditionModel(
        8, block_out_channels=[32], cross_attention_dim=WIDTH, **blocks
    )
    parts = dict.fromkeys(
        ["vae", "text_encoder", "tokenizer", "safety_checker", "feature_extractor"]
    )
    return diffusers.StableDiffusionPipeline(
        unet=randomised(unet), scheduler=diffusers.DDIMScheduler(), **parts
    )


def test_a_unet_gets_auto_cache_and_shares_its_batch():
    pipe = with_a_unet()
    blockstride.enable_cache(pipe, speedup=2)
    here = WAN.run(lambda num_frames, **call: pipe(**call), num_inference_steps=8)
    two(pipe, ulysses=2)
    assert (
        error(WAN.run(lambda num_frames, **call: pipe(**call), num_inference_steps=8), here) < 1e-3
    )
    assert (
        blockstride.report(pipe)["parallel"]["cfg"] == 2
        and blockstride.report(pipe)["cache"]["speedup"] == 2
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pipe: blockstride.enable_cache("pipe"), "neither a diffusers pipeline"),
        (lambda pipe: blockstride.enable_cache(pipe, treshold=1), "treshold"),
        (
            lambda pipe: blockstride.enable_cache(pipe, first_blocks=9),
            "more than the model's 4 blocks",
        ),
        (lambda pipe: blockstride.enable_cache(pipe, speedup=2, threshold=1), "Give one kind"),
        (lambda pipe: blockstride.enable_attention_backend(pipe, "fast"), "Choose one of"),
        (
            lambda pipe: blockstride.enable_parallel(pipe, devices="cpu", ulysses=2),
            "devices lists 1",
        ),
        (
            lambda pipe: blockstride.enable_parallel(pipe, devices=["cpu"] * 5, pipeline=5),
            "has 4 blocks",
        ),
        (lambda pipe: two(pipe, vae="sliced"), "vae is 'sliced'"),
        (lambda pipe: two(pipe, plan={"layers.0": {}}), "plan names 'layers.0'"),
        (lambda pipe: two(pipe, plan={"stages": [{}]}), "not a valid record"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, message):
    pipe = WAN.build()
    with pytest.raises((ValueError, TypeError), match=message):
        call(pipe)
    assert type(pipe) is diffusers.WanPipeline


SCRIPT = """
    import importlib.util, os, torch, blockstride
    from blockstride.testbed.pipelines import MINIATURES, vae

    assert importlib.util.find_spec("comfy") is None
    spec = MINIATURES["wan"]
    pipe = spec.build(vae=vae("AutoencoderKLWan"))
    blockstride.enable_cache(pipe, threshold=100.0)
    torch.manual_seed(0)
    plain = spec.run(pipe, output_type="pt", generator=None)
    for axis in ("ulysses", "cfg", "tensor", "pipeline"):
        torch.manual_seed(int(os.environ["RANK"]))
        blockstride.enable_parallel(pipe, vae=True, **{axis: 2})
        assert (spec.run(pipe, output_type="pt", generator=None) - plain).abs().max() < 1e-4, axis
        report = blockstride.report(pipe)
        assert report["parallel"][axis] == len(report["vae"]["devices"]) == 2, report
    import psutil
    assert not psutil.Process().children()
    try:
        spec.run(pipe, generator=torch.Generator().manual_seed(int(os.environ["RANK"])))
    except ValueError as error:
        print(error, flush=True)
"""


@pytest.mark.slow
@pytest.mark.linux
def test_under_torchrun_the_same_calls_use_its_processes_and_need_no_comfyui(tmp_path):
    link(tmp_path / "blockstride", ROOT)
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    command = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    env = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [*command, "script.py"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("The processes have different latents") == 2


@pytest.mark.slow(unless=["module"])
@pytest.mark.parametrize("change", ["fused LoRA", "one number", "attribute", "module"])
def test_what_a_program_does_between_calls_reaches_the_ranks_in_any_memory_format(change):
    def run(pipe):
        return WAN.run(lambda num_frames, **call: pipe(**call))

    pipes = with_a_unet(), with_a_unet()
    two(pipes[1], cfg=2)
    for pipe in pipes:
        torch.manual_seed(0)
        pipe.unet.add_adapter(
            LoraConfig(r=4, target_modules=["conv1", "to_q"], init_lora_weights=False)
        )
        pipe.unet.to(memory_format=torch.channels_last)
    before = run(pipes[1])
    for pipe in pipes:
        resnet = pipe.unet.up_blocks[-1].resnets[-1]
        if change == "fused LoRA":
            pipe.unet.fuse_lora(3.0)
        elif change == "one number":
            resnet.conv2.weight.data[1, 2, 1, 0] += 3
        elif change == "attribute":
            resnet.conv2.padding_mode = "circular"
        else:
            resnet.nonlinearity = torch.nn.ReLU()
    here, spread = (run(pipe) for pipe in pipes)
    assert on_two(pipes[1])
    assert error(spread, here) < 1e-5 < error(spread, before) / 10
