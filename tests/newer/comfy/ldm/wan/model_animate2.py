"""A stand-in for Wan Animate 2: blocks are called by other methods, and each frame also sees one
frame of the pose.
"""

import os

import torch
from comfy.ldm.stand_in_parts import attend as optimized_attention
from comfy.ldm.stand_in_parts import normed, of_time, places, tokens_of
from torch import nn


class Attention(nn.Module):
    def __init__(self, width, heads, linear):
        super().__init__()
        self.num_heads, self.q, self.kv, self.o = (
            heads,
            *(linear(width, count * width) for count in (1, 2, 1)),
        )

    def keys(self, x, freqs):
        k, v = self.kv(x).unflatten(2, (2, self.num_heads, -1)).unbind(2)
        return k * freqs, v

    def over(self, q, k, v, options):
        return optimized_attention(
            q, k.flatten(2), v.flatten(2), self.num_heads, transformer_options=options
        )

    def forward_gen(self, x, freqs, pose, hw, buffers, transformer_options):
        q, (k, v) = self.q(x), self.keys(x, freqs)
        if pose[0] is None:
            return self.o(self.over(q, k, v, transformer_options))
        *both, result = buffers
        result[:, :hw] = self.over(q[:, :hw], k, v, transformer_options)
        for at in range(hw, x.shape[1], hw):
            for buffer, own, further in zip(both, (k, v), pose, strict=True):
                buffer.copy_(torch.cat([own, further[:, at - hw : at]], 1))
            result[:, at : at + hw] = self.over(q[:, at : at + hw], *both, transformer_options)
        return self.o(result)


class Block(nn.Module):
    def __init__(self, width, inner, heads, linear):
        super().__init__()
        self.self_attn = Attention(width, heads, linear)
        self.ffn = nn.Sequential(linear(width, inner), nn.GELU(), linear(inner, width))

    def kv_from_input(self, x_pose, freqs):
        return self.self_attn.keys(normed(x_pose), freqs)

    def forward_pose(self, x, freqs, transformer_options):
        attention, (k, v) = self.self_attn, self.self_attn.keys(normed(x), freqs)
        x = x + attention.o(attention.over(attention.q(normed(x)), k, v, transformer_options))
        return x + self.ffn(normed(x)), k, v

    def forward_gen(self, x, e, freqs, context, k_pose, v_pose, hw, buffers, transformer_options):
        pose, options = (k_pose, v_pose), transformer_options
        x = x + self.self_attn.forward_gen(
            normed(x), freqs, pose, hw, buffers, transformer_options=options
        )
        return x + e * self.ffn(normed(x) + context)


class PoseBranchCache:
    def __init__(self, store_device):
        self.store_device, self.inputs = store_device, []

    def free(self):
        self.inputs = []


class WanAnimate2Model(nn.Module):
    def __init__(
        self,
        dim,
        ffn_dim,
        num_heads,
        num_layers,
        text_dim,
        dtype=None,
        device=None,
        operations=None,
        **rest,
    ):
        super().__init__()

        def linear(*sizes):
            return operations.Linear(*sizes, dtype=dtype, device=device)

        self.dtype, self.patch_size, self.num_heads = dtype, (1, 2, 2), num_heads
        self.patch_embedding = operations.Conv3d(
            16, dim, self.patch_size, self.patch_size, dtype=dtype, device=device
        )
        self.text_embedding, self.time_embedding, self.head = (
            linear(text_dim, dim),
            linear(2, dim),
            linear(dim, 64),
        )
        self.blocks = nn.ModuleList(
            Block(dim, ffn_dim, num_heads, linear) for _ in range(num_layers)
        )

    def forward(self, x, timestep, context, pose_latents=None, transformer_options={}, **kwargs):  # noqa: B006
        stream, hw, options = (
            tokens_of(self.patch_embedding(x)),
            x.shape[3:].numel() // 4,
            transformer_options,
        )
        e, text = (
            self.time_embedding(of_time(timestep / 1000).to(x)),
            self.text_embedding(context).mean(1, keepdim=True),
        )
        freqs, keys, cache = places(stream.shape[1], x), (None, None), options.get("animate2_cache")
        shape = len(x), stream.shape[1] + hw, self.num_heads, stream.shape[2] // self.num_heads
        garbage = 1e3 * (1 + os.getpid() % 97)  # as in memory that is not initialised
        buffers = tuple(x.new_full(size, garbage) for size in (shape, shape, stream.shape))
        pose = None if pose_latents is None else tokens_of(self.patch_embedding(pose_latents))
        for options["block_index"], block in enumerate(self.blocks):
            if pose is not None and cache and len(cache.inputs) == len(self.blocks):
                keys = block.kv_from_input(
                    cache.inputs[options["block_index"]].expand_as(pose), freqs[:, hw:]
                )
            elif pose is not None:
                cache.inputs.append(pose[:1].clone()) if cache else None
                pose, *keys = block.forward_pose(pose, freqs[:, hw:], options)
            stream = block.forward_gen(stream, e, freqs, text, *keys, hw, buffers, options)
        return self.head(normed(stream)).transpose(1, 2).reshape(x.shape)
