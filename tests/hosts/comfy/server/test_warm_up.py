import json
import time

import pytest

from blockstride.demo.server import Failed
from blockstride.testbed.graph import Graph


def workflow(comfy, *steps, side=128, slow_text=False):
    graph = Graph()
    model = comfy.chain(graph, graph.model("blockstride_demo_transformer"), steps)
    text = graph.add("BlockstrideDemoPrompt", text="a red house")
    text = graph.add("SlowText", value=text) if slow_text else text
    latent = graph.add("EmptyHunyuanLatentVideo", width=side, height=side, length=1, batch_size=1)
    vae = graph.vae("blockstride_demo_vae")
    image = graph.add(
        "VAEDecode", samples=graph.sample(model, text, text, latent, steps=7, cfg=1.0), vae=vae
    )
    graph.add("SaveImage", images=image, filename_prefix="warm")
    return graph.nodes


@pytest.mark.slow
def test_a_server_warms_up_at_its_start_and_its_first_request_compiles_nothing(
    start_comfyui, driver, tmp_path
):
    comfy = driver(None)
    steps = comfy.parallel(2), ("Compile", {"backend": "eager", "sizes": "fixed"})
    # The text's node fails unless the ranks have started and read the model before it is done.
    file = tmp_path / "work flow.json"
    file.write_text(
        json.dumps(workflow(comfy, *steps, slow_text=True), indent=1), "utf-8-sig", newline="\r\n"
    )
    env = {"BLOCKSTRIDE_WARM_UP": str(file), "BLOCKSTRIDE_WARM_UP_SIZES": "64 X 64,  96x96x1"}
    with start_comfyui("--cpu", env=env) as server:
        states, deadline = [], time.monotonic() + 200
        while not states or (states[-1]["state"] == "warming" and time.monotonic() < deadline):
            try:
                states.append(json.loads(server.get("/blockstride/ready")))
            except Failed as refusal:
                states.append(json.loads(str(refusal)))
                time.sleep(0.3)
        assert (states[0]["state"], states[-1]["state"]) == ("warming", "ready"), states[-1]
        for run, size in zip(states[-1]["runs"], ("64x64", "96x96x1"), strict=True):
            (compiled,), (spread,) = (
                run["reports"][f"Blockstride{name}"] for name in ("Compile", "ParallelConfig")
            )
            assert (run["size"], compiled["new_graphs"], spread["calls"]) == (size, 1, 3)
        assert (
            not list(server.base.glob("output/warm*"))
            and "Blockstride: ready" in server.log.read_text()
        )

        ranks = driver(server).ranks()
        reports = server.run(workflow(comfy, *steps, side=96, slow_text=True)).reports()
        assert (
            reports["BlockstrideCompile"]["new_graphs"],
            reports["BlockstrideParallelConfig"]["calls"],
        ) == (0, 7)
        assert driver(server).ranks() == ranks

        def blocks():
            return server.run(
                {"it": {"class_type": "CountCaches", "inputs": {"nonce": str(time.time())}}}
            ).outputs["it"]

        server.run(
            workflow(comfy, steps[1])
        )  # a graph must not keep the model that it was made from
        server.get("/free", {"free_memory": True})
        assert any(blocks()["blocks"] == [0] for _ in range(5))


def test_a_running_server_warms_up_on_request_also_without_our_nodes(comfy, watch):
    calls = watch()
    nodes = workflow(comfy, calls.model())
    answer = json.loads(comfy.server.get("/blockstride/warm-up", {"workflow": nodes, "steps": 2}))
    assert (answer["state"], answer["runs"][0]["size"], len(calls.calls())) == (
        "ready",
        "as saved",
        2,
    )
    comfy.server.run(nodes)
    assert len(calls.calls()) == 2 + 7


def test_a_failed_warm_up_is_not_ready_until_one_succeeds(comfy):
    with pytest.raises(Failed, match=r"KSampler \(64x64\)"):
        body = {
            "workflow": workflow(comfy, comfy.patch("stop_at", sigma=2, cancel=False)),
            "sizes": ["64x64"],
        }
        comfy.server.get("/blockstride/warm-up", body)
    with pytest.raises(Failed, match='"state": "failed"'):
        comfy.server.get("/blockstride/ready")
    comfy.server.get("/blockstride/warm-up", {"workflow": workflow(comfy)})
    assert json.loads(comfy.server.get("/blockstride/ready"))["state"] == "ready"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"workflow": {"nodes": [], "links": []}}, "canvas's format"),
        ({"workflow": None}, "must be an object of nodes"),
        ({"workflow": {"1": 3}}, "has no inputs"),
        ({"workflow": {"1": {"class_type": "Gone", "inputs": {}}}}, "which is not installed"),
        ({"workflow": {"1": {"class_type": "SmallUNet", "inputs": {}}}}, "no output node"),
        (
            {"workflow": {"1": {"class_type": "SmallUNet", "inputs": {}}}, "sizes": "8x8"},
            "makes a latent from width",
        ),
        ({"sizes": "big"}, "'big' is no size"),
        ({"sizes": "64x64 " * 65}, "65 sizes"),
        ({"sizes": "64x999999"}, "EmptyHunyuanLatentVideo: Value 999999 bigger than max"),
        ({"steps": 0}, "steps is '0'"),
    ],
)
def test_a_bad_warm_up_is_refused_with_the_cause(comfy, change, message):
    with pytest.raises(Failed, match=message):
        comfy.server.get("/blockstride/warm-up", {"workflow": workflow(comfy)} | change)
