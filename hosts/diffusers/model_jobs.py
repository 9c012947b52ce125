"""The jobs by which a rank takes, loads and gives up its copy of a module."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ...core.models.layers import size_of
from ...core.parallel.tensor import TensorParallelHooks
from ...core.parallel.weight_shares import WeightShare, keep_only_share
from ...core.workers.rank import Rank
from .compat import records_outputs
from .offloading import offload_sequentially
from .tensor_slicing import cut_with_loras

LoraState = dict[str, dict[str, Any]]
"""For the path of each peft layer, the attributes that switch and scale its adapters."""


class WeightSlot(NamedTuple):
    """Where a weight is stored: in `vars(module)[kind][name]`."""

    module: nn.Module
    kind: str
    name: str


@dataclass
class RankModel:
    """A module on a rank."""

    model: nn.Module
    modules: dict[str, nn.Module]
    """All of its submodules by path, from before it was cut to the rank's share."""
    weights: dict[Hashable, WeightSlot]
    """The slot of each of the host's weights, by its fingerprint."""
    share: WeightShare | None = None
    exchanges: TensorParallelHooks | None = None
    is_sequentially_offloaded: bool = False


def empty_cache(device: torch.device) -> None:
    """Release what torch's allocator keeps, since no other process can use that memory."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def held_weight(rank: Rank, key: Hashable, fingerprint: Hashable) -> Any:
    """Return a weight of the rank's present copy, for a new copy to take over."""
    slot = rank.kept[key].weights[fingerprint]
    attributes = vars(slot.module)
    return attributes[slot.kind].get(slot.name, attributes.get(slot.name))


def adopt(
    rank: Rank,
    key: Hashable,
    model: nn.Module,
    weights: dict[Hashable, WeightSlot],
    share: WeightShare | None,
    is_sequentially_offloaded: bool,
    dtype: torch.dtype | None,
) -> None:
    """Keep a model under `key`, cut to this rank's share, in place of any earlier one."""
    drop(rank, key)
    modules = dict(model.named_modules())
    if share:
        keep_only_share(model, share, cut_with_loras)
    if dtype:
        nn.Module.to(model, dtype)
    if is_sequentially_offloaded:
        offload_sequentially(model, rank.device)
    if records_outputs(model):
        # transformers learns where a class's hidden states are when an instance is made.
        with torch.device("meta"):
            type(model)(model.config)
    exchanges = TensorParallelHooks(model, share.slices) if share else None
    rank.kept[key] = RankModel(model, modules, weights, share, exchanges, is_sequentially_offloaded)


def load(rank: Rank, key: Hashable, lora_state: LoraState) -> int:
    """Set a model's LoRAs, put it on the device, and return the bytes of its weights."""
    rank_model = rank.kept[key]
    for path, module in rank_model.model.named_modules():
        vars(module).update(copy.deepcopy(lora_state.get(path, {})))
    if not rank_model.is_sequentially_offloaded:
        nn.Module.to(rank_model.model, rank.device)
    return size_of(rank_model.model)


def offload(rank: Rank, key: Hashable) -> None:
    """Move a model from the device to the rank's RAM."""
    rank_model = rank.kept.get(key)
    if rank_model and not rank_model.is_sequentially_offloaded and rank.device.type != "cpu":
        nn.Module.to(rank_model.model, "cpu")
        empty_cache(rank.device)


def drop(rank: Rank, key: Hashable) -> None:
    """Free a model, if the rank has it."""
    if key in rank.kept:
        rank.free(key)
        empty_cache(rank.device)
