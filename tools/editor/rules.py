"""Which nodes go where."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .api_format import ApiWorkflow
from .canvas_format import CanvasWorkflow
from .graph import (
    MARK,
    Kind,
    Level,
    Link,
    Node,
    NotAWorkflow,
    Workflow,
    ancestors,
    behind,
    makers,
    reach,
)
from .samplers import samplers

MAX_ADDED = 500
_TILES = {"tile_size": 512, "overlap": 64, "temporal_size": 64, "temporal_overlap": 8}
ACCELERATE = Kind(
    "BlockstrideAccelerate", "Accelerate", {"model": "MODEL"}, {"MODEL": "MODEL"},
    {"quality": "close", "devices": "auto"}, (340, 300),
)  # fmt: skip
VAE = Kind(
    "BlockstrideVAE", "Parallel VAE", {"vae": "VAE", "config": "PARALLEL_CONFIG"}, {"VAE": "VAE"},
    {"mode": "exact", **_TILES}, (340, 260),
)  # fmt: skip
CONFIG = "BlockstrideParallelConfig"
# With their first inputs. Earlier releases added the last two.
_REMOVED = {VAE.id: "vae", ACCELERATE.id: "model", "BlockstrideAutoCache": "model", CONFIG: "model"}
_OUR_CACHES = "BlockstrideAutoCache", "BlockstrideDBCache", "BlockstrideDBPrune"
_PASSES_OR_IS_NO_PICTURE = re.compile(
    r"reroute|switch|SetNode|everywhere|audio|3d|splat|VAESave|^output$", re.I
)
Titles = Mapping[str, str]
"""What the canvas calls each kind of node."""


@dataclass
class Changes:
    changed: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    """What was left alone, and why."""
    advice: str = ""
    cached: bool = False


def opened(data: Any, titles: Titles | None = None) -> Workflow:
    workflow = _read(data)
    for node in (node for level in workflow.levels for node in level.nodes if titles is not None):
        node.usual_title = (
            node.inner.name if node.inner else (titles or {}).get(node.kind) or node.kind
        )
    return workflow


def _read(data: Any) -> Workflow:
    if isinstance(data, dict) and isinstance(data.get("nodes"), list):
        return CanvasWorkflow(data)
    for nodes in (
        (data, data.get("prompt")) if isinstance(data, dict) else ()
    ):  # the second is a request to /prompt
        if isinstance(nodes, dict) and any(
            isinstance(one, dict) and "class_type" in one for one in nodes.values()
        ):
            return ApiWorkflow(nodes)
    raise NotAWorkflow(
        "it has neither a list of nodes, as the canvas saves, nor nodes with a class_type"
    )


def accelerate(
    data: Any, cache: bool = True, titles: Titles | None = None, quality: str = "close"
) -> Changes:
    """Changes `data` in place. After an error it is of no use.

    Without `cache`, the nodes that it adds or has added before are set to `exact`.
    """
    workflow, changes, quality = opened(data, titles), Changes(), quality if cache else "exact"
    levels = list(
        reach(
            workflow.levels[:1],
            lambda level: (one.inner for one in level.nodes if one.inner and not one.off),
        )
    )
    every = [node for level in levels for node in level.nodes]
    changes.left += [
        f"{node}: it is {node.off}." for node in every if node.inner and node.inner not in levels
    ]
    for node in (
        node
        for node in every
        if node.kind == ACCELERATE.id and node.title.endswith(MARK) and not cache
    ):
        if workflow.swap_value(node, ACCELERATE, "quality", "exact") != "exact":
            changes.changed.append(f"Set {node} to exact.")
    plain = _plain_branches(every)
    chains = [
        group for level in levels for group in _chains(workflow, level, quality, plain, changes)
    ]
    _check_size(len(chains))
    for own, links in chains:
        node = workflow.insert(
            replace(ACCELERATE, widgets=ACCELERATE.widgets | {"quality": own}), links
        )
        workflow.place([node], links[0].target)
        changes.changed.append(f"Put {ACCELERATE.title}, set to {own}, before {_targets(links)}.")
        changes.cached |= own != "exact"
    groups = [links for level in levels for links in _vaes(workflow, level, plain, changes)]
    _check_size(len(groups))
    for links in groups:
        _spread_vae(workflow, links, changes)
    changes.left = list(dict.fromkeys([*changes.left, *workflow.notes()]))
    if changes.cached:
        changes.advice = "Accelerate may skip steps, which alters the picture a little. It says what it did in each run."
    elif changes.changed:
        changes.advice = (
            "Nothing that was added alters the picture. It gains time only with several GPUs."
        )
    elif not changes.left:
        changes.advice = "The workflow has no sampler and no VAE that Blockstride knows."
    return changes


def remove(data: Any, titles: Titles | None = None) -> Changes:
    """Takes out what `accelerate` added."""
    workflow, changes = opened(data, titles), Changes()
    nodes = [node for level in workflow.levels for node in level.nodes]
    for kind, first in _REMOVED.items():
        for node in (node for node in nodes if node.kind == kind):
            if not node.title.endswith(MARK):
                changes.left.append(f"{node}: it was added or renamed by hand.")
            elif others := [link for link in node.readers if link.slot]:
                changes.left.append(f"{node}: its config also serves {_targets(others)}.")
            else:
                workflow.remove(node, node.inputs.get(first))
                changes.changed.append(f"Removed {node}.")
    changes.advice = "" if changes.changed else "The workflow has no node to remove."
    return changes


def _check_size(count: int) -> None:
    if count > MAX_ADDED:
        raise NotAWorkflow(
            f"it has {count:,} separate models or VAEs, and the limit is {MAX_ADDED}"
        )


def _targets(links: list[Link]) -> str:
    counts = Counter(map(str, dict.fromkeys(link.target for link in links)))
    names = [name + f" ({count} of them)" * (count > 1) for name, count in counts.items()]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _has(node: Node) -> str:
    return f"has {node}, which is {node.off}" if node.off else f"has {node} already"


def _plain_branches(nodes: Iterable[Node]) -> set[Node]:
    """All that leads to the plain input of a Compare node, in subgraphs too."""
    first = [
        node.inputs["plain"]
        for node in nodes
        if node.kind == "BlockstrideCompare" and "plain" in node.inputs
    ]
    return {
        link.source
        for link in reach(first, lambda link: behind(link) or link.source.inputs.values())
    }


def _chains(
    workflow: Workflow, level: Level, quality: str, plain: set[Node], changes: Changes
) -> list[tuple[str, list[Link]]]:
    """Links that can share a new node, with its quality. A node of ours that is switched off is the user's choice."""
    groups: dict[Any, dict[Link, None]] = defaultdict(dict)
    for node, links in samplers(workflow, level):
        if node.off:
            changes.left.append(f"{node}: it is {node.off}. Once it is on, accelerate again.")
        elif node in plain:
            changes.left.append(f"{node}: it makes the plain result for Compare.")
        elif not links:
            changes.left.append(f"{node}: no stock model is linked to it.")
        elif "model_negative" in node.inputs:
            changes.left.append(
                f"The second model of {node}: a dual-model guider runs it past any added node."
            )
        for link in () if node.off or node in plain else links:
            if other := next(
                (one for one in _always_before(link) if one.kind == ACCELERATE.id), None
            ):
                changes.left.append(f"{node}: its model {_has(other)}.")
            else:
                own = (
                    "exact"
                    if any(one.off and one.kind in _OUR_CACHES for one in makers(link))
                    else quality
                )
                groups[own, link.source, link.slot, str(link.bend)][link] = None
    return [(own, list(links)) for (own, *_), links in groups.items()]


def _always_before(link: Link) -> list[Node]:
    """The nodes that its model passes in every position of every switch."""

    def following(one: Link) -> list[Link]:
        found = behind(one)
        found = (
            [own for own in one.source.inputs.values() if own.type == "MODEL"]
            if found is None
            else found
        )
        return found if len(found) == 1 else []

    return [one.source for one in reach([link], following)]


def _vaes(workflow: Workflow, level: Level, plain: set[Node], changes: Changes) -> list[list[Link]]:
    """Links that can share a Parallel VAE. It goes before any Reroute nodes, to serve all their branches."""
    groups: dict[Any, dict[Link, None]] = defaultdict(dict)
    for node in (node for node in level.nodes if node not in plain):
        if (
            node.off
            or node.inner
            or node.kind.startswith(VAE.id)
            or _PASSES_OR_IS_NO_PICTURE.search(node.kind)
        ):
            continue
        if any(
            workflow.carries(one, "MODEL") for one in node.inputs.values()
        ):  # a patch may take its VAE to a rank
            continue
        for link in node.inputs.values():
            if "audio" in link.name or not workflow.carries(link, "VAE"):
                continue
            if other := next((one for one in makers(link) if one.kind == VAE.id), None):
                changes.left.append(f"The VAE of {node}: it {_has(other)}.")
                continue
            *_, first = reach(
                [link],
                lambda one: one.source.inputs.values() if one.source.kind == "Reroute" else (),
            )
            groups[first.source, first.slot, str(first.bend)][first] = None
    return [list(links) for links in groups.values()]


def _spread_vae(workflow: Workflow, links: list[Link], changes: Changes) -> None:
    """It takes the devices of a Parallel Config that runs before one of its readers anyway, and after none."""
    node = workflow.insert(VAE, links)
    after = set(reach([node], lambda one: (link.target for link in one.readers)))
    readers = reach(
        links, lambda link: link.target.readers if link.target.kind == "Reroute" else ()
    )
    served = [link for link in readers if link.target.kind != "Reroute"]
    before = set().union(*(ancestors(link.target) for link in served)) - after
    config = next(
        (one for one in node.level.nodes if one in before and one.kind == CONFIG and not one.off),
        None,
    )
    if config:
        workflow.connect(config, 1, node, "config", "PARALLEL_CONFIG")
    workflow.place(
        [node], max(served or links, key=lambda link: "decode" in link.target.kind.lower()).target
    )
    changes.changed.append(f"Put {VAE.title} before {_targets(served)}.")
