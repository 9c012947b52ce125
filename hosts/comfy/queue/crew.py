"""Divides the cards among ComfyUI's process and the queue's workers, and starts and ends those."""

import math
import time
from collections.abc import Callable, Sequence

import psutil
import torch
from comfy import model_management

from ....core.comm import cards
from ....core.comm.devices import machine_of
from ....core.comm.parallel_config import ParallelConfig
from ....core.policy import queue as policy
from ....core.workers import settings as operator_settings
from ..ranks import machine, memory_accounting, pool
from ..ranks.memory_proxy import Proxy
from ..ranks.pool import POOL
from .assigning import WorkerProfile
from .board import Board, Prospect, Turn
from .prompts import Settings
from .queue_worker import QueueWorker
from .worker_setup import WorkerSettings

_FAILURES_TO_GIVE_UP = 2
_FAILURE_MEMORY_SECONDS = 600
_FULL_CARD_SECONDS = 30
_CRITICAL_RAM_BYTES = 1 << 30


class Crew:
    """The queue's workers. Every method needs the board's lock."""

    def __init__(self, board: Board, is_paused: Callable[[], bool]) -> None:
        self._board = board
        self._is_paused = is_paused
        self.workers: list[QueueWorker] = []
        self.costs = policy.SamplingCosts()
        """Those of the latest accelerated sampler in ComfyUI's own process."""
        self.waited_seconds = 0.0
        self._failures: list[tuple[float, str]] = []
        """When and why each worker was lost."""
        self._full_cards: dict[str, float] = {}
        """When each card was last found full or unsupported."""

    def cards_for(self, settings: Settings | None) -> list[str]:
        """Return the cards that prompts may be given to, with ComfyUI's own first, or none."""
        if settings is None:
            return []
        own_card = str(model_management.get_torch_device())
        config = ParallelConfig(settings.devices)
        layout, _ = config.fit(pool.gpus(), limit=operator_settings.max_ranks())
        others = [device for device in layout.devices if not machine_of(device)]
        if own_card not in others:
            return []
        others.remove(own_card)
        others = [card for card in others if self._is_usable(card, settings)]
        return [own_card, *others] if others else []

    def why_given_up(self) -> str:
        """Return why no worker is started for now, or ""."""
        now = time.monotonic()
        recent = [why for when, why in self._failures if now - when < _FAILURE_MEMORY_SECONDS]
        return recent[-1] if len(recent) >= _FAILURES_TO_GIVE_UP else ""

    def replan(self) -> None:
        """Choose the groups for the queue as it is now, and start what is missing."""
        self._remove_ended_workers()
        prospects = [prospect for prospect in self._board.prospects() if prospect.plan]
        turn = self._board.turn
        if not turn or not turn.cache.is_readable:
            return
        if self.workers and psutil.virtual_memory().available < _CRITICAL_RAM_BYTES:
            self._failures.append((time.monotonic(), "RAM ran short"))
            self._dismiss_for_good()
        if not turn.has_ended and turn.prompt.node_that_chooses_cards:
            self.dismiss()
            return

        is_lone = not prospects and turn.prompt.id not in self._board.obstacles
        settings = prospects[0].prompt.settings if prospects else turn.prompt.settings
        usable = [] if is_lone else self.cards_for(settings)
        has_jobs = any(worker.job for worker in self.workers)
        if not usable or (self.why_given_up() and not self.workers):
            POOL.kept_devices = POOL.kept_devices if has_jobs else None
            return

        grouping = policy.choose_grouping(self._backlog(turn, prospects, usable))
        if self.workers and grouping.size != len(self.workers[0].profile.group):
            if has_jobs:  # their work would be lost
                return
            if grouping.workers:
                self.dismiss()
                return
        POOL.kept_devices = None if grouping.size == len(usable) else usable[: grouping.size]
        self._start_workers(turn, usable, grouping)

    def dismiss(self) -> None:
        """Have all workers give their cards back. This does not wait."""
        POOL.kept_devices = None
        for worker in self.workers:
            worker.lease.is_recalled = True
        self._board.note_change()

    def _dismiss_for_good(self) -> None:
        self.dismiss()
        for worker in self.workers:
            worker.lease.kill()

    def _remove_ended_workers(self) -> None:
        ended = [worker for worker in self.workers if worker.lease.has_ended.is_set()]
        self.workers = [worker for worker in self.workers if worker not in ended]
        self._failures += [(time.monotonic(), worker.failure) for worker in ended if worker.failure]
        del self._failures[:-_FAILURES_TO_GIVE_UP]
        if ended and not self.workers:
            memory_accounting.reclaim_pinned_budget(POOL.workers)

    def _is_usable(self, card: str, settings: Settings) -> bool:
        if card == "cpu":
            return True
        if time.monotonic() - self._full_cards.get(card, -math.inf) < _FULL_CARD_SECONDS:
            return False
        if _holds_host_models(card):
            return False
        if settings.is_exact:
            return _is_like_own_card(card)
        own_card = model_management.get_torch_device()
        dtypes = (torch.bfloat16, torch.float16)
        return all(
            machine.has_dtype(card, dtype) == machine.has_dtype(own_card, dtype) for dtype in dtypes
        )

    def _backlog(
        self, turn: Turn, prospects: Sequence[Prospect], usable: Sequence[str]
    ) -> policy.Backlog:
        board = self._board
        unassigned = [prospect for prospect in prospects if prospect.prompt.id not in board.jobs]
        in_hand = sum(1 for worker in self.workers if worker.job)
        example = unassigned[0].prompt if unassigned else turn.prompt
        measured = board.host_durations.measured(example)
        elapsed = 0 if turn.has_ended else turn.seconds
        model_bytes = sum(example.model_files.values())
        fitting = policy.workers_that_fit(psutil.virtual_memory().available, model_bytes)
        claims = [prospect.plan.claims for prospect in unassigned if prospect.plan]
        verified = self.workers[0].profile.verified if self.workers else frozenset()
        return policy.Backlog(
            cards=len(usable),
            prompts=1 + in_hand + len(unassigned),
            prompt_seconds=measured or max(elapsed, self.costs.seconds),
            speedups=self.costs.speedups,
            most_workers=len(self.workers) + fitting,
            running_group_size=len(self.workers[0].profile.group) if self.workers else None,
            waited_seconds=self.waited_seconds,
            needs_trial=bool(claims) and all(not needed <= verified for needed in claims),
            workers_can_split=POOL.ranks_see_all_cards(),
        )

    def _start_workers(self, turn: Turn, usable: Sequence[str], grouping: policy.Grouping) -> None:
        if len(self.workers) >= grouping.workers or self.why_given_up():
            return
        free_cards = list(usable[grouping.size :])
        for worker in self.workers:
            for card in worker.profile.group:
                if card in free_cards:
                    free_cards.remove(card)

        processes = len(usable)
        while len(self.workers) < grouping.workers and len(free_cards) >= grouping.size:
            group, free_cards = free_cards[: grouping.size], free_cards[grouping.size :]
            lease = POOL.lease(group[0]) if self._have_room(group) else None
            if lease is None:
                return
            profile = WorkerProfile(group, all(map(_is_like_own_card, group)))
            settings = WorkerSettings.of(turn.cache.execution.executor, group, processes)
            self.workers.append(QueueWorker(self._board, lease, profile, settings, self._is_paused))

    def _have_room(self, group: Sequence[str]) -> bool:
        """Return whether no other program fills these cards. Asking makes a context on each."""
        with_ranks = {worker.device for worker in POOL.workers}
        full = [
            card
            for card in group
            if card not in with_ranks
            and cards.why_unusable(card, math.inf, machine.available_memory)
        ]
        self._full_cards |= dict.fromkeys(full, time.monotonic())
        return not full


def _holds_host_models(card: str) -> bool:
    """Return whether a node has put a model there, other than through our ranks."""
    if card == str(model_management.get_torch_device()):
        return False
    return any(
        str(entry.device) == card and entry.model is not None and not isinstance(entry.model, Proxy)
        for entry in list(model_management.current_loaded_models)
    )


def _is_like_own_card(card: str) -> bool:
    own_card = str(model_management.get_torch_device())
    if "cpu" in (card, own_card):
        return card == own_card
    return bool(cards.properties(card).name == cards.properties(own_card).name)
