"""Tells whether a module treats each token by itself, so that it may be given only some of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base.numerics import is_close
from .rng import RngState
from .state import Snapshot, read

_PROBED_ROWS = 19


def is_tokenwise(forward: Callable[..., Any], like: Tensor, own: slice, noise: float) -> bool:
    """Whether some rows alone give those rows of the whole. A real input, such as empty text, may hide mixing."""
    shape, generator = (*[2] * (like.ndim - 2), _PROBED_ROWS), torch.Generator().manual_seed(0)
    rows = torch.randn(*shape, like.shape[-1], generator=generator) * torch.rand(
        *shape, 1, generator=generator
    )
    rows, rng = rows.to(like), RngState(like.device)
    before = Snapshot([(rng, read(rng))])
    try:
        forward(
            rows.clone()
        )  # a layer's first call may differ, as when ComfyUI has yet to round its patched weight
        whole, part = (
            forward(given := rows.clone()),
            forward(rows.flatten(0, -2)[None, own].contiguous()),
        )
        fits = torch.equal(given, rows) and whole.shape[:-1] == shape
        return fits and is_close(part[0], whole.flatten(0, -2)[own], noise)
    except Exception:
        return False
    finally:
        before.restore()
