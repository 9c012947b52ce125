"""Another pack's node runs ahead only where nobody could tell."""

import json
import socket
import threading

import numpy as np
import pytest

from blockstride.testbed import queues

from .conftest import PACKS

COUNT = 8
PAUSE = 0.15  # so that a worker always finds a prompt to take


def finishing(node, argument=""):
    def add(graph, picture):
        return graph.add(node, image=picture, model=[queues.ACCELERATE, 0], argument=str(argument))

    return {"on_picture": add, "pause": PAUSE}


def ahead(finished):
    return sum(prompt.ran_ahead for prompt in finished)


def with_own_model(workflows, name):
    """Give the loader one more input, so that ComfyUI loads a model for these prompts alone."""
    for workflow in workflows:
        workflow["UNETLoader"]["inputs"]["unread"] = name
    return workflows


def patch_in_place(workflow, name, scale, seed=0):
    inputs = workflow[queues.ACCELERATE]["inputs"]
    patch = {"model": inputs["model"], "scale": scale, "seed": seed}
    workflow[name] = {"class_type": "PatchInPlace", "inputs": patch}
    inputs["model"] = [name, 0]


def brightening(queue, finished, workflows):
    """Return what the finisher added to each picture, in hundredths."""
    for workflow in workflows:
        workflow["SaveImage"]["inputs"]["images"] = ["VAEDecode", 0]
        workflow["Gate"]["inputs"] |= {"image": ["VAEDecode", 0], "seconds": 0.0}
    levels = []
    for prompt, plain in zip(finished, queue.plain(workflows), strict=True):
        added = np.frombuffer(prompt.pixels(), np.uint8) - np.frombuffer(plain, np.uint8)
        levels.append(round(float(np.median(added)) / 2.55))
    return levels


def test_a_detailer_a_patch_and_a_seed_node_run_ahead_after_a_trial(queue):
    def patch(graph, model):
        return graph.add("ScalePrediction", model=model, scale=0.98)

    workflows = queue.prompts(COUNT, PAUSE, on_model=patch, on_picture=queues.detail)
    for workflow in workflows:
        sampler = workflow["KSampler"]["inputs"]
        workflow["Seed"] = {"class_type": "Seed", "inputs": {"seed": sampler["seed"]}}
        sampler["seed"] = ["Seed", 0]
    finished = queue.run(workflows)
    assert not finished[0].ran_ahead and ahead(finished) >= 2
    assert not any(prompt.queue_report.get("held_back_by") for prompt in finished)
    assert [prompt.pixels() for prompt in finished] == queue.plain(workflows)


def test_a_node_that_takes_no_model_holds_its_prompt_back_and_is_named(queue):
    workflows = queue.prompts(4, on_latent=lambda g, latent: g.add("CountingLatent", latent=latent))
    for workflow in workflows:
        workflow["CountingLatent"]["inputs"]["seed"] = workflow["KSampler"]["inputs"]["seed"]
        workflow["CountingLatent"]["_meta"] = {"title": "Next picture"}
    finished = queue.run(workflows)
    assert ahead(finished) == 0
    assert finished[-1].queue_report["held_back_by"] == "CountingLatent"
    assert "Next picture (node CountingLatent)" in finished[-1].queue_report["summary"]


def test_its_output_is_sent_along_while_comfyui_would_not_run_it_again(queue):
    def count(graph, latent):
        return graph.add("CountingLatent", latent=latent, seed=0)

    workflows = queue.prompts(4, on_latent=count)
    for workflow in workflows:
        workflow["KSampler"]["inputs"]["denoise"] = 0.5
    with queue.held(workflows) as prompt_ids:
        queue.wait_for_results()
    finished = queue.finish(prompt_ids)
    assert ahead(finished) >= 2
    assert [prompt.pixels() for prompt in finished] == queue.plain(workflows)


@pytest.mark.long
def test_a_prompt_put_in_front_makes_that_node_run_again_and_the_results_void(queue):
    def count(graph, latent):
        return graph.add("CountingLatent", latent=latent, seed=1)

    workflows = queue.prompts(4, on_latent=count)
    for workflow in workflows:
        workflow["KSampler"]["inputs"]["denoise"] = 0.5
    with queue.held(workflows) as prompt_ids:
        queue.wait_for_results()
        queue.server.get("/prompt", {"prompt": queue.prompts(1)[0], "front": True})
    finished = queue.finish(prompt_ids)
    assert "had to run again" in " ".join(p.queue_report.get("summary", "") for p in finished)
    assert [prompt.pixels() for prompt in finished[1:]] == queue.plain(workflows[1:])


@pytest.mark.long(unless=["counts_in_a_global"])
@pytest.mark.parametrize("node", ["counts_on_itself", "counts_in_a_global"])
def test_a_counter_that_passes_its_trial_still_counts_in_order(queue, node):
    workflows = queue.prompts(COUNT, **finishing(node))
    finished = queue.run(workflows)
    assert brightening(queue, finished, workflows) == [run // 3 for run in range(1, COUNT + 1)]
    assert "remembers something" in finished[-1].queue_report["summary"]


def test_a_node_that_writes_does_so_once_in_comfyuis_process_and_the_rest_runs_ahead(
    queue, tmp_path
):
    finished = queue.run(queue.prompts(COUNT, **finishing("appends_to_a_file", tmp_path / "log")))
    assert (tmp_path / "log").read_text().split() == [str(queue.server.process.pid)] * COUNT
    assert ahead(finished) >= 2
    assert all(queues.ACCELERATE in prompt.entry["outputs"] for prompt in finished)


@pytest.mark.long
@pytest.mark.parametrize("node", ["saves_a_tensor", "starts_a_program"])
def test_nor_does_a_library_or_a_program_write_for_it_in_a_worker(queue, tmp_path, node):
    finished = queue.run(queue.prompts(COUNT, **finishing(node, tmp_path)))
    assert [path.stem for path in tmp_path.iterdir()] == [str(queue.server.process.pid)]
    assert ahead(finished) >= 2


@pytest.mark.slow
def test_a_service_is_called_once_for_each_prompt(queue):
    calls = []
    with socket.create_server(("127.0.0.1", 0)) as service:

        def serve():
            while calls.append(service.accept()[0].close()) or True:
                pass

        threading.Thread(target=serve, daemon=True).start()
        port = service.getsockname()[1]
        finished = queue.run(queue.prompts(COUNT, **finishing("calls_a_service", port)))
        assert len(calls) == COUNT and ahead(finished) >= 2


@pytest.mark.long
def test_a_node_sees_the_files_that_earlier_prompts_saved(queue):
    before = len(list((queue.server.base / "output").iterdir()))
    workflows = queue.prompts(COUNT, **finishing("counts_the_outputs"))
    finished = queue.run(workflows)
    assert brightening(queue, finished, workflows) == [(before + n) % 7 for n in range(COUNT)]


@pytest.mark.long
def test_a_node_sees_what_another_node_wrote_in_the_prompt_before(queue, tmp_path):
    path = tmp_path / "count"
    path.touch()
    workflows = queue.prompts(COUNT, **finishing("reads_a_file", path))
    for workflow in workflows:
        inputs = {"image": ["reads_a_file", 0], "path": str(path)}
        workflow["write"] = {"class_type": "WriteAfterwards", "inputs": inputs}
    finished = queue.run(workflows)
    for workflow in workflows:
        del workflow["write"]
    assert brightening(queue, finished, workflows) == list(range(COUNT))


@pytest.mark.long
def test_a_node_that_fails_its_trial_stays_in_comfyuis_process(queue):
    workflows = queue.prompts(COUNT, **finishing("differs_by_process"))
    finished = queue.run(workflows)
    assert brightening(queue, finished, workflows) == [0] * COUNT and ahead(finished) >= 2


@pytest.mark.long
@pytest.mark.parametrize("way", ["memory", "exit"])
def test_a_worker_that_runs_out_of_memory_or_dies_costs_only_time(start_queue, way):
    with start_queue() as queue:
        queue.warm_up()
        workflows = queue.prompts(COUNT, **finishing("fails_in_a_worker", way))
        finished = queue.run(workflows)
        assert brightening(queue, finished, workflows) == [0] * COUNT and ahead(finished) == 0


@pytest.mark.slow
def test_a_model_that_an_earlier_prompt_has_edited_is_not_loaded_afresh(queue):
    edit, *workflows = with_own_model(queue.prompts(1 + COUNT, PAUSE), "edited")
    edit["same model"] = edit.pop("UNETLoader")
    edit[queues.ACCELERATE]["inputs"]["model"] = ["same model", 0]
    inputs = {"model": ["same model", 0], "scale": 0.5}
    edit["edit"] = {"class_type": "EditInPlace", "inputs": inputs}
    finished = queue.run([edit, *workflows])[1:]
    assert [prompt.pixels() for prompt in finished] == queue.plain(workflows)
    assert finished[-1].queue_report["held_back_by"] == "edit"


@pytest.mark.slow
def test_a_trial_does_not_vouch_for_a_later_edit_in_comfyuis_process(queue):
    def edited(scale):
        edit, *workflows = with_own_model(queue.prompts(1 + COUNT, PAUSE), "edited later")
        inputs = {"model": ["UNETLoader", 0], "scale": scale}
        edit["later edit"] = {"class_type": "EditInPlace", "inputs": inputs}
        return [edit, *workflows]

    assert ahead(queue.run(edited(1.0))) >= 2
    workflows = edited(0.5)
    finished = queue.run(workflows)[1:]
    assert [prompt.pixels() for prompt in finished] == queue.plain(workflows[1:])
    assert finished[-1].queue_report["held_back_by"] == "later edit"


@pytest.mark.slow
def test_edits_that_add_up_from_prompt_to_prompt_all_happen_in_comfyuis_process(queue):
    def sweep(loader, scales):
        prompts = with_own_model(json.loads(json.dumps(workflows)), loader)
        for seed, (prompt, scale) in enumerate(zip(prompts, scales, strict=True)):
            patch_in_place(prompt, "sweep", scale, seed)
        return prompts

    workflows = queue.prompts(COUNT, PAUSE)
    assert ahead(queue.run(sweep("swept", [1.0] * COUNT))) >= 2
    scales = [1.0] + [0.9] * (COUNT - 1)
    finished = queue.run(sweep("swept", scales))
    assert [prompt.pixels() for prompt in finished] == queue.plain(sweep("swept plainly", scales))
    assert "has changed a loaded model" in finished[-1].queue_report["summary"]


@pytest.mark.long
def test_an_edit_that_both_processes_make_once_holds_nothing_back(queue):
    workflows = with_own_model(queue.prompts(2 * COUNT, PAUSE), "edited once")
    for workflow in workflows:
        patch_in_place(workflow, "one edit", 0.5)
    finished = queue.run(workflows)
    assert ahead(finished) >= 2
    assert [prompt.pixels() for prompt in finished] == queue.plain(workflows)


@pytest.mark.long
def test_a_change_to_comfyuis_code_that_a_worker_lacks_keeps_prompts_here(queue):
    def patch(on):
        return {"patch": {"class_type": "PatchComfyUI", "inputs": {"on": on}}}

    workflows = queue.prompts(COUNT, PAUSE)
    try:
        finished = queue.run([patch(True), *workflows])[1:]
        assert [prompt.pixels() for prompt in finished] == queue.plain(workflows)
    finally:
        queue.run([patch(False)])
    assert "habits has changed comfy.sample.prepare_noise" in finished[-1].queue_report["summary"]


@pytest.mark.long
def test_a_node_that_the_operator_calls_stateless_runs_ahead(start_queue):
    with start_queue(env={"BLOCKSTRIDE_STATELESS": "Other, CountingLatent"}) as queue:
        workflows = queue.prompts(16)
        for seed, workflow in enumerate(workflows):
            inputs = {"latent": ["EmptyHunyuanLatentVideo", 0], "seed": seed}
            workflow["count"] = {"class_type": "CountingLatent", "inputs": inputs}
            workflow["KSampler"]["inputs"]["latent_image"] = ["count", 0]
        with queue.held(workflows) as prompt_ids:
            queue.wait_for_results()
        assert ahead(queue.finish(prompt_ids)) >= 10


@pytest.mark.slow
def test_a_node_with_a_schema_runs_ahead(queue):
    workflows = queue.prompts(COUNT, **finishing("WithSchema"))
    finished = queue.run(workflows)
    assert ahead(finished) >= 2
    assert not any(prompt.queue_report.get("held_back_by") for prompt in finished)
    assert brightening(queue, finished, workflows) == [1] * COUNT


@pytest.mark.long
def test_a_node_that_cannot_be_watched_costs_no_worker(queue):
    processes = queue.processes()
    finished = queue.run(queue.prompts(COUNT, **finishing("holds_an_odd_object")))
    assert "can't be watched" in finished[-1].queue_report["summary"]
    assert queue.processes() == processes


@pytest.mark.long
def test_a_sampler_behind_another_packs_switch_runs_ahead(queue):
    def switch(graph, picture):
        inverted = graph.add("ImageInvert", image=picture)
        return graph.add("AnySwitch", choice="first", first=picture, second=inverted)

    workflows = queue.prompts(COUNT, PAUSE, on_picture=switch)
    for workflow in workflows[::2]:
        workflow["AnySwitch"]["inputs"]["choice"] = "second"
    finished = queue.run(workflows)
    assert ahead(finished) >= 2
    assert [prompt.pixels() for prompt in finished] == queue.plain(workflows)


@pytest.mark.long
def test_a_trial_does_not_vouch_for_a_branch_that_it_left_out(queue):
    def switch(graph, picture):
        counted = finishing("counts_on_a_branch")["on_picture"](graph, picture)
        return graph.add("ComfySwitchNode", switch=False, on_false=picture, on_true=counted)

    workflows = queue.prompts(COUNT + 2, PAUSE, on_picture=switch)
    for workflow in workflows[-3:]:
        workflow["ComfySwitchNode"]["inputs"]["switch"] = True
    finished = queue.run(workflows)
    assert brightening(queue, finished, workflows) == [0] * (COUNT - 1) + [1, 2, 3]


@pytest.mark.slow
def test_a_branch_that_no_prompt_needs_any_more_holds_none_back(queue):
    def switch(graph, picture):
        finished = finishing("does_nothing_else")["on_picture"](graph, picture)
        return graph.add("ComfySwitchNode", switch=False, on_false=picture, on_true=finished)

    assert ahead(queue.run(queue.prompts(COUNT, PAUSE, on_picture=switch))) >= 2
    queue.needs_trial = False
    with queue.held(queue.prompts(1, on_picture=switch)) as prompt_ids:
        queue.wait_for_turn(prompt_ids[0])  # it can serve as a trial only if no worker has it
        for workflow in queue.prompts(COUNT, on_picture=switch):
            workflow["ComfySwitchNode"]["inputs"]["switch"] = True
            queue.server.submit(workflow)
        queues.wait_until(lambda: queue.states() == ["checking"])
        queue.server.get("/queue", {"clear": True})
    queue.finish(prompt_ids)
    assert ahead(queue.run(queue.prompts(COUNT, PAUSE, on_picture=switch))) >= 2


@pytest.mark.long
def test_a_packs_own_kind_of_preview_is_shown_as_a_plain_picture(start_queue):
    with start_queue(env={"HABITS_WRAPPED_PREVIEWS": "1"}) as queue:
        queue.warm_up()
        workflows = queue.prompts(4, steps=20)
        with queue.held(workflows) as prompt_ids:
            queue.wait_for_results()
        assert ahead(queue.finish(prompt_ids)) >= 2


WRAPS_THE_NOISE = """
import comfy.sample

NODE_CLASS_MAPPINGS = {}
original = comfy.sample.prepare_noise
comfy.sample.prepare_noise = lambda *args, **kwargs: 0.9 * original(*args, **kwargs)
"""


@pytest.mark.long
def test_a_worker_imports_a_pack_whose_change_another_pack_has_wrapped(
    start_queue, tmp_path, monkeypatch
):
    for name in ("one_wrapper", "another_wrapper"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(WRAPS_THE_NOISE)
        monkeypatch.setitem(PACKS, name, tmp_path / name)
    with start_queue() as queue:
        queue.warm_up()
        workflows = queue.prompts(COUNT, PAUSE)
        finished = queue.run(workflows)
        assert ahead(finished) >= 2
        assert [prompt.pixels() for prompt in finished] == queue.plain(workflows)


@pytest.mark.long
def test_a_packs_sampler_that_an_earlier_prompt_has_set_up_stays_in_comfyuis_process(start_queue):
    set_up = {"preset": {"class_type": "SetPreset", "inputs": {"sampler": "heun"}}}
    with start_queue(env={"HABITS_SAMPLER": "1"}) as queue:
        queue.warm_up()
        workflows = queue.prompts(COUNT, PAUSE)
        for workflow in workflows:
            workflow["KSampler"]["inputs"]["sampler_name"] = "preset"
        finished = queue.run([set_up, *workflows])[1:]
        assert [prompt.pixels() for prompt in finished] == queue.plain(workflows)
        assert finished[-1].queue_report["held_back_by"] == "KSampler"


@pytest.mark.long
def test_a_result_that_is_nan_in_both_processes_passes_its_trial(queue):
    finished = queue.run(queue.prompts(COUNT, **finishing("gives_nan")))
    assert ahead(finished) >= 2
    assert not any(prompt.queue_report.get("held_back_by") for prompt in finished)


@pytest.mark.long
def test_a_trial_may_need_a_pack_that_no_waiting_prompt_uses(start_queue):
    def patch(graph, model):
        return graph.add("ScalePrediction", model=model, scale=0.98)

    with start_queue() as queue:
        first = queue.prompts(1, on_model=patch, on_picture=queues.detail)
        with queue.held([*first, *queue.prompts(COUNT, PAUSE, on_model=patch)]) as prompt_ids:
            queues.wait_until(lambda: queue.states() == ["checking"])
        assert ahead(queue.finish(prompt_ids)) >= 2
        assert "has left the queue" not in queue.server.log.read_text("utf-8", "replace")
