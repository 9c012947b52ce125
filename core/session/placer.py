"""Keeps a run's placement, and changes it as `core/policy/` decides."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from ..base.errors import RankError
from ..comm.parallel_config import ParallelConfig
from ..policy.fallback import without_ranks
from ..policy.model_placement import place
from ..policy.optional_ranks import weigh_optional_ranks
from ..runtime.host import Host
from ..runtime.placement import ONE_PROCESS, Placement
from ..runtime.proofs import Proofs
from . import failures
from .optimization_set import OptimizationSet
from .stopwatch import Stopwatch


class _RanksFailure(NamedTuple):
    devices: Sequence[str]
    cause: str


class Placer:
    """Places one run's model: in the host's process, unless a config leads to ranks."""

    def __init__(
        self,
        host: Host,
        config: ParallelConfig | None,
        optimizations: OptimizationSet,
        proofs: Proofs,
        stopwatch: Stopwatch,
    ) -> None:
        self._host = host
        self._config = config
        self._optimizations = optimizations
        self._proofs = proofs
        self._stopwatch = stopwatch
        self._unconfirmed_failure: _RanksFailure | None = None
        self.placement = Placement(ONE_PROCESS)
        self.gave_way: dict[str, str] = {}
        """For the ranks or for the splitting of calls, what of the user's setup ruled that out."""

    @property
    def has_optional_ranks(self) -> bool:
        """Whether the run may use ranks that nobody asked for by name."""
        return bool(self._config and self._config.optional)

    def plan(self) -> None:
        """Choose the first placement."""
        if self._config and self._config.optional:
            all_requirements = self._optimizations.all_requirements()
            decision = weigh_optional_ranks(self._host, self._config, all_requirements)
            self._config = decision.config
            self.placement = decision.placement
            self.gave_way = dict(decision.gave_way)
        self.replan()

    def replan(self) -> None:
        """Choose a placement, with all that has been proved of the model by now."""
        config = self._config
        if not config:
            return
        layout, _ = self._host.fit(config)
        if len(layout.devices) < 2:
            self._place(config)
            return

        workload = self._host.workload
        had_spec = bool(workload.spec)
        self._proofs.update_workload()
        if had_spec and not workload.spec:
            self._optimizations.remake(self._optimizations.names_on_blocks())

        start = time.perf_counter()
        if config.optional:
            self._place_optional(config, layout.devices)
        else:
            self._place(config)
        if self.placement.reason:  # the planner has chosen, and may have measured the ranks
            self._stopwatch.ranks_start += time.perf_counter() - start

    def leave_ranks(self, code: str, why: str) -> None:
        """Go on in the host's process, with a notice of this code."""
        self.placement = without_ranks(self.placement.notices, self._host.own_process, code, why)

    def leave_failed_ranks(self, devices: Sequence[str], cause: str) -> None:
        """Go on in the host's process, after an error that optional ranks may have caused."""
        self._unconfirmed_failure = _RanksFailure(devices, cause)
        self.leave_ranks("ranks_failed", f"the other GPUs could not be used ({cause})")

    def confirm_failure(self) -> None:
        """Tell the pool that ranks were to blame, now that the run has worked without them."""
        failure = self._unconfirmed_failure
        if failure:
            self._host.pool.note_failure(failure.devices, failure.cause)
            self._unconfirmed_failure = None

    def _place(self, config: ParallelConfig) -> None:
        all_requirements = self._optimizations.all_requirements()
        self.placement = place(config, self._host, all_requirements, self._proofs)

    def _place_optional(self, config: ParallelConfig, devices: Sequence[str]) -> None:
        """Place the model, and leave no needless ranks behind.

        A machine's first plan starts ranks to measure it. They end unless the plan uses them all.
        """
        pool = self._host.pool
        were_running = bool(pool.workers)
        try:
            self._place(config)
        except (RankError, OSError) as error:
            self.leave_failed_ranks(devices, failures.describe(error))
        size = self.placement.layout.size()
        if not were_running and (size == 1 or size < len(pool.workers)):
            pool.close()
