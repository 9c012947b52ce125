"""Sequence parallelism as a layer on the seam.

Between blocks a stream keeps its full length, and only this rank's rows are valid. What the model adds there row by
row (ControlNet, VACE, audio) therefore needs no code. The last block's outputs are gathered, so neither does whatever
follows. With `whole`, every block's are, for patches that may look at any row or leave the last block out.
"""

from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..base.shards import TokenShard
from ..comm.layout import SEQUENCE
from ..comm.mesh import Mesh
from ..models.block_hooks import TOKEN_AXIS, BlockCall, Outputs, RunBlock, Unchanged
from ..models.spec import ModelSpec, Select


class Sharding:
    """Gives each block this rank's rows, for one pass through the model."""

    def __init__(
        self, spec: ModelSpec, depth: int, mesh: Mesh, whole: bool, exposed: bool = False
    ) -> None:
        """With `exposed`, other ranks' rows are NaN, which shows any use of them."""
        self._family, self._last, self.mesh, self._whole = spec, depth - 1, mesh, whole
        self.rows = TokenShard({}, mesh.weights(*SEQUENCE), mesh.index(*SEQUENCE))
        """Those of the block that is running."""
        self.gathered = True
        """Whether all rows of the latest output are valid."""
        self._selected: dict[str, tuple[Any, Any]] = {}
        self._ours: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        self._foreign = (
            torch.nan if exposed or torch.are_deterministic_algorithms_enabled() else 0.0
        )
        self._always_whole = True
        self._running: tuple[BlockCall, dict[str, Any], dict[str, TokenShard]] | None = None
        self._wholes: dict[str, tuple[Tensor, Tensor]] = {}

    def untouched(self, call: BlockCall) -> BlockCall | None:
        """For a layer within: the call as the model made it, if all its rows are valid and still the same."""
        assert self._running
        given, args, _ = self._running
        return (
            given
            if self._always_whole
            and all(
                call.args[name] is args.get(name, given.args[name]) for name in call.stage.streams
            )
            else None
        )

    def whole(self, call: BlockCall) -> BlockCall:
        """The same in any case."""
        assert self._running
        given, _, rows = self._running
        streams = {name: call.args[name] for name in call.stage.streams}
        return self.untouched(call) or given.with_args(
            **streams
            | {
                name: Sharding.gather(self, streams[name], held, TOKEN_AXIS).contiguous()
                for name, held in rows.items()
            }
        )

    def own(self, call: BlockCall, outputs: Outputs) -> Outputs:
        """This rank's rows of whole outputs, which then need no gathering."""
        held = {
            name: self._held(call, name) for name, whole in outputs.items() if whole is not None
        }
        self._wholes = {
            name: (rows.take(outputs[name], TOKEN_AXIS), outputs[name])
            for name, rows in held.items()
            if rows
        }
        return outputs | {name: own for name, (own, _) in self._wholes.items()}

    def _held(self, call: BlockCall, name: str) -> TokenShard | None:
        assert self._running
        rows = self._running[2]
        return rows.get(name) if name in call.stage.streams else next(iter(rows.values()))

    def __call__(self, call: BlockCall, run: RunBlock) -> Outputs:
        totals = {kind: call.totals[kind] for kind in self._family.tokens if kind in call.totals}
        frame = call.args[call.stage.frame] if call.stage.frame else 0
        if (totals, frame) != (self.rows.totals, self.rows.frame):
            self.rows, self._selected = (
                TokenShard(totals, self.rows.ranks, self.rows.rank, frame),
                {},
            )
        rows = {
            name: self.rows.only(*kinds)
            for name, kinds in call.stage.streams.items()
            if kinds[0] in totals
        }
        args = {name: rows[name].take(call.args[name], TOKEN_AXIS) for name in rows}
        for name, select in call.stage.per_token.items():
            if call.args.get(name) is not None:
                args[name] = self._select(name, select, call.args[name])

        self._running = call, args, rows
        try:
            outputs = run(
                replace(
                    call, args={**call.args, **args}, lengths={**call.lengths, **self.rows.lengths}
                )
            )
            return self._put_back(call, args, outputs)
        finally:
            self._running, self._wholes, self._always_whole = (
                None,
                {},
                self._always_whole and self.gathered,
            )

    def _put_back(self, call: BlockCall, args: dict[str, Any], outputs: Outputs) -> Outputs:
        last = call.index == self._last or call.stage.role == "prelude"
        if isinstance(outputs, Unchanged) and (self._whole or not last):
            self.gathered = self._whole
            return call.unchanged()
        self.gathered = self._whole or last
        for name, own in outputs.items():
            if own is None or (held := self._held(call, name)) is None:
                continue
            if self.gathered:
                mine, whole = self._wholes.get(name, (None, None))
                outputs[name] = whole if mine is own else self.joined(own, held)
                if self._whole and own is args.get(
                    name
                ):  # it works in place, and a patch may have kept its input
                    outputs[name] = call.args[name].copy_(outputs[name])
                continue
            # The model may keep the first block's input, so only a tensor of our own making is written to again.
            given, shape = (
                self._ours.get(name),
                (*own.shape[:TOKEN_AXIS], held.total, own.shape[-1]),
            )
            fits = given is not None and (given.shape, given.dtype) == (shape, own.dtype)
            if fits and given is call.args.get(name):
                outputs[name] = given
            else:
                outputs[name] = self._ours[name] = own.new_full(shape, self._foreign)
            if not (
                outputs[name] is given and own is args[name] and len(held.mine) == 1
            ):  # worked in place, on a view
                held.put(outputs[name], own, TOKEN_AXIS)
        return outputs

    def gather(self, own: Tensor, rows: TokenShard, axis: int) -> Tensor:
        """The whole sequence, to be read only."""
        return rows.arrange(self.mesh.group(*SEQUENCE).gather(own, rows.counts, axis), axis)

    def joined(self, own: Tensor, rows: TokenShard) -> Tensor:
        """The whole of a block's output."""
        return self.gather(own, rows, TOKEN_AXIS).contiguous()

    def _select(self, name: str, select: Select, value: Any) -> Any:
        if name not in self._selected or self._selected[name][0] is not value:
            self._selected[name] = value, select(value, self.rows)
        return self._selected[name][1]
