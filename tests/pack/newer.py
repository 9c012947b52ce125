"""Each makes one change that a ComfyUI after 0.30 has made, or does what one of its nodes does."""

import weakref
from functools import partial
from unittest import mock

import torch
from comfy import cli_args
from comfy.ldm.modules import attention

from .logs import kernel, log
from .nodes_sparse_attention import near_keys, sparse_attention  # noqa: F401


def _during_the_run(model, change):
    def changed(executor, *given, **kwargs):
        with change():
            return executor(*given, **kwargs)

    model.add_wrapper("outer_sample", changed)


def rows_of_a_mask(model):
    """H3 under a denoise mask: the video's segment has a row of the modulation for each token."""

    def by_token(block, given):
        x, time, (*others, (start, stop, row)), *rest = given
        return (
            x,
            time,
            [*others, (start, stop, torch.where(torch.arange(stop - start) % 3 > 0, row, 1))],
            *rest,
        )

    for block in model.get_model_object("diffusion_model").blocks:
        _during_the_run(model, partial(block.register_forward_pre_hook, by_token))


def replace_attention(model):
    """H3's block takes its attention as an argument.

    A node gives one from the second step on, which keeps things.
    """
    blocks, kept = model.get_model_object("diffusion_model").blocks, {}

    def forward(block, x, t_emb, mod_segments, rope_freqs, transformer_options={}, attention=None):  # noqa: B006
        x = stock(block, x, t_emb, mod_segments, rope_freqs, transformer_options)
        return x if attention is None else x + attention(x)

    def mean_of_the_last(x):
        mean, kept["mean"], kept["input"] = kept.get("mean", 0), x.mean(0), weakref.ref(x)
        return 0.1 * (x.roll(1, 0) + mean)

    def give(block, given, kwargs):
        late = kwargs["transformer_options"]["sigmas"][0] < 0.999
        return given, kwargs | ({"attention": mean_of_the_last} if late else {})

    stock = type(blocks[0]).forward
    model.add_callback("on_cleanup", lambda patcher: kept.clear())
    _during_the_run(model, partial(mock.patch.object, type(blocks[0]), "forward", forward))
    _during_the_run(model, partial(blocks[1].register_forward_pre_hook, give, with_kwargs=True))


def name_a_kernel(model):
    """As a checkpoint does, for the second block alone."""
    own = model.get_model_object("diffusion_model").single_blocks[1].comfy_attention
    function = attention.wrap_attn(
        kernel(partial(near_keys, attention.attention_pytorch.__wrapped__))
    )
    _during_the_run(model, partial(mock.patch.object, own, "function", function))


def log_the_compiler(model, path):
    @kernel
    def override(function, *given, **kwargs):
        log(path, off=getattr(cli_args.args, "disable_comfy_compiler", False))
        return function(*given, **kwargs)

    model.model_options["transformer_options"]["optimized_attention_override"] = override


def cache_the_pose(model):
    from comfy.ldm.wan.model_animate2 import PoseBranchCache

    model.model_options["transformer_options"]["animate2_cache"] = cache = PoseBranchCache(
        torch.device("cpu")
    )
    model.add_callback("on_cleanup", lambda patcher: cache.free())


def store_no_prefix(model):
    model.model_options["transformer_options"]["qwen_image21_cache"] = {"device": "off"}
