"""Counts the published workflows whose samplers may run ahead when only the seed changes.

It takes a folder of workflows as the canvas saves them, adds Accelerate to each, and applies the
queue's rules to the graph. It runs nothing, so nodes that a trial would refuse are not counted as
obstacles. Neither are nodes that declare a change in every prompt, or ComfyUI's evictions.

Other packs need not be installed. Their nodes' types come from the canvas, and whether one saves,
shows or switches is guessed from its name. A workflow that can't be judged counts as held back.
"""

import argparse
import asyncio
import json
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from .. import comfy_entrypoint
from ..hosts.comfy.queue.graph import Graph, may_hold_a_model
from ..hosts.comfy.queue.rules import Cached, Knowledge, Plan, plan_ahead
from ..tools.editor import graph as canvas
from ..tools.editor import rules as editor
from ..tools.editor.canvas_reading import Saved, list_in, objects_in
from ..tools.editor.node_types import ACCELERATE
from ..tools.editor.samplers import samplers
from ..tools.editor.tracing import traverse

_WIRING = {"Reroute", "Reroute (rgthree)", "SetNode", "GetNode"}
_FRONTEND_ONLY = re.compile(r"^(PrimitiveNode|Note|MarkdownNote)$|^(Fast |Mute /|Label).*rgthree")
_BROADCASTS = re.compile(r"(Anything|Prompts) Everywhere")
_GROUP_NODE_PREFIXES = "workflow>", "workflow/"
_ACTS_IF_LAST = re.compile(
    r"save|preview|show|display|view|compar|combine|output|print|notif|video", re.I
)
_ALWAYS_ACTS = re.compile(
    r"sampler.*\(eff|^(easy|ttN) .*(sampler|detailerfix)|^(show|preview|display|save|image save )"
    r"(?!.*\(Image Saver\))|^Image Saver( Simple)?$|^Image Save$|easy (show|clean|clear)"
    r"|VideoCombine|PurgeVRAM|PlaySound|imageOutput|debug",
    re.I,
)
_GIVES_ANY_TYPE = re.compile(r"\bany|ImpactSwitch|LazySwitch|ifElse", re.I)
"""The canvas shows the type of what is linked to such a node, but its class declares `*`."""
_IS_LAZY = re.compile(r"(switch|ifElse|conditional)(?!.*rgthree)", re.I)
_SEED_NAME = re.compile(r"seed(?!vr)|random|wildcard", re.I)
_SEED_CONTROLS = "fixed", "increment", "decrement", "randomize"
_PICTURE_TYPES = {"LATENT", "IMAGE"}


class Placed(NamedTuple):
    """A node in one use of its subgraph."""

    node: canvas.Node
    uses: tuple[canvas.Node, ...] = ()
    """The subgraph nodes around it, outermost first."""

    @property
    def id(self) -> str:
        return ":".join(str(node.id) for node in (*self.uses, self.node))


class Output(NamedTuple):
    """Where an input's value is made."""

    source: Placed
    slot: int


class Cause(NamedTuple):
    """Why a workflow is held back."""

    class_type: str
    reason: str


@dataclass(frozen=True)
class Verdict:
    """Which of a workflow's samplers may run ahead."""

    is_first_ahead: bool = False
    cause: Cause | None = None
    """It is None if all of them may."""


@dataclass
class Survey:
    """What a folder of workflows has shown."""

    read: int = 0
    unreadable: int = 0
    verdicts: dict[Path, Verdict] = field(default_factory=dict)
    """There is one for each workflow that gets Accelerate."""


async def start_comfyui(folder: str) -> None:
    """Load ComfyUI's nodes and ours on the CPU. ComfyUI keeps its files in the folder."""
    import comfy.options

    comfy.options.enable_args_parsing()
    Path(folder, "user").mkdir()
    with patch.object(sys, "argv", [sys.argv[0], "--cpu", "--base-directory", folder]):
        import comfy.cli_args
    import utils.install_util  # noqa: F401  (before another package takes the name utils)

    # isort: split
    import server

    import nodes

    server.PromptServer(asyncio.get_running_loop())
    await nodes.init_extra_nodes(init_custom_nodes=False)
    for node_class in await comfy_entrypoint().get_node_list():
        nodes.NODE_CLASS_MAPPINGS[node_class.GET_SCHEMA().node_id] = node_class


def _running_nodes(level: canvas.Level, uses: tuple[canvas.Node, ...] = ()) -> Iterator[Placed]:
    """Yield the nodes that the frontend would put into the prompt, with subgraphs flattened."""
    for node in level.nodes:
        if node.off or node in uses or node.kind in _WIRING:
            continue
        if node.inner:
            yield from _running_nodes(node.inner, (*uses, node))
        elif not _FRONTEND_ONLY.search(node.kind) and not _BROADCASTS.search(node.kind):
            yield Placed(node, uses)


def _resolve(link: canvas.Link | None, uses: tuple[canvas.Node, ...]) -> Output | None:
    """Return the output that feeds a link, or None if it brings a constant or nothing."""
    wanted_type = link.type if link else "*"
    seen = set()
    while link and (link, uses) not in seen:
        seen.add((link, uses))
        source = link.source
        if source.off == "muted" or _FRONTEND_ONLY.search(source.kind):
            return None
        if source.kind in _WIRING:
            link = next(iter(source.inputs.values()), None)
        elif source.off:
            link = _bypassed_input(link, wanted_type)
        elif source.inner:
            link = source.inner.results.get(link.slot)
            uses = (*uses, source)
        elif source.kind:
            return Output(Placed(source, uses), link.slot)
        elif uses and link.slot < len(source.level.ports):  # it comes into a subgraph
            link = uses[-1].inputs.get(source.level.ports[link.slot])
            uses = uses[:-1]
        else:
            return None
    return None


def _bypassed_input(link: canvas.Link, wanted_type: str) -> canvas.Link | None:
    """Return the input that a bypassed node hands on: the opposite one, or the first that fits."""
    sockets = objects_in(link.source.data, "inputs")
    opposite = sockets[link.slot : link.slot + 1]
    for socket in (*opposite, *sockets):
        if wanted_type == "*" or socket.get("type") in (wanted_type, "*"):
            return link.source.inputs.get(str(socket.get("name")))
    return None


def _broadcasts(level: canvas.Level) -> dict[str, Output]:
    """Return what Anything Everywhere gives to unlinked inputs, by type. Filters are ignored."""
    senders = [node for node in level.nodes if _BROADCASTS.search(node.kind) and not node.off]
    outputs = [_resolve(link, ()) for node in senders for link in node.inputs.values()]
    return {
        output_type: output
        for output in outputs
        if output
        for output_type in _canvas_types(output.source.node)[output.slot : output.slot + 1]
    }


def _api_node(placed: Placed, broadcasts: Mapping[str, Output]) -> Saved:
    """Return a node in the API's format. Its widgets' names are unknown, so they form one text."""
    inputs: Saved = {"widgets_values": json.dumps(placed.node.data.get("widgets_values"))}
    for socket in objects_in(placed.node.data, "inputs"):
        name = str(socket.get("name"))
        output = _resolve(placed.node.inputs.get(name), placed.uses)
        if not output and "widget" not in socket:
            output = broadcasts.get(str(socket.get("type")))
            if output and placed.node in {output.source.node, *_ancestors(output.source.node)}:
                output = None
        if output:
            inputs[name] = [output.source.id, output.slot]
    return {"class_type": placed.node.kind, "inputs": inputs}


def _ancestors(node: canvas.Node) -> Iterator[canvas.Node]:
    return traverse([node], lambda later: [link.source for link in later.inputs.values()])


def _canvas_types(node: canvas.Node) -> tuple[str, ...]:
    """Return a node's output types. Some files omit them, so its links fill the gaps."""
    types = [socket.get("type") for socket in objects_in(node.data, "outputs")]
    linked_types = {link.slot: link.type for link in node.readers}
    slots = range(len(types), max(linked_types, default=-1) + 1)
    types += [linked_types.get(slot, "*") for slot in slots]
    return tuple(name if isinstance(name, str) else "COMBO" for name in types)


def _placeholder_class(instances: Sequence[canvas.Node]) -> type:
    """Return a class for a node that is not installed, with what the canvas tells of it."""
    class_type = instances[0].kind
    output_types = max(map(_canvas_types, instances), key=len)
    if _GIVES_ANY_TYPE.search(class_type):
        output_types = ("*", *output_types[1:])
    packs = {(node.data.get("properties") or {}).get("cnr_id") for node in instances}
    is_last = not any(node.readers for node in instances)
    acts = _ALWAYS_ACTS.search(class_type) or (is_last and _ACTS_IF_LAST.search(class_type))
    members: dict[str, Any] = {
        "__module__": "comfy_extras" if packs == {"comfy-core"} else "custom_nodes",
        "RETURN_TYPES": output_types,
        "OUTPUT_NODE": bool(acts),
    }
    options = {"lazy": bool(_IS_LAZY.search(class_type))}
    inputs = {name: ("*", options) for node in instances for name in node.inputs}
    members["INPUT_TYPES"] = staticmethod(lambda: {"optional": inputs})
    if options["lazy"]:
        members["check_lazy_status"] = lambda: []
    return type(class_type, (), members)


def _valid_outputs(
    running: Mapping[str, Placed], prompt: Mapping[str, Saved], classes: Mapping[str, Any]
) -> list[str]:
    """Return the output nodes, but none that depends on a node which lacks a required link."""

    def sources(node_id: str) -> list[str]:
        values = prompt[node_id]["inputs"].values()
        return [value[0] for value in values if isinstance(value, list)]

    broken = set()
    outputs = []
    for node_id, (node, _) in running.items():
        sockets = objects_in(node.data, "inputs")
        names = {socket.get("name") for socket in sockets if "widget" not in socket}
        unlinked = names - set(prompt[node_id]["inputs"])
        if unlinked and unlinked & set(classes[node.kind].INPUT_TYPES().get("required", ())):
            broken.add(node_id)
        if getattr(classes[node.kind], "OUTPUT_NODE", False):
            outputs.append(node_id)
    return [output for output in outputs if broken.isdisjoint(traverse([output], sources))]


def _has_seed(node: canvas.Node) -> bool:
    """Return whether a node has a seed. A fixed primitive has none, though it may feed one."""
    values = list_in(node.data, "widgets_values")
    controls = _SEED_CONTROLS[1:] if node.kind.startswith("Primitive") else _SEED_CONTROLS
    has_control = any(
        isinstance(value, int) and control in controls for value, control in pairwise(values)
    )
    names = [str(socket.get("name")) for socket in objects_in(node.data, "inputs")]
    return has_control or any(map(_SEED_NAME.search, (node.kind, *names)))


def _changed_nodes(
    graph: Graph, running: Mapping[str, Placed], prompt: Mapping[str, Saved]
) -> set[str]:
    """Return the nodes that have a seed or compute one, and all that follow them."""

    def number_sources(node_id: str) -> list[str]:
        links = graph.nodes[node_id].links
        return [link.source for link in links if link.type in ("INT", "FLOAT", "BOOLEAN", "*")]

    seeded = [node.id for node in graph if _has_seed(running[node.id].node)]
    feeders = [
        value[0]
        for node_id in seeded
        for name, value in prompt[node_id]["inputs"].items()
        if "seed" in name.lower() and isinstance(value, list)
    ]
    return graph.with_descendants([*seeded, *traverse(feeders, number_sources)])


def _cache_of(graph: Graph, changed: set[str]) -> dict[int, Cached]:
    """Return what ComfyUI keeps from the previous prompt, by signature."""
    is_data: dict[str, bool] = {}
    for node in graph:
        is_data[node.id] = not any(map(may_hold_a_model, node.output_types))
        if "*" in node.output_types:  # it may hand on any of its inputs
            is_data[node.id] &= not any(
                link.may_hold_a_model or (link.type == "*" and not is_data[link.source])
                for link in node.links
            )
    return {
        signature: Cached(version=0, is_data=is_data[node_id])
        for node_id, signature in graph.signatures.items()
        if node_id not in changed
    }


def _sampler_ids(workflow: canvas.Workflow, running: Mapping[str, Placed]) -> set[str]:
    """Return the samplers that the editor finds, so that any which the rules miss count too."""
    found = {sampler.node for level in workflow.levels for sampler in samplers(workflow, level)}
    return {
        node_id
        for node_id, (node, _) in running.items()
        if node in found and _PICTURE_TYPES.intersection(_canvas_types(node))
    }


def _verdict(graph: Graph, plan: Plan, sampler_ids: Sequence[str]) -> Verdict:
    """Return the verdict on the samplers that a new seed runs again, which are given in order."""
    if not sampler_ids:
        return Verdict(cause=Cause("(workflow)", "has no sampler that a new seed runs again"))
    waiting = [node_id for node_id in sampler_ids if node_id not in plan.runs]
    if not waiting:
        return Verdict(is_first_ahead=True)
    class_type = graph.nodes[waiting[0]].class_type
    if plan.obstacle:
        cause = Cause(plan.obstacle.node.class_type, plan.obstacle.reason)
    elif waiting[0] not in graph.samplers:
        cause = Cause(class_type, "is not among the rules' samplers")
    else:
        cause = Cause(class_type, "lies before a switch that may not need it")
    return Verdict(sampler_ids[0] in plan.runs, cause)


def judge(workflow: canvas.Workflow) -> Verdict:
    """Return which samplers may run ahead in a workflow that has Accelerate."""
    import nodes

    from ..hosts.comfy.queue.prompts import QueuedPrompt

    running = {placed.id: placed for placed in _running_nodes(workflow.levels[0])}
    missing: dict[str, list[canvas.Node]] = {}
    for node, _ in running.values():
        if node.kind not in nodes.NODE_CLASS_MAPPINGS:
            missing.setdefault(node.kind, []).append(node)
    if any(class_type.startswith(_GROUP_NODE_PREFIXES) for class_type in missing):
        return Verdict(cause=Cause("(workflow)", "has a group node, which this script can't open"))

    broadcasts = _broadcasts(workflow.levels[0])
    prompt = {node_id: _api_node(placed, broadcasts) for node_id, placed in running.items()}
    placeholders = {name: _placeholder_class(instances) for name, instances in missing.items()}
    with patch.dict(nodes.NODE_CLASS_MAPPINGS, placeholders):
        outputs = _valid_outputs(running, prompt, nodes.NODE_CLASS_MAPPINGS)
        queued = QueuedPrompt((0, "", prompt, {}, outputs))
        chooser = queued.node_that_chooses_cards
    if chooser:
        return Verdict(cause=Cause(chooser.class_type, "chooses a card"))
    if not queued.settings:
        return Verdict(cause=Cause("(workflow)", "has no valid output that needs Accelerate"))

    graph = queued.graph
    changed = _changed_nodes(graph, running, prompt)
    plan = plan_ahead(graph, _cache_of(graph, changed), Knowledge())
    run_again = _sampler_ids(workflow, running) & changed
    return _verdict(graph, plan, [node.id for node in graph if node.id in run_again])


def _accelerate_count(workflow: canvas.Workflow) -> int:
    nodes = [node for level in workflow.levels for node in level.nodes]
    return sum(node.kind == ACCELERATE.id for node in nodes)


def survey(folder: Path) -> Survey:
    """Add Accelerate to each workflow under a folder, in memory, and judge those that get it."""
    result = Survey()
    for path in sorted(folder.rglob("*.json")):
        try:
            data = json.loads(path.read_bytes())
            if not list_in(data, "nodes"):
                raise canvas.NotAWorkflow("it is not in the canvas's format")
            count_before = _accelerate_count(editor.opened(data))
            editor.accelerate(data)
        except ValueError:
            result.unreadable += 1
            continue
        result.read += 1
        workflow = editor.opened(data)
        if _accelerate_count(workflow) > count_before:
            result.verdicts[path] = judge(workflow)
    return result


def print_survey(result: Survey, cause_count: int) -> None:
    """Print the shares, and the commonest causes with the number of workflows that each holds."""
    verdicts = result.verdicts.values()
    print(f"Workflows read: {result.read} (other files: {result.unreadable})")
    print(f"Those that get Accelerate: {len(verdicts)}")
    if not verdicts:
        return
    all_ahead = sum(verdict.cause is None for verdict in verdicts)
    first_ahead = sum(verdict.is_first_ahead for verdict in verdicts)
    print(f"With all samplers ahead: {all_ahead} ({all_ahead / len(verdicts):.0%})")
    print(f"With at least the first: {first_ahead} ({first_ahead / len(verdicts):.0%})")
    print("The commonest obstacles, counting one in each workflow:")
    causes = Counter(verdict.cause for verdict in verdicts if verdict.cause)
    for cause, count in causes.most_common(cause_count):
        print(f"{count:5}  {cause.class_type} {cause.reason}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py published", description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of workflows, searched at any depth")
    parser.add_argument("--obstacles", type=int, default=20, help="how many obstacles to list")
    args = parser.parse_args()
    args.folder = Path(os.environ.get("BLOCKSTRIDE_CALLED_IN", ""), args.folder)
    if not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as base:
        asyncio.run(start_comfyui(base))
        print_survey(survey(args.folder), args.obstacles)


if __name__ == "__main__":
    main()
