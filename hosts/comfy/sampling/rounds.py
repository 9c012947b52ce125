"""Deals the model calls of one round to the ranks, and joins their answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ....core.cache.ledger import Ticket
from ....core.parallel import batch
from ....core.parallel.layout import SEQUENCE, TEAM, Layout
from ....core.parallel.mesh import Team, teams_of
from ....core.parallel.pipefusion import Fusing, Turns
from ....core.parallel.rows import spans
from ....core.run.engine import votings
from ....core.workers.pool import Job
from ....core.workers.wire import CannotSend
from ....core.workers.worker import Worker, members
from ..models import patches
from ..ranks.model_jobs import Hooks
from .cache_run import TICKET
from .calls import evaluate
from .stand_in import Invocation


@dataclass(frozen=True)
class Dealt:
    """One team's part of a model call."""

    workers: Sequence[Worker]
    team: Team
    call: Invocation
    share: float = 1
    """Of the batch."""


def _latent(call: Invocation) -> Tensor:
    return next(leaf for leaf in tree_leaves((call.args, call.kwargs)) if isinstance(leaf, Tensor))


class Dealer:
    """A *lane* is the teams that work on one conditioning: one for each share of the batch."""

    def __init__(self, layout: Layout, workers: Sequence[Worker], model: nn.Module, turns: Turns) -> None:
        self._layout, self._model, self._turns = layout, model, turns
        self.notices: dict[str, None] = {}

        def teams(*axes: str) -> list[tuple[Sequence[Worker], Team]]:
            return [([workers[at] for at in some], team) for some, team in teams_of(layout, members(workers), *axes)]

        self._teams, self._unsplit = teams(*TEAM), teams("pipeline", "tensor")

    def jobs(
        self, calls: Mapping[int, tuple[Invocation, Hooks | None]]
    ) -> tuple[dict[Worker, Job], dict[int, list[Dealt]]]:
        options = {lane: call.kwargs["transformer_options"] for lane, (call, _) in calls.items()}
        tickets: dict[int, Ticket | None] = {lane: options[lane].get(TICKET) for lane in calls}
        dealt = {lane: self._deal(lane, call) for lane, (call, _) in calls.items()}
        voting = votings(tickets, {lane: [(part.team, part.share) for part in parts] for lane, parts in dealt.items()})
        jobs: dict[Worker, Job] = {}
        for lane, (_, hooks) in calls.items():
            fusing = self._fusing(options[lane], dealt[lane])
            for part, own in zip(dealt[lane], voting[lane], strict=True):
                jobs |= dict.fromkeys(part.workers, (evaluate, part.call, hooks, part.team, own, fusing))
        return jobs, dealt

    def _deal(self, lane: int, call: Invocation) -> list[Dealt]:
        options, data = patches.for_ranks(call.kwargs["transformer_options"]), self._layout.data
        options.pop(TICKET, None)
        teams = self._teams
        if self._layout.tensor > 1 and (names := patches.in_blocks(options)):
            raise CannotSend(f"the patch {names[0].partition('.')[0]} may need all heads")
        if self._layout.size(*SEQUENCE) > 1 and (names := patches.need_all_tokens(options)):
            self.notices[f"The patch {names[0]} may need all tokens at once, so its calls were not split."] = None
            teams = self._unsplit
        if teams[0][1].layout.size("pipeline", *SEQUENCE) > 1 and patches.between_blocks(options):
            self.notices["A patch runs between blocks, so ranks also exchanged all tokens after each block."] = None
        teams, chunks = teams[lane * data : (lane + 1) * data], len(options.get("cond_or_uncond", [0]))
        samples = _latent(call).shape[0] // chunks
        if data > 1 and (why := patches.need_whole_batch(self._model, options)):
            self.notices[f"{why}, so the batch was not split."] = None
            teams = teams[:1]
        elif data > samples:
            self.notices[f"data is {data} and the batch {samples}, so some ranks idled."] = None
            teams = teams[:samples]
        if len(teams) == 1:
            return [Dealt(*teams[0], replace(call, kwargs=call.kwargs | {"transformer_options": options}))]

        found, rest = [], {name: value for name, value in call.kwargs.items() if name != "transformer_options"}
        for team, span in zip(teams, spans(samples, tuple(one.speed for _, one in teams)), strict=True):
            args, kwargs = batch.share((call.args, rest), samples, chunks, span)
            kwargs["transformer_options"] = options | batch.share({"sigmas": options["sigmas"]}, samples, 1, span)
            found.append(Dealt(*team, Invocation(call.method, args, kwargs), (span[1] - span[0]) / samples))
        return found

    def _fusing(self, options: patches.Options, parts: Sequence[Dealt]) -> Fusing | None:
        if self._layout.bands == 1:
            return None
        if patches.between_blocks(options) or patches.need_all_tokens(options):
            self.notices["A patch may look at any token, so its calls ran exactly, without bands."] = None
            return None
        shape = _latent(parts[0].call).shape
        return self._turns.issue(patches.identity(options, shape), float(options["sigmas"].flatten()[0]))
