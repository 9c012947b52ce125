"""The families whose pipelines need their encoders.

Their transformers are called as those pipelines call them.
"""

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache
from peft import LoraConfig, inject_adapter_in_model
from torch.utils._pytree import tree_leaves

import blockstride
from blockstride.core.base.plan_format import SamplingSetup, model_name
from blockstride.core.optimizations.fast_attention.plan import AttentionPlan
from blockstride.testbed import every_diffusers
from blockstride.testbed.every_diffusers import FRAMES, HEIGHT, TEXT, WIDTH
from blockstride.testbed.pipelines import noise, randomised

NAMES = {
    "minimax": "MiniMaxH3Transformer3DModel",
    "minimax_image": "MiniMaxH3ImageTransformer2DModel",
}
NAMES |= {
    "krea": "Krea2Transformer2DModel",
    "flux3": "Flux3Transformer2DModel",
    "ltx2": "LTX2VideoTransformer3DModel",
}
NAMES |= {"qwen21": "QwenImage21Transformer2DModel", "animate2": "WanAnimate2Transformer3DModel"}
STORES = {"qwen21": QwenImage21KVCache, "animate2": WanAnimate2KVCache}
each_family = pytest.mark.parametrize("name", NAMES)


class Subject:
    """With a LoRA on every linear layer of its blocks."""

    def __init__(self, name):
        self.name, (model, self.arguments) = name, every_diffusers.miniature(NAMES[name])
        layers = [
            path
            for path, one in model.named_modules()
            if isinstance(one, torch.nn.Linear) and "blocks" in path
        ]
        self.model = randomised(
            inject_adapter_in_model(LoraConfig(r=2, target_modules=layers), model)
        )
        places = torch.cartesian_prod(*map(torch.arange, (1, HEIGHT, WIDTH, 1))).float()
        if "position_ids" in self.arguments:
            self.arguments["position_ids"][-len(places) :] = places[:, :3]
        if name == "flux3":
            self.arguments |= {"img_ids": places, "image_cond_ids": places[:5] + 1}
            self.arguments["image_cond_hidden_states"] = noise(1, 5, model.config.cond_in_channels)
        if name == "qwen21":
            self.arguments["encoder_hidden_states_mask"] = torch.arange(TEXT)[None] < TEXT - 2
        if name == "animate2":
            self.arguments |= {"reference_grid_sizes": self.arguments["offset_grid_sizes"]}
            self.arguments |= {"origin_len": 4 * FRAMES - 7, "origin_area": (64, 96)}

    def call(self, time, **more):
        scale = 1000 if self.name in ("ltx2", "animate2") else 1
        time = 1 - time if "minimax" in self.name else time
        output = self.model(
            **self.arguments | more | {"timestep": torch.tensor([time * scale])}, return_dict=False
        )
        return torch.cat([one.flatten() for one in tree_leaves(output)])

    @torch.no_grad()
    def run(self, times=(0.9, 0.89, 0.88, 0.87)):
        store = {"kv_cache": STORES[self.name](2)} if self.name in STORES else {}
        modes = [
            {"kv_cache_mode": "cached" if at else "extract"} if store else {}
            for at in range(len(times))
        ]
        return torch.cat(
            [self.call(time, **store, **mode) for time, mode in zip(times, modes, strict=True)]
        )


@pytest.fixture
def subject(name):
    yield (made := Subject(name))
    blockstride.disable(made.model)


def exact(one, other):
    return (one - other).abs().max() < 1e-4 * other.abs().max()


@pytest.mark.long(unless=["minimax", "krea"])
@pytest.mark.slow(unless=["minimax"])
@each_family
def test_each_axis_splits_it_exactly_by_its_record(subject, name):
    plain, whole = subject.run(), sum(weight.nbytes for weight in subject.model.parameters())
    for axis in ("ulysses", "ring", "tensor", "pipeline"):
        blockstride.enable_parallel(subject.model, devices="cpu,cpu", **{axis: 2})
        assert exact(subject.run(), plain)
        report = blockstride.report(subject.model)["parallel"]
        assert report[axis] == 2 and report["calls"] == 4 and report["exchanged_bytes"] > 0
        assert (max(report["weight_bytes"]) < 0.95 * whole) == (axis in ("tensor", "pipeline"))
        if name != "animate2" or axis == "tensor":
            assert not report["notices"] and report["splits"]["record"] == sum(
                report["splits"].values()
            )


@pytest.mark.long(
    unless=[
        "enable_cache-minimax",
        "enable_cache-krea",
        "enable_cache-ltx2",
        "enable_cache-qwen21",
        "enable_cache-animate2",
        "enable_pruning-qwen21",
    ]
)
@pytest.mark.slow(unless=["enable_cache-krea", "enable_pruning-qwen21"])
@each_family
@pytest.mark.parametrize("enable", ["enable_cache", "enable_pruning"])
def test_a_cache_skips_the_same_here_and_on_ranks(subject, enable):
    plain, settings = (
        subject.run(),
        {"warmup_steps": 1} | ({"first_blocks": 0} if enable == "enable_pruning" else {}),
    )
    getattr(blockstride, enable)(subject.model, threshold=0)
    assert torch.equal(subject.run(), plain)
    getattr(blockstride, enable)(subject.model, threshold=100.0, last_blocks=0, **settings)
    here, report = subject.run(), blockstride.report(subject.model)["cache"]
    assert report["skipped_blocks"] and not report["notices"] and not torch.equal(here, plain)
    blockstride.enable_parallel(subject.model, devices="cpu,cpu", ulysses=2)
    assert exact(subject.run(), here)
    assert blockstride.report(subject.model)["cache"]["skipped_blocks"] == report["skipped_blocks"]


@pytest.mark.parametrize("name", ["qwen21"])
def test_a_store_that_ranks_filled_outlives_them(subject):
    store = {"kv_cache": QwenImage21KVCache(2)}
    plain = subject.run((0.5, 0.9, 0.8))
    blockstride.enable_parallel(subject.model, devices="cpu,cpu", ulysses=2)
    parts = [
        subject.call(0.5, **store, kv_cache_mode="extract"),
        subject.call(0.9, **store, kv_cache_mode="cached"),
    ]
    assert store["kv_cache"].get_layer(0).k is None
    blockstride.enable_parallel(subject.model, devices="cpu,cpu", pipeline=2)
    assert exact(torch.cat([*parts, subject.call(0.8, **store, kv_cache_mode="cached")]), plain)


@pytest.mark.long(unless=["minimax", "krea", "qwen21"])
@pytest.mark.slow(unless=["krea"])
@pytest.mark.parametrize("name", [name for name in NAMES if name != "animate2"])
def test_fast_attention_finds_the_picture_here_and_on_ranks(subject):
    scheduler = FlowMatchEulerDiscreteScheduler()

    def run():
        scheduler.set_timesteps(4)
        store, outputs = {"kv_cache": STORES[subject.name](2)} if subject.name in STORES else {}, []
        for at, time in enumerate(scheduler.timesteps):
            mode = {"kv_cache_mode": "cached" if at else "extract"} if store else {}
            outputs.append(subject.call(float(time) / 1000, **store, **mode))
            scheduler.step(outputs[-1], time, outputs[-1]) if at < 3 else None
        return torch.cat(outputs)

    with torch.no_grad():
        plain = run()
        setup = SamplingSetup(
            model_name(type(subject.model), subject.model), "euler", scheduler.sigmas.tolist()
        )
        plan = AttentionPlan(setup, (1, HEIGHT, WIDTH), 0.01, ["FF", "FF", "WW", "RR"])
        blockstride.enable_fast_attention(subject.model, plan=plan.to_json(), scheduler=scheduler)
        here, report = run(), blockstride.report(subject.model)["fast_attention"]
        assert report["window"] > 0 < report["reuse"] and not torch.equal(here, plain), report
        blockstride.enable_parallel(subject.model, devices="cpu,cpu", ulysses=2)
        assert exact(run(), here)
