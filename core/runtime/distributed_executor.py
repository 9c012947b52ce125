"""Gives model calls to groups of ranks, and joins their outputs.

A *model group* is the ranks that make one call together. A *CFG group* is the model groups that
work on one conditioning, each on its share of the batch.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..base.model_call import ModelCall
from ..base.notices import Notice, Report
from ..base.shards import spans
from ..base.wording import counted
from ..comm.layout import MODEL_PARALLEL, Layout
from ..comm.mesh import PIPELINE_AXES, ModelGroup, communication_groups, model_groups_of
from ..parallel.pipefusion import PipeFusionCall
from ..workers.jobs import Job
from ..workers.worker import Worker, members
from . import rank_jobs
from .call_part import CallPart
from .host import Host, HostCall
from .optimization import Optimization
from .placement import Placement
from .proofs import Proofs
from .rank_jobs import RankCall, RankReply
from .rank_stats import RankStats
from .validator import CallProof, Validator


class _WorkerGroup(NamedTuple):
    """A model group, with the host's handles on its ranks."""

    workers: list[Worker]
    model_group: ModelGroup


class _DividedCall(NamedTuple):
    """A model call, divided among model groups."""

    call: HostCall
    model_call: ModelCall | None
    parts: list[CallPart]
    proof: CallProof


def start_ranks(host: Host, layout: Layout, connects_all: bool) -> list[Worker]:
    """Start a layout's ranks unless they run, form its groups, and return the workers.

    With `connects_all`, there is also a group of all the ranks.
    """
    workers: list[Worker] = host.pool.start(layout.devices, host.poll)
    groups = [*communication_groups(layout, workers), workers if connects_all else []]
    host.pool.join(workers, groups, host.poll, communication_groups(layout, workers, PIPELINE_AXES))
    return workers


class DistributedExecutor:
    """The `Executor` for two or more ranks, in one placement."""

    def __init__(
        self, host: Host, workers: Sequence[Worker], placement: Placement, proofs: Proofs
    ) -> None:
        self.workers = workers
        self.kernel_speeds: dict[str, str] = {}
        self._host = host
        self._placement = placement
        self._layout = placement.layout
        model_groups = model_groups_of(self._layout, members(workers), *MODEL_PARALLEL)
        self._groups = [
            _WorkerGroup([workers[place] for place in places], model_group)
            for places, model_group in model_groups
        ]
        self._validator = Validator(host, placement, proofs)
        self._rank_stats = RankStats(workers)
        self._runner_stats: defaultdict[str, dict[Worker, Any]] = defaultdict(dict)
        self._notices: dict[Notice, None] = {}  # an ordered set

    @property
    def is_sound(self) -> bool:
        """Whether the latest call gave numbers. What was found with NaN proves nothing."""
        return self._validator.is_sound

    @property
    def has_made_calls(self) -> bool:
        return self._rank_stats.calls > 0

    def execute(
        self,
        calls: Sequence[HostCall],
        model_calls: Sequence[ModelCall | None],
        optimizations: Mapping[str, Optimization],
        syncs_state: bool = True,
    ) -> list[Any]:
        """Make the calls, side by side if there are CFG groups, and return the output of each."""
        if self._layout.cfg > 1:
            return self._round(calls, model_calls, optimizations, syncs_state)
        outputs = []
        for call, model_call in zip(calls, model_calls, strict=True):
            outputs += self._round([call], [model_call], optimizations, syncs_state)
        return outputs

    def on_first_rank(self, call: HostCall) -> Any:
        """Make a call on the first rank alone, without optimizations. It suits a single layer."""
        self.sync_state([call])
        worker = self.workers[0]
        model_group = ModelGroup(self._layout.along(0), members([worker]))
        rank_call = RankCall(call.payload, model_group, call.constraints)
        replies = self._run_jobs({worker: (rank_jobs.evaluate, self._host.key, rank_call)}, [call])
        return self._host.joined(call, [replies[worker].output])

    def sync_state(self, calls: Sequence[HostCall] = ()) -> None:
        """Send the ranks what has changed on the host, and what is new to them in these calls."""
        state_sync = self._host.state_sync
        if not state_sync:
            return
        update = state_sync.update([patch for call in calls for patch in call.patches])
        if update:
            job = (rank_jobs.sync_state, self._host.key, update)
            self._host.call(dict.fromkeys(self.workers, job), calls)
            state_sync.sent(update)

    def stats_of(self, name: str) -> list[Any]:
        """Return the latest stats of an optimization's runner, from each rank that used it."""
        return list(self._runner_stats[name].values())

    def end(self) -> None:
        """Free what the ranks hold for the run. The stats stay."""
        self._host.pool.tell(self.workers, rank_jobs.end, self._host.key)
        self._host.pool.rest()

    def _round(
        self,
        calls: Sequence[HostCall],
        model_calls: Sequence[ModelCall | None],
        optimizations: Mapping[str, Optimization],
        syncs_state: bool,
    ) -> list[Any]:
        """Make calls of different CFG groups at once, and return their outputs."""
        start = time.perf_counter()
        if syncs_state:
            self.sync_state(calls)
        calls = [call._replace(constraints=self._host.constraints(call)) for call in calls]
        divided_calls = []
        for call, model_call in zip(calls, model_calls, strict=True):
            parts = self._divide(call)
            proof = self._validator.proof_for(call, len(parts))
            divided_calls.append(_DividedCall(call, model_call, parts, proof))

        with_runners = {
            name: optimization
            for name, optimization in optimizations.items()
            if optimization.make_runner
        }
        replies = self._run_jobs(self._jobs(divided_calls, with_runners), calls)
        outputs = [self._finish(divided, replies, with_runners) for divided in divided_calls]

        busy_groups = sum(len(divided.parts) for divided in divided_calls)
        self._rank_stats.add_round(replies, busy_groups, time.perf_counter() - start)
        for worker, reply in replies.items():
            self.kernel_speeds |= reply.kernel_speeds
            for name, stats in reply.all_stats.items():
                self._runner_stats[name][worker] = stats
        return outputs

    def _divide(self, call: HostCall) -> list[CallPart]:
        """Share a call's samples among the model groups of its CFG group, by their speeds."""
        groups = self._groups_for(call)
        if len(groups) == 1:
            group = groups[0]
            return [CallPart(group.workers, group.model_group, call.payload, (0, call.samples))]
        speeds = tuple(group.model_group.speed for group in groups)
        parts = []
        for group, span in zip(groups, spans(call.samples, speeds), strict=True):
            start, stop = span
            payload = self._host.cut(call, span)
            share = (stop - start) / call.samples
            parts.append(CallPart(group.workers, group.model_group, payload, span, share))
        return parts

    def _groups_for(self, call: HostCall) -> list[_WorkerGroup]:
        """Return the model groups that get a share of this call."""
        groups = self._groups
        if self._layout.cfg > 1:
            index, count = call.cfg_group
            groups = groups[index * len(groups) // count : (index + 1) * len(groups) // count]

        why_whole = call.constraints.batch or self._host.workload.constraints.batch
        if len(groups) > 1 and why_whole:
            self._notify("batch_not_split", f"{why_whole}, so the batch was not split.")
            groups = groups[:1]
        elif self._layout.data > call.samples:
            self._notify(
                "batch_smaller_than_data",
                f"Some ranks idled, since data is {self._layout.data} and the sampler's batch "
                f"{call.samples}, as for the tiles of an upscaler. Use ulysses in place of data.",
            )
        return groups[: call.samples]

    def _jobs(
        self, divided_calls: Sequence[_DividedCall], optimizations: Mapping[str, Optimization]
    ) -> dict[Worker, Job]:
        """Return the job of each rank that has a part in these calls."""
        numbered = [
            (divided.model_call, divided.parts) for divided in divided_calls if divided.model_call
        ]
        # Each iterator gives one list for each numbered call, with an entry for each part.
        remaining_args = {
            name: iter(optimization.call_args_by_part(numbered))
            for name, optimization in optimizations.items()
        }
        jobs: dict[Worker, Job] = {}
        for divided in divided_calls:
            args_by_part = {}
            if divided.model_call:
                args_by_part = {name: next(args) for name, args in remaining_args.items()}
            fusing = self._pipefusion_args(divided)
            for index, part in enumerate(divided.parts):
                rank_call = RankCall(
                    payload=part.payload,
                    model_group=part.model_group,
                    constraints=divided.call.constraints,
                    call_args={name: args[index] for name, args in args_by_part.items()},
                    fusing=fusing,
                    splitting=divided.proof.splitting,
                )
                jobs |= dict.fromkeys(part.workers, (rank_jobs.evaluate, self._host.key, rank_call))
        return jobs

    def _pipefusion_args(self, divided: _DividedCall) -> PipeFusionCall | None:
        """Return what ranks need to run a call in bands, or None if it must run exactly."""
        model_call = divided.model_call
        if self._layout.bands == 1 or model_call is None:
            return None
        constraints = divided.call.constraints
        if constraints.between_blocks or constraints.tokens or not divided.proof.is_all_by_spec:
            self._notify(
                "patch_prevents_bands",
                "A patch may look at any token, so its calls ran exactly, without bands.",
            )
            return None
        is_warmed_up = model_call.step >= self._placement.warmup_steps
        return PipeFusionCall(model_call.key, model_call.live, is_warmed_up)

    def _run_jobs(
        self, jobs: Mapping[Worker, Job], calls: Sequence[HostCall]
    ) -> dict[Worker, RankReply]:
        return dict(zip(jobs, self._host.call(jobs, calls), strict=True))

    def _finish(
        self,
        divided: _DividedCall,
        all_replies: Mapping[Worker, RankReply],
        optimizations: Mapping[str, Optimization],
    ) -> Any:
        """Validate the replies to one call, and return its whole output."""
        replies = [all_replies[worker] for part in divided.parts for worker in part.workers]
        self._validator.check_replies(divided.proof, divided.call, replies)
        if divided.model_call:
            for name, optimization in optimizations.items():
                optimization.done(divided.model_call, replies[0].all_stats[name])
        outputs = [reply.output for reply in replies if reply.output is not None]
        output = self._host.joined(divided.call, outputs)
        if divided.proof.splitting.probes_batch:
            self._check_batch_split(divided.call, divided.parts[0], output)
        self._rank_stats.add_call(replies[0].in_bands)
        return output

    def _check_batch_split(self, call: HostCall, first_part: CallPart, output: Any) -> None:
        """Run the two samples beside the first cut again, together. They must come out the same."""
        _, cut = first_part.span
        span = (cut - 1, cut + 1)
        splitting = self._validator.proof_for(call, 1).splitting._replace(probes_batch=True)
        rank_call = RankCall(
            self._host.cut(call, span),
            first_part.model_group,
            call.constraints,
            splitting=splitting,
        )
        jobs = dict.fromkeys(first_part.workers, (rank_jobs.rehearse, self._host.key, rank_call))
        replies = self._run_jobs(jobs, [call]).values()
        outputs = [reply.output for reply in replies if reply.output is not None]
        together = self._host.joined(call, outputs) if outputs else []
        self._validator.compare_batch(self._host.samples_of(call, output, span), together)

    def _notify(self, code: str, text: str) -> None:
        self._notices[Notice(code, text)] = None

    def summary(self) -> Report:
        """Return the report on the ranks."""
        layout = self._layout
        figures = {
            "devices": list(layout.devices),
            **layout.degrees,
            "bands": layout.bands,
            **self._rank_stats.counts(),
            "speeds": list(layout.speeds or [1.0] * layout.size()),
            "weight_bytes": self._host.weight_bytes,
            **self._validator.figures(),
            **self._rank_stats.costs(),
        }
        return Report(self._summary_line(), self._summary_notices(), figures)

    def _summary_line(self) -> str:
        transports = {
            self._host.pool.transport([worker.device for worker in group])
            for group in communication_groups(self._layout, self.workers)
        }
        line = str(self._layout)
        if transports:
            line += f" over {' and '.join(sorted(transports))}"
        calls = counted(self._rank_stats.calls, "model call")
        return ", ".join([line, *self._validator.fallback_strategies(), calls])

    def _summary_notices(self) -> list[Notice]:
        layout = self._layout
        notices: list[Notice] = [*self._notices, *self._validator.notices()]
        conditionings = self._host.workload.at_once
        if layout.cfg > 1 and self._rank_stats.most_busy_groups <= layout.data:
            text = (
                "Conditionings never ran side by side (the sampler's cfg is 1, or a patch needs "
                "them in one batch), so some ranks idled. Use ulysses in place of cfg."
            )
            notices.append(Notice("cfg_ranks_idled", text))
        elif self._rank_stats.has_always_idled and conditionings < layout.cfg:
            text = (
                f"Some ranks idled, since cfg is {layout.cfg} and the run has only "
                f"{counted(conditionings, 'conditioning')} at once. Set cfg to {conditionings}."
            )
            notices.append(Notice("cfg_above_conditionings", text))
        if layout.bands > 1 and not self._rank_stats.calls_in_bands and not notices:
            text = "No call ran in bands, since the run ended within warmup_steps."
            notices.append(Notice("bands_need_warmup", text))
        return notices
