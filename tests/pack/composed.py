"""Patches for Wan that are put together from a place, an effect, a start and a kind of state."""

import array
import collections
import itertools
import types
from contextlib import contextmanager
from unittest import mock

import comfy.ldm.wan.model as wan
import numpy as np
import torch

from . import variables
from .habits import around_the_run


class Slots:
    __slots__ = ("count",)


def _in_a_dict():
    state = {"inner": {"count": 0}}

    def advance():
        state["inner"]["count"] += 1
        return state["inner"]["count"]

    return advance


def _in_slots():
    state = Slots()
    state.count = 0

    def advance():
        state.count += 1
        return state.count

    return advance


def _in_a_buffer(buffer):
    def advance():
        buffer[0] += 1
        return int(buffer[0])

    return advance


def _in_a_rolled_tensor():
    """Its sum never changes."""
    state = torch.arange(16.0)
    return lambda: int(state.copy_(state.roll(-1))[0])


def _in_two_views():
    state = torch.zeros(4)
    first = state[:1]
    return lambda: int(state.add_(1).sum() * 0 + first[0])


def _in_a_generator(generator):
    return lambda: 9 * generator.random()


def _in_an_order():
    state = collections.OrderedDict.fromkeys(range(5))

    def advance():
        state.move_to_end(first := next(iter(state)))
        return first

    return advance


def _in_a_file():
    variables.count = 0

    def advance():
        variables.count += 1
        return variables.count

    return advance


def _in_an_iterator():
    counter = itertools.count()
    return lambda: next(counter)


STATES = {
    "none": lambda: lambda: 1,
    "dict": _in_a_dict,
    "slots": _in_slots,
    "numpy": lambda: _in_a_buffer(np.zeros(3)),
    "uint8": lambda: _in_a_buffer(torch.zeros(3, dtype=torch.uint8)),
    "parameter": lambda: _in_a_buffer(torch.nn.Parameter(torch.zeros(3), requires_grad=False)),
    "bytearray": lambda: _in_a_buffer(bytearray(3)),
    "array": lambda: _in_a_buffer(array.array("i", [0])),
    "large": lambda: _in_a_buffer(torch.zeros(2**19)),
    "rolled": _in_a_rolled_tensor,
    "views": _in_two_views,
    "generator": lambda: _in_a_generator(np.random.default_rng(0)),
    "legacy generator": lambda: _in_a_generator(np.random.RandomState(0)),
    "order": _in_an_order,
    "file": _in_a_file,
    "iterator": _in_an_iterator,
}


def composed(
    model,
    place,
    effect,
    start=0,
    told_by="text",
    state="none",
    advanced_by="patch",
    block=2,
    nonce="",
):
    """From step `start` on, it scales or mixes tokens, by a strength that its state gives.

    The host tells it the step by a text or by a nested number, and may advance the state in the
    patch's stead.
    """
    advance = STATES[state]()
    told = {"phase": "waiting", "nested": {"ramp": 0.0, "strength": 1}}
    steps = []

    def on_the_host(executor, *args, **kwargs):
        has_started = len(steps) >= start
        steps.append(None)
        told["phase"] = "acting" if has_started or told_by != "text" else "waiting"
        told["nested"]["ramp"] = 1.0 if has_started or told_by == "text" else 0.0
        if advanced_by == "host":
            told["nested"]["strength"] = advance()
        return executor(*args, **kwargs)

    def change(x):
        strength = advance() if advanced_by == "patch" else told["nested"]["strength"]
        if told["phase"] != "acting" or not told["nested"]["ramp"]:
            return x
        return x + (0.2 + 0.05 * (strength % 7)) * (x.roll(5, 1) if effect == "mix" else x)

    model.add_wrapper("predict_noise", on_the_host)
    _PLACES[place](model, f"diffusion_model.blocks.{block}", change)


def _on_a_forward(model, path, change):
    module = model.get_model_object(path)

    def forward(self, *args, **kwargs):
        return change(type(self).forward(self, *args, **kwargs))

    model.add_object_patch(f"{path}.forward", types.MethodType(forward, module))


def _as_a_hook(model, path, change):
    layer = model.get_model_object(f"{path}.ffn.2")
    around_the_run(
        model,
        lambda guider: layer.register_forward_hook(lambda module, args, output: change(output)),
    )


def _as_an_override(model, path, change):
    def override(attention, *args, **kwargs):
        return change(attention(*args, **kwargs))

    model.model_options["transformer_options"]["optimized_attention_override"] = override


def _around_the_block(model, path, change):
    def replace(args, extra):
        return {"img": change(extra["original_block"](args)["img"])}

    model.set_model_patch_replace(replace, "dit", "double_block", int(path.rpartition(".")[2]))


def _in_the_class(model, path, change):
    stock = wan.WanSelfAttention.forward

    def forward(self, *args, **kwargs):
        return change(stock(self, *args, **kwargs))

    around_the_run(
        model, lambda guider: mock.patch.object(wan.WanSelfAttention, "forward", forward)
    )


_PLACES = {
    "layer": lambda model, path, change: _on_a_forward(model, f"{path}.ffn.0", change),
    "attention": lambda model, path, change: _on_a_forward(model, f"{path}.self_attn", change),
    "block": _on_a_forward,
    "hook": _as_a_hook,
    "override": _as_an_override,
    "around": _around_the_block,
    "class": _in_the_class,
}


def edit(model, what, block=1):
    """Changes the loaded model for good, as its node runs."""
    module = model.get_model_object(f"diffusion_model.blocks.{block}")
    if what == "one number":
        module.ffn[2].weight.data[5, 7] = 4.0
    elif what == "layer attribute":
        module.self_attn.norm_k.eps = 3.0
    elif what == "module":
        module.ffn[1] = torch.nn.ReLU()
    elif what == "weight":
        module.ffn[0].bias = torch.nn.Parameter(
            torch.ones_like(module.ffn[0].bias), requires_grad=False
        )


def edit_in_step(model, step):
    """Doubles a weight in the middle of the run, through `.data`, and halves it afterwards."""
    weight = model.get_model_object("diffusion_model.blocks.1.ffn.2.weight")

    def on_the_host(executor, x, timestep, options, *args, **kwargs):
        if timestep[0] == options["transformer_options"]["sample_sigmas"][step]:
            weight.data[5, 7:20] *= 8
            edits.append(None)
        return executor(x, timestep, options, *args, **kwargs)

    @contextmanager
    def undone(guider):
        yield
        weight.data[5, 7:20] /= 8 ** len(edits)
        edits.clear()

    edits = []
    around_the_run(model, undone)
    model.add_wrapper("predict_noise", on_the_host)


def know_layers_by_id(model):
    strengths = {id(model.get_model_object("diffusion_model.blocks.1.ffn")): 3.0}

    def forward(self, x):
        return strengths.get(id(self), 1.0) * torch.nn.Sequential.forward(self, x)

    layer = model.get_model_object("diffusion_model.blocks.1.ffn")
    model.add_object_patch("diffusion_model.blocks.1.ffn.forward", types.MethodType(forward, layer))


def hook_every_module(model):
    def hook(module, args, output):
        return 1.5 * output if isinstance(module, torch.nn.GELU) else output

    around_the_run(model, lambda guider: torch.nn.modules.module.register_module_forward_hook(hook))


def make_seamless(model):
    """For each run, as a node for seamless tiles does."""

    @contextmanager
    def circular(guider):
        layers = [layer for layer in model.model.modules() if isinstance(layer, torch.nn.Conv2d)]
        for layer in layers:
            layer.padding_mode = "circular"
        yield
        for layer in layers:
            layer.padding_mode = "zeros"

    around_the_run(model, circular)
