"""Tells whether a module treats each token by itself, so that it may be given only some of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base.numerics import is_close
from .rng import RngState
from .state import Snapshot

_PROBE_TOKENS = 19


def _random_tokens(like: Tensor) -> Tensor:
    """Return `[2, ..., 2, tokens, width]` of unequal norms, with as many axes as `like` has."""
    shape = [2] * (like.ndim - 2) + [_PROBE_TOKENS]
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randn(*shape, like.shape[-1], generator=generator)
    scales = torch.rand(*shape, 1, generator=generator)
    return (tokens * scales).to(like)


def is_tokenwise(forward: Callable[..., Any], like: Tensor, subset: slice, noise: float) -> bool:
    """Return whether a `subset` of the tokens, given alone, has the outputs that it has among all.

    The probe is random, since a real input such as empty text may hide that tokens are mixed. It
    takes its axes, width, dtype and device from `like`. A forward that fails or changes its input
    does not pass. The random generators are left as they were.
    """
    tokens = _random_tokens(like)
    rng = RngState(like.device)
    snapshot = Snapshot([(rng, rng.read())])
    try:
        # A layer's first call may differ, as when ComfyUI has yet to round its patched weight.
        forward(tokens.clone())

        whole_input = tokens.clone()
        whole_output = forward(whole_input)
        subset_output = forward(tokens.flatten(0, -2)[None, subset].contiguous())
        if not torch.equal(whole_input, tokens) or whole_output.shape[:-1] != tokens.shape[:-1]:
            return False
        return is_close(subset_output[0], whole_output.flatten(0, -2)[subset], noise)
    except Exception:
        return False
    finally:
        snapshot.restore()
