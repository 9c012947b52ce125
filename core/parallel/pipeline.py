"""Pipeline parallelism by blocks, as a block hook.

Every rank runs the model's own forward, in which another rank's block does nothing. Where the owner
changes, the block's inputs are handed over, with whatever the model added between the blocks.
"""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import SpecMismatch
from ..base.torch_private import tree_leaves, tree_map_only
from ..comm.group import Group
from ..models.block_hooks import AuxiliaryHook, BlockCall, BlockOutputs, RunBlock

Schema = Any
"""Lists and dicts of values in which each tensor is replaced by its shape and dtype, as JSON."""
HandoverSchemas = dict[Hashable, Schema]
"""What each handover of a run holds. Each is sent once, since reading it waits for the device."""
_SCHEMA_BYTES = 1024
_MAIN_CHAIN = "main"


class Pipeline:
    """The block hook for one pass through the model."""

    def __init__(
        self,
        owners: Mapping[nn.Module, int],
        group: Group,
        schemas: HandoverSchemas,
        is_watched: Callable[[BlockCall], bool],
    ) -> None:
        """`is_watched` tells the blocks whose outputs all later ranks need."""
        self._owners = owners
        self._group = group
        self._schemas = schemas
        self._is_watched = is_watched
        self._holders: dict[Hashable, range] = {}
        """For each chain of blocks, the ranks that have its latest value."""
        self._passes: Counter[nn.Module] = Counter()
        self._first_shapes: tuple[torch.Size, ...] = ()
        self.sending: list[Callable[[], None]] = []
        """The sends under way. Each must be waited for before the model call ends."""

    @property
    def output_stage(self) -> int:
        """A rank whose model output is right."""
        return self._holders_of(_MAIN_CHAIN)[-1]

    def __call__(self, call: BlockCall, run: RunBlock) -> BlockOutputs:
        if call.block not in self._owners:
            return run(call)
        owner = self._owners[call.block]
        streams = {name: call.args[name] for name in call.stage.streams}
        if not self._first_shapes:
            self._first_shapes = tuple(stream.shape for stream in streams.values())

        self._passes[call.block] += 1
        chain: Hashable = _MAIN_CHAIN
        if call.stage.role != "main":
            # VACE makes one pass through its side blocks for each of its contexts.
            chain = (call.stage.blocks, self._passes[call.block])
            if owner not in self._holders_of(_MAIN_CHAIN):
                raise SpecMismatch(
                    f"its {call.stage.blocks} are not spread evenly among the main blocks"
                )

        holders = self._holders_of(chain)
        if owner not in holders:
            call = call.with_args(**self._hand_over(call, "in", streams, holders[-1], [owner]))
        outputs = run(call) if self._group.rank == owner else call.unchanged()

        last_holder = self._group.size - 1 if self._is_watched(call) else owner
        self._holders[chain] = range(owner, last_holder + 1)
        return self._hand_over(call, "out", outputs, owner, range(owner + 1, last_holder + 1))

    def aside(self, inner: AuxiliaryHook, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Make an auxiliary call of a block on its owner, and return the result on every rank."""
        if block not in self._owners:
            return inner(block, *args, **kwargs)

        def forward() -> tuple[Any]:
            return (inner(block, *args, **kwargs),)

        (result,) = run_and_broadcast(self._group, self._owners[block], True, forward)
        return result

    def _holders_of(self, chain: Hashable) -> range:
        return self._holders.get(chain, range(self._group.size))

    def _hand_over(
        self,
        call: BlockCall,
        direction: str,
        values: BlockOutputs,
        sender: int,
        receivers: Sequence[int],
    ) -> BlockOutputs:
        """Return the sender's values on the receivers, and `values` on all other ranks."""
        group = self._group
        handover = (call.block, direction, self._first_shapes, *call.totals.values(), sender)
        if group.rank == sender and receivers:
            self._send(call.block, handover, values, receivers)
        if group.rank not in receivers:
            return values
        key = (handover, group.rank)
        if key not in self._schemas:
            self._schemas[key] = _receive_schema(group, sender)
        return {
            name: _receive(group, schema, sender) for name, schema in self._schemas[key].items()
        }

    def _send(
        self, block: nn.Module, handover: Hashable, values: BlockOutputs, receivers: Sequence[int]
    ) -> None:
        schema = _schema_of(dict(values))
        # These are copies, since this rank goes on at once and may change the originals.
        tensors = [
            value.clone(memory_format=torch.contiguous_format)
            for value in values.values()
            if value is not None
        ]
        for receiver in receivers:
            key = (handover, receiver)
            if key not in self._schemas:
                self._schemas[key] = schema
                self.sending.append(self._group.send(_encode(schema, self._group.device), receiver))
            if self._schemas[key] != schema:
                raise SpecMismatch(
                    f"its {type(block).__name__} gives tensors of changing shape or type"
                )
            self.sending += [self._group.send(tensor, receiver) for tensor in tensors]


def run_and_broadcast(
    group: Group,
    owner: int,
    is_owners_last: bool,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run a block on the rank that has it, and return its tuple of outputs on every rank.

    All ranks need a text encoder's outputs, since any layer's may be the result. A further tensor
    among them, T5's position bias, is read only by the next block. So it is sent only from the
    owner's last block.
    """
    if group.rank != owner:
        return _receive(group, _receive_schema(group, owner), owner)
    outputs = forward(*args, **kwargs)
    first, *rest = outputs
    if not is_owners_last:
        rest = [None if isinstance(value, Tensor) else value for value in rest]
    sent_values = [first, *rest]
    tensors = [leaf.contiguous() for leaf in tree_leaves(sent_values) if leaf is not None]
    messages = [_encode(_schema_of(sent_values), group.device), *tensors]
    peers = [peer for peer in range(group.size) if peer != owner]
    waits = [group.send(message, peer) for message in messages for peer in peers]
    for wait in waits:
        wait()
    return outputs


def _schema_of(values: Any) -> Schema:
    def describe(tensor: Tensor) -> dict[str, Any]:
        return {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}

    return tree_map_only(Tensor, describe, values)


def _encode(schema: Schema, device: torch.device) -> Tensor:
    """Return a schema as a message of the fixed length that receivers expect."""
    text = bytearray(json.dumps(schema).ljust(_SCHEMA_BYTES), "ascii")
    return torch.frombuffer(text, dtype=torch.uint8).to(device)


def _receive_schema(group: Group, sender: int) -> Schema:
    message = group.receive((_SCHEMA_BYTES,), torch.uint8, sender)
    return json.loads(bytes(message.tolist()))


def _receive(group: Group, schema: Schema, sender: int) -> Any:
    """Receive what a schema describes: a tensor, a tuple for a list, or nothing for None."""
    if isinstance(schema, list):
        return tuple(_receive(group, item, sender) for item in schema)
    if not schema:
        return schema
    return group.receive(schema["shape"], getattr(torch, schema["dtype"]), sender)
