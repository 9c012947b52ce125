"""Finds, in ComfyUI's history, the reports that belong on the panels of an open workflow."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ....tools.editor.canvas_format import CanvasWorkflow
from ....tools.editor.graph import NotAWorkflow

MOST_RUNS = 50
_SEED_CONTROLS = "fixed", "increment", "decrement", "randomize"
_LARGE = 10**6  # a subgraph's node saves its seed with no control beside it


class Marks(NamedTuple):
    """What a workflow computes, as hashes. Places, titles, notes and previews do not count."""

    exact: int
    but_for_seeds: int


_marks: dict[str, Marks | None] = {}


def _without_seeds(values: list[Any]) -> list[Any]:
    pairs = zip(values, [*values[1:], None], strict=False)
    return [
        None if after in _SEED_CONTROLS or (type(one) is int and one > _LARGE) else one
        for one, after in pairs
    ]


def marks_of(workflow: Any) -> Marks:
    facts = []
    for level in CanvasWorkflow(workflow).levels:
        for node in (
            node
            for node in level.nodes
            if node.readers or node.inner or node.kind.startswith("Blockstride")
        ):
            links = sorted(
                (name, str(link.source.id), link.slot) for name, link in node.inputs.items()
            )
            values = (
                values if isinstance(values := node.data.get("widgets_values") or [], list) else []
            )
            facts.append(
                (
                    json.dumps([str(node.id), node.kind, node.off, links]),
                    [v for v in values if v is not None],
                )
            )
    facts.sort(key=lambda fact: fact[0])
    return Marks(
        hash(json.dumps(facts)),
        hash(json.dumps([(rest, _without_seeds(own)) for rest, own in facts])),
    )


def _canvas(run: Any) -> Any:
    with suppress(LookupError, TypeError):
        return run["prompt"][3]["extra_pnginfo"]["workflow"] or {}
    return {}


def _marks_of_run(run: Any) -> Marks | None:
    with suppress(NotAWorkflow):
        return (
            marks_of(_canvas(run))
            if isinstance(_canvas(run), dict) and "nodes" in _canvas(run)
            else None
        )
    return None


def _outputs(run: Any, earlier: list[Any]) -> dict[str, Any]:
    """A sampler that ComfyUI served from its cache made no report, so that of the run which it repeats stands in."""
    prompt, events = run["prompt"][2], dict((run.get("status") or {}).get("messages", ()))
    found = {node: output for node, output in run["outputs"].items() if "blockstride" in output}
    cached = (
        events.get("execution_cached", {}).get("nodes", ()) if "execution_success" in events else ()
    )
    for node in (
        node for node in cached if node not in found and "Blockstride" in prompt[node]["class_type"]
    ):
        sources = [one for one in earlier if "blockstride" in one["outputs"].get(node, {})]
        sources = [one for one in sources if one["prompt"][2].get(node) == prompt[node]]
        if best := max(
            sources,
            key=lambda one: sum(one["prompt"][2].get(k) == prompt[k] for k in cached),
            default=None,
        ):
            found[node] = best["outputs"][node]
    return found


def reports_for(workflow: Any, history: Mapping[str, Any]) -> dict[str, Any]:
    """`fit` says whether they are of this very workflow, of it with another `seed`, or from before it was `changed`."""
    marks, runs = marks_of(workflow), list(history.items())[::-1]
    known = {name: _marks[name] if name in _marks else _marks_of_run(run) for name, run in runs}
    _marks.clear()
    _marks.update(known)
    for fit in ("same", "seed", "changed"):
        for at, (name, run) in enumerate(runs):
            if not (theirs := known[name]):
                continue
            is_its_own = bool(workflow.get("id")) and _canvas(run).get("id") == workflow["id"]
            if (
                theirs == marks
                if fit == "same"
                else is_its_own and (fit == "changed" or theirs[1] == marks[1])
            ):
                return {"fit": fit, "outputs": _outputs(run, [one for _, one in runs[at + 1 :]])}
    return {"fit": "same", "outputs": {}}
