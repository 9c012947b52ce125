"""On one device, waiting prompts' texts are encoded while the encoder is loaded."""

import pytest

from blockstride.testbed import queues


def loads_of(queue, workflows, load_seconds):
    queue.server.run(queues.small_card(load_seconds))
    try:
        finished = queue.run(workflows)
    finally:
        result = queue.server.run(queues.small_card(0))
    return finished, result.outputs["RigSmallCard"]["loads"]


def test_the_models_swap_once_for_many_prompts_and_the_pictures_stay(shared_queue):
    texts = ["a house", "a boat", "a boat", "a tree at night", "a ball", "snow"]
    workflows = [queues.encoded_prompt(seed, text).nodes for seed, text in enumerate(texts)]
    switch = {"switch": True, "on_true": ["text", 0], "on_false": ["never", 0]}
    workflows[4] |= {
        "text": {"class_type": "PrimitiveString", "inputs": {"value": "sand"}},
        "never": {"class_type": "PreviewAny", "inputs": {"source": ["text", 0]}},
        "switch": {"class_type": "ComfySwitchNode", "inputs": switch},
    }
    workflows[4]["CLIPTextEncode"]["inputs"]["text"] = ["switch", 0]

    finished, loads = loads_of(shared_queue, workflows, load_seconds=0.3)
    assert len(loads) <= 4  # the first load is not timed if the encoder's loader makes it
    assert "it also served" in finished[0].queue_report["summary"]
    assert finished[4].queue_report["texts_encoded_ahead"]
    assert finished[1].queue_report["texts_encoded_ahead"]
    pixels = [prompt.pixels() for prompt in finished]
    assert pixels == shared_queue.plain(workflows) and len(set(pixels)) == len(texts)


@pytest.mark.parametrize("case", ["fits", "off"])
def test_nothing_is_encoded_ahead_if_both_models_fit_or_it_is_switched_off(shared_queue, case):
    options = {"work_ahead": case != "off"}
    workflows = [queues.encoded_prompt(n, f"{case} {n}", **options).nodes for n in range(3)]
    finished, loads = loads_of(shared_queue, workflows, load_seconds=0.05 if case == "off" else 0)
    assert not any(prompt.queue_report for prompt in finished)
    assert len(loads) == (6 if case == "off" else 0)


@pytest.mark.long
def test_a_worker_is_sent_the_texts_that_were_encoded_ahead(start_queue):
    env = {"BLOCKSTRIDE_STATELESS": "RigEncoder"}
    with start_queue("--reserve-vram", "100000", env=env) as queue:
        queue.run(queue.prompts(2, devices="cpu"))  # the first wait imports the queue's code
        workflows = [
            queues.encoded_prompt(0, "first", "cpu,cpu").nodes,
            queues.encoded_prompt(1, "first", "cpu,cpu", work_ahead=False).nodes,
            queues.encoded_prompt(2, "second", "cpu,cpu").nodes,
        ]
        workflows[0]["Gate"] = queue.prompts(1)[0]["Gate"]
        with queue.held(workflows) as prompt_ids:
            queues.wait_until(lambda: queue.workers() and queue.held_bytes() > 100_000)
        finished = queue.finish(prompt_ids)
        assert finished[2].ran_ahead and finished[2].queue_report["texts_encoded_ahead"]
        assert [prompt.pixels() for prompt in finished] == queue.plain(workflows)
