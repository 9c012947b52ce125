"""Every argument of torch's attention keeps its meaning."""

import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

import blockstride
from blockstride.testbed.pipelines import MINIATURES

WAN = MINIATURES["wan"]


def with_attention(**options):
    """Its self-attention has these arguments, and with `enable_gqa` one head of keys and values."""

    class Processor(WanAttnProcessor):
        def __call__(self, attn, x, *rest, **more):
            q, k, v = (
                one(x).unflatten(2, (attn.heads, -1)).transpose(1, 2)
                for one in (attn.to_q, attn.to_k, attn.to_v)
            )
            k, v = (k[:, :1], v[:, :1]) if options.get("enable_gqa") else (k, v)
            result = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
            return attn.to_out[0](result.transpose(1, 2).flatten(2))

    pipe = WAN.build()
    for block in pipe.transformer.blocks:
        block.attn1.set_processor(Processor())
    return pipe


@pytest.mark.long(
    unless=[
        "None-{'is_causal': True}",
        "None-{'enable_gqa': True}",
        "ulysses-{'enable_gqa': True}",
        "ring-{'is_causal': True}",
        "ring-{'enable_gqa': True}",
    ]
)
@pytest.mark.slow(
    unless=["None-{'is_causal': True}", "ulysses-{'enable_gqa': True}", "ring-{'enable_gqa': True}"]
)
@pytest.mark.parametrize("options", [{"is_causal": True}, {"enable_gqa": True}], ids=str)
@pytest.mark.parametrize("axis", [None, "ulysses", "ring"])
def test_causal_and_grouped_attention_stay_so_under_a_backend_and_on_ranks(options, axis):
    plain = WAN.run(pipe := with_attention(**options), num_inference_steps=2)
    assert (plain - WAN.run(with_attention(), num_inference_steps=2)).abs().max() > 1e-2
    blockstride.enable_attention_backend(pipe, "native")
    if axis:
        blockstride.enable_parallel(pipe, devices="cpu,cpu", **{axis: 2})
    assert (WAN.run(pipe, num_inference_steps=2) - plain).abs().max() < 1e-4
    assert not axis or blockstride.report(pipe)["parallel"][axis] == 2
