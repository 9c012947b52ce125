"""Sequence parallelism as a layer on the seam.

Between blocks a stream keeps its full length, and only this rank's rows are valid. What the model adds there row by
row (ControlNet, VACE) therefore needs no code. With `whole`, all rows are made valid after every block, for patches
that may look at any of them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from ..blocks.family import Family, Select
from ..blocks.seam import TOKEN_AXIS, Call, Outputs, Run, wrapped
from .group import Group
from .rows import Rows


class Sharding:
    """Gives each block this rank's rows, for one model call."""

    def __init__(self, family: Family, group: Group, whole: bool) -> None:
        self._family, self._group, self._whole = family, group, whole
        self._rows = Rows({}, group.size, group.rank)
        self._selected: dict[str, tuple[Any, Any]] = {}
        self._ours: WeakValueDictionary[str, Tensor] = WeakValueDictionary()

    def __call__(self, call: Call, run: Run) -> Outputs:
        if call.totals != self._rows.totals:
            self._rows, self._selected = Rows(call.totals, self._group.size, self._group.rank), {}
        rows = {name: self._rows.only(*kinds) for name, kinds in call.stage.streams.items()}
        args = {name: rows[name].take(call.args[name], TOKEN_AXIS) for name in rows}
        for name, select in call.stage.per_token.items():
            if call.args.get(name) is not None:
                args[name] = self._select(name, select, call.args[name])

        outputs = run(replace(call, args={**call.args, **args}, lengths=self._rows.lengths))
        for name, own in outputs.items():
            held = rows.get(name, next(iter(rows.values())))
            if self._whole:
                outputs[name] = self._gather(own, held)
            elif own is args.get(name) and call.args[name] is self._ours.get(name):
                outputs[name] = call.args[name]  # the block worked in place, so we may too
                if len(held.mine) > 1:
                    held.put(outputs[name], own, TOKEN_AXIS)
            else:
                # Under torch's deterministic mode the other rows are NaN, which exposes any use of them.
                outputs[name] = self._ours[name] = own.new_empty(*own.shape[:TOKEN_AXIS], held.total, own.shape[-1])
                held.put(outputs[name], own, TOKEN_AXIS)
        return outputs

    def gathering(self, model: nn.Module) -> AbstractContextManager[None]:
        """Joins the ranks' rows after the output head, where they are narrowest and no patch can skip it."""

        def head(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            output = forward(*args, **kwargs)
            if self._whole:
                return output
            rows = self._rows.only(self._family.tokens[-1])
            return self._gather(rows.take(output, TOKEN_AXIS), rows)

        return wrapped(model.get_submodule(self._family.head), head)

    def _select(self, name: str, select: Select, value: Any) -> Any:
        if name not in self._selected or self._selected[name][0] is not value:
            self._selected[name] = value, select(value, self._rows)
        return self._selected[name][1]

    def _gather(self, own: Tensor, rows: Rows) -> Tensor:
        return rows.arrange(self._group.gather(own, rows.counts, TOKEN_AXIS), TOKEN_AXIS).contiguous()
