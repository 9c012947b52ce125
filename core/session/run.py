"""One sampling run of one model, which is all that a host talks to."""

import logging
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from ..base.model_call import CallNumbering, ModelCall
from ..base.notices import Notice, Report
from ..comm.cards import synchronize
from ..comm.parallel_config import ParallelConfig
from ..optimizations.chunks import Chunks
from ..optimizations.fast_attention.adaptive import SparseAttention
from ..policy.fallback import (
    MAX_ATTEMPTS,
    Attempt,
    Failure,
    Fallback,
    Remedy,
    choose_fallback,
    is_incompatibility,
)
from ..policy.next_step import HostAdvice
from ..policy.presets import ACCELERATE, FAST, Preset, PresetChoice, choose_optimizations
from ..runtime import rank_jobs
from ..runtime.distributed_executor import DistributedExecutor, start_ranks
from ..runtime.executor import Executor
from ..runtime.host import Host, HostCall
from ..runtime.local_executor import LocalExecutor
from ..runtime.optimization import PARALLEL, Optimization, OptimizationConfig, Predict, Requirements
from ..runtime.placement import Placement
from ..runtime.proofs import Proofs
from ..runtime.runner import RunnerContext
from ..split.strategies import NO_SPEC
from ..workers.peers import Peers
from . import failures, gains
from .optimization_set import OptimizationSet
from .placer import Placer
from .stopwatch import Stopwatch

T = TypeVar("T")


class Run:
    """Passes a sampler's predictions and model calls through the optimizations, and reports.

    What nobody asked for by name is *optional*: it gives way to the user's setup, and its failure
    fails nothing. A host must `close` the run.
    """

    def __init__(
        self,
        host: Host,
        optimization_configs: Iterable[OptimizationConfig],
        config: ParallelConfig | None,
        preset: Preset | None = None,
        taken: Mapping[str, str] = {},
    ) -> None:
        """Plan the run. A `preset` adds its choices, except where other nodes have `taken` them.

        `taken` maps an optimization's name, or `PARALLEL`, to the node that decides on it.
        """
        self.host = host
        self.preset = preset
        self._left_to_others = dict(taken)
        self._stopwatch = Stopwatch(time.perf_counter())
        self._chosen = PresetChoice()
        if preset:
            faster_kernel = host.faster_kernel() if preset.quality == FAST else None
            self._chosen = choose_optimizations(preset, host.workload, taken, faster_kernel)
            if not config and PARALLEL not in taken:
                config = preset.for_ranks

        self._chosen_names = [chosen.kind.name for chosen in self._chosen.optimization_configs]
        self._optimizations = OptimizationSet(
            host,
            [*self._chosen.optimization_configs, *optimization_configs],
            optional_names={Chunks.name, *self._chosen_names},
        )
        self._proofs = Proofs(host, uses_specs=not config or config.records)
        self._placer = Placer(host, config, self._optimizations, self._proofs, self._stopwatch)
        self._executor: Executor | None = None
        self._is_prepared = False
        """Whether the executor has its runners. After `end`, it is kept only for its stats."""
        self._filled_stores: set[Hashable] = set()
        self._attempts = 1
        self._failure_notices: list[Notice] = []
        self.restart()
        self._placer.plan()

    def restart(self) -> None:
        """Forget the calls so far."""
        workload = self.host.workload
        self._spilled_calls = 0
        self._unnumbered_evaluations = 0
        self._stopwatch.restart()
        calls_per_evaluation = max(workload.conditionings, 1)
        self.numbering = CallNumbering(workload.setup.sigmas, calls_per_evaluation, workload.room)
        self._optimizations.restart()

    # The plan

    @property
    def optimizations(self) -> dict[str, Optimization]:
        """The optimizations in use, by name."""
        return self._optimizations.active

    @property
    def all_requirements(self) -> list[Requirements]:
        return self._optimizations.all_requirements()

    @property
    def placement(self) -> Placement:
        return self._placer.placement

    @property
    def gave_way(self) -> dict[str, str]:
        """For each optional thing that was left out for the user's setup, that part of it."""
        return self._optimizations.gave_way | self._placer.gave_way

    @property
    def leaves_calls_alone(self) -> bool:
        """Whether the host may call its model itself, since nothing here reaches into it."""
        has_runners = any(optimization.make_runner for optimization in self.optimizations.values())
        return not self._is_on_ranks and not has_runners

    @property
    def is_idle(self) -> bool:
        """Whether there is nothing to do, so that the host should install nothing."""
        return not self._is_on_ranks and not self.optimizations

    @property
    def _is_on_ranks(self) -> bool:
        return self.placement.layout.size() > 1

    def drop(self, name: str, notice: Notice) -> None:
        """Go on without an optimization. Its report will have this notice."""
        self._optimizations.drop(name, notice)

    # Predictions and model calls

    def predict(self, x: Tensor, sigma: float, regime: Hashable, model: Predict) -> Tensor:
        """Return the predictions for a latent. A step cache may do without calling `model`."""
        for optimization in self.optimizations.values():
            model = partial(optimization.predict, regime=regime, model=model)
        return model(x, sigma)

    def call(self, calls: Sequence[HostCall], updates: bool = True) -> list[Any]:
        """Make model calls, side by side if ranks have CFG groups, and return their outputs.

        Without `updates`, ranks compute with the model as they have it. See `update`.
        """
        model_calls = [self.numbering.number(call.label) if call.label else None for call in calls]
        self._spilled_calls += sum(1 for numbered in model_calls if numbered and numbered.spills)
        execute = partial(self._execute, calls, model_calls, updates)

        first = model_calls[0] if self.preset else None  # only a preset's report needs times
        if first is None:
            return self._with_fallbacks(execute)
        self._with_fallbacks(self.prepare)
        start = self._now()
        outputs = self._with_fallbacks(execute)
        self._stopwatch.note(first.evaluation, first.step, start, self._now())
        return outputs

    def timed(self, work: Callable[[], T]) -> T:
        """Do work that bypasses `call`, and count it as the model's time in a preset's report."""
        if not (self.preset and self.leaves_calls_alone):
            return work()
        start = self._now()
        result = work()
        self._unnumbered_evaluations += 1
        evaluation = -self._unnumbered_evaluations  # negative, so that no numbered call has it
        self._stopwatch.note(evaluation, 0, start, self._now())
        return result

    def _now(self) -> float:
        """Return the time once the device has done its work. An idle run never waits."""
        if not self.is_idle:
            synchronize(self.host.workload.device)
        return time.perf_counter()

    def _execute(
        self, calls: Sequence[HostCall], model_calls: Sequence[ModelCall | None], updates: bool
    ) -> list[Any]:
        if updates or not self._is_prepared:
            execute = self._up_to_date_executor().execute
        elif self._is_on_ranks:
            execute = partial(self.begin().execute, syncs_state=False)
        else:
            execute = self.prepare().execute

        for call in calls:
            # Each CFG group has its own copy of a store, which may still have to be filled.
            store = (call.store, call.cfg_group if self.placement.layout.cfg > 1 else None)
            if call.filling and store not in self._filled_stores:
                filling = call.filling._replace(cfg_group=call.cfg_group)
                execute([filling], [None], self.optimizations)
            self._filled_stores.add(store)
        return execute(calls, model_calls, self.optimizations)

    # The executor

    def prepare(self) -> Executor:
        """Get the model and the runners ready where they will run, unless they are."""
        if self._executor and self._is_prepared:
            return self._executor
        times_kernels = any(requirements.times_kernels for requirements in self.all_requirements)
        kernel_speeds = self._proofs.kernel_speeds() if times_kernels else {}
        if self._is_on_ranks:
            return self._prepare_ranks(kernel_speeds)

        workload = self.host.workload
        adapter = self.host.local_adapter()
        context = RunnerContext(adapter, workload.spec, workload.device, kernel_speeds)
        self._executor = LocalExecutor(context, self._optimizations.runner_factories())
        self._is_prepared = True
        return self._executor

    def _prepare_ranks(self, kernel_speeds: Mapping[str, str]) -> DistributedExecutor:
        host = self.host
        votes = any(requirements.votes for requirements in self.all_requirements)
        start = time.perf_counter()
        workers = start_ranks(host, self.placement.layout, connects_all=votes)
        self._stopwatch.ranks_start += time.perf_counter() - start

        executor = self._executor  # it keeps its counts when the same ranks get new weights
        if not isinstance(executor, DistributedExecutor) or executor.workers != workers:
            executor = DistributedExecutor(host, workers, self.placement, self._proofs)
        self._executor = executor
        self._is_prepared = True  # before sending, so that `end` also frees a half-sent run
        begin_job = partial(
            rank_jobs.begin,
            key=host.key,
            spec=host.workload.spec,
            runner_factories=self._optimizations.runner_factories(),
            kernel_speeds=kernel_speeds,
        )
        host.send(workers, self.placement, begin_job)
        return executor

    def begin(self) -> DistributedExecutor:
        """Do as `prepare`, for a host that knows the run to be on ranks and needs them itself."""
        executor = self.prepare()
        assert isinstance(executor, DistributedExecutor)
        return executor

    def _up_to_date_executor(self) -> Executor:
        """Return the executor, after sending ranks the model again if its weights have changed."""
        if self._is_prepared and self._is_on_ranks and self.host.has_other_weights():
            self.end()
            self._proofs.model_has_changed()
        return self.prepare()

    def update(self) -> None:
        """Bring the ranks up to date now, for a call that will be made later without `updates`."""

        def sync() -> None:
            executor = self._up_to_date_executor()
            if isinstance(executor, DistributedExecutor):
                executor.sync_state()

        self._with_fallbacks(sync)

    def has_changes(self) -> bool:
        """Return whether the host's model is no longer what the ranks have."""
        if not (self._is_prepared and self._is_on_ranks):
            return False
        if self.host.has_other_weights():
            return True
        return bool(self.host.state_sync and self.host.state_sync.has_changes())

    def end(self) -> None:
        """Free what the runners and the ranks hold for the run. A later call prepares it again."""
        if self._executor and self._is_prepared:
            self._executor.end()
        self.host.end()
        self._is_prepared = False
        self._filled_stores = set()

    def close(self) -> None:
        """Store what was proved, and free all tensors even if a traceback still holds the run."""
        self.end()
        executor = self._executor
        if isinstance(executor, DistributedExecutor) and executor.is_sound:
            self._proofs.save()
        if executor and executor.kernel_speeds:
            self._proofs.save_kernel_speeds(executor.kernel_speeds)
        self._optimizations.active = {}
        self._executor = None

    # After an error

    def _with_fallbacks(self, work: Callable[[], T]) -> T:
        """Do some work, and again after each error that can be met by giving something up.

        A host that `restarts` has that loop itself, around the whole sampler.
        """
        if self.host.restarts:
            return work()
        for _ in range(MAX_ATTEMPTS):
            try:
                result = work()
            except Exception as error:
                if not self.give_up(error):
                    raise
            else:
                self.confirm_failure()
                return result
        raise AssertionError("give_up allows no more than MAX_ATTEMPTS attempts.")

    def give_up(self, error: Exception) -> bool:
        """Drop what may be to blame for an error, and return whether to try again."""
        fallback = None
        if self._attempts < MAX_ATTEMPTS:
            failure = Failure(error, failures.describe(error), self.host.blame(error))
            fallback = choose_fallback(failure, self._attempt())
        if fallback or is_incompatibility(error):
            self.end()
        if not fallback:
            return False
        self._carry_out(fallback)
        self._executor = None
        self._attempts += 1
        return True

    def confirm_failure(self) -> None:
        """Note that one process has done what ranks failed at, so the next runs go without them."""
        self._placer.confirm_failure()

    def _attempt(self) -> Attempt:
        return Attempt(
            layout=self.placement.layout,
            has_spec=bool(self.host.workload.spec),
            has_cp_plan=self.host.workload.has_cp_plan,
            block_optimizations=self._optimizations.names_on_blocks(),
            optional_optimizations=self._optimizations.optional_names(),
            has_optional_ranks=self._placer.has_optional_ranks,
            has_preset=bool(self.preset),
            has_peers=isinstance(self.host.pool, Peers),
        )

    def _carry_out(self, fallback: Fallback) -> None:
        reason = fallback.reason
        match fallback.remedy:
            case Remedy.REPLAN:
                self._placer.replan()
            case Remedy.DROP_SPEC:
                self._proofs.add(None, {NO_SPEC: reason})
                self._placer.replan()
            case Remedy.DROP_CP_PLAN:
                workload = self.host.workload
                model_name = type(workload.model).__name__
                workload.has_cp_plan = False
                workload.why_no_spec = f"The plan does not fit {model_name} ({reason})"
                self._placer.replan()
            case Remedy.DROP_BLOCK_OPTIMIZATIONS:
                notice = Notice("spec_mismatch", f"It does not fit this model, because {reason}.")
                for name in fallback.optimizations:
                    self.drop(name, notice)
            case Remedy.LEAVE_RANKS:
                self._placer.leave_ranks("ranks_cannot_take_model", reason)
            case Remedy.DROP_OPTIONAL:
                self._drop_optional(fallback)

    def _drop_optional(self, fallback: Fallback) -> None:
        logging.debug("Blockstride samples again without what it had chosen.", exc_info=True)
        if fallback.drops_optional_ranks:
            self._placer.leave_failed_ranks(self.placement.layout.devices, fallback.reason)
        for name in fallback.optimizations:
            self._optimizations.drop(name)
        if fallback.optimizations:
            text = f"Accelerate stood aside, because the run failed with it ({fallback.reason})."
            self._failure_notices.append(Notice("run_failed_with_accelerate", text))

    # Reports

    def summary(self, name: str) -> Report:
        """Return the report on an optimization, on the ranks (`PARALLEL`) or on the preset.

        It may be asked for at any time before `close`.
        """
        if name == ACCELERATE:
            return gains.summary(self._preset_outcome())
        if name == PARALLEL:
            return self._ranks_summary()
        all_stats = self._executor.stats_of(name) if self._executor else []
        layout = self.placement.layout
        return self._optimizations.summary(name, layout, all_stats, self._spilled_calls)

    def next_step(self, host_advice: HostAdvice | None = None) -> str:
        """Return the sentence on what would gain more than the preset has. The run must be over."""
        outcome = self._preset_outcome()
        return gains.advice(outcome, host_advice or HostAdvice(), self.host.in_the_way)

    def _ranks_summary(self) -> Report:
        if isinstance(self._executor, DistributedExecutor) and self._executor.has_made_calls:
            report = self._executor.summary()
        else:
            report = Report("one process", [], {"devices": []})
            if self._is_on_ranks:
                notice = Notice("no_call_reached_ranks", "No model call reached the ranks.")
                report.notices.append(notice)
        if self.placement.reason:
            report.figures["reason"] = self.placement.reason
        return report._replace(notices=[*self.placement.notices, *report.notices])

    def _preset_outcome(self) -> gains.PresetOutcome:
        assert self.preset
        gave_way = self.gave_way
        left_out = self._chosen.why.keys() | gave_way.keys()
        subjects = [name for name in (*self._chosen_names, PARALLEL) if name not in left_out]
        sparse = self.optimizations.get(SparseAttention.name)
        return gains.PresetOutcome(
            preset=self.preset,
            workload=self.host.workload,
            placement=self.placement,
            stopwatch=self._stopwatch,
            reports={name: self.summary(name) for name in subjects},
            why_not_chosen=self._chosen.why,
            left_to_others=self._left_to_others,
            gave_way=gave_way,
            failure_notices=self._failure_notices,
            sparse_attention=sparse if isinstance(sparse, SparseAttention) else None,
        )
