"""Things that other packs do to a model."""

import inspect
import json
import os
import sys
import threading
import time
import types
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import comfy.model_management
import comfy.model_patcher
import comfy.model_prefetch
import comfy.ops
import torch
from comfy.patcher_extension import PatcherInjection

from .logs import kernel, log


def watch(model, path, together=1):
    """Logs each attention call.

    With `together`, each waits until that many processes are inside one at its sigma.
    """

    @kernel
    def override(attention, q, k, v, heads, **kwargs):
        options = kwargs["transformer_options"]
        axis, sigma = 2 if kwargs.get("skip_reshape") else 1, options["sigmas"][0].item()
        call = {"heads": heads, "queries": q.shape[axis], "keys": k.shape[axis], "sigma": sigma}
        call |= {
            "batch": len(q),
            "branches": options["cond_or_uncond"],
            "block": options.get("block_index"),
        }
        counts, deadline = log(path, **call), time.monotonic() + 30
        while counts and together > 1:
            calls = [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]
            if len({call["pid"] for call in calls if call["sigma"] == sigma}) >= together:
                break
            assert time.monotonic() < deadline, "no other process came"
            time.sleep(0.01)
        return attention(q, k, v, heads, **kwargs)

    model.model_options["transformer_options"]["optimized_attention_override"] = override


def stall(model, path):
    """Once, for as long as a file exists, in the second block, on the rank that has one head of the
    three.
    """

    @kernel
    def override(attention, q, k, v, heads, **kwargs):
        if (
            heads == 1
            and kwargs["transformer_options"]["block_index"] == 1
            and not os.path.exists(f"{path}.before")
        ):
            Path(path).touch()
            while os.path.exists(path):
                time.sleep(0.05)
            Path(f"{path}.before").touch()
        return attention(q, k, v, heads, **kwargs)

    model.model_options["transformer_options"]["optimized_attention_override"] = override


def nothing_free():
    def free_memory(device=None, torch_free_too=False):
        return (0, 0) if torch_free_too else 0

    return mock.patch.object(comfy.model_management, "get_free_memory", free_memory)


def full_host(model):
    def without_memory(executor, *args, **kwargs):
        with nothing_free():
            return executor(*args, **kwargs)

    model.add_wrapper("outer_sample", without_memory)


def full_card(model):
    """ComfyUI makes room only on cards, so its memory management is shown this CPU as one, with
    nothing free.
    """
    management = comfy.model_management

    class Torch:
        def __getattr__(self, name):
            return getattr(torch, name)

        def device(self, *args):
            return torch.device("meta") if args == ("cpu",) else torch.device(*args)

    def load(*args, **kwargs):
        with mock.patch.object(management, "torch", Torch()), nothing_free():
            return stock(*args, **kwargs)

    def crowded(executor, *args, **kwargs):
        with mock.patch.object(management, "load_models_gpu", load):
            return executor(*args, **kwargs)

    stock = management.load_models_gpu
    model.add_wrapper("outer_sample", crowded)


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


def forget_the_recipe(model):
    model.cached_patcher_init = None


def watch_loaded_models(model, path):
    @kernel
    def wrapper(apply, call):
        Path(path).write_text(json.dumps(loaded()))
        return apply(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


def loaded():
    return [
        [type(p.model).__name__, p.loaded_size()]
        for p in comfy.model_management.loaded_models()
        if p
    ]


def watch_layer(model, path, layer):
    """As a bypass LoRA sits on a layer."""
    module = model.get_model_object(f"diffusion_model.{layer}")

    @kernel
    def forward(x):
        log(path, rows=x.shape[:-1].numel())
        return type(module).forward(module, x)

    spy = PatcherInjection(
        lambda _: setattr(module, "forward", forward), lambda _: vars(module).pop("forward", None)
    )
    model.set_injections("bypass_lora", [spy])


def count_calls(model):
    calls = []

    def replace(args, extra):
        calls.append(1)
        return {"img": extra["original_block"](args)["img"] / len(calls)}

    model.set_model_patch_replace(replace, "dit", "double_block", 1)


def nudge(model, size):
    model.set_model_unet_function_wrapper(
        lambda apply, call: apply(call["input"] * (1 + size), call["timestep"], **call["c"])
    )


def halve_a_weight(model):
    model.add_weight_wrapper("diffusion_model.blocks.1.ffn.0.weight", lambda weight: weight / 2)


def multiply_quantised(model, path=os.devnull):
    """As on a card with kernels for the format. On a CPU, ComfyUI would only dequantise the
    weights.

    Where torch has no kernel either, ComfyUI multiplies the two quantised operands after
    dequantising them.
    """

    def no_kernel(*args, **kwargs):
        scales = kwargs.get("scale_a")
        log(path, scale=scales[1].item() if isinstance(scales, list) else 0)
        raise RuntimeError("no kernel")

    # It is never undone: ComfyUI ejects an old model's injections whenever that is collected, even
    # amid another's run.
    use = PatcherInjection(
        lambda _: setattr(torch.nn.functional, "scaled_mm", no_kernel), lambda _: None
    )
    for name, module in model.model.named_modules():
        if getattr(module, "quant_format", None):
            model.set_injections("bypass_lora", [use] * (module.quant_format != "int8_tensorwise"))
            model.add_object_patch(f"{name}._full_precision_mm", False)


def need_room(model, share, path):
    """After the first step, ComfyUI takes back a share of what the ranks have loaded, as
    `free_memory` does.
    """

    @kernel
    def wrapper(apply, call):
        if call["timestep"][0] < 0.99:
            management = comfy.model_management
            for entry in [
                e for e in management.current_loaded_models if type(e.model).__name__ == "Proxy"
            ]:
                before = entry.model.loaded_size()
                if before and entry.model_unload(share * before):
                    management.current_loaded_models.remove(entry)
                with open(path, "a") as file:
                    file.write(json.dumps([before, entry.model.loaded_size()]) + "\n")
        return apply(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


def split_like_comfyui(model):
    """What MultiGPU CFG Split leaves on a model where there are two cards."""
    model.set_additional_models(
        "multigpu", [model.deepclone_multigpu(new_load_device=torch.device("cpu"))]
    )


def prefetch(model, path, blocks):
    """Runs ComfyUI's own prefetch loop as on a card, and logs the blocks whose weights it would
    copy there.
    """

    def fetch(modules, *args, return_faulted=False):
        with open(path, "a") as file:
            file.writelines(json.dumps({"block": module._v}) + "\n" for module in modules)
        return (None, False) if return_faulted else None

    def prefetching(executor, *args, **kwargs):
        with ExitStack() as stack:
            for index, block in enumerate(model.get_model_object(f"diffusion_model.{blocks}")):
                layer = next(
                    module for module in block.modules() if isinstance(module, torch.nn.Linear)
                )
                stack.enter_context(mock.patch.object(layer, "_v", index, create=True))
            queue = mock.patch.object(
                comfy.model_prefetch,
                "make_prefetch_queue",
                lambda blocks, *_: [None, *blocks, None],
            )
            stack.enter_context(queue)
            stack.enter_context(
                mock.patch.object(comfy.model_prefetch, "cleanup_prefetched_modules")
            )
            stack.enter_context(mock.patch.object(comfy.ops, "cast_modules_with_vbar", fetch))
            return executor(*args, **kwargs)

    model.add_wrapper("outer_sample", prefetching)


def change_the_class(model, record=None, new_argument=False):
    """For the length of the run: a record from another pack, or a block with an argument that ours
    does not know.
    """
    transformer = model.get_model_object("diffusion_model")

    def changed(executor, *args, **kwargs):
        if new_argument:
            kind, stock = type(transformer.blocks[0]), type(transformer.blocks[0]).forward
            signature, forward = (
                inspect.signature(stock),
                types.FunctionType(stock.__code__, stock.__globals__, None, stock.__defaults__),
            )
            extra = inspect.Parameter("per_token_gate", inspect.Parameter.KEYWORD_ONLY)
            forward.__signature__ = signature.replace(
                parameters=[*signature.parameters.values(), extra]
            )
            change = mock.patch.object(kind, "forward", forward)
        else:
            change = mock.patch.object(type(transformer), "blockstride_family", record, create=True)
        with change:
            return executor(*args, **kwargs)

    model.add_wrapper("outer_sample", changed)
