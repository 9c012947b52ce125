"""Tells from a workflow how many steps a sampler takes."""

import re
from typing import Any

from .graph import Link, Node, Workflow, behind, port_of, reach


def most_steps(workflow: Workflow, node: Node) -> int | None:
    """Of a sampler, or of the samplers that a guider serves, in any position of a switch. None if it is not known."""
    samplers = [link.target for link in node.readers] if "guider" in node.kind.lower() else [node]
    return max(_whole([count for sampler in samplers for count in _counts(workflow, sampler)]), default=None)


def _counts(workflow: Workflow, sampler: Node) -> list[Any]:
    if "sigmas" in sampler.inputs:
        links = reach([sampler.inputs["sigmas"]], lambda link: behind(link) or ())
        return [count for link in links if behind(link) is None for count in _scheduled(workflow, link.source)]
    names = "steps", "start_at_step", "end_at_step"
    steps, starts, ends = (_whole(_values(workflow, sampler, name)) for name in names)
    if not steps:
        return [None]
    return [min(pick(steps), pick(ends or steps)) - pick(starts or [0]) for pick in (min, max)]  # they switch together


def _scheduled(workflow: Workflow, scheduler: Node) -> list[Any]:
    if scheduler.kind != "ManualSigmas":
        return _values(workflow, scheduler, "steps")
    texts = _values(workflow, scheduler, "sigmas")
    return [len(re.findall(r"[0-9.]+", text)) - 1 if isinstance(text, str) else None for text in texts]


def _whole(values: list[Any]) -> list[int]:
    return values if all(type(value) is int for value in values) else []


def _values(workflow: Workflow, node: Node, name: str) -> list[Any]:
    """What an input can be. None is a value that only a run would tell."""

    def following(link: Link) -> list[Link]:
        return list(link.source.inputs.values()) if link.source.kind.startswith("Primitive") else behind(link) or []

    if name not in node.inputs:
        return [workflow.value(node, name)]
    found = []
    for link in reach([node.inputs[name]], following):
        if not link.source.kind:  # a widget on the subgraph's node, whose value older files keep inside
            port = port_of(link)
            outer = [workflow.value(use, port) for use in link.source.level.uses if port not in use.inputs]
            found += [workflow.value(link.target, link.name) if one is None else one for one in outer]
        elif not following(link):
            found.append(workflow.value(link.source, "value") if link.source.kind.startswith("Primitive") else None)
    return found or [None]
