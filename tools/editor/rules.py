"""Puts our nodes into a workflow, and takes them out again."""

import re
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from .api_format import ApiWorkflow
from .canvas_format import CanvasWorkflow
from .changes import Changes, Messages
from .graph import Level, Link, Node, NodeType, NotAWorkflow, Workflow
from .node_types import ACCELERATE, CONFIG, CONFIG_OUTPUT, UPSCALE_MODEL, VAE
from .samplers import Sampler, samplers
from .tracing import ProducerSearch, ancestors, descendants, passed_through, traverse

MAX_ADDED = 500
_EXACT = "exact"
_OUR_CACHES = "BlockstrideAutoCache", "BlockstrideDBCache", "BlockstrideDBPrune"
_USES_NO_PICTURE_VAE = re.compile(
    r"reroute|switch|SetNode|everywhere|audio|3d|splat|VAESave|^output$", re.I
)
_MAY_SKIP_STEPS = "Accelerate may skip steps, which alters the picture a little."
_KEEPS_THE_PICTURE = "The picture stays as it is."

Titles = Mapping[str, str]
"""What the canvas calls each kind of node."""
LinkGroups = dict[Hashable, dict[Link, None]]
"""Ordered sets of links, each of which can share one new node."""


def opened(data: Any, titles: Titles | None = None) -> Workflow:
    """Return parsed JSON as a workflow. With `titles`, messages name nodes as the canvas does."""
    workflow = _read(data)
    if titles is not None:
        for node in _nodes_of(workflow.levels):
            node.usual_title = node.inner.name if node.inner else titles.get(node.kind) or node.kind
    return workflow


def accelerate(data: Any, titles: Titles | None = None, quality: str = "close") -> Changes:
    """Add the nodes to `data`, in place. After an error, the data is of no use."""
    return _Accelerating(opened(data, titles), quality).run()


def set_to_exact(data: Any, only: Container[str], titles: Titles | None = None) -> Changes:
    """Set the added Accelerate nodes of these ids to `exact`."""
    workflow = opened(data, titles)
    changed = Messages()
    for node in _nodes_of(workflow.levels):
        if node.kind == ACCELERATE.id and node.was_added and str(node.id) in only:
            workflow.swap_value(node, ACCELERATE, "quality", _EXACT)
            changed.add("Set {} to exact.", node)
    lines = changed.lines()
    return Changes(lines, advice=_KEEPS_THE_PICTURE if lines else "The new nodes are gone.")


def remove(data: Any, titles: Titles | None = None, only: Container[str] | None = None) -> Changes:
    """Take out of `data` what `accelerate` has added, or `only` the nodes of these ids."""
    workflow = opened(data, titles)
    changed = Messages()
    left = Messages()
    passed_inputs = {kind.id: next(iter(kind.inputs)) for kind in (ACCELERATE, VAE, UPSCALE_MODEL)}
    for node in _nodes_of(workflow.levels):
        if node.kind not in passed_inputs or (only is not None and str(node.id) not in only):
            continue
        if node.was_added:
            workflow.remove(node, node.inputs.get(passed_inputs[node.kind]))
            changed.add("Removed {}.", node)
        else:
            left.add("{}: added or renamed by hand.", node)
    workflow.finish()
    is_silent = not changed.lines() and not left.lines()
    advice = "The workflow has no node to remove." if is_silent else ""
    return Changes(changed.lines(), left.lines(), advice)


class _Accelerating:
    """One run of the command."""

    def __init__(self, workflow: Workflow, quality: str) -> None:
        self._workflow = workflow
        self._quality = quality
        self._levels = list(traverse(workflow.levels[:1], _running_subgraphs))
        self._nodes = _nodes_of(self._levels)
        self._plain_branch = _plain_branch(self._nodes)
        self._changed = Messages()
        self._left = Messages()
        self._added: list[Node] = []
        self._may_skip_steps = False

    def run(self) -> Changes:
        running_levels = set(self._levels)
        for node in self._nodes:
            if node.inner and node.inner not in running_levels:
                self._left.add(f"{{}}: {node.off}.", node)
        self._add_accelerate()
        self._add_parallel_vaes()
        self._add_parallel_upscale_models()
        self._workflow.finish()

        left = [*self._left.lines(), *dict.fromkeys(self._workflow.notes())]
        advice = "" if left else "The workflow has no sampler and no VAE that Blockstride knows."
        if self._added:
            advice = _MAY_SKIP_STEPS if self._may_skip_steps else _KEEPS_THE_PICTURE
        added = [str(node.id) for node in self._added]
        return Changes(self._changed.lines(), left, advice, self._may_skip_steps, added)

    def _insert(self, node_type: NodeType, links: Iterable[Link], beside: Node) -> Node:
        node = self._workflow.insert(node_type, list(links))
        self._workflow.place(node, beside)
        self._added.append(node)
        return node

    # Accelerate

    def _add_accelerate(self) -> None:
        existing = ProducerSearch("MODEL", lambda node: node.kind == ACCELERATE.id)
        cache_off = ProducerSearch(
            "MODEL", lambda node: node.kind in _OUR_CACHES and bool(node.off)
        )
        groups: dict[tuple[str, Hashable], dict[Link, None]] = defaultdict(dict)
        for level in self._levels:
            for sampler in samplers(self._workflow, level):
                for link in self._links_to_change(sampler, existing):
                    # A cache of ours that the user has switched off shows that they want none.
                    quality = _EXACT if cache_off.find(link) else self._quality
                    groups[quality, _start_of(link)][link] = None
        _check_size(len(groups))

        for (quality, _), links in groups.items():
            readers = [link.target for link in links]
            node_type = replace(ACCELERATE, widgets=ACCELERATE.widgets | {"quality": quality})
            self._insert(node_type, links, beside=readers[0])
            self._changed.add(f"Put {ACCELERATE.title}, set to {quality}, before {{}}.", *readers)
            self._may_skip_steps |= quality != _EXACT

    def _links_to_change(self, sampler: Sampler, existing: ProducerSearch) -> list[Link]:
        """Return the model links that need Accelerate, and say why any others don't."""
        node = sampler.node
        if node.off:
            self._left.add(f"{{}}: {node.off}. Switch that on, and accelerate again.", node)
            return []
        if node in self._plain_branch:
            self._left.add("{}: the plain result for Compare.", node)
            return []
        if not sampler.model_links:
            self._left.add("{}: no stock model is linked there.", node)
        elif "model_negative" in node.inputs:
            self._left.add("The second model of {}: that runs past any added node.", node)

        links = []
        for link in sampler.model_links:
            # Behind a switch too, the user's own node decides.
            accelerate = existing.find(link)
            if accelerate:
                self._note_existing(ACCELERATE, accelerate, node)
            else:
                links.append(link)
        return links

    def _note_existing(self, node_type: NodeType, existing: Node, reader: Node) -> None:
        state = f", but {existing.off}" if existing.off else ""
        self._left.add(f"{{}}: {node_type.title} is there already{state}.", reader)

    # Parallel VAE

    def _add_parallel_vaes(self) -> None:
        existing = ProducerSearch("VAE", lambda node: node.kind == VAE.id)
        before_reroutes: dict[Link, Link] = {}
        groups: LinkGroups = defaultdict(dict)
        for node in filter(self._may_get_parallel_vae, self._nodes):
            for link in node.inputs.values():
                if "audio" in link.name or not self._workflow.carries(link, "VAE"):
                    continue
                parallel_vae = existing.find(link)
                if parallel_vae:
                    self._note_existing(VAE, parallel_vae, node)
                else:
                    first_link = _before_reroutes(link, before_reroutes)
                    groups[_start_of(first_link)][first_link] = None
        _check_size(len(groups))

        configs_in = cache(_configs_in)
        for links in groups.values():
            beyond_reroutes = traverse(links, _out_of_reroute)
            readers = [link.target for link in beyond_reroutes if link.target.kind != "Reroute"]
            decoders = [reader for reader in readers if "decode" in reader.kind.lower()]
            node = self._insert(VAE, links, beside=(decoders or readers)[0])
            config = _config_for(node, readers, configs_in(node.level))
            if config:
                self._workflow.connect(config, CONFIG_OUTPUT, node, "config", "PARALLEL_CONFIG")
            self._changed.add(f"Put {VAE.title} before {{}}.", *readers)

    def _may_get_parallel_vae(self, node: Node) -> bool:
        if node.off or node.inner or node.kind.startswith(VAE.id) or node in self._plain_branch:
            return False
        if _USES_NO_PICTURE_VAE.search(node.kind):
            return False
        # A node that patches a model may take its VAE along to a rank.
        passes_a_model_on = any(link.type == "MODEL" for link in node.readers)
        return not (passes_a_model_on and self._workflow.takes(node, "MODEL"))

    # Parallel Upscale Model

    def _add_parallel_upscale_models(self) -> None:
        groups: LinkGroups = defaultdict(dict)
        for node in self._nodes:
            if node.kind != "UpscaleModelLoader" or node.off or node in self._plain_branch:
                continue
            for link in node.readers:
                if not link.target.off and not link.target.kind.startswith("BlockstrideUpscale"):
                    groups[_start_of(link)][link] = None
        _check_size(len(groups))

        for links in groups.values():
            readers = [link.target for link in links]
            beside = readers[0] if readers[0].data else next(iter(links)).source
            self._insert(UPSCALE_MODEL, links, beside)
            self._changed.add(f"Put {UPSCALE_MODEL.title} before {{}}.", *readers)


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


def _plain_branch(nodes: Iterable[Node]) -> set[Node]:
    """Return all nodes that lead to the plain input of a Compare node, in subgraphs too."""
    compares = [node for node in nodes if node.kind == "BlockstrideCompare"]
    plain_links = [node.inputs["plain"] for node in compares if "plain" in node.inputs]
    links = traverse(plain_links, lambda link: passed_through(link) or link.source.inputs.values())
    return {link.source for link in links}


def _start_of(link: Link) -> Hashable:
    """Return what links have in common if one new node can go into all of them."""
    return link.source, link.slot, str(link.bend)


def _before_reroutes(link: Link, known: dict[Link, Link]) -> Link:
    """Return the link into the first Reroute that leads to this one. It serves all branches."""
    path: dict[Link, None] = {}
    while link not in known and link not in path:
        path[link] = None
        if link.source.kind == "Reroute":
            link = next(iter(link.source.inputs.values()), link)
    first_link = known.get(link, link)
    known.update(dict.fromkeys(path, first_link))
    return first_link


def _out_of_reroute(link: Link) -> Iterable[Link]:
    return link.target.readers if link.target.kind == "Reroute" else ()


def _configs_in(level: Level) -> dict[Node, int]:
    """Return a level's Parallel Config nodes, each with its position."""
    configs = [node for node in level.nodes if node.kind == CONFIG and not node.off]
    return {config: position for position, config in enumerate(configs)}


def _config_for(
    parallel_vae: Node, readers: Sequence[Node], configs: Mapping[Node, int]
) -> Node | None:
    """Return a Parallel Config that runs before one of the VAE's readers anyway, and after none."""
    if not configs:
        return None
    earlier_nodes = ancestors(*readers) - descendants(parallel_vae)
    return min(filter(configs.__contains__, earlier_nodes), key=configs.__getitem__, default=None)


def _check_size(count: int) -> None:
    if count > MAX_ADDED:
        raise NotAWorkflow(
            f"it has {count:,} separate models or VAEs, and the limit is {MAX_ADDED}"
        )
