import json
import math
import random

import pytest
import torch
import torch.nn.functional as F

from blockstride.core.attention.window import Picture
from blockstride.core.base.errors import NotApplicable
from blockstride.core.base.model_call import CallLabel, CallNumbering
from blockstride.core.base.plan_format import SamplingSetup
from blockstride.core.optimizations.fast_attention.cached_attention import CachedAttention
from blockstride.core.optimizations.fast_attention.calibration import AttentionRecorder, Calibration
from blockstride.core.optimizations.fast_attention.inputs import AttentionInputs
from blockstride.core.optimizations.fast_attention.plan import AttentionPlan, built_in_policy
from blockstride.core.optimizations.fast_attention.scheduling import AttentionScheduler
from blockstride.core.optimizations.step_cache.plan import CachePlan

GRID, TEXT = (8, 8), (4, 2)
SIZE = 64 * 2 * 4 * 4


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(
        *(one.transpose(1, 2) for one in (q, k, v)), mask
    ).transpose(1, 2)


def asked(step, side, block=0):
    """Inputs that drift from step to step, faster in later blocks.

    The sides' texts differ in length.
    """
    base, drift, apart = torch.randn(
        3, 3, 1, 68, 2, 4, generator=torch.Generator().manual_seed(block)
    )
    q, k, v = (base + 0.03 * (1 + 3 * block) * step * drift + 0.02 * side * apart)[
        :, :, 4 - TEXT[side] :
    ]
    return AttentionInputs(
        block,
        Picture(GRID, TEXT[side], 64 + TEXT[side]),
        [(0, 64 + TEXT[side])],
        q,
        k,
        v,
        None,
        attend,
    )


def falling(steps):
    return [1 - step / steps for step in range(steps + 1)]


def play(rows, attention, skipped=(), room=1e9):
    sigmas, results = falling(len(rows)), {}
    orders, numbering = AttentionScheduler(rows, 1 / 8, room, 2, True), CallNumbering(sigmas, 2)
    for step, side in (
        (step, side) for step in range(len(rows)) for side in (0, 1) if step not in skipped
    ):
        order = orders.issue(
            numbering.number(CallLabel(sigmas[step], side, None, (side,), GRID)), SIZE, False
        )
        attention.begin(order, 1)
        for block in order.tasks:
            results[step, side, block] = attention(order, asked(step, side, block)).clone()
        assert attention.held <= room
    return results


def by_the_definition(choices, step, side):
    choice, question = choices[step], asked(step, side)
    if choice == "R":
        return by_the_definition(choices, step - 1, side)
    if choice in "SB" and side:
        return by_the_definition(choices, step, 0)
    if choice in "FS":
        return question.full()[:, -64:]
    last = max(at for at in range(step) if choices[at] in "FS")
    then = asked(last, side if choices[last] == "F" else 0)
    return question.windowed(1 / 8)[0] + (then.full()[:, -64:] - then.windowed(1 / 8)[0])


@pytest.mark.parametrize("seed", range(25))
def test_each_choice_gives_what_it_is_defined_to_and_the_text_stays_exact(seed):
    choices = ["S" if seed % 2 else "F", *random.Random(seed).choices("FSWBR", k=7)]
    results = play(choices, CachedAttention())
    assert len(results) == 16
    for (step, side, _), result in results.items():
        torch.testing.assert_close(result[:, -64:], by_the_definition(choices, step, side))
        torch.testing.assert_close(result[:, :-64], asked(step, side).full()[:, :-64])


@pytest.mark.parametrize("choice", "WR")
def test_a_block_whose_full_step_a_cache_skipped_makes_up_for_it(choice):
    results = play(["F", choice, "F", choice, choice], CachedAttention(), skipped={2})
    assert torch.equal(results[3, 0, 0], asked(3, 0).full())
    torch.testing.assert_close(results[4, 0, 0][:, -64:], by_the_definition(f"FFFF{choice}", 4, 0))


def test_under_a_cap_the_blocks_that_save_most_are_kept():
    results = play(["FFF", "WWR", "FWW", "FWF"], CachedAttention(), room=2 * SIZE)
    assert {block for _, _, block in results} == {1}


def test_a_calibration_keeps_its_threshold_and_knows_its_saving():
    recorder, attention = AttentionRecorder(), CachedAttention()
    play(["RRR"] * 8, recorder)
    recorder.rows(SamplingSetup("toy", "euler", falling(8)), 3)
    calibration = Calibration(recorder, 1.5, may_share=True)
    assert calibration.choose(0) == (["FFF"] * 8, 0)
    rows, saving = calibration.choose(0.1)
    results, columns = (
        play(rows, attention),
        ["".join(column) for column in zip(*rows, strict=True)],
    )
    assert columns[0].count("R") > columns[2].count("R") and "S" in columns[2]
    for step, block in ((step, block) for step in range(8) for block in range(3)):
        exact = [asked(step, side, block).full()[:, -64:] for side in (0, 1)]
        errors = [results[step, side, block][:, -64:] - exact[side] for side in (0, 1)]
        weight = 1.5 if rows[step][block] in "SB" else math.sqrt(1.5)
        assert torch.lerp(errors[1], errors[0], weight).norm() < 0.11 * exact[0].norm()
    assert attention.work["saved"] / (24 * (68**2 + 66**2) * 2) == pytest.approx(saving, abs=0.02)
    assert calibration.choose(calibration.threshold_for(0.7))[1] == pytest.approx(0.72, abs=0.021)
    assert not set("SB") & set("".join(Calibration(recorder, 1.5, may_share=False).choose(0.1)[0]))


PLAN = AttentionPlan(
    SamplingSetup("Flux with 2 blocks", "euler", falling(4)),
    (8, 8),
    0.125,
    ("FF", "RW", "WR", "SB"),
)


def test_a_plan_reads_back_also_as_people_type_it():
    typed = (
        PLAN.to_json().replace('"RW"', '" r w "').replace("window", "Window ").replace("\n", "\r\n")
    )
    for text in (PLAN.to_json(), f"\ufeff {typed}"):
        assert AttentionPlan.from_json(text).to_json() == PLAN.to_json()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention": ["FF", "RX", "FF", "FF"]}, "Step 1 of the plan has 'X'"),
        ({"attention": ["FF", "R", "FF", "FF"]}, "Step 1 of the plan has 1 block,"),
        ({"attention": ["FF"]}, "attention for 1 step, and sigmas for 4"),
        ({"attention": [["F"]] * 4}, "a text for each step"),
        ({"window": 0}, "window is 0"),
        ({"window": math.nan}, "not a number"),
        ({"grid": []}, "one to three numbers"),
        ({"version": 3}, "has version 3"),
    ],
)
def test_a_damaged_plan_is_refused_with_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        AttentionPlan.from_json(json.dumps(json.loads(PLAN.to_json()) | change))


def test_a_plan_of_the_other_kind_is_sent_to_its_node():
    with pytest.raises(ValueError, match="Give it to Apply Fast Attention"):
        CachePlan.from_json(PLAN.to_json())
    with pytest.raises(ValueError, match="Give it to Apply Auto Cache"):
        AttentionPlan.from_json(CachePlan(PLAN.setup, (0, 3)).to_json())


def test_a_plan_is_fitted_to_other_steps_by_sigma_and_errs_towards_exactness():
    def fitted(sigmas, model="Flux with 2 blocks"):
        return PLAN.fitted(SamplingSetup(model, "euler", sigmas))[0]

    assert fitted(falling(4)) == list(PLAN.rows)
    assert fitted([1, 0.5, 0]) == ["FF", "WW"]
    assert fitted([1, 0.8, 0.7, 0.5, 0.2, 0.1, 0]) == ["FF", "RW", "RW", "WR", "SB", "SB"]
    assert fitted([0.5, 0.25, 0]) == ["WR", "SB"]
    with pytest.raises(
        NotApplicable, match="it is for Flux with 2 blocks, and this is Flux with 3 blocks"
    ):
        fitted(falling(4), "Flux with 3 blocks")


def test_the_built_in_policy_carries_no_residual_over_a_wide_gap():
    assert [
        row[1] for row in built_in_policy([1, 0.99, 0.98, 0.97, 0.93, 0.7, 0.65, 0.6, 0], 3)
    ] == list("FFWWFFWF")
    assert built_in_policy([1, 0.95, 0.9], 3) == ["FFF", "FWF"]
    assert set(built_in_policy(falling(4), 3)) == {"FFF"}
