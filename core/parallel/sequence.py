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

from ..blocks.family import Family, Select
from ..blocks.seam import TOKEN_AXIS, Call, Outputs, Run, Unchanged
from .layout import SEQUENCE
from .mesh import Mesh
from .rows import Rows


class Sharding:
    """Gives each block this rank's rows, for one pass through the model."""

    def __init__(self, family: Family, depth: int, mesh: Mesh, whole: bool) -> None:
        self._family, self._last, self.mesh, self._whole = family, depth - 1, mesh, whole
        self.rows = Rows({}, mesh.weights(*SEQUENCE), mesh.index(*SEQUENCE))
        """Those of the block that is running."""
        self.gathered = True
        """Whether all rows of the latest output are valid."""
        self._selected: dict[str, tuple[Any, Any]] = {}
        self._ours: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        # The tests run in deterministic mode, where NaN exposes any use of another rank's rows.
        self._foreign = torch.nan if torch.are_deterministic_algorithms_enabled() else 0.0

    def __call__(self, call: Call, run: Run) -> Outputs:
        totals = {kind: call.totals[kind] for kind in self._family.tokens if kind in call.totals}
        if totals != self.rows.totals:
            self.rows, self._selected = Rows(totals, self.rows.ranks, self.rows.rank), {}
        rows = {name: self.rows.only(*kinds) for name, kinds in call.stage.streams.items() if kinds[0] in totals}
        args = {name: rows[name].take(call.args[name], TOKEN_AXIS) for name in rows}
        for name, select in call.stage.per_token.items():
            if call.args.get(name) is not None:
                args[name] = self._select(name, select, call.args[name])

        outputs = run(replace(call, args={**call.args, **args}, lengths={**call.lengths, **self.rows.lengths}))
        last = call.index == self._last or call.stage.role == "prelude"
        if isinstance(outputs, Unchanged) and (self._whole or not last):
            self.gathered = self._whole
            return call.unchanged()
        self.gathered = self._whole or last
        for name, own in outputs.items():
            held = rows.get(name) if name in call.stage.streams else next(iter(rows.values()))
            if own is None or held is None:
                continue
            if self.gathered:
                outputs[name] = self.joined(own, held)
                continue
            # The model may keep the first block's input, so only a tensor of our own making is written to again.
            given, shape = self._ours.get(name), (*own.shape[:TOKEN_AXIS], held.total, own.shape[-1])
            fits = given is not None and (given.shape, given.dtype) == (shape, own.dtype)
            if fits and given is call.args.get(name):
                outputs[name] = given
            else:
                outputs[name] = self._ours[name] = own.new_full(shape, self._foreign)
            if not (outputs[name] is given and own is args[name] and len(held.mine) == 1):  # worked in place, on a view
                held.put(outputs[name], own, TOKEN_AXIS)
        return outputs

    def gather(self, own: Tensor, rows: Rows, axis: int) -> Tensor:
        """The whole sequence, to be read only."""
        return rows.arrange(self.mesh.group(*SEQUENCE).gather(own, rows.counts, axis), axis)

    def joined(self, own: Tensor, rows: Rows) -> Tensor:
        """The whole of a block's output."""
        return self.gather(own, rows, TOKEN_AXIS).contiguous()

    def _select(self, name: str, select: Select, value: Any) -> Any:
        if name not in self._selected or self._selected[name][0] is not value:
            self._selected[name] = value, select(value, self.rows)
        return self._selected[name][1]
