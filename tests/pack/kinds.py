"""One small patch of each kind that other packs make, on Wan."""

import functools
import os
import random
import socket
import types
from unittest import mock

import comfy.ldm.wan.model as wan
import comfy.model_patcher
import torch
from comfy.patcher_extension import PatcherInjection

from .logs import log

STEPS = 0


def _replace(model, path, forward, blocks=range(6)):
    for index in blocks:
        module = model.get_model_object(name := f"diffusion_model.blocks.{index}{path}")
        model.add_object_patch(f"{name}.forward", types.MethodType(forward, module))


def _around(model, change, index=1):
    def replace(args, extra):
        return (out := extra["original_block"](args)) | {"img": change(out["img"])}

    model.set_model_patch_replace(replace, "dit", "double_block", index)


def _for_the_run(model, change):
    def changed(executor, *args, **kwargs):
        with change():
            return executor(*args, **kwargs)

    model.add_wrapper("outer_sample", changed)


def by_the_batch(model):
    """As NAG does: it acts on the first half of a batch, and takes a batch of one
    for a positive.
    """

    def forward(self, x, *args, **kwargs):
        self.strength = 3.0
        out = type(self).forward(self, x, *args, **kwargs)
        out[: max(len(x) // 2, 1)] *= self.strength
        return out

    _replace(model, ".cross_attn", forward)


def override_by_the_batch(model):
    def override(attention, q, *args, **kwargs):
        out = attention(q, *args, **kwargs)
        out[: max(len(q) // 2, 1)] *= 2
        return out

    model.model_options["transformer_options"]["optimized_attention_override"] = override


def in_chunks(model):
    def forward(self, x):
        return 1.5 * torch.cat(
            [torch.nn.Sequential.forward(self, part) for part in x.chunk(2, 1)], 1
        )

    _replace(model, ".ffn", forward)


def by_frames(model):
    """As Enhance-A-Video does.

    It fails on a rank whose tokens make no whole frames, but not on every rank.
    """

    def forward(self, x, *args, **kwargs):
        score = x.unflatten(1, (11 if x.shape[1] == 22 else 3, -1)).mean(1).std()
        return type(self).forward(self, x, *args, **kwargs) * (1 + score)

    _replace(model, ".self_attn", forward)


def _late_tokens(stock):
    @functools.wraps(stock)
    def forward(self, x, *args, **kwargs):
        out = stock(self, x, *args, **kwargs)
        out[:, 40:] *= 1.2
        return out

    return forward


def by_place(model):
    _replace(model, "", _late_tokens(wan.WanAttentionBlock.forward), [3])


def by_place_in_the_class(model):
    _for_the_run(
        model,
        lambda: mock.patch.object(
            wan.WanAttentionBlock, "forward", _late_tokens(wan.WanAttentionBlock.forward)
        ),
    )


def in_the_hosts_file(model):
    stock = wan.apply_rope1
    _for_the_run(
        model, lambda: mock.patch.object(wan, "apply_rope1", lambda x, freqs: 1.5 * stock(x, freqs))
    )


def across_heads(model):
    def override(attention, q, k, v, heads, **kwargs):
        return attention(q, k, v, heads, **kwargs).flip(-1)

    model.model_options["transformer_options"]["optimized_attention_override"] = override


def mix_from_step_two(model):
    def forward(self, x, freqs, transformer_options):
        out = type(self).forward(self, x, freqs, transformer_options)
        return out + out.roll(1, 1) if transformer_options["sigmas"][0] < 0.99 else out

    _replace(model, ".self_attn", forward)


def mix_once_told(model):
    """A wrapper on the host counts the steps for it."""
    step = 1

    def forward(self, x):
        out = torch.nn.Sequential.forward(self, x)
        return out + out.roll(1, 1) if step > 2 else out

    def wrapper(apply, call):
        nonlocal step
        step = 1 + int(
            (call["c"]["transformer_options"]["sample_sigmas"] > call["timestep"][0]).sum()
        )
        return apply(call["input"], call["timestep"], **call["c"])

    _replace(model, ".ffn", forward)
    model.set_model_unet_function_wrapper(wrapper)


def count_in_blocks(model):
    """Closures that share a variable, and a global."""
    calls = 0

    def counter(step):
        def forward(self, x):
            global STEPS
            nonlocal calls
            calls, STEPS = calls + step, STEPS + 1
            return torch.nn.Sequential.forward(self, x) * (1 + calls % 5 + STEPS % 3)

        return forward

    def reset(patcher):
        global STEPS
        nonlocal calls
        calls = STEPS = 0

    _replace(model, ".ffn", counter(1), [1])
    _replace(model, ".ffn", counter(2), [2])
    model.add_callback("on_pre_run", reset)


def skip_by_value(model):
    """As TeaCache does: it keeps tensors on the model, decides by them, and a wrapper on the host
    clears them.
    """
    transformer = model.get_model_object("diffusion_model")

    def forward(self, x, *args, **kwargs):
        if (
            hasattr(self, "latest")
            and (x - self.latest["x"]).abs().mean() < 9
            and not self.latest.pop("used", False)
        ):
            self.latest["used"] = True
            return self.latest["out"] + 0.1 * x
        self.latest = {"x": x, "out": type(self).forward_orig(self, x, *args, **kwargs)}
        return self.latest["out"]

    def wrapper(apply, call):
        if call["timestep"][0] > 0.99:
            vars(transformer).pop("latest", None)
        with mock.patch.object(transformer, "forward_orig", types.MethodType(forward, transformer)):
            return apply(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


def read_on_the_host(model):
    seen = torch.zeros(1)

    def wrapper(apply, call):
        seen.zero_()
        return apply(call["input"], call["timestep"], **call["c"]) * seen

    _around(model, lambda x: x + 0 * seen.add_(x.std()))
    model.set_model_unet_function_wrapper(wrapper)


def draw(model):
    def forward(self, x):
        return torch.nn.Sequential.forward(self, x) + torch.randn_like(x) * random.random()

    _replace(model, ".ffn", forward, [2])
    model.add_callback("on_pre_run", lambda patcher: random.seed(1))
    model.set_model_sampler_post_cfg_function(lambda args: args["denoised"] + torch.rand(()))


def hold_an_adapter(model):
    """As PuLID does: a model of its own, loaded beside this one, and a clone of this one."""
    torch.manual_seed(0)
    adapter = comfy.model_patcher.ModelPatcher(
        torch.nn.Sequential(torch.nn.Linear(96, 96)), model.load_device, model.offload_device
    )
    clone = model.clone()
    model.set_additional_models("adapter", [adapter])
    _around(model, lambda x: x + adapter.model(x) * clone.model.diffusion_model.num_heads)


def clone_to_prepare(model):
    model.add_wrapper(
        "prepare_sampling",
        lambda executor, patcher, *args, **kw: executor(patcher.clone(), *args, **kw),
    )
    _around(model, lambda x: 0.5 * x)


def change_as_it_loads(model):
    def set_heads(heads):
        return lambda patcher, *_: setattr(
            patcher.model.diffusion_model.rope_embedder, "theta", heads
        )

    model.add_callback("on_pre_run", set_heads(3.0))
    model.add_callback("on_cleanup", set_heads(10000.0))


def replace_a_module(model):
    class Doubled(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return 2 * self.inner(x)

    model.add_object_patch(
        name := "diffusion_model.blocks.2.ffn", Doubled(model.get_model_object(name))
    )


def edit_a_weight(model):
    weight = model.get_model_object("diffusion_model.blocks.1.ffn.0.weight")

    def edited(executor, *args, **kwargs):
        weight.mul_(2)
        try:
            return executor(*args, **kwargs)
        finally:
            weight.div_(2)

    model.add_wrapper("outer_sample", edited)


def inject_a_hook(model):
    layer, hooks = model.get_model_object("diffusion_model.blocks.1.ffn.2"), []

    def inject(patcher):
        hooks.append(layer.register_forward_hook(lambda module, args, out: 3 * out))

    model.set_injections(
        "theirs", [PatcherInjection(inject, lambda patcher: hooks and hooks.pop().remove())]
    )


def compile_parts(model):
    @torch.compiler.disable
    def doubled(x):
        return 2 * x

    @torch.compile(backend="eager")
    def override(attention, *args, **kwargs):
        return attention(*args, **kwargs)

    _around(model, doubled)
    model.model_options["transformer_options"]["optimized_attention_override"] = override


def keep_the_input(model):
    """On Flux. It also leaves the options out, as old copies of a model's forward do."""

    def replace(args, extra):
        kept, block = args["img"], model.get_model_object("diffusion_model.double_blocks.1")
        img, txt = block(img=kept, txt=args["txt"], vec=args["vec"], pe=args["pe"])
        return {"img": img + kept, "txt": txt}

    model.set_model_patch_replace(replace, "dit", "double_block", 1)


def log_calls(model, path):
    def wrapper(apply, call):
        log(path, sigma=call["timestep"][0].item(), branches=call["cond_or_uncond"])
        return apply(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


@functools.cache
def _remembered():
    return {}


def remember_by_functools(model):
    _remembered()["scale"] = 1.5
    _around(model, lambda x: x * _remembered().get("scale", 1))


def hold_a_socket(model):
    pair = socket.socketpair()
    _around(model, lambda x: x * len(pair))


def go_by_the_process(model):
    host = os.getpid()
    _around(model, lambda x: x * (1 + (os.getpid() - host) % 1000))


def work_only_on_the_host(model):
    host = os.getpid()
    _around(model, lambda x: x * {host: 2}[os.getpid()])
