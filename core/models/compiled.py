"""torch.compile for one block at a time, so that one graph serves all like blocks.

Attention, and any layer that does more than apply a plain weight, enter the graph as one opaque operation and run as
they always do. So a graph holds no decision, no exchange and no LoRA strength, and it needs no break for them.
"""

import ast
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from .block_hooks import wrapped
from .layers import is_linear
from .spec import ModelSpec

_MOST_GRAPHS = (
    64  # for one class of block. torch's own 8 would be used up by a few sizes and layouts.
)
_MAX_NAME = 100
SIZES = {"auto": None, "fixed": False, "variable": True}
_SCHEMA = "(str job, Tensor[] tensors, SymInt[] shape, str constants, Tensor(a!) turn) -> Tensor"
_running: "ContextVar[Compiler]" = ContextVar("compiler")


@dataclass(frozen=True)
class CompileSettings:
    backend: str = "inductor"
    autotune: bool = False
    dynamic: bool | None = None
    """None makes sizes variable once they have changed."""

    def __post_init__(self) -> None:
        if not 0 < len(self.backend) <= _MAX_NAME:
            raise ValueError(
                f"backend needs a name of 1 to {_MAX_NAME} characters, such as inductor."
            )

    @staticmethod
    def typed(backend: str, sizes: str, autotune: bool) -> "CompileSettings":
        if sizes not in SIZES:
            raise ValueError(f"sizes is {sizes!r}. Choose {' or '.join(SIZES)}.")
        return CompileSettings(
            backend.replace("\ufeff", "").strip().lower(), autotune, SIZES[sizes]
        )


def _outside(
    job: str, tensors: Sequence[Tensor], shape: Sequence[int], constants: str, turn: Tensor
) -> Tensor:
    """Claiming to change `turn` keeps these in order, as collectives must be, and keeps CUDA graphs away."""
    result: Tensor = _running.get().jobs[job](*tensors, **_read(constants))
    return result.to(tensors[0].dtype).contiguous()


@cache
def _register() -> object:
    """Not on import, since torch takes a fifth of a second over it."""
    operation = torch.library.custom_op(
        "blockstride::outside", _outside, mutates_args=["turn"], schema=_SCHEMA
    )
    operation.register_fake(lambda job, tensors, shape, *_: tensors[0].new_empty(shape))
    return operation


@_disable_dynamo  # unlike the public one, it imports nothing until it is called
def between_graphs(job: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a job whose arguments no `Exit` can take. That breaks the graph."""
    return _running.get().jobs[job](*args, **kwargs)


_read = cache(ast.literal_eval)


@dataclass(frozen=True)
class Exit:
    """Calls a job from within a graph. The result has the first tensor's dtype. Constants must be literals."""

    job: str
    turn: Tensor

    def __call__(self, tensors: Sequence[Tensor], shape: Sequence[int], **constants: Any) -> Tensor:
        text = "".join([f"{name!r}: {value!r}, " for name, value in constants.items()])
        result: Tensor = torch.ops.blockstride.outside(
            self.job, tensors, shape, f"{{{text}}}", self.turn
        )
        return result


class Cover(nn.Module):
    """Takes a module's place while its block runs. Setting its `forward` would tie the graph to that one function."""

    def __init__(self, covered: nn.Module, **own: Any) -> None:
        super().__init__()
        vars(self).update(own, _covered=covered)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._covered, name)

    @contextmanager
    def in_place(self, block: nn.Module, path: str) -> Iterator[None]:
        parent, _, name = path.rpartition(".")
        modules = block.get_submodule(parent)._modules
        modules[name] = self
        try:
            yield
        finally:
            modules[name] = self._covered


class _Opaque(Cover):
    def __setattr__(self, name: str, value: Any) -> None:
        """A host may note on a layer where its weights are."""
        setattr(self._covered, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._covered, name)

    def forward(self, x: Tensor) -> Any:
        return self._exit([x], [*x.shape[:-1], self._width or x.shape[-1]])


@dataclass
class Account:
    """What compilation did in one process and run."""

    blocks: set[int] = field(default_factory=set)
    graphs: set[int] = field(default_factory=set)
    compiled: int = 0
    notices: dict[str, None] = field(default_factory=dict)


@cache
def _backend(settings: CompileSettings) -> Callable[..., Any]:
    """torch keeps graphs by the identity of their backend."""

    def backend(graph: Any, inputs: Any) -> Callable[..., Any]:
        notice = ""
        tuned = settings.autotune and settings.backend == "inductor"
        options = (
            {"config_patches": torch._inductor.list_mode_options("max-autotune-no-cudagraphs")}
            if tuned
            else {}
        )
        try:
            run = torch._dynamo.lookup_backend(settings.backend)(graph, inputs, **options)
        except (torch._dynamo.exc.RestartAnalysis, torch._dynamo.exc.SkipFrame):
            raise
        except Exception as error:  # a missing C++ compiler or Triton, most often
            cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0][:300].rstrip(".")
            run, notice = (
                graph.forward,
                f"{settings.backend} failed, so blocks ran uncompiled ({cause}).",
            )
        _running.get().stats.compiled += 1

        def counted(*args: Any) -> Any:
            now = _running.get().stats
            if notice:
                now.notices[notice] = None
            else:
                now.graphs.add(id(run))
            return run(*args)

        return counted

    return backend


@cache
def _compiled(forward: Callable[..., Any], settings: CompileSettings) -> Callable[..., Any]:
    return torch.compile(forward, backend=_backend(settings), dynamic=settings.dynamic)


class Tracing(Enum):
    USUAL = auto()
    BETWEEN_LAYERS = auto()
    """All linear layers stay outside, where a split without a record reaches them."""
    OFF = auto()


class Compiler:
    """One process's, for one sampling run. torch keeps the graphs for later ones."""

    def __init__(
        self, settings: CompileSettings, blocks: Sequence[nn.Module], device: torch.device,
        opaque: Callable[[nn.Module], bool], widths: Mapping[nn.Module, int], method: str = "forward",
    ) -> None:  # fmt: skip
        """A layer that is `opaque` in one block stays outside in all like it. `widths` are of gathered outputs."""
        _register()
        self._settings, self._turn, self.stats = settings, torch.zeros(1, device=device), Account()
        self.jobs: dict[str, Callable[..., Any]] = {}
        self.before: Callable[..., tuple[Any, Any]] | None = None
        """A host's way to change a block's arguments, in one model call."""
        self._tracing, self._widths, self._method = Tracing.USUAL, widths, method
        self._swaps = {
            Tracing.USUAL: self._outside(blocks, opaque),
            Tracing.BETWEEN_LAYERS: self._outside(
                blocks, lambda layer: is_linear(layer) or opaque(layer)
            ),
        }

    def _outside(
        self, blocks: Sequence[nn.Module], opaque: Callable[[nn.Module], bool]
    ) -> dict[nn.Module, Any]:
        places = {
            (type(block), path)
            for block in blocks
            for path, one in block.named_modules()
            if path and opaque(one)
        }
        found: dict[nn.Module, list[tuple[Any, str, _Opaque]]] = {block: [] for block in blocks}
        for block, swaps in found.items():
            for path, layer in block.named_modules():
                if (type(block), path) in places and not any(
                    path.startswith(f"{s._exit.job}.") for _, _, s in swaps
                ):
                    (parent, _, name), width = (
                        path.rpartition("."),
                        getattr(layer, "out_features", None),
                    )
                    proxy = _Opaque(
                        layer, _width=self._widths.get(layer, width), _exit=Exit(path, self._turn)
                    )
                    swaps.append((block.get_submodule(parent)._modules, name, proxy))
        return found

    @contextmanager
    def tracing(self, how: Tracing) -> Iterator[None]:
        self._tracing = how
        try:
            yield
        finally:
            self._tracing = Tracing.USUAL

    def exit(self, name: str, job: Callable[..., Any]) -> Exit:
        """For the next block."""
        self.jobs[name] = job
        return Exit(name, self._turn)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For one model call, inside the seam."""
        token = _running.set(self)
        with ExitStack() as stack:
            stack.callback(_running.reset, token)
            stack.callback(self.jobs.clear)
            stack.callback(setattr, self, "before", None)
            stack.enter_context(
                torch._dynamo.config.patch(cache_size_limit=_MOST_GRAPHS, suppress_errors=True)
            )
            for block in self._swaps[Tracing.USUAL]:
                stack.enter_context(wrapped(block, partial(self._forward, block), self._method))
            yield

    def _forward(self, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._tracing is Tracing.OFF:
            return forward(*args, **kwargs)
        if getattr(forward, "__self__", None) is not block:
            self.stats.notices["Another pack wraps some blocks, so those ran uncompiled."] = None
            return forward(*args, **kwargs)
        args, kwargs = self.before(args, kwargs) if self.before else (args, kwargs)
        self.stats.blocks.add(id(block))
        for modules, name, proxy in (swaps := self._swaps[self._tracing][block]):
            modules[name], self.jobs[proxy._exit.job] = proxy, proxy._covered
        try:
            run = _compiled(forward.__func__, self._settings)
            return run(
                block, *map(_dense, args), **{name: _dense(value) for name, value in kwargs.items()}
            )
        finally:
            for modules, name, proxy in swaps:
                modules[name] = proxy._covered


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """For an exchange that a compiled patch may call into. Nothing has been compiled unless torch has loaded this."""
    return _disabled(function) if "torch._dynamo" in sys.modules else function


_disabled = cache(torch.compiler.disable)


def _dense(value: Any) -> Any:
    """A graph is made for certain strides, and the first block's tokens and a rank's rows may have others."""
    if type(value) is tuple:
        return tuple(map(_dense, value))
    if not (isinstance(value, Tensor) and 1 < value.ndim <= 3):
        return value
    usual = (
        value.is_contiguous() and value.stride(0) * len(value) == value.numel()
    )  # even a batch of one has a stride
    return value if usual else value.clone(memory_format=torch.contiguous_format)


def is_compiled(value: Any) -> bool:
    """Return whether torch.compile has made this function, or has been applied to any part of this module."""
    if not isinstance(value, nn.Module):
        made = getattr(value, "__dict__", {})
        return "_torchdynamo_orig_callable" in made and not made.get("_torchdynamo_disable")
    for module in value.modules():
        own = vars(module)
        if (
            "_orig_mod" in module._modules
            or own.get("_compiled_call_impl")
            or is_compiled(own.get("forward"))
        ):
            return True
    return False


def blocks_of(model: nn.Module, spec: ModelSpec | None) -> list[nn.Module]:
    return (
        [block for stage in spec.stages for block in stage.of(model)]
        if spec
        else list(_listed(model))
    )


@cache
def methods_of(block: Any) -> list[str]:
    """Given its class, those by which a model may call it."""
    return [
        name for name in dir(block) if name.startswith("forward") and callable(getattr(block, name))
    ]


def _listed(module: nn.Module) -> Iterator[nn.Module]:
    """A UNet's stages are sequences that it never calls whole, or hold all their attention in lists of their own."""
    children = list(module.children())
    alike = (
        isinstance(module, nn.Sequential)
        and len(set(map(type, children))) == 1
        and _attentions(module)
    )
    for child in children:
        inner = list(_listed(child))
        is_stage = isinstance(child, nn.Sequential | nn.ModuleList) or (
            any(map(_attentions, inner)) and sum(map(_attentions, inner)) == _attentions(child)
        )
        is_block = (alike or isinstance(module, nn.ModuleList | nn.ModuleDict)) and any(
            child.children()
        )
        yield from [child] if is_block and not is_stage else inner


def _attentions(module: nn.Module) -> int:
    """Beneath it."""
    return sum(
        type(one).__name__.endswith("Attention") for one in module.modules() if one is not module
    )


def is_unusual(layer: Any) -> bool:
    """Whether it is a linear layer or a norm that is hooked, wrapped or quantised."""
    weight = (
        getattr(layer, "weight", None)
        if is_linear(layer) or "Norm" in type(layer).__name__
        else None
    )
    if not isinstance(weight, Tensor):
        return is_linear(layer)  # an offloaded one may have none yet
    plain = type(weight) is nn.Parameter and weight.element_size() > 1
    return not plain or bool(layer._forward_hooks) or "forward" in vars(layer)
