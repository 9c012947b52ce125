import time

import pytest
import torch

from blockstride.core.attention.trial import FASTER, SLOWER, KernelTrial, make_timing_key


def kernel(value, seconds=0.0):
    def attend():
        time.sleep(seconds)
        return torch.full((4,), value)

    return attend


@pytest.mark.parametrize(("own", "usual", "verdict"), [(0, 0.01, FASTER), (0.01, 0, SLOWER)])
def test_the_clock_decides_once_and_the_first_call_already_follows_it(own, usual, verdict):
    trial = KernelTrial(0.1, speeds := {})
    results = [trial.attend("case", kernel(1.01, own), kernel(1.0, usual))[0] for _ in range(2)]
    assert speeds == {"case": verdict}
    assert results == [pytest.approx(1.01 if verdict == FASTER else 1.0)] * 2


def test_a_rehearsal_compares_every_call_and_keeps_the_usual_results():
    trial = KernelTrial(0.1, {"case": FASTER})
    trial.is_rehearsal = True
    assert trial.attend("case", kernel(1.01), kernel(1.0))[0] == 1
    assert not trial.failure
    assert trial.attend("case", kernel(1.2), kernel(1.0))[0] == 1
    trial.is_rehearsal = False
    assert trial.attend("case", kernel(1.01), kernel(1.0))[0] == 1
    assert trial.served == 0


def test_like_sizes_share_a_timing_and_unlike_ones_do_not():
    def case(queries, keys):
        return make_timing_key("a", torch.empty(1, queries, 8), torch.empty(1, keys, 8))

    assert case(4096, 4096) == case(4200, 4200) != case(4096, 77)
