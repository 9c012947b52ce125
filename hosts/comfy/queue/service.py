"""Connects working ahead to ComfyUI's server. The rest is imported once a prompt has to wait."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from aiohttp import web
from comfy.cli_args import args
from server import PromptServer

from .graph import ACCELERATE_NODE

if TYPE_CHECKING:
    from ....core.runtime.host import Host
    from .provider import WorkAhead

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_work_ahead: "WorkAhead | None" = None


def install(server: PromptServer) -> None:
    server.routes.get("/blockstride/queue")(_describe_queue)
    if not args.cache_none:  # ComfyUI then asks no provider
        server.add_on_prompt_handler(_on_prompt)
        server.app.middlewares.append(_notice_unloading)


def before_sampling(host: "Host") -> None:
    """Let the queue take the other cards before an accelerated run is planned, if that pays."""
    if _work_ahead:
        _work_ahead.before_sampling(host)


def _on_prompt(request: dict[str, Any]) -> dict[str, Any]:
    """Wake up if this prompt may take part. It is as the client sent it, and may be malformed."""
    global _work_ahead
    queue = PromptServer.instance.prompt_queue
    prompt = request.get("prompt")
    all_nodes = prompt.values() if isinstance(prompt, dict) else ()
    has_accelerate = any(
        isinstance(node, dict) and node.get("class_type") == ACCELERATE_NODE for node in all_nodes
    )
    if has_accelerate and queue.get_tasks_remaining():
        from .provider import WorkAhead

        _work_ahead = _work_ahead or WorkAhead(queue)
        _work_ahead.wake()
    return request


@web.middleware
async def _notice_unloading(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Pass *unload models* on to the workers. ComfyUI itself acts on it only between prompts."""
    response = await handler(request)
    is_free_route = request.method == "POST" and request.path in ("/free", "/api/free")
    if _work_ahead and is_free_route and response.status == web.HTTPOk.status_code:
        flags = await request.json()
        if flags.get("unload_models") or flags.get("free_memory"):
            _work_ahead.unload(frees_ram=bool(flags.get("free_memory")))
    return response


async def _describe_queue(request: web.Request) -> web.Response:
    """Answer with what each card is doing for the queue, and the bytes of results that wait."""
    if not _work_ahead:
        return web.json_response({"cards": [], "held_bytes": 0})
    client_id = request.query.get("client_id")
    return web.json_response(await asyncio.to_thread(_work_ahead.describe, client_id))
