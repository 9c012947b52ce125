"""What a host provides in each process that runs the model, and the description of one pass through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from ..attention.sdpa import KernelOf, torchs
from ..attention.trial import KernelTrial
from ..base.model_call import Constraints
from ..comm.mesh import Mesh, ModelGroup
from ..models.block_hooks import BlockCall, BlockHook
from ..models.compiled import Compiler, is_unusual
from ..models.spec import ModelSpec
from ..parallel.attention_routing import AttentionLayer
from ..parallel.sequence import Sharding
from ..parallel.tensor import Exchanges
from ..parallel.weight_shares import Share
from ..split.replicated import Attend


@dataclass(frozen=True)
class ForwardPass:
    """One way through the model. Techniques add to it, and the host's `PreparedCall.inside` reads it."""

    mesh: Mesh
    constraints: Constraints
    spec: ModelSpec | None
    band: int
    bands: int
    hooks: tuple[BlockHook, ...] = ()
    """Around each block."""
    reads: Callable[[BlockCall], bool] | None = None
    """Whether those look at what a block gives."""
    skips: Callable[[nn.Module], bool] | None = None
    """Whether they will skip a block, so that its weights need not be fetched."""
    watching: Callable[[], AbstractContextManager[None]] | None = None
    """Wraps blocks that no record names, so that each is seen once however it is split."""
    attention: AttentionLayer | None = None
    groups_queries: bool = False
    """Whether that needs all of a head's queries together."""
    in_chunks: bool = False
    backend: Any = None
    trial: KernelTrial | None = None
    """With this, the backend attends only where the trial lets it."""
    compiler: Compiler | None = None
    sharding: Sharding | None = None


class PreparedCall(NamedTuple):
    """One model call, as a rank is to make it."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    inside: Callable[[ExitStack, ForwardPass], list[BlockHook]]
    """Enters what the host needs for one pass, and returns the innermost layers, which reach the attention."""


class Adapter(ABC):
    """A host's side in a process that runs the model."""

    model: nn.Module
    share: Share | None = None
    exchanges: Exchanges | None = None
    modules: Mapping[str, nn.Module] = {}
    """By the paths that the host's `StateSync` has for them."""
    stops: tuple[type, ...] = ()
    """What a patch may hold that is the host's own state."""

    @abstractmethod
    def work(self, payload: Any, model_group: ModelGroup) -> PreparedCall: ...

    def is_own(self, attribute: str) -> bool:
        """Whether each process has its own of it on the model, whatever a patch does."""
        return False

    def close(self) -> None:  # noqa: B027
        """When the run ends."""

    def is_opaque(self, layer: nn.Module) -> bool:
        """Whether it must stay outside a compiled graph."""
        return is_unusual(layer)

    def fetched(self, module: nn.Module) -> AbstractContextManager[Any]:
        """Has its offloaded weights come to the device only once, however often it is called meanwhile."""
        return nullcontext()

    def patches_in(self, args: Mapping[Any, Any]) -> list[Any]:
        """Those that reach a block by its arguments."""
        return []

    def attending(
        self, stack: ExitStack, attend: Attend, block: nn.Module, args: Any, lean: bool
    ) -> KernelOf:
        """Has all of a block's attention but torch's own go to `attend`, and says what attends in place of torch's."""
        return torchs
