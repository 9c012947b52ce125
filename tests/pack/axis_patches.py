"""Probes and oracles for the parallel axes."""

import os
import sys
from contextlib import ExitStack
from itertools import accumulate
from unittest import mock

import comfy.model_management
import torch
from comfy.weight_adapter import LoKrAdapter, LoRAAdapter

from .logs import callers, log


class WorkCounter:
    """Wherever it is unpickled, it counts the multiplications of linear layers in blocks, for as
    long as it lives.
    """

    def __init__(self, path):
        self.path, self.hooks = path, []

    def __reduce__(self):
        return _counting, (self.path,)

    def start(self):
        path, inside, modules = self.path, [], torch.nn.modules.module

        def before(module, args):
            if (
                inside
                or "Block" in type(module).__name__
                or any(callers("forward_gen", "forward_pose"))
            ):
                inside.append(module)

        def after(module, args, output):
            if inside and hasattr(inside.pop(), "in_features"):
                log(path, work=args[0].numel() * module.out_features)

        self.hooks = [
            modules.register_module_forward_pre_hook(before),
            modules.register_module_forward_hook(after),
        ]
        return self

    def stop(self):
        for hook in self.hooks:
            hook.remove()


def _counting(path):
    modules = torch.nn.modules.module
    if earlier := getattr(modules, "counter", None):
        earlier.stop()
    modules.counter = WorkCounter(path).start()
    return WorkCounter(path)


def _tell_ranks(job):
    pool = next(
        one.POOL for name, one in sys.modules.items() if name.endswith(".hosts.comfy.ranks.pool")
    )
    pool.tell(pool.workers, job)


def attend_otherwise(model):
    """As if the running ranks had been started with another attention flag."""

    def use(name):
        wan, kinds = "comfy.ldm.wan.model", "comfy.ldm.modules.attention"
        _tell_ranks(
            lambda rank: setattr(
                sys.modules[wan], "optimized_attention", getattr(sys.modules[kinds], name)
            )
        )

    def changed(executor, *args, **kwargs):
        use("attention_split")
        try:
            return executor(*args, **kwargs)
        finally:
            use("attention_pytorch")

    model.add_wrapper("outer_sample", changed)


def count_work(model, path):
    model.model_options["transformer_options"]["count_work"] = WorkCounter(path)

    def counted(executor, *args, **kwargs):
        counter = WorkCounter(path).start()
        foreign = next(
            module for name, module in sys.modules.items() if name.endswith(".core.patches.foreign")
        )
        try:
            with mock.patch.object(
                foreign, "on_every_module", list
            ):  # the ranks have these hooks too
                return executor(*args, **kwargs)
        finally:
            counter.stop()
            _tell_ranks(
                lambda rank: _counting(os.devnull) and torch.nn.modules.module.counter.stop()
            )

    model.add_wrapper("outer_sample", counted)


def rehearse(model):
    """The first step calls no model. The second calls it twice, at sigmas one rounding apart."""

    def predict(executor, x, sigma, options, seed):
        if sigma[0] == options["transformer_options"]["sample_sigmas"][0]:
            return x / 2
        executor(x, sigma.nextafter(sigma + 1), options, seed)
        return executor(x, sigma, options, seed)

    model.add_wrapper("predict_noise", predict)


def band_loop(model, bands, warmup, text=0):
    """PipeFusion's oracle.

    Each pass computes every token, but only one band's keys, values and output count.
    """
    transformer, memory = model.get_model_object("diffusion_model"), {}
    head = getattr(transformer, "head", None) or transformer.final_layer

    def rows(count, band):
        edges = list(
            accumulate((count // bands + (at < count % bands) for at in range(bands)), initial=0)
        )
        return torch.arange(edges[band], edges[band + 1])

    def wrapper(apply, call):
        options = call["c"]["transformer_options"]
        exact = call["timestep"][0] > options["sample_sigmas"][warmup] * 1.0001

        def remembered(name, value, axis, band, text):
            name = name, *options["cond_or_uncond"]
            if exact:
                memory[name] = value.clone()
                return value
            own = torch.cat([rows(text, band), text + rows(value.shape[axis] - text, band)]).to(
                value.device
            )
            return memory[name].index_copy_(axis, own, value.index_select(axis, own))

        for band in range(1 if exact else bands):
            calls = []

            def override(attention, q, k, v, heads, band=band, calls=calls, **kwargs):
                if q.shape == k.shape:
                    calls.append(1)
                    k, v = remembered(len(calls), torch.stack([k, v]), q.ndim - 1, band, text)
                return attention(q, k, v, heads, **kwargs)

            def gathered(module, args, band=band):
                return remembered("head", args[0], 1, band, 0), *args[1:]

            conditions = call["c"] | {
                "transformer_options": options | {"optimized_attention_override": override}
            }
            with head.register_forward_pre_hook(gathered):
                output = apply(call["input"], call["timestep"], **conditions)
        return output

    model.set_model_unet_function_wrapper(wrapper)


def adapt(model, kind):
    """Weight patches of one kind, on a fused layer, a closing layer, a modulation
    and their biases.
    """
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return 0.05 * torch.randn(shape, generator=generator)

    for layer in (
        "single_blocks.0.linear1",
        "single_blocks.0.linear2",
        "double_blocks.0.img_mod.lin",
    ):
        key = f"diffusion_model.{layer}.weight"
        rows, columns = model.get_model_object(key).shape
        made = {
            "lokr": {
                key: LoKrAdapter(
                    set(), (20 * noise(4, 4), noise(rows // 4, columns // 4), *[None] * 7)
                )
            },
            "dora": {
                key: LoRAAdapter(
                    set(), (noise(rows, 2), noise(2, columns), None, None, 1 + noise(rows, 1), None)
                )
            },
            "diff": {
                key: (noise(rows, columns),),
                key.replace("weight", "bias"): ("diff", (noise(rows),)),
            },
            "stretch": {
                (key, (0, 128, 200)): LoRAAdapter(
                    set(), (9 * noise(200, 2), noise(2, columns), *[None] * 4)
                ),
                (key, (1, 300, 50)): ("set", (noise(rows, 50),)),
            },
        }
        model.add_patches(made[kind])


def pretend(model, memory_mb=None, lacks=None, activations_mb=0, flops=None):
    """For the length of the run, the host is shown devices with so much memory, or other cards that
    lack a dtype.
    """
    management, home = comfy.model_management, model.load_device

    def pretending(executor, *args, **kwargs):
        with ExitStack() as stack:
            if memory_mb:
                stack.enter_context(
                    mock.patch.object(management, "get_total_memory", lambda *_: memory_mb * 1e6)
                )
                estimate = lambda *_: (activations_mb * 1e6,) * 2  # noqa: E731
                stack.enter_context(mock.patch("comfy.sampler_helpers.estimate_memory", estimate))
            if flops:
                survey = next(
                    module
                    for name, module in sys.modules.items()
                    if name.endswith(".core.workers.survey")
                )
                stack.enter_context(mock.patch.object(survey, "_FLOPS_OF_A_CPU", flops))
            if lacks:
                stack.enter_context(
                    mock.patch.object(management, f"should_use_{lacks}", lambda one: one is home)
                )
            return executor(*args, **kwargs)

    model.add_wrapper_with_key("outer_sample", "pretend", pretending)
