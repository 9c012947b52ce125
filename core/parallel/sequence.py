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
from .group import Group
from .rows import Rows


class Sharding:
    """Gives each block this rank's rows, for one model call."""

    def __init__(self, family: Family, depth: int, group: Group, whole: bool) -> None:
        self._family, self._last, self.group, self._whole = family, depth - 1, group, whole
        self.rows = Rows({}, group.size, group.rank)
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
            self.rows, self._selected = Rows(totals, self.group.size, self.group.rank), {}
        rows = {name: self.rows.only(*kinds) for name, kinds in call.stage.streams.items() if kinds[0] in totals}
        args = {name: rows[name].take(call.args[name], TOKEN_AXIS) for name in rows}
        for name, select in call.stage.per_token.items():
            if call.args.get(name) is not None:
                args[name] = self._select(name, select, call.args[name])

        outputs = run(replace(call, args={**call.args, **args}, lengths={**call.lengths, **self.rows.lengths}))
        if self._whole and isinstance(outputs, Unchanged):
            return call.unchanged()
        self.gathered = self._whole or call.index == self._last or call.stage.role == "prelude"
        for name, own in outputs.items():
            held = rows.get(name) if name in call.stage.streams else next(iter(rows.values()))
            if own is None or held is None:
                continue
            if self.gathered:
                outputs[name] = self.gather(own, held, TOKEN_AXIS).contiguous()
            elif name in rows and own is args[name] and call.args[name] is self._ours.get(name):
                outputs[name] = call.args[name]  # the block worked in place, so we may too
                if len(held.mine) > 1:
                    held.put(outputs[name], own, TOKEN_AXIS)
            else:
                shape = *own.shape[:TOKEN_AXIS], held.total, own.shape[-1]
                outputs[name] = self._ours[name] = own.new_full(shape, self._foreign)
                held.put(outputs[name], own, TOKEN_AXIS)
        return outputs

    def gather(self, own: Tensor, rows: Rows, axis: int) -> Tensor:
        return rows.arrange(self.group.gather(own, rows.counts, axis), axis)

    def _select(self, name: str, select: Select, value: Any) -> Any:
        if name not in self._selected or self._selected[name][0] is not value:
            self._selected[name] = value, select(value, self.rows)
        return self._selected[name][1]
