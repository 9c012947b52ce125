"""Says what a node did: on the node, in the log and in the API's history."""

import html
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from server import PromptServer

from ...core.base.notices import codes_of
from .compat import executing

OWN_PROCESS = "ComfyUI's own process"
"""What notices call the process that is no rank."""


def _running_workflow(server: Any) -> Any:
    """Its id, which tells the browser's tabs apart."""
    for _, _, _, extra, *_ in list(server.prompt_queue.currently_running.values()):
        with suppress(LookupError, TypeError):
            return extra["extra_pnginfo"]["workflow"]["id"]


@dataclass(frozen=True)
class Reporter:
    title: str
    node: str | None
    """None keeps quiet."""
    panel: bool = False
    """Whether the node has a panel in web/, which shows its reports in place of the stock line of text."""

    @property
    def watched(self) -> bool:
        return bool(
            self.node and getattr(getattr(PromptServer, "instance", None), "client_id", None)
        )

    def show(self, entry: Mapping[str, Any], outside: str = "") -> None:
        """On the node's panel, in the browser that queued the prompt. `outside` is for those who can't see that."""
        if self.watched:
            server = PromptServer.instance
            run = len(
                executing()
                .get("ui_outputs", {})
                .get(self.node, {})
                .get("output", {})
                .get("blockstride", ())
            )
            message = {
                "node": self.node,
                "workflow": _running_workflow(server),
                "entry": entry,
                "run": run,
            }
            server.send_sync("blockstride", message | {"outside": outside}, server.client_id)

    def say(
        self, line: str, notices: Sequence[str], figures: Mapping[str, Any] | None = None, seconds: float | None = None,
        timing: str = "",
    ) -> dict[str, Any]:  # fmt: skip
        """Returns the history's entry. A node that has a `ui` output of its own must put it there.

        `timing` is a sentence that stands in place of the bare seconds.
        """
        summary = line if seconds is None or timing else f"{line}, {seconds:.1f} s"
        entry: dict[str, Any] = {
            "summary": summary,
            "notices": list(map(str, notices)),
            "notice_codes": codes_of(notices),
            "seconds": seconds,
            **(figures or {}),
        }
        if self.node is None:
            return entry
        text = " ".join(filter(None, [f"{summary}.", timing, entry.get("reason"), *notices]))
        logging.log(
            logging.WARNING if notices else logging.INFO,
            "Blockstride %s: %s",
            self.title,
            " ".join(text.split()),
        )
        if self.panel:
            self.show(entry, text if timing else "")
        outermost = self.node.partition(":")[0]  # a panel can't be seen from outside its subgraph
        face = (
            self.node
            if not self.panel
            else outermost
            if timing and outermost != self.node
            else None
        )
        if face and (
            server := getattr(PromptServer, "instance", None)
        ):  # the frontend reads this text as HTML
            server.send_progress_text(
                html.escape(text[0].upper() + text[1:], False), face, server.client_id
            )
        self._record(entry)
        return entry

    def stayed(self, notice: str) -> None:
        """For a parallel node that leaves the work to ComfyUI's own process."""
        self.say("one process", [notice], {"devices": []})

    def _record(self, entry: dict[str, Any]) -> None:
        """A node that patches a model has returned, perhaps many prompts ago, by the time its work is done."""
        if "ui_outputs" not in (running := executing()):
            return
        outputs, prompt, node = running["ui_outputs"], running["dynprompt"], self.node
        meta = {
            "node_id": node,
            "display_node": prompt.get_display_node_id(node),
            "parent_node": prompt.get_parent_node_id(node),
            "real_node_id": prompt.get_real_node_id(node),
        }
        earlier = outputs.get(node, {}).get("output", {}).get("blockstride", [])
        outputs[node] = {"meta": meta, "output": {"blockstride": [*earlier, entry]}}
