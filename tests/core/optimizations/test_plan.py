import json

import pytest

from blockstride.core.base.errors import NotApplicable
from blockstride.core.base.plan_format import MAX_CHARACTERS, SamplingSetup
from blockstride.core.optimizations.step_cache.plan import CachePlan

# Users keep files like this one, so it must always open.
VERSION_1 = """{
  "format": "blockstride-plan",
  "version": 1,
  "model": "Flux with 57 blocks",
  "sampler": "euler",
  "sigmas": [1.0, 0.9, 0.7, 0.4, 0.2],
  "computed": [0, 2, 3]
}
"""
PLAN = CachePlan(
    SamplingSetup("Flux with 57 blocks", "euler", (1.0, 0.9, 0.7, 0.4, 0.2)), (0, 2, 3)
)


def changed(**fields):
    return json.dumps(json.loads(VERSION_1) | fields)


def test_version_1_is_read_and_version_2_is_written():
    assert CachePlan.from_json(VERSION_1) == PLAN
    assert PLAN.to_json() == VERSION_1.replace('"version": 1', '"version": 2')


def test_a_plan_that_skips_the_last_step_reads_back():
    plan = CachePlan(PLAN.setup, (0, 2))
    assert json.loads(plan.to_json()) == json.loads(changed(version=2, computed=[0, 2]))
    assert CachePlan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VERSION_1.replace("\n", "\r\n"),
        VERSION_1.replace(" ", "\xa0"),
        VERSION_1.replace("\n", " "),
        f"```json\r\n{VERSION_1}```\n",
        f" ```json {VERSION_1} ``` ".replace("\n", " "),
        f"`{VERSION_1}`",
        VERSION_1.replace('"sampler": "euler"', '" Sampler": "Euler "'),
        changed(note="for portraits", version=1.0, computed=[0.0, 2, 3]),
    ],
)
def test_a_plan_reads_the_same_as_people_save_and_paste_it(text):
    assert CachePlan.from_json(text) == PLAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1[:80], "not valid JSON: .*line 4"),
        ("[]", "not a plan"),
        ("[" * 100_000, "nested too deeply"),
        (" " * MAX_CHARACTERS + VERSION_1, "longer than 1,000,000"),
        (changed(version=3), "version 3.*Update"),
        (changed(model=None), '"model" must be a text'),
        (changed(sigmas=[1, float("nan"), 0]), "NaN, which is not a number"),
        (changed(sigmas=[1, 1, 0.5, 0.2, 0]), "must fall"),
        (changed(computed=[0, True, 3]), "true, which is not a whole number"),
        (changed(computed=[0, 4]), "rise from 0 to at most 3"),
        (changed(computed=[]), "rise from 0 to at most 3"),
        (VERSION_1.replace("{", '{"computed": [0, 3],'), "'computed' twice"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_plan_is_refused_with_its_cause(text, message):
    with pytest.raises(ValueError, match=message):
        CachePlan.from_json(text)


@pytest.mark.parametrize("sigmas", [[0.2, 0.1, 0.05, 0.0], [14.6, 7.0, 3.0, 0.2], [0.2, 0.5, 1.0]])
def test_a_plan_says_nothing_about_sigmas_outside_its_own(sigmas):
    with pytest.raises(NotApplicable, match=r"fall from 1 to 0\.2"):
        PLAN.pace(SamplingSetup("Flux with 57 blocks", "euler", sigmas))
