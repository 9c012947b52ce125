"""Pays for start-up, loading and compiling before a server's first request."""

import asyncio
import logging
import time
import uuid
from collections.abc import Sequence
from typing import Any

from aiohttp import web
from server import PromptServer

from ....core.workers.settings import read_variable
from ....tools.editor.files import MAX_BYTES, parsed
from ....tools.editor.graph import NotAWorkflow
from .warm_up_prompts import DEFAULT_STEPS, WarmUpPrompt, make_prompts

_POLL_SECONDS = 0.1


def install(server: PromptServer) -> None:
    warm_up = WarmUp(server)
    server.routes.get("/blockstride/ready")(warm_up.ready)
    server.routes.post("/blockstride/warm-up")(warm_up.post)
    server.app.on_startup.append(warm_up.at_start)


class WarmUp:
    """Runs warm-ups through ComfyUI's queue, one at a time, and keeps the status of the latest."""

    def __init__(self, server: PromptServer) -> None:
        self._server = server
        self._status: dict[str, Any] = {"state": "ready", "runs": []}
        self._task: asyncio.Task[None] | None = None  # asyncio would drop a task that nobody holds

    async def ready(self, request: web.Request) -> web.Response:
        is_ready = self._status["state"] == "ready"
        return web.json_response(self._status, status=200 if is_ready else 503)

    async def post(self, request: web.Request) -> web.Response:
        """Warm up as the request asks, and answer when that is done."""
        try:
            body = _parse(await request.read(), "The request")
            if not isinstance(body, dict):
                raise ValueError('The request must be an object with a "workflow".')
            steps = body.get("steps", DEFAULT_STEPS)
            prompts = await make_prompts(body.get("workflow"), body.get("sizes"), steps)
        except ValueError as error:
            return web.json_response({"error": str(error)}, status=400)
        if self._status["state"] == "warming":
            return web.json_response({"error": "Another warm-up is running."}, status=409)
        await asyncio.shield(self._begin(prompts))
        return await self.ready(request)

    async def at_start(self, app: web.Application) -> None:
        """Warm up as the environment asks.

        By now all packs have their nodes, and no request has come.
        """
        path = read_variable("WARM_UP")
        if not path:
            return
        try:
            with open(path, "rb") as file:
                workflow = _parse(file.read(MAX_BYTES + 1), "The workflow")
            steps = read_variable("WARM_UP_STEPS") or DEFAULT_STEPS
            self._begin(await make_prompts(workflow, read_variable("WARM_UP_SIZES"), steps))
        except (ValueError, OSError) as error:
            self._fail(f"BLOCKSTRIDE_WARM_UP: {error}")

    def _begin(self, prompts: Sequence[WarmUpPrompt]) -> "asyncio.Task[None]":
        self._status = {"state": "warming", "runs": []}
        self._task = asyncio.create_task(self._run_all(prompts))
        return self._task

    def _fail(self, cause: str) -> None:
        self._status |= {"state": "failed", "error": cause}
        logging.error("Blockstride: the warm-up failed. %s", " ".join(cause.split()))

    async def _run_all(self, prompts: Sequence[WarmUpPrompt]) -> None:
        start = time.perf_counter()
        for prompt in prompts:
            prompt_start = time.perf_counter()
            entry = await self._run(prompt)
            failure = _failure_in(entry, prompt)
            if failure:
                self._fail(failure)
                return
            outputs = entry["outputs"].items()
            reports = {
                node_id: output["blockstride"]
                for node_id, output in outputs
                if "blockstride" in output
            }
            seconds = time.perf_counter() - prompt_start
            self._status["runs"].append(
                {"size": prompt.size, "seconds": seconds, "reports": reports}
            )
        self._status["state"] = "ready"
        logging.info("Blockstride: ready, after a warm-up of %.1f s.", time.perf_counter() - start)

    async def _run(self, prompt: WarmUpPrompt) -> dict[str, Any]:
        """Queue a prompt, and take its entry out of the history.

        A deleted prompt has an empty one.
        """
        queue = self._server.prompt_queue
        prompt_id = str(uuid.uuid4())
        number = self._server.number
        self._server.number += 1
        extra_data = {"create_time": int(time.time() * 1000)}
        queue.put((number, prompt_id, prompt.workflow, extra_data, prompt.output_nodes, {}))
        while self._is_queued(prompt_id):
            await asyncio.sleep(_POLL_SECONDS)
        entry: dict[str, Any] = queue.get_history(prompt_id).get(prompt_id, {})
        queue.delete_history_item(prompt_id)
        return entry

    def _is_queued(self, prompt_id: str) -> bool:
        running, waiting = self._server.prompt_queue.get_current_queue_volatile()
        return any(queued_id == prompt_id for _, queued_id, *_ in (*running, *waiting))


def _failure_in(entry: dict[str, Any], prompt: WarmUpPrompt) -> str:
    """Return why the prompt of this history entry did not succeed, or nothing."""
    events = dict(entry["status"]["messages"]) if entry else {}
    error = events.get("execution_error")
    if error:
        return f"{error['node_type']} ({prompt.size}): {error['exception_message'].strip()}"
    return "" if "execution_success" in events else "It was cancelled."


def _parse(data: bytes, what: str) -> Any:
    try:
        return parsed(data)
    except NotAWorkflow as error:
        raise ValueError(f"{what} can't be read: {error}.") from None
