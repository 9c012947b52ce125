"""Fast Attention's method `adaptive`, in which long self-attention keeps only the keys that matter.

It needs no model spec.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...attention import kitchen
from ...attention.kernel import Kernel
from ...attention.sparse import SparsePattern, SparseSettings, sparse_attention
from ...attention.trial import KernelTrial, make_timing_key
from ...attention.window import Picture
from ...base.errors import NotApplicable
from ...base.model_call import ModelCall
from ...base.notices import Notice, Report
from ...base.shards import Span
from ...comm.layout import Layout
from ...parallel.attention_routing import SelfAttentionInfo
from ...runtime.adapter import ForwardPass
from ...runtime.optimization import Optimization, Requirements
from ...runtime.runner import OptimizationRunner, RunnerContext
from ...runtime.workload import Workload
from .inputs import ATTENTION_NOT_REACHED, AttentionInputs, locate_picture

_MIN_TOKENS = (4096, 12_000)
"""Shorter attention stays dense. The first length is for a CPU, and the second for a GPU."""
_DENSE_SHARE_OF_STEPS = 0.2
"""The first steps stay dense, because they settle the composition."""
_MIN_DEPTH_FOR_DENSE_FIRST_BLOCK = 8

_CPU_PAIR_COST = 1.4
"""A pair of a query and a key takes so many times as long as in torch's dense kernel."""
_GPU_PAIR_COSTS = {"gathered": 2.0, "comfy_kitchen": 0.7}
"""These are the same for each sparse kernel on a GPU, and are estimates."""
_INT8_KERNEL_SPEEDUP = 2
"""SageAttention is about so many times as fast as torch's kernel."""
_MAX_RELATIVE_TIME = 0.9
"""Sparse attention runs only if it should take at most this share of dense attention's time."""
_TRIAL_TOLERANCE = 0.5
"""This is about three times the relative error that the method has on trained attention."""

_SHAPED_BY_MASK = Notice(
    "attention_shaped_by_mask",
    "A mask or a patch shapes some attention, which therefore stayed dense.",
)
_FOREIGN_ATTENTION = Notice(
    "foreign_attention_kept", "Another node has its own attention, which was kept."
)


class _CallArgs(NamedTuple):
    """What the runners are told about one model call."""

    is_sparse: bool
    grid: tuple[int, ...]


@dataclass
class _Stats:
    """What one runner has done so far. Work is counted in pairs of a query and a key."""

    dense_pairs: int = 0
    """What all self-attention would have taken if it were dense."""
    saved_pairs: float = 0
    has_long_attention: bool = False
    notices: dict[Notice, None] = field(default_factory=dict)
    """The keys are an ordered set."""
    kernels: set[str] = field(default_factory=set)


def min_sparse_tokens(workload: Workload) -> int:
    """Return the length from which attention is made sparse on the workload's device."""
    on_cpu, on_gpu = _MIN_TOKENS
    return on_cpu if workload.device.type == "cpu" else on_gpu


class SparseAttention(Optimization):
    """Makes long self-attention sparse, after a run's first steps."""

    name = "fast_attention"

    def __init__(self, settings: SparseSettings, workload: Workload) -> None:
        steps = workload.setup.steps
        tokens = max(workload.tokens())
        self._min_tokens = min_sparse_tokens(workload)
        self._dense_steps = max(round(_DENSE_SHARE_OF_STEPS * steps), 1)
        if steps <= self._dense_steps:
            raise NotApplicable("The first step stays dense, and this run has no other.")

        depth = len(workload.blocks)
        dense_first_block = depth >= _MIN_DEPTH_FOR_DENSE_FIRST_BLOCK
        self.on_blocks = bool(workload.spec)
        self.make_runner = partial(_SparseRunner, settings, self._min_tokens, dense_first_block)

        # Work is in multiplications for each token.
        _, attention_width = workload.attention
        attention_work = 2 * tokens * attention_width * depth if tokens >= self._min_tokens else 0
        total_work = max(attention_work + workload.products, 1)
        saved_share = max(1 - settings.keep, 0) * attention_work / total_work
        self.step_gain = 1 / (1 - saved_share)
        """At most how many times less arithmetic a sparse step does."""
        share_of_sparse_steps = 1 - self._dense_steps / steps
        self.requirements = Requirements(
            gain=1 / (1 - saved_share * share_of_sparse_steps), times_kernels=settings.on_trial
        )

    def is_sparse(self, step: int) -> bool:
        return step >= self._dense_steps

    def call_args(self, call: ModelCall) -> _CallArgs:
        # A run's first evaluation is always dense, so that ranks can validate their split by it.
        return _CallArgs(self.is_sparse(call.step) and call.evaluation > 1, call.grid)

    def summary(self, layout: Layout, all_stats: Sequence[_Stats]) -> Report:
        runner_notices: dict[Notice, None] = {}
        kernels: set[str] = set()
        for stats in all_stats:
            runner_notices.update(stats.notices)
            kernels.update(stats.kernels)
        dense_pairs = sum(stats.dense_pairs for stats in all_stats)
        saved_pairs = sum(stats.saved_pairs for stats in all_stats)

        notices: list[Notice] = [*runner_notices]
        if not dense_pairs:
            notices.append(ATTENTION_NOT_REACHED)
        elif not any(stats.has_long_attention for stats in all_stats):
            text = (
                "Attention stayed dense, which is faster for fewer than "
                f"{self._min_tokens:,} tokens."
            )
            notices.append(Notice("too_few_tokens_for_sparse", text))

        saved = saved_pairs / max(dense_pairs, 1)
        figures = {"saved": saved, "kernels": sorted(kernels)}
        return Report(f"saved {saved:.0%} of the self-attention", notices, figures)


class _SparseRunner(OptimizationRunner):
    """Takes the kernel's place in each attention that is worth making sparse."""

    stats: _Stats

    def __init__(
        self,
        settings: SparseSettings,
        min_tokens: int,
        dense_first_block: bool,
        engine: RunnerContext,
    ) -> None:
        self._keep = settings.keep
        self._min_tokens = min_tokens
        self._dense_first_block = dense_first_block
        self._spec = engine.spec
        self._model = engine.model
        self._trial: KernelTrial | None = None
        if settings.on_trial:
            self._trial = KernelTrial(_TRIAL_TOLERANCE, engine.kernel_speeds)
        self._long_attentions_in_pass = 0
        self.stats = _Stats()

    def around(
        self, call_args: _CallArgs, forward_pass: ForwardPass, proceed: Callable[[ForwardPass], Any]
    ) -> Any:
        self._long_attentions_in_pass = 0
        attention = partial(self._choose_attention, call_args)
        return proceed(replace(forward_pass, attention=attention, groups_queries=True))

    def _choose_attention(
        self, call_args: _CallArgs, request: SelfAttentionInfo
    ) -> Callable[..., Tensor] | None:
        """Return what attends in the kernel's place, or None if this attention stays dense."""
        call = request.call
        self.stats.dense_pairs += request.queries * request.keys
        if request.keys < self._min_tokens or (call and call.stage.role == "prelude"):
            return None
        self.stats.has_long_attention = True
        self._long_attentions_in_pass += 1

        # Without a spec, the first long attention is taken to be the first block's.
        is_first_block = call.index == 0 if call else self._long_attentions_in_pass == 1
        if not call_args.is_sparse or (self._dense_first_block and is_first_block):
            return None
        if not (request.is_square and request.masks_only_keys):
            self._note(_SHAPED_BY_MASK)
            return None
        return partial(self._attend, self._picture_of(request, call_args.grid))

    def _picture_of(self, request: SelfAttentionInfo, grid: tuple[int, ...]) -> Picture:
        """Return where the picture lies. If that is unknown, all keys count as a picture in 1D."""
        if self._spec and request.call and request.is_first:
            picture = locate_picture(self._spec, self._model, request, grid)
            if picture and picture.total == request.keys:
                return picture
        return Picture((request.keys,), 0, request.keys)

    def _attend(
        self,
        picture: Picture,
        query_spans: Sequence[Span],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        kernel: Kernel,
    ) -> Tensor:
        """Attend sparsely if that pays. Tensors are `[batch, tokens, heads, dim]`."""
        inputs = AttentionInputs(0, picture, query_spans, q, k, v, mask, kernel.attend)
        if not kernel.is_plain:
            self._note(_FOREIGN_ATTENTION)
            return inputs.full()
        num_queries = inputs.num_picture_queries
        if not num_queries:
            return inputs.full()

        is_fused = mask is None and kitchen.fits(q, k, v)
        kernel_name = "comfy_kitchen" if is_fused else "gathered"
        picture_length = picture.stop - picture.start
        keys_saved = picture_length - SparsePattern.of(num_queries, picture_length, self._keep).work
        saved_share = max(keys_saved, 0) * picture_length / picture.total**2
        relative_time = (1 - saved_share) * _pair_cost(kernel_name, q, kernel)
        if not saved_share or relative_time > _MAX_RELATIVE_TIME:
            text = (
                f"Some attention stayed dense, since it would have spared only {saved_share:.0%}, "
                "and been no faster. Text and references are always kept."
            )
            self._note(Notice("sparse_saves_too_little", text))
            return inputs.full()

        batch, _, heads, head_dim = q.shape
        attend_sparse = partial(
            self._attend_sparse, inputs, is_fused, kernel.scale or head_dim**-0.5
        )
        if self._trial is None:
            output = attend_sparse()
        else:
            served_before = self._trial.served
            case = make_timing_key(f"{kernel_name} sparse attention", q, k)
            output = self._trial.attend(case, attend_sparse, inputs.full)
            if self._trial.served == served_before:
                self._note(_trial_notice(self._trial))
                return output

        self.stats.saved_pairs += keys_saved * num_queries * batch * heads
        self.stats.kernels.add(kernel_name)
        return output

    def _attend_sparse(self, inputs: AttentionInputs, is_fused: bool, scale: float) -> Tensor:
        q, k, v = inputs.q, inputs.k, inputs.v
        if is_fused:
            return kitchen.attend(q, k, v, self._keep, scale, inputs.picture)
        bias = None if inputs.mask is None else _key_bias(inputs.mask, q.dtype)
        first_query, _ = inputs.picture_span
        picture_output = sparse_attention(
            q[:, inputs.picture_rows], k, v, self._keep, scale, inputs.picture, first_query, bias
        )
        return inputs.with_other_queries(picture_output)

    def _note(self, notice: Notice) -> None:
        self.stats.notices[notice] = None


def _pair_cost(kernel_name: str, q: Tensor, dense_kernel: Kernel) -> float:
    """Return how many times as long a pair takes in this sparse kernel as in the dense one."""
    if q.is_cpu:
        return _CPU_PAIR_COST
    if dense_kernel.matches_torch:
        return _GPU_PAIR_COSTS[kernel_name]
    return _GPU_PAIR_COSTS[kernel_name] * _INT8_KERNEL_SPEEDUP


def _key_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a mask `[batch, heads, 1, keys]` into an additive bias `[batch, heads, keys]`."""
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    return mask[:, :, 0].to(dtype)


def _trial_notice(trial: KernelTrial) -> Notice:
    """Return the notice for a trial that has chosen the usual attention."""
    text = "Sparse attention gave way to the usual attention, because"
    if trial.failure:
        return Notice("sparse_kernel_failed", f"{text} {trial.failure}.")
    return Notice("sparse_kernel_no_faster", f"{text} it was no faster on this device.")
