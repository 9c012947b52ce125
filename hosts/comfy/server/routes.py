"""What web/ asks of the server."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from aiohttp import web
from server import PromptServer

from nodes import NODE_DISPLAY_NAME_MAPPINGS

from ....core.comm import cards
from ....core.comm.devices import parse_devices, parse_speeds
from ....core.comm.layout import AXES, ParallelConfig
from ....tools.editor import files, rules
from ....tools.editor.graph import NotAWorkflow
from ..ranks import pool
from . import past_runs

_EDITS: dict[str, Any] = {"accelerate": rules.accelerate, "remove": rules.remove}
_EDITS["exact"] = partial(rules.accelerate, cache=False)


async def _answer(
    request: web.Request, work: Callable[[bytes], dict[str, Any]], verb: str
) -> web.Response:
    try:
        return web.json_response(await asyncio.to_thread(work, await request.read()))
    except NotAWorkflow as error:
        return web.json_response(
            {"error": f"The workflow can't be {verb}, because {error}."}, status=400
        )


async def _edit(request: web.Request) -> web.Response:
    def work(text: bytes) -> dict[str, Any]:
        changes = _EDITS[request.match_info["how"]](
            workflow := files.parsed(text), titles=NODE_DISPLAY_NAME_MAPPINGS
        )
        return {"workflow": workflow, **asdict(changes)}

    return await _answer(request, work, "changed")


async def _reports(request: web.Request) -> web.Response:
    def work(text: bytes) -> dict[str, Any]:
        if not isinstance(workflow := files.parsed(text), dict) or not isinstance(
            workflow.get("nodes"), list
        ):
            raise NotAWorkflow("it has no list of nodes")
        return past_runs.reports_for(
            workflow, PromptServer.instance.prompt_queue.get_history(max_items=past_runs.MOST_RUNS)
        )

    return await _answer(request, work, "read")


def _whole(name: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise ValueError(f"{name} is {text[:40]!r}. Set it to a whole number from 1 up.")
    return int(text)


async def _layout(request: web.Request) -> web.Response:
    """What Parallel Config would do with the inputs in the query. It starts nothing."""
    given = request.query
    found = [
        {"device": gpu, "name": cards.properties(gpu).name, "memory": cards.memory(gpu)}
        for gpu in pool.gpus()
    ]
    answer: dict[str, Any] = {"found": [*found, *({"device": device} for device in pool.remote())]}
    answer["ranks"] = [{"device": device, "state": state} for device, state in pool.POOL.states()]
    try:
        degrees: dict[str, Any] = {
            name: _whole(name, given[name].strip()) for name in (*AXES, "bands") if name in given
        }
        config = ParallelConfig(
            parse_devices(given.get("devices", "")),
            parse_speeds(given.get("speeds", "")),
            **degrees,
        )
        layout, notices = pool.fit(config)
    except ValueError as error:
        return web.json_response(answer | {"error": str(error)})
    planned = layout.size() == 1 and len(layout.devices) > 1
    line = f"the planner will choose among {', '.join(layout.devices)}" if planned else str(layout)
    devices = list(layout.devices) if planned or layout.size() > 1 else []
    return web.json_response(
        answer | {"summary": line, "notices": notices, "devices": devices, **layout.degrees}
    )


def install(server: Any) -> None:
    server.routes.post(f"/blockstride/edit/{{how:{'|'.join(_EDITS)}}}")(_edit)
    server.routes.get("/blockstride/layout")(_layout)
    server.routes.post("/blockstride/reports")(_reports)
