"""What other packs do around a model call, and ways to look at a cache from outside."""

import gc
import importlib
import json
import time
from pathlib import Path
from unittest import mock

import comfy.model_management
import comfy.sampler_helpers
import torch

from .logs import kernel, log


def watch_model(model, path):
    @kernel
    def logged(executor, x, sigma, *args, **kwargs):
        with open(path, "a") as log:
            log.write(
                json.dumps({"sigma": sigma[0].item(), "branches": len(args[3]["cond_or_uncond"])})
                + "\n"
            )
        return executor(x, sigma, *args, **kwargs)

    model.add_wrapper("apply_model", logged)


def stop_at(model, sigma, cancel):
    def wrapper(apply, call):
        if call["timestep"][0] < sigma and not cancel:
            raise ValueError("the planted fault")
        if call["timestep"][0] < sigma:
            comfy.model_management.interrupt_current_processing()
            comfy.model_management.throw_exception_if_processing_interrupted()
        return apply(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


def dawdle(model, path):
    @kernel
    def wrapper(apply, call):
        Path(path).touch()
        time.sleep(0.2)
        return apply(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


def tile(model, around="model"):
    """Left and right apart, as tiled diffusion does: around the model, or around the whole
    prediction.
    """

    def each(run, x):
        return torch.cat([run(half.contiguous()) for half in x.chunk(2, -1)], -1)

    if around == "model":
        model.set_model_unet_function_wrapper(
            lambda apply, call: each(
                lambda x: apply(x, call["timestep"], **call["c"]), call["input"]
            )
        )
    else:
        model.add_wrapper(
            "predict_noise", lambda executor, x, *rest: each(lambda half: executor(half, *rest), x)
        )


def shrink_until(model, sigma):
    """Predicts for half the latent at first, as progressive samplers do."""

    def predict(executor, x, timestep, *rest):
        if timestep[0] <= sigma:
            return executor(x, timestep, *rest)
        return executor(x[..., ::2].contiguous(), timestep, *rest).repeat_interleave(2, -1)

    model.add_wrapper("predict_noise", predict)


def shuffle_sides(model):
    """Hands the conditionings over in the other order on every other step."""
    calls = []

    def wrapper(executor, model, conds, *rest):
        calls.append(1)
        return (
            executor(model, conds, *rest)
            if len(calls) % 2
            else executor(model, conds[::-1], *rest)[::-1]
        )

    model.add_wrapper("calc_cond_batch", wrapper)


def keep_sides_batched(model):
    model.set_model_attn1_output_patch(lambda out, options: out)


def stir(model, stream):
    """Disturbs only the video (0) or the audio (1) in every second prediction."""
    calls = []

    def wrapper(executor, model, conds, x, *rest):
        calls.append(1)
        shapes = conds[0][0]["model_conds"]["latent_shapes"].cond
        parts = list(x.split([shape[1:].numel() for shape in shapes], -1))
        parts[stream] = parts[stream] if len(calls) % 2 else parts[stream].flip(-1)
        return executor(model, conds, torch.cat(parts, -1), *rest)

    model.add_wrapper("calc_cond_batch", wrapper)


def watch_planning(model, path):
    """Logs the memory that ComfyUI is asked to keep free."""
    stock = comfy.model_management.load_models_gpu

    def load(models, memory_required=0, **kwargs):
        with open(path, "a") as log:
            log.write(json.dumps([memory_required, kwargs.get("minimum_memory_required")]) + "\n")
        return stock(models, memory_required=memory_required, **kwargs)

    def planning(executor, *args, **kwargs):
        with mock.patch.object(comfy.model_management, "load_models_gpu", load):
            return executor(*args, **kwargs)

    model.add_wrapper("outer_sample", planning)


def live_caches():
    """The stores that still hold tensors, with no help from the garbage collector."""
    stores = [
        thing for thing in gc.get_objects() if type(thing).__name__ in ("Forecast", "Velocities")
    ]
    stores += [
        thing.held for thing in gc.get_objects() if type(thing).__name__ == "CachedAttention"
    ]
    return sum(map(bool, stores))


def watch_estimates(model, path):
    """Logs the activations of one sample, by the planner and by ComfyUI."""

    def sampling(executor, noise, latent, sampler, sigmas, *args, **kwargs):
        home, guider = (
            importlib.import_module("blockstride.hosts.comfy.sampling.workload"),
            executor.class_obj,
        )
        setup, shapes = (
            home.setup_of(model, sampler, sigmas),
            kwargs.get("latent_shapes") or [noise.shape],
        )
        theirs = comfy.sampler_helpers.estimate_memory(model, noise.shape, guider.conds)[1]
        log(path, ours=home.ComfyWorkload(guider, setup, shapes).activations(), comfyui=theirs)
        return executor(noise, latent, sampler, sigmas, *args, **kwargs)

    model.add_wrapper("outer_sample", sampling)


def set_switches(model, path):
    """As KJNodes' Model Patch Torch Settings does."""

    def switch(on):
        torch.backends.cuda.matmul.allow_fp16_accumulation = torch.backends.cudnn.benchmark = on

    @kernel
    def override(attention, *args, **kwargs):
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        log(path, accumulates=matmul.allow_fp16_accumulation, benchmarks=cudnn.benchmark)
        return attention(*args, **kwargs)

    model.add_callback("on_pre_run", lambda patcher: switch(True))
    model.add_callback("on_cleanup", lambda patcher: switch(False))
    model.model_options["transformer_options"]["optimized_attention_override"] = override
