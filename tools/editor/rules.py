"""Puts Accelerate and the nodes for VAEs and upscale models into a workflow, and takes them out."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .api_format import ApiWorkflow
from .canvas_format import CanvasWorkflow
from .graph import ADDED_SUFFIX, Level, Link, Node, NodeType, NotAWorkflow, Workflow
from .samplers import Sampler, samplers
from .tracing import ancestors, descendants, passed_through, producers, traverse, upstream

MAX_ADDED = 500
_MAX_NAMED = 5  # nodes in one message
ACCELERATE = NodeType(
    id="BlockstrideAccelerate",
    title="Accelerate",
    inputs={"model": "MODEL"},
    outputs={"MODEL": "MODEL"},
    widgets={"quality": "close", "devices": "auto", "work_ahead": True},
    size=(340, 300),
)
VAE = NodeType(
    id="BlockstrideVAE",
    title="Parallel VAE",
    inputs={"vae": "VAE", "config": "PARALLEL_CONFIG"},
    outputs={"VAE": "VAE"},
    widgets={
        "mode": "exact",
        "tile_size": 512,
        "overlap": 64,
        "temporal_size": 64,
        "temporal_overlap": 8,
    },
    size=(340, 260),
)
UPSCALE_MODEL = NodeType(
    id="BlockstrideUpscaleModel",
    title="Parallel Upscale Model",
    inputs={"upscale_model": "UPSCALE_MODEL", "config": "PARALLEL_CONFIG"},
    outputs={"UPSCALE_MODEL": "UPSCALE_MODEL"},
    widgets={"precision": "full"},
    size=(340, 110),
)
CONFIG = "BlockstrideParallelConfig"
_CONFIG_OUTPUT = 1
_OUR_CACHES = "BlockstrideAutoCache", "BlockstrideDBCache", "BlockstrideDBPrune"
_USES_NO_PICTURE_VAE = re.compile(
    r"reroute|switch|SetNode|everywhere|audio|3d|splat|VAESave|^output$", re.I
)

Titles = Mapping[str, str]
"""What the canvas calls each kind of node."""


@dataclass
class Changes:
    """What an edit tells the user."""

    changed: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    """What was left alone, and why."""
    advice: str = ""
    cached: bool = False
    """Whether a node was added that may skip steps."""


class _ModelLinks(NamedTuple):
    """Links that can share one new Accelerate."""

    quality: str
    links: list[Link]


def opened(data: Any, titles: Titles | None = None) -> Workflow:
    """Return parsed JSON as a workflow. With `titles`, messages name nodes as the canvas does."""
    workflow = _read(data)
    if titles is not None:
        for node in _nodes_of(workflow.levels):
            node.usual_title = node.inner.name if node.inner else titles.get(node.kind) or node.kind
    return workflow


def accelerate(
    data: Any, cache: bool = True, titles: Titles | None = None, quality: str = "close"
) -> Changes:
    """Add the nodes to `data`, in place. After an error, the data is of no use.

    Without `cache`, the nodes that it adds or has added before are set to `exact`.
    """
    workflow = opened(data, titles)
    changes = Changes()
    levels = list(traverse(workflow.levels[:1], _running_subgraphs))
    nodes = _nodes_of(levels)
    for node in nodes:
        if node.inner and node.inner not in levels:
            changes.left.append(f"{node}: it is {node.off}.")
    if not cache:
        quality = "exact"
        _set_added_nodes_to_exact(workflow, nodes, changes)
    plain_branch = _plain_branch(nodes)

    model_groups = []
    for level in levels:
        model_groups += _model_links(workflow, level, quality, plain_branch, changes)
    _check_size(len(model_groups))
    for model_links in model_groups:
        _insert_accelerate(workflow, model_links, changes)

    vae_groups = []
    for level in levels:
        vae_groups += _vae_links(workflow, level, plain_branch, changes)
    _check_size(len(vae_groups))
    for vae_links in vae_groups:
        _insert_parallel_vae(workflow, vae_links, changes)

    upscale_groups = _upscale_links(nodes, plain_branch)
    _check_size(len(upscale_groups))
    for upscale_links in upscale_groups:
        _insert_parallel_upscale_model(workflow, upscale_links, changes)

    changes.left = list(dict.fromkeys([*changes.left, *workflow.notes()]))
    changes.advice = _advice(changes)
    return changes


def remove(data: Any, titles: Titles | None = None) -> Changes:
    """Take out of `data` what `accelerate` has added."""
    workflow = opened(data, titles)
    changes = Changes()
    for node_type in (UPSCALE_MODEL, VAE, ACCELERATE):
        passed_input = next(iter(node_type.inputs))
        for node in _nodes_of(workflow.levels):
            if node.kind != node_type.id:
                continue
            if node.title.endswith(ADDED_SUFFIX):
                workflow.remove(node, node.inputs.get(passed_input))
                changes.changed.append(f"Removed {node}.")
            else:
                changes.left.append(f"{node}: it was added or renamed by hand.")
    if not changes.changed:
        changes.advice = "The workflow has no node to remove."
    return changes


def _read(data: object) -> Workflow:
    if isinstance(data, dict):
        if isinstance(data.get("nodes"), list):
            return CanvasWorkflow(data)
        if _is_in_api_format(data):
            return ApiWorkflow(data)
        if _is_in_api_format(data.get("prompt")):  # it is a request to /prompt
            return ApiWorkflow(data["prompt"])
    raise NotAWorkflow(
        "it has neither a list of nodes, as the canvas saves, nor nodes with a class_type"
    )


def _is_in_api_format(data: object) -> bool:
    entries = data.values() if isinstance(data, dict) else ()
    return any(isinstance(entry, dict) and "class_type" in entry for entry in entries)


def _nodes_of(levels: Iterable[Level]) -> list[Node]:
    return [node for level in levels for node in level.nodes]


def _running_subgraphs(level: Level) -> list[Level]:
    return [node.inner for node in level.nodes if node.inner and not node.off]


def _set_added_nodes_to_exact(workflow: Workflow, nodes: Sequence[Node], changes: Changes) -> None:
    for node in nodes:
        if node.kind == ACCELERATE.id and node.title.endswith(ADDED_SUFFIX):
            old_quality = workflow.swap_value(node, ACCELERATE, "quality", "exact")
            if old_quality != "exact":
                changes.changed.append(f"Set {node} to exact.")


def _plain_branch(nodes: Iterable[Node]) -> set[Node]:
    """Return all nodes that lead to the plain input of a Compare node, in subgraphs too."""
    compares = [node for node in nodes if node.kind == "BlockstrideCompare"]
    plain_links = [node.inputs["plain"] for node in compares if "plain" in node.inputs]
    links = traverse(plain_links, lambda link: passed_through(link) or link.source.inputs.values())
    return {link.source for link in links}


def _model_links(
    workflow: Workflow, level: Level, quality: str, plain_branch: set[Node], changes: Changes
) -> list[_ModelLinks]:
    """Return the links to a level's samplers that need Accelerate, grouped by their start."""
    groups: dict[Hashable, _ModelLinks] = {}
    for sampler in samplers(workflow, level):
        left_alone = _what_is_left_alone(sampler, plain_branch)
        if left_alone:
            changes.left.append(left_alone)
        if sampler.node.off or sampler.node in plain_branch:
            continue
        for link in sampler.model_links:
            existing = [node for node in _always_upstream(link) if node.kind == ACCELERATE.id]
            if existing:
                changes.left.append(f"{sampler.node}: its model {_has(existing[0])}.")
                continue
            # A cache of ours that the user has switched off shows that they want none.
            has_cache_off = any(node.off and node.kind in _OUR_CACHES for node in producers(link))
            link_quality = "exact" if has_cache_off else quality
            group = groups.setdefault(
                (link_quality, _start_of(link)), _ModelLinks(link_quality, [])
            )
            if link not in group.links:
                group.links.append(link)
    return list(groups.values())


def _what_is_left_alone(sampler: Sampler, plain_branch: set[Node]) -> str:
    node = sampler.node
    if node.off:
        return f"{node}: it is {node.off}. Once it is on, accelerate again."
    if node in plain_branch:
        return f"{node}: it makes the plain result for Compare."
    if not sampler.model_links:
        return f"{node}: no stock model is linked to it."
    if "model_negative" in node.inputs:
        return f"The second model of {node}: a dual-model guider runs it past any added node."
    return ""


def _always_upstream(link: Link) -> list[Node]:
    """Return the nodes that a link's model passes in every position of every switch."""

    def only_way_back(later: Link) -> list[Link]:
        earlier_links = upstream(later, "MODEL")
        return earlier_links if len(earlier_links) == 1 else []

    return [earlier.source for earlier in traverse([link], only_way_back)]


def _start_of(link: Link) -> Hashable:
    """Return what links have in common if one new node can go into all of them."""
    return link.source, link.slot, str(link.bend)


def _insert_accelerate(workflow: Workflow, group: _ModelLinks, changes: Changes) -> None:
    node_type = replace(ACCELERATE, widgets=ACCELERATE.widgets | {"quality": group.quality})
    node = workflow.insert(node_type, group.links)
    workflow.place([node], group.links[0].target)
    changes.changed.append(
        f"Put {ACCELERATE.title}, set to {group.quality}, before {_targets(group.links)}."
    )
    changes.cached |= group.quality != "exact"


def _vae_links(
    workflow: Workflow, level: Level, plain_branch: set[Node], changes: Changes
) -> list[list[Link]]:
    """Return the links that need Parallel VAE, grouped by their start."""
    groups: dict[Hashable, list[Link]] = {}
    for node in level.nodes:
        if node in plain_branch or not _may_get_parallel_vae(workflow, node):
            continue
        for link in node.inputs.values():
            if "audio" in link.name or not workflow.carries(link, "VAE"):
                continue
            existing = [producer for producer in producers(link) if producer.kind == VAE.id]
            if existing:
                changes.left.append(f"The VAE of {node}: it {_has(existing[0])}.")
                continue
            *_, first_link = traverse([link], _into_reroute)  # from there it serves all branches
            group = groups.setdefault(_start_of(first_link), [])
            if first_link not in group:
                group.append(first_link)
    return list(groups.values())


def _may_get_parallel_vae(workflow: Workflow, node: Node) -> bool:
    if node.off or node.inner or node.kind.startswith(VAE.id):
        return False
    if _USES_NO_PICTURE_VAE.search(node.kind):
        return False
    # A node that patches a model may take its VAE along to a rank.
    return not any(workflow.carries(link, "MODEL") for link in node.inputs.values())


def _into_reroute(link: Link) -> Iterable[Link]:
    return link.source.inputs.values() if link.source.kind == "Reroute" else ()


def _out_of_reroute(link: Link) -> Iterable[Link]:
    return link.target.readers if link.target.kind == "Reroute" else ()


def _insert_parallel_vae(workflow: Workflow, links: list[Link], changes: Changes) -> None:
    node = workflow.insert(VAE, links)
    served = [link for link in traverse(links, _out_of_reroute) if link.target.kind != "Reroute"]
    config = _config_for(node, served)
    if config:
        workflow.connect(config, _CONFIG_OUTPUT, node, "config", "PARALLEL_CONFIG")
    readers = [link.target for link in served or links]
    decoders = [reader for reader in readers if "decode" in reader.kind.lower()]
    workflow.place([node], (decoders or readers)[0])
    changes.changed.append(f"Put {VAE.title} before {_targets(served)}.")


def _config_for(parallel_vae: Node, served: Sequence[Link]) -> Node | None:
    """Return a Parallel Config that runs before one of the VAE's readers anyway, and after none."""
    earlier_nodes: set[Node] = set()
    for link in served:
        earlier_nodes |= ancestors(link.target)
    earlier_nodes -= descendants(parallel_vae)
    for node in parallel_vae.level.nodes:
        if node in earlier_nodes and node.kind == CONFIG and not node.off:
            return node
    return None


def _upscale_links(nodes: Iterable[Node], plain_branch: set[Node]) -> list[list[Link]]:
    """Return the links from the stock loader of upscale models, grouped by their start."""
    groups: dict[Hashable, list[Link]] = {}
    for node in nodes:
        if node.kind != "UpscaleModelLoader" or node.off or node in plain_branch:
            continue
        for link in node.readers:
            if not link.target.off and not link.target.kind.startswith("BlockstrideUpscale"):
                groups.setdefault(_start_of(link), []).append(link)
    return list(groups.values())


def _insert_parallel_upscale_model(workflow: Workflow, links: list[Link], changes: Changes) -> None:
    node = workflow.insert(UPSCALE_MODEL, links)
    workflow.place([node], links[0].target)
    changes.changed.append(f"Put {UPSCALE_MODEL.title} before {_targets(links)}.")


def _check_size(count: int) -> None:
    if count > MAX_ADDED:
        raise NotAWorkflow(
            f"it has {count:,} separate models or VAEs, and the limit is {MAX_ADDED}"
        )


def _advice(changes: Changes) -> str:
    if changes.cached:
        return (
            "Accelerate may skip steps, which alters the picture a little. It says what it did "
            "in each run."
        )
    if changes.changed:
        return "Nothing that was added alters the picture. It gains time only with several GPUs."
    if not changes.left:
        return "The workflow has no sampler and no VAE that Blockstride knows."
    return ""


def _targets(links: Sequence[Link]) -> str:
    """Return the names of the nodes that these links lead to, for a message."""
    nodes = dict.fromkeys(link.target for link in links)
    counts = Counter(map(str, nodes))
    names = [name if count == 1 else f"{name} ({count} of them)" for name, count in counts.items()]
    listed = ", ".join(names[:_MAX_NAMED])
    unnamed = len(names) - _MAX_NAMED
    return f"{listed} and {unnamed} more" if unnamed > 0 else listed


def _has(node: Node) -> str:
    return f"has {node}, which is {node.off}" if node.off else f"has {node} already"
