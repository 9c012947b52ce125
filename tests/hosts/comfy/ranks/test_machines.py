"""A second machine: a network namespace behind a virtual cable, with its own model folder.

Failing that, loopback.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import torch

from blockstride.demo.server import Failed
from blockstride.testbed import models
from blockstride.testbed.graph import Graph

pytestmark = pytest.mark.linux

EXACT, SECRET = 1e-4, "a secret that is long enough"


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Network:
    def __init__(self):
        self.name, self.inside, self.address = f"bs{os.getpid()}", [], "127.0.0.1"
        subnet = f"198.18.{os.getpid() % 256}"  # set aside for tests
        if (
            shutil.which("ip")
            and not subprocess.run(
                ["ip", "netns", "add", self.name], capture_output=True
            ).returncode
        ):
            self.inside, self.address = ["ip", "netns", "exec", self.name], f"{subnet}.1"
            self.ip(f"link add {self.name} type veth peer name far netns {self.name}")
            self.ip(
                f"addr add {subnet}.1/30 dev {self.name}",
                f"-n {self.name} addr add {subnet}.2/30 dev far",
            )
            self.ip(f"link set {self.name} up", f"-n {self.name} link set lo up")
            self.cable("up")

    def ip(self, *commands):
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)

    def cable(self, state):
        self.ip(f"-n {self.name} link set far {state}")

    def close(self):
        if self.inside:
            self.ip(f"link del {self.name}", f"netns del {self.name}")


@contextmanager
def torchrun(network, listen, base):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    command += [
        "-m",
        "blockstride",
        "worker",
        listen,
        "--name",
        "Box",
        "--device",
        "cpu",
        "--base-directory",
        base,
    ]
    env = os.environ | {
        "BLOCKSTRIDE_SECRET": SECRET,
        "PYTHONPATH": os.environ["PYTHONPATH"].split(os.pathsep)[0],
    }
    with subprocess.Popen([*network.inside, *command], env=env, cwd=base) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            family = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
    until(
        lambda: (
            not any(
                psutil.pid_exists(one.pid) and one.status() != psutil.STATUS_ZOMBIE
                for one in family
            )
        )
    )


@pytest.fixture(scope="module")
def two(start_comfyui, driver, model_folder, tmp_path_factory):
    network, base = Network(), tmp_path_factory.mktemp("box")
    for name in ("diffusion_models/wan", "diffusion_models/flux", "vae/wan"):
        (base / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(model_folder / f"{name}.safetensors", base / f"models/{name}.safetensors")
    with socket.create_server((network.address, 0)) as probe:
        listen = f"{network.address}:{probe.getsockname()[1]}"
    env = {"BLOCKSTRIDE_LISTEN": listen, "BLOCKSTRIDE_SECRET": SECRET}
    try:
        with start_comfyui("--cpu", env=env) as server, torchrun(network, listen, base) as box:
            comfy = driver(server)
            comfy.network, comfy.listen, comfy.base, comfy.box = network, listen, base, box
            until(lambda: server.log.read_text().count("box/cpu has joined") == 2)
            yield comfy
    finally:
        network.close()


def across(devices="cpu, box/cpu", **degrees):
    return "ParallelConfig", {
        "devices": devices,
        "speeds": ",".join("1" * (devices.count(",") + 1)),
        **(degrees or {"ring": 2}),
    }


@pytest.mark.long(unless=["pipeline", "cfg", "ulysses", "tensor"])
@pytest.mark.slow(unless=["cfg", "ulysses", "tensor"])
@pytest.mark.parametrize("axis", ["ring", "pipeline", "cfg", "ulysses", "tensor"])
def test_two_machines_give_the_exact_result_and_share_the_work(two, watch, axis):
    seen = watch()
    spread = two.sample("wan", two.lora(), seen.work(), across(**{axis: 2}))
    assert spread.differs_by(two.sample("wan", two.lora())) < EXACT
    assert spread.report("ParallelConfig")["devices"] == ["cpu", "box/cpu"]
    assert ("spans machines" in spread.notices("ParallelConfig")) == (axis in ("ulysses", "tensor"))
    there = {process.pid for process in two.box.children(recursive=True)}
    assert sorted(pid in there for pid in seen.by_process()) == [False, True]


@pytest.mark.slow
def test_a_decode_and_a_model_with_no_file_go_there_too(two):
    shape = 1, 16, 3, 7, 5
    spread = two.decode("wan", shape, "cpu, BOX / cpu, box/cpu")
    assert len(spread.report("VAEDecode")["devices"]) == 3
    assert spread.differs_by(two.decode("wan", shape, kind="VAEDecode")) < EXACT
    spread = two.sample("SmallUNet", across("box/cpu, box/cpu", cfg=2))
    assert len(spread.report("ParallelConfig")["devices"]) == 2
    assert spread.differs_by(two.sample("SmallUNet")) < EXACT


@pytest.mark.slow
def test_the_planner_measures_them_and_unloading_reaches_them(two):
    def loaded():
        graph = Graph()
        graph.add("AskRanks", nonce=str(time.time()))
        graph.nodes |= {"UNETLoader": two.workflow("wan").nodes["UNETLoader"]}
        return sum(map(sum, two.server.run(graph.nodes).outputs["AskRanks"]["bytes"]))

    assert (
        "planner"
        in two.sample("wan", ("ParallelConfig", {"devices": "box/cpu, cpu"})).report(
            "ParallelConfig"
        )["reason"]
    )
    ranks = json.loads(
        two.server.get("/blockstride/layout?devices=box/cpu,cpu")
    )  # as Parallel Config's panel asks
    assert {"device": "box/cpu"} in ranks["found"]
    assert {"device": "box/cpu", "state": "idle"} in ranks["ranks"]
    assert "box cpu with" in " ".join(
        json.loads((two.server.base / "user/blockstride/devices.json").read_text())
    )
    graph = two.workflow("wan", across("box/cpu, box/cpu", ring=2))
    graph.add("AskRanks", nonce="", after=["KSampler", 0])
    assert sum(map(sum, two.server.run(graph.nodes).outputs["AskRanks"]["bytes"])) > 0
    two.server.get("/free", {"unload_models": True})
    until(lambda: loaded() == 0)


def test_a_worker_with_a_wrong_secret_is_refused(two):
    command = [
        *two.network.inside,
        sys.executable,
        "-m",
        "blockstride",
        "worker",
        two.listen,
        "--name",
        "other",
        "--device",
        "cpu",
    ]
    env = os.environ | {"BLOCKSTRIDE_SECRET": SECRET.upper()}
    done = subprocess.run(
        command, env=env, cwd=two.base, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, "BLOCKSTRIDE_SECRET is not the same" in done.stderr) == (1, True)
    assert "No worker has joined for other/cuda:0" in two.sample(
        "wan", across("cpu, other/0")
    ).notices("ParallelConfig")


def test_a_different_model_file_is_refused(two):
    path = two.base / "models/diffusion_models/flux.safetensors"
    weights = models.load_torch_file(str(path))
    weights = {name: weight.clone() for name, weight in weights.items()}
    weights["single_blocks.1.linear2.weight"][5, 5] += 1e-3
    models.save(path, weights)
    with pytest.raises(
        Failed, match=r"rank \d on box/cpu failed: .*is not the same file as ComfyUI's flux"
    ):
        two.sample("flux", across())


@pytest.mark.long
def test_a_cut_link_is_an_error_and_the_machine_joins_again(two, watch):
    if not two.network.inside:
        pytest.skip("needs network namespaces")
    before, seen = two.sample("wan", across()), watch()
    prompt = two.server.submit(two.workflow("wan", seen.step(), across(), steps=2000).nodes)
    until(lambda: seen.path.stat().st_size)
    two.network.cable("down")
    try:
        with pytest.raises(
            Failed, match=r"rank \d on box/cpu failed: the link to its machine was lost"
        ):
            two.server.wait(prompt, patience=60)
        until(lambda: two.server.log.read_text().count("box/cpu has left") == 2)
        alone = two.sample("wan", across())
        assert "No worker has joined for box/cpu" in alone.notices("ParallelConfig")
        assert alone.differs_by(before) < EXACT
        until(lambda: len(two.box.children(recursive=True)) == 2)  # the agents, and no rank
    finally:
        two.network.cable("up")
    until(lambda: two.server.log.read_text().count("box/cpu has joined") == 4)
    assert torch.equal(two.sample("wan", across()).value, before.value)


@pytest.mark.slow
def test_two_comfyuis_work_side_by_side_and_one_without_a_lobby_stays_on_loopback(two, comfy):
    servers = two.server, comfy.server
    prompts = [
        server.submit(comfy.workflow("wan", comfy.parallel(2), steps=10).nodes)
        for server in servers
    ]
    results = [server.wait(prompt).outputs for server, prompt in zip(servers, prompts, strict=True)]
    assert [one["BlockstrideParallelConfig"]["blockstride"][0]["devices"] for one in results] == [
        ["cpu", "cpu"]
    ] * 2
    assert torch.equal(*(torch.load(one["RigSave"]["saved"][0]) for one in results))
    assert "No worker has joined" in comfy.sample("wan", across()).notices("ParallelConfig")
    host = psutil.Process(comfy.server.process.pid)
    assert (
        len([one for one in host.net_connections() if one.status == psutil.CONN_LISTEN]) == 1
    )  # ComfyUI's own
    assert {
        one.laddr.ip for process in (host, *comfy.ranks()) for one in process.net_connections()
    } == {"127.0.0.1"}
    listening = psutil.Process(two.server.process.pid).net_connections()
    assert {one.laddr.ip for one in listening if one.status == psutil.CONN_LISTEN} <= {
        "127.0.0.1",
        two.network.address,
    }
