"""PipeFusion: the tokens go through the pipeline in bands, so that its ranks work at the same time.

Each band is one pass through the model, in which only its rows are valid. Where a block needs the other rows, it gets
them from memory: fresh for the bands before, and from the last step for those after.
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
from ..models.block_hooks import TOKEN_AXIS, BlockCall, Outputs, RunBlock, wrapped
from ..models.spec import ModelSpec
from .sequence import Sharding

Memory = dict[Hashable, Tensor]
"""The keys and values of one conditioning, for each attention of this rank's blocks."""


class Fusing(NamedTuple):
    """One model call."""

    key: int
    live: frozenset[int]
    warm: bool
    """Whether the warm-up steps are over."""


class Memories:
    """A rank's, for one sampling run."""

    def __init__(self) -> None:
        self._kept: dict[int, Memory] = {}
        self.opening: list[Any] = []
        """For `opening_once`, in the latest call."""

    def recall(self, fusing: Fusing) -> tuple[Memory, bool]:
        """Also says whether the call may run in bands. If not, it is exact, and fills the memory."""
        self._kept, self.opening = (
            {key: kept for key, kept in self._kept.items() if key in fusing.live},
            [],
        )
        known = fusing.key in self._kept
        return self._kept.setdefault(fusing.key, {}), known and fusing.warm


class Band(Sharding):
    """Ranks that share a sequence share each band of it."""

    def __init__(
        self, spec: ModelSpec, depth: int, mesh: Mesh, memory: Memory, band: int, bands: int
    ) -> None:
        super().__init__(spec, depth, mesh, whole=False)
        sharers = mesh.size(*SEQUENCE)
        self.rows = TokenShard({}, mesh.weights(*SEQUENCE) * bands, band * sharers + self.rows.rank)
        self._holders, self._fills = slice(band * sharers, (band + 1) * sharers), bands == 1
        self._memory = memory
        self._block: Hashable = None
        self._asked: Counter[Hashable] = Counter()

    def __call__(self, call: BlockCall, run: RunBlock) -> Outputs:
        if (
            call.stage.role == "prelude"
        ):  # its rows are split anew after it, so stale ones would become input
            return run(call)
        self._block = call.block
        return super().__call__(call, run)

    @contextmanager
    def opening_once(self, model: nn.Module, results: list[Any]) -> Iterator[None]:
        """Embedders and refiners do the same for every band. The first band fills `results` for the rest."""
        blocks = {
            block
            for stage in self._family.stages
            if stage.role != "prelude"
            for block in stage.of(model)
        }
        outer = {
            one
            for child in model.children()
            for one in (child if isinstance(child, nn.ModuleList) else [child])
        }
        earlier, busy = iter(list(results)) if results else None, False

        def forward(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal busy
            if busy or self._block is not None:
                return stock(*args, **kwargs)
            if earlier is None:
                busy = True
                results.append(stock(*args, **kwargs))
                busy = False
            return tree_map_only(Tensor, Tensor.clone, next(earlier) if earlier else results[-1])

        with ExitStack() as stack:
            for module in outer - blocks:
                stack.enter_context(wrapped(module, forward))
            yield

    def gather(self, own: Tensor, rows: TokenShard, axis: int) -> Tensor:
        return self._merged((self._block, axis), own, rows, axis)

    def joined(self, own: Tensor, rows: TokenShard) -> Tensor:
        """After the last band, every row is fresh. It is a copy, since the model may add to it."""
        return self._merged((self._block, "output"), own, rows, TOKEN_AXIS).clone()

    def _merged(self, name: Hashable, own: Tensor, rows: TokenShard, axis: int) -> Tensor:
        self._asked[name] += 1
        name, shape = (name, self._asked[name]), list(own.shape)
        shape[axis] = rows.total
        if name not in self._memory or list(self._memory[name].shape) != shape:
            if not self._fills:
                raise SpecMismatch(
                    "its blocks attend to other tokens from step to step, which bands can't follow"
                )
            self._memory[name] = torch.empty(shape, dtype=own.dtype, device=own.device)
        if self.mesh.size(*SEQUENCE) > 1:
            own = self.mesh.group(*SEQUENCE).gather(own, rows.counts[self._holders], axis)
        paste(
            self._memory[name],
            own,
            axis,
            [span for held in rows.held[self._holders] for span in held],
        )
        return self._memory[name]
