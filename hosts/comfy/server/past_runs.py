"""Finds, in ComfyUI's history, the reports that belong on the panels of an open workflow."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from operator import itemgetter
from typing import Any, NamedTuple

from comfy_execution.graph_utils import is_link

from ....tools.editor.canvas_format import CanvasWorkflow
from ....tools.editor.graph import NotAWorkflow
from ....tools.editor.tracing import traverse
from ..report import REPORTS_KEY

MAX_RUNS = 50
_FITS = "same", "seed", "changed"
"""From the best to the worst."""
_SEED_CONTROLS = "fixed", "increment", "decrement", "randomize"
_LEAST_BARE_SEED = 10**6  # a subgraph's node saves its seed with no control beside it

Canvas = dict[str, Any]
"""A workflow in the canvas's format."""


class _Signature(NamedTuple):
    """Hashes of what a workflow computes. Positions, titles, notes and previews do not count."""

    with_seeds: int
    without_seeds: int


class _PastRun:
    """Reads one entry of ComfyUI's history."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self._entry = entry

    @cached_property
    def prompt(self) -> Mapping[str, Any]:
        """The nodes that were queued, in the API's format."""
        _, _, prompt, *_ = self._entry["prompt"]
        return dict(prompt)

    @property
    def canvas(self) -> Any:
        """The workflow that the browser sent along, which a client of the API may leave out."""
        with suppress(LookupError, TypeError, ValueError):
            _, _, _, extra_data, *_ = self._entry["prompt"]
            return extra_data["extra_pnginfo"]["workflow"] or {}
        return {}

    @property
    def reports(self) -> dict[str, Any]:
        """The outputs of the nodes that made a report, by their ids."""
        outputs = self._entry["outputs"]
        return {node_id: output for node_id, output in outputs.items() if REPORTS_KEY in output}

    @property
    def is_unfinished(self) -> bool:
        """Whether it was cancelled, or failed before any of our nodes had something to say."""
        has_failed = "execution_error" in self._events
        return "execution_interrupted" in self._events or (has_failed and not self.reports)

    @property
    def reused_nodes(self) -> set[str]:
        """The nodes that ComfyUI served from its cache, and all that had led to those."""
        cached = self._events.get("execution_cached", {}).get("nodes", ())
        return set(traverse(filter(self._sources.__contains__, cached), self._sources.__getitem__))

    @cached_property
    def lineages(self) -> dict[str, int]:
        """For each node in order, a number that is the same if all that leads to it is the same."""
        lineages: dict[str, int] = {}
        with suppress(CycleError):
            for node_id in TopologicalSorter(self._sources).static_order():
                node = self.prompt[node_id]
                own_facts = json.dumps([node.get("class_type"), node.get("inputs")], default=repr)
                sources = [lineages[source] for source in self._sources[node_id]]
                lineages[node_id] = hash((own_facts, *sources))
        return lineages

    @cached_property
    def _sources(self) -> dict[str, list[str]]:
        return {
            node_id: [
                value[0]
                for value in node.get("inputs", {}).values()
                if is_link(value) and value[0] in self.prompt
            ]
            for node_id, node in self.prompt.items()
        }

    @property
    def _events(self) -> dict[str, Any]:
        status = self._entry.get("status") or {}
        return dict(status.get("messages", ()))

    def signature(self) -> _Signature | None:
        if isinstance(self.canvas, dict) and "nodes" in self.canvas:
            with suppress(NotAWorkflow):
                return _signature_of(self.canvas)
        return None


_signatures: dict[str, _Signature | None] = {}
"""Those of the runs in the history, by prompt id, since working one out takes a while."""


def reports_for(workflow: Canvas, history: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `outputs` of the latest run that fits the workflow best, and that `fit`.

    It is `same` for this very workflow, `seed` for it with another seed, and `changed` for an
    earlier state of it. `unfinished` says that a later run of it did not finish.
    """
    signature = _signature_of(workflow)
    runs = {prompt_id: _PastRun(entry) for prompt_id, entry in reversed(list(history.items()))}
    signatures = _signatures_of(runs)
    latest_first = list(runs.values())
    fits = [
        _fit(workflow, signature, run, signatures[prompt_id]) for prompt_id, run in runs.items()
    ]
    fitting = [index for index, fit in enumerate(fits) if fit]
    finished = [index for index in fitting if not latest_first[index].is_unfinished]
    is_unfinished = fitting[:1] != finished[:1]
    if not finished:
        return {"fit": "same", "outputs": {}, "unfinished": is_unfinished}
    best = min(finished, key=lambda index: _FITS.index(fits[index]))
    outputs = _all_reports(latest_first[best], latest_first[best + 1 :])
    return {"fit": fits[best], "outputs": outputs, "unfinished": is_unfinished}


def _fit(
    workflow: Canvas, signature: _Signature, run: _PastRun, run_signature: _Signature | None
) -> str:
    """Return one of the `_FITS`, or "" if the run is of another workflow."""
    if run_signature == signature:
        return "same"
    if run_signature is None or not workflow.get("id") or run.canvas.get("id") != workflow["id"]:
        return ""
    return "seed" if run_signature.without_seeds == signature.without_seeds else "changed"


def _signatures_of(runs: Mapping[str, _PastRun]) -> dict[str, _Signature | None]:
    signatures = {
        prompt_id: _signatures[prompt_id] if prompt_id in _signatures else run.signature()
        for prompt_id, run in runs.items()
    }
    _signatures.clear()
    _signatures.update(signatures)
    return signatures


def _signature_of(workflow: Canvas) -> _Signature:
    nodes = [node for level in CanvasWorkflow(workflow).levels for node in level.nodes]
    facts = []
    for node in nodes:
        if not (node.readers or node.inner or node.kind.startswith("Blockstride")):
            continue
        links = sorted((name, str(link.source.id), link.slot) for name, link in node.inputs.items())
        wiring = json.dumps([str(node.id), node.kind, node.off, links])
        widgets = node.data.get("widgets_values")
        values = widgets if isinstance(widgets, list) else []
        facts.append((wiring, [value for value in values if value is not None]))
    facts.sort(key=itemgetter(0))
    unseeded = [(wiring, _without_seeds(values)) for wiring, values in facts]
    return _Signature(hash(json.dumps(facts)), hash(json.dumps(unseeded)))


def _without_seeds(values: list[Any]) -> list[Any]:
    kept = []
    for value, next_value in zip(values, [*values[1:], None], strict=False):
        is_seed = next_value in _SEED_CONTROLS or (type(value) is int and value > _LEAST_BARE_SEED)
        kept.append(None if is_seed else value)
    return kept


def _all_reports(run: _PastRun, earlier_runs: Sequence[_PastRun]) -> dict[str, Any]:
    """Return the run's reports, with those about each sampler or decode that ComfyUI had cached.

    Such a node has made none, so they come from the latest run in which it had the same lineage.
    """
    reports = run.reports
    served = {entry.get("for_node") for output in reports.values() for entry in output[REPORTS_KEY]}
    missing = run.reused_nodes - served
    recalled: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for earlier in earlier_runs:
        found = set()
        for node_id, output in earlier.reports.items():
            for entry in output[REPORTS_KEY]:
                sampler = entry.get("for_node")
                if sampler in missing and earlier.lineages.get(sampler) == run.lineages.get(
                    sampler
                ):
                    recalled[node_id].append(entry)
                    found.add(sampler)
        missing -= found

    positions = {node_id: position for position, node_id in enumerate(run.lineages)}
    for node_id, entries in recalled.items():
        output = reports.get(node_id, {})
        entries += output.get(REPORTS_KEY, ())
        entries.sort(key=lambda entry: positions.get(entry.get("for_node", ""), 0))
        reports[node_id] = output | {REPORTS_KEY: entries}
    return reports
