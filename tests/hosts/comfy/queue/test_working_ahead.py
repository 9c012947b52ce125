"""A queue on two devices gives what it gives on one, in a real ComfyUI with a real worker."""

import asyncio
import json
import time
from pathlib import Path

import aiohttp
import numpy as np
import pytest
from PIL import Image

from blockstride.dev import ROOT
from blockstride.hosts.comfy.baking import int8
from blockstride.testbed import queues
from blockstride.testbed.queues import ACCELERATE, wait_until

LONG = {"steps": 5000}


def test_files_order_metadata_and_history_are_those_of_the_plain_queue(queue):
    workflows = queue.prompts(6)
    with queue.held(workflows) as prompt_ids:
        queue.wait_for_results()
    finished = queue.finish(prompt_ids)

    assert sum(prompt.ran_ahead for prompt in finished) >= 4
    assert [prompt.pixels() for prompt in finished] == queue.plain(workflows)
    numbers = [int(prompt.files[0].split("_")[1]) for prompt in finished]
    assert numbers == list(range(numbers[0], numbers[0] + 6))
    for workflow, prompt in zip(workflows, finished, strict=True):
        assert json.loads(prompt.images()[0].info["prompt"]) == workflow
        assert prompt.entry["outputs"].keys() == prompt.entry["meta"].keys()
        assert prompt.entry["outputs"].keys() == {ACCELERATE, "SaveImage"}
        assert not {"KSampler", "VAEDecode"} & set(prompt.events["execution_cached"]["nodes"])
    assert "while the prompt before it ran" in finished[-1].queue_report["summary"]
    assert finished[-1].queue_report["prompts"] == 6
    assert queue.held_bytes() == 0


def test_a_prompt_whose_end_was_changed_finds_its_sampler_cached(queue):
    workflows = queue.prompts(3)
    with queue.held(workflows) as prompt_ids:
        queue.wait_for_results()
    assert queue.finish(prompt_ids)[-1].ran_ahead
    again = workflows[-1]
    again["again"] = {"class_type": "SaveLatent", "inputs": {"samples": ["KSampler", 0]}}
    again["again"]["inputs"]["filename_prefix"] = "latent"
    (prompt,) = queue.run([again])
    assert "KSampler" in prompt.events["execution_cached"]["nodes"]


def test_prompts_may_differ_in_anything_and_some_may_stay_out(queue):
    def upscale(graph, picture):
        return graph.add("ImageScaleBy", image=picture, upscale_method="bicubic", scale_by=2.0)

    workflows = [
        *queue.prompts(1),
        *queue.prompts(1, work_ahead=False),
        *queue.prompts(1, text="a blue boat on water at night", batch=2),
        *queue.prompts(1, steps=12, quality="fast", on_picture=upscale),
        *queue.prompts(1, devices="cpu"),
    ]
    with queue.held(workflows) as prompt_ids:
        queue.wait_for_results()
    finished = queue.finish(prompt_ids)
    assert [prompt.ran_ahead for prompt in finished] == [False, False, True, True, False]
    assert [prompt.pixels() for prompt in finished] == queue.plain(workflows)


def test_an_input_file_that_changes_before_the_turn_is_read_anew(queue):
    path = queue.server.base / "input" / "mask.png"

    def write(level):
        Image.fromarray(np.full((128, 128, 3), level, np.uint8)).save(path)

    def blend(graph, picture):
        loaded = graph.add("LoadImage", image="mask.png")
        inputs = {"blend_factor": 0.5, "blend_mode": "normal"}
        return graph.add("ImageBlend", image1=picture, image2=loaded, **inputs)

    write(0)
    workflows = queue.prompts(4, on_picture=blend)
    with queue.held(workflows) as prompt_ids:
        queue.wait_for_results()
        write(255)
    finished = queue.finish(prompt_ids)
    assert "Load Image" in finished[-1].queue_report["summary"]
    assert [prompt.pixels() for prompt in finished[1:]] == queue.plain(workflows[1:])


@pytest.mark.parametrize("action", ["delete", "clear", "unload"])
def test_a_worker_stops_within_two_seconds_when_its_prompt_is_gone(queue, action):
    with queue.held([*queue.prompts(2, work_ahead=False), *queue.prompts(1, **LONG)]) as prompt_ids:
        wait_until(lambda: queue.workers()[0].get("progress"))
        processes = queue.processes()
        start = time.monotonic()
        route, body = {
            "delete": ("/queue", {"delete": prompt_ids[2:]}),
            "clear": ("/queue", {"clear": True}),
            "unload": ("/free", {"unload_models": True}),
        }[action]
        queue.server.get(route, body)
        wait_until(lambda: queue.states() == ["idle"], pause=0.02)
        assert time.monotonic() - start < 2
        queue.server.get("/queue", {"clear": True})
    queue.finish(prompt_ids[:1])
    assert queue.processes() == processes and queue.held_bytes() == 0


def test_a_cancel_ends_the_wait_for_a_worker_and_spares_the_other_prompts(queue):
    workflows = [*queue.prompts(2, work_ahead=False), *queue.prompts(1, **LONG), *queue.prompts(1)]
    with queue.held(workflows) as prompt_ids:
        wait_until(lambda: queue.workers()[0].get("prompt_id") == prompt_ids[2])
    queue.finish(prompt_ids[:2])
    time.sleep(0.3)
    asked = time.time()
    queue.server.get("/interrupt", {"prompt_id": prompt_ids[2]})
    cancelled, last = queue.finish(prompt_ids[2:])
    assert cancelled.events["execution_interrupted"]["timestamp"] / 1000 - asked < 2
    assert "execution_success" in last.events
    wait_until(lambda: queue.states() == ["idle"], seconds=2)


def test_a_prompt_put_at_the_front_runs_next(queue):
    with queue.held(queue.prompts(4)) as prompt_ids:
        queue.wait_for_results()
        answer = queue.server.get("/prompt", {"prompt": queue.prompts(1)[0], "front": True})
    prompt_ids.insert(1, json.loads(answer)["prompt_id"])
    finished = queue.finish(prompt_ids)
    assert [prompt.files for prompt in finished] == sorted(prompt.files for prompt in finished)
    assert finished[-1].ran_ahead


def test_a_users_error_appears_at_its_node_and_once_in_the_log(queue):
    workflows = queue.prompts(4)
    workflows[2]["EmptyHunyuanLatentVideo"]["class_type"] = "EmptyLatentAudio"
    workflows[2]["EmptyHunyuanLatentVideo"]["inputs"] = {"seconds": 1.0, "batch_size": 1}
    errors_before = queue.server.log.read_text().count("Exception during processing")
    with queue.held(workflows) as prompt_ids:
        queue.wait_for_results()
    finished = queue.finish(prompt_ids)
    assert finished[2].events["execution_error"]["node_id"] == "KSampler"
    assert finished[3].ran_ahead
    assert queue.server.log.read_text().count("Exception during processing") == errors_before + 1


@pytest.mark.slow
def test_a_worker_that_is_killed_costs_only_time(queue):
    workflows = [*queue.prompts(2), *queue.prompts(2, steps=40)]
    with queue.held(workflows) as prompt_ids:
        wait_until(lambda: queue.workers()[0].get("prompt_id") in prompt_ids[2:], pause=0.01)
        queue.processes()[0].kill()
    finished = queue.finish(prompt_ids)
    assert "signal 9" in " ".join(prompt.queue_report.get("summary", "") for prompt in finished)
    assert [prompt.pixels() for prompt in finished] == queue.plain(workflows)


@pytest.mark.slow
def test_a_prompt_that_outlasts_the_limit_for_a_freeze_keeps_its_worker(start_queue):
    limit = 4
    env = {"BLOCKSTRIDE_FREEZE_SECONDS": str(limit), "HABITS_SLOW_IMPORT": "1"}
    with start_queue(env=env) as queue:
        queue.warm_up()
        processes = queue.processes()
        with queue.held([*queue.prompts(2, work_ahead=False), *queue.prompts(1, **LONG)]):
            wait_until(lambda: queue.workers()[0].get("progress"))
            time.sleep(limit + 1)
            assert queue.states() == ["working"] and queue.processes() == processes
            queue.server.get("/queue", {"clear": True})
        assert "it froze" not in queue.server.log.read_text("utf-8", "replace")


@pytest.mark.long
@pytest.mark.linux
def test_a_picture_that_a_worker_could_decode_only_in_tiles_is_decoded_again(start_queue, tmp_path):
    env = {"PYTHONPATH": str(ROOT / "testbed" / "faults"), "RIG_FAULTS": str(tmp_path)}
    with start_queue(env=env) as queue:
        queue.warm_up()
        workflows = queue.prompts(4, steps=1)
        for workflow in workflows:
            workflow["EmptyHunyuanLatentVideo"]["inputs"]["width"] = 640  # several tiles
        (tmp_path / "decode").write_text("memory")
        with queue.held(workflows) as prompt_ids:
            queue.wait_for_results()
        finished = queue.finish(prompt_ids)
        assert (tmp_path / "struck").exists()
        assert [prompt.pixels() for prompt in finished] == queue.plain(workflows)
        assert not any("made again" in p.queue_report.get("summary", "") for p in finished)


@pytest.mark.long
def test_a_long_queue_holds_no_more_results_than_a_short_one(queue):
    with queue.held(queue.prompts(21, steps=1)) as prompt_ids:
        queue.wait_for_results()
        time.sleep(0.5)
        short = queue.held_bytes()
        for workflow in queue.prompts(300, steps=1):
            queue.server.submit(workflow)
        time.sleep(1)
        assert 0 < queue.held_bytes() == short
        queue.server.get("/queue", {"clear": True})
    queue.finish(prompt_ids[:1])


def test_two_clients_each_get_only_their_own_progress_and_reports(queue):
    workflows = [*queue.prompts(2, work_ahead=False), *queue.prompts(1, steps=60)]

    async def listen():
        async with aiohttp.ClientSession() as session:
            sockets = [
                await session.ws_connect(f"{queue.server.url}/ws?clientId={name}") for name in "ab"
            ]
            with queue.held(workflows, clients="aab") as prompt_ids:
                wait_until(lambda: queue.workers("b")[0].get("prompt_id") == prompt_ids[2])
                assert queue.workers("a") == [{"device": "cpu", "state": "working"}]
                (worker,) = queue.processes()
                worker.suspend()  # a prompt that is finished before its turn shows no progress
            try:
                queue.wait_for_turn(prompt_ids[2])
            finally:
                worker.resume()
            assert queue.finish(prompt_ids)[-1].ran_ahead
            messages = []
            for socket in sockets:
                messages.append([])
                while True:
                    try:
                        message = await socket.receive(timeout=0.3)
                    except asyncio.TimeoutError:
                        break
                    is_text = message.type == aiohttp.WSMsgType.TEXT
                    messages[-1].append(message.json() if is_text else {"type": "preview"})
            return prompt_ids, messages

    prompt_ids, (of_a, of_b) = asyncio.run(listen())
    assert prompt_ids[2] not in json.dumps(of_a)
    progress = [message["data"] for message in of_b if message["type"] == "progress"]
    assert {(data["prompt_id"], data["node"], data["max"]) for data in progress} == {
        (prompt_ids[2], "KSampler", 60)
    }
    types = [message["type"] for message in of_b]
    assert types.count("blockstride") == 1 and "preview" in types


@pytest.mark.long
def test_a_lone_prompt_is_split_on_the_rank_that_worked_ahead(start_queue):
    with start_queue() as queue:
        stock = [queues.picture_prompt(seed).nodes for seed in range(16)]
        with queue.held([*queue.prompts(1, work_ahead=False), *stock]) as prompt_ids:
            wait_until(queue.held_bytes)
        queue.finish(prompt_ids)
        (worker,) = queue.processes()

        def split(graph, model):
            return graph.add("BlockstrideParallelConfig", model=model, devices="cpu,cpu", ulysses=2)

        result = queue.server.run(queues.picture_prompt(99, None, on_model=split).nodes)
        assert result.reports()["BlockstrideParallelConfig"]["devices"] == ["cpu", "cpu"]
        assert worker in queue.processes() and len(queue.processes()) == 2


@pytest.mark.long
def test_without_comfyuis_cache_nothing_changes(start_queue):
    with start_queue("--cache-none") as queue:
        with queue.held(queue.prompts(16)) as prompt_ids:
            time.sleep(3)
            assert queue.processes() == []
        assert not any(prompt.queue_report for prompt in queue.finish(prompt_ids))


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.skipif(not int8.is_supported(), reason="this ComfyUI has no int8")
def test_a_worker_maps_the_file_that_bake_model_has_written(queue):
    def bake(graph, model):
        return graph.add("BlockstrideBake", model=model, precision="int8")

    workflows = queue.prompts(4, on_model=bake)
    with queue.held(workflows) as prompt_ids:
        queue.wait_for_results()
    finished = queue.finish(prompt_ids)
    (file,) = (queue.server.base / "models" / "blockstride_baked").glob("*.safetensors")
    (worker,) = queue.processes()
    assert any(Path(mapping.path).name == file.name for mapping in worker.memory_maps())
    assert any(prompt.ran_ahead for prompt in finished)
    assert [prompt.pixels() for prompt in finished] == queue.plain(workflows)
