import random

import pytest
import torch

from blockstride.core.base.model_call import CallLabel, CallNumbering

SIGMAS = [1.0, 0.75, 0.5, 0.25, 0.0]
HEUN = [1.0, 0.75, 0.75, 0.5, 0.5, 0.25, 0.25]


@pytest.mark.parametrize("tiles", [1, 3])
def test_heuns_second_prediction_continues_the_first_and_tiles_stay_apart(tiles):
    numbering, latents = (
        CallNumbering(SIGMAS),
        torch.randn(tiles, 64, generator=torch.Generator().manual_seed(0)),
    )
    calls = []
    for sigma in HEUN:
        for latent in latents:
            numbering.begin_prediction(sigma, latent * sigma)  # late in a run, tiles may look alike
            calls.append(numbering.number(CallLabel(sigma)))
    keys = [call.key for call in calls]
    assert len(set(keys)) == tiles
    assert keys == keys[:tiles] * len(HEUN)
    assert [call.evaluation for call in calls[::tiles]] == [1, 2, 3, 4, 5, 6, 7]
    assert [call.step for call in calls[::tiles]] == [0, 1, 1, 2, 2, 3, 3]


def test_a_prediction_that_calls_no_model_is_no_turn_so_nothing_is_dropped():
    numbering = CallNumbering(SIGMAS)
    first = numbering.number(CallLabel(1.0, "positive"))
    for sigma in SIGMAS[1:-1]:
        numbering.begin_prediction(sigma, torch.ones(1))
    assert first.key in numbering.number(CallLabel(0.25, "negative")).live


def test_what_has_idled_for_three_turns_is_dropped():
    numbering = CallNumbering(SIGMAS)
    gone = numbering.number(CallLabel(1.0, "early")).key
    assert [gone in numbering.number(CallLabel(sigma, "late")).live for sigma in SIGMAS[1:4]] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("seed", range(30))
def test_the_device_never_holds_more_than_its_room_and_moving_windows_never_spill(seed):
    rng, numbering, sizes, spilled = (
        random.Random(seed),
        CallNumbering(SIGMAS, 2, room=6),
        {},
        set(),
    )
    extra = seed % 2
    for evaluation in range(12):
        windows = [
            CallLabel(1 - evaluation / 12, side, at, size=1, moves=True)
            for at in rng.sample(range(8), 3)
            for side in "pn"
        ]
        for label in [*windows, *[CallLabel(1 - evaluation / 12, "perturbed", size=1)] * extra]:
            call = numbering.number(label)
            sizes[call.key] = label.size * (not call.spills)
            spilled |= {label.conditioning} if call.spills else set()
            assert sum(sizes[key] for key in call.live) <= 6
    assert spilled == ({"perturbed"} if extra else set())
