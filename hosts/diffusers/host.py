"""One run of one denoiser: its cache's ledger, its layout, and the dealing of its calls."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...core.attention.orders import NEGATIVE, POSITIVE, FastSettings, Order, Orders
from ...core.attention.plan import policy, shares
from ...core.blocks.family import Misfit
from ...core.cache.ledger import Ledger, Ticket
from ...core.parallel.cards import memory, moved
from ...core.parallel.layout import TEAM, Layout
from ...core.parallel.mesh import PIPELINES, groups_of, teams_of
from ...core.parallel.pipefusion import Fusing, Turns
from ...core.parallel.rows import spans
from ...core.plans import model_name
from ...core.run.engine import votings
from ...core.run.savings import Saved, Summary, of_attention, of_backend, of_compiling
from ...core.workers.peers import Peers
from ...core.workers.wire import CannotSend
from ...core.workers.worker import members
from . import batch
from .attention import serves_a_ring
from .calls import Recipe, begin, end, evaluate
from .clock import Clock
from .placement import Placement, place, width_of
from .ranks import Ranks
from .records import first_tensor, grid_of
from .send_model import Kept, Resident

CACHE, FAST, BACKEND, COMPILE, PARALLEL = "cache", "fast_attention", "backend", "compile", "parallel"
_SIDES = {"cond": POSITIVE, "uncond": NEGATIVE}  # as pipelines name their calls to diffusers' own caches


def name_of(model: nn.Module) -> str:
    """As a plan knows it."""
    return model_name(type(model), model)


class _Later(Tensor):
    """The positive's result, while its call waits for the negative's. Any use of it makes the call at once."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(_Later, lambda later: vars(later)["value"](), (args, kwargs or {}))
        return func(*args, **kwargs)


@dataclass(eq=False)
class _Call:
    kwargs: Mapping[str, Any]
    side: tuple[int, ...]
    ticket: Ticket | None
    order: Order | None
    fusing: Fusing
    output: Any = None


@dataclass
class Wishes:
    recipe: Recipe
    no_record: str
    fast: FastSettings | None
    ranks: Ranks | None
    guided: bool
    """Whether a negative's call may follow a positive's."""
    notices: dict[str, list[str]] = field(default_factory=dict)


class ModelRun:
    def __init__(
        self, model: nn.Module, resident: Resident | None, wishes: Wishes, clock: Clock, kwargs: Mapping[str, Any],
        context: str | None,
    ) -> None:  # fmt: skip
        self._model, self._resident, self._recipe, self._fast = model, resident, wishes.recipe, wishes.fast
        self.notices = {name: list(wishes.notices.get(name, ())) for name in (CACHE, FAST, BACKEND, COMPILE, PARALLEL)}
        recipe, sigmas, self._sides = self._recipe, clock.sigmas, 1 + (wishes.guided and context == "cond")
        self._device, self._grids = first_tensor(kwargs).device, dict[Any, Any]()
        self._width, self._planned, together = width_of(model, recipe.family), 0, False
        self._ledger = self._orders = None
        if cache := recipe.cache:
            follow = bool(recipe.family) or not hasattr(cache, "relax")
            self._ledger = Ledger(cache, sigmas, lambda share: _sigma_at(sigmas, share), self._sides, follow)
        grid = self._grid(kwargs)
        if (fast := self._fast) and recipe.family and grid:
            size = len(recipe.family.blocks(model)), grid
            rows, window, self.notices[FAST] = policy(fast.plan, clock.setup(name_of(model)), *size)
            rows = fast.watcher.rows(clock.setup(name_of(model)), size[0]) if fast.watcher else rows
            self._orders = Orders(rows, window, sigmas, fast.memory_gb * 2**30, self._sides, self._sides > 1)
            self._planned, together = self._orders.needs(self._size(kwargs)), self._sides > 1 and shares(rows)
        elif fast:
            self.notices[FAST].append(f"Blockstride can't find the picture's tokens in {type(model).__name__}.")
        self._turns = Turns(sigmas, wishes.ranks.config.warmup_steps if wishes.ranks else 0)
        self._waiting: _Call | None = None
        self._tally, self._saved, self._weights = Counter[str](), dict[Any, Saved](), list[int]()
        self._placement, self._ranks, self._workers = Placement(Layout(())), wishes.ranks, list[Any]()
        try:
            if wishes.ranks:
                found = place(wishes.ranks, model, recipe, wishes.no_record, kwargs, grid, self._sides, together)
                self._placement, self.notices[PARALLEL] = found
            self._begin()
        except CannotSend as error:
            self._give_up(error)

    def call(self, kwargs: Mapping[str, Any], context: str | None, sigma: float) -> Any:
        side, view = _SIDES.get(context or "", ()), tuple(first_tensor(kwargs).shape)
        view += batch.samples_in(kwargs), str(kwargs.get("skip_layers"))
        ticket, order = self._ledger.issue(context, view, sigma) if self._ledger else None, None
        if self._orders is not None and self._fast:
            in_ram = self._device.type in ("cuda", "xpu") and self._fast.in_ram(
                self._planned, memory(str(self._device))
            )
            order = self._orders.issue(
                side or POSITIVE, context, view, sigma, self._grid(kwargs), self._size(kwargs), in_ram
            )
        call = _Call(kwargs, side, ticket, order, self._turns.issue((context, view), sigma))
        waiting, self._waiting = self._waiting, None
        if waiting and side != NEGATIVE:
            self._make([waiting])
            waiting = None
        if (
            side == POSITIVE
            and self._sides > 1
            and self._placement.layout.cfg > 1
            and kwargs.get("return_dict") is False
        ):
            self._waiting, later = call, torch.empty(0).as_subclass(_Later)
            vars(later)["value"] = partial(self._result, call)
            return (later,)
        self._make([waiting, call] if waiting else [call])
        return call.output

    def close(self) -> None:
        self._waiting = None
        if self._workers:
            self._pool.tell(self._workers, end, self._key)
            self._pool.rest()
        self._workers = []

    def summaries(self) -> dict[str, Summary]:
        recipe, layout, saved = self._recipe, self._placement.layout, list(self._saved.values())
        found: dict[str, Summary] = {CACHE: self._ledger.summary()} if self._ledger and recipe.cache else {}
        if self._orders is not None and saved:
            found[FAST] = of_attention(self._orders, saved, self._planned)
        if recipe.compile and saved:
            found[COMPILE] = of_compiling(recipe.compile, saved)
        if recipe.backend:
            name, gathers = recipe.backend.value, layout.ring > 1 and not serves_a_ring(recipe.backend)
            notice = f"{name} gives no log-sum-exp for ring to merge by, so ranks gathered all keys."
            found[BACKEND] = of_backend(name, saved, f"The backend {name!r} is not installed.", notice * gathers)
        figures: dict[str, Any] = {"reason": self._placement.reason} if self._placement.reason else {}
        found[PARALLEL] = "one process", [], figures | {"devices": []}
        if layout.size() > 1:
            figures |= {"devices": list(layout.devices), **layout.degrees, "bands": layout.bands, **self._tally}
            idle = ["Some ranks idled, since a step has fewer conditionings or samples than cfg and data ask for."]
            line = f"{layout}, {self._tally['calls']} model calls"
            found[PARALLEL] = line, idle * bool(self._tally["idle_rounds"]), figures | {"weight_bytes": self._weights}
        return found

    def _grid(self, kwargs: Mapping[str, Any]) -> Any:
        if (shape := first_tensor(kwargs).shape) not in self._grids:
            self._grids[shape] = grid_of(self._model, kwargs)
        return self._grids[shape]

    def _size(self, kwargs: Mapping[str, Any]) -> int:
        """Of the picture's part of one attention's result. A model may fold its frames into the batch."""
        family, latent = self._recipe.family, first_tensor(kwargs)
        samples = batch.samples_in(kwargs) * (latent.shape[2] if family and family.alternating else 1)
        return int(samples * math.prod(self._grid(kwargs)) * self._width * latent.element_size())

    def _begin(self) -> None:
        layout, ranks, resident = self._placement.layout, self._ranks, self._resident
        if ranks and resident and layout.size() > 1:
            self._pool, self._poll, self._key = ranks.pool, ranks.poll, resident.key
            workers = ranks.pool.start(layout.devices, ranks.poll)
            groups = [*groups_of(layout, workers), workers if self._recipe.cache else []]
            ranks.pool.join(workers, groups, ranks.poll, groups_of(layout, workers, PIPELINES))
            self._weights, self._workers = resident.send(workers, self._placement.shares), workers
            ranks.pool.call(dict.fromkeys(workers, (begin, self._key, self._recipe)), ranks.poll)
        else:
            if resident:
                resident.come_home()
            self._pool, self._poll = Peers(["cpu"]), ranks.poll if ranks else lambda: None
            self._pool.rank.device, self._pool.rank.kept[None] = self._device, Kept(self._model)
            self._key, self._workers, layout = None, self._pool.workers, Layout(("cpu",))  # type: ignore[assignment]
            begin(self._pool.rank, None, self._recipe, self._fast.watcher if self._fast else None, own=True)
        self._teams, self._saved = teams_of(layout, members(self._workers), *TEAM), {}

    def _give_up(self, error: Exception) -> None:
        """One thing at a time: the ranks, then all that needs the blocks."""
        self.close()
        if self._placement.layout.size() > 1 or isinstance(error, CannotSend):
            self._placement = Placement(Layout(()))
            self.notices[PARALLEL].append(f"The model ran in this process, because {error}.")
        elif self._recipe != Recipe(None):
            for name in (CACHE, FAST, BACKEND, COMPILE):
                self.notices[name].append(f"It does not fit this model, because {error}.")
            self._recipe, self._orders = Recipe(None), None
        else:
            raise error
        self._begin()

    def _result(self, call: _Call) -> Any:
        if self._waiting is call:
            self._waiting = None
            self._make([call])
        return call.output[0]

    def _make(self, calls: Sequence[_Call]) -> None:
        while True:
            try:
                return self._round(calls)
            except (CannotSend, Misfit) as error:
                self._give_up(error)
                if len(calls) > 1:
                    self._make(calls[:1])
                    calls = calls[1:]

    def _round(self, calls: Sequence[_Call]) -> None:
        """A side keeps to its half of the teams, where its state is. A batch of both is shared among all."""
        layout, half, dealt = self._placement.layout, len(self._teams) // 2, {}
        for lane, call in enumerate(calls):
            teams = self._teams
            if call.side and self._sides > 1 and layout.cfg > 1:
                teams = teams[:half] if call.side == POSITIVE else teams[half:]
            teams = teams[: (samples := batch.samples_in(call.kwargs))]
            cuts = spans(samples, tuple(team.speed for _, team in teams))
            dealt[lane] = [(*one, span, (span[1] - span[0]) / samples) for one, span in zip(teams, cuts, strict=True)]
        tickets = {lane: call.ticket if self._recipe.cache else None for lane, call in enumerate(calls)}
        voting = votings(tickets, {lane: [(team, part) for _, team, _, part in some] for lane, some in dealt.items()})
        jobs: dict[Any, Any] = {}
        for lane, call in enumerate(calls):
            for (places, team, span, share), own in zip(dealt[lane], voting[lane], strict=True):
                kwargs, fusing = batch.share(call.kwargs, span) if share < 1 else call.kwargs, call.fusing
                job = evaluate, self._key, kwargs, call.order, team, own, fusing if layout.bands > 1 else None
                jobs |= dict.fromkeys((self._workers[at] for at in places), job)
        replies = dict(zip(jobs, self._pool.call(jobs, self._poll, self._device), strict=True))
        for lane, call in enumerate(calls):
            own_replies = [replies[self._workers[at]] for places, *_ in dealt[lane] for at in places]
            call.output = batch.joined([reply.output for reply in own_replies if reply.output is not None])
            if layout.size() > 1:
                call.output = moved(call.output, self._device)
            if call.ticket:
                call.ticket.outcome = own_replies[0].outcome
            self._tally.update(calls=1, calls_in_bands=int(own_replies[0].in_bands))
        self._saved |= {worker: reply.saved for worker, reply in replies.items()}
        sent = sum(reply.sent for reply in replies.values())
        self._tally.update(rounds=1, exchanged_bytes=sent, idle_rounds=int(len(jobs) < len(self._workers)))


def _sigma_at(sigmas: Sequence[float], share: float) -> float:
    """At a share of the run's own steps, a little over so that rounding does not decide."""
    return sigmas[round(share * (len(sigmas) - 1))] * 1.000001
