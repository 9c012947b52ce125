"""Habits of widely used packs that Accelerate must live with."""

import copy
import ctypes
import itertools
import os
from contextlib import contextmanager
from types import SimpleNamespace

import comfy.model_management
import comfy.ops
import comfy.samplers
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper

from .logs import log


def around_the_run(model, context):
    """Enters `context(guider)` around each sampling call."""

    def wrapper(executor, *args, **kwargs):
        with context(executor.class_obj):
            return executor(*args, **kwargs)

    model.add_wrapper("outer_sample", wrapper)


def hold_another_model(model, paged):
    """As a control patch holds a VAE.

    With `paged`, dynamic VRAM has taken the memory of its layer away.
    """
    layer = comfy.ops.disable_weight_init.Linear(4, 4)
    layer._v_weight = torch.ones(4, 4)
    layer._v_weight.off_limits = True
    if paged:
        layer._v = (SimpleNamespace(address=1 << 40), 0, 64)
    held = SimpleNamespace(encoder=torch.nn.Sequential(layer), table=torch.ones(8))
    held.table.off_limits_alone = True

    def patch(args, extra):
        assert held.encoder
        return extra["original_block"](args)

    model.set_model_patch_replace(patch, "dit", "double_block", 1)


def predict_a_pair(model):
    """As an inpainting sampler has its guider predict at two guidance scales."""

    @contextmanager
    def paired(guider):
        predict, outer = guider.predict_noise, guider.outer_predict_noise
        guider.predict_noise = lambda *args, **kwargs: (predict(*args, **kwargs), "and another")
        guider.outer_predict_noise = lambda *args, **kwargs: outer(*args, **kwargs)[0]
        yield

    around_the_run(model, paired)


def set_fp32_precision(model, path):
    """It uses torch's newer switch, after which the older one can't be read."""

    @contextmanager
    def switched(guider):
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
        try:
            yield
        finally:
            matmul.fp32_precision = before

    def override(attention, *args, **kwargs):
        log(path, precision=torch.backends.cuda.matmul.fp32_precision)
        return attention(*args, **kwargs)

    override.blockstride_kernel = True
    around_the_run(model, switched)
    model.model_options["transformer_options"]["optimized_attention_override"] = override


def compile_a_part(model, how, path):
    """The three ways in which packs compile. Each call of their graph is logged."""

    def backend(graph, inputs):
        def run(*args):
            log(path, graph=1)
            return graph(*args)

        return run

    name = "diffusion_model.blocks.0.ffn"
    part = model.get_model_object(name)
    if how == "helper":
        set_torch_compile_wrapper(model, backend=backend, keys=[name])
    elif how == "module":
        model.add_object_patch(name, torch.compile(part, backend=backend))
    else:
        model.add_object_patch(f"{name}.forward", torch.compile(part.forward, backend=backend))


def need_every_step(model):
    """As a patch that prepares in one step what it uses in the next."""
    seen = []

    def wrapper(apply, call):
        sigmas = call["c"]["transformer_options"]["sample_sigmas"].tolist()
        step = sigmas.index(call["timestep"][0].item())
        if step != len(seen):
            raise KeyError(f"nothing was prepared for step {step}")
        seen.append(step)
        return apply(call["input"], call["timestep"], **call["c"]) + 0.01 * torch.rand(())

    @contextmanager
    def seeded(guider):
        seen.clear()
        torch.manual_seed(0)
        yield

    around_the_run(model, seeded)
    model.set_model_unet_function_wrapper(wrapper)


def hide_the_conditionings(model):
    """As a guider that keeps something of its own among them."""

    @contextmanager
    def hidden(guider):
        guider.conds["settings"] = [0.5]
        yield

    def unhide(executor, *args, **kwargs):
        del args[2]["settings"]
        return executor(*args, **kwargs)

    around_the_run(model, hidden)
    model.add_wrapper("prepare_sampling", unhide)


def fail_on_ranks(model, how):
    host = os.getpid()

    def override(attention, *args, **kwargs):
        if os.getpid() != host and how == "memory":
            raise torch.OutOfMemoryError("the planted shortage")
        if os.getpid() != host:
            os._exit(3)
        return attention(*args, **kwargs)

    override.blockstride_kernel = True
    model.model_options["transformer_options"]["optimized_attention_override"] = override


def leave_block_handles(model):
    """As dynamic VRAM does in a newer ComfyUI. They can't be pickled."""

    @contextmanager
    def left(guider):
        block = vars(model.get_model_object("diffusion_model").transformer_blocks[0])
        block.update(_v_block=(ctypes.c_void_p(8), 0, 64), _v_block_faulted=True)
        try:
            yield
        finally:
            del block["_v_block"], block["_v_block_faulted"]

    around_the_run(model, left)


def enter_writable_models(model):
    """As a newer ComfyUI does around its sampler."""

    def wrapper(executor, guider, *args, **kwargs):
        with guider.model_patcher.writable_models(guider.conds, (), guider.model_options):
            return executor(guider, *args, **kwargs)

    model.add_wrapper("sampler_sample", wrapper)


def log_wrappers(model, path):
    """Logs the keys of all wrappers that the sampler's calls go through."""

    def wrapper(executor, guider, sigmas, extra_args, *args, **kwargs):
        wrappers = extra_args["model_options"]["transformer_options"]["wrappers"]
        log(
            path,
            wrappers=sorted(kind for kind, by_key in wrappers.items() if "blockstride" in by_key),
        )
        return executor(guider, sigmas, extra_args, *args, **kwargs)

    model.add_wrapper("sampler_sample", wrapper)


def edit_from_two_prompts(model):
    """As an editing sampler, which calls twice a step, and moves by the difference between the two
    predictions.
    """

    def told_apart(apply, call):
        is_target = call["c"]["transformer_options"]["side"] == "target"
        return apply(call["input"], call["timestep"], **call["c"]) + is_target * call["input"].sin()

    def twice(executor, guider, sigmas, extra_args, callback, noise, *args, **kwargs):
        x, options = noise, extra_args["model_options"]
        for sigma, next_sigma in itertools.pairwise(sigmas):
            found = {}
            for side in "source", "target":
                options["transformer_options"]["side"] = side
                found[side] = guider(x, sigma.expand(len(x)), model_options=options)
            x = x + (sigma - next_sigma) * (found["target"] - found["source"])
        return x

    model.set_model_unet_function_wrapper(told_apart)
    model.add_wrapper("sampler_sample", twice)


def count_in_the_guider(model):
    """As a guider that counts its steps and draws noise, both of which a second attempt must find
    as they were.
    """

    def counted(executor, *args, **kwargs):
        executor.class_obj.count += 1
        denoised = executor(*args, **kwargs)
        return denoised + 0.1 * executor.class_obj.count * torch.randn_like(denoised)

    @contextmanager
    def started(guider):
        guider.count = 0
        torch.manual_seed(0)
        yield

    around_the_run(model, started)
    model.add_wrapper("predict_noise", counted)


def refine_with_a_lora(model):
    """As a refiner that is the same model with other weights, and is loaded in the middle of the
    run.
    """
    name = "diffusion_model.blocks.1.ffn.2.weight"
    refiner = model.clone()
    refiner.add_patches({name: (torch.full_like(model.get_model_object(name), 0.02).tril(),)})

    def refine(apply, call):
        if call["timestep"][0] < call["c"]["transformer_options"]["sample_sigmas"][1]:
            comfy.model_management.load_models_gpu([refiner])
        return apply(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(refine)


def copy_the_options(model):
    """As a guidance node that makes a further prediction under its own deep copy of the options."""

    def guide(args):
        options = copy.deepcopy(args["model_options"])
        conds = args["conds"][:1]
        (again,) = comfy.samplers.calc_cond_batch(
            args["model"], conds, args["input"], args["sigma"], options
        )
        return [(args["conds_out"][0] + again) / 2, *args["conds_out"][1:]]

    model.set_model_sampler_pre_cfg_function(guide)


def object_to_wrappers(model):
    """As a pack that fails at once beside any wrapper of the prediction."""

    def check(args):
        assert not args["model_options"]["transformer_options"]["wrappers"].get("predict_noise")
        return args["denoised"]

    model.set_model_sampler_post_cfg_function(check)


def _sample_with(model, sample):
    def wrapper(executor, *args, **kwargs):
        return comfy.samplers.KSAMPLER(sample).sample(*args, **kwargs)

    model.add_wrapper("sampler_sample", wrapper)


def tell_a_lower_sigma(model, share):
    """As a sampler that adds detail. The sigma that it tells may be as low as the next step's."""

    def sample(denoise, x, sigmas, extra_args, **options):
        for step, (sigma, next_sigma) in enumerate(itertools.pairwise(sigmas)):
            is_midway = 0.2 < step / len(sigmas) < 0.8
            told = sigma + is_midway * share * (next_sigma - sigma)
            x = (
                x
                + (next_sigma - sigma) * (x - denoise(x, told.expand(len(x)), **extra_args)) / sigma
            )
        return x

    _sample_with(model, sample)


def draw_the_noise_again(model):
    """As a sampler that refines some steps, by adding new noise to its prediction and calling at
    the same sigma.
    """

    def sample(denoise, x, sigmas, extra_args, **options):
        generator = torch.Generator().manual_seed(0)
        for step, (sigma, next_sigma) in enumerate(itertools.pairwise(sigmas)):
            denoised = denoise(x, sigma.expand(len(x)), **extra_args)
            if 2 <= step < 8:
                x = (1 - sigma) * denoised + sigma * torch.randn(x.shape, generator=generator)
                denoised = denoise(x, sigma.expand(len(x)), **extra_args)
            x = x + (next_sigma - sigma) * (x - denoised) / sigma
        return x

    _sample_with(model, sample)


def lower_the_cfg_in_each_step(model):
    def lowered(executor, x, sigma, *args, **kwargs):
        executor.class_obj.cfg = 1.2 + float(sigma[0])
        return executor(x, sigma, *args, **kwargs)

    model.add_wrapper("predict_noise", lowered)
