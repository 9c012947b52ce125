import heapq
import random

import pytest

from blockstride.core.policy import queue
from blockstride.core.policy.queue import Backlog, Grouping, Waiting, choose_grouping, pick_prompt

GB = 2**30
SPLITS_WELL = {2: 1.8, 3: 2.4, 4: 3.0}
FITS_ONLY_ON_TWO = {2: 5.0, 3: 6.0, 4: 7.0}
FOUR_SMALL_CARDS = {"prompts": 20, "cards": 4, "speedups": FITS_ONLY_ON_TWO}


@pytest.mark.parametrize(
    ("facts", "grouping"),
    [
        ({"prompts": 1}, (2, 0)),
        ({"prompts": 20}, (1, 1)),
        ({"prompts": 3}, (2, 0)),
        ({"prompts": 2, "prompt_seconds": 600}, (1, 1)),
        ({"prompts": 2, "prompt_seconds": 600, "needs_trial": True}, (2, 0)),
        ({"prompts": 20, "most_workers": 0}, (2, 0)),
        ({"prompts": 20, "speedups": FITS_ONLY_ON_TWO}, (2, 0)),
        ({"prompts": 20, "cards": 4}, (1, 3)),
        (FOUR_SMALL_CARDS, (2, 1)),
        ({**FOUR_SMALL_CARDS, "workers_can_split": False}, (4, 0)),
        ({"prompts": 4, "prompt_seconds": 2, "speedups": {}}, (2, 0)),
        ({"prompts": 4, "prompt_seconds": 2, "speedups": {}, "waited_seconds": 12}, (1, 1)),
        ({"prompts": 1, "prompt_seconds": 10, "running_group_size": 1}, (1, 0)),
        ({"prompts": 1, "prompt_seconds": 600, "running_group_size": 1}, (2, 0)),
    ],
)  # fmt: skip
def test_the_grouping_follows_time_vram_and_ram(facts, grouping):
    usual = {"cards": 2, "prompt_seconds": 100, "speedups": SPLITS_WELL, "most_workers": 8}
    assert choose_grouping(Backlog(**usual | facts)) == Grouping(*grouping)


def test_a_worker_prefers_a_prompt_whose_models_it_holds_among_those_it_finishes_in_time():
    waiting = [Waiting(1, 1, True), Waiting(1, 1, False), Waiting(1, None), Waiting(1, 1, True)]
    assert pick_prompt(0.5, waiting) == 3
    assert pick_prompt(0.5, waiting[:3]) == 1


def test_a_slow_card_leaves_the_last_prompt_to_the_host():
    assert pick_prompt(0.5, [Waiting(1, 1.2)]) == 0
    assert pick_prompt(0.5, [Waiting(1, 3)]) is None


@pytest.mark.parametrize("seed", range(5))
def test_on_a_mixed_queue_no_card_idles_for_long(seed):
    rng = random.Random(seed)
    seconds = [rng.choice([1, 2, 6]) for _ in range(60)]
    ready = {}
    host_done = 0.0
    position = 0
    events = [(0.0, "host"), (0.0, "worker")]
    while position < len(seconds):
        now, who = heapq.heappop(events)
        if who == "host":
            host_done = max(now, ready[position]) if position in ready else now + seconds[position]
            position += 1
            heapq.heappush(events, (host_done, who))
            continue
        front = range(position, min(position + queue.WINDOW, len(seconds)))
        waiting = [Waiting(0) if n in ready else Waiting(seconds[n], seconds[n]) for n in front]
        index = pick_prompt(host_done - now, waiting)
        if index is not None:
            ready[front[index]] = now + seconds[front[index]]
        heapq.heappush(events, (now + 0.1 if index is None else ready[front[index]], who))
    assert host_done <= sum(seconds) / 2 + 6


def test_results_and_workers_are_bounded_by_free_ram():
    assert queue.room_for_results(free_ram=8 * GB, held_bytes=0) == 2 * GB
    assert queue.room_for_results(free_ram=6 * GB, held_bytes=2 * GB) == 0
    assert [queue.workers_that_fit(free * GB, 12 * GB) for free in (1, 14, 15, 28)] == [0, 0, 1, 2]


@pytest.mark.parametrize(("swap_seconds", "prompts"), [(0, 1), (0.25, 3), (1.05, 11)])
def test_the_first_picture_waits_no_longer_than_the_second_saves(swap_seconds, prompts):
    done = 0
    while queue.may_encode_more(0.1 * done, done, swap_seconds):
        done += 1
    assert done == prompts
