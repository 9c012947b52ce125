"""Applies torch.compile to one block at a time, so that one graph serves all like blocks.

Attention, and any layer that does more than apply a plain weight, enter the graph as one opaque
operation and run as they always do. So a graph holds no decision, no exchange and no LoRA strength,
and it needs no break for them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base import torch_private
from ..base.notices import Notice
from . import graph_exits
from .block_hooks import wrapped
from .graph_exits import GraphExit
from .layers import is_linear
from .module_proxy import ModuleProxy

SIZE_MODES = {"auto": None, "fixed": False, "variable": True}
"""The value of torch.compile's `dynamic` for each of the user's choices."""
_MAX_GRAPHS = 64
"""For one class of block. torch's default of 8 would be used up by a few sizes and layouts."""
_MAX_NAME_LENGTH = 100
_MAX_CAUSE_LENGTH = 300
_WRAPPED_BY_ANOTHER_PACK = Notice(
    "compile_blocks_wrapped", "Another pack wraps some blocks, so those ran uncompiled."
)


@dataclass(frozen=True)
class CompileSettings:
    """How blocks are compiled."""

    backend: str = "inductor"
    autotune: bool = False
    dynamic: bool | None = None
    """Whether sizes are variable. None makes them so once they have changed."""

    def __post_init__(self) -> None:
        if not 0 < len(self.backend) <= _MAX_NAME_LENGTH:
            raise ValueError(
                f"backend needs a name of 1 to {_MAX_NAME_LENGTH} characters, such as inductor."
            )

    @staticmethod
    def typed(backend: str, sizes: str, autotune: bool) -> "CompileSettings":
        """Return the settings for what a user has typed. `sizes` is a key of `SIZE_MODES`."""
        if sizes not in SIZE_MODES:
            raise ValueError(f"sizes is {sizes!r}. Choose {' or '.join(SIZE_MODES)}.")
        backend = backend.replace("\ufeff", "").strip().lower()
        return CompileSettings(backend, autotune, SIZE_MODES[sizes])


@dataclass
class CompileStats:
    """What compilation did in one process and run."""

    blocks: set[int] = field(default_factory=set)
    """The ids of the blocks that went through torch.compile."""
    graphs: set[int] = field(default_factory=set)
    """The ids of the compiled graphs that ran."""
    compiled: int = 0
    """How many graphs were new in this run."""
    notices: dict[Notice, None] = field(default_factory=dict)
    """The notices, as an ordered set."""


_active_stats: ContextVar[CompileStats] = ContextVar("compile_stats")
"""Graphs outlive a run, so they look up the stats that they count in."""


@cache
def _counting_backend(settings: CompileSettings) -> Callable[..., Any]:
    """Return the chosen backend, made to count graphs and to run them uncompiled if it fails.

    It is cached because torch keeps graphs by the identity of their backend.
    """

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        options = {}
        if settings.autotune and settings.backend == "inductor":
            mode = "max-autotune-no-cudagraphs"
            options["config_patches"] = torch_private.inductor_mode_options(mode)

        failure = None
        try:
            run = torch_private.lookup_compile_backend(settings.backend)(graph, inputs, **options)
        except torch_private.dynamo_control_exceptions():
            raise
        except Exception as error:  # most often, a C++ compiler or Triton is missing
            run = graph.forward
            failure = _failure_notice(settings.backend, error)
        _active_stats.get().compiled += 1

        def run_and_count(*args: Any) -> Any:
            stats = _active_stats.get()
            if failure:
                stats.notices[failure] = None
            else:
                stats.graphs.add(id(run))
            return run(*args)

        return run_and_count

    return backend


def _failure_notice(backend: str, error: Exception) -> Notice:
    first_line = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
    cause = first_line[:_MAX_CAUSE_LENGTH].rstrip(".")
    return Notice(
        "compile_backend_failed", f"{backend} failed, so blocks ran uncompiled ({cause})."
    )


@cache
def _compile(forward: Callable[..., Any], settings: CompileSettings) -> Callable[..., Any]:
    return torch.compile(forward, backend=_counting_backend(settings), dynamic=settings.dynamic)


class _OpaqueLayer(ModuleProxy):
    """Stands in for a layer in a graph, and runs it through a `GraphExit`.

    Attributes are also set and deleted on the layer, since a host may note there where its weights
    are.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._proxied, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._proxied, name)

    def forward(self, x: Tensor) -> Any:
        width = self._output_width or x.shape[-1]
        return self._graph_exit([x], [*x.shape[:-1], width])


class _Swap(NamedTuple):
    """A layer of a block, and the proxy that takes its place while the block runs."""

    path: str
    siblings: dict[str, nn.Module]
    """The submodules of the layer's parent, among which it is called `name`."""
    name: str
    layer: nn.Module
    proxy: _OpaqueLayer


class Tracing(Enum):
    """How much of a block enters its graph."""

    USUAL = auto()
    """All but attention and the opaque layers."""
    BETWEEN_LAYERS = auto()
    """All linear layers stay outside too, where a split without a spec reaches them."""
    OFF = auto()


class Compiler:
    """Compiles the blocks in one process for one run. torch keeps the graphs for later runs."""

    def __init__(
        self,
        settings: CompileSettings,
        blocks: Sequence[nn.Module],
        device: torch.device,
        is_opaque: Callable[[nn.Module], bool],
        widths: Mapping[nn.Module, int],
        method: str = "forward",
    ) -> None:
        """`widths` are those of the layers whose outputs are gathered from several ranks."""
        graph_exits.register_operation()
        self.stats = CompileStats()
        self.before: Callable[..., tuple[Any, Any]] | None = None
        """A host may set it for one model call, to change each block's `(args, kwargs)`."""
        self._settings = settings
        self._widths = widths
        self._method = method
        self._sequencer = torch.zeros(1, device=device)
        self._jobs: dict[str, Callable[..., Any]] = {}
        self._tracing = Tracing.USUAL

        def is_linear_or_opaque(layer: nn.Module) -> bool:
            return is_linear(layer) or is_opaque(layer)

        self._swaps = {
            Tracing.USUAL: self._plan_swaps(blocks, is_opaque),
            Tracing.BETWEEN_LAYERS: self._plan_swaps(blocks, is_linear_or_opaque),
        }

    def _plan_swaps(
        self, blocks: Sequence[nn.Module], is_opaque: Callable[[nn.Module], bool]
    ) -> dict[nn.Module, list[_Swap]]:
        """Return the layers of each block that stay outside its graph.

        A layer that is opaque in one block stays outside in all blocks of that class.
        """
        opaque_paths: dict[type, set[str]] = {}
        for block in blocks:
            paths = opaque_paths.setdefault(type(block), set())
            paths.update(path for path, layer in block.named_modules() if path and is_opaque(layer))
        return {block: self._swaps_in(block, opaque_paths[type(block)]) for block in blocks}

    def _swaps_in(self, block: nn.Module, opaque_paths: set[str]) -> list[_Swap]:
        swaps: list[_Swap] = []
        for path, layer in block.named_modules():
            if path not in opaque_paths:
                continue
            if any(path.startswith(f"{swap.path}.") for swap in swaps):
                continue  # it leaves the graph with a module that contains it
            proxy = _OpaqueLayer(
                layer,
                _output_width=self._widths.get(layer, getattr(layer, "out_features", None)),
                _graph_exit=GraphExit(path, self._sequencer),
            )
            parent_path, _, name = path.rpartition(".")
            siblings = getattr(block.get_submodule(parent_path), torch_private.SUBMODULES)
            swaps.append(_Swap(path, siblings, name, layer, proxy))
        return swaps

    @contextmanager
    def tracing(self, mode: Tracing) -> Iterator[None]:
        """Trace blocks in this mode, and then in the usual one again."""
        self._tracing = mode
        try:
            yield
        finally:
            self._tracing = Tracing.USUAL

    def exit(self, name: str, job: Callable[..., Any]) -> GraphExit:
        """Return an exit by which the next block's graph calls `job`."""
        self._jobs[name] = job
        return GraphExit(name, self._sequencer)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Compile the blocks for one model call. Enter it first, so block hooks stay outside."""
        with ExitStack() as stack:
            stack.callback(_active_stats.reset, _active_stats.set(self.stats))
            stack.enter_context(graph_exits.serving(self._jobs))
            stack.callback(self._end_model_call)
            stack.enter_context(
                torch_private.patch_dynamo_config(
                    cache_size_limit=_MAX_GRAPHS, suppress_errors=True
                )
            )
            for block in self._swaps[Tracing.USUAL]:
                stack.enter_context(wrapped(block, partial(self._forward, block), self._method))
            yield

    def _end_model_call(self) -> None:
        self.before = None
        self._jobs.clear()

    def _forward(self, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a block's bound `forward` as a graph, with its opaque layers swapped for proxies."""
        if self._tracing is Tracing.OFF:
            return forward(*args, **kwargs)
        if getattr(forward, "__self__", None) is not block:
            self.stats.notices[_WRAPPED_BY_ANOTHER_PACK] = None
            return forward(*args, **kwargs)

        if self.before:
            args, kwargs = self.before(args, kwargs)
        self.stats.blocks.add(id(block))
        swaps = self._swaps[self._tracing][block]
        for swap in swaps:
            swap.siblings[swap.name] = swap.proxy
            self._jobs[swap.path] = swap.layer
        try:
            compiled_forward = _compile(forward.__func__, self._settings)
            dense_args = [_with_standard_strides(value) for value in args]
            dense_kwargs = {name: _with_standard_strides(value) for name, value in kwargs.items()}
            return compiled_forward(block, *dense_args, **dense_kwargs)
        finally:
            for swap in swaps:
                swap.siblings[swap.name] = swap.layer


def _with_standard_strides(value: Any) -> Any:
    """Return an argument with its tensors of two or three axes laid out contiguously.

    A graph is made for certain strides. The first block's tokens and a token shard may have others.
    """
    if type(value) is tuple:
        return tuple(map(_with_standard_strides, value))
    if not (isinstance(value, Tensor) and 1 < value.ndim <= 3):
        return value
    # `is_contiguous` ignores the stride of a batch of one, but a graph does not.
    if value.is_contiguous() and value.stride(0) * len(value) == value.numel():
        return value
    return value.clone(memory_format=torch.contiguous_format)


_disable_tracing: Callable[[Callable[..., Any]], Callable[..., Any]] = cache(torch.compiler.disable)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that torch.compile does not trace into.

    It is meant for an exchange that a compiled patch may call.
    """
    if not torch_private.is_dynamo_loaded():
        return function
    return _disable_tracing(function)


def is_compiled(value: object) -> bool:
    """Return whether torch.compile made this function, or was applied anywhere in this module."""
    if isinstance(value, nn.Module):
        return any(map(_is_compiled_itself, value.modules()))
    attributes = getattr(value, "__dict__", {})
    is_wrapped_by_dynamo = torch_private.DYNAMO_ORIGINAL in attributes
    return is_wrapped_by_dynamo and not attributes.get(torch_private.DYNAMO_DISABLED)


def _is_compiled_itself(module: nn.Module) -> bool:
    return (
        torch_private.COMPILED_ORIGINAL in getattr(module, torch_private.SUBMODULES)
        or bool(vars(module).get(torch_private.COMPILED_CALL_IMPL))
        or is_compiled(vars(module).get("forward"))
    )
