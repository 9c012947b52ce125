import json

import pytest

# Saved workflows hold widget values by position. Add to the end of these lists, and change nothing in them.
RELEASED = {
    "BlockstrideDBCache": (
        ["model:MODEL"],
        ["threshold:FLOAT", "first_blocks:INT", "last_blocks:INT", "warmup_steps:INT", "forecast:COMBO"],
        ["MODEL"],
    ),
    "BlockstrideParallelConfig": (
        [],
        ["model:MODEL", "devices:STRING", "ulysses:INT", "cfg:INT"],
        ["MODEL", "PARALLEL_CONFIG"],
    ),
    "BlockstrideVAEDecode": (["samples:LATENT", "vae:VAE"], ["mode:COMBO", "config:PARALLEL_CONFIG"], ["IMAGE"]),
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
    assert info["category"] == "Blockstride"
