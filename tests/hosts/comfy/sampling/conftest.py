"""The cross product of families, axes and techniques needs no server: ComfyUI's executor runs in
this process.

Its nodes, loaders and samplers are the stock ones, and one pool of real ranks lasts for all these
tests.
"""

import asyncio
import gc
import importlib
import json
import os
import re
import uuid
from types import SimpleNamespace

import psutil
import pytest

from blockstride.demo.server import Failed, Result
from blockstride.dev import ROOT, link


class Executor:
    """As much of a `Server` as these tests use."""

    def __init__(self, base):
        importlib.import_module(
            "utils.install_util"
        )  # as main.py does, before comfy/utils.py can hide it
        import execution
        import folder_paths
        from comfy.cli_args import args

        import nodes

        args.fp32_unet = args.fp32_vae = args.deterministic = (
            True  # by now, the last reaches only the ranks
        )
        for kind in (base / "models").iterdir():
            folder_paths.add_model_folder_path(kind.name, str(kind))
        for name in ("output", "temp", "user"):
            getattr(folder_paths, f"set_{name}_directory")(str(base / name))
        asyncio.run(nodes.init_builtin_extra_nodes())
        for pack in (ROOT / "hosts/comfy/loader.py", base / "testbed", base / "probes"):
            assert asyncio.run(nodes.load_custom_node(str(pack)))
        gc.collect()
        gc.freeze()
        listener = SimpleNamespace(
            client_id=None, last_node_id=None, send_sync=lambda *message: None
        )
        self._executor = execution.PromptExecutor(
            listener, execution.CacheType.LRU, {"lru": 150, "ram": 0, "ram_inactive": 0}
        )
        self._validate, self.base, self.process = execution.validate_prompt, base, psutil.Process()
        self._plain = {}

    def run(self, workflow, patience=None):
        """Many tests compare with the same plain run.

        It is made once, unless one test asks for it twice.
        """
        key, test = (
            re.sub(r'"nonce": "\w*"', "", json.dumps(workflow)),
            os.environ["PYTEST_CURRENT_TEST"],
        )
        if re.search(r'"Blockstride(?!DemoPrompt)|path|CountCaches', key):
            return self._execute(workflow)
        asker, result = self._plain.get(key, (test, None))
        self._plain[key] = test, self._execute(workflow) if asker == test else result
        return self._plain[key][1]

    def _execute(self, workflow):
        name = uuid.uuid4().hex
        valid, error, outputs, by_node = asyncio.run(self._validate(name, workflow, None))
        if by_node or not valid:
            raise Failed(f"{error} {by_node}")
        self._executor.execute(workflow, name, {}, outputs)
        events = dict(self._executor.status_messages)
        if error := events.get("execution_error"):
            raise Failed(f"{error['node_type']}: {error['exception_message'].strip()}")
        if "execution_success" not in events:
            raise Failed("interrupted")
        return Result(self._executor.history_result["outputs"], 0.0)


@pytest.fixture(scope="session")
def comfy(driver, model_folder, tmp_path_factory):
    base = tmp_path_factory.mktemp("executor")
    for name, folder in {
        "models": model_folder,
        "testbed": ROOT / "testbed/pack",
        "probes": ROOT / "tests/pack",
    }.items():
        link(base / name, folder)
    return driver(Executor(base))


@pytest.fixture
def slow_cpus(comfy, monkeypatch):
    """Shows the planner CPUs so slow that ranks pay even for a miniature.

    Gives the pool, which forgets failures.
    """
    from blockstride.core.comm.hardware import Card, Link, Machine, Rates
    from blockstride.core.workers import survey
    from blockstride.hosts.comfy.ranks.pool import POOL
    from blockstride.hosts.comfy.sampling.host import ComfyHost

    def measured(devices, dtype):
        cards = tuple(Card(device, 1e12, 1e6, 1e6 * len(devices), 1e10) for device in devices)
        return Machine(cards, (Link(1e9, 1e-4),) * (len(devices) - 1))

    monkeypatch.setattr(survey, "_FLOPS_OF_A_CPU", 1e6)
    monkeypatch.setattr(ComfyHost, "measured", staticmethod(measured))
    monkeypatch.setattr(
        ComfyHost, "rates", staticmethod(lambda devices, *rest: (Rates(),) * len(devices))
    )
    monkeypatch.setattr(POOL, "_failures", {})
    return POOL
