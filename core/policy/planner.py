"""Asks the planner about a run: whether ranks can pay at all, which devices they may use, and in which dtype."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from ..comm import cards
from ..comm.devices import MAX_RANKS
from ..comm.hardware import Machine
from ..comm.layout import MODEL_PARALLEL, Layout, ParallelConfig
from ..models.layers import size_of
from ..models.spec import ModelSpec
from ..runtime.host import Host
from ..runtime.optimization import Requirements
from ..split.strategies import FROM_SPEC, GATHER_KV
from ..workers import survey
from ..workers.pool import Pool
from .cost_model import Cost, Work, cost, plan

START_SECONDS = 12.0
"""About how long a rank takes to import torch and the host. It counts even if ranks run, so that plans repeat."""
PROMPTS_TO_PAY = 5
"""Ranks that nobody asked for must win back their start and their loading within so many prompts."""
_LOADING_BYTES_A_SECOND = 5e9
_FLOPS_OF_A_PIXEL = 1e7  # about that of the decoders of Stable Diffusion and Wan


def least_saving(weight_bytes: float) -> float:
    """Return the seconds that ranks must save in each prompt, to be worth starting for a model of this size."""
    return (START_SECONDS + weight_bytes / _LOADING_BYTES_A_SECOND) / PROMPTS_TO_PAY


def vae_pays(pixels: int, weight_bytes: float, devices: Sequence[str], dtype: torch.dtype) -> bool:
    """Return whether ranks are worth starting to encode or decode so many pixels in each prompt."""
    seconds = pixels * _FLOPS_OF_A_PIXEL / survey.nominal_flops(devices[0], dtype)
    return seconds * (1 - 1 / len(devices)) >= least_saving(weight_bytes)


def usable_devices(
    layout: Layout, needed: float, pool: Pool, home: torch.device, available: Callable[[str], float]
) -> tuple[Layout, list[str]]:
    """Return the layout without the cards that are full or unsupported, and a notice for each of those.

    A rank would need so many bytes. The `home` device and those that have a rank already are taken to be usable.
    """
    in_use = {str(home), *(worker.device for worker in pool.workers)}
    usable = []
    notices = []
    for device in dict.fromkeys(layout.devices):
        why = "" if device in in_use else cards.why_unusable(device, needed, available)
        if why:
            notices.append(f"{device} was left out, because {why}.")
        else:
            usable.append(device)
    return only_on(layout, usable), notices


@dataclass(frozen=True)
class Plan:
    """The planner's choice among some devices."""

    layout: Layout
    reason: str
    dtype: torch.dtype
    machine: Machine
    alone: Cost
    """The cost of a step on one device, in the model's own dtype."""
    step_seconds: float

    @property
    def gain(self) -> float:
        return self.alone.total / self.step_seconds


class Planner:
    """Describes one run to the cost model."""

    def __init__(
        self, host: Host, config: ParallelConfig, all_requirements: Sequence[Requirements]
    ) -> None:
        self._host = host
        self._config = config
        self._offers = all_requirements
        self._load = host.workload
        self.spec = self._load.spec if config.records else None
        self.expected_split = FROM_SPEC if self.spec or self._load.has_cp_plan else GATHER_KV

    def why_ranks_cannot_pay(self, devices: Sequence[str]) -> str:
        """Return why even the best ranks are not worth starting, or nothing. This measures and starts nothing."""
        dtype = self._load.dtype
        machine = survey.nominal_machine(devices, dtype, self._host.memory)
        if plan(self.work(self.expected_split, dtype), machine)[0].size() > 1:
            return ""
        return "The planner kept to one device, since this run can't save as much time as starting the others takes."

    def usable(self, layout: Layout) -> tuple[Layout, list[str]]:
        """Return the layout without the cards that are full or unsupported, and a notice for each of those."""
        load = self._load
        needed = load.weights() + load.activations() * load.batch
        return usable_devices(
            layout, needed, self._host.pool, load.device, self._host.available_memory
        )

    def choose(self, layout: Layout, split: str) -> Plan | None:
        """Return the best plan on the layout's devices, or None if only one of them may be used.

        Those that have the model's own dtype are weighed against all of them, in the best dtype that they share.
        """
        own_dtype = self._load.dtype
        common = common_dtype(self._host, layout.devices)
        if common == own_dtype:
            return self._plan(layout, split, own_dtype)
        able = [device for device in layout.devices if self._host.has_dtype(device, own_dtype)]
        if self._config.same_rounding and len(able) < 2:
            return None
        among_able = only_on(layout, able) if able else layout.with_degrees()
        best = self._plan(among_able, split, own_dtype)
        if self._config.same_rounding:
            return best
        mixed = self._plan(layout, split, common, best.alone)
        if best.layout.size() == 1 or mixed.step_seconds < best.step_seconds:
            return mixed
        return best

    def would_differ(self, chosen: Plan, split: str) -> bool:
        """Return whether the planner would choose other degrees, if most blocks had this split."""
        layout, _ = plan(self.work(split, chosen.dtype), chosen.machine, chosen.alone)
        return layout.degrees != chosen.layout.degrees

    def _plan(
        self, layout: Layout, split: str, dtype: torch.dtype, alone: Cost | None = None
    ) -> Plan:
        host = self._host
        backend = next(
            (requirements.backend for requirements in self._offers if requirements.backend), None
        )
        machine = host.measured(layout.devices, dtype).with_speeds(layout.speeds)
        machine = replace(machine, rates=host.rates(layout.devices, dtype, host.sample(backend)))
        work = self.work(split, dtype)
        alone = alone or cost(work, machine, layout.with_degrees())
        chosen, reason = plan(work, machine, alone)
        step = cost(work, machine, chosen) if chosen.size() > 1 else alone
        chosen = replace(chosen, speeds=layout.speeds[: chosen.size()] or chosen.speeds)
        return Plan(chosen, reason, dtype, machine, alone, step.total)

    def work(self, split: str, dtype: torch.dtype) -> Work:
        """Return one step of the run, if most blocks have this split and compute in this dtype."""
        host, load = self._host, self._load
        heads, attention_width = load.attention
        parts = [stage.parts for stage, _ in self.spec.blocks(load.model)] if self.spec else []
        in_blocks = sum(map(size_of, load.blocks))
        growth = dtype.itemsize / load.dtype.itemsize if host.casts_weights else 1
        return Work(
            tokens=max(load.tokens()),
            width=load.width,
            heads=heads,
            depth=len(load.blocks),
            products=load.products,
            sums=sum(map(len, parts)) / max(len(parts), 1),
            itemsize=dtype.itemsize,
            in_blocks=growth * in_blocks,
            outside_blocks=growth * (load.weights() - in_blocks),
            activations=load.activations(),
            batch=load.batch,
            conditionings=load.at_once,
            limits=self._limits(split),
            split=split,
            convolutions=0 if split == FROM_SPEC else load.convolutions,
            attention_width=attention_width,
            compiled=any(requirements.compiles for requirements in self._offers),
            offloads=host.offloads,
            least_saving=least_saving(load.weights()) / self._computed_steps()
            if self._config.optional
            else 0,
        )

    def _computed_steps(self) -> float:
        """Return how many steps' work is left for ranks to share, after what the techniques spare."""
        steps = max(self._load.setup.steps, 1) * self._load.windows
        return steps / math.prod(requirements.gain for requirements in self._offers)

    def _limits(self, split: str) -> dict[str, int]:
        """Return the highest degree that each axis may have."""
        load = self._load
        depth = len(load.blocks)
        heads = load.attention[0]
        colocate_branches = load.constraints.branches or any(
            requirements.colocate_branches for requirements in self._offers
        )
        limits = {
            "cfg": 1 if colocate_branches else load.at_once,
            "data": 1 if load.constraints.batch else load.batch,
        }
        if self._config.whole_calls or not depth:
            return limits | dict.fromkeys(MODEL_PARALLEL, 1)
        return limits | {
            "pipeline": depth if self.spec else 1,
            "ring": MAX_RANKS if split == FROM_SPEC else 1,
            "ulysses": MAX_RANKS if split == GATHER_KV else heads,
            "tensor": heads if split == FROM_SPEC and self._may_slice() else 1,
        }

    def _may_slice(self) -> bool:
        if (
            self.spec is None or self._config.size() > 1
        ):  # with the user's own degrees, nothing is chosen
            return False
        if self._config.same_rounding and self._host.rounds_each_slice():
            return False
        first_stage, _ = self.spec.blocks(self._load.model)[0]
        has_heads = any(part.heads for part in first_stage.parts)
        return has_heads and has_parts(self.spec) and not self._host.why_not_tensor()


def has_parts(spec: ModelSpec) -> bool:
    """Return whether the record says how to slice every block."""
    return all(stage.parts for stage in spec.stages)


def common_dtype(host: Host, devices: Sequence[str]) -> torch.dtype:
    """Return the model's own dtype, or the best that all these devices have if some lack it.

    A dtype that the model's own card lacks too is one that the user has asked for, and it stays.
    """
    load = host.workload
    if not host.has_dtype(load.device, load.dtype):
        return load.dtype
    for dtype in (load.dtype, *host.dtypes):
        if all(host.has_dtype(device, dtype) for device in devices):
            return dtype
    return torch.float32


def only_on(layout: Layout, devices: Sequence[str]) -> Layout:
    """Return a layout of degree 1 with only those of its entries that name these devices."""
    places = [place for place, device in enumerate(layout.devices) if device in devices]
    speeds = tuple(layout.speeds[place] for place in places if layout.speeds)
    return Layout(tuple(layout.devices[place] for place in places), speeds)
