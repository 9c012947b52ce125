"""Which nodes go where."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from .api_format import ApiWorkflow
from .canvas_format import CanvasWorkflow
from .graph import MARK, Kind, Level, Link, Node, NotAWorkflow, Workflow, ancestors, makers, reach
from .steps import most_steps

MAX_ADDED = 500
_DEGREES = dict.fromkeys(("ulysses", "cfg", "ring", "tensor", "data", "pipeline", "bands"), 1)
_TILES = {"tile_size": 512, "overlap": 64, "temporal_size": 64, "temporal_overlap": 8}
CACHE = Kind(
    "BlockstrideAutoCache", "Apply Auto Cache", {"model": "MODEL"}, {"MODEL": "MODEL"}, {"speedup": 2, "plan": ""},
    (340, 340),
)  # fmt: skip
CONFIG = Kind(
    "BlockstrideParallelConfig", "Parallel Config", {"model": "MODEL"}, {"MODEL": "MODEL", "config": "PARALLEL_CONFIG"},
    {"devices": "auto", **_DEGREES, "warmup_steps": 2, "speeds": "auto", "records": True}, (340, 500),
)  # fmt: skip
VAE = Kind(
    "BlockstrideVAE", "Parallel VAE", {"vae": "VAE", "config": "PARALLEL_CONFIG"}, {"VAE": "VAE"},
    {"mode": "exact", **_TILES}, (280, 230),
)  # fmt: skip

_SAMPLES = re.compile(r"sampler|guider|detailer|ultimatesdupscale", re.I)
_CACHES = re.compile(r"BlockstrideDB(Cache|Prune)|(auto|easy|lazy|tea|mag|fb|firstblock|deep)_?cache|cachedit", re.I)
_PASSES_OR_IS_NO_PICTURE = re.compile(r"reroute|switch|SetNode|everywhere|audio|3d|splat|VAESave|^output$", re.I)
_FEWEST_STEPS, _MANY_STEPS = 8, 16


@dataclass
class Changes:
    changed: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    """What was left alone, and why."""
    advice: str = ""
    cached: bool = False


def opened(data: Any) -> Workflow:
    if isinstance(data, dict) and isinstance(data.get("nodes"), list):
        return CanvasWorkflow(data)
    for nodes in (data, data.get("prompt")) if isinstance(data, dict) else ():  # the second is a request to /prompt
        if isinstance(nodes, dict) and any(isinstance(one, dict) and "class_type" in one for one in nodes.values()):
            return ApiWorkflow(nodes)
    raise NotAWorkflow("it has neither a list of nodes, as the canvas saves, nor nodes with a class_type")


def accelerate(data: Any, cache: bool = True) -> Changes:
    """Changes `data` in place. After an error it is of no use."""
    workflow, changes = opened(data), Changes()
    levels = list(reach(workflow.levels[:1], lambda level: (node.inner for node in level.nodes if node.inner)))
    chains = [group for level in levels for group in _chains(workflow, level, cache, changes)]
    _check_size(len(chains))
    for speedup, spread, links in chains:
        kinds = [replace(CACHE, widgets=CACHE.widgets | {"speedup": speedup})] * bool(speedup) + [CONFIG] * spread
        nodes = [workflow.insert(kind, links) for kind in kinds]
        workflow.place(nodes, links[0].target)
        names = [f"{CACHE.title} at {speedup:g}x" if node.kind == CACHE.id else CONFIG.title for node in nodes]
        changes.changed.append(f"Put {' and '.join(names)} before {_targets(links)}.")
        changes.cached |= bool(speedup)
    groups = [links for level in levels for links in _vaes(workflow, level, changes)]
    _check_size(len(groups))
    for links in groups:
        _spread_vae(workflow, links, changes)
    changes.left = list(dict.fromkeys([*changes.left, *workflow.notes()]))
    if changes.changed:
        alters = (
            "Only the cache alters the picture." if changes.cached else "Nothing that was added alters the picture."
        )
        changes.advice = f"{alters} The parallel nodes give the same result on several GPUs, and do nothing on one."
    elif not changes.left:
        changes.advice = "The workflow has no sampler and no VAE that Blockstride knows."
    return changes


def remove(data: Any) -> Changes:
    """Takes out what `accelerate` added."""
    workflow, changes = opened(data), Changes()
    nodes = [node for level in workflow.levels for node in level.nodes]
    for kind in (VAE, CACHE, CONFIG):
        for node in (node for node in nodes if node.kind == kind.id):
            if not node.title.endswith(MARK):
                changes.left.append(f"{node}: it was added or renamed by hand.")
            elif others := [link for link in node.readers if link.slot]:
                changes.left.append(f"{node}: its config also serves {_targets(others)}.")
            else:
                workflow.remove(node, node.inputs.get(next(iter(kind.inputs))))
                changes.changed.append(f"Removed {node}.")
    changes.advice = "" if changes.changed else "The workflow has no node to remove."
    return changes


def _check_size(count: int) -> None:
    if count > MAX_ADDED:
        raise NotAWorkflow(f"it has {count:,} separate models or VAEs, and the limit is {MAX_ADDED}")


def _targets(links: list[Link]) -> str:
    names = list(dict.fromkeys(str(link.target) for link in links))
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _has(node: Node) -> str:
    return f"has {node}, which is {node.off}" if node.off else f"has {node} already"


def _chains(workflow: Workflow, level: Level, cache: bool, changes: Changes) -> list[tuple[float, bool, list[Link]]]:
    """Links that can share their new nodes, with the cache's speed-up or 0, and whether they need ranks."""
    groups = defaultdict(list)
    for node in (node for node in level.nodes if _SAMPLES.search(node.kind)):
        link = node.inputs.get("model")
        if not link or not workflow.carries(link, "MODEL"):
            if link or node.kind in ("KSampler", "KSamplerAdvanced", "SamplerCustom", "CFGGuider", "BasicGuider"):
                changes.left.append(f"{node}: no stock model is linked to it.")
        elif node.off:
            changes.left.append(f"{node}: it is {node.off}. Once it is on, accelerate again.")
        elif any(wanted := _wanted(workflow, link, cache, changes.left)):
            groups[(*wanted, link.source, link.slot, str(link.bend))].append(link)
    return [(speedup, spread, links) for (speedup, spread, *_), links in groups.items()]


def _wanted(workflow: Workflow, link: Link, cache: bool, left: list[str]) -> tuple[float, bool]:
    """A node of ours that is switched off counts, since the user has chosen so."""
    node, speedup = link.target, 0.0
    before = [one for one in makers(link) if not one.off or one.kind.startswith("Blockstride")]
    if "model_negative" in node.inputs:
        left.append(f"The second model of {node}: a dual-model guider runs it past any added node.")
    if other := next((one for one in before if _CACHES.search(one.kind)), None):
        left.append(f"The cache of {node}: its model {_has(other)}.")
    elif cache and (steps := most_steps(workflow, node)) is not None and steps < _FEWEST_STEPS:
        left.append(f"No cache for {node}: that takes {_FEWEST_STEPS} steps or more, and it has {steps}.")
    elif cache:
        speedup = 2 if steps is not None and steps >= _MANY_STEPS else 1.5
    if other := next((one for one in before if one.kind in (CONFIG.id, "MultiGPU_WorkUnits")), None):
        left.append(f"The GPUs of {node}: its model {_has(other)}.")
    return speedup, other is None


def _vaes(workflow: Workflow, level: Level, changes: Changes) -> list[list[Link]]:
    """Links that can share a Parallel VAE. It goes before any Reroute nodes, to serve all their branches."""
    groups: dict[Any, dict[Link, None]] = defaultdict(dict)
    for node in level.nodes:
        if node.off or node.inner or node.kind.startswith(VAE.id) or _PASSES_OR_IS_NO_PICTURE.search(node.kind):
            continue
        if any(workflow.carries(one, "MODEL") for one in node.inputs.values()):  # a patch may take its VAE to a rank
            continue
        for link in node.inputs.values():
            if "audio" in link.name or not workflow.carries(link, "VAE"):
                continue
            if other := next((one for one in makers(link) if one.kind == VAE.id), None):
                changes.left.append(f"The VAE of {node}: it {_has(other)}.")
                continue
            *_, first = reach([link], lambda one: one.source.inputs.values() if one.source.kind == "Reroute" else ())
            groups[first.source, first.slot, str(first.bend)][first] = None
    return [list(links) for links in groups.values()]


def _spread_vae(workflow: Workflow, links: list[Link], changes: Changes) -> None:
    """It takes the devices of a Parallel Config that runs before one of its readers anyway, and after none."""
    node = workflow.insert(VAE, links)
    after = set(reach([node], lambda one: (link.target for link in one.readers)))
    readers = reach(links, lambda link: link.target.readers if link.target.kind == "Reroute" else ())
    served = [link for link in readers if link.target.kind != "Reroute"]
    before = set().union(*(ancestors(link.target) for link in served)) - after
    config = next((one for one in node.level.nodes if one in before and one.kind == CONFIG.id and not one.off), None)
    if config:
        workflow.connect(config, 1, node, "config", "PARALLEL_CONFIG")
    workflow.place([node], links[0].target)
    changes.changed.append(f"Put {VAE.title} before {_targets(served)}{'' if config else ', on every GPU'}.")
