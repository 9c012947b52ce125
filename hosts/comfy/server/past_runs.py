"""Finds, in ComfyUI's history, the reports that belong on the panels of an open workflow."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, NamedTuple

from ....tools.editor.canvas_format import CanvasWorkflow
from ....tools.editor.graph import NotAWorkflow

MAX_RUNS = 50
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

    @property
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
        return {node_id: output for node_id, output in outputs.items() if "blockstride" in output}

    @property
    def cached_nodes(self) -> Sequence[str]:
        """The ids of the nodes that ComfyUI served from its cache, if the run succeeded."""
        status = self._entry.get("status") or {}
        events = dict(status.get("messages", ()))
        if "execution_success" not in events:
            return []
        return list(events.get("execution_cached", {}).get("nodes", ()))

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
    earlier state of it.
    """
    signature = _signature_of(workflow)
    runs = {prompt_id: _PastRun(entry) for prompt_id, entry in reversed(list(history.items()))}
    signatures = _signatures_of(runs)
    latest_first = list(runs.values())
    for fit in ("same", "seed", "changed"):
        for index, (prompt_id, run) in enumerate(runs.items()):
            run_signature = signatures[prompt_id]
            if run_signature is None:
                continue
            has_same_id = bool(workflow.get("id")) and run.canvas.get("id") == workflow["id"]
            fits = {
                "same": run_signature == signature,
                "seed": has_same_id and run_signature.without_seeds == signature.without_seeds,
                "changed": has_same_id,
            }
            if fits[fit]:
                return {"fit": fit, "outputs": _all_reports(run, latest_first[index + 1 :])}
    return {"fit": "same", "outputs": {}}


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
    """Return the run's reports.

    A cached sampler made none, so the run that it repeats gives that one.
    """
    prompt = run.prompt
    cached_nodes = run.cached_nodes

    def likeness(earlier: _PastRun) -> int:
        earlier_prompt = earlier.prompt
        return sum(earlier_prompt.get(node_id) == prompt[node_id] for node_id in cached_nodes)

    reports = run.reports
    for node_id in cached_nodes:
        if node_id in reports or "Blockstride" not in prompt[node_id]["class_type"]:
            continue
        sources = [
            earlier
            for earlier in earlier_runs
            if node_id in earlier.reports and earlier.prompt.get(node_id) == prompt[node_id]
        ]
        if sources:
            reports[node_id] = max(sources, key=likeness).reports[node_id]
    return reports
