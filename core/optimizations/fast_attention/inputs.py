"""The inputs of one self-attention, and where the picture's tokens lie in them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...attention.window import Attend, Picture, window_for
from ...base.notices import Notice
from ...base.shards import Span, count_before
from ...models.spec import ModelSpec
from ...parallel.attention_routing import SelfAttentionInfo

ATTENTION_NOT_REACHED = Notice(
    "attention_not_reached", "Its blocks did not use the usual attention."
)
"""Both methods say this of a run in which they were asked about no attention."""


def locate_picture(
    spec: ModelSpec, model: nn.Module, request: SelfAttentionInfo, grid: tuple[int, ...]
) -> Picture | None:
    """Return where the picture lies among an attention's keys, or None if it can't fit there."""
    assert request.call
    token_counts = [request.call.totals.get(kind, 0) for kind in spec.tokens]
    stream_length = sum(token_counts)
    picture_length = math.prod(grid)
    if spec.picture:
        start_in_stream = spec.picture(model, request.call.args, stream_length, picture_length)
    else:
        start_in_stream = stream_length - token_counts[-1]

    start = request.prefix + start_in_stream
    num_keys = request.prefix + stream_length + request.suffix
    if not grid or start_in_stream < 0 or start + picture_length > num_keys:
        return None
    return Picture(grid, start, num_keys)


class WindowedResult(NamedTuple):
    """The result of attending within windows."""

    output: Tensor
    """It is `[batch, the picture's queries, heads, dim]`."""
    pairs: int
    """How many pairs of a query and a key it took, for one sample and head."""


class AttentionInputs(NamedTuple):
    """One block's self-attention, for some of its heads.

    q, k and v are `[batch, tokens, heads, dim]`. k and v hold the whole sequence, in its order.
    """

    block: int
    picture: Picture
    query_spans: Sequence[Span]
    """The parts of the sequence that q holds."""
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    attend: Attend

    @property
    def picture_rows(self) -> slice:
        """The rows of q that belong to the picture."""
        start = count_before(self.picture.start, self.query_spans)
        stop = count_before(self.picture.stop, self.query_spans)
        return slice(start, stop)

    @property
    def num_picture_queries(self) -> int:
        rows = self.picture_rows
        return int(rows.stop - rows.start)

    @property
    def picture_span(self) -> Span:
        """Which of the picture's tokens q holds, counted from the picture's first."""
        first = 0
        for start, stop in self.query_spans:
            if stop > self.picture.start:
                first = max(start - self.picture.start, 0)
                break
        return first, first + self.num_picture_queries

    def full(self) -> Tensor:
        """Return the full attention of all queries."""
        return self.attend(self.q, self.k, self.v, self.mask)

    def windowed(self, share: float) -> WindowedResult:
        """Attend for the picture's queries, in windows that each hold this share of the picture."""
        window = window_for(self.picture, share, self.picture_span, self.q.device)
        output = window(self.q[:, self.picture_rows], self.k, self.v, self.mask, self.attend)
        return WindowedResult(output, window.pairs)

    def window_cost(self, share: float) -> float:
        """Return what such windows cost for the whole picture, as a share of its full attention."""
        picture_length = self.picture.stop - self.picture.start
        window = window_for(self.picture, share, (0, picture_length), self.q.device)
        return window.pairs / (picture_length * self.picture.total)

    def with_other_queries(self, picture_output: Tensor) -> Tensor:
        """Return a new tensor for all queries. Those outside the picture attend in full."""
        rows = self.picture_rows
        others = torch.cat([self.q[:, : rows.start], self.q[:, rows.stop :]], 1)
        if others.shape[1]:
            others = self.attend(others, self.k, self.v, self.mask)
        return torch.cat([others[:, : rows.start], picture_output, others[:, rows.start :]], 1)
