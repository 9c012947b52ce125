"""Finds the samplers in a workflow, of any pack, and the links by which their models reach them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .graph import Level, Link, Node, Workflow
from .tracing import WIRING_NODES, traverse

_STOCK_SAMPLERS = "KSampler", "KSamplerAdvanced", "SamplerCustom", "CFGGuider", "BasicGuider"
_SAMPLER_NAME = re.compile(r"sampler|guider|detailer|ultimatesdupscale", re.I)
_SAMPLER_OUTPUTS = {"LATENT", "GUIDER", "IMAGE"}
_PREPARATIONS = {"MODEL", "SIGMAS", "SAMPLER", "CLIP", "CONDITIONING"}
"""A node that gives only these, such as a patch or a scheduler, does not sample."""
_HANDS_ON_NAME = re.compile(
    r"reroute|switch|SetNode|context|pipe(in|out|edit)?$|\bbus|bus\b|save|Blockstride", re.I
)
_BUNDLE_NAME = re.compile(r"pipe|context|bus|tuple|provider|^guider$", re.I)


class Sampler(NamedTuple):
    node: Node
    model_links: list[Link]
    """It is empty where the model is of another kind, or can't be followed."""


def samplers(workflow: Workflow, level: Level) -> Iterator[Sampler]:
    broadcast_links = _broadcast_model_links(workflow, level)
    for node in level.nodes:
        if not _is_sampler(workflow, node):
            continue
        takes_a_model = workflow.takes(node, "MODEL") or node.kind in _STOCK_SAMPLERS
        is_linked = "model" in node.inputs
        links = _model_links_behind_bundles(workflow, node)
        if not links and takes_a_model and not is_linked:
            links = broadcast_links
        if links or takes_a_model or is_linked:
            yield Sampler(node, links)


def _model_links(workflow: Workflow, node: Node) -> list[Link]:
    """Return a node's model inputs.

    A dual-model guider runs its second model past any added node.
    """
    links = [link for name, link in node.inputs.items() if name != "model_negative"]
    return [link for link in links if workflow.carries(link, "MODEL")]


def _is_sampler(workflow: Workflow, node: Node) -> bool:
    """Return whether a node samples, to judge by its name or by what it makes of a model."""
    outputs = {link.type for link in node.readers}
    if node.inner or (outputs and outputs <= _PREPARATIONS):
        return False
    if _SAMPLER_NAME.search(node.kind):
        return True
    only_hands_on = "MODEL" in outputs or _HANDS_ON_NAME.search(node.kind)
    return bool(_model_links(workflow, node) and outputs & _SAMPLER_OUTPUTS and not only_hands_on)


def _model_links_behind_bundles(workflow: Workflow, sampler: Node) -> list[Link]:
    """Return the sampler's own model links, or else those by which a model last went
    into its pipe.
    """

    def bundle_sources(node: Node) -> list[Node]:
        if _model_links(workflow, node):
            return []
        return [
            link.source
            for link in node.inputs.values()
            if node.kind in WIRING_NODES or _is_bundle(link)
        ]

    nodes = traverse([sampler], bundle_sources)
    return [link for node in nodes for link in _model_links(workflow, node)]


def _is_bundle(link: Link) -> bool:
    return bool(_BUNDLE_NAME.search(link.type) or _BUNDLE_NAME.search(link.name))


def _broadcast_model_links(workflow: Workflow, level: Level) -> list[Link]:
    """Return the model inputs of Anything Everywhere, which gives them to every node that lacks
    one.
    """
    senders = [node for node in level.nodes if "everywhere" in node.kind.lower() and not node.off]
    return [link for node in senders for link in _model_links(workflow, node)]
