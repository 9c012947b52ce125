"""Reaches a block's attention in diffusers, and compiles its blocks.

For the length of a block, its processor is set to torch's attention, whose call is then caught. The backend that was
asked for attends from there, so the older processors, which know of no backends, get one too.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from diffusers.models.attention_dispatch import (
    AttentionBackendName,
    _AttentionBackendRegistry,
    attention_backend,
    dispatch_attention_fn,
)
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ...core.attention.routes import Kernel, Route, Router
from ...core.blocks.compiled import Compiler, Cover, Exit
from ...core.blocks.seam import Call

_NATIVE = AttentionBackendName.NATIVE
_ALIASES = {"sdpa": "native", "pytorch": "native"}
_LIKE_TORCHS = "native", "flash", "xformers", "_flash_3"


def backend_named(typed: str) -> Any:
    """Raises `ValueError` for a name that diffusers does not know."""
    name = typed.replace("\ufeff", "").strip().lower()
    if (name := _ALIASES.get(name, name)) not in (known := [one.value for one in AttentionBackendName]):
        raise ValueError(f"backend is {typed[:80]!r}. Choose one of {', '.join(known)}.")
    return AttentionBackendName(name)


def is_usable(backend: Any) -> bool:
    try:
        with attention_backend(backend):
            return True
    except (RuntimeError, OSError):
        return False


def serves_a_ring(backend: Any) -> bool:
    return backend.value in _LIKE_TORCHS


@contextmanager
def set_to(processor: Any, backend: Any) -> Iterator[None]:
    own = vars(processor)
    before, own["_attention_backend"] = own.get("_attention_backend", own), backend
    try:
        yield
    finally:
        if before is own:
            del own["_attention_backend"]
        else:
            own["_attention_backend"] = before


def kernel_of(backend: Any, scale: float | None = None) -> Kernel:
    backend = AttentionBackendName(backend or _AttentionBackendRegistry.get_active_backend()[0])

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Any:
        return dispatch_attention_fn(q, k, v, mask, scale=scale, backend=backend)

    return Kernel(attend, serves_a_ring(backend), scale=scale)


def _attend(route: Route, backend: Any, *tensors: Tensor, scale: float | None) -> Tensor:
    """All are `[batch, tokens, heads, dim]`, but for a mask after them."""
    (q, k, v), mask, kernel = tensors[:3], tensors[3] if len(tensors) > 3 else None, kernel_of(backend, scale)
    result = route(q, k, v, mask, kernel)
    return kernel.attend(q, k, v, mask) if result is None else result


def _as_given(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **rest: Any
) -> tuple[list[Tensor], Any]:
    tensors = [query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)]
    return tensors if attn_mask is None else [*tensors, attn_mask], rest.get("scale")


class _Catching(TorchFunctionMode):
    """Only the first attention is the module's own. An IP-Adapter's follow it."""

    def __init__(self, attend: Callable[..., Tensor] | Exit) -> None:
        super().__init__()
        self.attend, self.caught = attend, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not scaled_dot_product_attention or self.caught:
            return func(*args, **(kwargs or {}))
        self.caught, (tensors, scale) = True, _as_given(*args, **(kwargs or {}))
        if isinstance(self.attend, Exit):
            return self.attend(tensors, tensors[0].shape, scale=scale).transpose(1, 2)
        return self.attend(*tensors, scale=scale).transpose(1, 2)


class _Routed(Cover):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Catching(self._attend):
            return self._covered(*args, **kwargs)


@dataclass(frozen=True)
class Catching(Router):
    compiler: Compiler | None = None

    def install(self, stack: ExitStack, call: Call, name: str, route: Route) -> Call:
        module: Any = call.block.get_submodule(name)
        processor = getattr(module, "processor", None)
        attend: Any = partial(_attend, route, getattr(processor, "_attention_backend", None))
        attend = self.compiler.exit(f"attention {name}", attend) if self.compiler else attend
        if processor is not None:
            stack.enter_context(set_to(processor, _NATIVE))
        if name:
            stack.enter_context(_Routed(module, _attend=attend).in_place(call.block, name))
        else:
            stack.enter_context(_Catching(attend))
        return call


def processors(model: nn.Module) -> list[Any]:
    found = (getattr(module, "processor", None) for module in model.modules())
    return list({id(one): one for one in found if one is not None}.values())
