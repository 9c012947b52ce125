"""Estimates how long one sampler step takes in a given layout.

It is arithmetic on a description of the work and of the machine, and measures nothing itself.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..base.shards import shares, ulysses_wave_count
from ..comm.hardware import USABLE_MEMORY_SHARE, Link, Machine
from ..comm.layout import AXES, MODEL_PARALLEL, SEQUENCE, Layout
from ..split.strategies import FROM_SPEC, GATHER_KV, REPLICATED

ROUND_TRIP_SECONDS = 0.003
"""The time that a call takes to reach the ranks and come back."""

_UNSPLIT_SHARE = 0.02
"""The share of a call that is never split: embedders, the output head, and what ranks repeat."""

# Without a model spec, every rank repeats the norms, modulations and rotations. They take as long
# as the linear layers would in a model of this width. The figure for a GPU is an estimate.
_ELEMENTWISE_WIDTH_ON_GPU = 450
_ELEMENTWISE_WIDTH_ON_CPU = 150

# However small the kernels are, it takes this long to launch them. The figures fit xDiT's
# uncompiled Flux on H100s.
_BLOCK_LAUNCH_SECONDS = 0.0017
_EXCHANGE_LAUNCH_SECONDS = 0.0005
_RING_MERGE_LAUNCH_SECONDS = 0.0011  # one partial result of a ring, with its merging
_QUICK_LAUNCH_SHARE = 0.3
"""About the share of the launch time that remains in a compiled model, or on a CPU."""

_FULL_LENGTH_STATES = 4
"""The hidden states that no split shrinks, since a stream keeps its length between blocks.

Among them are the first input, the latest output and a gathered copy.
"""
_GATHER_KV_GATHERS = 3
"""The hidden states that one block gathers under gather-KV sharding."""


@dataclass(frozen=True)
class Work:
    """One step of a sampler, as the cost model sees it."""

    tokens: float
    """The tokens of one sample."""
    width: int
    """The channels of a hidden state."""
    heads: int
    depth: int
    """The number of blocks."""
    products: float
    """The number of weights that each token is multiplied by."""
    all_reduces: float
    """How often in each block tensor parallelism adds up a hidden state."""
    itemsize: int
    """The bytes of one number in the compute dtype."""
    in_blocks: float
    """The bytes of the weights inside the blocks."""
    outside_blocks: float
    """The bytes of all other weights."""
    activations: float
    """The bytes of the activations of one sample."""
    batch: int
    conditionings: int
    limits: Mapping[str, int]
    """The highest degree that each axis may have."""
    split: str = FROM_SPEC
    """The sharding strategy of most blocks."""
    convolutions: float = 0
    """The convolutions' share of the work. Every rank repeats it."""
    attention_width: int = 0
    """The channels of all heads together, or 0 if that is `width`."""
    compiled: bool = False
    offloads: bool = True
    """Whether the host can run a model that does not fit on its device."""
    least_saving: float = 0
    """The seconds that ranks must save in each step to pay for their start."""

    @property
    def heads_width(self) -> int:
        """The channels of all heads together."""
        return self.attention_width or self.width

    def samples_per_group(self, layout: Layout) -> int:
        """Return how many samples the busiest model group has."""
        return math.ceil(self.batch / layout.data)

    def calls_per_group(self, layout: Layout) -> int:
        """Return how many model calls the busiest CFG group makes in one step."""
        return math.ceil(self.conditionings / layout.cfg)

    def activation_share(self, layout: Layout) -> float:
        """Return the share of the activations that the rank with the most tokens holds."""
        full_length_bytes = _FULL_LENGTH_STATES * self.tokens * self.width * self.itemsize
        unsplit_share = min(full_length_bytes / max(self.activations, 1), 1)
        shard_sizes = layout.weights(*SEQUENCE) if self.split == FROM_SPEC else (1.0,)
        return unsplit_share + (1 - unsplit_share) * max(shard_sizes) / sum(shard_sizes)


class Cost(NamedTuple):
    """The time of one step. Costs are compared field by field, in this order."""

    total_seconds: float
    exchange_seconds: float
    """The part of the exchanges that is not hidden behind other work."""
    launch_seconds: float
    """The time to launch the kernels. No step is shorter."""


class Traffic(NamedTuple):
    """What one sample waits for along one axis, on its way through all blocks."""

    sent_bytes: float
    messages: float


class _Compute(NamedTuple):
    """The arithmetic of one model call, on the slowest rank."""

    call_seconds: float
    attention_seconds: float
    """The time of evenly split attention, behind which exchanges can hide."""


class _Replication(NamedTuple):
    """What a strategy without a model spec leaves every rank to repeat, and what it gathers."""

    linear_share: float = 0
    attention_share: float = 0
    gathers_per_block: int = _GATHER_KV_GATHERS


def step_seconds(work: Work, machine: Machine, layout: Layout) -> float:
    """Return the estimated time of one step."""
    return step_cost(work, machine, layout).total_seconds


def step_cost(work: Work, machine: Machine, layout: Layout) -> Cost:
    """Return the cost of one step on the machine's first cards, with the layout's degrees."""
    replication = _replication(work, machine)
    traffic_by_axis = {
        axis: axis_traffic
        for axis, axis_traffic in traffic(work, layout, replication.gathers_per_block).items()
        if layout.degrees[axis] > 1
    }
    compute = _compute(work, machine, layout, replication)
    exchange_seconds = _exchange_seconds(
        work, machine, layout, traffic_by_axis, compute.attention_seconds
    )
    fetch_seconds = _fetch_seconds(work, machine, layout)
    hidden_fetch_seconds = _hidden_seconds(fetch_seconds, compute.call_seconds)
    call_seconds = compute.call_seconds + exchange_seconds + fetch_seconds - hidden_fetch_seconds

    calls = work.calls_per_group(layout)
    launch_seconds = _launch_seconds(work, machine, layout, traffic_by_axis)
    total_seconds = max(calls * call_seconds, launch_seconds)
    if layout.size() > 1:
        total_seconds += ROUND_TRIP_SECONDS
    return Cost(total_seconds, calls * exchange_seconds, launch_seconds)


def traffic(
    work: Work, layout: Layout, gathers_per_block: int = _GATHER_KV_GATHERS
) -> dict[str, Traffic]:
    """Return the traffic along each model-parallel axis, for one sample and one conditioning.

    `gathers_per_block` counts only for the strategies that have no model spec.
    """
    depth = work.depth
    # The token shard of a hidden state, and of one of query, key and value.
    state_bytes = work.tokens * work.width * work.itemsize / layout.size(*SEQUENCE)
    heads_bytes = state_bytes * work.heads_width / max(work.width, 1) / layout.tensor

    if work.split == FROM_SPEC:  # query, key and value go out in one message, the output comes back
        ulysses = Traffic(depth * 4 * heads_bytes * (1 - 1 / layout.ulysses), depth * 2)
    else:
        gathers = depth * gathers_per_block
        ulysses = Traffic(gathers * state_bytes * (layout.ulysses - 1), gathers)
    stage_hops = layout.pipeline - 1
    ring_hops = layout.ring - 1
    all_reduce_bytes = depth * work.all_reduces * 2 * state_bytes * (1 - 1 / layout.tensor)
    return {
        "pipeline": Traffic(stage_hops * state_bytes, stage_hops),
        "ring": Traffic(depth * 2 * heads_bytes * ring_hops, depth * ring_hops),  # key and value
        "ulysses": ulysses,
        "tensor": Traffic(all_reduce_bytes, depth * (work.all_reduces + 1)),
    }


def overflow_bytes(work: Work, machine: Machine, layout: Layout) -> float:
    """Return the bytes of weights that don't fit on a rank, which it fetches in every call."""
    cards = machine.cards[: layout.size()]
    ranks_on_device = Counter(card.device for card in cards)
    usable_bytes = [
        USABLE_MEMORY_SHARE * card.memory / ranks_on_device[card.device] for card in cards
    ]
    weight_shards = layout.size("pipeline", "tensor")
    if weight_shards == layout.size():  # each rank's shard can then follow its memory
        capacity_bytes = sum(usable_bytes) / len(usable_bytes)
    else:
        capacity_bytes = min(usable_bytes)

    weight_bytes = work.outside_blocks + work.in_blocks / weight_shards
    sample_bytes = work.activations * work.activation_share(layout)
    activation_bytes = sample_bytes * work.samples_per_group(layout)
    missing_bytes = max(weight_bytes + activation_bytes - capacity_bytes, 0)
    return min(missing_bytes, weight_bytes)


def least_work(work: Work, machine: Machine) -> float:
    """Return the size from which a layer takes longer to compute than its output takes to gather.

    The size is the number of weights for each column of the output.
    """
    fastest_flops = max(card.alone for card in machine.cards)
    linear_flops = fastest_flops * machine.slowest_rates(len(machine.cards)).linear
    bytes_per_second = min(link.bandwidth for link in machine.links)
    return linear_flops * work.itemsize / 2 / bytes_per_second


def _replication(work: Work, machine: Machine) -> _Replication:
    """Return what is repeated. The replicated strategy splits only layers worth their gather."""
    if work.split != REPLICATED:
        return _Replication()
    threshold = least_work(work, machine)
    linear_share = 0.0
    attention_share = 0.0
    gathers = 0
    if 8 * work.width >= threshold:  # the MLP's two layers, each four times as wide as the state
        gathers += 1
    else:
        linear_share += 2 / 3
    if work.width >= threshold:  # the projections of query, key, value and output
        gathers += 4
    else:
        linear_share += 1 / 3
    if 2 * work.tokens >= threshold:  # attention's two products
        gathers += 1
    else:
        attention_share = 1.0
    return _Replication(linear_share, attention_share, gathers)


def _compute(work: Work, machine: Machine, layout: Layout, replication: _Replication) -> _Compute:
    """Return the time that the arithmetic of one model call takes."""
    rates = machine.slowest_rates(layout.size())
    attention_rate = rates.ring if _ring_merges(machine, layout) else rates.attention
    seconds_per_flop = _seconds_per_flop(work, machine, layout)
    attention_flop = 4 * work.tokens**2 * work.heads_width * work.depth
    linear_flop = 2 * work.tokens * work.products
    # The stages of a pipeline take turns, so they add no speed.
    attention_seconds = attention_flop * seconds_per_flop * layout.pipeline / attention_rate
    linear_seconds = linear_flop * seconds_per_flop * layout.pipeline / rates.linear
    split_seconds = linear_seconds + attention_seconds

    other_ranks = layout.size(*MODEL_PARALLEL) - 1
    unsplit_seconds = _UNSPLIT_SHARE * split_seconds * other_ranks / layout.pipeline
    busiest_attention_seconds = attention_seconds * _head_imbalance(work, machine, layout)
    call_seconds = linear_seconds + unsplit_seconds + busiest_attention_seconds

    if work.split != FROM_SPEC:
        width = _ELEMENTWISE_WIDTH_ON_CPU if _is_cpu(machine) else _ELEMENTWISE_WIDTH_ON_GPU
        elementwise_share = width / max(work.width, 1)
        repeated_seconds = linear_seconds * (replication.linear_share + elementwise_share)
        repeated_seconds += attention_seconds * replication.attention_share
        convolution_seconds = split_seconds * work.convolutions / (1 - work.convolutions)
        call_seconds += repeated_seconds * (layout.ulysses - 1)
        call_seconds += convolution_seconds * layout.ulysses
    return _Compute(call_seconds, attention_seconds)


def _seconds_per_flop(work: Work, machine: Machine, layout: Layout) -> float:
    """Return how long the slowest model group takes to do one operation on all its samples."""
    group_size = layout.size(*MODEL_PARALLEL)
    flops_by_group = _batched(machine.flops(layout.size()), group_size)
    # Along one axis, shards follow each rank's speed. Along several, the slowest may set the pace.
    split_axes = [axis for axis in MODEL_PARALLEL if layout.degrees[axis] > 1]
    if len(split_axes) == 1:
        group_flops = [sum(rank_flops) for rank_flops in flops_by_group]
    else:
        group_flops = [min(rank_flops) * group_size for rank_flops in flops_by_group]

    seconds = []
    for cfg_group_flops in _batched(group_flops, layout.data):
        sample_counts = shares(work.batch, tuple(cfg_group_flops))
        for samples, flops in zip(sample_counts, cfg_group_flops, strict=True):
            seconds.append(samples / flops)
    return max(seconds)


def _head_imbalance(work: Work, machine: Machine, layout: Layout) -> float:
    """Return how many times an even share of the heads the busiest of equal ranks attends with."""
    ranks_are_equal = len(set(machine.flops(layout.size()))) == 1
    if not ranks_are_equal or work.split == GATHER_KV:
        return 1
    head_shards = layout.ulysses * layout.tensor
    return math.ceil(work.heads / head_shards) * head_shards / work.heads


def _exchange_seconds(
    work: Work,
    machine: Machine,
    layout: Layout,
    traffic_by_axis: Mapping[str, Traffic],
    attention_seconds: float,
) -> float:
    """Return how long one model call waits for its exchanges."""
    seconds = 0.0
    for axis, axis_traffic in traffic_by_axis.items():
        links = _links_along(machine, layout, axis)
        sent_bytes = axis_traffic.sent_bytes * work.samples_per_group(layout)
        transfer_seconds = sent_bytes / min(link.bandwidth for link in links)
        overlap_seconds = attention_seconds * _overlap_share(work, machine, layout, axis)
        seconds += transfer_seconds - _hidden_seconds(transfer_seconds, overlap_seconds)
        seconds += axis_traffic.messages * max(link.latency for link in links)
    return seconds


def _links_along(machine: Machine, layout: Layout, axis: str) -> list[Link]:
    """Return the links that an axis uses: those inside each group of it and the axes within it."""
    group_size = layout.size(*AXES[AXES.index(axis) :])
    links = machine.links[: layout.size() - 1]
    return [link for next_rank, link in enumerate(links, 1) if next_rank % group_size != 0]


def _overlap_share(work: Work, machine: Machine, layout: Layout, axis: str) -> float:
    """Return the share of the attention during which this axis's data moves."""
    if axis == "ring" and _ring_merges(machine, layout):
        return 1 - 1 / layout.ring
    if axis == "ulysses" and layout.ring == 1 and work.split == FROM_SPEC:
        local_heads = work.heads // layout.size("ulysses", "tensor")
        return 1 - 1 / ulysses_wave_count(int(work.tokens), local_heads)
    return 0


def _fetch_seconds(work: Work, machine: Machine, layout: Layout) -> float:
    """Return how long one model call takes to upload the weights that don't fit on the ranks."""
    bytes_per_second = min(card.upload for card in machine.cards[: layout.size()])
    return overflow_bytes(work, machine, layout) * layout.pipeline / bytes_per_second


def _launch_seconds(
    work: Work, machine: Machine, layout: Layout, traffic_by_axis: Mapping[str, Traffic]
) -> float:
    """Return how long it takes to launch the kernels of all blocks and exchanges."""
    block_seconds = _BLOCK_LAUNCH_SECONDS
    if _ring_merges(machine, layout):
        block_seconds += _RING_MERGE_LAUNCH_SECONDS * (layout.ring - 1)
    seconds = work.depth * block_seconds
    for axis_traffic in traffic_by_axis.values():
        seconds += axis_traffic.messages * _EXCHANGE_LAUNCH_SECONDS
    if work.compiled or _is_cpu(machine):
        seconds *= _QUICK_LAUNCH_SHARE
    return seconds


def _hidden_seconds(transfer_seconds: float, compute_seconds: float) -> float:
    """Return the time saved by a transfer that runs beside compute. Overlap is never perfect."""
    return min(transfer_seconds, compute_seconds) / 2


def _ring_merges(machine: Machine, layout: Layout) -> bool:
    """Return whether there is a ring that merges partial results, rather than gather all keys."""
    return layout.ring > 1 and machine.slowest_rates(layout.size()).ring != 0


def _is_cpu(machine: Machine) -> bool:
    return machine.cards[0].device.endswith("cpu")


def _batched(values: Sequence[float], length: int) -> list[Sequence[float]]:
    return [values[start : start + length] for start in range(0, len(values), length)]
