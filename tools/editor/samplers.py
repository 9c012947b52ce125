"""Finds the samplers in a workflow, of any pack, and the links by which their models reach them."""

import re
from collections.abc import Iterable, Iterator

from .graph import Level, Link, Node, Workflow, reach

_SAMPLES = re.compile(r"sampler|guider|detailer|ultimatesdupscale", re.I)
_RESULTS = {"LATENT", "GUIDER", "IMAGE"}
_HANDS_ON = re.compile(
    r"reroute|switch|SetNode|context|pipe(in|out|edit)?$|\bbus|bus\b|save|Blockstride", re.I
)
_BUNDLE = re.compile(r"pipe|context|bus|tuple|provider|^guider$", re.I)
_STOCK = "KSampler", "KSamplerAdvanced", "SamplerCustom", "CFGGuider", "BasicGuider"


def _own(workflow: Workflow, node: Node) -> list[Link]:
    """A dual-model guider runs its second model past any added node."""
    return [
        one
        for name, one in node.inputs.items()
        if name != "model_negative" and workflow.carries(one, "MODEL")
    ]


def _is_sampler(workflow: Workflow, node: Node) -> bool:
    """By its name or by what it makes of a model. A patch gives only a model, and a scheduler only sigmas."""
    made = {link.type for link in node.readers}
    if node.inner or (made and made <= {"MODEL", "SIGMAS", "SAMPLER", "CLIP", "CONDITIONING"}):
        return False
    if _SAMPLES.search(node.kind):
        return True
    return bool(
        _own(workflow, node)
        and made & _RESULTS
        and "MODEL" not in made
        and not _HANDS_ON.search(node.kind)
    )


def _in_bundles(workflow: Workflow, sampler: Node) -> list[Link]:
    """Some packs hand a model on in a pipe. These are the links by which it last went into one."""

    def earlier(node: Node) -> Iterable[Node]:
        if _own(workflow, node):
            return ()
        passes = node.kind in ("Reroute", "SetNode", "GetNode")
        return (
            one.source
            for one in node.inputs.values()
            if passes or _BUNDLE.search(one.type) or _BUNDLE.search(one.name)
        )

    return [link for node in reach([sampler], earlier) for link in _own(workflow, node)]


def _broadcast(workflow: Workflow, level: Level) -> list[Link]:
    """Anything Everywhere gives its input to every node that lacks one."""
    senders = (node for node in level.nodes if "everywhere" in node.kind.lower() and not node.off)
    return [link for node in senders for link in _own(workflow, node)]


def samplers(workflow: Workflow, level: Level) -> Iterator[tuple[Node, list[Link]]]:
    """The list is empty where the model is of another kind, or can't be followed."""
    for node in (node for node in level.nodes if _is_sampler(workflow, node)):
        links, has_socket = (
            _in_bundles(workflow, node),
            workflow.takes(node, "MODEL") or node.kind in _STOCK,
        )
        links = links or (
            _broadcast(workflow, level) if has_socket and "model" not in node.inputs else []
        )
        if links or has_socket or "model" in node.inputs:
            yield node, links
