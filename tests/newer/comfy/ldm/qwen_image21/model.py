"""A stand-in for Qwen-Image 2.1: attention is a closure, and the prefix's keys are stored in a call
of their own.
"""

import torch
from comfy.ldm.stand_in_parts import ComfyAttention, gated, normed, of_time, places, tokens_of
from comfy.ldm.stand_in_parts import attend as optimized_attention
from torch import nn


class Block(nn.Module):
    def __init__(self, width, heads, linear):
        super().__init__()
        self.heads, self.comfy_attention = heads, ComfyAttention()
        self.qkv, self.to_out = linear(width, 3 * width), linear(width, width)
        self.img_mlp = nn.ModuleDict(
            {"gate_up": linear(width, 6 * width), "out": linear(3 * width, width)}
        )

    def forward(self, x, mod, pe, attn_fn, prefix_len, transformer_options={}):  # noqa: B006
        q, k, v = self.qkv(normed(x)).unflatten(2, (3, self.heads, -1)).unbind(2)
        x += self.to_out(attn_fn(q * pe, k * pe, v, self.heads, self.comfy_attention))
        change = self.img_mlp["out"](gated(self.img_mlp["gate_up"](normed(x))))
        x[:, :prefix_len] += change[:, :prefix_len]
        x[:, prefix_len:] += change[:, prefix_len:] * mod
        return x


def _over(options, held=None, prefix=0):
    def attend(q, k, v, heads, own):
        given = {"transformer_options": options, "preferred_attention": own}
        if held:
            k, v = torch.cat([held[0], k], 1), torch.cat([held[1], v], 1)
        runs = [(q[:, :prefix], k[:, :prefix], v[:, :prefix])] * bool(prefix) + [
            (q[:, prefix:], k, v)
        ]
        return torch.cat(
            [optimized_attention(*(x.flatten(2) for x in run), heads, **given) for run in runs], 1
        )

    return attend


def _storing(options, store):
    def attend(q, k, v, heads, own):
        store.append((k.clone(), v.clone()))
        return _over(options)(q, k, v, heads, own)

    return attend


class QwenImage21Transformer2DModel(nn.Module):
    def __init__(
        self,
        in_channels=64,
        num_layers=32,
        attention_head_dim=128,
        num_attention_heads=32,
        context_in_dim=4096,
        dtype=None,
        device=None,
        operations=None,
        **rest,
    ):
        super().__init__()

        def linear(*sizes):
            return operations.Linear(*sizes, dtype=dtype, device=device)

        width, self.dtype = attention_head_dim * num_attention_heads, dtype
        self.txt_in, self.img_in = linear(context_in_dim, width), linear(in_channels, width)
        self.modulation, self.proj_out = linear(2, width), linear(width, in_channels)
        self.transformer_blocks = nn.ModuleList(
            Block(width, num_attention_heads, linear) for _ in range(num_layers)
        )
        self.reset_prefix_cache(False)

    def reset_prefix_cache(self, enabled):
        self.prefix_cache, self.prefix_cache_enabled = None, enabled

    def select_prefix_cache(self, key, cache_bytes, device, options):
        if (
            options.get("device") == "off"
            or self.current_patcher.get_free_memory(device) < cache_bytes
        ):
            return None, False
        self.prefix_cache = self.prefix_cache or {}
        return self.prefix_cache.setdefault(key, []), bool(self.prefix_cache[key])

    def forward(self, x, timestep, context, ref_latents=(), transformer_options={}, **kwargs):  # noqa: B006
        options, mod = transformer_options, self.modulation(of_time(timestep))
        first = torch.cat(
            [self.txt_in(context), *(self.img_in(tokens_of(one)) for one in ref_latents)], 1
        )
        stream, length, cache, filled = self.img_in(tokens_of(x)), first.shape[1], None, False
        pe = places(length + stream.shape[1], x)
        if self.prefix_cache_enabled:
            key = *context.shape, float(context.sum())
            cache, filled = self.select_prefix_cache(
                key, 1, x.device, options.get("qwen_image21_cache", {})
            )
        if cache is None:
            stream = torch.cat([first, stream], 1)
        elif not filled:
            cache.clear()
        for options["block_index"], block in enumerate(self.transformer_blocks):
            if cache is None:
                stream = block(stream, mod, pe, _over(options, prefix=length), length, options)
                continue
            if not filled:
                first = block(first, mod, pe[:, :length], _storing(options, cache), length, options)
            stream = block(
                stream,
                mod,
                pe[:, length:],
                _over(options, cache[options["block_index"]]),
                0,
                options,
            )
        return (
            self.proj_out(normed(stream[:, -x.shape[2:].numel() :]))
            .transpose(1, 2)
            .reshape(x.shape)
        )
