"""Pays for start-up, loading and compiling before a server's first request, by a few steps of a workflow."""

import asyncio
import copy
import logging
import re
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import execution
from aiohttp import web
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy_execution.graph_utils import is_link

import nodes

from ....core.base.sizes import parse_sizes
from ....core.workers.settings import text_of
from ....tools.editor.files import MAX_BYTES, parsed
from ....tools.editor.graph import NotAWorkflow
from ..tuning.schedules import thinned
from .input_order import model_first

NODE = "BlockstrideWarmUpSteps"
MAX_STEPS = 100
_STEPS = 3  # the fewest in which every layout has run as it will later
Workflow = dict[str, dict[str, Any]]


def shortened(model: ModelPatcher, steps: int) -> ModelPatcher:
    def sample(
        executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return executor(
            noise, latent, sampler, thinned(sigmas, min(steps, len(sigmas) - 1)), *args, **kwargs
        )

    model = model.clone()  # outermost, so that the other wrappers see the steps that run
    model.wrappers[WrappersMP.OUTER_SAMPLE] = {
        NODE: [sample],
        **model.wrappers.get(WrappersMP.OUTER_SAMPLE, {}),
    }
    return model


@dataclass(frozen=True)
class Run:
    size: str
    prompt: Workflow
    ends: list[str]


def _parsed(data: bytes, what: str) -> Any:
    try:
        return parsed(data)
    except NotAWorkflow as error:
        raise ValueError(f"{what} can't be read: {error}.") from None


def _checked(workflow: Any) -> Workflow:
    if isinstance(workflow, dict) and isinstance(workflow.get("nodes"), list):
        raise ValueError("The workflow is in the canvas's format. Save it with Export (API).")
    if not (isinstance(workflow, dict) and workflow):
        raise ValueError("The workflow must be an object of nodes, as Export (API) saves it.")
    for key, node in workflow.items():
        if not (isinstance(node, dict) and isinstance(node.get("inputs"), dict)):
            raise ValueError(
                f"Node {key[:40]!r} has no inputs. Save the workflow with Export (API)."
            )
        if str(node.get("class_type")) not in nodes.NODE_CLASS_MAPPINGS:
            raise ValueError(
                f"Node {key[:40]!r} is a {str(node.get('class_type'))[:80]!r}, which is not installed."
            )
    return workflow


def _run(workflow: Workflow, size: dict[str, int], steps: int) -> Run:
    """The extra nodes also keep a real request from being served a warm-up's result out of ComfyUI's cache."""
    prompt, ends, sized, tag = (
        copy.deepcopy(workflow),
        [],
        not size,
        f"warm-up {uuid.uuid4().hex[:8]}",
    )

    def add(kind: str, **inputs: Any) -> str:
        prompt[key := f"{tag} {len(prompt)}"] = {"class_type": kind, "inputs": inputs}
        return key

    for node in list(prompt.values()):
        kind, inputs = nodes.NODE_CLASS_MAPPINGS[node["class_type"]], node["inputs"]
        groups = (kind.INPUT_TYPES().get(group) or {} for group in ("required", "optional"))
        types = {name: spec[0] for group in groups for name, spec in group.items()}
        links = [name for name, value in inputs.items() if is_link(value)]
        if (
            "LATENT" in kind.RETURN_TYPES
            and "LATENT" not in map(types.get, links)
            and set(size) <= set(types)
        ):
            inputs.update(size)
            sized = True
        for name in (
            name
            for name in links
            if types.get(name) == "MODEL" and "MODEL" not in kind.RETURN_TYPES
        ):
            inputs[name] = [add(NODE, model=inputs[name], steps=steps), 0]
        if getattr(
            kind, "OUTPUT_NODE", False
        ):  # what it would be given is made, and nothing is saved
            ends += [add("PreviewAny", source=value) for value in inputs.values() if is_link(value)]
    if not sized:
        raise ValueError(
            f"No node of the workflow makes a latent from {', '.join(size)}. Leave the sizes out."
        )
    if not ends:
        raise ValueError("The workflow has no output node, so nothing in it would run.")
    return Run(
        "x".join(map(str, size.values())) or "as saved",
        model_first({"prompt": prompt})["prompt"],
        ends,
    )


async def _runs(workflow: Any, sizes: Any, steps: Any) -> list[Run]:
    """Raises `ValueError` before anything is queued."""
    if not re.fullmatch(r"\d{1,3}", str(steps).strip()) or not 0 < int(steps) <= MAX_STEPS:
        raise ValueError(
            f"steps is {str(steps)[:40]!r}. Set it to a whole number from 1 to {MAX_STEPS}."
        )
    runs = [
        _run(_checked(workflow), size, int(steps))
        for size in parse_sizes(sizes, ("width", "height", "length"))
    ]
    for run in runs:
        try:
            valid, error, _, by_node = await execution.validate_prompt(
                str(uuid.uuid4()), run.prompt, run.ends
            )
        except Exception as cause:
            raise ValueError(f"ComfyUI can't read the workflow ({cause!r}).") from None
        if by_node or not valid:
            causes = (
                f"{one['class_type']}: {e['message']}, {e['details']}"
                for one in by_node.values()
                for e in one["errors"]
            )
            raise ValueError(
                f"ComfyUI refuses the workflow ({run.size}). {next(causes, error and error['message'])}."
            )
    return runs


class WarmUp:
    """The state is that of the latest, and `ready` if there has been none."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._state: dict[str, Any] = {"state": "ready", "runs": []}
        self._task: asyncio.Task[None] | None = None

    async def ready(self, request: web.Request) -> web.Response:
        return web.json_response(
            self._state, status=200 if self._state["state"] == "ready" else 503
        )

    async def post(self, request: web.Request) -> web.Response:
        """Answers when it is done."""
        try:
            if not isinstance(body := _parsed(await request.read(), "The request"), dict):
                raise ValueError('The request must be an object with a "workflow".')
            runs = await _runs(body.get("workflow"), body.get("sizes"), body.get("steps", _STEPS))
        except ValueError as error:
            return web.json_response({"error": str(error)}, status=400)
        if self._state["state"] == "warming":
            return web.json_response({"error": "Another warm-up is running."}, status=409)
        await asyncio.shield(self._begin(runs))
        return await self.ready(request)

    async def at_start(self, app: web.Application) -> None:
        """By now every pack has its nodes registered, and no request has been taken."""
        if not (path := text_of("WARM_UP")):
            return
        try:
            with open(path, "rb") as file:
                workflow = _parsed(file.read(MAX_BYTES + 1), "The workflow")
            self._begin(
                await _runs(workflow, text_of("WARM_UP_SIZES"), text_of("WARM_UP_STEPS") or _STEPS)
            )
        except (ValueError, OSError) as error:
            self._fail(f"BLOCKSTRIDE_WARM_UP: {error}")

    def _begin(self, runs: Sequence[Run]) -> "asyncio.Task[None]":
        self._state = {"state": "warming", "runs": []}
        self._task = asyncio.create_task(self._work(runs))
        return self._task

    def _fail(self, cause: str) -> None:
        self._state |= {"state": "failed", "error": cause}
        logging.error("Blockstride: the warm-up failed. %s", " ".join(cause.split()))

    async def _work(self, runs: Sequence[Run]) -> None:
        server, queue, began = self._server, self._server.prompt_queue, time.perf_counter()
        for run in runs:
            name, start, server.number = str(uuid.uuid4()), time.perf_counter(), server.number + 1
            queue.put(
                (
                    server.number - 1,
                    name,
                    run.prompt,
                    {"create_time": int(time.time() * 1000)},
                    run.ends,
                    {},
                )
            )
            while any(
                item[1] == name for items in queue.get_current_queue_volatile() for item in items
            ):
                await asyncio.sleep(0.1)
            entry = queue.get_history(name).get(name)
            queue.delete_history_item(name)
            events = dict(entry["status"]["messages"]) if entry else {}
            if error := events.get("execution_error"):
                return self._fail(
                    f"{error['node_type']} ({run.size}): {error['exception_message'].strip()}"
                )
            if "execution_success" not in events:
                return self._fail("It was cancelled.")
            reports = {
                node: output["blockstride"]
                for node, output in entry["outputs"].items()
                if "blockstride" in output
            }
            self._state["runs"].append(
                {"size": run.size, "seconds": time.perf_counter() - start, "reports": reports}
            )
        self._state["state"] = "ready"
        logging.info("Blockstride: ready, after a warm-up of %.1f s.", time.perf_counter() - began)


def install(server: Any) -> None:
    warm_up = WarmUp(server)
    server.routes.get("/blockstride/ready")(warm_up.ready)
    server.routes.post("/blockstride/warm-up")(warm_up.post)
    server.app.on_startup.append(warm_up.at_start)
