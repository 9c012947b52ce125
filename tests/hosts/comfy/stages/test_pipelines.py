"""The nodes for diffusers."""

import json
import shutil
import time
import uuid

import diffusers
import pytest
import torch
import transformers

from blockstride.demo.server import Failed
from blockstride.testbed import pipelines
from blockstride.testbed.graph import Graph

CALL = {
    "prompt": "a red house",
    "negative": "snow",
    "steps": 8,
    "guidance": 2.0,
    "width": 64,
    "height": 48,
    "frames": 5,
}


@pytest.fixture(scope="module")
def folder(model_folder):
    sizes = {
        "d_model": pipelines.WIDTH,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 2,
        "num_heads": 2,
        "vocab_size": 32128,
    }
    pipe = pipelines.MINIATURES["wan"].build(
        text_encoder=pipelines.randomised(
            transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes))
        ),
        tokenizer=transformers.AutoTokenizer.from_pretrained("google-t5/t5-small"),
        vae=pipelines.vae("AutoencoderKLWan"),
    )
    pipe.save_pretrained(path := model_folder / "diffusers" / "makers" / "Tiny Wan")
    return path


def workflow(comfy, name="makers/Tiny Wan", degrees=None, **inputs):
    graph = Graph()
    pipe = graph.add(
        "RigFresh", value=graph.add("BlockstrideLoadPipeline", name=name), nonce=uuid.uuid4().hex
    )
    inputs |= {"config": comfy.config(graph, 2, **degrees)} if degrees else {}
    graph.add("RigSave", value=graph.add("BlockstrideRunPipeline", pipeline=pipe, **CALL | inputs))
    return graph


@pytest.mark.slow
def test_it_gives_diffusers_own_frames_here_and_on_ranks_with_and_without_a_cache(comfy, folder):
    call = {
        "negative_prompt": "snow",
        "num_inference_steps": 8,
        "guidance_scale": 2.0,
        "width": 64,
        "height": 48,
    }
    pipe, seed = (
        diffusers.DiffusionPipeline.from_pretrained(folder),
        torch.Generator().manual_seed(0),
    )
    expected = pipe("a red house", **call, num_frames=5, generator=seed, output_type="pt")[0][
        0
    ].movedim(1, -1)
    for cache in ({"speedup": 2.0}, {"threshold": 9.0}):
        here, spread = (
            comfy.run(workflow(comfy, degrees=degrees, **cache))
            for degrees in (None, {"ulysses": 2})
        )
        parts = spread.report("RunPipeline")["parts"]
        assert (
            len(parts["parallel"]["devices"]) == len(parts["vae"]["devices"]) == 2
            and parts["cache"]["skipped_steps"]
        )
        assert spread.differs_by(here) < 1e-3 < (here.value - expected).abs().max()
    plain = comfy.run(workflow(comfy, " makers\\tiny wan"))
    assert (plain.value - expected).abs().max() < 1e-4 and plain.report("RunPipeline")[
        "parts"
    ] == {}


def test_cancel_stops_it_and_the_next_prompt_works(comfy, folder):
    first = comfy.run(workflow(comfy, degrees={"cfg": 2}))
    prompt = comfy.server.submit(workflow(comfy, degrees={"cfg": 2}, steps=10000).nodes)
    time.sleep(1.5)
    comfy.server.get("/interrupt", {})
    with pytest.raises(Failed, match="interrupted"):
        comfy.server.wait(prompt, patience=20)
    assert comfy.run(workflow(comfy, degrees={"cfg": 2})).differs_by(first) == 0


@pytest.mark.parametrize(
    "name",
    ["../diffusers/makers/Tiny Wan", "{folder}", "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "makers"],
)
def test_only_a_listed_folder_loads(comfy, folder, name):
    with pytest.raises(Failed, match="There is no pipeline"):
        comfy.run(workflow(comfy, name.format(folder=folder)))


@pytest.mark.parametrize(
    ("change", "file"),
    [
        ({"_class_name": ["mine", "Mine"]}, "mine.py"),
        ({"transformer": ["mine", "Mine"]}, "transformer/mine.py"),
        ({}, "transformer/diffusers.py"),
        ({"transformer": ["subprocess", "Popen"]}, "unused.txt"),
    ],
)
def test_code_that_comes_with_a_model_never_runs(comfy, folder, tmp_path, change, file):
    copy = shutil.copytree(folder, folder.with_name(uuid.uuid4().hex))
    (copy / "model_index.json").write_text(
        json.dumps(json.loads((copy / "model_index.json").read_text()) | change)
    )
    (copy / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(Failed, match="runs no code that comes with a model"):
        comfy.run(workflow(comfy, f"makers/{copy.name}"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_broken_diffusers_stops_only_these_nodes(start_comfyui, driver, folder, tmp_path):
    (tmp_path / "diffusers.py").write_text(
        f"open({str(tmp_path / 'asked')!r}, 'w'); raise SyntaxError('planted')"
    )
    with start_comfyui("--cpu", env={"PYTHONPATH": str(tmp_path)}) as server:
        comfy = driver(server)
        assert (
            comfy.sample("wan", ("DBCache", {})).report("DBCache")
            and not (tmp_path / "asked").exists()
        )
        with pytest.raises(
            Failed, match=r"needs diffusers, which can't be imported \(SyntaxError: planted\)"
        ):
            comfy.run(workflow(comfy))
