"""What the stand-ins share.

They call their blocks as the real models do, and compute something simpler.
"""

import torch
from comfy.ldm.modules import attention
from torch import nn
from torch.nn.functional import layer_norm, silu


class ComfyAttention(nn.Module):
    """Holds the kernel that a checkpoint names for a layer."""

    function = None


def attend(*args, preferred_attention=None, **kwargs):
    """Any override goes before the layer's own kernel, and is not told of it."""
    own = getattr(preferred_attention, "function", None)
    overridden = "optimized_attention_override" in kwargs.get("transformer_options", {})
    return (attention.optimized_attention if overridden or not own else own)(*args, **kwargs)


def normed(x):
    return layer_norm(x, x.shape[-1:])


def gated(both):
    gate, value = both.chunk(2, -1)
    return silu(gate) * value


def places(count, like):
    """`[1, tokens, 1, 1]`, by which queries and keys are scaled."""
    return 1 + 0.3 * torch.arange(count).to(like).sin().view(1, -1, 1, 1)


def tokens_of(latent):
    return latent.flatten(2).transpose(1, 2)


def of_time(timestep):
    return torch.stack([timestep.cos(), timestep.sin()], -1)[:, None]
