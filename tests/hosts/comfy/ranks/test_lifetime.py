"""Reports, cancelling, failures and memory: a run's life, and the pool's."""

import asyncio
import json
import signal
import time
import uuid
from pathlib import Path

import aiohttp
import psutil
import pytest
import torch

from blockstride.demo.server import Failed
from blockstride.testbed.graph import Graph

pytestmark = pytest.mark.linux


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_progress_previews_and_reports_reach_the_client_and_the_log(comfy):
    without_panel = "AttentionBackend", {"backend": "pytorch"}
    graph = comfy.workflow(
        "flux", without_panel, ("DBCache", {"threshold": 9.0}), comfy.parallel(2), steps=4
    )
    logged = len(comfy.server.log.read_text())

    async def listen():
        progress, previews, texts = [], 0, {}
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{comfy.server.url}/ws?clientId=me") as socket,
        ):
            comfy.server.submit(graph.nodes, "me")
            while True:
                data = (await socket.receive(timeout=120)).data
                if isinstance(data, bytes) and data[3] == 3:
                    texts[data[8 : 8 + data[7]].decode()] = data[8 + data[7] :].decode()
                elif isinstance(data, bytes):
                    previews += 1
                elif (message := json.loads(data))["type"] == "progress":
                    progress.append(message["data"]["value"])
                elif message["type"] == "blockstride":
                    texts[message["data"]["node"]] = message["data"]["entry"]["summary"]
                elif message["type"] in ("execution_success", "execution_error"):
                    return progress, previews, texts

    progress, previews, texts = asyncio.run(listen())
    assert progress[-1] == 4
    assert previews >= 1
    assert "pytorch" in texts["BlockstrideAttentionBackend"].lower()
    assert texts["BlockstrideDBCache"].startswith("skipped 12 of 32 blocks, in 2 of 4 steps, ")
    assert texts["BlockstrideParallelConfig"].startswith(
        "Ulysses 2 on cpu, cpu over shared memory, 8 model calls"
    )
    log = comfy.server.log.read_text()[logged:]
    assert (
        log.count("Blockstride DBCache: skipped 12 of 32")
        == log.count("Blockstride Parallel Config: Ulysses 2")
        == 1
    )


@pytest.mark.parametrize(("ranks", "degrees"), [(2, {}), (4, {"cfg": 2, "ulysses": 2})])
def test_cancel_returns_while_a_rank_is_busy_and_the_next_prompt_works(
    comfy, tmp_path, ranks, degrees
):
    steps, stalled = (
        [("DBCache", {"threshold": 9.0}), comfy.parallel(ranks, **degrees)],
        tmp_path / "stalled",
    )
    before, processes = comfy.sample("wan", *steps), comfy.ranks()
    prompt = comfy.server.submit(
        comfy.workflow("wan", *steps, comfy.patch("stall", path=str(stalled))).nodes
    )
    until(stalled.exists)
    comfy.server.get("/interrupt", {})
    with pytest.raises(Failed, match="interrupted"):
        comfy.server.wait(prompt, patience=30)
    stalled.unlink()  # only now can the rank go on
    assert torch.equal(comfy.sample("wan", *steps).value, before.value)
    assert comfy.ranks() == processes


def test_unloading_models_reaches_the_ranks(comfy):
    def on_ranks(graph):
        graph.add(
            "AskRanks",
            nonce=uuid.uuid4().hex,
            **({"after": ["KSampler", 0]} if "KSampler" in graph.nodes else {}),
        )
        return comfy.server.run(graph.nodes).outputs["AskRanks"]["bytes"]

    before = comfy.sample("wan", comfy.parallel(2))
    assert sum(map(sum, on_ranks(comfy.workflow("wan", comfy.parallel(2))))) > 0
    comfy.server.get("/free", {"unload_models": True})
    until(lambda: sum(map(sum, on_ranks(Graph()))) == 0)
    assert torch.equal(comfy.sample("wan", comfy.parallel(2)).value, before.value)
    comfy.server.get("/free", {"free_memory": True})
    until(
        lambda: not any(on_ranks(Graph()))
    )  # the host has let go of the models, so the ranks have too


@pytest.mark.long(unless=["SIGINT"])
@pytest.mark.slow
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_nothing_is_left_behind_when_comfyui_ends(start_comfyui, driver, tmp_path, ending):
    """From a folder with an awkward name, and with a cancel while the ranks start."""
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a shell's background job ignores it, as would the server
    with start_comfyui(
        "--cpu", pack="Block-stride v0.1 é", env={"TMPDIR": str(tmp_path)}
    ) as server:
        comfy = driver(server)
        prompt = server.submit(comfy.workflow("wan", comfy.parallel(2)).nodes)
        until(lambda: len(comfy.ranks()) == 2)
        server.get("/interrupt", {})
        with pytest.raises(Failed, match="interrupted"):
            server.wait(prompt)
        assert comfy.sample("wan", comfy.parallel(2)).report("ParallelConfig")["devices"] == [
            "cpu",
            "cpu",
        ]
        ranks = comfy.ranks()
        assert len(ranks) == 2
        assert list(tmp_path.glob("blockstride-*"))
        assert all(c.laddr.ip == "127.0.0.1" for rank in ranks for c in rank.net_connections())
        server.process.send_signal(getattr(signal, ending))
        server.process.wait(60)
        until(lambda: all(map(gone, ranks)))
    assert not list(tmp_path.glob("blockstride-*"))
    assert not list(Path("/dev/shm").glob(f"blockstride-{server.process.pid}-*"))
