"""Patches that hold on to the model, or to a part of it, as other packs' patches do."""

import types
from functools import partial

from comfy.weight_adapter import LoRAAdapter

HELD = []


def renew(model, nonce):
    """A new nonce makes the nodes after it run again."""


def close_over_a_block(model):
    block = model.get_model_object("diffusion_model.blocks.0")

    def forward(*args, **kwargs):
        return 1.1 * type(block).forward(block, *args, **kwargs)

    model.add_object_patch("diffusion_model.blocks.0.forward", forward)


def bind_to_a_layer(model):
    layer = model.get_model_object("diffusion_model.blocks.0.self_attn.v")

    def forward(self, x):
        return 0.5 * type(self).forward(self, x)

    bound = types.MethodType(forward, layer)
    model.add_object_patch("diffusion_model.blocks.0.self_attn.v.forward", bound)


class Caller:
    def __init__(self, patcher):
        self.patcher = patcher

    def __call__(self, scale, apply_model, call):
        return scale * self.patcher.model.apply_model(call["input"], call["timestep"], **call["c"])


def call_through_an_earlier_clone(model):
    model.set_model_unet_function_wrapper(partial(Caller(model.parent), 0.9))


def edit_in_place(model):
    network = model.model.diffusion_model
    network.blocks[1].norm1.eps = 0.5
    network.blocks[2].register_forward_hook(lambda block, args, output: 1.1 * output)
    network.head.head.bias.data += 0.1


def hold_in_a_global(model):
    HELD[:] = [model.model]

    def wrapper(apply_model, call):
        return 0.9 * HELD[0].apply_model(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


class OwnAdapter(LoRAAdapter):
    """It might look at the step."""


def use_its_own_adapter(model):
    key = "diffusion_model.blocks.0.self_attn.v.weight"
    strength, adapter, *rest = model.patches[key][0]
    model.patches[key] = [(2 * strength, OwnAdapter(set(), adapter.weights), *rest)]
