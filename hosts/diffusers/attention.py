"""Reaches a block's attention in diffusers.

For the length of a block, its processor is set to torch's attention, whose call is then caught. The backend that was
asked for attends from there, so the older processors, which know of no backends, get one too.
"""

from collections.abc import Iterator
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

from ...core.attention import sdpa
from ...core.attention.kernel import Kernel
from ...core.attention.trial import KernelTrial, case_of
from ...core.base.errors import SpecMismatch
from ...core.models.block_hooks import BlockCall
from ...core.models.compiled import Compiler, Cover
from ...core.parallel.attention_routing import Route, Router, for_each_head

_NATIVE = AttentionBackendName.NATIVE
_ALIASES = {"sdpa": "native", "pytorch": "native"}
_LIKE_TORCHS = "native", "flash", "xformers", "_flash_3"


@dataclass(frozen=True)
class Choice:
    """One of diffusers' backends."""

    kernel: Any
    on_blocks = True

    @staticmethod
    def named(typed: str) -> "Choice":
        name = typed.replace("\ufeff", "").strip().lower()
        if (name := _ALIASES.get(name, name)) not in (
            known := [one.value for one in AttentionBackendName]
        ):
            raise ValueError(f"backend is {typed[:80]!r}. Choose one of {', '.join(known)}.")
        return Choice(AttentionBackendName(name))

    @property
    def name(self) -> str:
        return str(self.kernel.value)

    def runs_on(self, device: Any) -> bool:
        try:
            with attention_backend(self.kernel):
                return True
        except (RuntimeError, OSError):
            return False

    def lacking(self) -> str:
        return f"The backend {self.name!r} is not installed."

    def in_a_ring(self) -> str:
        return "" if self.name in _LIKE_TORCHS else "ranks gathered all keys"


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


def kernel_of(backend: Any, scale: float | None = None, dropout: float = 0.0) -> Kernel:
    backend = AttentionBackendName(backend or _AttentionBackendRegistry.get_active_backend()[0])

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Any:
        causal, (k, v) = mask is sdpa.causal, for_each_head(q, k, v)
        return dispatch_attention_fn(
            q, k, v, None if causal else mask, dropout, causal, scale, backend=backend
        )

    return Kernel(attend, backend.value in _LIKE_TORCHS and not dropout, scale=scale)


def _attend(
    route: Route,
    backend: Any,
    *tensors: Tensor,
    scale: float | None,
    dropout: float,
    is_causal: bool,
) -> Tensor:
    """All are `[batch, tokens, heads, dim]`, but for a mask after them."""
    (q, k, v), kernel = tensors[:3], kernel_of(backend, scale, dropout)
    mask = sdpa.mask_of(tensors, is_causal)
    if is_causal and route.sharding and route.how == "keys":
        raise SpecMismatch("its attention across streams is causal, which ranks can't split")
    result = route(q, k, v, mask, kernel)
    return kernel.attend(q, k, v, mask) if result is None else result


class _Routed(Cover):
    """Only the first attention is the module's own. An IP-Adapter's follow it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with sdpa.Catching(self._attend, once=True):
            return self._covered(*args, **kwargs)


@dataclass(frozen=True)
class Catching(Router):
    compiler: Compiler | None = None

    def install(self, stack: ExitStack, call: BlockCall, name: str, route: Route) -> BlockCall:
        module: Any = call.block.get_submodule(name)
        processor = getattr(module, "processor", None)
        attend: Any = partial(_attend, route, getattr(processor, "_attention_backend", None))
        attend = self.compiler.exit(f"attention {name}", attend) if self.compiler else attend
        if processor is not None:
            stack.enter_context(set_to(processor, _NATIVE))
        if name:
            stack.enter_context(_Routed(module, _attend=attend).in_place(call.block, name))
        else:
            stack.enter_context(sdpa.Catching(attend, once=True))
        return call


def natively(stack: ExitStack, block: nn.Module) -> sdpa.KernelOf:
    """Sets all of a block's processors to torch's attention, and gives the backend that they were asked for.

    Only flex attention takes flex attention's masks, so that stays as it is.
    """
    found = [
        one
        for one in processors(block)
        if getattr(one, "_attention_backend", None) != AttentionBackendName.FLEX
    ]
    backend = next(
        (one._attention_backend for one in found if getattr(one, "_attention_backend", None)), None
    )
    for processor in found:
        stack.enter_context(set_to(processor, _NATIVE))
    return partial(kernel_of, backend)


def processors(model: nn.Module) -> list[Any]:
    found = (getattr(module, "processor", None) for module in model.modules())
    return list({id(one): one for one in found if one is not None}.values())


def has_own_backend(model: nn.Module) -> bool:
    """Return whether the user has chosen a backend, for this model or for all."""
    is_set_for_all = _AttentionBackendRegistry.get_active_backend()[0] != _NATIVE
    return is_set_for_all or any(
        getattr(processor, "_attention_backend", None) for processor in processors(model)
    )


def on_trial(choice: Choice, trial: KernelTrial) -> sdpa.Catching:
    """Return a mode in which torch's attention gives way to this backend, where the trial lets it."""

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, kernel: Kernel) -> Tensor:
        usual = partial(kernel.attend, q, k, v, mask)
        if mask is not None or not kernel.like_torchs:  # it takes no mask and no dropout
            return usual()
        faster = partial(kernel_of(choice.kernel, kernel.scale).attend, q, k, v, None)
        return trial.attend(case_of(f"{choice.name} against torch", q, k), faster, usual)

    return sdpa.routed(attend, sdpa.torchs, None)
