"""The one place that reaches into ComfyUI's private parts."""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from ...core.base.stacks import thread_stacks

_EXECUTE = "execution", "execute"


def executing() -> Mapping[str, Any]:
    """What ComfyUI knows of the running prompt, such as its history and its cache.

    No call gives these, so this finds the executor's variables on a stack, which under `cfg` is
    another thread's.
    """
    frames = (frame for stack in thread_stacks().values() for frame, _ in stack)
    frame = next(
        (f for f in frames if (f.f_globals.get("__name__"), f.f_code.co_name) == _EXECUTE), None
    )
    # It holds this frame, a cycle that would keep the sampler's model until the next collection.
    frames.close()
    return frame.f_locals if frame else {}


def set_context_handler_step(handler: Any, step: int) -> None:
    """Make a context handler's schedule return the windows of this step. It takes no argument."""
    handler._step = step


# Ranks and the doctor import this file too, the doctor before it has set ComfyUI's flags. So
# ComfyUI's modules are imported only inside functions.


class RunningPrompt(NamedTuple):
    """The graph that ComfyUI is executing, and the cache that holds its nodes' outputs."""

    graph: Any
    """A `DynamicPrompt`."""
    caches: Any
    """A `CacheSet`."""

    def outputs_of(self, node_id: str) -> list[Any]:
        """Return all values that a node has put out, or nothing if they are not cached."""
        entry = self.caches.outputs.get_local(node_id)
        return [value for slot in getattr(entry, "outputs", ()) for value in slot]


def running_prompt() -> RunningPrompt | None:
    """Return the prompt that is running, if one is. ComfyUI shows a node no other's outputs."""
    variables = executing()
    if "caches" not in variables:
        return None
    return RunningPrompt(variables["dynprompt"], variables["caches"])


AttentionFunction = Callable[..., Any]
"""One of ComfyUI's attention functions, called as `function(q, k, v, heads, mask=None, ...)`."""


@contextmanager
def replacing_inner_attention(
    replace: Callable[[AttentionFunction], AttentionFunction],
) -> Iterator[None]:
    """Put `replace(function)` in place of the function inside each of ComfyUI's attention wrappers.

    A wrapper hands the function in its closure cell `func` to the attention override, or else
    calls it. Models import the wrappers by name, and may pass no options, so that cell is the only
    place that sees every call and lies below another pack's override.
    """
    from comfy.ldm.modules import attention

    wrappers = set(filter(_is_attention_wrapper, vars(attention).values()))
    with ExitStack() as stack:
        for wrapper in wrappers:
            cell = wrapper.__closure__[wrapper.__code__.co_freevars.index("func")]
            stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = replace(cell.cell_contents)
        yield


def _is_attention_wrapper(value: Any) -> bool:
    return (
        getattr(value, "__name__", "").startswith("attention")
        and hasattr(value, "__wrapped__")
        and "func" in value.__code__.co_freevars
    )


def is_sparse_override(override: object) -> bool:
    """Return whether an attention override is that of ComfyUI's Model Sparse Attention node.

    It is a closure, so only its file and its variables identify it.
    """
    if not isinstance(override, FunctionType):
        return False
    code = override.__code__
    is_in_nodes_file = code.co_filename.endswith("nodes_sparse_attention.py")
    return is_in_nodes_file and "previous" in code.co_freevars


def override_behind_sparse(override: Callable[..., Any]) -> Any:
    """Return the override, if any, that gets the calls which Model Sparse Attention declines."""
    return inspect.getclosurevars(override).nonlocals["previous"]


def guide_mask_attention(guide_mask: object) -> AttentionFunction:
    """Return LTX's function that attends under a guide mask, which must see the whole sequence."""
    ltx_module = sys.modules[type(guide_mask).__module__]
    function: AttentionFunction = ltx_module._attention_with_guide_mask
    return function


def cap_free_memory(limit: Callable[[torch.device], float | None]) -> None:
    """Make ComfyUI count at most `limit(device)` bytes of a device as free, from now on.

    A limit of None leaves the figure alone. ComfyUI has no hook for memory that other processes
    hold, so this replaces its `get_free_memory`.
    """
    from comfy import model_management

    stock = model_management.get_free_memory

    def get_free_memory(dev: Any = None, torch_free_too: bool = False) -> Any:
        device = model_management.get_torch_device() if dev is None else torch.device(dev)
        free, free_in_torch = stock(dev, True)
        most = limit(device)
        if most is not None:
            free = max(min(free, most), 0)
        return (free, free_in_torch) if torch_free_too else free

    model_management.get_free_memory = get_free_memory


_DYNAMIC_VRAM_HANDLES = re.compile(
    r"_v(_.*)?|_pins?(_.*)?|_prefetch.*|_comfy_graph"
    r"|dynamic_(vbars|pins|patchers)|.*_lowvram_function"
)


@cache
def is_dynamic_vram_handle(attribute: str) -> bool:
    """Return whether dynamic VRAM keeps a handle in this attribute of a module.

    A handle refers to the memory of one process, so it must be neither copied nor sent.
    """
    return bool(_DYNAMIC_VRAM_HANDLES.fullmatch(attribute))


INNER_FORWARD = "_forward"
"""The method in which a transformer computes. Its `forward` only runs the wrappers around that."""

FULL_PRECISION_MATMUL = "_full_precision_mm"
"""The flag of a quantised layer that multiplies unquantised. It depends on the card."""


def set_unquantized_shape(layer: nn.Module, shape: tuple[int, ...]) -> None:
    """Tell a layer that its weight was cut to this shape. ComfyUI rebuilds quantised ones by it."""
    vars(layer)["_orig_shape"] = shape


MINIMAX_TILE_METHODS = {"encode": "_encode_moments", "decode": "_decode_pixels"}
"""The methods of MiniMax H3's video VAE that each compute one tile of one chunk of frames.

The VAE cuts and blends its tiles inside its own `encode` and `decode`, with no public hook between.
"""


class PromptExecution(NamedTuple):
    """The executor at work, and the very dict of nodes that it was given."""

    executor: Any
    """A `PromptExecutor`."""
    prompt_id: str
    prompt: dict[str, Any]
    """ComfyUI writes each node's `is_changed` into this."""


def prompt_execution() -> PromptExecution | None:
    """Return what is being executed, on any thread. ComfyUI keeps its executor in a local."""
    for variables in _variables_of_execute():
        if "self" in variables:  # the method, and not the function of the same name
            return PromptExecution(variables["self"], variables["prompt_id"], variables["prompt"])
    return None


def _variables_of_execute() -> list[Mapping[str, Any]]:
    return [
        frame.f_locals
        for stack in thread_stacks().values()
        for frame, _ in stack
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == _EXECUTE
    ]


def forget_outputs(executor: Any, node_id: str) -> None:
    """Take a node's outputs out of an executor's cache, which has no call for that."""
    outputs = executor.caches.outputs
    outputs.cache.pop(outputs.cache_key_set.get_data_key(node_id), None)


QUANTIZATION_ATTRIBUTES = frozenset(
    {"quant_format", "layout_type", "tensor_class", "_orig_shape", "_full_precision_mm_config"}
)
"""What a layer notes about the format of its weight."""


def insists_on_full_precision(layer: nn.Module) -> bool:
    """Return whether a model's file has marked this layer as too delicate for quantised inputs."""
    return bool(vars(layer).get("_full_precision_mm_config"))


QUANTIZATION_METADATA = "_quantization_metadata"
"""The older way in which a file gives its layers' formats. It overrules the layers' own entries."""


def descriptor_with_model(descriptor: Any, model: nn.Module | None) -> Any:
    """Return a copy of spandrel's descriptor of an upscale model, around other weights."""
    duplicate = copy.copy(descriptor)
    vars(duplicate).pop("patcher", None)
    vars(duplicate)["_model"] = model
    return duplicate
