"""Probes for Fast Attention, backends and compilation."""

import torch
from comfy.ldm.modules import attention

from .logs import kernel, log


def watch_blank(model, path):
    """Blanks the latent, so that all its tokens have one value, and logs each attention's queries
    and values.
    """

    @kernel
    def blank(executor, x, *args, **kwargs):
        return executor(torch.zeros_like(x), *args, **kwargs)

    @kernel
    def override(stock, q, k, v, heads, mask=None, **kwargs):
        q_rows, v_rows = (
            one[0].sum((0, 2) if kwargs.get("skip_reshape") else 1).tolist() for one in (q, v)
        )
        call = {
            "q": q_rows,
            "v": v_rows,
            "sigma": kwargs["transformer_options"]["sigmas"][0].item(),
        }
        log(path, **call)
        return stock(q, k, v, heads, mask, **kwargs)

    model.add_wrapper("apply_model", blank)
    model.model_options["transformer_options"]["optimized_attention_override"] = override


def register_backend(model, called, path):
    """As a pack does, in ComfyUI's process alone."""

    def attention_logged(q, k, v, heads, **kwargs):
        log(path, work=1)
        return attention.attention_basic(q, k, v, heads, **kwargs)

    attention.REGISTERED_ATTENTION_FUNCTIONS[called] = attention_logged


def register_compiler(model):
    def broken(graph, inputs):
        raise OSError("no compiler here")

    if "broken" not in torch.compiler.list_backends(()):
        torch._dynamo.register_backend(broken)


def patch_as_it_runs(model):
    """As when the model does not fit the card: each layer applies its LoRA in every call."""

    def offloaded(executor, *args, **kwargs):
        patcher = executor.class_obj.model_patcher
        patcher.unpatch_model()
        patcher.patch_model(patcher.load_device, lowvram_model_memory=1)
        assert any(getattr(layer, "weight_function", None) for layer in patcher.model.modules())
        patcher.partially_load = lambda *_, **__: 0
        try:
            return executor(*args, **kwargs)
        finally:
            del patcher.partially_load
            patcher.unpatch_model()

    model.add_wrapper("outer_sample", offloaded)


def attend_briefly(model):
    """To a few keys, so that a long clip is quick."""

    def override(attention, q, k, v, *args, **kwargs):
        return attention(q, k[:, :8], v[:, :8], *args, **kwargs)

    model.model_options["transformer_options"]["optimized_attention_override"] = override
