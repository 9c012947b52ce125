"""Decides how a queue of prompts uses the cards: in which groups, and who takes which prompt.

A *group* is the cards that share one prompt. The host's process has the first group, and runs
prompts in their order. Each other group has a worker, which evaluates a later prompt meanwhile.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..comm.layout import Layout
from ..comm.parallel_config import ParallelConfig
from ..runtime.host import Host
from ..runtime.optimization import PARALLEL
from ..workers import survey
from .cost_model import step_cost
from .layout_search import best_layout
from .planner import RANK_START_SECONDS, Planner

WINDOW = 20
"""Only so many waiting prompts are looked at, so a longer queue costs no more."""
_UNSPLIT_SHARE = 0.1
"""Beside sampling, a prompt takes about this much more for work that is not split."""
_PROCESS_BYTES = 1 << 30
_RESERVED_RAM_BYTES = 2 << 30
_RESULTS_SHARE_OF_RAM = 0.25
_READ_BYTES_PER_SECOND = 1e9
_FASTEST_UPLOAD_BYTES_PER_SECOND = 25e9
_PATIENCE_FACTOR = 2
_PATIENCE_SECONDS = 10


@dataclass(frozen=True)
class SamplingCosts:
    """What the cost model expects of a sampler's run."""

    seconds: float = 0
    """Its time on one card."""
    speedups: Mapping[int, float] = field(default_factory=dict)
    """By the size of a group, how much faster the whole prompt would be. It is 1 if absent."""


def sampling_costs(host: Host, devices: Sequence[str]) -> SamplingCosts:
    """Return the costs of the host's run on these devices. This starts and measures nothing.

    A model that fits only on several cards together gains more than their number.
    """
    workload = host.workload
    planner = Planner(host, ParallelConfig(optional=True), [])
    work = planner.work(planner.expected_strategy, workload.dtype)
    step_seconds = {}
    for size in range(2, len(devices) + 1):
        machine = survey.nominal_machine(devices[:size], workload.dtype, host.memory)
        step_seconds[1] = step_cost(work, machine, Layout((devices[0],))).total_seconds
        best = best_layout(work, machine).layout
        step_seconds[size] = step_cost(work, machine, best).total_seconds

    seconds = step_seconds[1] * workload.setup.steps
    if host.in_the_way(PARALLEL):
        return SamplingCosts(seconds)
    least_card_seconds = min(size * each for size, each in step_seconds.items())
    unsplit_seconds = _UNSPLIT_SHARE * least_card_seconds
    speedups = {
        size: (step_seconds[1] + unsplit_seconds) / (each + unsplit_seconds)
        for size, each in step_seconds.items()
    }
    return SamplingCosts(seconds, speedups)


@dataclass(frozen=True)
class Backlog:
    """The prompts that are running or waiting, and what the machine has for them."""

    cards: int
    prompts: int
    prompt_seconds: float
    """The time of a prompt on one card."""
    speedups: Mapping[int, float]
    most_workers: int
    """How many workers the RAM holds."""
    running_group_size: int | None = None
    """The size of the groups whose workers have been started, if any have."""
    waited_seconds: float = 0
    """How long prompts have lately waited. More will come, so that pays towards a start."""
    needs_trial: bool = False
    """Whether a worker's first prompt only repeats the host's, to be compared with it."""
    workers_can_split: bool = True


class Grouping(NamedTuple):
    """How the cards are divided."""

    size: int
    """The cards in each group."""
    workers: int
    """The groups besides the host's."""


def choose_grouping(backlog: Backlog) -> Grouping:
    """Return the grouping that ends the queue soonest. In a tie, it has the fewest workers."""
    groupings = [Grouping(backlog.cards, workers=0)]
    largest_size = backlog.cards // 2 if backlog.workers_can_split else 1
    for size in range(largest_size, 0, -1):
        workers = min(backlog.cards // size - 1, backlog.most_workers, backlog.prompts - 1)
        has_use = workers > 0 and (size == 1 or backlog.speedups.get(size, 1) > 1)
        if has_use or size == backlog.running_group_size:
            groupings.append(Grouping(size, workers))
    return min(groupings, key=lambda grouping: _seconds_to_finish(backlog, grouping))


def _seconds_to_finish(backlog: Backlog, grouping: Grouping) -> float:
    speedup = backlog.speedups.get(grouping.size, 1)
    seconds = backlog.prompt_seconds / speedup
    host_delay = 0.0
    worker_delay = 0.0
    if backlog.running_group_size is None:
        worker_delay = max(RANK_START_SECONDS - backlog.waited_seconds, 0)
    elif backlog.running_group_size != grouping.size:  # other processes must start
        worker_delay = RANK_START_SECONDS
        host_delay = RANK_START_SECONDS
    if backlog.needs_trial:
        worker_delay += seconds

    # Each prompt goes to the group that would finish it first.
    finishes = [host_delay + seconds] + [worker_delay + seconds] * grouping.workers
    heapq.heapify(finishes)
    last_finish = 0.0
    for _ in range(backlog.prompts):
        last_finish = heapq.heapreplace(finishes, finishes[0] + seconds)
    return last_finish


class Waiting(NamedTuple):
    """A waiting prompt, as an idle worker sees it."""

    host_seconds: float
    """What the host would spend on it at its turn."""
    worker_seconds: float | None = None
    """What this worker would spend on it, or None if it can't take it."""
    holds_models: bool = False
    ready_in: float = 0
    """The seconds until another worker has finished it."""


def pick_prompt(host_busy_seconds: float, waiting: Sequence[Waiting]) -> int | None:
    """Return the index of the prompt that a worker should take, if any.

    That is the first which it would finish before the host gets there, so that the host never
    idles. One whose models it holds goes first. At the end of the queue, it is the one for which
    the host would wait least, provided that waiting is quicker than running it.
    """
    arrival = host_busy_seconds
    timely = []
    delays = {}
    for index, prompt in enumerate(waiting):
        if prompt.worker_seconds is not None:
            delay = prompt.worker_seconds - arrival
            if delay <= 0:
                timely.append(index)
            elif delay < prompt.host_seconds:
                delays[index] = delay
        arrival = max(arrival, prompt.ready_in) + prompt.host_seconds

    if timely:
        return min(timely, key=lambda index: not waiting[index].holds_models)
    return min(delays, key=delays.__getitem__, default=None)


def loading_seconds(model_bytes: float) -> float:
    """Return about how long a worker takes to load models that it does not hold."""
    return model_bytes / _READ_BYTES_PER_SECOND


def patience_seconds(expected_seconds: float) -> float:
    """Return how long the host waits for a worker's prompt, before it runs that itself."""
    return _PATIENCE_FACTOR * expected_seconds + _PATIENCE_SECONDS


def workers_that_fit(free_ram: float, model_bytes: float) -> int:
    """Return how many more workers the RAM holds, even if none shared the models' pages."""
    return max(int((free_ram - _RESERVED_RAM_BYTES) // (_PROCESS_BYTES + model_bytes)), 0)


def has_room_for_models(free_ram: float, model_bytes: float) -> bool:
    """Return whether a running worker may load so many more bytes."""
    return free_ram - model_bytes >= _RESERVED_RAM_BYTES


def room_for_results(free_ram: float, held_bytes: float) -> float:
    """Return the bytes that further results may take, beside those that wait already."""
    return _RESULTS_SHARE_OF_RAM * (free_ram + held_bytes) - held_bytes


def swap_seconds(encoder_seconds: float, encoder_bytes: int, model_bytes: int) -> float:
    """Return how long it takes to load a text encoder and then the model again.

    `encoder_seconds` is what loading the encoder has just taken, which is nothing if its loader
    had put it on the card.
    """
    seconds_per_byte = max(encoder_seconds / encoder_bytes, 1 / _FASTEST_UPLOAD_BYTES_PER_SECOND)
    return seconds_per_byte * (encoder_bytes + model_bytes)


def may_encode_more(spent_seconds: float, prompts_done: int, swap_seconds: float) -> bool:
    """Return whether to encode one more waiting prompt's texts before this picture is sampled.

    The picture may be held up by no more than the next one saves: its own encoding, and a swap of
    the models.
    """
    if not prompts_done:
        return True
    seconds_each = spent_seconds / prompts_done
    return spent_seconds + seconds_each <= seconds_each + swap_seconds
