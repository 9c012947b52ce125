"""What a host provides in each process that runs the model, and how one pass is described."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from ..attention.sdpa import KernelFactory, make_torch_kernel
from ..attention.trial import KernelTrial
from ..base.model_call import Constraints
from ..comm.mesh import Mesh, ModelGroup
from ..models.block_hooks import BlockCall, BlockHook
from ..models.compiled import Compiler
from ..models.layers import is_nonstandard_layer
from ..models.spec import ModelSpec
from ..parallel.attention_routing import AttentionHook
from ..parallel.sequence import SequenceSharding
from ..parallel.tensor import TensorParallelHooks
from ..parallel.weight_shares import WeightShare
from ..split.replicated import Attend
from .null_mesh import NULL_MESH, NULL_MODEL_GROUP

_UNCONSTRAINED = Constraints()


@dataclass(frozen=True)
class ForwardPass:
    """Describes one pass through the model.

    Each runner passes on a copy with its own additions, and `PreparedCall.inside` reads the result.
    """

    mesh: Mesh = NULL_MESH
    """The ranks that share the pass. In one process, every axis has size 1."""
    constraints: Constraints = _UNCONSTRAINED
    spec: ModelSpec | None = None
    band: int = 0
    bands: int = 1
    """PipeFusion makes one pass for each band of tokens. Any other call is a single band."""
    hooks: tuple[BlockHook, ...] = ()
    """These surround each block, outermost first."""
    reads: Callable[[BlockCall], bool] | None = None
    """Tells whether the hooks look at a block's output, which is also the next block's input.

    Under `pipeline`, any other tensor is valid only on the rank that owns the block.
    """
    skips: Callable[[nn.Module], bool] | None = None
    """Tells whether the hooks will skip a block, so that its weights need not be fetched."""
    watching: Callable[[], AbstractContextManager[None]] | None = None
    """Wraps the blocks that no spec names, so that each is seen once however it is split."""
    attention: AttentionHook | None = None
    """May take the place of the attention kernel."""
    groups_queries: bool = False
    """Whether `attention` needs all of a head's queries together."""
    in_chunks: bool = False
    """Whether the MLPs run on chunks of tokens."""
    backend: Any = None
    """The attention backend to use, as the host describes it."""
    trial: KernelTrial | None = None
    """With a trial, the backend attends only where the trial allows it."""
    compiler: Compiler | None = None
    sharding: SequenceSharding | None = None
    """Cuts the blocks' inputs to this rank's token shard."""


class PreparedCall(NamedTuple):
    """One model call, ready to be made in this process."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    inside: Callable[[ExitStack, ForwardPass], list[BlockHook]]
    """Enters what the host needs during one pass, and returns the innermost block hooks.

    Those are the hooks that reach the model's attention.
    """


class Adapter(ABC):
    """The host's representative in a process that runs the model."""

    model: nn.Module
    share: WeightShare | None = None
    """This rank's part of the weights, under tensor or pipeline parallelism."""
    exchanges: TensorParallelHooks | None = None
    """The collectives that join the outputs of sliced layers."""
    modules: Mapping[str, nn.Module] = {}
    """The model's modules, by the paths that the host's `StateSync` has for them."""
    stops: tuple[type, ...] = ()
    """The types of the host's own state. A search through a patch's state stops at them."""

    @abstractmethod
    def work(self, payload: Any, model_group: ModelGroup) -> PreparedCall:
        """Turn a `HostCall`'s payload back into a call of the model, for this group of ranks."""

    def local_work(self, payload: Any) -> PreparedCall:
        """Turn a payload back into a call of the model that this process makes alone."""
        return self.work(payload, NULL_MODEL_GROUP)

    def is_own(self, attribute: str) -> bool:
        """Return whether each process keeps its own value of a module's attribute.

        Such an attribute is never synchronised, whatever a patch does to it.
        """
        return False

    def close(self) -> None:  # noqa: B027
        """Release what was held for the run."""

    def is_opaque(self, layer: nn.Module) -> bool:
        """Return whether a layer must stay outside a compiled graph."""
        return is_nonstandard_layer(layer)

    def fetched(self, module: nn.Module) -> AbstractContextManager[Any]:
        """Return a context in which a module's offloaded weights come to the device only once."""
        return nullcontext()

    def patches_in(self, args: Mapping[Any, Any]) -> list[Any]:
        """Return the patches that reach a block through these arguments."""
        return []

    def attending(
        self, stack: ExitStack, attend: Attend, block: nn.Module, args: Any, gathers_kv: bool, /
    ) -> KernelFactory:
        """Send a block's attention to `attend` until the stack closes.

        Calls of torch's own attention are left to the caller. The result says which kernel is to
        serve those.
        """
        return make_torch_kernel
