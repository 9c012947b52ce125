"""Intercepts a block's attention in diffusers.

While a block runs, its processor is set to torch's attention, and that call is caught. The backend
that was asked for attends from there, so older processors, which know no backends, get one too.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from diffusers.models.attention_dispatch import (
    AttentionBackendName,
    attention_backend,
    dispatch_attention_fn,
)
from torch import Tensor, nn

from ...core.attention import sdpa
from ...core.attention.kernel import Kernel, repeat_kv
from ...core.attention.trial import KernelTrial, make_timing_key
from ...core.base.errors import SpecMismatch
from ...core.models.block_hooks import BlockCall
from ...core.models.compiled import Compiler
from ...core.models.module_proxy import ModuleProxy
from ...core.parallel.attention_routing import AttentionRoute, AttentionRouter
from .compat import ATTENTION_BACKEND, active_attention_backend

Processor: TypeAlias = Any
"""One of diffusers' attention processors, which share no base class."""

_ALIASES = {"sdpa": "native", "pytorch": "native"}
_EXACT_BACKENDS = ("native", "flash", "xformers", "_flash_3")
"""The backends that compute what torch's attention does, so that torch's may stand in for them."""
_MAX_ECHOED_CHARACTERS = 80


@dataclass(frozen=True)
class BackendChoice:
    """One of diffusers' attention backends, as the settings of the `Backend` optimization."""

    kernel: AttentionBackendName
    on_blocks = True

    @staticmethod
    def named(typed: str) -> "BackendChoice":
        """Return the backend whose name the user typed. Raise `ValueError` if there is none."""
        name = typed.replace("\ufeff", "").strip().lower()
        name = _ALIASES.get(name, name)
        names = [backend.value for backend in AttentionBackendName]
        if name not in names:
            raise ValueError(
                f"backend is {typed[:_MAX_ECHOED_CHARACTERS]!r}. Choose one of {', '.join(names)}."
            )
        return BackendChoice(AttentionBackendName(name))

    @property
    def name(self) -> str:
        return str(self.kernel.value)

    def runs_on(self, device: Any) -> bool:
        """Return whether the backend is installed. diffusers does not tell devices apart."""
        try:
            with attention_backend(self.kernel):
                return True
        except (RuntimeError, OSError):
            return False

    def lacking(self) -> str:
        """Return the sentence for a backend that does not run."""
        return f"The backend {self.name!r} is not installed."

    def ring_fallback(self) -> str:
        """Return what Ring attention does differently with this backend, if anything."""
        return "" if self.name in _EXACT_BACKENDS else "ranks gathered all keys"


def processors(model: nn.Module) -> list[Processor]:
    """Return the attention processors in a model, each once."""
    by_id = {}
    for module in model.modules():
        processor = getattr(module, "processor", None)
        if processor is not None:
            by_id[id(processor)] = processor
    return list(by_id.values())


def _backend_of(processor: Processor) -> AttentionBackendName | None:
    return getattr(processor, ATTENTION_BACKEND, None)


def has_own_backend(model: nn.Module) -> bool:
    """Return whether the user has chosen a backend, for this model or for all."""
    if active_attention_backend() != AttentionBackendName.NATIVE:
        return True
    return any(_backend_of(processor) for processor in processors(model))


@contextmanager
def using_backend(processor: Processor, backend: AttentionBackendName) -> Iterator[None]:
    """Set a processor's backend for the length of the context."""
    attributes: dict[str, Any] = processor.__dict__
    had_backend = ATTENTION_BACKEND in attributes
    previous_backend = attributes.get(ATTENTION_BACKEND)
    attributes[ATTENTION_BACKEND] = backend
    try:
        yield
    finally:
        if had_backend:
            attributes[ATTENTION_BACKEND] = previous_backend
        else:
            del attributes[ATTENTION_BACKEND]


def kernel_of(
    backend: AttentionBackendName | None, scale: float | None = None, dropout: float = 0.0
) -> Kernel:
    """Return a kernel that attends with this backend, or with the active one for None."""
    backend_name = AttentionBackendName(backend or active_attention_backend())

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Any:
        is_causal = mask is sdpa.causal_marker
        if is_causal:
            mask = None
        k, v = repeat_kv(q, k, v)
        return dispatch_attention_fn(q, k, v, mask, dropout, is_causal, scale, backend=backend_name)

    is_exact = backend_name.value in _EXACT_BACKENDS and not dropout
    return Kernel(attend, is_exact, scale=scale)


def _attend_by_route(
    route: AttentionRoute,
    backend: AttentionBackendName | None,
    *tensors: Tensor,
    scale: float | None,
    dropout: float,
    is_causal: bool,
) -> Tensor:
    """Compute a caught attention call along its route.

    `tensors` are q, k and v as `[batch, tokens, heads, dim]`, and then a mask if there is one.
    """
    q, k, v = tensors[:3]
    kernel = kernel_of(backend, scale, dropout)
    mask = sdpa.mask_of(tensors, is_causal)
    if is_causal and route.sharding and route.how == "keys":
        raise SpecMismatch("its attention across streams is causal, which ranks can't split")
    result = route(q, k, v, mask, kernel)
    return kernel.attend(q, k, v, mask) if result is None else result


class _RoutedAttention(ModuleProxy):
    """Takes an attention module's place, and catches its first call of torch's attention.

    Only the first is the module's own. An IP-Adapter's calls follow it.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with sdpa.SdpaInterceptor(self._attend, once=True):
            return self._proxied(*args, **kwargs)


@dataclass(frozen=True)
class ProcessorRouter(AttentionRouter):
    """The block hook that sends the attention of diffusers' processors along its route."""

    compiler: Compiler | None = None

    def install(
        self, stack: ExitStack, call: BlockCall, name: str, route: AttentionRoute
    ) -> BlockCall:
        """Route the attention of the block's submodule `name`, or of the block itself for ""."""
        module = call.block.get_submodule(name)
        processor = getattr(module, "processor", None)
        attend: Any = partial(_attend_by_route, route, _backend_of(processor))
        if self.compiler:
            attend = self.compiler.exit(f"attention {name}", attend)
        if processor is not None:
            stack.enter_context(using_backend(processor, AttentionBackendName.NATIVE))
        if name:
            stack.enter_context(_RoutedAttention(module, _attend=attend).in_place(call.block, name))
        else:
            stack.enter_context(sdpa.SdpaInterceptor(attend, once=True))
        return call


def use_native_attention(stack: ExitStack, block: nn.Module) -> sdpa.KernelFactory:
    """Set a block's processors to torch's attention, and return the kernels of their own backend.

    Processors with flex attention stay as they are, since nothing else takes their masks.
    """
    switchable = [
        processor
        for processor in processors(block)
        if _backend_of(processor) != AttentionBackendName.FLEX
    ]
    requested_backend = next(filter(None, map(_backend_of, switchable)), None)
    for processor in switchable:
        stack.enter_context(using_backend(processor, AttentionBackendName.NATIVE))
    return partial(kernel_of, requested_backend)


def trial_mode(choice: BackendChoice, trial: KernelTrial) -> sdpa.SdpaInterceptor:
    """Return a mode in which torch's attention gives way to a backend, where the trial lets it."""

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, kernel: Kernel) -> Tensor:
        usual = partial(kernel.attend, q, k, v, mask)
        if mask is not None or not kernel.matches_torch:  # the backend takes no mask and no dropout
            return usual()
        faster = partial(kernel_of(choice.kernel, kernel.scale).attend, q, k, v, None)
        return trial.attend(make_timing_key(f"{choice.name} against torch", q, k), faster, usual)

    return sdpa.route_sdpa(attend, sdpa.make_torch_kernel, None)
