import pytest

from blockstride.testbed import queues


@pytest.mark.long
def test_with_four_devices_and_a_model_that_needs_two_each_pair_takes_a_prompt(start_queue):
    with start_queue(env={"HABITS_SMALL_CARDS": "1"}) as queue:
        workflows = queue.prompts(24, pause=2.0, devices="cpu,cpu,cpu,cpu")
        # The first prompt only keeps ComfyUI until the others are queued.
        with queue.held([*queue.prompts(1, devices=None), *workflows]) as prompt_ids:
            pass
        finished = [queues.finished(queue.server, prompt_id) for prompt_id in prompt_ids[1:]]
        devices = {True: [], False: []}
        for prompt in finished:
            (report,) = prompt.entry["outputs"][queues.ACCELERATE]["blockstride"]
            devices[prompt.ran_ahead].append(len(report["devices"]))
        assert set(devices[True]) == {2} and 2 in devices[False]

        for workflow in workflows:
            workflow[queues.ACCELERATE]["inputs"]["devices"] = "cpu"
            workflow["Gate"]["inputs"]["seconds"] = 0.0
        for prompt, plain in zip(finished, queue.plain(workflows), strict=True):
            assert max(abs(a - b) for a, b in zip(prompt.pixels(), plain, strict=True)) <= 1
