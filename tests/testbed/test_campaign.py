import pytest

from blockstride.testbed import campaign, queue_campaign

pytestmark = pytest.mark.linux


@pytest.mark.long
def test_a_short_campaign_meets_every_kind_of_fault_and_every_phase(tmp_path):
    found = campaign.run(tmp_path, prompts=16, faults=5, seed=1)
    assert (found["pictures"], found["cancels"]) == (9, 2)
    assert found["processes"] > 2


@pytest.mark.long
def test_queues_survive_every_kind_of_fault_in_a_worker_and_a_user_who_meddles(tmp_path):
    figures = queue_campaign.run(tmp_path, faults=5, seed=1)
    assert 0 < figures["of which ran ahead"] < figures["queue pictures"]
