"""The replicated strategy: every rank runs all of a block's code on whole tensors.

Only the heavy parts are shared. Attention is split by heads, and a module that works token by token
is split by its rows. Each result is gathered, so whatever else the block or a patch does sees what
it would see in one process.

A *row* is one token of one sample. q, k, v and their result are `[batch, tokens, heads, dim]`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from ..attention.kernel import Kernel, Mask, repeat_kv, reshape_key_mask, select_mask_heads
from ..base.numerics import float_tensors
from ..base.quantization import may_be_quantized
from ..base.shards import Span, shares, spans
from ..comm.layout import SEQUENCE
from ..comm.mesh import Mesh
from ..models.block_hooks import wrapped
from ..models.compiled import untraced
from ..models.layers import is_linear
from ..parallel.attention_routing import SubstituteAttention
from ..patches.foreign import is_foreign
from ..patches.tokenwise import is_tokenwise
from .agreement import Agreement
from .candidates import Candidate, Candidates

Attend = Callable[[Tensor, Tensor, Tensor, Mask, Kernel], Tensor]
"""Takes over an attention, given q, k, v, the mask, and the kernel that would have run."""
FindSubstitute = Callable[[Tensor, Tensor, Mask], SubstituteAttention | None]
"""Asks an optimization's attention hook, given q, k and the mask."""
BLOCK_AXES = (*SEQUENCE, "tensor")
"""The ranks along these axes of the mesh work on a block together."""

_LONG_STREAM_ROWS = 2048
"""A main stream with more rows raises the limits below no further."""
# The least share of the main stream's rows for which each kind of work is worth its traffic.
_MIN_SHARE_FOR_LAYER = 1 / 2
_MIN_SHARE_FOR_MLP = 1 / 8
_MIN_SHARE_FOR_ATTENTION = 1 / 8
_MIN_ROWS_PER_RANK = 2


class _LinearInterceptor(TorchFunctionMode):
    """Reaches the multiplication beneath a layer that another pack has wrapped."""

    def __init__(self, split_linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self._split_linear = split_linear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is linear and len(args) > 1:
            return self._split_linear(*args, **kwargs)
        return func(*args, **kwargs)


def count_rows(x: Tensor) -> int:
    """Return how many rows `[..., width]` has."""
    return x.numel() // max(x.shape[-1], 1)


@dataclass
class Replicated:
    """Shares the heavy work in one call of one block."""

    splits_activations: ClassVar[bool] = False
    """They are too cheap to be worth a gather."""

    mesh: Mesh
    agreement: Agreement
    candidates: Candidates
    min_work: float
    """The least `Candidate.work` that is worth a gather."""
    checks_inputs: bool
    """Whether ranks compare their inputs before each exchange."""
    find_substitute: FindSubstitute | None = None
    substitute_needs_all_queries: bool = False
    """Whether the substitute must be given all of a head's queries together."""
    splits_made: int = 0
    """How many pieces of work were split."""
    _main_rows: int = 0

    @contextmanager
    def applied(
        self, block: nn.Module, args: Any, patched: Sequence[nn.Module], only_linears: bool
    ) -> Iterator[None]:
        """Split the block's token-wise modules while the context lasts.

        `patched` are its modules with foreign code, which must see all rows, and only once.
        `only_linears` is for a compiled block, where only linear layers are outside the graph.
        """
        candidates = self.candidates.in_block(block) if self.mesh.size(*SEQUENCE) > 1 else []
        self._main_rows = min(_count_main_rows(candidates, args), _LONG_STREAM_ROWS)
        if not self.splits_activations:
            candidates = [candidate for candidate in candidates if candidate.linear_layers]
        is_tensor_parallel = self.mesh.size("tensor") > 1
        if is_tensor_parallel:
            # A single layer has only this rank's slice, and takes only its columns.
            candidates = [candidate for candidate in candidates if candidate.linear_layers > 1]
            only_linears = False
            self.min_work = 0

        patched_modules = set(patched)
        with ExitStack() as stack:
            for candidate in candidates:
                if only_linears and not is_linear(candidate.module):
                    continue
                if patched_modules and not patched_modules.isdisjoint(candidate.module.modules()):
                    continue
                wrapper = partial(untraced(Replicated._call_module), self, candidate)
                stack.enter_context(wrapped(candidate.module, wrapper))
            if candidates and patched and not only_linears and not is_tensor_parallel:
                split_linear = partial(untraced(Replicated._call_linear), self)
                stack.enter_context(_LinearInterceptor(split_linear))
            yield

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, kernel: Kernel) -> Tensor:
        """Take over one attention of the block."""
        if self.agreement.is_working_alone:
            return kernel.attend(q, k, v, mask)
        substitute = self.find_substitute(q, k, mask) if self.find_substitute else None
        if substitute:
            mask = reshape_key_mask(mask, k.shape[1])
        with self.agreement.working_alone():
            return self._split_attention(q, k, v, mask, kernel, substitute)

    def _split_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Mask,
        kernel: Kernel,
        substitute: SubstituteAttention | None,
    ) -> Tensor:
        """Attend with this rank's heads, and gather those of the others."""
        batch, queries, heads, _ = q.shape
        is_worth_splitting = (
            heads > 1
            and self._is_heavy(2 * k.shape[1])  # each key costs a score and a value
            and batch * queries >= self._main_rows * _MIN_SHARE_FOR_ATTENTION
        )
        if not substitute and not is_worth_splitting:
            return kernel.attend(q, k, v, mask)
        self._check_inputs(("heads", *q.shape, *k.shape), v)
        self.splits_made += 1

        weights = self.mesh.weights(*BLOCK_AXES)
        group = self.mesh.group(*BLOCK_AXES)
        start, stop = spans(heads, weights)[group.rank]
        mask = select_mask_heads(mask, slice(start, stop))
        k, v = repeat_kv(q, k, v)
        q, k, v = (x[:, :, start:stop] for x in (q, k, v))
        if start == stop:  # there are fewer heads than ranks
            output = q.new_empty(batch, queries, 0, v.shape[3])
        elif substitute:
            output = substitute([(0, queries)], q, k, v, mask, kernel)
        else:
            output = kernel.attend(q, k, v, mask)
        return group.gather(output.to(v.dtype), shares(heads, weights), 2).contiguous()

    def _call_module(
        self, candidate: Candidate, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a candidate's forward, split by rows if that is both worthwhile and right."""
        if len(args) == 1 and not kwargs:
            (x,) = args
            is_worth_splitting = self._is_worth_splitting(
                x, candidate.work, candidate.linear_layers
            )
            if is_worth_splitting and self._is_tokenwise(candidate, forward, x):
                return self._split_rows(forward, x)
        return forward(*args, **kwargs)

    def _call_linear(self, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Run torch's `linear`, split by rows if the weight is plain and that is worthwhile."""

        def forward(rows: Tensor) -> Tensor:
            return linear(rows, weight, *args, **kwargs)

        is_plain = type(weight) in (Tensor, nn.Parameter) and weight.ndim == 2
        if is_plain and self._is_worth_splitting(x, weight.shape[-1], linear_layers=1):
            return self._split_rows(forward, x)
        return forward(x)

    def _is_heavy(self, work: float) -> bool:
        return work >= self.min_work

    def _is_worth_splitting(self, x: object, work: float, linear_layers: int) -> bool:
        """Return whether a module's work on this input pays for the exchange.

        Modulations have too few rows, and a short stream such as the text pays only in an MLP.
        """
        if self.agreement.is_working_alone:
            return False
        if type(x) is not Tensor or x.ndim < 2 or not float_tensors(x):
            return False
        min_share = _MIN_SHARE_FOR_MLP if linear_layers > 1 else _MIN_SHARE_FOR_LAYER
        min_rows = max(self._main_rows * min_share, _MIN_ROWS_PER_RANK * self.mesh.size(*SEQUENCE))
        return count_rows(x) >= min_rows and self._is_heavy(work)

    def _is_tokenwise(self, candidate: Candidate, forward: Callable[..., Any], x: Tensor) -> bool:
        """Return whether a module treats each row by itself. Each kind is probed once."""
        module = candidate.module
        # A quantised layer may scale its input by all of its rows.
        if is_linear(module) and not may_be_quantized(module) and not is_foreign(module):
            return True
        results = self.candidates.probe_results
        key = (candidate.kind, x.ndim, x.shape[-1], x.dtype)
        if key not in results:
            local_rows = slice(self.mesh.index(*SEQUENCE), None, self.mesh.size(*SEQUENCE))
            with self.agreement.working_alone():
                passed = is_tokenwise(forward, x, local_rows, self.agreement.noise)
            results[key] = self.agreement.all_agree(passed)
        return results[key]

    def _split_rows(self, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        self.splits_made += 1
        with self.agreement.working_alone():
            return self._run_on_local_rows(forward, x).view(*x.shape[:-1], -1)

    def _run_on_local_rows(self, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        """Apply `forward` to this rank's rows of `x`, and return all ranks' as `[rows, width]`."""
        self._check_inputs(("rows", *x.shape), x)
        rows = count_rows(x)
        start, stop = self._local_span(rows)
        output = forward(x.flatten(0, -2)[None, start:stop].contiguous())  # [1, local rows, width]
        counts = shares(rows, self.mesh.weights(*SEQUENCE))
        return self.mesh.group(*SEQUENCE).gather(output[0], counts)

    def _local_span(self, rows: int) -> Span:
        return spans(rows, self.mesh.weights(*SEQUENCE))[self.mesh.index(*SEQUENCE)]

    def _check_inputs(self, place: object, *inputs: Tensor) -> None:
        if self.checks_inputs:
            self.agreement.meet(place, *inputs)


def _count_main_rows(candidates: Sequence[Candidate], args: Any) -> int:
    """Return the rows of the largest argument that a linear layer could take, or 0 without one."""
    widths = {
        candidate.module.in_features for candidate in candidates if is_linear(candidate.module)
    }
    streams = [x for x in float_tensors(args) if x.ndim > 1 and x.shape[-1] in widths]
    if not streams:
        return 0
    # A tensor of more than three axes comes last, since it may be a modulation for each token.
    main_stream = max(streams, key=lambda x: (x.ndim <= 3, x.numel() * x.shape[-1]))
    return count_rows(main_stream)
