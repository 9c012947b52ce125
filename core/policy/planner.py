"""Applies the cost model to a run: whether ranks can pay, on which devices, and in which dtype."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from ..base.notices import Notice
from ..comm import cards
from ..comm.devices import MAX_RANKS
from ..comm.hardware import Machine
from ..comm.layout import MODEL_PARALLEL, Layout
from ..comm.parallel_config import ParallelConfig
from ..models.layers import size_of
from ..runtime.host import Host
from ..runtime.optimization import Requirements
from ..split.strategies import FROM_SPEC, GATHER_KV
from ..workers import survey
from ..workers.pool import Pool
from .cost_model import Cost, Work, step_cost
from .layout_search import best_layout
from .layouts import names_tensor_parts

RANK_START_SECONDS = 12.0
"""About how long a rank takes to import torch and the host.

It counts even if the ranks run already, so that the same run always gets the same plan.
"""
_PROMPTS_TO_PAY = 5
"""Ranks that nobody asked for must win back their start and loading within so many prompts."""
_LOADING_BYTES_PER_SECOND = 5e9
VAE_FLOP_PER_PIXEL = 1e7  # about that of the decoders of Stable Diffusion and Wan


def least_saving(weight_bytes: float) -> float:
    """Return the seconds that ranks must save in each prompt, for a model of this size."""
    return (RANK_START_SECONDS + weight_bytes / _LOADING_BYTES_PER_SECOND) / _PROMPTS_TO_PAY


def stage_pays(
    flops: float, weight_bytes: float, devices: Sequence[str], dtype: torch.dtype
) -> bool:
    """Return whether ranks are worth starting for so much work in each prompt, such as a VAE's."""
    single_seconds = flops / survey.nominal_flops(devices[0], dtype)
    saved_seconds = single_seconds * (1 - 1 / len(devices))
    return saved_seconds >= least_saving(weight_bytes)


def usable_devices(
    layout: Layout,
    needed_bytes: float,
    pool: Pool,
    home: torch.device,
    available_bytes: Callable[[str], float],
) -> tuple[Layout, list[Notice]]:
    """Return the layout without the cards that are full or unsupported, and a notice for each.

    The model's `home` device, and those that have a rank already, are taken to be usable.
    """
    in_use = {str(home), *(worker.device for worker in pool.workers)}
    usable = []
    notices = []
    for device in dict.fromkeys(layout.devices):
        if device not in in_use:
            cause = cards.why_unusable(device, needed_bytes, available_bytes)
            if cause:
                notices.append(
                    Notice("device_unusable", f"{device} was left out, because {cause}.")
                )
                continue
        usable.append(device)
    return restrict_to_devices(layout, usable), notices


def restrict_to_devices(layout: Layout, devices: Sequence[str]) -> Layout:
    """Return a layout of degree 1 with only those of its entries that name these devices."""
    ranks = [rank for rank, device in enumerate(layout.devices) if device in devices]
    speeds = tuple(layout.speeds[rank] for rank in ranks) if layout.speeds else ()
    return Layout(tuple(layout.devices[rank] for rank in ranks), speeds)


def common_dtype(host: Host, devices: Sequence[str]) -> torch.dtype:
    """Return the model's own dtype, or the best that all these devices have if some lack it.

    A dtype that the model's own card lacks too is one that the user has asked for, and it stays.
    """
    workload = host.workload
    if not host.has_dtype(workload.device, workload.dtype):
        return workload.dtype
    for dtype in (workload.dtype, *host.dtypes):
        if all(host.has_dtype(device, dtype) for device in devices):
            return dtype
    return torch.float32


@dataclass(frozen=True)
class Plan:
    """The planner's choice among some devices."""

    layout: Layout
    reason: str
    dtype: torch.dtype
    machine: Machine
    single_cost: Cost
    """The cost of a step on one device, in the model's own dtype."""
    step_seconds: float

    @property
    def speedup(self) -> float:
        return self.single_cost.total_seconds / self.step_seconds


class Planner:
    """Describes one run to the cost model, and asks it for layouts."""

    def __init__(
        self, host: Host, config: ParallelConfig, all_requirements: Sequence[Requirements]
    ) -> None:
        self._host = host
        self._config = config
        self._all_requirements = all_requirements
        self._workload = host.workload
        self.spec = self._workload.spec if config.records else None
        """The model spec, if there is one and the user allows it."""
        self.expected_strategy = FROM_SPEC if self.spec or self._workload.has_cp_plan else GATHER_KV
        """The sharding strategy that most blocks should get, before any has been validated."""

    def why_ranks_cannot_pay(self, devices: Sequence[str]) -> str:
        """Return why even the best ranks are not worth starting, or an empty string.

        This measures nothing and starts no process.
        """
        dtype = self._workload.dtype
        machine = survey.nominal_machine(devices, dtype, self._host.memory)
        if best_layout(self.work(self.expected_strategy, dtype), machine).layout.size() > 1:
            return ""
        return (
            "The planner kept to one device, "
            "since this run can't save as much time as starting the others takes."
        )

    def without_unusable_devices(self, layout: Layout) -> tuple[Layout, list[Notice]]:
        """Return the layout without the cards that are full or unsupported, and their notices."""
        workload = self._workload
        needed_bytes = workload.weights() + workload.activations() * workload.batch
        return usable_devices(
            layout, needed_bytes, self._host.pool, workload.device, self._host.available_memory
        )

    def choose(self, layout: Layout, strategy: str) -> Plan | None:
        """Return the best plan on the layout's devices, or None if only one of them may be used.

        The devices that have the model's own dtype are weighed against all of them, in the best
        dtype that they share.
        """
        model_dtype = self._workload.dtype
        shared_dtype = common_dtype(self._host, layout.devices)
        if shared_dtype == model_dtype:
            return self._plan(layout, strategy, model_dtype)

        capable = [device for device in layout.devices if self._host.has_dtype(device, model_dtype)]
        if self._config.same_rounding and len(capable) < 2:
            return None
        capable_layout = restrict_to_devices(layout, capable) if capable else layout.with_degrees()
        on_capable = self._plan(capable_layout, strategy, model_dtype)
        if self._config.same_rounding:
            return on_capable

        on_all = self._plan(layout, strategy, shared_dtype, on_capable.single_cost)
        if on_capable.layout.size() == 1 or on_all.step_seconds < on_capable.step_seconds:
            return on_all
        return on_capable

    def would_differ(self, plan: Plan, strategy: str) -> bool:
        """Return whether other degrees would be chosen, if most blocks had this strategy."""
        choice = best_layout(self.work(strategy, plan.dtype), plan.machine, plan.single_cost)
        return choice.layout.degrees != plan.layout.degrees

    def work(self, strategy: str, dtype: torch.dtype) -> Work:
        """Return one step of the run, if most blocks have this strategy and this dtype."""
        workload = self._workload
        heads, attention_width = workload.attention
        block_bytes = sum(map(size_of, workload.blocks))
        growth = dtype.itemsize / workload.dtype.itemsize if self._host.casts_weights else 1
        return Work(
            tokens=max(workload.tokens()),
            width=workload.width,
            heads=heads,
            depth=len(workload.blocks),
            products=workload.products,
            all_reduces=self._all_reduces_per_block(),
            itemsize=dtype.itemsize,
            in_blocks=growth * block_bytes,
            outside_blocks=growth * (workload.weights() - block_bytes),
            activations=workload.activations(),
            batch=workload.batch,
            conditionings=workload.at_once,
            limits=self._degree_limits(strategy),
            split=strategy,
            convolutions=0 if strategy == FROM_SPEC else workload.convolutions,
            attention_width=attention_width,
            compiled=any(requirements.compiles for requirements in self._all_requirements),
            offloads=self._host.offloads,
            least_saving=self._least_saving_per_step(),
        )

    def _plan(
        self, layout: Layout, strategy: str, dtype: torch.dtype, single_cost: Cost | None = None
    ) -> Plan:
        """Return the best plan on the layout's devices in one dtype, measuring them if need be."""
        machine = self._measure(layout, dtype)
        work = self.work(strategy, dtype)
        single_cost = single_cost or step_cost(work, machine, layout.with_degrees())
        chosen, reason = best_layout(work, machine, single_cost)
        cost = step_cost(work, machine, chosen) if chosen.size() > 1 else single_cost
        if layout.speeds:  # the user's go before the measured ones
            chosen = replace(chosen, speeds=layout.speeds[: chosen.size()])
        return Plan(chosen, reason, dtype, machine, single_cost, cost.total_seconds)

    def _measure(self, layout: Layout, dtype: torch.dtype) -> Machine:
        """Return the layout's devices and links, with the rates of this model's own kernels."""
        host = self._host
        backends = (requirements.backend for requirements in self._all_requirements)
        backend = next(filter(None, backends), None)
        machine = host.measured(layout.devices, dtype).with_speeds(layout.speeds)
        return replace(machine, rates=host.rates(layout.devices, dtype, host.sample(backend)))

    def _all_reduces_per_block(self) -> float:
        """Return the mean number of parts that tensor parallelism slices in a block."""
        if self.spec is None:
            return 0.0
        part_counts = [len(stage.parts) for stage, _ in self.spec.blocks(self._workload.model)]
        return sum(part_counts) / max(len(part_counts), 1)

    def _least_saving_per_step(self) -> float:
        """Return the seconds that optional ranks must save in each step that is still computed."""
        if not self._config.optional:
            return 0
        steps = max(self._workload.setup.steps, 1) * self._workload.windows
        gain = math.prod(requirements.gain for requirements in self._all_requirements)
        computed_steps = steps / gain
        return least_saving(self._workload.weights()) / computed_steps

    def _degree_limits(self, strategy: str) -> dict[str, int]:
        """Return the highest degree that each axis may have."""
        workload = self._workload
        depth = len(workload.blocks)
        heads, _ = workload.attention
        colocate_branches = workload.constraints.branches or any(
            requirements.colocate_branches for requirements in self._all_requirements
        )
        limits = {
            "cfg": 1 if colocate_branches else workload.at_once,
            "data": 1 if workload.constraints.batch else workload.batch,
        }
        if self._config.whole_calls or not depth:
            return limits | dict.fromkeys(MODEL_PARALLEL, 1)
        return limits | {
            "pipeline": depth if self.spec else 1,
            "ring": MAX_RANKS if strategy == FROM_SPEC else 1,
            "ulysses": MAX_RANKS if strategy == GATHER_KV else heads,
            "tensor": heads if strategy == FROM_SPEC and self._may_choose_tensor() else 1,
        }

    def _may_choose_tensor(self) -> bool:
        has_user_degrees = self._config.size() > 1  # then nothing is chosen
        if self.spec is None or has_user_degrees:
            return False
        if self._config.same_rounding and self._host.rounds_each_slice():
            return False
        first_stage, _ = self.spec.blocks(self._workload.model)[0]
        slices_heads = any(part.heads for part in first_stage.parts)
        return slices_heads and names_tensor_parts(self.spec) and not self._host.why_not_tensor()
