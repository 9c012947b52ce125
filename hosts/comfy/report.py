"""Says what a node did: on the node, in the log and in the API's history."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from server import PromptServer

import nodes

from ...core.base.notices import Notice, codes_of
from .compat import executing

OWN_PROCESS = "ComfyUI's own process"
"""What notices call the process that is no rank."""
REPORTS_KEY = "blockstride"
"""The name of our event on the websocket, and of our list in a node's history."""


@dataclass(frozen=True)
class Reporter:
    """Reports for one node."""

    title: str
    node: str | None
    """The node's id. With None, nothing is shown, logged or recorded."""
    live: bool = False
    """Whether the node's panel follows a sampler step by step. Others show only the result."""

    @property
    def watched(self) -> bool:
        """Whether a browser has queued the running prompt, and so can be sent reports."""
        return bool(self.node and getattr(_server(), "client_id", None))

    def show(self, entry: Mapping[str, Any]) -> None:
        """Show an entry on the node's panel, in the browser that queued the prompt."""
        if not self.watched:
            return
        server = PromptServer.instance
        message = {
            "node": self.node,
            "workflow": _running_workflow_id(server),
            "entry": {**entry, **_served_node()},
            "run": len(self._earlier_entries(executing().get("ui_outputs", {}))),
        }
        server.send_sync(REPORTS_KEY, message, server.client_id)

    def say(
        self,
        line: str,
        notices: Sequence[Notice],
        figures: Mapping[str, Any] | None = None,
        seconds: float | None = None,
        mentions_seconds: bool = True,
    ) -> dict[str, Any]:
        """Log, show and record a report, and return its entry in the history.

        A node that has a `ui` output of its own must put the entry there itself.
        """
        summary = f"{line}, {seconds:.1f} s" if mentions_seconds and seconds is not None else line
        entry: dict[str, Any] = {
            "summary": summary,
            "notices": list(map(str, notices)),
            "notice_codes": codes_of(notices),
            "seconds": seconds,
            **_served_node(),
            **(figures or {}),
        }
        if self.node is None:
            return entry

        sentences = [f"{summary}.", entry.get("reason"), entry.get("next_step"), *notices]
        text = " ".join(filter(None, sentences))
        level = logging.WARNING if notices else logging.INFO
        logging.log(level, "Blockstride %s: %s", self.title, " ".join(text.split()))

        self.show(entry)
        self._record(entry)
        return entry

    def stayed(self, notice: Notice) -> None:
        """Report that a parallel node has left the work to ComfyUI's own process, and why."""
        self.say("one process", [notice], {"devices": []})

    def _record(self, entry: dict[str, Any]) -> None:
        """Append an entry to the node's outputs in the history of the running prompt.

        A node that patches a model can't return it: the node has returned, perhaps many prompts
        ago, by the time that its work is done.
        """
        execution = executing()
        if "ui_outputs" not in execution:
            return
        ui_outputs = execution["ui_outputs"]
        prompt = execution["dynprompt"]
        meta = {
            "node_id": self.node,
            "display_node": prompt.get_display_node_id(self.node),
            "parent_node": prompt.get_parent_node_id(self.node),
            "real_node_id": prompt.get_real_node_id(self.node),
        }
        entries = [*self._earlier_entries(ui_outputs), entry]
        ui_outputs[self.node] = {"meta": meta, "output": {REPORTS_KEY: entries}}

    def _earlier_entries(self, ui_outputs: Mapping[Any, Any]) -> Sequence[dict[str, Any]]:
        """Return what this node has reported so far in the running prompt."""
        node_output = ui_outputs.get(self.node, {}).get("output", {})
        entries: Sequence[dict[str, Any]] = node_output.get(REPORTS_KEY, ())
        return entries


def _served_node() -> dict[str, str]:
    """Return the id and title of the running node, such as the sampler that a report is about."""
    execution = executing()
    if "unique_id" not in execution:
        return {}
    prompt = execution["dynprompt"]
    node_id = prompt.get_display_node_id(execution["unique_id"])
    node = prompt.get_node(node_id)
    meta = node.get("_meta")
    title = meta.get("title") if isinstance(meta, dict) else None
    usual_title = nodes.NODE_DISPLAY_NAME_MAPPINGS.get(node["class_type"], node["class_type"])
    return {"for_node": node_id, "for_title": str(title or usual_title)}


def _server() -> PromptServer | None:
    """Return ComfyUI's server, or None in a program that has started none."""
    return getattr(PromptServer, "instance", None)


def _running_workflow_id(server: PromptServer) -> Any:
    """Return the id of the running workflow, which tells the browser's tabs apart, or None."""
    for _, _, _, extra_data, *_ in list(server.prompt_queue.currently_running.values()):
        with suppress(LookupError, TypeError):
            return extra_data["extra_pnginfo"]["workflow"]["id"]
    return None
