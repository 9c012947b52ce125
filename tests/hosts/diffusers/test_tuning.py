import json
import logging
import re

import pytest
import torch

import blockstride
from blockstride.core.base.metrics import psnr
from blockstride.testbed.pipelines import MINIATURES

WAN = MINIATURES["wan"]
CALL = {name: value for name, value in WAN.arguments().items() if name != "generator"} | {
    "num_inference_steps": 8
}


def test_the_plan_scores_what_was_reported_and_the_pipeline_is_left_as_it_was(caplog):
    pipe, call = WAN.build(), CALL | {"guidance_scale": 1.0}
    with caplog.at_level(logging.INFO, "blockstride"):
        plan = blockstride.tune_cache(pipe, speedup=2, first_seed=5, seeds=1, **call)
    assert (type(pipe), blockstride.report(pipe)) == (type(WAN.build()), {})
    plain = pipe(**call, generator=torch.Generator().manual_seed(6))[0]
    blockstride.enable_cache(pipe, plan=plan)
    planned, report = (
        pipe(**call, generator=torch.Generator().manual_seed(6))[0],
        blockstride.report(pipe)["cache"],
    )
    assert sorted({*range(8)} - {*report["skipped_steps"]}) == json.loads(plan)["computed"]
    assert (report["speedup"], "by the plan" in report["summary"]) == (2, True)
    assert psnr(planned, plain) == pytest.approx(
        float(re.search(r"2.00x at ([\d.]+) dB", caplog.text)[1]), abs=0.06
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_inference_steps": 3}, "four steps or more"),
        ({"generator": torch.Generator()}, "takes no generator"),
        ({"seeds": 0}, "seeds is 0"),
        ({"speedup": 0.5}, "speedup is 0.5"),
    ],
)
def test_what_cannot_be_tuned_is_refused_and_the_users_cache_stays(changes, message):
    blockstride.enable_cache(pipe := WAN.build(), threshold=9.0)
    with pytest.raises(ValueError, match=message):
        blockstride.tune_cache(pipe, **CALL | changes)
    WAN.run(pipe)
    assert blockstride.report(pipe)["cache"]["skipped_blocks"] > 0
