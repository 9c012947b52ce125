"""A headless ComfyUI with Blockstride in it, and a client for its API.

It writes only under the folder it is given.
"""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..dev import ROOT, link

Workflow = dict[str, dict[str, Any]]
"""A graph of nodes by id, in ComfyUI's API format."""
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Failed(RuntimeError):
    """ComfyUI refused a workflow, or one of its nodes raised."""


@dataclass(frozen=True)
class Result:
    """The outputs of a workflow by node id, and how long ComfyUI took to run it."""

    outputs: dict[str, Any]
    seconds: float

    def reports(self) -> dict[str, Any]:
        """Return the last report of each Blockstride node."""
        return {
            node: output["blockstride"][-1]
            for node, output in self.outputs.items()
            if "blockstride" in output
        }


class Server:
    """A ComfyUI process. Entering it waits until it answers, and leaving it kills it."""

    def __init__(
        self,
        base: Path,
        flags: Sequence[str] = (),
        packs: Mapping[str, Path] | None = None,
        env: Mapping[str, str] | None = None,
        comfyui: Path | None = None,
    ) -> None:
        packs = packs or {"blockstride": ROOT}
        (base / "custom_nodes").mkdir(parents=True)
        for name, folder in packs.items():
            link(base / "custom_nodes" / name, folder)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.base = base
        self.url = f"http://127.0.0.1:{port}"
        self.log = base / "comfyui.log"
        main_script = Path(comfyui or os.environ["COMFYUI_PATH"]) / "main.py"
        command = [
            sys.executable,
            str(main_script),
            "--port",
            str(port),
            "--base-directory",
            str(base),
            "--database-url",
            "sqlite:///:memory:",
            "--disable-api-nodes",
            "--disable-all-custom-nodes",
            "--whitelist-custom-nodes",
            *packs,
            "--disable-auto-launch",
            *flags,
        ]
        environment = {**os.environ, "PYTHONPATH": "", "PYTHONUTF8": "1", **(env or {})}
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                command, cwd=base, env=environment, stdout=log, stderr=log
            )

    def __enter__(self) -> "Server":
        try:
            while True:
                try:
                    self.get("/queue")
                    return self
                except OSError:
                    self._pause(0.2)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        self.process.kill()  # its ranks follow
        self.process.wait()

    def get(self, path: str, body: Any = None) -> bytes:
        """Return the response to a GET request, or to a POST if there is a body."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            with _OPENER.open(request, timeout=60) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            raise Failed(error.read().decode(errors="replace")) from None

    def submit(self, workflow: Workflow, client: str | None = None) -> str:
        """Queue a workflow, and return its prompt id."""
        body: dict[str, Any] = {"prompt": workflow}
        if client:
            body["client_id"] = client
        answer = json.loads(self.get("/prompt", body))
        if answer["node_errors"]:
            raise Failed(json.dumps(answer["node_errors"]))
        return str(answer["prompt_id"])

    def wait(self, prompt: str, patience: float = 3600) -> Result:
        """Return a prompt's result, waiting at most `patience` seconds for it."""
        submitted = time.monotonic()
        while not (entry := json.loads(self.get(f"/history/{prompt}")).get(prompt)):
            waited = time.monotonic() - submitted
            if waited > patience:
                raise TimeoutError(f"ComfyUI gave no result in {patience:g} s")
            # Poll less and less often, since frequent polling would slow a long run.
            self._pause(min(1, 0.02 + waited / 10))
        events = dict(entry["status"]["messages"])
        if error := events.get("execution_error"):
            raise Failed(f"{error['node_type']}: {error['exception_message'].strip()}")
        if "execution_success" not in events:
            raise Failed("interrupted")
        start = events["execution_start"]["timestamp"]
        end = events["execution_success"]["timestamp"]
        return Result(entry["outputs"], (end - start) / 1000)

    def run(self, workflow: Workflow, patience: float = 3600) -> Result:
        return self.wait(self.submit(workflow), patience)

    def _pause(self, seconds: float) -> None:
        """Sleep, or raise if ComfyUI has stopped."""
        if self.process.poll() is not None:
            raise Failed(
                f"ComfyUI stopped. Its log ends:\n{self.log.read_text('utf-8', 'replace')[-4000:]}"
            )
        time.sleep(seconds)
