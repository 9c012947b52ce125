"""Sequence parallelism, as a block hook.

Between blocks a stream keeps its full length, and only this rank's tokens are valid. What the model
adds there token by token (ControlNet, VACE, audio) therefore needs no code. The last block's
outputs are gathered, so whatever follows it needs none either.
"""

from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..base.shards import TokenShard
from ..comm.layout import SEQUENCE
from ..comm.mesh import Mesh
from ..models.block_hooks import TOKEN_AXIS, BlockCall, BlockOutputs, RunBlock, Unchanged
from ..models.per_token import ShardArgument
from ..models.spec import ModelSpec


class _RunningBlock(NamedTuple):
    """The block that the hook is around just now."""

    call: BlockCall
    """The call as the model made it."""
    local_args: dict[str, Any]
    """The arguments that were cut down to this rank's tokens."""
    shards: dict[str, TokenShard]
    """The shard of each stream that is split."""


class _Cut(NamedTuple):
    """A value for the whole sequence, and this rank's part of it."""

    whole: Any
    local: Any


class SequenceSharding:
    """Gives each block this rank's tokens, for one pass through the model."""

    def __init__(
        self, spec: ModelSpec, depth: int, mesh: Mesh, whole: bool, exposed: bool = False
    ) -> None:
        """Prepare a pass through `depth` main blocks.

        With `whole`, every block's outputs are gathered, for patches that may look at any token or
        leave the last block out. With `exposed`, other ranks' tokens are NaN between the blocks,
        which shows any use of them.
        """
        self.mesh = mesh
        self.rows = TokenShard({}, mesh.weights(*SEQUENCE), mesh.index(*SEQUENCE))
        """The token shard of the block that is running."""
        self.gathered = True
        """Whether all tokens of the latest output are valid."""
        self._spec = spec
        self._last_index = depth - 1
        self._gathers_every_block = whole
        self._all_gathered_so_far = True
        fills_with_nan = exposed or torch.are_deterministic_algorithms_enabled()
        self._fill_value = torch.nan if fills_with_nan else 0.0
        """What stands in the place of other ranks' tokens."""
        self._stream_buffers: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        """The full-length tensors that were made here, by the name of their output."""
        self._per_token_args: dict[str, _Cut] = {}
        self._running: _RunningBlock | None = None
        self._whole_outputs: dict[str, _Cut] = {}

    def __call__(self, call: BlockCall, run: RunBlock) -> BlockOutputs:
        self._update_shard(call)
        shards = {
            name: self.rows.only(*kinds)
            for name, kinds in call.stage.streams.items()
            if kinds[0] in self.rows.totals
        }
        local_args = {
            name: shard.take(call.args[name], TOKEN_AXIS) for name, shard in shards.items()
        }
        for name, select in call.stage.per_token.items():
            if call.args.get(name) is not None:
                local_args[name] = self._select_tokens(name, select, call.args[name])
        local_call = replace(
            call, args={**call.args, **local_args}, lengths={**call.lengths, **self.rows.lengths}
        )

        self._running = _RunningBlock(call, local_args, shards)
        try:
            return self._restore_length(call, local_args, run(local_call))
        finally:
            self._running = None
            self._whole_outputs = {}
            if not self.gathered:
                self._all_gathered_so_far = False

    def gather(self, local: Tensor, shard: TokenShard, axis: int) -> Tensor:
        """Return the whole sequence, given this rank's tokens on `axis`. It must only be read."""
        by_rank = self.mesh.group(*SEQUENCE).gather(local, shard.counts, axis)
        return shard.arrange(by_rank, axis)

    def joined(self, local: Tensor, shard: TokenShard) -> Tensor:
        """Return the whole of a block's output, which the model may write to."""
        return self.gather(local, shard, TOKEN_AXIS).contiguous()

    # The next three are for an inner hook that runs a block on the whole sequence after all.

    def original_call(self, local_call: BlockCall) -> BlockCall | None:
        """Return the call as the model made it, if all its tokens are valid and still the same."""
        running = self._running
        assert running
        if not self._all_gathered_so_far:
            return None
        for name in local_call.stage.streams:
            if local_call.args[name] is not running.local_args.get(name, running.call.args[name]):
                return None
        return running.call

    def whole_call(self, local_call: BlockCall) -> BlockCall:
        """Return the call with whole streams, which are gathered if need be."""
        running = self._running
        assert running
        original = self.original_call(local_call)
        if original is not None:
            return original
        streams = {name: local_call.args[name] for name in local_call.stage.streams}
        for name, shard in running.shards.items():
            # This is the exact gather, never a subclass's.
            whole = SequenceSharding.gather(self, streams[name], shard, TOKEN_AXIS)
            streams[name] = whole.contiguous()
        return running.call.with_args(**streams)

    def local_outputs(self, call: BlockCall, outputs: BlockOutputs) -> BlockOutputs:
        """Return this rank's tokens of whole outputs, which then need not be gathered again."""
        self._whole_outputs = {}
        for name, whole in outputs.items():
            shard = None if whole is None else self._shard_of_output(call, name)
            if shard is not None:
                self._whole_outputs[name] = _Cut(whole, shard.take(whole, TOKEN_AXIS))
        return outputs | {name: cut.local for name, cut in self._whole_outputs.items()}

    def _update_shard(self, call: BlockCall) -> None:
        """Split the tokens anew if this block has others than the block before."""
        totals = {kind: call.totals[kind] for kind in self._spec.tokens if kind in call.totals}
        frame = call.args[call.stage.frame] if call.stage.frame else 0
        if (totals, frame) != (self.rows.totals, self.rows.frame):
            self.rows = TokenShard(totals, self.rows.ranks, self.rows.rank, frame)
            self._per_token_args = {}

    def _select_tokens(self, name: str, select: ShardArgument, value: Any) -> Any:
        """Return this rank's part of a per-token argument, which most blocks have in common."""
        known = self._per_token_args.get(name)
        if known is None or known.whole is not value:
            self._per_token_args[name] = _Cut(value, select(value, self.rows))
        return self._per_token_args[name].local

    def _shard_of_output(self, call: BlockCall, name: str) -> TokenShard | None:
        """Return how an output is split. One that is no stream is split as the first stream is."""
        assert self._running
        shards = self._running.shards
        if name in call.stage.streams:
            return shards.get(name)
        return next(iter(shards.values()))

    def _restore_length(
        self, call: BlockCall, local_args: dict[str, Any], outputs: BlockOutputs
    ) -> BlockOutputs:
        """Turn a block's local outputs into the full-length tensors that the model expects."""
        is_last = call.index == self._last_index or call.stage.role == "prelude"
        if isinstance(outputs, Unchanged) and (self._gathers_every_block or not is_last):
            self.gathered = self._gathers_every_block
            return call.unchanged()
        self.gathered = self._gathers_every_block or is_last
        for name, local in outputs.items():
            shard = None if local is None else self._shard_of_output(call, name)
            if shard is None:
                continue
            worked_in_place = local is local_args.get(name)
            if self.gathered:
                outputs[name] = self._gather_output(call, name, local, shard, worked_in_place)
            else:
                outputs[name] = self._pad_output(call, name, local, shard, worked_in_place)
        return outputs

    def _gather_output(
        self, call: BlockCall, name: str, local: Tensor, shard: TokenShard, worked_in_place: bool
    ) -> Tensor:
        """Return an output in which all tokens are valid."""
        known = self._whole_outputs.get(name)
        whole: Tensor = known.whole if known and known.local is local else self.joined(local, shard)
        if self._gathers_every_block and worked_in_place:
            whole = call.args[name].copy_(whole)  # a patch may have kept the block's input
        return whole

    def _pad_output(
        self, call: BlockCall, name: str, local: Tensor, shard: TokenShard, worked_in_place: bool
    ) -> Tensor:
        """Return an output of full length in which only this rank's tokens are valid."""
        shape = (*local.shape[:TOKEN_AXIS], shard.total, local.shape[-1])
        # The model may keep the first block's input, so only a tensor made here is reused.
        buffer = self._stream_buffers.get(name)
        is_input = buffer is call.args.get(name)
        if buffer is None or not is_input or (buffer.shape, buffer.dtype) != (shape, local.dtype):
            buffer = local.new_full(shape, self._fill_value)
            self._stream_buffers[name] = buffer
        elif worked_in_place and len(shard.local_spans) == 1:
            return buffer  # `local` is a view of it
        shard.put(buffer, local, TOKEN_AXIS)
        return buffer
