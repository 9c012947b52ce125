"""Routes a block's attention across the ranks and through a technique. A host says how to reach that attention."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..attention.kernel import Kernel
from ..attention.ring import going_round, kernel_for, ring
from ..attention.ulysses import ulysses
from ..base.errors import SpecMismatch
from ..base.shards import TokenShard
from ..comm.layout import SEQUENCE
from ..comm.mesh import Mesh
from ..models.block_hooks import BlockCall, Outputs, RunBlock
from .pipefusion import Band
from .sequence import Sharding


class Asked(NamedTuple):
    """One call of a self-attention, before ranks exchange anything."""

    call: BlockCall | None
    """None for a block without a record."""
    is_first: bool
    """In its block."""
    queries: int
    """Of this rank, over all samples and heads."""
    keys: int
    """Of the whole sequence."""
    is_square: bool
    """Whether each query has a known place among the keys."""
    mask: Any
    prefix: int = 0
    """The keys before the stream's own."""
    suffix: int = 0
    """Those after them."""

    @property
    def masks_only_keys(self) -> bool:
        """Whether all queries see the same keys."""
        return self.mask is None or (isinstance(self.mask, Tensor) and self.mask.shape[-2] == 1)


AttentionLayer = Callable[[Asked], Callable[..., Tensor] | None]
"""May give what attends in the kernel's place. That gets q's rows, q, k, v, the mask and the `Kernel`."""


@dataclass
class Route:
    """Of one attention in one call of a block. The kernel gets whole sequences or whole windows."""

    sharding: Sharding | None
    layer: AttentionLayer | None
    call: BlockCall
    is_first: bool
    how: str
    called: bool = False
    _keys: Tensor | None = None
    _frames: int = 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, kernel: Kernel) -> Tensor | None:
        """None if there is nothing to change, and the host attends as it would without us."""
        sharding, prefix = self.sharding, max(k.shape[1] - q.shape[1], 0) * (self.how == "prefix")
        if self.how == "frames" and q.shape[1] != sum(self.call.lengths.values()):
            return self._of_a_frame(q, k, v, mask, kernel)
        rows = self._rows(sharding, q.shape[1], k.shape[1] - prefix) if sharding else None
        # A block may build a mask from its own rows. Where those are all rows, bands must still remember it.
        has_mask, on_trial = isinstance(mask, Tensor), sharding and sharding.mesh.meet
        total = prefix + rows.total if rows else k.shape[1]
        of_own_rows = has_mask and (mask.shape[-1] != total or mask.shape[-2:] == (1, k.shape[1]))
        if on_trial and rows:
            alike = (
                3 if sharding and sharding.mesh.size("tensor") > 1 else 2
            )  # its ranks may have unlike heads
            on_trial(
                (
                    self.how,
                    total,
                    of_own_rows,
                    len(q),
                    len(k),
                    *(x.shape[alike:] for x in (q, k, v)),
                )
            )
            if of_own_rows and mask.shape[-1] != k.shape[1]:
                raise SpecMismatch("its mask has neither this rank's tokens nor all")
            kernel = replace(kernel, attend=partial(_or_nan, kernel.attend))
        if sharding and rows and of_own_rows:
            mask = sharding.gather(mask, rows, -1).contiguous()
        is_first, is_square = (
            self.is_first and not self.called,
            q.shape[:2] == (len(k), k.shape[1] - prefix),
        )
        asked = Asked(self.call, is_first, q.shape[:3].numel(), total, is_square, mask, prefix)
        spared, self.called = self.layer(asked) if self.layer and self.how != "keys" else None, True
        if sharding or spared:
            k, v = for_each_head(q, k, v)
        if held := (k[:, :prefix], v[:, :prefix]) if sharding and prefix else ():
            k, v = k[:, prefix:], v[:, prefix:]

        def attend(
            q: Tensor, k: Tensor, v: Tensor, own: slice = slice(None), mask: Any = mask
        ) -> Tensor:
            if held:
                k, v = (
                    torch.cat([first[:, :, own], rest], 1)
                    for first, rest in zip(held, (k, v), strict=True)
                )
            if has_mask and mask.ndim == 4 and mask.shape[1] > 1:
                mask = mask[:, own]
            if not spared:
                return kernel.attend(q, k, v, mask)
            mask = mask if mask is None or mask.ndim == 4 else mask.reshape(-1, 1, 1, total)
            own_rows = rows.mine if rows and isinstance(sharding, Band) else [(prefix, total)]
            return spared(own_rows, q, k, v, mask, kernel)

        if not (sharding and rows):
            return attend(q, k, v) if spared else None
        if self.how == "keys" or isinstance(sharding, Band):
            k, v = sharding.gather(torch.stack([k, v]), rows, 2)
            return (
                attend(q, k, v)
                if self.how == "keys"
                else _with_own_queries(attend, q, k, v, mask, rows)
            )
        needs_all = mask is not None or kernel.needs_order or rows.has_copies or spared or prefix
        if needs_all or sharding.mesh.layout.ring == 1:
            # A ring never sees the whole sequence, which these need. Its ranks then trade heads as well.
            mesh, order = sharding.mesh, rows if needs_all else None
            group, weights = mesh.group(*SEQUENCE), mesh.weights(*SEQUENCE)
            in_waves = not (
                spared or kernel.needs_order
            )  # those count their calls, or look across heads
            return ulysses((q, k, v), attend, group, rows.counts, weights, order, in_waves)
        return round_a_ring(attend, (q, k, v), sharding.mesh, rows.counts, kernel)

    def _of_a_frame(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, kernel: Kernel) -> Tensor:
        """The frames come in their order, and each has one span of this rank's rows."""
        call, sharding = self.call, self.sharding
        rows = (
            sharding.rows
            if sharding
            else TokenShard(call.totals, 1, 0, call.args[call.stage.frame])
        )
        k, v = self._all_keys(sharding, k, v, mask) if sharding else (k, v)
        own, self._frames = rows.mine[self._frames : self._frames + 1], self._frames + 1
        in_place = [stop - start for start, stop in own] == [q.shape[1]]
        asked = Asked(
            call,
            self.is_first,
            q.shape[:3].numel(),
            k.shape[1],
            in_place,
            mask,
            0,
            k.shape[1] - rows.total,
        )
        spared = self.layer(asked) if self.layer else None
        return spared(own, q, k, v, mask, kernel) if spared else kernel.attend(q, k, v, mask)

    def _all_keys(
        self, sharding: Sharding, k: Tensor, v: Tensor, mask: Any
    ) -> tuple[Tensor, Tensor]:
        """With the values. The stream's are the same for each frame, so they are gathered once."""
        rows, frame, self.called = sharding.rows, sharding.rows.of_frames(1), True
        further = k.shape[1] - (own := rows.counts[rows.rank])
        if mask is not None or further not in (0, frame.counts[rows.rank]):
            raise SpecMismatch("a frame attends to other tokens than its record says")
        sharding.mesh.meet((self.how, bool(further))) if sharding.mesh.meet else None
        if self._keys is None:
            whole = sharding.gather(torch.stack([k[:, :own], v[:, :own]]), rows, 2)
            self._keys = torch.nn.functional.pad(whole, (0, 0, 0, 0, 0, frame.total))
        if further:
            self._keys[:, :, rows.total :] = sharding.gather(
                torch.stack([k[:, own:], v[:, own:]]), frame, 2
            )
        k, v = self._keys[:, :, : None if further else rows.total]
        return k, v

    def _rows(self, sharding: Sharding, queries: int, keys: int) -> TokenShard:
        rows = sharding.rows
        if (
            keys != rows.counts[rows.rank] and "img" in rows.totals
        ):  # SD3.5 also attends within the picture alone
            rows = rows.only("img")
        if keys != rows.counts[rows.rank] or (self.how != "keys" and queries != keys):
            raise SpecMismatch("a block attends to other tokens than its own")
        return rows


@dataclass(frozen=True)
class Router(ABC):
    """The innermost layer."""

    sharding: Sharding | None = None
    layer: AttentionLayer | None = None

    @abstractmethod
    def install(self, stack: ExitStack, call: BlockCall, name: str, route: Route) -> BlockCall:
        """Has the attention of the submodule `name` take the route, until the stack closes."""

    def __call__(self, call: BlockCall, run: RunBlock) -> Outputs:
        sharding = (
            None
            if isinstance(self.sharding, Band) and call.stage.role == "prelude"
            else self.sharding
        )
        routes = list[Route]()
        with ExitStack() as stack:
            for name, how in call.stage.attention.items():
                if not name or getattr(call.block, name.partition(".")[0]) is not None:
                    routes.append(Route(sharding, self.layer, call, not routes, how))
                    call = self.install(stack, call, name, routes[-1])
            outputs = run(call)
        if sharding and any(route.how != "keys" and not route.called for route in routes):
            raise SpecMismatch(
                f"its {type(call.block).__name__} does not use the usual attention, so tokens can't be split"
            )
        return outputs


def _or_nan(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
    """The other ranks wait for its result."""
    try:
        return attend(q, k, v, mask)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return torch.full_like(q, torch.nan)


def for_each_head(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Grouped-query attention has fewer heads of keys and values than of queries."""
    group = q.shape[2] // k.shape[2]
    return (k, v) if group == 1 else (k.repeat_interleave(group, 2), v.repeat_interleave(group, 2))


def _with_own_queries(
    attend: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, rows: TokenShard
) -> Tensor:
    if callable(mask):  # it tells queries by their place, so they must be there
        rows.put(placed := torch.zeros_like(k), q, 1)
        return rows.take(attend(placed, k, v), 1)
    mask = rows.take(mask, -2) if mask is not None and mask.shape[-2] == rows.total else mask
    return cast(Tensor, attend(q, k, v, mask=mask))


def round_a_ring(
    attend: Any, qkv: Sequence[Tensor], mesh: Mesh, tokens: Sequence[int], kernel: Kernel
) -> Tensor:
    """Ulysses among neighbours, and a ring among those groups. Rank `i` has `tokens[i]`."""
    width = mesh.layout.ulysses
    counts = [tokens[at : at + width] for at in range(0, len(tokens), width)]

    def round_it(q: Tensor, k: Tensor, v: Tensor, own: slice = slice(None)) -> Any:
        pieces = going_round(k, v, list(map(sum, counts)), mesh.group("ring"))
        if fused := kernel.like_torchs and kernel_for(q, k, v, kernel.scale):
            return ring(q, pieces, fused)
        return attend(q, *torch.cat(list(pieces), 2))  # no log-sum-exp to merge by

    if width == 1:
        return cast(Tensor, round_it(qkv[0], qkv[1], qkv[2]))
    own = counts[
        mesh.index("ring")
    ]  # the groups differ in their tokens, and so would in their waves
    return ulysses(
        qkv, round_it, mesh.group("ulysses"), own, mesh.weights("ulysses"), None, overlaps=False
    )
