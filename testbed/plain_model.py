"""A transformer in plain torch, with its ModelSpec and its attention router."""

import copy
from contextlib import ExitStack
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..core.attention.kernel import Kernel
from ..core.models.block_hooks import BlockCall, wrapped
from ..core.models.per_token import along
from ..core.models.spec import ModelSpec, Part, Stage
from ..core.parallel.attention_routing import AttentionRoute, AttentionRouter

_PARTS = Part("attention", ("q", "k", "v"), ("o",), ("heads",)), Part("mlp", ("0",), ("2",))
_STAGE = Stage(
    "blocks",
    {"x": ("img",)},
    "x",
    {"place": along(1)},
    attention={"attention": "heads"},
    parts=_PARTS,
)
FAMILY = ModelSpec("plain", ("img",), [_STAGE])


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attend over tensors of shape [batch, tokens, heads, dim]."""
    return F.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask
    ).transpose(1, 2)


class Attention(nn.Module):
    attend = staticmethod(_attend)

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.q = nn.Linear(width, width)
        self.k = nn.Linear(width, width)
        self.v = nn.Linear(width, width)
        self.o = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Any:
        q, k, v = (layer(x).unflatten(2, (self.heads, -1)) for layer in (self.q, self.k, self.v))
        return self.o(self.attend(6 * q, k, v).flatten(2))  # sharp, so that a wrong key shows


class Block(nn.Module):
    def __init__(self, heads: int, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(heads, width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x: Tensor, place: Tensor) -> Any:
        x = x + self.attention(self.norm(x) + place)
        return x + self.mlp(self.norm(x))


class Transformer(nn.Module):
    def __init__(self, block: Block, depth: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(copy.deepcopy(block) for _ in range(depth))

    def forward(self, x: Tensor, place: Tensor) -> Tensor:
        result = x
        for block in self.blocks:
            result = block(result, place)
        return result - x


class Routing(AttentionRouter):
    """Routes a block's attention by wrapping `Attention.attend`."""

    def install(
        self, stack: ExitStack, call: BlockCall, name: str, route: AttentionRoute
    ) -> BlockCall:
        def attend(stock: Any, q: Tensor, k: Tensor, v: Tensor) -> Any:
            result = route(q, k, v, None, Kernel(stock, matches_torch=True))
            return stock(q, k, v) if result is None else result

        stack.enter_context(wrapped(call.block.get_submodule(name), attend, "attend"))
        return call
