"""Gives model calls to the teams of ranks, joins their answers, and keeps the score."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..parallel.group import transport
from ..parallel.layout import SEQUENCE, TEAM, Layout
from ..parallel.mesh import Team, groups_of, teams_of
from ..parallel.pipefusion import Fusing
from ..parallel.rows import spans
from ..workers.pool import Job
from ..workers.wire import CannotSend
from ..workers.worker import members
from .call import ModelCall
from .engine import Reply, evaluate
from .host import Host, HostCall
from .technique import Summary, Technique


class Part(NamedTuple):
    """One team's part of a model call."""

    workers: Sequence[Any]
    team: Team
    payload: Any
    share: float = 1
    """Of the batch."""


class Dispatcher:
    """A *lane* is the teams that work on one conditioning: one for each share of the batch."""

    def __init__(self, host: Host, pool: Any, workers: Sequence[Any], layout: Layout, warmup_steps: int) -> None:
        self._host, self.pool, self.workers, self.layout, self._warmup_steps = host, pool, workers, layout, warmup_steps
        self._teams, self._unsplit = (
            [([workers[at] for at in some], team) for some, team in teams_of(layout, members(workers), *axes)]
            for axes in (TEAM, ("pipeline", "tensor"))
        )
        self.accounts: defaultdict[str, dict[Any, Any]] = defaultdict(dict)
        """The latest of each technique on each rank."""
        self._notices: dict[str, None] = {}
        self._tally, self._overheads, self._seconds, self._most_teams = Counter[str](), list[float](), 0.0, 0
        self._computing, self._memory = dict.fromkeys(workers, 0.0), dict.fromkeys(workers, 0)

    def round(
        self, calls: Sequence[HostCall], numbers: Sequence[ModelCall | None], techniques: Mapping[str, Technique]
    ) -> list[Any]:
        """Makes calls of different lanes side by side, and returns their outputs."""
        start, dealt, jobs = time.perf_counter(), list(map(self._parts, calls)), dict[Any, Job]()
        numbered = [(number, parts) for number, parts in zip(numbers, dealt, strict=True) if number]
        orders = {name: iter(one.orders(numbered)) for name, one in techniques.items() if one.on_rank}
        for call, number, parts in zip(calls, numbers, dealt, strict=True):
            own, fusing = {name: next(some) for name, some in orders.items() if number}, self._fusing(call, number)
            for at, part in enumerate(parts):
                given = {name: some[at] for name, some in own.items()}
                job = evaluate, self._host.key, part.payload, part.team, call.needs, given, fusing
                jobs |= dict.fromkeys(part.workers, job)

        replies, outputs = self._replies(jobs, calls), []
        for call, number, parts in zip(calls, numbers, dealt, strict=True):
            first = replies[parts[0].workers[0]]
            for name in orders if number else ():
                techniques[name].done(number, first.accounts[name])  # type: ignore[arg-type]
            found = [one for part in parts for worker in part.workers if (one := replies[worker].output) is not None]
            outputs.append(self._host.joined(call, found) if self.layout.size() > 1 else found[0])
            self._tally.update(calls=1, calls_in_bands=int(first.in_bands))
        self._most_teams = max(self._most_teams, sum(map(len, dealt)))
        self._score(replies, time.perf_counter() - start)
        return outputs

    def on_first_rank(self, call: HostCall) -> Any:
        """For a call of a single layer."""
        team = Team(self.layout.along(0), members(self.workers[:1]))
        job: Job = evaluate, self._host.key, call.payload, team, call.needs, {}, None
        return self._host.joined(call, [self._replies({self.workers[0]: job}, [call])[self.workers[0]].output])

    def summary(self) -> Summary:
        layout, tally, notices = self.layout, self._tally, list(self._notices)
        if layout.cfg > 1 and self._most_teams <= layout.data:
            notices.append(
                "Conditionings never ran side by side (the sampler's cfg is 1, or a patch needs them in one batch), "
                "so some ranks idled. Use ulysses in place of cfg."
            )
        if layout.bands > 1 and not (tally["calls_in_bands"] or notices):
            notices.append("No call ran in bands, since the run ended within warmup_steps.")
        links = sorted({transport([worker.device for worker in group]) for group in groups_of(layout, self.workers)})
        line = f"{layout} over {' and '.join(links)}" if links else str(layout)
        figures: dict[str, Any] = {"devices": list(layout.devices), **layout.degrees, "bands": layout.bands, **tally}
        figures |= {"speeds": list(layout.speeds or [1.0] * layout.size()), "weight_bytes": self._host.weight_bytes}
        figures |= {"overhead_seconds": statistics.median(self._overheads or [0])}
        figures |= {"compute_seconds": list(self._computing.values()), "memory_bytes": list(self._memory.values())}
        figures |= {"wait_seconds": [max(self._seconds - own, 0.0) for own in self._computing.values()]}
        return f"{line}, {tally['calls']} model calls", notices, figures

    def _parts(self, call: HostCall) -> list[Part]:
        layout, needs, teams, (lane, lanes) = self.layout, call.needs, self._teams, call.lane
        if layout.tensor > 1 and needs.heads:
            raise CannotSend(f"the patch {needs.heads} may need all heads")
        if layout.size(*SEQUENCE) > 1 and needs.tokens:
            self._notices[f"The patch {needs.tokens} may need all tokens at once, so its calls were not split."] = None
            teams = self._unsplit
        if teams[0][1].layout.size("pipeline", *SEQUENCE) > 1 and needs.between_blocks:
            self._notices["A patch runs between blocks, so ranks also exchanged all tokens after each block."] = None
        if layout.cfg > 1:
            teams = teams[lane * len(teams) // lanes : (lane + 1) * len(teams) // lanes]
        if len(teams) > 1 and needs.batch:
            self._notices[f"{needs.batch}, so the batch was not split."] = None
            teams = teams[:1]
        elif layout.data > call.samples:
            self._notices[f"Some ranks idled, since data is {layout.data} and the batch {call.samples}."] = None
        if len(teams := teams[: call.samples]) == 1:
            return [Part(*teams[0], call.payload)]
        cuts = zip(teams, spans(call.samples, tuple(team.speed for _, team in teams)), strict=True)
        return [Part(*team, self._host.cut(call, span), (span[1] - span[0]) / call.samples) for team, span in cuts]

    def _fusing(self, call: HostCall, number: ModelCall | None) -> Fusing | None:
        if self.layout.bands == 1 or number is None:
            return None
        if call.needs.between_blocks or call.needs.tokens:
            self._notices["A patch may look at any token, so its calls ran exactly, without bands."] = None
            return None
        return Fusing(number.key, number.live, number.step >= self._warmup_steps)

    def _replies(self, jobs: Mapping[Any, Job], calls: Sequence[HostCall]) -> dict[Any, Reply]:
        answers = self._host.call(jobs, calls) if self.layout.size() > 1 else self.pool.call(jobs, lambda: None)
        if refusal := next(filter(None, (reply.refusal for reply in answers)), ""):
            raise CannotSend(refusal)
        return dict(zip(jobs, answers, strict=True))

    def _score(self, replies: Mapping[Any, Reply], seconds: float) -> None:
        sent = sum(reply.sent for reply in replies.values())
        self._tally.update(rounds=1, exchanged_bytes=sent, idle_rounds=int(len(replies) < len(self.workers)))
        self._seconds += seconds
        self._overheads.append(seconds - max(reply.seconds for reply in replies.values()))
        for worker, reply in replies.items():
            self._computing[worker] += reply.seconds - reply.waited
            self._memory[worker] = max(self._memory[worker], reply.memory)
            for name, account in reply.accounts.items():
                self.accounts[name][worker] = account
