import json
import shutil
import uuid

import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, T5EncoderModel

from blockstride.testbed import models
from blockstride.testbed.graph import Graph

EXACT = 1e-4
PROMPT = "a (red:1.4) house on (grass:0.6) at noon"
T5 = {
    "d_model": 64,
    "d_kv": 16,
    "d_ff": 256,
    "num_heads": 6,
    "num_layers": 4,
    "vocab_size": 32128,
    "model_type": "t5",
}
T5 |= {"dense_act_fn": "gelu_pytorch_tanh", "is_gated_act": True}
LLAMA = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "vocab_size": 32128}
LLAMA |= {"num_attention_heads": 6, "num_key_value_heads": 3}
GEMMA_4 = LLAMA | {"num_hidden_layers": 8, "num_kv_shared_layers": 2, "num_key_value_heads": 2}
GEMMA_4 |= {"hidden_size_per_layer_input": 8}
QWEN_35 = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
ENCODERS = {
    "t5": {"model": "t5.T5", "config": T5},
    "umt5": {"model": "t5.T5", "config": T5 | {"model_type": "umt5"}},
    "llama": {"model": "llama.Llama2", "config": LLAMA, "recipe": False},
    "mistral": {"model": "llama.Mistral3Small24B", "config": LLAMA, "layer": [1, 3]},
    "qwen2.5": {"model": "llama.Qwen25_3B", "config": LLAMA},
    "qwen3": {
        "model": "llama.Qwen3_4B",
        "config": LLAMA | {"num_key_value_heads": 2},
    },  # fewer than three ranks
    "qwen3.5": {"model": "qwen35.Qwen35", "config": LLAMA | QWEN_35},
    "gemma3": {"model": "llama.Gemma3_4B", "config": LLAMA, "layer": "all"},
    "gemma4": {"model": "gemma4.Gemma4_E4B", "config": GEMMA_4},
    "minimax": {"model": "minimax.MiniMaxQwen3VL", "config": LLAMA | {"vocab_size": 151936}},
}
LAYERS = {
    "t5": ("encoder.block.3.layer.0.SelfAttention.o", 64, 96),
    "qwen3": ("model.layers.0.mlp.up_proj", 192, 64),
}


@pytest.fixture(scope="module", autouse=True)
def loras(model_folder):
    for name, (layer, *shape) in LAYERS.items():
        models.lora(
            model_folder / f"loras/{name}.safetensors",
            f"t5base.transformer.{layer}",
            *shape,
            "text_encoders",
        )


def encode(
    comfy,
    name,
    ranks=0,
    before=None,
    after=None,
    text=PROMPT,
    picture=False,
    smallest_gb=0.0,
    **spec,
):
    graph = Graph()
    clip = (
        name(graph)
        if callable(name)
        else graph.add("RigEncoder", spec=json.dumps(ENCODERS[name] | spec))
    )
    clip = before(graph, clip) if before else clip
    if ranks:
        clip = graph.add(
            "BlockstrideTextEncoder",
            clip=clip,
            config=comfy.config(graph, ranks),
            smallest_gb=smallest_gb,
        )
    clip = after(graph, clip) if after else clip
    clip = graph.add("RigFresh", value=clip, nonce=uuid.uuid4().hex)
    if picture:
        done = graph.add("EncodeWithPicture", clip=clip, image=graph.pixels(1, 64, 96))
    else:
        done = graph.add("CLIPTextEncode", clip=clip, text=text)
    graph.add("RigSave", value=done)
    return comfy.run(graph)


def lora(name, strength=1.0, kind="LoraLoader"):
    def add(graph, clip):
        strengths = {"strength_model": 0.0, "strength_clip": strength}
        return [
            graph.add(
                kind,
                model=graph.model("wan"),
                clip=clip,
                lora_name=f"{name}.safetensors",
                **strengths,
            )[0],
            1,
        ]

    return add


def degrees(run):
    return run.report("TextEncoder").get("tensor"), run.report("TextEncoder").get("pipeline")


@pytest.mark.long(unless=["umt5", "llama", "mistral", "qwen2.5", "qwen3"])
@pytest.mark.slow(unless=["umt5", "llama"])
@pytest.mark.parametrize("name", ENCODERS)
def test_slices_match_the_plain_encoding_with_its_prompt_weights_and_pictures(comfy, name):
    plain = encode(comfy, name, picture=name == "minimax")
    assert plain.value.isfinite().all()
    for ranks in (2, 3):
        spread = encode(comfy, name, ranks, picture=name == "minimax")
        assert degrees(spread) == (ranks, 1), spread.notices("TextEncoder")
        assert spread.differs_by(plain) < EXACT


@pytest.mark.long(unless=["t5", "umt5", "gemma3", "minimax"])
@pytest.mark.slow(unless=["t5"])
@pytest.mark.parametrize("name", ["t5", "umt5", "gemma3", "gemma4", "minimax"])
def test_int8_is_sliced(comfy, name):
    options = {"format": "int8_tensorwise", "picture": name == "minimax"}
    spread = encode(comfy, name, 3, **options)
    assert degrees(spread) == (3, 1)
    assert spread.differs_by(encode(comfy, name, **options)) < EXACT


@pytest.mark.parametrize("name", ["umt5", "gemma3"])
def test_packed_weights_are_split_by_layers(comfy, name):
    spread = encode(comfy, name, 3, format="nvfp4")
    assert degrees(spread) == (1, 3)
    assert "text_encoder_split_by_layers" in spread.codes("TextEncoder")
    assert spread.differs_by(encode(comfy, name, format="nvfp4")) < EXACT


def test_fp8_is_sliced(comfy):
    plain, spread = (encode(comfy, "umt5", ranks, format="float8_e4m3fn") for ranks in (0, 2))
    assert degrees(spread) == (2, 1)
    assert spread.differs_by(plain) < EXACT < plain.differs_by(encode(comfy, "umt5"))


@pytest.mark.parametrize("by_layers", [False, True])
def test_each_rank_does_half_the_work_and_the_host_none(comfy, watch, by_layers):
    whole, seen, after = (
        watch(),
        watch(),
        lora("t5", kind="LoraLoaderBypass") if by_layers else None,
    )
    plain = encode(comfy, "t5", 0, whole.on, after, own=1 + by_layers)
    spread = encode(comfy, "t5", 2, seen.on, after, own=3 + by_layers)
    assert degrees(spread) == ((1, 2) if by_layers else (2, 1))
    assert spread.differs_by(plain) < EXACT
    assert comfy.server.process.pid not in seen.by_process()
    assert [
        work / whole.by_process().total() for work in seen.by_process().values()
    ] == pytest.approx([0.5] * 2, 0.1)


@pytest.mark.parametrize("name", LAYERS)
def test_a_lora_counts_before_or_after_the_node(comfy, name):
    for place, strength in (("before", 1.0), ("after", 0.5)):
        plain, spread = (
            encode(comfy, name, ranks, **{place: lora(name, strength)}) for ranks in (0, 2)
        )
        assert degrees(spread) == (2, 1)
        assert spread.differs_by(plain) < EXACT
        assert plain.differs_by(encode(comfy, name)) > 0.01
    assert encode(comfy, name, 2).differs_by(encode(comfy, name)) < EXACT


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_hook_lora_counts_with_its_schedule(comfy, scheduled):
    def hook(graph, clip):
        hooks = graph.add(
            "CreateHookLora", lora_name="t5.safetensors", strength_model=0.0, strength_clip=1.0
        )
        frames = graph.add("CreateHookKeyframe", strength_mult=1.0, start_percent=0.0)
        frames = graph.add(
            "CreateHookKeyframe", strength_mult=0.3, start_percent=0.5, prev_hook_kf=frames
        )
        hooks = graph.add("SetHookKeyframes", hooks=hooks, hook_kf=frames)
        return graph.add(
            "SetClipHooks", clip=clip, hooks=hooks, apply_to_conds=False, schedule_clip=scheduled
        )

    plain, spread, without = (
        *(encode(comfy, "t5", ranks, after=hook) for ranks in (0, 2)),
        encode(comfy, "t5"),
    )
    assert degrees(spread) == (2, 1)
    assert spread.differs_by(plain) < EXACT
    assert (plain.value[: len(without.value)] - without.value).abs().max() > 0.01
    assert len(plain.value) > len(without.value) or not scheduled


@pytest.mark.parametrize("change", ["layer", "no_masks"])
def test_a_chosen_layer_and_a_loaders_switch_reach_the_ranks(comfy, change):
    def after(graph, clip):
        if change == "layer":
            return graph.add("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-2)
        return comfy.alter(graph, clip, change)

    plain, spread = (encode(comfy, "t5", ranks, after=after, own=change) for ranks in (0, 2))
    assert degrees(spread) == (2, 1)
    assert spread.differs_by(plain) < EXACT < plain.differs_by(encode(comfy, "t5"))


def test_a_small_encoder_stays_where_it_is_and_no_rank_starts_for_it(comfy):
    before = set(comfy.ranks())
    ours = encode(comfy, "t5", len(before) + 2, smallest_gb=2.0)
    assert set(comfy.ranks()) <= before
    assert (
        ours.report("TextEncoder")["devices"],
        "smallest_gb is 2" in ours.notices("TextEncoder"),
    ) == ([], True)
    assert torch.equal(ours.value, encode(comfy, "t5").value)


@pytest.mark.slow
def test_the_real_t5_small_matches_transformers(comfy, model_folder):
    name, text = "google-t5/t5-small", "A red house stands on green grass at noon."
    (model_folder / "text_encoders").mkdir(exist_ok=True)
    shutil.copy(
        hf_hub_download(name, "model.safetensors"),
        model_folder / "text_encoders/t5-small.safetensors",
    )
    reference = T5EncoderModel.from_pretrained(name)
    with torch.no_grad():
        expected = reference(
            **AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
        ).last_hidden_state
    sizes = {
        size: getattr(reference.config, size)
        for size in ("d_model", "d_ff", "num_heads", "num_layers")
    }

    def load(graph):
        return graph.add("LoadT5", name="t5-small.safetensors", config=json.dumps(sizes))

    whole = sum(weight.nbytes for weight in reference.parameters())
    blocks = sum(weight.nbytes for weight in reference.encoder.block.parameters())
    for ranks in (2, 3):
        spread = encode(comfy, load, ranks, text=text)
        assert (spread.value[: expected.numel()] - expected.flatten()).abs().max() < EXACT
        assert sum(spread.report("TextEncoder")["weight_bytes"]) == pytest.approx(
            blocks + ranks * (whole - blocks), 0.01
        )


@pytest.mark.parametrize("what", ["eps", "numbers"])
def test_an_edit_of_the_loaded_encoder_reaches_ranks_that_have_it_already(comfy, what):
    def edit(graph, clip):
        return graph.add("Edit", value=clip, what=what)

    own = {
        "model": "llama.Llama2",
        "config": LLAMA | {"rope_theta": 1e4 + len(what)},
    }  # no other test loads this one
    before = encode(comfy, "qwen2.5", 2, **own)
    spread = encode(comfy, "qwen2.5", 2, before=edit, **own)
    assert degrees(spread) == (2, 1)
    assert (
        spread.differs_by(encode(comfy, "qwen2.5", before=edit, **own))
        < EXACT
        < spread.differs_by(before) / 10
    )
