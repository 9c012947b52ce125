"""A stand-in for ComfyUI's Model Sparse Attention, which is known by this file's name."""

import torch

from .logs import log


def near_keys(function, q, k, v, heads, mask=None, **kwargs):
    """A kernel that needs all the queries in their order, as sparse ones do.

    It is dense for anything else.
    """
    axis = 2 if kwargs.get("skip_reshape") else 1
    if mask is None and q.shape == k.shape:
        places = torch.arange(q.shape[axis])
        mask = torch.where((places - places[:, None]).abs() < 9, 0.0, -1e4)[None]
    return function(q, k, v, heads, mask=mask, **kwargs)


def sparse_attention(model, path):
    """Dense in the first step, and put on top again in each."""
    installed = set()

    def install(options):
        previous = options.get("optimized_attention_override")

        def override(function, q, k, v, heads, **kwargs):
            if float(kwargs["transformer_options"]["sigmas"][0]) > 0.999:
                return (
                    previous(function, q, k, v, heads, **kwargs)
                    if previous
                    else function(q, k, v, heads, **kwargs)
                )
            log(path, work=heads * (q.shape == k.shape))
            return near_keys(function, q, k, v, heads, **kwargs)

        if previous not in installed:
            installed.add(options.update(optimized_attention_override=override) or override)

    install(model.model_options["transformer_options"])
    model.add_callback(
        "on_prepare_state", lambda patcher, sigma, options: install(options["transformer_options"])
    )
