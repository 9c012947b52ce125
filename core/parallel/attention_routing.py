"""Routes a block's attention across the ranks, and through an optimization's hook.

Each host subclasses `AttentionRouter` to say how its blocks' attention is reached. Throughout, q,
k, v and the results are `[batch, tokens, heads, dim]`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..attention.hybrid import hybrid_attention
from ..attention.kernel import Kernel, Mask, repeat_kv, reshape_key_mask, select_mask_heads
from ..attention.ulysses import ulysses
from ..base.errors import SpecMismatch
from ..base.shards import Span, TokenShard
from ..comm.layout import SEQUENCE
from ..models.block_hooks import BlockCall, BlockOutputs, RunBlock
from .pipefusion import BandSharding
from .sequence import SequenceSharding


class SelfAttentionInfo(NamedTuple):
    """Describes one call of a self-attention, before ranks exchange anything."""

    call: BlockCall | None
    """The call of its block, or None for a block without a spec."""
    is_first: bool
    """Whether it is the first self-attention in its block."""
    queries: int
    """How many queries this rank has, over all samples and heads."""
    keys: int
    """How many keys the whole sequence has."""
    is_square: bool
    """Whether each query has a known position among the keys."""
    mask: Mask
    prefix: int = 0
    """How many keys come before the stream's own."""
    suffix: int = 0
    """How many keys come after the stream's own."""

    @property
    def masks_only_keys(self) -> bool:
        """Whether all queries see the same keys."""
        return self.mask is None or (isinstance(self.mask, Tensor) and self.mask.shape[-2] == 1)


SubstituteAttention = Callable[[list[Span], Tensor, Tensor, Tensor, Mask, Kernel], Tensor]
"""Attends in the kernel's place, given the spans of q, then q, k, v, the mask and the kernel."""
AttentionHook = Callable[[SelfAttentionInfo], SubstituteAttention | None]
"""An optimization's way into self-attention. It returns None to leave a call to the kernel."""


@dataclass
class AttentionRoute:
    """The way that one attention takes in one call of a block.

    The kernel always gets whole sequences or whole windows.
    """

    sharding: SequenceSharding | None
    hook: AttentionHook | None
    call: BlockCall
    is_first: bool
    """Whether it is the first routed attention of its block."""
    how: str
    """What ranks exchange for it: `heads`, `prefix`, `keys` or `frames`. See `Stage.attention`."""
    was_called: bool = False
    _frame_kv: Tensor | None = None
    _next_frame: int = 0

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, kernel: Kernel
    ) -> Tensor | None:
        """Return the attention's result, or None if the host is to attend as it usually does."""
        if self.how == "frames" and q.shape[1] != sum(self.call.lengths.values()):
            return self._attend_for_frame(q, k, v, mask, kernel)
        prefix = max(k.shape[1] - q.shape[1], 0) if self.how == "prefix" else 0
        if self.sharding:
            return self._attend_sharded(self.sharding, q, k, v, mask, kernel, prefix)

        keys = k.shape[1]
        substitute = self._ask_hook(q, k, mask, keys, prefix)
        if substitute is None:
            return None
        k, v = repeat_kv(q, k, v)
        return substitute([(prefix, keys)], q, k, v, reshape_key_mask(mask, keys), kernel)

    def _ask_hook(
        self, q: Tensor, k: Tensor, mask: Mask, keys: int, prefix: int
    ) -> SubstituteAttention | None:
        """Note the call, and return what is to attend in the kernel's place, if anything is."""
        is_first = self.is_first and not self.was_called
        self.was_called = True
        if self.hook is None or self.how == "keys":
            return None
        is_square = q.shape[:2] == (len(k), k.shape[1] - prefix)
        queries = q.shape[:3].numel()
        return self.hook(
            SelfAttentionInfo(self.call, is_first, queries, keys, is_square, mask, prefix)
        )

    def _attend_sharded(
        self,
        sharding: SequenceSharding,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Mask,
        kernel: Kernel,
        prefix: int,
    ) -> Tensor:
        """Attend to all ranks' tokens. Every rank has the first `prefix` keys and values."""
        mesh = sharding.mesh
        shard = self._find_shard(sharding, q.shape[1], k.shape[1] - prefix)
        keys = prefix + shard.total

        # A block may build a mask from its local tokens. Even where those are all tokens, the mask
        # goes through `gather`, since PipeFusion must store it for the bands of later steps.
        is_mask_local = isinstance(mask, Tensor) and (
            mask.shape[-1] != keys or mask.shape[-2:] == (1, k.shape[1])
        )
        if mesh.meet:  # the spec is on trial
            # Under tensor parallelism, ranks may differ in their heads as well as in their tokens.
            first_common_axis = 3 if mesh.size("tensor") > 1 else 2
            common_shapes = [x.shape[first_common_axis:] for x in (q, k, v)]
            mesh.meet((self.how, keys, is_mask_local, len(q), len(k), *common_shapes))
            if is_mask_local and mask.shape[-1] != k.shape[1]:
                raise SpecMismatch("its mask has neither this rank's tokens nor all")
            kernel = replace(kernel, attend=partial(_attend_or_nan, kernel.attend))
        if is_mask_local:
            mask = sharding.gather(mask, shard, -1).contiguous()

        substitute = self._ask_hook(q, k, mask, keys, prefix)
        k, v = repeat_kv(q, k, v)
        prefix_kv = None
        if prefix:
            prefix_kv = (k[:, :prefix], v[:, :prefix])
            k = k[:, prefix:]
            v = v[:, prefix:]
        is_band = isinstance(sharding, BandSharding)
        query_spans = shard.local_spans if is_band else [(prefix, keys)]

        def attend(
            q: Tensor, k: Tensor, v: Tensor, heads: slice = slice(None), mask: Mask = mask
        ) -> Tensor:
            """Attend with these heads, once the keys and values of all ranks are here."""
            if prefix_kv:
                prefix_k, prefix_v = prefix_kv
                k = torch.cat([prefix_k[:, :, heads], k], 1)
                v = torch.cat([prefix_v[:, :, heads], v], 1)
            mask = select_mask_heads(mask, heads)
            if substitute is None:
                return kernel.attend(q, k, v, mask)
            return substitute(query_spans, q, k, v, reshape_key_mask(mask, keys), kernel)

        if self.how == "keys" or is_band:
            k, v = sharding.gather(torch.stack([k, v]), shard, 2)
            if self.how == "keys":
                return attend(q, k, v)
            return _attend_with_local_queries(attend, q, k, v, mask, shard)

        # A substitute counts its calls, and another pack's kernel may look across heads.
        needs_single_call = substitute is not None or kernel.needs_order
        needs_sequence = needs_single_call or mask is not None or shard.has_copies or prefix > 0
        if mesh.layout.ring > 1 and not needs_sequence:
            return hybrid_attention(attend, (q, k, v), mesh, shard.counts, kernel)
        # A ring never sees the whole sequence. Where that is needed, its ranks trade heads too.
        return ulysses(
            (q, k, v),
            attend,
            mesh.group(*SEQUENCE),
            shard.counts,
            mesh.weights(*SEQUENCE),
            order=shard if needs_sequence else None,
            overlaps=not needs_single_call,
        )

    def _find_shard(self, sharding: SequenceSharding, queries: int, keys: int) -> TokenShard:
        """Return the shard that an attention with so many local queries and keys works on."""
        shard = sharding.rows
        if keys != shard.counts[shard.rank] and "img" in shard.totals:
            shard = shard.only("img")  # SD3.5 also attends within the picture alone
        if keys != shard.counts[shard.rank] or (self.how != "keys" and queries != keys):
            raise SpecMismatch("a block attends to other tokens than its own")
        return shard

    def _attend_for_frame(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, kernel: Kernel
    ) -> Tensor:
        """Attend with one frame's queries.

        The frames come in their order, and each has one span of this rank's tokens.
        """
        call = self.call
        if self.sharding:
            shard = self.sharding.rows
            k, v = self._gather_frame_kv(self.sharding, k, v, mask)
        else:
            shard = TokenShard(call.totals, 1, 0, call.args[call.stage.frame])
        query_spans = shard.local_spans[self._next_frame : self._next_frame + 1]
        self._next_frame += 1

        info = SelfAttentionInfo(
            call=call,
            is_first=self.is_first,
            queries=q.shape[:3].numel(),
            keys=k.shape[1],
            is_square=[stop - start for start, stop in query_spans] == [q.shape[1]],
            mask=mask,
            suffix=k.shape[1] - shard.total,
        )
        substitute = self.hook(info) if self.hook else None
        if substitute is None:
            return kernel.attend(q, k, v, mask)
        return substitute(query_spans, q, k, v, mask, kernel)

    def _gather_frame_kv(
        self, sharding: SequenceSharding, k: Tensor, v: Tensor, mask: Mask
    ) -> tuple[Tensor, Tensor]:
        """Return all keys and values that a frame sees: the stream's, and perhaps an extra frame's.

        The stream's are the same for each frame, so they are gathered once.
        """
        self.was_called = True
        shard = sharding.rows
        frame_shard = shard.of_frames(1)
        stream_keys = shard.counts[shard.rank]
        extra_keys = k.shape[1] - stream_keys
        if mask is not None or extra_keys not in (0, frame_shard.counts[shard.rank]):
            raise SpecMismatch("a frame attends to other tokens than its record says")
        if sharding.mesh.meet:
            sharding.mesh.meet((self.how, bool(extra_keys)))

        if self._frame_kv is None:
            stream_kv = sharding.gather(
                torch.stack([k[:, :stream_keys], v[:, :stream_keys]]), shard, 2
            )
            # [2, batch, tokens, heads, dim], with room for the extra frame's tokens at the end
            self._frame_kv = torch.nn.functional.pad(stream_kv, (0, 0, 0, 0, 0, frame_shard.total))
        if extra_keys:
            extra_kv = torch.stack([k[:, stream_keys:], v[:, stream_keys:]])
            self._frame_kv[:, :, shard.total :] = sharding.gather(extra_kv, frame_shard, 2)
            k, v = self._frame_kv
        else:
            k, v = self._frame_kv[:, :, : shard.total]
        return k, v


@dataclass(frozen=True)
class AttentionRouter(ABC):
    """The innermost block hook, which puts a route on each attention that the spec names."""

    sharding: SequenceSharding | None = None
    attention_hook: AttentionHook | None = None

    @abstractmethod
    def install(
        self, stack: ExitStack, call: BlockCall, name: str, route: AttentionRoute
    ) -> BlockCall:
        """Make the attention of the submodule `name` take the route, until the stack closes."""

    def __call__(self, call: BlockCall, run: RunBlock) -> BlockOutputs:
        sharding = self.sharding
        if isinstance(sharding, BandSharding) and call.stage.role == "prelude":
            sharding = None  # PipeFusion runs a prelude on all tokens
        routes: list[AttentionRoute] = []
        with ExitStack() as stack:
            for name, how in call.stage.attention.items():
                if name and getattr(call.block, name.partition(".")[0]) is None:
                    continue  # this block lacks the submodule
                route = AttentionRoute(
                    sharding, self.attention_hook, call, is_first=not routes, how=how
                )
                routes.append(route)
                call = self.install(stack, call, name, route)
            outputs = run(call)
        if sharding and any(route.how != "keys" and not route.was_called for route in routes):
            raise SpecMismatch(
                f"its {type(call.block).__name__} does not use the usual attention, "
                "so tokens can't be split"
            )
        return outputs


def _attend_or_nan(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Mask
) -> Tensor:
    """Attend, and return NaN if that fails, since the other ranks wait for a result."""
    try:
        return attend(q, k, v, mask)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return torch.full_like(q, torch.nan)


def _attend_with_local_queries(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Mask, shard: TokenShard
) -> Tensor:
    """Attend with the queries of `shard` to the keys and values of the whole sequence."""
    if callable(mask):  # it tells queries by their position, so they must be at theirs
        padded_q = torch.zeros_like(k)
        shard.put(padded_q, q, 1)
        return shard.take(attend(padded_q, k, v), 1)
    if mask is not None and mask.shape[-2] == shard.total:
        mask = shard.take(mask, -2)
    return attend(q, k, v, mask=mask)
