"""Chooses an exact layout, by a model of what one step costs. Nothing here looks at the machine itself."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..base.shards import shares, waves_for
from ..comm.hardware import USABLE, Machine
from ..comm.layout import AXES, CHATTY, MODEL_PARALLEL, SEQUENCE, Layout

_UNSPLIT = 0.02  # of a call: embedders, the output head, and what each rank repeats
# Without a record every rank repeats the norms, modulations and rotations. On a card and on a CPU, they take as long
# as the linear layers would at this width. The first is an estimate.
_ELEMENTWISE = 450, 150
_CALL_SECONDS = 0.003  # to reach the ranks and come back
# However small the kernels are, it takes so long to launch those of a block, an exchange, and a ring's partial result
# with its merging. These fit xDiT's uncompiled Flux on H100s. Compiling, or a CPU, leaves about this share of them.
_LAUNCHES, _QUICK_LAUNCHES = (0.0017, 0.0005, 0.0011), 0.3
_WHOLE_STATES = 4  # between blocks a stream keeps its length: the first input, the latest output and a gathered copy
_WORTH_A_DEVICE = 1.03


@dataclass(frozen=True)
class Work:
    """One step of a sampler."""

    tokens: float
    width: int
    heads: int
    depth: int
    products: float
    """The weights that each token is multiplied by."""
    sums: float
    """How often in each block tensor parallelism adds up a hidden state."""
    itemsize: int
    in_blocks: float
    outside_blocks: float
    """Bytes of weights."""
    activations: float
    """Bytes for one sample."""
    batch: int
    conditionings: int
    limits: Mapping[str, int]
    """The highest degree that each axis may have."""
    split: str = "record"
    """That of most blocks, or `lean` or `replicated`."""
    convolutions: float = 0
    """Their share of the work, which every rank repeats."""
    attention_width: int = 0
    """Of all heads together, where that is not `width`."""
    compiled: bool = False
    offloads: bool = True
    """Whether the host can run a model that does not fit."""
    least_saving: float = 0
    """The seconds that ranks must save in each step, to pay for their start."""

    def activation_share(self, layout: Layout) -> float:
        """How much of the activations the rank with the most tokens has."""
        whole = min(
            _WHOLE_STATES * self.tokens * self.width * self.itemsize / max(self.activations, 1), 1
        )
        weights = layout.weights(*SEQUENCE) if self.split == "record" else [1.0]
        return whole + (1 - whole) * max(weights) / sum(weights)


def least_work(work: Work, machine: Machine) -> float:
    """The weights for each column of its result from which a layer takes longer than gathering that result."""
    flops = (
        max(card.alone for card in machine.cards) * machine.slowest_rates(len(machine.cards)).linear
    )
    return flops * work.itemsize / 2 / min(link.bandwidth for link in machine.links)


def _replicated(work: Work, machine: Machine) -> tuple[float, float, int]:
    """The shares of the linear work and of the attention that it finds not worth splitting, and its gathers a block."""
    least = least_work(work, machine)
    mlp, projections, attention = (
        size >= least for size in (8 * work.width, work.width, 2 * work.tokens)
    )
    return (
        2 / 3 * (not mlp) + (not projections) / 3,
        float(not attention),
        mlp + 4 * projections + attention,
    )


def traffic(work: Work, layout: Layout, gathers: int = 3) -> dict[str, tuple[float, float]]:
    """For one sample and conditioning, the bytes and the messages that a token's way through the blocks waits for.

    Without a record, each block `gathers` so many hidden states.
    """
    state = work.tokens * work.width * work.itemsize / layout.size(*SEQUENCE)
    heads = state * (work.attention_width or work.width) / max(work.width, 1) / layout.tensor
    ring, ulysses, tensor = layout.ring, layout.ulysses, layout.tensor
    return {
        "pipeline": ((layout.pipeline - 1) * state, layout.pipeline - 1),
        "ring": (work.depth * 2 * heads * (ring - 1), work.depth * (ring - 1)),
        "ulysses": (work.depth * 4 * heads * (1 - 1 / ulysses), work.depth * 2)
        if work.split == "record"
        else (work.depth * gathers * state * (ulysses - 1), work.depth * gathers),
        "tensor": (
            work.depth * work.sums * 2 * state * (1 - 1 / tensor),
            work.depth * (work.sums + 1),
        ),
    }


def overflow(work: Work, machine: Machine, layout: Layout) -> float:
    """The bytes of weights that a rank must fetch in every call, since it has no room for them."""
    cards = machine.cards[: layout.size()]
    sharers, holders = Counter(card.device for card in cards), layout.size("pipeline", "tensor")
    rooms = [USABLE * card.memory / sharers[card.device] for card in cards]
    room = sum(rooms) / len(rooms) if holders == layout.size() else min(rooms)
    weights = work.outside_blocks + work.in_blocks / holders
    activations = work.activations * work.activation_share(layout) * -(-work.batch // layout.data)
    return min(max(weights + activations - room, 0), weights)


class Cost(NamedTuple):
    """Of one step, in seconds."""

    total: float
    exchanges: float
    """What is not hidden behind other work."""
    launches: float
    """No step is shorter."""


def seconds(work: Work, machine: Machine, layout: Layout) -> float:
    return cost(work, machine, layout).total


def cost(work: Work, machine: Machine, layout: Layout) -> Cost:
    """Only the degrees of `layout` count. It uses the machine's first cards."""
    flops, size, rates = (
        machine.flops(layout.size()),
        layout.size(*MODEL_PARALLEL),
        machine.slowest_rates(layout.size()),
    )
    on_cpu, merges = machine.cards[0].device.endswith("cpu"), layout.ring > 1 and rates.ring
    # Along one axis shares follow speed. Along several, the slowest rank may set the pace.
    follows = sum(layout.degrees[axis] > 1 for axis in MODEL_PARALLEL) == 1
    model_groups = [
        sum(model_group) if follows else min(model_group) * size
        for model_group in _runs(flops, size)
    ]
    sample = max(
        count / model_group
        for crew in _runs(model_groups, layout.data)
        for count, model_group in zip(shares(work.batch, tuple(crew)), crew, strict=True)
    )
    attention = (
        4
        * work.tokens**2
        * (work.attention_width or work.width)
        * work.depth
        * sample
        * layout.pipeline
    )
    attention /= merges or rates.attention
    linear = 2 * work.tokens * work.products * sample * layout.pipeline / rates.linear
    unsplit = _UNSPLIT * (linear + attention) * (size - 1) / layout.pipeline
    cutters = layout.ulysses * layout.tensor
    busiest = -(-work.heads // cutters) * cutters / work.heads if len(set(flops)) == 1 else 1
    call, gathers = linear + unsplit + attention * (1 if work.split == "lean" else busiest), 3
    if work.split != "record":
        layers, heads, gathers = (
            _replicated(work, machine) if work.split == "replicated" else (0, 0, 3)
        )
        elementwise = _ELEMENTWISE[on_cpu] / max(work.width, 1)
        call += (linear * (layers + elementwise) + attention * heads) * (layout.ulysses - 1)
        call += (linear + attention) * work.convolutions / (1 - work.convolutions) * layout.ulysses

    exchanges, launches = (
        0.0,
        work.depth * (_LAUNCHES[0] + _LAUNCHES[2] * (layout.ring - 1) * bool(merges)),
    )
    for axis, (sent, messages) in traffic(work, layout, gathers).items():
        if layout.degrees[axis] > 1:
            span = layout.size(*AXES[AXES.index(axis) :])
            links = [
                link for at, link in enumerate(machine.links[: layout.size() - 1], 1) if at % span
            ]
            moving = sent * -(-work.batch // layout.data) / min(link.bandwidth for link in links)
            exchanges += moving - _hidden(
                moving, attention * _overlap(work, layout, axis, bool(merges))
            )
            exchanges += messages * max(link.latency for link in links)
            launches += messages * _LAUNCHES[1]
    upload = min(card.upload for card in machine.cards[: layout.size()])
    fetching, calls = (
        overflow(work, machine, layout) * layout.pipeline / upload,
        -(-work.conditionings // layout.cfg),
    )
    step = calls * (call + exchanges + fetching - _hidden(fetching, call))
    launches *= _QUICK_LAUNCHES if work.compiled or on_cpu else 1
    return Cost(
        max(step, launches) + _CALL_SECONDS * (layout.size() > 1), calls * exchanges, launches
    )


def _overlap(work: Work, layout: Layout, axis: str, merges: bool) -> float:
    """The share of the attention during which this axis's data moves."""
    if axis == "ring":
        return (1 - 1 / layout.ring) * merges
    in_waves = axis == "ulysses" and layout.ring == 1 and work.split == "record"
    return (
        1 - 1 / waves_for(int(work.tokens), work.heads // layout.size("ulysses", "tensor"))
        if in_waves
        else 0
    )


def _hidden(transfer: float, work: float) -> float:
    """Overlap is never perfect."""
    return min(transfer, work) / 2


def _runs(values: Sequence[float], length: int) -> list[Sequence[float]]:
    return [values[at : at + length] for at in range(0, len(values), length)]


def _degrees(
    limits: Mapping[str, int], room: int, axes: Sequence[str] = AXES
) -> Iterator[dict[str, int]]:
    if not axes:
        yield {}
        return
    for degree in range(1, min(limits[axes[0]], room) + 1):
        yield from (
            {axes[0]: degree, **rest} for rest in _degrees(limits, room // degree, axes[1:])
        )


def plan(work: Work, machine: Machine, alone: Cost | None = None) -> tuple[Layout, str]:
    """Return the best layout, and a sentence that says why.

    `alone` is the cost on one device, if that would compute in a better dtype than `machine` was measured in.
    """
    every = Layout(tuple(card.device for card in machine.cards))
    layouts = [
        every.with_degrees(**degrees) for degrees in _degrees(work.limits, len(every.devices))
    ]
    layouts = [layout for layout in layouts if not layout.crosses_machines(*CHATTY)]
    single = layouts[0]
    lacking = {layout: overflow(work, machine, layout) for layout in layouts}
    costs = {layout: cost(work, machine, layout) for layout in layouts}
    costs[single] = alone or costs[single]
    possible = [
        layout for layout in layouts if work.offloads or lacking[layout] <= min(lacking.values())
    ]
    ranked = sorted(possible, key=costs.__getitem__)
    good = [
        layout
        for layout in ranked
        if costs[layout].total <= _WORTH_A_DEVICE * costs[ranked[0]].total
    ]
    chosen = min(
        good, key=lambda layout: (layout.size(), layout.ring)
    )  # Ulysses keeps the model's own kernel
    saving = costs[single].total - costs[chosen].total
    if chosen is not single and single in possible and saving < work.least_saving:
        why = f"{chosen.title} would save {saving:.2g} s a step, which does not pay for starting the other GPUs"
        return single, f"The planner kept to one device, since {why}."

    def gain(layout: Layout) -> str:
        return f"{costs[single].total / costs[layout].total:.2f}x"

    more = next((layout for layout in ranked if layout.size() > chosen.size()), None)
    if chosen is single:
        why = (
            _why_one(costs[single], more, costs[more], machine) if more else "nothing can be split"
        )
        return chosen, f"The planner kept to one device, since {why}."
    rival = more or next((layout for layout in ranked if layout not in (chosen, single)), None)
    against = f", against {gain(rival)} for {rival.title}" if rival else ""
    spared = ", with no offloading" if lacking[single] and not lacking[chosen] else ""
    why = f"The planner expects {gain(chosen)} from {chosen.title}{spared}{against}."
    if single not in possible:
        why = f"The planner chose {chosen.title}, since one device lacks {lacking[single] / 2**30:.1f} GB."
    return replace(chosen, speeds=machine.speeds(chosen.size())), why


def _why_one(alone: Cost, best: Layout, split: Cost, machine: Machine) -> str:
    found = f"a step should take {alone.total:.3g} s there, and {split.total:.3g} s with the best split, {best.title}"
    if split.total <= split.launches + _CALL_SECONDS:
        return f"{found}. The work is so small that starting its kernels takes longer than running them"
    if not split.exchanges:
        return found
    bandwidth = min(link.bandwidth for link in machine.links[: best.size() - 1])
    return f"{found}. Of that, {split.exchanges:.3g} s would be exchanges, at {bandwidth / 1e9:.2g} GB/s"
