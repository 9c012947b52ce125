import json
import re

import pytest

BLOCKS = (
    "threshold:FLOAT first_blocks:INT last_blocks:INT warmup_steps:INT forecast:COMBO "
    "cache:COMBO text_cache:COMBO"
)
BLOCKS += " start_percent:FLOAT end_percent:FLOAT important_tokens:FLOAT subsample:INT store:COMBO"
LINKS = "negative:CONDITIONING sampler:SAMPLER sigmas:SIGMAS"
SAMPLER = (
    "steps:INT cfg:FLOAT sampler_name:COMBO scheduler:COMBO save_as:STRING denoise:FLOAT "
    "add_noise:BOOLEAN"
)
SAMPLER += " first_seed:INT"
PICTURE = "guidance:FLOAT width:INT height:INT frames:INT batch_size:INT"
DEGREES = "ulysses:INT cfg:INT ring:INT tensor:INT data:INT pipeline:INT"
VAE = (
    "mode:COMBO config:PARALLEL_CONFIG tile_size:INT overlap:INT temporal_size:INT "
    "temporal_overlap:INT"
)
# Saved workflows hold widget values by position. Add to the end of these lists, and change nothing
# in them.
RELEASED = {
    "BlockstrideAccelerate": (
        ["model:MODEL"],
        ["quality:COMBO", "devices:STRING", "work_ahead:BOOLEAN"],
        ["MODEL"],
    ),
    "BlockstrideDBCache": (
        ["model:MODEL"],
        f"{BLOCKS} probe:COMBO max_skips:INT max_skips_in_a_row:INT max_total_change:FLOAT "
        "step_mask:STRING "
        "mask_mode:COMBO".split(),
        ["MODEL"],
    ),
    "BlockstrideDBPrune": (
        ["model:MODEL"],
        f"{BLOCKS} keep_blocks:STRING relax:BOOLEAN memory_gb:FLOAT".split(),
        ["MODEL"],
    ),
    "BlockstrideAutoCache": (["model:MODEL"], ["speedup:FLOAT", "plan:STRING"], ["MODEL"]),
    "BlockstrideTuneCache": (
        ["model:MODEL", "positive:CONDITIONING", "latent_image:LATENT"],
        f"{LINKS} speedup:FLOAT psnr_floor:FLOAT {SAMPLER} seeds:INT".split(),
        ["STRING", "IMAGE"],
    ),
    "BlockstrideFastAttention": (
        ["model:MODEL"],
        ["plan:STRING", "memory_gb:FLOAT", "store:COMBO", "method:COMBO", "keep:FLOAT"],
        ["MODEL"],
    ),
    "BlockstrideCalibrateAttention": (
        ["model:MODEL", "positive:CONDITIONING", "latent_image:LATENT"],
        (
            f"{LINKS} threshold:FLOAT saving:FLOAT {SAMPLER} window:FLOAT share_branches:BOOLEAN "
            "memory_gb:FLOAT"
        ).split(),
        ["STRING"],
    ),
    "BlockstrideAttentionBackend": (["model:MODEL"], ["backend:COMBO"], ["MODEL"]),
    "BlockstrideCompile": (
        ["model:MODEL"],
        ["backend:STRING", "sizes:COMBO", "autotune:BOOLEAN"],
        ["MODEL"],
    ),
    "BlockstrideWarmUpSteps": (["model:MODEL", "steps:INT"], [], ["MODEL"]),
    "BlockstrideLoadCachePlan": (["name:COMBO"], [], ["STRING"]),
    "BlockstrideParallelConfig": (
        [],
        (
            f"model:MODEL devices:STRING {DEGREES} bands:INT warmup_steps:INT speeds:STRING "
            "records:BOOLEAN"
        ).split(),
        ["MODEL", "PARALLEL_CONFIG"],
    ),
    "BlockstrideVAEDecode": (["samples:LATENT", "vae:VAE"], VAE.split(), ["IMAGE"]),
    "BlockstrideVAE": (["vae:VAE"], VAE.split(), ["VAE"]),
    "BlockstrideTextEncoder": (
        ["clip:CLIP"],
        ["config:PARALLEL_CONFIG", "smallest_gb:FLOAT"],
        ["CLIP"],
    ),
    "BlockstrideControlNet": (
        ["control_net:CONTROL_NET"],
        ["config:PARALLEL_CONFIG"],
        ["CONTROL_NET"],
    ),
    "BlockstrideLoadPipeline": (
        ["name:COMBO"],
        ["dtype:COMBO", "offload:COMBO"],
        ["BLOCKSTRIDE_PIPELINE"],
    ),
    "BlockstrideRunPipeline": (
        ["pipeline:BLOCKSTRIDE_PIPELINE", "prompt:STRING"],
        (
            f"config:PARALLEL_CONFIG negative:STRING seed:INT steps:INT {PICTURE} speedup:FLOAT "
            "threshold:FLOAT"
        ).split(),
        ["IMAGE"],
    ),
    "BlockstrideCompare": (
        ["plain:IMAGE,VIDEO", "accelerated:IMAGE,VIDEO"],
        ["gain:FLOAT"],
        ["IMAGE", "FLOAT", "FLOAT"],
    ),
    "BlockstrideBake": (["model:MODEL"], ["precision:COMBO"], ["MODEL"]),
    "BlockstrideUpscale": (
        ["upscale_model:UPSCALE_MODEL", "image:IMAGE"],
        ["config:PARALLEL_CONFIG", "precision:COMBO"],
        ["IMAGE"],
    ),
    "BlockstrideUpscaleModel": (
        ["upscale_model:UPSCALE_MODEL"],
        ["config:PARALLEL_CONFIG", "precision:COMBO"],
        ["UPSCALE_MODEL"],
    ),
    "BlockstrideDemoPrompt": (["text:STRING"], [], ["CONDITIONING"]),
}


@pytest.mark.parametrize("node", RELEASED)
def test_a_nodes_inputs_and_outputs_keep_their_names_and_order(comfy, node):
    info = json.loads(comfy.server.get(f"/object_info/{node}"))[node]
    required, optional = (
        [f"{name}:{info['input'][kind][name][0]}" for name in info["input_order"].get(kind, [])]
        for kind in ("required", "optional")
    )
    assert (required, optional, info["output"]) == RELEASED[node]
    is_first = node.removeprefix("Blockstride") in (
        "Accelerate",
        "Bake",
        "VAE",
        "Upscale",
        "Compare",
    )
    assert info["category"] == ("Blockstride" if is_first else "Blockstride/advanced")
    assert len(list(filter(None, info["output_tooltips"]))) == len(info["output"])


def test_nodes_2_shows_every_decimal_that_a_number_keeps(comfy):
    """That renderer takes the decimals from `step`, and rounds what is typed to them."""
    nodes = json.loads(comfy.server.get("/object_info"))
    numbers = {
        (node, name): options
        for node in RELEASED
        for group in ("required", "optional")
        for name, (kind, options) in nodes[node]["input"].get(group, {}).items()
        if kind == "FLOAT" and "round" in options
    }
    assert len(numbers) > 10
    assert [
        key for key, options in numbers.items() if options["step"] >= 10 * options["round"]
    ] == []


@pytest.mark.parametrize("node", ["BlockstrideDBCache", "BlockstrideDBPrune"])
def test_a_block_caches_tooltips_and_help_say_what_to_set_for_what(comfy, node):
    inputs = json.loads(comfy.server.get(f"/object_info/{node}"))[node]["input"]["optional"]
    advice = r"\b(raise|lower|set|choose|keep|switch|type|list)\b"
    assert [n for n, (_, o) in inputs.items() if not re.search(advice, o["tooltip"], re.I)] == []
    page = comfy.server.get(f"/extensions/blockstride/docs/{node}.md").decode()
    remedies = " ".join(row.split("|")[2] for row in page.splitlines() if row.startswith("| "))
    assert [name for name in inputs if f"`{name}`" not in remedies] == []
