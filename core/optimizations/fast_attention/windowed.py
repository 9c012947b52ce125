"""Fast Attention: windows, and results that are reused from the last step or from the positive."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from .calibration import Recorder
from .cached_attention import CachedAttention, Question, picture_in
from .scheduling import METHODS, FastSettings, Order, Orders
from .plan import FULL, AttentionPlan, policy, shares
from ...parallel.attention_routing import Asked
from ...attention.sparse import SparseSettings
from ...comm.layout import Layout
from ...base.errors import Unsuited
from ...base.plan_format import is_blank
from ...base.model_call import ModelCall
from ...runtime.engine import Engine, OnRank
from ...runtime.adapter import Pass
from ...runtime.optimization import Offer, Summary, Technique, Wish
from ...runtime.workload import Workload
from .adaptive import SparseAttention


class _Account(NamedTuple):
    work: Counter[str]
    notices: dict[str, None]
    held: int = 0


class FastAttention(Technique):
    name, on_blocks = "fast_attention", True

    def __init__(self, settings: FastSettings, workload: Workload) -> None:
        if not (workload.family and (grid := workload.grid())):
            why = workload.no_record or f"Blockstride knows no shape of {type(workload.model).__name__}'s latent"
            raise Unsuited(f"{why}, so the picture's tokens can't be found.")
        setup, depth, width = workload.setup, len(workload.blocks), workload.attention[1]
        rows, window, self._notices = policy(settings.plan, setup, depth, grid)
        rows = settings.watcher.rows(setup, depth) if isinstance(settings.watcher, Recorder) else rows
        company, self._token_bytes = max(workload.conditionings, 1), width * workload.dtype.itemsize
        self._orders = Orders(rows, window, settings.memory_gb * 2**30, company, workload.guided)
        if settings.watcher:
            settings.watcher.notices = self._orders.notices
        tokens = workload.picture_samples() * math.prod(grid)
        self._planned = self._orders.needs(tokens * self._token_bytes, workload.windows)
        self._in_ram = settings.in_ram(self._planned, workload.device_memory())

        attention = 2 * max(workload.tokens()) * width * depth
        spared = (
            (1 - "".join(rows).count(FULL) / max(len(rows) * depth, 1)) * attention / (attention + workload.products)
        )
        memory, together = 0 if self._in_ram else self._planned, workload.guided and shares(rows)
        self.offer = Offer(1 / (1 - spared), memory, bool(self._orders), together)
        self.on_rank = partial(_Stores, settings.watcher)

    def order(self, call: ModelCall) -> Order:
        return self._orders.issue(call, call.samples * math.prod(call.grid) * self._token_bytes, self._in_ram)

    def summary(self, layout: Layout, accounts: Sequence[_Account]) -> Summary:
        work = Counter[str]()
        for account in accounts:
            work.update(account.work)
        notices = list(dict.fromkeys([*self._orders.notices, *(notice for one in accounts for notice in one.notices)]))
        parts = {name: work[name] / max(work["full"], 1) for name in ("saved", "window", "reuse", "share")}
        if not work["full"]:
            notices.append("Its blocks did not use the usual attention.")
        elif not (self._orders or notices):
            notices.append("Every block attends in full in these steps. Calibration finds what can be spared.")
        elif work["saved"] < 0:
            notices.append("Residuals went unused, since their steps were skipped or their windows had moved.")
        figures = parts | {"held_bytes": sum(one.held for one in accounts), "planned_bytes": self._planned}
        return f"saved {parts['saved']:.0%} of the self-attention", self._notices + notices, figures


class _Stores(OnRank):
    def __init__(self, watcher: CachedAttention | None, engine: Engine) -> None:
        assert engine.family
        self._attention, self._family, self._model = watcher or CachedAttention(), engine.family, engine.model
        self.account = _Account(self._attention.work, self._attention.notices)

    def around(self, order: Order, one: Pass, proceed: Callable[[Pass], Any]) -> Any:
        self._attention.begin(order, one.bands)
        output = proceed(replace(one, attention=partial(self._serve, order)))
        self.account = self.account._replace(held=max(self.account.held, self._attention.held))
        return output

    def _serve(self, order: Order, asked: Asked) -> Callable[..., Tensor] | None:
        """It serves a block's first self-attention, with no mask but of keys."""
        attention, call = self._attention, asked.call
        attention.work["full"] += asked.queries * asked.keys
        if not (call and asked.is_first and call.stage.role == "main" and call.index in order.tasks):
            return None
        if not call.totals.get(self._family.tokens[-1]):
            return None
        if not (picture := picture_in(self._family, self._model, asked, order.call.grid)):
            attention.notices["The model has fewer tokens than its latent suggests, so it attended in full."] = None
        elif not (asked.is_square and asked.keys == picture.total and asked.masks_only_keys):
            attention.notices["A mask or a patch shapes some attention, which was therefore full."] = None
        else:
            return lambda rows, q, k, v, mask, kernel: attention(
                order, Question(call.index, picture, rows, q, k, v, mask, kernel.attend)
            )
        return None


def wish_for(method: str, keep: float, plan: str, memory_gb: float, store: str) -> Wish:
    """From the inputs of the node, or the arguments of the library's function."""
    if (name := method.replace("\ufeff", "").strip().lower()) not in METHODS:
        raise ValueError(f"method is {method[:40]!r}. Choose {' or '.join(METHODS)}.")
    if name == "adaptive":
        return Wish(SparseAttention, SparseSettings(keep))
    return Wish(
        FastAttention, FastSettings(None if is_blank(plan) else AttentionPlan.from_json(plan), memory_gb, store)
    )
