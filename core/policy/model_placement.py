"""Decides where a run's model computes, before anything loads: layout, dtype and weight shards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from ..base.errors import InvalidLayout, NoCollectives
from ..base.notices import Notice
from ..comm import cards
from ..comm.hardware import Machine
from ..comm.layout import MODEL_PARALLEL, Layout
from ..comm.parallel_config import ParallelConfig
from ..parallel.weight_shares import WeightShare, compute_weight_shares
from ..runtime.host import Host
from ..runtime.optimization import Requirements
from ..runtime.placement import Placement
from ..runtime.proofs import Proofs
from ..split.strategies import NO_SPEC, USUAL
from .cost_model import Work, least_work
from .layout_search import GIB
from .layouts import (
    RECORDS_OFF,
    WEIGHT_AXES,
    adjust_degrees,
    check_layout,
    drop_unusable_bands,
    fold_into_ulysses,
    splits_weights,
)
from .planner import Plan, Planner, common_dtype


@dataclass(frozen=True)
class _Choice:
    """A layout whose degrees are settled, and how they came about."""

    layout: Layout
    notices: list[Notice] = field(default_factory=list)
    machine: Machine | None = None
    """The measurements, if the choice needed any."""
    plan: Plan | None = None
    """The planner's plan, if it chose the degrees."""


def place(
    config: ParallelConfig, host: Host, all_requirements: Sequence[Requirements], proofs: Proofs
) -> Placement:
    """Return where the model computes. Raise `InvalidLayout` if the user's degrees can't work."""
    try:
        return _Placer(config, host, all_requirements).place(proofs)
    except NoCollectives:  # It was found while measuring the links, and the pool now knows it.
        return _Placer(config, host, all_requirements).place(proofs)


class _Placer:
    """One attempt at placing a model."""

    def __init__(
        self, config: ParallelConfig, host: Host, all_requirements: Sequence[Requirements]
    ) -> None:
        self._config = config
        self._host = host
        self._workload = host.workload
        self._all_requirements = all_requirements

    def place(self, proofs: Proofs) -> Placement:
        layout, fit_notices = self._host.fit(self._config)
        notices: list[Notice] = list(fit_notices)
        if len(layout.devices) < 2:
            return Placement(layout, notices)

        planner = Planner(self._host, self._config, self._all_requirements)
        planner_chooses = layout.size() == 1
        if planner_chooses:
            layout, device_notices = planner.without_unusable_devices(layout)
            notices += device_notices
            if len(layout.devices) < 2:
                return Placement(layout, notices)

        proved = proofs[None]  # what holds for every kind of call
        if NO_SPEC in proved and splits_weights(layout):
            layout = replace(fold_into_ulysses(layout, *WEIGHT_AXES), bands=1)
            text = "pipeline and tensor need a record, so ulysses took their ranks."
            notices.append(Notice("weight_split_needs_spec", text))
        why_no_spec = self._workload.why_no_spec if self._config.records else RECORDS_OFF
        check_layout(
            layout, self._workload.model, planner.spec, why_no_spec, self._host.why_not_tensor
        )
        strategy = proved.get(USUAL) or planner.expected_strategy

        why_no_collectives = self._host.pool.why_no_collectives(layout.devices)
        if why_no_collectives:
            work = planner.work(strategy, self._workload.dtype)
            choice = _without_collectives(layout, work, why_no_collectives)
        elif planner_chooses:
            plan = planner.choose(layout, strategy)
            choice = _Choice(plan.layout, [], plan.machine, plan) if plan else _Choice(layout)
        else:
            choice = self._follow_user(layout, has_spec=planner.spec is not None)
        return self._complete(choice, planner, strategy, [*notices, *choice.notices])

    def _follow_user(self, layout: Layout, has_spec: bool) -> _Choice:
        """Keep the user's degrees where they are of use, and measure devices that may differ."""
        is_described = has_spec or self._workload.has_cp_plan
        layout, notices = adjust_degrees(
            layout,
            self._workload,
            colocate_branches=any(
                requirements.colocate_branches for requirements in self._all_requirements
            ),
            is_unknown_model=self._config.records and not is_described,
        )
        has_shards = layout.size() > layout.cfg
        if layout.speeds or len(set(layout.devices)) < 2 or not has_shards:
            return _Choice(layout, notices)
        machine = self._host.measured(layout.devices, common_dtype(self._host, layout.devices))
        return _Choice(replace(layout, speeds=machine.speeds(layout.size())), notices, machine)

    def _complete(
        self, choice: _Choice, planner: Planner, strategy: str, notices: list[Notice]
    ) -> Placement:
        """Add the dtype and each rank's weights to a layout."""
        layout = choice.layout
        plan = choice.plan
        model_dtype = self._workload.dtype
        dtype = common_dtype(self._host, layout.devices)
        if self._config.same_rounding and dtype != model_dtype:
            reason = (
                f"The planner kept to one device, since the others lack {_dtype_name(model_dtype)}."
            )
            return Placement(Layout(layout.devices[:1]), notices, reason)
        reason = plan.reason if plan else ""
        if layout.size() == 1:
            return Placement(layout, notices, reason)

        layout, band_notices = drop_unusable_bands(layout, planner.spec)
        notices += band_notices
        if dtype != model_dtype:
            text = f"The ranks compute in {_dtype_name(dtype)}, which all their devices have."
            notices.append(Notice("ranks_use_common_dtype", text))

        def would_differ(actual_strategy: str) -> bool:
            if plan is None or actual_strategy == strategy:
                return False
            return planner.would_differ(plan, actual_strategy)

        work = planner.work(strategy, dtype)
        shares, kv_cache_bytes = self._shard_weights(layout, work)
        return Placement(
            layout,
            notices,
            reason,
            dtype=None if dtype == model_dtype else dtype,
            shares=shares,
            activation_share=work.activation_share(layout),
            reserve=kv_cache_bytes,
            warmup_steps=self._config.warmup_steps,
            records=self._config.records,
            least_work=least_work(work, choice.machine) if choice.machine else 0,
            would_differ=would_differ,
            gain=plan.speedup if plan else math.inf,
        )

    def _shard_weights(self, layout: Layout, work: Work) -> tuple[list[WeightShare | None], float]:
        """Return each rank's shard of the weights, and the bytes that it keeps for PipeFusion.

        Raise `InvalidLayout` if PipeFusion's keys and values don't fit.
        """
        workload = self._workload
        if workload.spec is None or not splits_weights(layout):
            return [None] * layout.size(), 0

        samples = work.samples_per_group(layout)
        activation_bytes = work.activations * work.activation_share(layout) * samples
        free_bytes = [
            capacity - activation_bytes
            for capacity in cards.usable_memory_per_rank(layout.devices, self._host.memory)
        ]
        kv_cache_bytes = _pipefusion_bytes(layout, work, workload.windows)
        least_free = min(free_bytes)
        if kv_cache_bytes and kv_cache_bytes > least_free:
            fullest_device = layout.devices[free_bytes.index(least_free)]
            raise InvalidLayout(
                f"bands keeps {kv_cache_bytes / GIB:.1f} GB of keys and values on each rank, and "
                f"{fullest_device} has room for {max(least_free, 0) / GIB:.1f} GB. "
                "Set bands to 1, or use ulysses in place of pipeline."
            )

        # Weights that are cast grow on the ranks, but shards are measured as the host has them.
        growth = (work.in_blocks + work.outside_blocks) / workload.weights()
        weight_budgets = [(free - kv_cache_bytes) / growth for free in free_bytes]
        group_size = layout.size(*MODEL_PARALLEL)
        shares: list[WeightShare | None] = []
        for first_rank in range(0, layout.size(), group_size):
            shares += compute_weight_shares(
                workload.model,
                workload.weights(),
                workload.spec,
                layout.along(first_rank, *MODEL_PARALLEL),
                weight_budgets[first_rank : first_rank + group_size],
            )
        return shares, kv_cache_bytes


def _without_collectives(layout: Layout, work: Work, cause: str) -> _Choice:
    """Return a layout in which ranks need not talk to each other."""
    ranks = len(layout.devices)
    cfg = min(ranks, work.limits["cfg"])
    data = min(ranks // cfg, work.limits["data"])
    text = f"Only conditionings and the batch can be shared, because {cause}."
    return _Choice(
        Layout(layout.devices, layout.speeds).with_degrees(cfg=cfg, data=data),
        [Notice("no_collectives", text)],
    )


def _pipefusion_bytes(layout: Layout, work: Work, windows: int) -> float:
    """Return the bytes of keys and values that PipeFusion keeps on each rank between steps."""
    if layout.bands == 1:
        return 0.0
    block_bytes = 2 * work.tokens * work.width * work.itemsize * work.samples_per_group(layout)
    calls = work.calls_per_group(layout) * windows
    return block_bytes * calls * work.depth / layout.size(*WEIGHT_AXES)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
