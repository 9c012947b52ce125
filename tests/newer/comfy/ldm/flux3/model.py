"""A stand-in for FLUX 3: each kind of token has early blocks of its own, and the picture comes
first.
"""

import torch
from comfy.ldm.stand_in_parts import ComfyAttention, gated, normed, of_time, places, tokens_of
from comfy.ldm.stand_in_parts import attend as optimized_attention
from torch import nn


class Block(nn.Module):
    def __init__(self, width, heads, linear):
        super().__init__()
        self.num_heads, self.comfy_attention = heads, ComfyAttention()
        self.qkv, self.attn_out = linear(width, 3 * width), linear(width, width)
        self.mlp_in, self.mlp_out = linear(width, 6 * width), linear(3 * width, width)

    def forward(self, x, spans, pe, transformer_options={}):  # noqa: B006
        q, k, v = self.qkv(normed(x)).chunk(3, -1)
        given = {
            "transformer_options": transformer_options,
            "preferred_attention": self.comfy_attention,
        }
        change = self.attn_out(
            optimized_attention(q * pe[..., 0], k * pe[..., 0], v, self.num_heads, **given)
        )
        change += self.mlp_out(gated(self.mlp_in(normed(x))))
        for start, stop, gate in spans:
            x[:, start:stop] += change[:, start:stop] * gate
        return x


class Flux3(nn.Module):
    def __init__(
        self,
        hidden_size=3072,
        num_heads=24,
        depth=5,
        depth_single_blocks=28,
        flow_map=False,
        dtype=None,
        device=None,
        operations=None,
        **rest,
    ):
        super().__init__()

        def linear(*sizes):
            return operations.Linear(*sizes, dtype=dtype, device=device)

        def blocks(count):
            return nn.ModuleList(Block(hidden_size, num_heads, linear) for _ in range(count))

        self.dtype, self.flow_map = dtype, flow_map
        self.img_in, self.txt_in = linear(128, hidden_size), linear(20480, hidden_size)
        self.time_in, self.final_layer = linear(2, hidden_size), linear(hidden_size, 128)
        self.content_mode_blocks = nn.ModuleDict({"image": blocks(depth), "image_cond": blocks(1)})
        self.txt_mode_blocks, self.single_blocks = blocks(1), blocks(depth_single_blocks)

    def _early(self, blocks, x, gate=0.5, options={}):  # noqa: B006
        for block in blocks:
            x = block(x, [(0, x.shape[1], gate)], places(x.shape[1], x), options)
        return x

    def preprocess_conds(self, context, ref_latents=None):
        references = ref_latents and self.img_in(torch.cat(list(map(tokens_of, ref_latents)), 1))
        references = ref_latents and self._early(self.content_mode_blocks["image_cond"], references)
        return self._early(self.txt_mode_blocks, self.txt_in(context)), references

    def forward(
        self,
        x,
        timestep,
        context,
        txt_states=None,
        ref_states=None,
        transformer_options={},  # noqa: B006
        **kwargs,
    ):
        gate, size = self.time_in(of_time(timestep)), x.shape[2:].numel()
        if self.flow_map:
            later = transformer_options["sample_sigmas"]
            gate = gate * (1 + later[(later == timestep[0]).nonzero().item() + 1])
            txt_states, ref_states = self.preprocess_conds(context)
        picture = self._early(
            self.content_mode_blocks["image"], self.img_in(tokens_of(x)), gate, transformer_options
        )
        stream = torch.cat([one for one in (picture, ref_states, txt_states) if one is not None], 1)
        spans, pe = [(0, size, gate), (size, stream.shape[1], 0.5)], places(stream.shape[1], x)
        for transformer_options["block_index"], block in enumerate(self.single_blocks):
            stream = block(stream, spans, pe, transformer_options)
        return self.final_layer(normed(stream[:, :size])).transpose(1, 2).reshape(x.shape)
