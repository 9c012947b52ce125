"""PipeFusion: the tokens go through the pipeline in bands, so that its ranks work at the same time.

Each band is one pass through the model, in which only the band's tokens are valid. Where a block
needs the other tokens, it reads them from a buffer. That is fresh for the bands before this one,
and still holds the last step's values for those after.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.errors import SpecMismatch
from ..base.shards import TokenShard, paste
from ..base.torch_private import tree_map_only
from ..comm.layout import SEQUENCE
from ..comm.mesh import Mesh
from ..models.block_hooks import TOKEN_AXIS, BlockCall, BlockOutputs, RunBlock, wrapped
from ..models.spec import ModelSpec
from .sequence import SequenceSharding

KVBuffers = dict[Hashable, Tensor]
"""The keys and values of one conditioning, for each attention of this rank's blocks."""


class PipeFusionCall(NamedTuple):
    """What the host tells PipeFusion about one model call."""

    key: int
    """The same for all calls that continue each other from step to step."""
    live_keys: frozenset[int]
    """The keys whose buffers are still needed."""
    is_warm: bool
    """Whether the warm-up steps are over."""


class RecalledBuffers(NamedTuple):
    """The buffers for one model call, and how it may use them."""

    buffers: KVBuffers
    in_bands: bool
    """Whether the call may run in bands. If not, it is exact, and fills the buffers."""


class PipeFusionState:
    """What a rank keeps for PipeFusion during one sampling run."""

    def __init__(self) -> None:
        self._buffers: dict[int, KVBuffers] = {}
        self.opening: list[Any] = []
        """The outputs of the embedders in the latest call, for `running_embedders_once`."""

    def recall(self, call: PipeFusionCall) -> RecalledBuffers:
        """Start a model call: return its buffers, and drop those that are no longer needed."""
        self._buffers = {
            key: buffers for key, buffers in self._buffers.items() if key in call.live_keys
        }
        self.opening = []
        is_filled = call.key in self._buffers
        buffers = self._buffers.setdefault(call.key, {})
        return RecalledBuffers(buffers, in_bands=is_filled and call.is_warm)


class BandSharding(SequenceSharding):
    """Gives each block one band of the tokens. Ranks that share a sequence share each band."""

    def __init__(
        self, spec: ModelSpec, depth: int, mesh: Mesh, buffers: KVBuffers, band: int, bands: int
    ) -> None:
        super().__init__(spec, depth, mesh, whole=False)
        # The sequence is cut as if each band had ranks of its own.
        ranks = mesh.size(*SEQUENCE)
        first_shard = band * ranks
        self.rows = TokenShard({}, mesh.weights(*SEQUENCE) * bands, first_shard + self.rows.rank)
        self._band_shards = slice(first_shard, first_shard + ranks)
        self._fills_buffers = bands == 1
        self._buffers = buffers
        self._latest_block: nn.Module | None = None
        self._uses: Counter[Hashable] = Counter()

    def __call__(self, call: BlockCall, run: RunBlock) -> BlockOutputs:
        if call.stage.role == "prelude":
            # Tokens are split anew after a prelude, so stale ones would become input.
            return run(call)
        self._latest_block = call.block
        return super().__call__(call, run)

    @contextmanager
    def running_embedders_once(self, model: nn.Module, results: list[Any]) -> Iterator[None]:
        """Spare later bands the embedders and refiners, which do the same for every band.

        The first band fills `results` with what the model's other modules return before its first
        block. Later bands get copies of those, in the same order.
        """
        replay = iter(list(results)) if results else None
        is_recording = False

        def record_or_replay(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_recording
            if is_recording or self._latest_block is not None:
                return forward(*args, **kwargs)
            if replay is None:
                is_recording = True
                result = forward(*args, **kwargs)
                is_recording = False
                results.append(result)
            else:
                result = next(replay)
            return tree_map_only(Tensor, Tensor.clone, result)

        with ExitStack() as stack:
            for module in self._modules_around_blocks(model):
                stack.enter_context(wrapped(module, record_or_replay))
            yield

    def _modules_around_blocks(self, model: nn.Module) -> set[nn.Module]:
        """Return the model's children and the items of its lists, less the blocks run in bands."""
        modules: set[nn.Module] = set()
        for child in model.children():
            if isinstance(child, nn.ModuleList):
                modules.update(child)
            else:
                modules.add(child)
        for stage in self._spec.stages:
            if stage.role != "prelude":
                modules.difference_update(stage.of(model))
        return modules

    def gather(self, local: Tensor, shard: TokenShard, axis: int) -> Tensor:
        """Return the whole sequence, in which later bands are stale. It must only be read."""
        return self._update_buffer((self._latest_block, axis), local, shard, axis)

    def joined(self, local: Tensor, shard: TokenShard) -> Tensor:
        """Return the whole of a block's output, which is all fresh after the last band.

        It is a copy, since the model may add to it.
        """
        name = (self._latest_block, "output")
        return self._update_buffer(name, local, shard, TOKEN_AXIS).clone()

    def _update_buffer(self, name: Hashable, local: Tensor, shard: TokenShard, axis: int) -> Tensor:
        """Write this band's tokens into the buffer for this use of `name`, and return that."""
        self._uses[name] += 1
        key = (name, self._uses[name])
        shape = list(local.shape)
        shape[axis] = shard.total
        if key not in self._buffers or list(self._buffers[key].shape) != shape:
            if not self._fills_buffers:
                raise SpecMismatch(
                    "its blocks attend to other tokens from step to step, which bands can't follow"
                )
            self._buffers[key] = torch.empty(shape, dtype=local.dtype, device=local.device)

        band = local
        if self.mesh.size(*SEQUENCE) > 1:
            band = self.mesh.group(*SEQUENCE).gather(local, shard.counts[self._band_shards], axis)
        band_spans = [span for spans in shard.held[self._band_shards] for span in spans]
        paste(self._buffers[key], band, axis, band_spans)
        return self._buffers[key]
