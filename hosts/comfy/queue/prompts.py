"""Reads the prompts in ComfyUI's queue."""

import heapq
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import folder_paths
from comfy_execution.graph import get_input_info
from comfy_execution.graph_utils import is_link

import nodes

from ....core.comm.devices import parse_devices
from ....core.patches.foreign import PACKAGE
from ....core.policy.presets import CLOSE, EXACT, QUALITIES
from ....core.workers.settings import read_variable
from .graph import ACCELERATE_NODE, Graph, Kind, Link, Node
from .packs import pack_name_of, pack_of_sampler

ApiPrompt = dict[str, dict[str, Any]]
"""Nodes by their ids, in the API's format."""
QueueItem = tuple[Any, ...]
"""A number that gives the order, the prompt's id, its nodes, extra data and its outputs' ids."""

_STOCK_PACKAGES = ("nodes", "comfy_extras", "comfy_api_nodes")
_ACTING_MODULES = {"comfy_extras.nodes_train", "comfy_extras.nodes_dataset"}
_MULTI_GPU_MODULE = "comfy_extras.nodes_multigpu"
_OUR_MULTI_GPU_NODES = {
    "BlockstrideParallelConfig",
    "BlockstrideTextEncoder",
    "BlockstrideControlNet",
    "BlockstrideRunPipeline",
}
_NAMES_A_CARD = re.compile(r"\b(cuda|xpu|gpu):\d")
_MAX_FILE_NAME_LENGTH = 255


@dataclass(frozen=True)
class Settings:
    """What a prompt's Accelerate nodes say."""

    is_exact: bool
    devices: tuple[str, ...] | None


class QueuedPrompt:
    """A prompt that is waiting or running. Nothing here changes ComfyUI's own copy."""

    def __init__(self, item: QueueItem) -> None:
        self.number, self.id, prompt, self.extra_data, outputs, *_ = item
        self.nodes: ApiPrompt = {node_id: dict(node) for node_id, node in prompt.items()}
        for node in self.nodes.values():
            node["inputs"] = dict(node.get("inputs", {}))
        self.graph = Graph({}, [])
        self.settings: Settings | None = None
        """It is None unless the prompt takes part in working ahead."""
        try:
            self.graph = _graph_of(self.nodes, outputs)
            if not self.node_that_chooses_cards:
                self.settings = self._read_settings()
        except Exception:  # whatever is wrong with it, ComfyUI says so at its turn
            logging.debug("Blockstride can't read a waiting prompt.", exc_info=True)

    @property
    def client_id(self) -> str | None:
        client_id: str | None = self.extra_data.get("client_id")
        return client_id

    @cached_property
    def node_that_chooses_cards(self) -> Node | None:
        """A node by which the user has put work on certain cards, which must then be free."""
        for node in self.graph:
            if node.class_type == ACCELERATE_NODE:
                continue
            is_stock_choice = _module_of(node.class_type) == _MULTI_GPU_MODULE
            is_ours = node.class_type in _OUR_MULTI_GPU_NODES
            if is_stock_choice or is_ours or _NAMES_A_CARD.search(node.widgets):
                return node
        return None

    @cached_property
    def model_files(self) -> dict[str, int]:
        """The size of each model file that the prompt names, by its path."""
        paths = (
            folder_paths.get_full_path(kind, value)
            for value in self._widget_values()
            if _may_name_a_file(value)
            for kind in list(folder_paths.folder_names_and_paths)
        )
        return {path: os.path.getsize(path) for path in paths if path}

    @cached_property
    def shape(self) -> int:
        """A number that is the same for prompts that differ only in their seeds and texts."""
        numbers = [
            (node.key, name, value)
            for node in self.graph
            for name, value in self.nodes[node.id]["inputs"].items()
            if isinstance(value, int | float) and "seed" not in name
        ]
        return hash((*[node.key for node in self.graph], *numbers, *self.model_files))

    def _widget_values(self) -> list[object]:
        return [value for node in self.graph for value in self.nodes[node.id]["inputs"].values()]

    def _read_settings(self) -> Settings | None:
        all_inputs = [
            self.nodes[node.id]["inputs"]
            for node in self.graph
            if node.class_type == ACCELERATE_NODE
        ]
        if any(inputs.get("work_ahead", True) is not True for inputs in all_inputs):
            return None
        all_devices = {parse_devices(inputs.get("devices", "auto")) for inputs in all_inputs}
        if len(all_devices) != 1:
            return None
        qualities = [inputs.get("quality", CLOSE) for inputs in all_inputs]
        # A quality that comes by a link is unknown, and may be exact.
        is_exact = any(quality == EXACT or quality not in QUALITIES for quality in qualities)
        return Settings(is_exact, all_devices.pop())


class QueueReader:
    """Looks at the front of the queue, and reads each prompt once."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._prompts: dict[str, QueuedPrompt] = {}
        self.length = 0
        """How many prompts were waiting at the last look."""

    @property
    def live_ids(self) -> set[str]:
        """The ids of the running prompt and of those at the front, at the last look."""
        return set(self._prompts)

    def is_live(self, prompt: QueuedPrompt) -> bool:
        return self._prompts.get(prompt.id) is prompt

    def front(self, count: int) -> list[QueuedPrompt]:
        """Return the first so many waiting prompts, in order."""
        running, waiting = self._queue.get_current_queue_volatile()
        self.length = len(waiting)
        first_items = heapq.nsmallest(count, waiting, key=itemgetter(0, 1))
        prompts = [self._read(item) for item in (*running, *first_items)]
        self._prompts = {prompt.id: prompt for prompt in prompts}
        return prompts[len(running) :]

    def running(self, prompt_id: str) -> QueuedPrompt | None:
        """Return the running prompt, if it has this id. Some packs execute prompts of their own."""
        running, _ = self._queue.get_current_queue_volatile()
        prompts = [self._read(item) for item in running]
        return next((prompt for prompt in prompts if prompt.id == prompt_id), None)

    def finished(self, count: int) -> list[QueuedPrompt]:
        """Return the last so many prompts of the history."""
        history = self._queue.get_history(max_items=count)
        return [QueuedPrompt(entry["prompt"]) for entry in history.values()]

    def _read(self, item: QueueItem) -> QueuedPrompt:
        number, prompt_id, *_ = item
        prompt = self._prompts.get(prompt_id)
        if prompt is None or prompt.number != number:  # a client may use an id again
            prompt = self._prompts[prompt_id] = QueuedPrompt(item)
        return prompt


def _graph_of(prompt: ApiPrompt, outputs: Sequence[str]) -> Graph:
    stateless = {name.strip() for name in read_variable("STATELESS").split(",")}
    described: dict[str, Node] = {}
    pending = list(outputs)
    while pending:
        node_id = pending.pop()
        if node_id not in described:
            described[node_id] = _describe_node(prompt, node_id, stateless)
            pending += [link.source for link in described[node_id].links]
    return Graph(described, outputs)


def _describe_node(prompt: ApiPrompt, node_id: str, stateless: set[str]) -> Node:
    class_type = prompt[node_id]["class_type"]
    node_class = nodes.NODE_CLASS_MAPPINGS[class_type]
    inputs: Mapping[str, Any] = prompt[node_id]["inputs"]
    lazy_names = _lazy_inputs(node_class, inputs)
    links = []
    widgets = {}
    for name, value in sorted(inputs.items()):
        if is_link(value):
            source, slot = value
            source_types = _output_types(prompt[source]["class_type"])
            link_type = source_types[slot] if slot < len(source_types) else "*"
            links.append(Link(source, slot, link_type, name in lazy_names))
        widgets[name] = None if is_link(value) else value

    title = (prompt[node_id].get("_meta") or {}).get("title")
    return Node(
        id=node_id,
        class_type=class_type,
        title=str(title or nodes.NODE_DISPLAY_NAME_MAPPINGS.get(class_type, class_type)),
        kind=kind_of(class_type, class_type in stateless),
        is_stock=is_stock(class_type),
        links=tuple(links),
        widgets=json.dumps(widgets, default=repr),
        output_types=_output_types(class_type),
        pack="" if is_stock(class_type) else pack_name_of(node_class),
        sampler_pack=pack_of_sampler(inputs.get("sampler_name")),
    )


def _lazy_inputs(node_class: Any, inputs: Mapping[str, Any]) -> set[str]:
    """Return the names of the inputs that a node asks for only when it needs them.

    A node lists its inputs anew each time, often from the disk, so only switches are asked.
    """
    method = getattr(node_class, "check_lazy_status", None)
    if method is None or method.__module__.startswith("comfy_api."):
        return set()
    return {name for name in inputs if (get_input_info(node_class, name)[2] or {}).get("lazy")}


def _output_types(class_type: str) -> tuple[str, ...]:
    """Return plain strings. A list of choices is `COMBO`, and a type that adapts is `*`."""
    types = []
    for output_type in nodes.NODE_CLASS_MAPPINGS[class_type].RETURN_TYPES:
        name = str(output_type) if isinstance(output_type, str) else "COMBO"
        types.append("*" if name.startswith("COMFY_MATCHTYPE") else name)
    return tuple(types)


def kind_of(class_type: str, is_declared_stateless: bool = False) -> Kind:
    """Return the kind of an installed node."""
    node_class = nodes.NODE_CLASS_MAPPINGS[class_type]
    module = _module_of(class_type)
    shows = any(getattr(node_class, name, False) for name in ("OUTPUT_NODE", "API_NODE"))
    if shows or getattr(node_class, "HAS_INTERMEDIATE_OUTPUT", False) or module in _ACTING_MODULES:
        return Kind.ACTION
    return Kind.FUNCTION if is_stock(class_type) or is_declared_stateless else Kind.FOREIGN


def is_stock(class_type: str) -> bool:
    """Return whether an installed node is ComfyUI's or ours."""
    is_ours = nodes.NODE_CLASS_MAPPINGS[class_type].__module__.startswith(f"{PACKAGE}.")
    return is_ours or _module_of(class_type).partition(".")[0] in _STOCK_PACKAGES


def _module_of(class_type: str) -> str:
    node_class = nodes.NODE_CLASS_MAPPINGS[class_type]
    return str(vars(node_class).get("RELATIVE_PYTHON_MODULE") or node_class.__module__)


def _may_name_a_file(value: object) -> bool:
    if not isinstance(value, str) or len(value) > _MAX_FILE_NAME_LENGTH or "\0" in value:
        return False
    _, extension = os.path.splitext(value)
    return extension in folder_paths.supported_pt_extensions or extension == ".gguf"
