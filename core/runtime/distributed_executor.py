"""Gives model calls to the teams of ranks, joins their answers, and keeps the score."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..base.model_call import ModelCall
from ..base.notices import Report
from ..base.shards import spans
from ..comm.layout import MODEL_PARALLEL
from ..comm.mesh import ModelGroup, groups_of, model_groups_of
from ..parallel.pipefusion import Fusing
from ..workers.pool import Job
from ..workers.worker import members
from .call_part import CallPart
from .engine import Ask, Reply, evaluate, reflect, rehearse
from .host import Host, HostCall
from .optimization import Optimization
from .placement import Placement
from .proofs import Proofs
from .validator import Case, Validator


class DistributedExecutor:
    """A *lane* is the teams that work on one conditioning: one for each share of the batch."""

    def __init__(
        self, host: Host, pool: Any, workers: Sequence[Any], placement: Placement, proofs: Proofs
    ) -> None:
        self._host, self.pool, self.workers, self._placement = host, pool, workers, placement
        self.layout = layout = placement.layout
        self._teams = [
            ([workers[at] for at in some], model_group)
            for some, model_group in model_groups_of(layout, members(workers), *MODEL_PARALLEL)
        ]
        self._judge = Validator(host, placement, proofs)
        self.all_stats: defaultdict[str, dict[Any, Any]] = defaultdict(dict)
        """The latest of each technique on each rank."""
        self.kernel_speeds: dict[str, str] = {}
        """All that the ranks know or have timed."""
        self._notices: dict[str, None] = {}
        self.tally, self._overheads, self._seconds, self._most_teams = (
            Counter[str](),
            list[float](),
            0.0,
            0,
        )
        self._computing, self._memory = dict.fromkeys(workers, 0.0), dict.fromkeys(workers, 0)

    def update(self, calls: Sequence[HostCall]) -> None:
        """Gives the ranks what has changed on the host, and what these calls hold that is new to them."""
        state_sync = self._host.state_sync if self.layout.size() > 1 else None
        if state_sync and (
            update := state_sync.update([one for call in calls for one in call.patches])
        ):
            self._host.call(dict.fromkeys(self.workers, (reflect, self._host.key, update)), calls)
            state_sync.sent(update)

    def round(
        self, calls: Sequence[HostCall], numbers: Sequence[ModelCall | None], optimizations: Mapping[str, Optimization],
        updates: bool = True,
    ) -> list[Any]:  # fmt: skip
        """Makes calls of different lanes side by side, and returns their outputs."""
        start, on_ranks = time.perf_counter(), self.layout.size() > 1
        if on_ranks:
            self.update(calls) if updates else None
            calls = [call._replace(constraints=self._host.constraints(call)) for call in calls]
        dealt, jobs = list(map(self._parts, calls)), dict[Any, Job]()
        cases = [
            self._judge.case(call, len(parts)) if on_ranks else None
            for call, parts in zip(calls, dealt, strict=True)
        ]
        numbered = [(number, parts) for number, parts in zip(numbers, dealt, strict=True) if number]
        orders = {
            name: iter(one.call_args_by_part(numbered))
            for name, one in optimizations.items()
            if one.make_runner
        }
        for call, number, parts, case in zip(calls, numbers, dealt, cases, strict=True):
            own, fusing = (
                {name: next(some) for name, some in orders.items() if number},
                self._fusing(call, number, case),
            )
            for at, part in enumerate(parts):
                given = {name: some[at] for name, some in own.items()}
                ask = Ask(
                    part.payload,
                    part.model_group,
                    call.constraints,
                    given,
                    fusing,
                    case and case.splitting,
                )
                jobs |= dict.fromkeys(part.workers, (evaluate, self._host.key, ask))

        replies, outputs = self._replies(jobs, calls), []
        for call, number, parts, case in zip(calls, numbers, dealt, cases, strict=True):
            theirs = [replies[worker] for part in parts for worker in part.workers]
            if case:
                self._judge.hear(case, call, theirs)
            for name in orders if number else ():
                optimizations[name].done(number, theirs[0].all_stats[name])  # type: ignore[arg-type]
            found = [reply.output for reply in theirs if reply.output is not None]
            outputs.append(self._host.joined(call, found) if on_ranks else found[0])
            if case and case.splitting.tries_batch:
                self._try_batch(call, parts[0], outputs[-1])
            self.tally.update(calls=1, calls_in_bands=int(theirs[0].in_bands))
        self._most_teams = max(self._most_teams, sum(map(len, dealt)))
        self._score(replies, time.perf_counter() - start)
        return outputs

    def _try_batch(self, call: HostCall, first: CallPart, output: Any) -> None:
        """The two samples on either side of the first cut run once more, together, and must come out the same."""
        span, case = (first.span[1] - 1, first.span[1] + 1), self._judge.case(call, 1)
        ask = Ask(
            self._host.cut(call, span),
            first.model_group,
            call.constraints,
            splitting=case.splitting._replace(tries_batch=True),
        )
        replies = self._replies(
            dict.fromkeys(first.workers, (rehearse, self._host.key, ask)), [call]
        ).values()
        together = [reply.output for reply in replies if reply.output is not None]
        together = together and self._host.joined(call, together)
        self._judge.compare_batch(self._host.samples_of(call, output, span), together)

    def on_first_rank(self, call: HostCall) -> Any:
        """For a call of a single layer."""
        self.update([call])
        job = (
            evaluate,
            self._host.key,
            Ask(
                call.payload,
                ModelGroup(self.layout.along(0), members(self.workers[:1])),
                call.constraints,
            ),
        )
        return self._host.joined(
            call, [self._replies({self.workers[0]: job}, [call])[self.workers[0]].output]
        )

    @property
    def is_sound(self) -> bool:
        """Whether the latest call gave numbers. What was found with NaN proves nothing."""
        return self._judge.is_sound

    def summary(self) -> Report:
        layout, tally, notices = self.layout, self.tally, [*self._notices, *self._judge.notices]
        if layout.cfg > 1 and self._most_teams <= layout.data:
            notices.append(
                "Conditionings never ran side by side (the sampler's cfg is 1, or a patch needs them in one batch), "
                "so some ranks idled. Use ulysses in place of cfg."
            )
        if layout.bands > 1 and not (tally["calls_in_bands"] or notices):
            notices.append("No call ran in bands, since the run ended within warmup_steps.")
        links = sorted(
            {
                self.pool.transport([w.device for w in group])
                for group in groups_of(layout, self.workers)
            }
        )
        line = f"{layout} over {' and '.join(links)}" if links else str(layout)
        line += "".join(f", {split}" for split in self._judge.free_splits)
        figures: dict[str, Any] = {
            "devices": list(layout.devices),
            **layout.degrees,
            "bands": layout.bands,
            **tally,
        }
        figures |= {
            "speeds": list(layout.speeds or [1.0] * layout.size()),
            "weight_bytes": self._host.weight_bytes,
        }
        figures |= self._judge.figures
        figures |= {"overhead_seconds": statistics.median(self._overheads or [0])}
        figures |= {
            "compute_seconds": list(self._computing.values()),
            "memory_bytes": list(self._memory.values()),
        }
        figures |= {
            "wait_seconds": [max(self._seconds - own, 0.0) for own in self._computing.values()]
        }
        return Report(f"{line}, {tally['calls']} model calls", notices, figures)

    def _parts(self, call: HostCall) -> list[CallPart]:
        layout, constraints, model_groups, (cfg_group, lanes) = (
            self.layout,
            call.constraints,
            self._teams,
            call.cfg_group,
        )
        if layout.cfg > 1:
            model_groups = model_groups[
                cfg_group * len(model_groups) // lanes : (cfg_group + 1)
                * len(model_groups)
                // lanes
            ]
        if len(model_groups) > 1 and (
            why := constraints.batch or self._host.workload.constraints.batch
        ):
            self._notices[f"{why}, so the batch was not split."] = None
            model_groups = model_groups[:1]
        elif layout.data > call.samples:
            self._notices[
                f"Some ranks idled, since data is {layout.data} and the batch {call.samples}."
            ] = None
        if len(model_groups := model_groups[: call.samples]) == 1:
            return [CallPart(*model_groups[0], call.payload, (0, call.samples))]
        cuts = zip(
            model_groups,
            spans(call.samples, tuple(model_group.speed for _, model_group in model_groups)),
            strict=True,
        )
        return [
            CallPart(
                *model_group, self._host.cut(call, span), span, (span[1] - span[0]) / call.samples
            )
            for model_group, span in cuts
        ]

    def _fusing(self, call: HostCall, number: ModelCall | None, case: Case | None) -> Fusing | None:
        if self.layout.bands == 1 or number is None or case is None:
            return None
        if call.constraints.between_blocks or call.constraints.tokens or not case.by_spec:
            self._notices[
                "A patch may look at any token, so its calls ran exactly, without bands."
            ] = None
            return None
        return Fusing(number.key, number.live, number.step >= self._placement.warmup_steps)

    def _replies(self, jobs: Mapping[Any, Job], calls: Sequence[HostCall]) -> dict[Any, Reply]:
        answers = (
            self._host.call(jobs, calls)
            if self.layout.size() > 1
            else self.pool.call(jobs, lambda: None)
        )
        return dict(zip(jobs, answers, strict=True))

    def _score(self, replies: Mapping[Any, Reply], seconds: float) -> None:
        sent = sum(reply.sent for reply in replies.values())
        self.tally.update(
            rounds=1, exchanged_bytes=sent, idle_rounds=int(len(replies) < len(self.workers))
        )
        self._seconds += seconds
        self._overheads.append(seconds - max(reply.seconds for reply in replies.values()))
        for worker, reply in replies.items():
            self._computing[worker] += reply.seconds - reply.waited
            self._memory[worker] = max(self._memory[worker], reply.memory)
            self.kernel_speeds |= reply.kernel_speeds
            for name, stats in reply.all_stats.items():
                self.all_stats[name][worker] = stats
