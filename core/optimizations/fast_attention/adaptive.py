"""Fast Attention's adaptive method: long self-attention keeps only the keys that matter. It needs no record."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...attention import kitchen
from ...attention.kernel import Kernel
from ...attention.sparse import Shape, SparseSettings, sparse_attention
from ...attention.trial import KernelTrial, case_of
from ...attention.window import Picture
from ...base.errors import NotApplicable
from ...base.model_call import ModelCall
from ...base.notices import Report
from ...comm.layout import Layout
from ...parallel.attention_routing import Asked
from ...runtime.adapter import ForwardPass
from ...runtime.engine import Engine, OptimizationRunner
from ...runtime.optimization import Optimization, Requirements
from ...runtime.workload import Workload
from .cached_attention import Question, picture_in

_SHORTEST = 4096, 12_000  # on a CPU, and on a card
_DENSE_START = 0.2  # of the steps, which settle the composition
_DEEP = 8  # blocks, from which the first stays dense
# A pair of a query and a key takes so many times as long as in torch's dense kernel. Those for cards are estimates.
_COSTS = {"cpu": 1.4, "gathered": 2.0, "comfy_kitchen": 0.7}
_INT8_KERNEL = 2  # SageAttention's lead over torch's kernel, about
_WORTH = 0.9
_TOLERANCE = 0.5  # about three times the error that it has on trained attention


class _Order(NamedTuple):
    is_sparse: bool
    grid: tuple[int, ...]


class _Account(NamedTuple):
    work: Counter[str]
    notices: dict[str, None]
    kernels: set[str]


def fewest_tokens(workload: Workload) -> int:
    """Return the length from which attention is made sparse on the workload's device."""
    return _SHORTEST[workload.device.type != "cpu"]


class SparseAttention(Optimization):
    name = "fast_attention"

    def __init__(self, settings: SparseSettings, workload: Workload) -> None:
        steps = workload.setup.steps
        tokens = max(workload.tokens())
        shortest = fewest_tokens(workload)
        self._dense = max(round(_DENSE_START * steps), 1)
        if steps <= self._dense:
            raise NotApplicable("The first step stays dense, and this run has no other.")
        self.on_blocks, depth = bool(workload.spec), len(workload.blocks)
        self.make_runner = partial(_Sparse, settings, shortest, depth >= _DEEP)
        attention = 2 * tokens * workload.attention[1] * depth * (tokens >= shortest)
        spared = max(1 - settings.keep, 0) * attention / max(attention + workload.products, 1)
        self.step_gain = 1 / (1 - spared)
        self.requirements = Requirements(
            1 / (1 - spared * (1 - self._dense / steps)), times_kernels=settings.on_trial
        )
        self._shortest = shortest

    def is_sparse(self, step: int) -> bool:
        return step >= self._dense

    def call_args(self, call: ModelCall) -> _Order:
        """A run's first call is dense in any case, so that ranks can prove their split by it."""
        return _Order(self.is_sparse(call.step) and call.evaluation > 1, call.grid)

    def summary(self, layout: Layout, all_stats: Sequence[_Account]) -> Report:
        work = sum((stats.work for stats in all_stats), Counter[str]())
        notices = list(dict.fromkeys(notice for one in all_stats for notice in one.notices))
        if not work["full"]:
            notices.append("Its blocks did not use the usual attention.")
        elif not work["long"]:
            notices.append(
                f"Attention stayed dense, which is faster for fewer than {self._shortest:,} tokens."
            )
        saved, kernels = (
            work["saved"] / max(work["full"], 1),
            sorted({k for one in all_stats for k in one.kernels}),
        )
        figures = dict.fromkeys(("window", "reuse", "share", "held_bytes", "planned_bytes"), 0)
        return Report(
            f"saved {saved:.0%} of the self-attention",
            notices,
            {**figures, "saved": saved, "kernels": kernels},
        )


class _Sparse(OptimizationRunner):
    def __init__(
        self, settings: SparseSettings, shortest: int, spares_first: bool, engine: Engine
    ) -> None:
        self._keep = settings.keep
        self._shortest = shortest
        self._spares_first = spares_first
        self._trial = KernelTrial(_TOLERANCE, engine.kernel_speeds) if settings.on_trial else None
        self._family, self._model, self._long = engine.spec, engine.model, 0
        self.stats = _Account(Counter(), {}, set())

    def around(self, order: _Order, one: ForwardPass, proceed: Callable[[ForwardPass], Any]) -> Any:
        self._long = 0
        return proceed(replace(one, attention=partial(self._serve, order), groups_queries=True))

    def _serve(self, order: _Order, asked: Asked) -> Callable[..., Tensor] | None:
        (work, notices, _), call = self.stats, asked.call
        work["full"] += asked.queries * asked.keys
        if asked.keys < self._shortest or (call and call.stage.role == "prelude"):
            return None
        work["long"], self._long = 1, self._long + 1
        if not order.is_sparse or (
            self._spares_first and (call.index == 0 if call else self._long == 1)
        ):
            return None
        if not (asked.is_square and asked.masks_only_keys):
            notices["A mask or a patch shapes some attention, which therefore stayed dense."] = None
            return None
        known = (
            self._family
            and call
            and asked.is_first
            and picture_in(self._family, self._model, asked, order.grid)
        )
        return partial(
            self._attend,
            known if known and known.total == asked.keys else Picture((asked.keys,), 0, asked.keys),
        )

    def _attend(
        self,
        picture: Picture,
        rows: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        kernel: Kernel,
    ) -> Tensor:
        (work, notices, kernels), asked = (
            self.stats,
            Question(0, picture, rows, q, k, v, mask, kernel.attend),
        )
        queries, size = asked.own.stop - asked.own.start, picture.stop - picture.start
        if not (kernel.is_plain and queries):
            notices.update(
                {}
                if kernel.is_plain
                else {"Another node has its own attention, which was kept.": None}
            )
            return asked.full()
        fused = mask is None and kitchen.fits(q, k, v)
        name, met = (
            "comfy_kitchen" if fused else "gathered",
            Shape.of(queries, size, self._keep).work,
        )
        spared = max(size - met, 0) * size / picture.total**2
        cost = _COSTS["cpu" if q.is_cpu else name] * (
            1 if q.is_cpu or kernel.like_torchs else _INT8_KERNEL
        )
        if not spared or (1 - spared) * cost > _WORTH:
            why = f"it would have spared only {spared:.0%}, and been no faster. Text and references are always kept"
            notices[f"Some attention stayed dense, since {why}."] = None
            return asked.full()
        sparse = partial(self._sparse, asked, fused, kernel.scale or q.shape[3] ** -0.5)
        if self._trial:
            served_before = self._trial.served
            result = self._trial.attend(
                case_of(f"{name} sparse attention", q, k), sparse, asked.full
            )
            if self._trial.served == served_before:
                why = self._trial.failure or "it was no faster on this device"
                notices[f"Sparse attention gave way to the usual attention, because {why}."] = None
                return result
        else:
            result = sparse()
        work["saved"] += (size - met) * queries * len(q) * q.shape[2]
        kernels.add(name)
        return result

    def _sparse(self, asked: Question, fused: bool, scale: float) -> Tensor:
        q, k, v = asked.q, asked.k, asked.v
        if fused:
            return kitchen.attend(q, k, v, self._keep, scale, asked.picture)
        bias = asked.mask
        if bias is not None:
            bias = torch.where(bias, 0.0, -torch.inf) if bias.dtype == torch.bool else bias
            bias = bias[:, :, 0].to(q.dtype)
        own_queries = q[:, asked.own]
        return asked.around(
            sparse_attention(
                own_queries, k, v, self._keep, scale, asked.picture, asked.span[0], bias
            )
        )
