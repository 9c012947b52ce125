"""Fast Attention: windows, and results that are reused from the last step or from the positive."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ...attention.sparse import SparseSettings
from ...base.errors import NotApplicable
from ...base.model_call import ModelCall
from ...base.notices import Report
from ...base.plan_format import is_blank
from ...comm.layout import Layout
from ...parallel.attention_routing import Asked
from ...runtime.adapter import ForwardPass
from ...runtime.engine import Engine, OptimizationRunner
from ...runtime.optimization import Optimization, OptimizationConfig, Requirements
from ...runtime.workload import Workload
from .adaptive import SparseAttention
from .cached_attention import CachedAttention, Question, picture_in
from .calibration import Recorder
from .plan import FULL, AttentionPlan, policy, shares
from .scheduling import METHODS, FastSettings, Order, Orders


class _Account(NamedTuple):
    work: Counter[str]
    notices: dict[str, None]
    held: int = 0


class FastAttention(Optimization):
    name, on_blocks = "fast_attention", True

    def __init__(self, settings: FastSettings, workload: Workload) -> None:
        if not (workload.spec and (grid := workload.grid())):
            why = (
                workload.why_no_spec
                or f"Blockstride knows no shape of {type(workload.model).__name__}'s latent"
            )
            raise NotApplicable(f"{why}, so the picture's tokens can't be found.")
        setup, depth, width = workload.setup, len(workload.blocks), workload.attention[1]
        rows, window, self._notices = policy(settings.plan, setup, depth, grid)
        rows = (
            settings.watcher.rows(setup, depth) if isinstance(settings.watcher, Recorder) else rows
        )
        company, self._token_bytes = max(workload.conditionings, 1), width * workload.dtype.itemsize
        self._orders = Orders(rows, window, settings.memory_gb * 2**30, company, workload.guided)
        if settings.watcher:
            settings.watcher.notices = self._orders.notices
        tokens = workload.picture_samples() * math.prod(grid)
        self._planned = self._orders.constraints(tokens * self._token_bytes, workload.windows)
        self._in_ram = settings.in_ram(self._planned, workload.device_memory())

        attention = 2 * max(workload.tokens()) * width * depth
        spared = (
            (1 - "".join(rows).count(FULL) / max(len(rows) * depth, 1))
            * attention
            / (attention + workload.products)
        )
        memory, together = 0 if self._in_ram else self._planned, workload.guided and shares(rows)
        self.requirements = Requirements(1 / (1 - spared), memory, bool(self._orders), together)
        self.make_runner = partial(_Stores, settings.watcher)

    def call_args(self, call: ModelCall) -> Order:
        return self._orders.issue(
            call, call.samples * math.prod(call.grid) * self._token_bytes, self._in_ram
        )

    def summary(self, layout: Layout, all_stats: Sequence[_Account]) -> Report:
        work = Counter[str]()
        for stats in all_stats:
            work.update(stats.work)
        notices = list(
            dict.fromkeys(
                [*self._orders.notices, *(notice for one in all_stats for notice in one.notices)]
            )
        )
        parts = {
            name: work[name] / max(work["full"], 1)
            for name in ("saved", "window", "reuse", "share")
        }
        if not work["full"]:
            notices.append("Its blocks did not use the usual attention.")
        elif not (self._orders or notices):
            notices.append(
                "Every block attends in full in these steps. Calibration finds what can be spared."
            )
        elif work["saved"] < 0:
            notices.append(
                "Residuals went unused, since their steps were skipped or their windows had moved."
            )
        figures = parts | {
            "held_bytes": sum(one.held for one in all_stats),
            "planned_bytes": self._planned,
        }
        return Report(
            f"saved {parts['saved']:.0%} of the self-attention", self._notices + notices, figures
        )


class _Stores(OptimizationRunner):
    def __init__(self, watcher: CachedAttention | None, engine: Engine) -> None:
        assert engine.spec
        self._attention, self._family, self._model = (
            watcher or CachedAttention(),
            engine.spec,
            engine.model,
        )
        self.stats = _Account(self._attention.work, self._attention.notices)

    def around(self, order: Order, one: ForwardPass, proceed: Callable[[ForwardPass], Any]) -> Any:
        self._attention.begin(order, one.bands)
        output = proceed(replace(one, attention=partial(self._serve, order)))
        self.stats = self.stats._replace(held=max(self.stats.held, self._attention.held))
        return output

    def _serve(self, order: Order, asked: Asked) -> Callable[..., Tensor] | None:
        """It serves a block's first self-attention, with no mask but of keys."""
        attention, call = self._attention, asked.call
        attention.work["full"] += asked.queries * asked.keys
        if not (
            call and asked.is_first and call.stage.role == "main" and call.index in order.tasks
        ):
            return None
        if not call.totals.get(self._family.tokens[-1]):
            return None
        if not (picture := picture_in(self._family, self._model, asked, order.call.grid)):
            attention.notices[
                "The model has fewer tokens than its latent suggests, so it attended in full."
            ] = None
        elif not (asked.is_square and asked.keys == picture.total and asked.masks_only_keys):
            attention.notices[
                "A mask or a patch shapes some attention, which was therefore full."
            ] = None
        else:
            return lambda rows, q, k, v, mask, kernel: attention(
                order, Question(call.index, picture, rows, q, k, v, mask, kernel.attend)
            )
        return None


def wish_for(
    method: str, keep: float, plan: str, memory_gb: float, store: str
) -> OptimizationConfig:
    """From the inputs of the node, or the arguments of the library's function."""
    if (name := method.replace("\ufeff", "").strip().lower()) not in METHODS:
        raise ValueError(f"method is {method[:40]!r}. Choose {' or '.join(METHODS)}.")
    if name == "adaptive":
        return OptimizationConfig(SparseAttention, SparseSettings(keep))
    return OptimizationConfig(
        FastAttention,
        FastSettings(None if is_blank(plan) else AttentionPlan.from_json(plan), memory_gb, store),
    )
