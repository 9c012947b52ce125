"""The attention function of a plain run, with what may be assumed of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Kernel:
    """What attends in a plain run."""

    attend: Callable[[Tensor, Tensor, Tensor, Any], Tensor]
    """q, k, v and the result are `[batch, tokens, heads, dim]`. The last argument is the mask."""
    like_torchs: bool
    """Whether torch's own kernel may stand in for it."""
    needs_order: bool = False
    """Whether it may care for the order of the tokens, as another pack's override may."""
    scale: float | None = None
    by_query: bool = True
    """Whether it may be given only some of the queries. A sparse kernel may not."""
    is_plain: bool = True
    """Whether it is nothing but attention, however it rounds."""
