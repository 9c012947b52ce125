"""Answers what the scripts in web/ ask of the server."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from aiohttp import web
from server import PromptServer

from nodes import NODE_DISPLAY_NAME_MAPPINGS

from ....core.comm import cards
from ....core.comm.devices import parse_devices, parse_speeds
from ....core.comm.layout import AXES
from ....core.comm.parallel_config import ParallelConfig
from ....tools.editor import files, rules
from ....tools.editor.changes import Changes
from ....tools.editor.graph import NotAWorkflow
from ..ranks import pool
from . import past_runs

_MAX_DIGITS = 9

Answer = dict[str, Any]


def install(server: PromptServer) -> None:
    server.routes.post("/blockstride/edit/{how:accelerate|exact|remove}")(_edit)
    server.routes.get("/blockstride/layout")(_layout)
    server.routes.post("/blockstride/reports")(_reports)


async def _edit(request: web.Request) -> web.Response:
    """Answer with the workflow in the body, once Accelerate has been put in or taken out."""
    only = request.query.get("only")
    edit = _edit_for(request.match_info["how"], None if only is None else set(only.split(",")))

    def answer(body: bytes) -> Answer:
        workflow = files.parsed(body)
        changes = edit(workflow, titles=NODE_DISPLAY_NAME_MAPPINGS)
        return {"workflow": workflow, **asdict(changes)}

    return await _answer_in_thread(request, answer, "changed")


def _edit_for(how: str, only: set[str] | None) -> Callable[..., Changes]:
    """Return a command of the editor. With `only`, it acts on the added nodes of those ids."""
    if how == "remove":
        return partial(rules.remove, only=only)
    if how == "exact" and only is not None:
        return partial(rules.set_to_exact, only=only)
    return partial(rules.accelerate, quality="exact" if how == "exact" else "close")


async def _reports(request: web.Request) -> web.Response:
    """Answer with the reports of the latest run of the workflow in the body."""

    def answer(body: bytes) -> Answer:
        workflow = files.parsed(body)
        if not isinstance(workflow, dict) or not isinstance(workflow.get("nodes"), list):
            raise NotAWorkflow("it has no list of nodes")
        history = PromptServer.instance.prompt_queue.get_history(max_items=past_runs.MAX_RUNS)
        return past_runs.reports_for(workflow, history)

    return await _answer_in_thread(request, answer, "read")


async def _answer_in_thread(
    request: web.Request, answer: Callable[[bytes], Answer], verb: str
) -> web.Response:
    """Work on a large workflow without holding up the server.

    `verb` says what failed, if it is unreadable.
    """
    try:
        body = await request.read()
        return await asyncio.to_thread(lambda: web.json_response(answer(body)))
    except NotAWorkflow as error:
        message = f"The workflow can't be {verb}, because {error}."
        return web.json_response({"error": message}, status=400)


async def _layout(request: web.Request) -> web.Response:
    return web.json_response(describe_layout(request.query))


def describe_layout(query: Mapping[str, str]) -> Answer:
    """Return what Parallel Config would do with the inputs in the query. It starts nothing."""
    machine = _describe_machine()
    try:
        layout, notices = pool.fit(_config_in(query))
    except ValueError as error:
        return machine | {"error": str(error)}
    summary = str(layout)
    devices = list(layout.devices)
    if layout.size() == 1 and len(devices) > 1:
        summary = f"the planner will choose among {', '.join(devices)}"
    elif layout.size() == 1:
        devices = []
    choice = {"summary": summary, "notices": notices, "devices": devices, **layout.degrees}
    return machine | choice


def _describe_machine() -> Answer:
    local = [
        {"device": gpu, "name": cards.properties(gpu).name, "memory": cards.memory(gpu)}
        for gpu in pool.gpus()
    ]
    remote = [{"device": device} for device in pool.remote_devices()]
    ranks = [{"device": device, "state": state} for device, state in pool.POOL.states()]
    return {"found": [*local, *remote], "ranks": ranks}


def _config_in(query: Mapping[str, str]) -> ParallelConfig:
    names = [name for name in (*AXES, "bands") if name in query]
    degrees: dict[str, Any] = {name: _whole_number(name, query[name].strip()) for name in names}
    devices = parse_devices(query.get("devices", ""))
    speeds = parse_speeds(query.get("speeds", ""))
    return ParallelConfig(devices, speeds, **degrees)


def _whole_number(name: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS):
        raise ValueError(f"{name} is {text[:40]!r}. Set it to a whole number from 1 up.")
    return int(text)
