"""One sampling run of one model."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from ..blocks.family import Misfit
from ..parallel.cards import wait_for
from ..parallel.layout import TEAM, Layout, ParallelConfig
from ..parallel.mesh import PIPELINES, groups_of
from ..plans import Unsuited
from ..split.verdicts import NO_RECORD
from ..workers.peers import Peers
from ..workers.pool import MisfitOnRanks, NoCollectives
from ..workers.wire import CannotSend
from . import engine, gains
from .call import Numbering
from .dispatch import Dispatcher
from .goal import ACCELERATE, FAST, Chosen, Goal, choose
from .host import Host, HostCall
from .placement import Placement, place
from .proofs import Again, Proofs
from .technique import PARALLEL, Offer, Predict, Summary, Technique, Wish

SETBACKS = CannotSend, Misfit
"""What `give_up` takes."""
_HERE = Layout(("cpu",))
T = TypeVar("T")


class Run:
    def __init__(
        self, host: Host, wishes: Iterable[Wish], config: ParallelConfig | None, goal: Goal | None = None,
        taken: Mapping[str, str] = {},
    ) -> None:  # fmt: skip
        """A `goal` adds its own choices, but for the subjects that others have `taken`."""
        self.goal, self.left_to_others, self.stopwatch = goal, dict(taken), gains.Stopwatch(time.perf_counter())
        self.chosen = (
            choose(goal, host.workload, taken, goal.quality == FAST and host.faster_kernel()) if goal else Chosen()
        )
        config = config or (goal.for_ranks if goal and PARALLEL not in taken else None)
        self.host, self._config = host, config
        self._wishes, self._unused = {wish.kind.name: wish for wish in (*self.chosen.wishes, *wishes)}, dict[str, str]()
        self._dispatcher: Dispatcher | None = None
        self.placement, self._filled = Placement(_HERE), set[Hashable]()
        self._begun, self._proofs = False, Proofs(host, not config or config.records)
        self.restart()
        self._place()

    def restart(self) -> None:
        """With nothing remembered of the calls so far."""
        load, self._spilled = self.host.workload, 0
        self.stopwatch.restart()
        self.numbering = Numbering(load.setup.sigmas, max(load.conditionings, 1), load.room)
        self.techniques: dict[str, Technique] = {}
        self.start(name for name in self._wishes if name not in self._unused)

    def start(self, names: Iterable[str]) -> None:
        """Makes these techniques anew, for the workload as it is now."""
        for name in list(names):
            try:
                self.techniques[name] = self._wishes[name].kind(self._wishes[name].settings, self.host.workload)
            except Unsuited as reason:
                self._unused[name] = str(reason)
                self.techniques.pop(name, None)

    @property
    def offers(self) -> list[Offer]:
        return [technique.offer for technique in self.techniques.values()]

    def predict(self, x: Tensor, sigma: float, regime: Hashable, model: Predict) -> Tensor:
        for technique in self.techniques.values():
            model = partial(technique.predict, regime=regime, model=model)
        return model(x, sigma)

    def begin(self) -> Dispatcher:
        """Has the model and the techniques ready where they will run, unless they are."""
        if self._dispatcher and self._begun:
            return self._dispatcher
        host, layout = self.host, self.placement.layout
        inner_last = sorted(self.techniques.values(), key=lambda technique: technique.on_blocks)
        makers = {technique.name: technique.on_rank for technique in inner_last if technique.on_rank}
        job = partial(engine.begin, key=host.key, family=host.workload.family, makers=makers)
        if layout.size() == 1:
            alone = Peers.alone(host.workload.device)
            self._dispatcher, self._begun = Dispatcher(host, alone, alone.workers, Placement(_HERE), self._proofs), True
            job(alone.rank, lambda rank: host.at_home())
            return self._dispatcher
        start, workers = time.perf_counter(), host.pool.start(layout.devices, host.poll)
        groups = [*groups_of(layout, workers), workers if any(offer.votes for offer in self.offers) else []]
        host.pool.join(workers, groups, host.poll, groups_of(layout, workers, PIPELINES))
        self.stopwatch.ranks_start += time.perf_counter() - start
        if not (self._dispatcher and self._dispatcher.workers == workers):
            self._dispatcher = Dispatcher(host, host.pool, workers, self.placement, self._proofs)
        self._begun = True
        host.send(workers, self.placement, job)
        return self._dispatcher

    def update(self) -> None:
        """Brings the ranks up to date now, for a call that will be made later with `updates` off."""
        self._patiently(lambda: self._current().update(()))

    def has_changes(self) -> bool:
        """Whether the host's model is no longer what the ranks have."""
        on_ranks = self._begun and self.placement.layout.size() > 1
        return on_ranks and (self.host.has_other_weights() or bool(self.host.mirror and self.host.mirror.has_changes()))

    def call(self, calls: Sequence[HostCall], updates: bool = True) -> list[Any]:
        """Makes the calls, side by side if they have lanes, and returns their outputs."""
        numbers = [call.label and self.numbering.number(call.label) for call in calls]
        self._spilled += sum(number.spills for number in numbers if number)

        def rounds() -> list[Any]:
            fresh = updates or not self._begun
            dispatcher = self._current() if fresh else self.begin()
            for call in calls:
                place = call.store, call.lane if dispatcher.layout.cfg > 1 else None
                if call.filling and place not in self._filled:
                    dispatcher.round([call.filling._replace(lane=call.lane)], [None], self.techniques, fresh)
                self._filled.add(place)
            width = len(calls) if dispatcher.layout.cfg > 1 else 1
            waves = [slice(at, at + width) for at in range(0, len(calls), width)]
            return [one for at in waves for one in dispatcher.round(calls[at], numbers[at], self.techniques, fresh)]

        if not (self.goal and numbers[0]):
            return self._patiently(rounds)
        self._patiently(self.begin)
        start, outputs = self._now(), self._patiently(rounds)
        self.stopwatch.note(numbers[0].turn, numbers[0].step, start, self._now())
        return outputs

    def _now(self) -> float:
        wait_for(self.host.workload.device)
        return time.perf_counter()

    def _current(self) -> Dispatcher:
        if self._begun and self.placement.layout.size() > 1 and self.host.has_other_weights():
            self.end()
            self._proofs.model_has_changed()
        return self.begin()

    def _patiently(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except SETBACKS as error:
                if self.host.restarts:
                    raise
                self.give_up(error)

    def give_up(self, error: Exception) -> None:
        """Only what is to blame goes: the exchange, the record, the techniques that hook the blocks, or the ranks."""
        self.end()
        layout, load, misfit = self.placement.layout, self.host.workload, isinstance(error, Misfit | MisfitOnRanks)
        hooking = [name for name, technique in self.techniques.items() if technique.on_blocks]
        if isinstance(error, Again) or (isinstance(error, NoCollectives) and layout.size(*TEAM) > 1):
            self._place()
        elif misfit and load.family and layout.size(*TEAM) > 1:
            self._proofs.add(None, {NO_RECORD: str(error)})
            self._place()
        elif misfit and load.has_cp_plan and layout.size(*TEAM) > 1:
            load.has_cp_plan, load.no_record = False, f"The plan does not fit {type(load.model).__name__} ({error})"
            self._place()
        elif misfit and hooking:
            self._unused |= dict.fromkeys(hooking, f"It does not fit this model, because {error}.")
            self.techniques = {name: one for name, one in self.techniques.items() if name not in hooking}
        elif layout.size() > 1:
            notice = f"The model ran in ComfyUI's own process, because {self.host.blame(error)}."
            self.placement = Placement(_HERE, [*self.placement.notices, notice])
        else:
            raise error
        self._dispatcher = None

    def summary(self, name: str) -> Summary:
        """Of a technique that was wished for, or of the ranks. It may be asked for at any time before `close`."""
        dispatcher, placement = self._dispatcher, self.placement
        if name == ACCELERATE:
            return gains.summary(self)
        if name == PARALLEL:
            on_ranks = (
                dispatcher and dispatcher.layout.size() > 1 and dispatcher.tally["calls"] and dispatcher.summary()
            )
            idle = ["No model call reached the ranks."] * (placement.layout.size() > 1)
            line, notices, figures = on_ranks or ("one process", idle, {"devices": []})
            reason = {"reason": placement.reason} if placement.reason else {}
            return line, [*placement.notices, *notices], figures | reason
        if name in self._unused:
            return self._wishes[name].kind.unused, [self._unused[name]], {}
        technique, accounts = self.techniques[name], list(dispatcher.accounts[name].values()) if dispatcher else []
        line, notices, figures = technique.summary(placement.layout, accounts)
        spilled = {"spilled_calls": self._spilled} if technique.offer.memory else {}
        return line, notices, figures | {"most_gain": technique.offer.gain, **spilled}

    def end(self) -> None:
        """Frees what the ranks hold for the run."""
        if self._dispatcher and self._begun:
            self._dispatcher.pool.tell(self._dispatcher.workers, engine.end, self.host.key)
            self._dispatcher.pool.rest()
        self._begun, self._filled = False, set()

    def close(self) -> None:
        """Whatever still refers to the run, as a traceback may, no longer keeps its tensors."""
        self.end()
        if self._dispatcher and self._dispatcher.is_sound:
            self._proofs.save()
        self.techniques, self._dispatcher = {}, None

    def _place(self) -> None:
        if self._config and len(self.host.fit(self._config)[0].devices) > 1:
            family = self.host.workload.family
            self._proofs.apply()
            if family and not self.host.workload.family:
                self.start([name for name in self.techniques if self.techniques[name].on_blocks])
        if self._config:
            start, self.placement = time.perf_counter(), place(self._config, self.host, self.offers, self._proofs)
            self.stopwatch.ranks_start += (time.perf_counter() - start) * bool(self.placement.reason)
