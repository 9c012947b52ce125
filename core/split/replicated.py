"""The replicated split: every rank runs all of a block's code on whole tensors, and only its heavy parts are shared.

Attention is split by heads, and a module that works row by row by its rows. Each result is gathered, so whatever else
the block or a patch does sees what it would see in one process.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from ..attention.kernel import Kernel
from ..base.numerics import numbers
from ..base.shards import Span, shares, spans
from ..comm.layout import SEQUENCE
from ..comm.mesh import Mesh
from ..models.block_hooks import wrapped
from ..models.compiled import untraced
from ..models.layers import is_linear
from ..parallel.attention_routing import for_each_head
from ..patches.foreign import is_foreign
from ..patches.tokenwise import is_tokenwise
from .agreement import Agreement

Attend = Callable[[Tensor, Tensor, Tensor, Any, Kernel], Tensor]
"""As a `Route`: q, k, v and the result are `[batch, tokens, heads, dim]`."""
Spare = Callable[[Tensor, Tensor, Any], Callable[..., Tensor] | None]
"""Given q, k and the mask, it may give what an `AttentionLayer` does."""
BLOCK = (*SEQUENCE, "tensor")
"""The ranks along these axes work on a block together."""
_LONG = 2048


class _Piece(NamedTuple):
    """A module of a block that may work row by row."""

    module: nn.Module
    kind: Hashable
    work: float
    """Its weights for each column that it gives."""
    layers: int


class Pieces:
    """What a rank has learnt of the blocks' modules, in one run."""

    def __init__(self) -> None:
        self._of: dict[nn.Module, list[_Piece]] = {}
        self.by_rows: dict[Hashable, bool] = {}

    def of(self, block: nn.Module) -> list[_Piece]:
        if block not in self._of:
            self._of[block] = []
            for path, module in block.named_modules():
                layers: list[Any] = [one for one in module.modules() if is_linear(one)]
                kind: Any = (
                    type(block),
                    path,
                    *((type(one), vars(one).get("quant_format")) for one in module.modules()),
                )
                if isinstance(module, nn.GELU | nn.SiLU):
                    self._of[block].append(_Piece(module, kind, 0, 0))
                elif layers and path:
                    weights, last = (
                        sum(one.in_features * one.out_features for one in layers),
                        layers[-1].out_features,
                    )
                    work = layers[0].in_features if is_linear(module) else weights / max(last, 1)
                    self._of[block].append(
                        _Piece(module, kind, work, 1 if is_linear(module) else len(layers))
                    )
        return self._of[block]


class _Linears(TorchFunctionMode):
    """Finds the multiplication beneath a layer that a pack has wrapped."""

    def __init__(self, split: Callable[..., Tensor]) -> None:
        super().__init__()
        self._split = split

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        by_rows = func is linear and len(args) > 1
        return (self._split if by_rows else func)(*args, **(kwargs or {}))


def _is_quantised(layer: nn.Module) -> bool:
    """A quantised layer may scale its input by all of its rows."""
    weight = getattr(layer, "weight", None)
    return (
        type(weight) is not nn.Parameter
        or weight.element_size() == 1
        or hasattr(layer, "quant_format")
    )


def rows_of(x: Tensor) -> int:
    return x.numel() // max(x.shape[-1], 1)


@dataclass
class Replicated:
    """For one call of one block."""

    mesh: Mesh
    agreement: Agreement
    pieces: Pieces
    least_work: float
    """In weights for each column: less is not worth a gather."""
    careful: bool
    """Whether ranks compare their inputs before each exchange."""
    spare: Spare | None = None
    groups_queries: bool = False
    """Whether that needs all of a head's queries together."""
    shared: int = 0
    """How many pieces of work were split."""
    _longest: int = 0
    gathers = True

    @contextmanager
    def applied(
        self, block: nn.Module, args: Any, patched: Sequence[nn.Module], leaves: bool
    ) -> Iterator[None]:
        """`patched` are its modules with foreign code, which must see all rows once. `leaves` is for compiling."""
        pieces = self.pieces.of(block) if self.mesh.size(*SEQUENCE) > 1 else []
        widths = {piece.module.in_features for piece in pieces if is_linear(piece.module)}
        streams = [x for x in numbers(args) if x.ndim > 1 and x.shape[-1] in widths]
        main = max(
            streams, key=lambda x: (x.ndim <= 3, x.numel() * x.shape[-1]), default=None
        )  # not its modulation
        self._longest = 0 if main is None else min(rows_of(main), _LONG)
        pieces = [piece for piece in pieces if piece.layers or not self.gathers]
        if (
            self.mesh.size("tensor") > 1
        ):  # a single layer has only this rank's slice, and takes only its columns
            pieces, leaves, self.least_work = (
                [piece for piece in pieces if piece.layers > 1],
                False,
                0,
            )
        with ExitStack() as stack:
            for piece in pieces:
                if not (
                    (leaves and not is_linear(piece.module))
                    or (patched and {*patched} & {*piece.module.modules()})
                ):
                    stack.enter_context(
                        wrapped(piece.module, partial(untraced(Replicated._module), self, piece))
                    )
            if pieces and patched and not leaves and self.mesh.size("tensor") == 1:
                stack.enter_context(_Linears(partial(untraced(Replicated._linear), self)))
            yield

    def _pays(self, work: float) -> bool:
        return work >= self.least_work

    def _is_worth(self, x: Any, work: float, layers: int) -> bool:
        """Modulations have too few rows, and a short stream such as the text is worth its traffic only in an MLP."""
        if self.agreement.alone or type(x) is not Tensor or x.ndim < 2 or not numbers(x):
            return False
        least = max(self._longest / (8 if layers > 1 else 2), 2 * self.mesh.size(*SEQUENCE))
        return rows_of(x) >= least and self._pays(work)

    def _module(
        self, piece: _Piece, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        x, *rest = args or (None,)
        if (
            rest
            or kwargs
            or not (self._is_worth(x, piece.work, piece.layers) and self._probe(piece, forward, x))
        ):
            return forward(*args, **kwargs)
        return self._split(forward, x)

    def _linear(self, x: Tensor, weight: Tensor, *rest: Any, **kwargs: Any) -> Tensor:
        def forward(rows: Tensor) -> Tensor:
            return linear(rows, weight, *rest, **kwargs)

        plain = type(weight) in (Tensor, nn.Parameter) and weight.ndim == 2
        return (
            self._split(forward, x)
            if plain and self._is_worth(x, weight.shape[-1], 1)
            else forward(x)
        )

    def _probe(self, piece: _Piece, forward: Callable[..., Any], x: Tensor) -> bool:
        if is_linear(piece.module) and not (
            _is_quantised(piece.module) or is_foreign(piece.module)
        ):
            return True
        if (key := (piece.kind, x.ndim, x.shape[-1], x.dtype)) not in self.pieces.by_rows:
            own = slice(self.mesh.index(*SEQUENCE), None, self.mesh.size(*SEQUENCE))
            with self.agreement.apart():
                fits = is_tokenwise(forward, x, own, self.agreement.noise)
            self.pieces.by_rows[key] = self.agreement.all(fits)
        return self.pieces.by_rows[key]

    def _own(self, count: int) -> Span:
        return spans(count, self.mesh.weights(*SEQUENCE))[self.mesh.index(*SEQUENCE)]

    def _split(self, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        self.shared += 1
        with self.agreement.apart():
            return self._by_rows(forward, x).view(*x.shape[:-1], -1)

    def _by_rows(self, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        self._meet(("rows", *x.shape), x)
        part = forward(x.flatten(0, -2)[None, slice(*self._own(rows_of(x)))].contiguous())
        return self.mesh.group(*SEQUENCE).gather(
            part[0], shares(rows_of(x), self.mesh.weights(*SEQUENCE))
        )

    def _meet(self, place: Any, *values: Tensor) -> None:
        if self.careful:
            self.agreement.meet(place, *values)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, kernel: Kernel) -> Tensor:
        if self.agreement.alone:
            return kernel.attend(q, k, v, mask)
        if (
            (spared := self.spare(q, k, mask) if self.spare else None)
            and isinstance(mask, Tensor)
            and mask.ndim < 4
        ):
            mask = mask.reshape(-1, 1, 1, k.shape[1])
        with self.agreement.apart():
            return self._attend(q, k, v, mask, kernel, spared)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, kernel: Kernel, spared: Any
    ) -> Tensor:
        if not (
            spared
            or (
                q.shape[2] > 1
                and self._pays(2 * k.shape[1])
                and q.shape[:2].numel() >= self._longest / 8
            )
        ):
            return kernel.attend(q, k, v, mask)
        self._meet(("heads", *q.shape, *k.shape), v)
        self.shared += 1
        weights, group = self.mesh.weights(*BLOCK), self.mesh.group(*BLOCK)
        own, counts = slice(*spans(q.shape[2], weights)[group.rank]), shares(q.shape[2], weights)
        if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] > 1:
            mask = mask[:, own]
        q, k, v = (x[:, :, own] for x in (q, *for_each_head(q, k, v)))
        part = q.new_empty(*q.shape[:3], v.shape[3])
        if q.shape[2]:
            part = (
                spared([(0, q.shape[1])], q, k, v, mask, kernel)
                if spared
                else kernel.attend(q, k, v, mask)
            )
        return group.gather(part.to(v.dtype), counts, 2).contiguous()
