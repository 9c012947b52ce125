"""Nodes that patch a model the way other packs do, and that look inside ComfyUI's process."""

import copy
import json
import os
import signal
import sys
import threading
import time
import types
from pathlib import Path

import comfy.model_management
import comfy.model_patcher
import torch


def watch(model, path, together=1):
    """Logs each attention call. With `together`, each waits until that many processes are inside one at its sigma."""

    def override(attention, q, k, v, heads, **kwargs):
        options = kwargs["transformer_options"]
        axis, sigma = 2 if kwargs.get("skip_reshape") else 1, options["sigmas"][0].item()
        call = {"pid": os.getpid(), "heads": heads, "queries": q.shape[axis], "keys": k.shape[axis], "sigma": sigma}
        call |= {"batch": len(q), "sides": options["cond_or_uncond"], "block": options["block_index"]}
        with open(path, "a") as log:
            log.write(json.dumps(call) + "\n")
        deadline = time.monotonic() + 30
        while together > 1:
            calls = [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]
            if len({call["pid"] for call in calls if call["sigma"] == sigma}) >= together:
                break
            assert time.monotonic() < deadline, "no other process came"
            time.sleep(0.01)
        return attention(q, k, v, heads, **kwargs)

    model.model_options["transformer_options"]["optimized_attention_override"] = override


def fault(model, kind, path=None):
    """Strikes in the second block, on the rank that has one head of the three."""

    def override(attention, q, k, v, heads, **kwargs):
        if heads == 1 and kwargs["transformer_options"]["block_index"] == 1:
            if kind == "raise":
                raise ValueError("the planted fault")
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if not os.path.exists(f"{path}.before"):
                Path(path).touch()
                while os.path.exists(path):
                    time.sleep(0.05)
                Path(f"{path}.before").touch()
        return attention(q, k, v, heads, **kwargs)

    model.model_options["transformer_options"]["optimized_attention_override"] = override


def full_host(model):
    def without_memory(executor, *args, **kwargs):
        real, comfy.model_management.get_free_memory = comfy.model_management.get_free_memory, no_memory
        try:
            return executor(*args, **kwargs)
        finally:
            comfy.model_management.get_free_memory = real

    def no_memory(device=None, torch_free_too=False):
        return (0, 0) if torch_free_too else 0

    model.add_wrapper("outer_sample", without_memory)


def mix_between_blocks(model):
    def replace(args, extra):
        out = extra["original_block"](args)
        return out | {"img": out["img"] + 0.3 * out["img"].roll(1, 1)}

    model.set_model_patch_replace(replace, "dit", "double_block", 1)


def mix_in_blocks(model):
    model.set_model_attn1_output_patch(lambda out, options: out + 0.3 * out.roll(1, 1))


def hold_a_lock(model):
    lock = threading.Lock()

    def replace(args, extra):
        with lock:
            return args

    model.set_model_patch_replace(replace, "dit", "double_block", 1)


def hold_the_patcher_from_step_two(model):
    def wrapper(apply, call):
        conditions = call["c"]
        if call["timestep"][0] < 0.99:
            skip = {"dit": {("double_block", 1): lambda args, extra: model and args}}
            conditions = conditions | {
                "transformer_options": conditions["transformer_options"] | {"patches_replace": skip}
            }
        return apply(call["input"], call["timestep"], **conditions)

    model.set_model_unet_function_wrapper(wrapper)


def hook_during_calls(model):
    block = model.get_model_object("diffusion_model.blocks.1")

    def wrapper(apply, call):
        with block.register_forward_hook(lambda module, args, out: 0.5 * out):
            return apply(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


def predict_twice(model):
    def twice(executor, *args, **kwargs):
        executor(*args, **kwargs)
        return executor(*args, **kwargs)

    model.add_wrapper("predict_noise", twice)


def import_what_only_the_host_has(model):
    module = sys.modules["only_here"] = types.ModuleType("only_here")
    module.skip = lambda args, extra: args
    module.skip.__module__, module.skip.__qualname__ = "only_here", "skip"
    model.set_model_patch_replace(module.skip, "dit", "double_block", 1)


def replace_a_forward(model):
    model.add_object_patch("diffusion_model.blocks.1.forward", lambda x, **kwargs: x)


def become_unknown(model):
    stranger = copy.copy(model.get_model_object("diffusion_model"))
    stranger.__class__ = type("Stranger", (type(stranger),), {})
    model.add_object_patch("diffusion_model", stranger)


def forget_the_recipe(model):
    model.cached_patcher_init = None


def spoil_the_hosts_weights(model):
    """For the length of the run. Only a result that never used them stays finite."""

    def spoiled(executor, *args, **kwargs):
        weight = model.get_model_object("diffusion_model.head.head.weight")
        good = weight.clone()
        weight.fill_(torch.nan)
        try:
            return executor(*args, **kwargs)
        finally:
            weight.copy_(good)

    model.add_wrapper("outer_sample", spoiled)


def watch_loaded_models(model, path):
    def wrapper(apply, call):
        Path(path).write_text(json.dumps(loaded()))
        return apply(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


def loaded():
    return [[type(p.model).__name__, p.loaded_size()] for p in comfy.model_management.loaded_models()]


class Patch:
    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL", {}), "name": ("STRING", {}), "options": ("STRING", {})}}

    def run(self, model, name, options):
        model = model.clone()
        globals()[name](model, **json.loads(options))
        return (model,)


class Inspect:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"nonce": ("STRING", {})}, "optional": {"after": ("*", {}), "model": ("MODEL", {})}}

    def run(self, nonce, after=None, model=None):
        modules = model.model.named_modules() if model else ()
        seen = {"loaded": loaded(), "in_group": torch.distributed.is_initialized()}
        return {"ui": {"seen": [seen | {"wrapped": [name for name, module in modules if "forward" in vars(module)]}]}}


class AskRanks(Inspect):
    """The bytes that each of a rank's models has loaded, by the rank's own count."""

    def run(self, nonce, after=None):
        pool = next(module.POOL for name, module in sys.modules.items() if name.endswith(".hosts.comfy.ranks"))
        job = (lambda rank: [model.patcher.loaded_size() for model in rank.kept.values()],)
        return {"ui": {"bytes": pool.call(dict.fromkeys(pool.workers, job), lambda: None)}}


class SmallUNet:
    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        from comfy.supported_models import SD15

        sizes = {"in_channels": 4, "out_channels": 4, "model_channels": 32, "channel_mult": [1], "num_res_blocks": [1]}
        sizes |= {"transformer_depth": [0], "transformer_depth_output": [0, 0], "transformer_depth_middle": -1}
        model = SD15(sizes | {"image_size": 32, "dtype": torch.float32}).get_model({})
        generator = torch.Generator().manual_seed(0)
        for weight in model.parameters():
            weight.data.normal_(std=0.1, generator=generator)
        return (comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu")),)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (Patch, Inspect, AskRanks, SmallUNet)}
