"""A pipeline by blocks, as a layer on the seam.

Every rank runs the model's own forward, in which another's block does nothing. Where the owner changes, the block's
inputs are handed on, with whatever the model added between the blocks.
"""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import SpecMismatch
from ..base.torch_private import tree_leaves, tree_map_only
from ..comm.group import Group
from ..models.block_hooks import AuxiliaryHook, BlockCall, Outputs, RunBlock
from ..models.spec import ModelSpec

Forms = dict[Hashable, Any]
"""What each hand-over of a run holds. It is announced once, since reading an announcement waits for the device."""
_ANNOUNCEMENT = 1024


def balanced(total: float, speeds: Sequence[float], rooms: Sequence[float]) -> tuple[float, ...]:
    """Shares of `total` bytes that follow speed, as far as each rank's room allows."""
    if total >= sum(rooms):
        return tuple(room / sum(rooms) for room in rooms)
    found, left, speed = [0.0] * len(rooms), total, sum(speeds)
    for rank in sorted(range(len(rooms)), key=lambda rank: rooms[rank] / speeds[rank]):
        found[rank] = min(rooms[rank], left * speeds[rank] / speed)
        left, speed = left - found[rank], speed - speeds[rank]
    return tuple(max(round(share / total, 6), 1e-6) for share in found)


def divided(costs: Sequence[float], weights: Sequence[float]) -> list[int]:
    """The owner of each block. Each gets a run of one or more, whose costs follow its weight."""
    sums, owners = list(accumulate(costs, initial=0)), list[int]()
    for owner, upto in enumerate(accumulate(weights)):
        ends = range(len(owners) + 1, len(costs) - (len(weights) - 1 - owner) + 1)
        preset = sums[-1] * upto / sum(weights)
        _, end = min((abs(sums[end] - preset), end) for end in ends)
        owners += [owner] * (end - len(owners))
    return owners


def places(spec: ModelSpec, model: nn.Module) -> dict[str, int]:
    """The path of each main block, with its index; and of each side block, with that of the main one it follows."""
    paths = {
        stage.blocks: [
            f"{stage.blocks}.{name}"
            for name, _ in model.get_submodule(stage.blocks).named_children()
        ]
        for stage in spec.stages
    }
    named = {
        block: path
        for stage in spec.stages
        for block, path in zip(stage.of(model), paths[stage.blocks], strict=True)
    }
    main = [named[block] for _, block in spec.blocks(model)]
    branches = [paths[stage.blocks] for stage in spec.stages if stage.role == "side"]
    found = {
        path: index * len(main) // len(side) for side in branches for index, path in enumerate(side)
    }
    return {path: index for index, path in enumerate(main)} | found


class Pipeline:
    """The layer for one pass through the model. `watched` tells the blocks whose outputs all later ranks need."""

    def __init__(
        self,
        owners: Mapping[nn.Module, int],
        group: Group,
        forms: Forms,
        watched: Callable[[BlockCall], bool],
    ) -> None:
        self._owners, self._group, self._forms, self._watched = owners, group, forms, watched
        self._valid: dict[
            Hashable, range
        ] = {}  # for each chain of blocks, the ranks that have its latest value
        self._passes: Counter[nn.Module] = Counter()
        self._sizes: tuple[Any, ...] = ()
        self.sending: list[Callable[[], None]] = []
        """To be waited for before the model call ends."""

    @property
    def finisher(self) -> int:
        """A rank whose model output is right."""
        return self._valid.get("main", range(self._group.size))[-1]

    def __call__(self, call: BlockCall, run: RunBlock) -> Outputs:
        if call.block not in self._owners:
            return run(call)
        owner, me, everyone = self._owners[call.block], self._group.rank, range(self._group.size)
        streams = {name: call.args[name] for name in call.stage.streams}
        self._sizes = self._sizes or tuple(value.shape for value in streams.values())
        self._passes[call.block] += 1  # VACE makes one pass for each of its contexts
        chain = (
            "main" if call.stage.role == "main" else (call.stage.blocks, self._passes[call.block])
        )
        if chain != "main" and owner not in self._valid.get("main", everyone):
            raise SpecMismatch(
                f"its {call.stage.blocks} are not spread evenly among the main blocks"
            )
        if owner not in (holders := self._valid.get(chain, everyone)):
            call = call.with_args(**self._hand(call, "in", streams, holders[-1], [owner]))
        outputs = run(call) if me == owner else call.unchanged()
        valid = self._valid[chain] = everyone[owner : None if self._watched(call) else owner + 1]
        return self._hand(call, "out", outputs, owner, valid[1:])

    def aside(self, inner: AuxiliaryHook, block: nn.Module, /, *rest: Any, **kwargs: Any) -> Any:
        """Every rank gets what the block's owner makes of it."""
        if block not in self._owners:
            return inner(block, *rest, **kwargs)
        return relayed(
            self._group, self._owners[block], True, lambda: (inner(block, *rest, **kwargs),)
        )[0]

    def _hand(
        self, call: BlockCall, side: str, values: Outputs, giver: int, takers: Sequence[int]
    ) -> Outputs:
        """Returns the giver's values on the takers, and `values` elsewhere."""
        group, label = self._group, (call.block, side, self._sizes, *call.totals.values(), giver)
        if group.rank == giver and takers:
            form = _form(dict(values))
            # Copies, since this rank goes on at once and may change them.
            parcels = [
                v.clone(memory_format=torch.contiguous_format)
                for v in values.values()
                if v is not None
            ]
            for taker in takers:
                if (label, taker) not in self._forms:
                    self._forms[label, taker] = form
                    self.sending.append(group.send(_written(form, group), taker))
                if self._forms[label, taker] != form:
                    raise SpecMismatch(
                        f"its {type(call.block).__name__} gives tensors of changing shape or type"
                    )
                self.sending += [group.send(parcel, taker) for parcel in parcels]
        if group.rank not in takers:
            return values
        if (label, group.rank) not in self._forms:
            self._forms[label, group.rank] = _announcement(group, giver)
        return {
            name: form and _receive(group, form, giver)
            for name, form in self._forms[label, group.rank].items()
        }


def relayed(
    group: Group, owner: int, last: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Runs a text encoder's block on the rank that has it. All get its outputs, since any layer's may be the result.

    A further tensor among them, T5's position bias, is read only by the next block. It leaves with a rank's `last`.
    """

    def received(form: Any) -> Any:
        if isinstance(form, list):
            return tuple(map(received, form))
        return form and _receive(group, form, owner)

    if group.rank != owner:
        return received(_announcement(group, owner))
    first, *rest = outputs = forward(*args, **kwargs)
    handed = [first, *(None if isinstance(value, Tensor) and not last else value for value in rest)]
    parcels = [leaf.contiguous() for leaf in tree_leaves(handed) if leaf is not None]
    parcels.insert(0, _written(_form(handed), group))
    for wait in [
        group.send(parcel, peer)
        for parcel in parcels
        for peer in range(group.size)
        if peer != owner
    ]:
        wait()
    return outputs


def _form(values: Any) -> Any:
    return tree_map_only(
        Tensor, lambda one: {"shape": [*one.shape], "dtype": str(one.dtype)[6:]}, values
    )


def _receive(group: Group, form: Mapping[str, Any], giver: int) -> Tensor:
    return group.receive(form["shape"], getattr(torch, form["dtype"]), giver)


def _written(form: Any, group: Group) -> Tensor:
    text = bytearray(json.dumps(form).ljust(_ANNOUNCEMENT), "ascii")
    return torch.frombuffer(text, dtype=torch.uint8).to(group.device)


def _announcement(group: Group, giver: int) -> Any:
    return json.loads(bytes(group.receive((_ANNOUNCEMENT,), torch.uint8, giver).tolist()))
