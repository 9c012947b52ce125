"""Fast Attention's method `windows`, which is DiTFastAttn.

Blocks attend in windows, or reuse an output from the last step or from the positive branch.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ...attention.kernel import Kernel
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
from .cached_attention import CachedAttention
from .calibration import AttentionRecorder
from .inputs import ATTENTION_NOT_REACHED, AttentionInputs, locate_picture
from .plan import FULL, Rows, choose_policy, uses_sharing
from .scheduling import AttentionScheduler, CallSchedule
from .settings import FastAttentionSettings

_EVERY_BLOCK_IS_FULL = Notice(
    "every_block_attends_in_full",
    "Every block attends in full in these steps. Calibration finds what can be spared.",
)
_RESIDUALS_UNUSED = Notice(
    "residuals_unused",
    "Residuals went unused, since their steps were skipped or their windows had moved.",
)
_PICTURE_NOT_FOUND = Notice(
    "fewer_tokens_than_latent",
    "The model has fewer tokens than its latent suggests, so it attended in full.",
)
_SHAPED_BY_MASK = Notice(
    "attention_shaped_by_mask", "A mask or a patch shapes some attention, which was therefore full."
)


class _Stats(NamedTuple):
    """What one runner has done so far. The work and the notices are its `CachedAttention`'s."""

    work: Counter[str]
    notices: dict[Notice, None]
    peak_held_bytes: int = 0


class FastAttention(Optimization):
    """Spares the picture's self-attention, as a plan or the built-in policy says."""

    name = "fast_attention"
    on_blocks = True

    def __init__(self, settings: FastAttentionSettings, workload: Workload) -> None:
        grid = workload.grid() if workload.spec else ()
        if not grid:
            unknown_shape = (
                f"Blockstride knows no shape of {type(workload.model).__name__}'s latent"
            )
            reason = workload.why_no_spec or unknown_shape
            raise NotApplicable(f"{reason}, so the picture's tokens can't be found.")

        depth = len(workload.blocks)
        policy = choose_policy(settings.plan, workload.setup, depth, grid)
        self._plan_notices = policy.notices
        rows = policy.rows
        if isinstance(settings.watcher, AttentionRecorder):
            rows = settings.watcher.rows(workload.setup, depth)

        self._scheduler = AttentionScheduler(
            rows,
            policy.window,
            max_bytes=settings.memory_gb * 2**30,
            num_conditionings=max(workload.conditionings, 1),
            is_guided=workload.guided,
        )
        if settings.watcher:
            settings.watcher.notices = self._scheduler.notices

        _, attention_width = workload.attention
        self._bytes_per_token = attention_width * workload.dtype.itemsize
        tensor_bytes = workload.picture_samples() * math.prod(grid) * self._bytes_per_token
        self._planned_bytes = self._scheduler.expected_bytes(tensor_bytes, workload.windows)
        self._in_ram = settings.stores_in_ram(self._planned_bytes, workload.device_memory())

        self.requirements = Requirements(
            gain=_max_gain(rows, workload),
            memory=0 if self._in_ram else self._planned_bytes,
            separate_branches=self._scheduler.spares_any_attention,
            colocate_branches=workload.guided and uses_sharing(rows),
        )
        self.make_runner = partial(_WindowedRunner, settings.watcher)

    def call_args(self, call: ModelCall) -> CallSchedule:
        tensor_bytes = call.samples * math.prod(call.grid) * self._bytes_per_token
        return self._scheduler.issue(call, tensor_bytes, self._in_ram)

    def summary(self, layout: Layout, all_stats: Sequence[_Stats]) -> Report:
        work: Counter[str] = Counter()
        unique_notices = dict(self._scheduler.notices)
        for stats in all_stats:
            work.update(stats.work)
            unique_notices.update(stats.notices)

        notices = list(unique_notices)
        if not work["full"]:
            notices.append(ATTENTION_NOT_REACHED)
        elif not self._scheduler.spares_any_attention and not notices:
            notices.append(_EVERY_BLOCK_IS_FULL)
        elif work["saved"] < 0:
            notices.append(_RESIDUALS_UNUSED)

        full_pairs = max(work["full"], 1)
        figures = {name: work[name] / full_pairs for name in ("saved", "window", "reuse", "share")}
        figures["held_bytes"] = sum(stats.peak_held_bytes for stats in all_stats)
        figures["planned_bytes"] = self._planned_bytes
        line = f"saved {figures['saved']:.0%} of the self-attention"
        return Report(line, [*self._plan_notices, *notices], figures)


def _max_gain(rows: Rows, workload: Workload) -> float:
    """Return how many times less arithmetic the blocks do, if all but full attention were free."""
    depth = len(workload.blocks)
    _, attention_width = workload.attention
    # Work is in multiplications for each token.
    attention_work = 2 * max(workload.tokens()) * attention_width * depth
    full_share = sum(row.count(FULL) for row in rows) / max(len(rows) * depth, 1)
    saved_share = (1 - full_share) * attention_work / (attention_work + workload.products)
    return 1 / (1 - saved_share)


class _WindowedRunner(OptimizationRunner):
    """Routes the attention of each block that has a task to a `CachedAttention`."""

    stats: _Stats

    def __init__(self, watcher: CachedAttention | None, engine: RunnerContext) -> None:
        assert engine.spec
        self._spec = engine.spec
        self._model = engine.model
        self._attention = watcher or CachedAttention()
        self.stats = _Stats(self._attention.work, self._attention.notices)

    def around(
        self,
        schedule: CallSchedule,
        forward_pass: ForwardPass,
        proceed: Callable[[ForwardPass], Any],
    ) -> Any:
        self._attention.begin(schedule, forward_pass.bands)
        output = proceed(replace(forward_pass, attention=partial(self._choose_attention, schedule)))
        peak_held_bytes = max(self.stats.peak_held_bytes, self._attention.held)
        self.stats = self.stats._replace(peak_held_bytes=peak_held_bytes)
        return output

    def _choose_attention(
        self, schedule: CallSchedule, request: SelfAttentionInfo
    ) -> Callable[..., Tensor] | None:
        """Return what attends in the kernel's place, or None if this attention stays full.

        Only a main block's first self-attention is spared, and only if it masks nothing but keys.
        """
        self._attention.work["full"] += request.queries * request.keys
        call = request.call
        if call is None or not request.is_first:
            return None
        if call.stage.role != "main" or call.index not in schedule.tasks:
            return None
        picture_kind = self._spec.tokens[-1]
        if not call.totals.get(picture_kind):
            return None

        picture = locate_picture(self._spec, self._model, request, schedule.call.grid)
        if picture is None:
            self._attention.notices[_PICTURE_NOT_FOUND] = None
            return None
        if not (request.is_square and request.keys == picture.total and request.masks_only_keys):
            self._attention.notices[_SHAPED_BY_MASK] = None
            return None
        return partial(self._attend, schedule, call.index, picture)

    def _attend(
        self,
        schedule: CallSchedule,
        block: int,
        picture: Picture,
        query_spans: Sequence[Span],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        kernel: Kernel,
    ) -> Tensor:
        inputs = AttentionInputs(block, picture, query_spans, q, k, v, mask, kernel.attend)
        return self._attention(schedule, inputs)
