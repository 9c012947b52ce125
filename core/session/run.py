"""One sampling run of one model."""

import logging
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from ..base.errors import (
    CannotSend,
    NoCollectives,
    NotApplicable,
    RankError,
    ReplanRequired,
    SpecMismatch,
    SpecMismatchOnRanks,
)
from ..base.model_call import Numbering
from ..base.notices import Report
from ..comm.cards import wait_for
from ..comm.layout import MODEL_PARALLEL, Layout, ParallelConfig
from ..comm.mesh import PIPELINES, groups_of
from ..optimizations.chunks import Chunks
from ..policy.layouts import place
from ..policy.planner import Planner
from ..policy.presets import ACCELERATE, FAST, Chosen, Preset, choose
from ..runtime import engine
from ..runtime.distributed_executor import DistributedExecutor
from ..runtime.host import Host, HostCall
from ..runtime.optimization import (
    PARALLEL,
    SPLIT_CALLS,
    Optimization,
    OptimizationConfig,
    Predict,
    Requirements,
)
from ..runtime.placement import Placement
from ..runtime.proofs import Proofs
from ..split.strategies import NO_SPEC
from ..workers.peers import Peers
from . import failures, gains

_HERE = Layout(("cpu",))
T = TypeVar("T")


class Run:
    """What nobody asked for by name is *optional*: it gives way to the user's setup, and its failure fails nothing."""

    def __init__(
        self,
        host: Host,
        optimization_configs: Iterable[OptimizationConfig],
        config: ParallelConfig | None,
        preset: Preset | None = None,
        taken: Mapping[str, str] = {},
    ) -> None:
        """A `preset` adds its own choices, but for the subjects that others have `taken`."""
        self.host = host
        self.preset = preset
        self.left_to_others = dict(taken)
        self.gave_way: dict[str, str] = {}
        """For each optional subject that was left out, what the user had set up."""
        self.failure_notices: list[str] = []
        self.stopwatch = gains.Stopwatch(time.perf_counter())
        self.chosen = Chosen()
        if preset:
            self.chosen = choose(
                preset, host.workload, taken, preset.quality == FAST and host.faster_kernel()
            )
            if not config and PARALLEL not in taken:
                config = preset.for_ranks
        self._config = config
        self._wishes = {
            optimization_config.kind.name: optimization_config
            for optimization_config in (*self.chosen.optimization_configs, *optimization_configs)
        }
        self._optional = {
            Chunks.name,
            *(
                optimization_config.kind.name
                for optimization_config in self.chosen.optimization_configs
            ),
        }
        self._unused: dict[str, str] = {}
        self._dispatcher: DistributedExecutor | None = None
        self.placement = Placement(_HERE)
        self._filled: set[Hashable] = set()
        self._begun = False
        self._proofs = Proofs(host, not config or config.records)
        self._ranks_failure: tuple[Sequence[str], str] | None = None
        self.restart()
        self._weigh_optional_ranks()
        self._place()

    def restart(self) -> None:
        """Forget the calls so far."""
        load = self.host.workload
        self._spilled = 0
        self._timed_calls = 0
        self.stopwatch.restart()
        self.numbering = Numbering(load.setup.sigmas, max(load.conditionings, 1), load.room)
        self.optimizations: dict[str, Optimization] = {}
        self.start(name for name in self._wishes if name not in self._unused)

    def start(self, names: Iterable[str]) -> None:
        """Make these techniques anew, for the workload as it is now."""
        for name in list(names):
            optimization_config = self._wishes[name]
            try:
                self.optimizations[name] = optimization_config.kind(
                    optimization_config.settings, self.host.workload
                )
            except NotApplicable as reason:
                self.drop(name, str(reason))
                continue
            if name in self._optional and self._gives_way(name):
                self.drop(name, f"It was left out, to keep {self.gave_way[name]} as it is.")

    def drop(self, name: str, notice: str) -> None:
        """Go on without a technique."""
        self._unused[name] = notice
        self.optimizations.pop(name, None)

    def _gives_way(self, subject: str) -> bool:
        if theirs := self.host.in_the_way(subject):
            self.gave_way[subject] = theirs
        return bool(theirs)

    @property
    def leaves_calls_alone(self) -> bool:
        """Whether the host may call its model itself, since nothing here reaches into it."""
        return self.placement.layout.size() == 1 and not any(
            each.make_runner for each in self.optimizations.values()
        )

    @property
    def is_idle(self) -> bool:
        """Whether there is nothing to do, so that the host should install nothing."""
        return self.placement.layout.size() == 1 and not self.optimizations

    @property
    def all_requirements(self) -> list[Requirements]:
        return [optimization.requirements for optimization in self.optimizations.values()]

    def predict(self, x: Tensor, sigma: float, regime: Hashable, model: Predict) -> Tensor:
        for optimization in self.optimizations.values():
            model = partial(optimization.predict, regime=regime, model=model)
        return model(x, sigma)

    def begin(self) -> DistributedExecutor:
        """Has the model and the techniques ready where they will run, unless they are."""
        if self._dispatcher and self._begun:
            return self._dispatcher
        host, layout = self.host, self.placement.layout
        inner_last = sorted(
            self.optimizations.values(), key=lambda optimization: optimization.on_blocks
        )
        makers = {
            optimization.name: optimization.make_runner
            for optimization in inner_last
            if optimization.make_runner
        }
        speeds = (
            self._proofs.kernel_speeds()
            if any(requirements.times_kernels for requirements in self.all_requirements)
            else {}
        )
        job = partial(
            engine.begin, key=host.key, spec=host.workload.spec, makers=makers, kernel_speeds=speeds
        )
        if layout.size() == 1:
            alone = Peers.alone(host.workload.device)
            self._dispatcher, self._begun = (
                DistributedExecutor(host, alone, alone.workers, Placement(_HERE), self._proofs),
                True,
            )
            job(alone.rank, lambda rank: host.local_adapter())
            return self._dispatcher
        start, workers = time.perf_counter(), host.pool.start(layout.devices, host.poll)
        groups = [
            *groups_of(layout, workers),
            workers if any(requirements.votes for requirements in self.all_requirements) else [],
        ]
        host.pool.join(workers, groups, host.poll, groups_of(layout, workers, PIPELINES))
        self.stopwatch.ranks_start += time.perf_counter() - start
        if not (self._dispatcher and self._dispatcher.workers == workers):
            self._dispatcher = DistributedExecutor(
                host, host.pool, workers, self.placement, self._proofs
            )
        self._begun = True
        host.send(workers, self.placement, job)
        return self._dispatcher

    def update(self) -> None:
        """Brings the ranks up to date now, for a call that will be made later with `updates` off."""
        self._patiently(lambda: self._current().update(()))

    def has_changes(self) -> bool:
        """Whether the host's model is no longer what the ranks have."""
        on_ranks = self._begun and self.placement.layout.size() > 1
        return on_ranks and (
            self.host.has_other_weights()
            or bool(self.host.state_sync and self.host.state_sync.has_changes())
        )

    def call(self, calls: Sequence[HostCall], updates: bool = True) -> list[Any]:
        """Makes the calls, side by side if they have lanes, and returns their outputs."""
        numbers = [call.label and self.numbering.number(call.label) for call in calls]
        self._spilled += sum(number.spills for number in numbers if number)

        def rounds() -> list[Any]:
            fresh = updates or not self._begun
            dispatcher = self._current() if fresh else self.begin()
            for call in calls:
                place = call.store, call.cfg_group if dispatcher.layout.cfg > 1 else None
                if call.filling and place not in self._filled:
                    dispatcher.round(
                        [call.filling._replace(cfg_group=call.cfg_group)],
                        [None],
                        self.optimizations,
                        fresh,
                    )
                self._filled.add(place)
            width = len(calls) if dispatcher.layout.cfg > 1 else 1
            waves = [slice(at, at + width) for at in range(0, len(calls), width)]
            return [
                one
                for at in waves
                for one in dispatcher.round(calls[at], numbers[at], self.optimizations, fresh)
            ]

        if not (self.preset and numbers[0]):
            return self._patiently(rounds)
        self._patiently(self.begin)
        start, outputs = self._now(), self._patiently(rounds)
        self.stopwatch.note(numbers[0].evaluation, numbers[0].step, start, self._now())
        return outputs

    def timed(self, work: Callable[[], T]) -> T:
        """Do work that the host does without `call`, and count it as the model's time in Accelerate's report."""
        if not (self.preset and self.leaves_calls_alone):
            return work()
        start = self._now()
        result = work()
        self._timed_calls -= 1  # these turns count down, apart from the numbered ones
        self.stopwatch.note(self._timed_calls, 0, start, self._now())
        return result

    def _now(self) -> float:
        if not self.is_idle:
            wait_for(self.host.workload.device)
        return time.perf_counter()

    def _current(self) -> DistributedExecutor:
        if self._begun and self.placement.layout.size() > 1 and self.host.has_other_weights():
            self.end()
            self._proofs.model_has_changed()
        return self.begin()

    def _patiently(self, work: Callable[[], T]) -> T:
        if self.host.restarts:
            return work()
        while True:
            try:
                result = work()
            except Exception as error:
                if not self.give_up(error):
                    raise
            else:
                self.confirm_failure()
                return result

    def give_up(self, error: Exception) -> bool:
        """Drop what may be to blame for an error, and return whether to try again.

        If the error was the user's own after all, the next attempt meets it again, with less or nothing to drop.
        """
        is_setback = isinstance(error, CannotSend | SpecMismatch)
        if not (
            (is_setback and self._give_up_what_does_not_fit(error)) or self._give_up_options(error)
        ):
            return False
        self._dispatcher = None
        return True

    def _give_up_what_does_not_fit(self, error: Exception) -> bool:
        """Only what is to blame goes: the exchange, the record, the techniques that hook the blocks, or the ranks."""
        self.end()
        load = self.host.workload
        splits_calls = self.placement.layout.size(*MODEL_PARALLEL) > 1
        misfit = isinstance(error, SpecMismatch | SpecMismatchOnRanks)
        hooking = [
            name for name, optimization in self.optimizations.items() if optimization.on_blocks
        ]
        if isinstance(error, ReplanRequired) or (isinstance(error, NoCollectives) and splits_calls):
            self._place()
        elif misfit and load.spec and splits_calls:
            self._proofs.add(None, {NO_SPEC: str(error)})
            self._place()
        elif misfit and load.has_cp_plan and splits_calls:
            load.has_cp_plan = False
            load.why_no_spec = f"The plan does not fit {type(load.model).__name__} ({error})"
            self._place()
        elif misfit and hooking:
            for name in hooking:
                self.drop(name, f"It does not fit this model, because {error}.")
        elif self.placement.layout.size() > 1:
            self._leave_ranks(self.host.blame(error))
        else:
            return False
        return True

    def _give_up_options(self, error: Exception) -> bool:
        """A rank's failure costs only the ranks. Any other error costs all that is optional."""
        if not self.preset:
            return False
        on_optional_ranks = bool(
            self._config and self._config.optional and self.placement.layout.size() > 1
        )
        options = {
            name: optimization
            for name, optimization in self.optimizations.items()
            if name in self._optional
        }
        if isinstance(error, RankError):
            options = {}
        if not (on_optional_ranks or options) or isinstance(
            self.host.pool, Peers
        ):  # all peers must do the same
            return False
        logging.debug("Blockstride samples again without what it had chosen.", exc_info=True)
        self.end()
        cause = failures.describe(error)
        if on_optional_ranks:
            self._ranks_failure = self.placement.layout.devices, cause
            self._leave_ranks(f"the other GPUs could not be used ({cause})")
        for name in options:
            self.drop(name, "")
        if options:
            self.failure_notices.append(
                f"Accelerate stood aside, because the run failed with it ({cause})."
            )
        return True

    def _leave_ranks(self, why: str) -> None:
        notice = f"The model ran in {self.host.own_process}, because {why}."
        self.placement = Placement(_HERE, [*self.placement.notices, notice])

    def confirm_failure(self) -> None:
        """Note that one process has done what the ranks failed at, so that the next runs don't try them at once."""
        if self._ranks_failure:
            self.host.pool.note_failure(*self._ranks_failure)
            self._ranks_failure = None

    def summary(self, name: str) -> Report:
        """Of a technique that was wished for, or of the ranks. It may be asked for at any time before `close`."""
        dispatcher, placement = self._dispatcher, self.placement
        if name == ACCELERATE:
            return gains.summary(self)
        if name == PARALLEL:
            on_ranks = (
                dispatcher
                and dispatcher.layout.size() > 1
                and dispatcher.tally["calls"]
                and dispatcher.summary()
            )
            idle = ["No model call reached the ranks."] * (placement.layout.size() > 1)
            line, notices, figures = on_ranks or ("one process", idle, {"devices": []})
            reason = {"reason": placement.reason} if placement.reason else {}
            return Report(line, [*placement.notices, *notices], figures | reason)
        if name in self._unused:
            notice = self._unused[name]
            return Report(self._wishes[name].kind.unused, [notice] if notice else [], {})
        optimization, all_stats = (
            self.optimizations[name],
            list(dispatcher.all_stats[name].values()) if dispatcher else [],
        )
        line, notices, figures = optimization.summary(placement.layout, all_stats)
        spilled = {"spilled_calls": self._spilled} if optimization.requirements.memory else {}
        return Report(
            line, notices, figures | {"most_gain": optimization.requirements.gain, **spilled}
        )

    def end(self) -> None:
        """Frees what the ranks hold for the run."""
        if self._dispatcher and self._begun:
            self._dispatcher.pool.tell(self._dispatcher.workers, engine.end, self.host.key)
            self._dispatcher.pool.rest()
        self.host.end()
        self._begun, self._filled = False, set()

    def close(self) -> None:
        """Whatever still refers to the run, as a traceback may, no longer keeps its tensors."""
        self.end()
        if self._dispatcher and self._dispatcher.is_sound:
            self._proofs.save()
        if self._dispatcher and self._dispatcher.kernel_speeds:
            self._proofs.save_kernel_speeds(self._dispatcher.kernel_speeds)
        self.optimizations, self._dispatcher = {}, None

    def _weigh_optional_ranks(self) -> None:
        """Do without optional ranks where it is plain, before any of them starts, that they should not."""
        if not (self._config and self._config.optional):
            return
        layout, notices = self.host.fit(self._config)
        config, self._config = self._config, None
        self.placement = Placement(_HERE, notices)
        if len(layout.devices) < 2 or self._gives_way(PARALLEL):
            return
        if reason := Planner(self.host, config, self.all_requirements).why_ranks_cannot_pay(
            layout.devices
        ):
            self.placement = Placement(_HERE, notices, reason)
            return
        if cause := self.host.pool.recent_failure(layout.devices):
            self._leave_ranks(f"the other GPUs failed a few minutes ago ({cause})")
            return
        config = replace(config, whole_calls=self._gives_way(SPLIT_CALLS))
        if not (
            config.whole_calls
            and Planner(self.host, config, self.all_requirements).why_ranks_cannot_pay(
                layout.devices
            )
        ):
            self._config = config

    def _place(self) -> None:
        config = self._config
        if not config:
            return
        devices = self.host.fit(config)[0].devices
        if len(devices) < 2:
            self.placement = place(config, self.host, self.all_requirements, self._proofs)
            return
        had_family = self.host.workload.spec
        self._proofs.apply()
        if had_family and not self.host.workload.spec:
            self.start([name for name in self.optimizations if self.optimizations[name].on_blocks])
        start = time.perf_counter()
        if config.optional:
            self._place_optional(config, devices)
        else:
            self.placement = place(config, self.host, self.all_requirements, self._proofs)
        if self.placement.reason:
            self.stopwatch.ranks_start += time.perf_counter() - start

    def _place_optional(self, config: ParallelConfig, devices: Sequence[str]) -> None:
        """A machine's first plan needs ranks to measure it. They end again unless the plan uses them all."""
        pool = self.host.pool
        were_running = bool(pool.workers)
        try:
            self.placement = place(config, self.host, self.all_requirements, self._proofs)
        except (RankError, OSError) as error:
            cause = failures.describe(error)
            self._ranks_failure = devices, cause
            self._leave_ranks(f"the other GPUs could not be used ({cause})")
        size = self.placement.layout.size()
        if not were_running and (size == 1 or size < len(pool.workers)):
            pool.close()
