"""What Fast Attention and compilation did in each process, and their reports."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..attention.orders import Orders
from ..blocks.compiled import Account, CompileSettings

Summary = tuple[str, list[str], dict[str, Any]]
"""A line, its notices and its figures."""
_MANY_GRAPHS = 24


@dataclass
class Saved:
    """So far in the run."""

    work: Counter[str]
    notices: dict[str, None]
    held: int = 0
    compiled: Account = field(default_factory=Account)
    lacks_backend: bool = False


def of_attention(orders: Orders, saved: Sequence[Saved], planned: int) -> Summary:
    work: Counter[str] = Counter()
    for one in saved:
        work.update(one.work)
    notices = list(dict.fromkeys([*orders.notices, *(notice for one in saved for notice in one.notices)]))
    shares = {name: work[name] / max(work["full"], 1) for name in ("saved", "window", "reuse", "share")}
    if not work["full"]:
        notices.append("Its blocks did not use the usual attention.")
    elif not (orders or notices):
        notices.append("Every block attends in full in these steps. Calibration finds what can be spared.")
    elif work["saved"] < 0:
        notices.append("Residuals were stored for steps that a cache then skipped. Use less of one or the other.")
    figures = shares | {"held_bytes": sum(one.held for one in saved), "planned_bytes": planned}
    return f"saved {shares['saved']:.0%} of the self-attention", notices, figures


def of_backend(name: str, saved: Sequence[Saved], if_lacking: str, notice: str) -> Summary:
    if any(one.lacks_backend for one in saved):
        return "not used", [if_lacking], {}
    return f"attended with {name}", [notice] * bool(notice), {"backend": name}


def of_compiling(settings: CompileSettings, saved: Sequence[Saved]) -> Summary:
    """Each figure is that of the process with the most."""
    accounts = [one.compiled for one in saved]
    figures = {"graphs": max(len(one.graphs) for one in accounts), "blocks": max(len(one.blocks) for one in accounts)}
    figures |= {"new_graphs": max(one.compiled for one in accounts)}
    notices = list(dict.fromkeys(notice for one in accounts for notice in one.notices))
    if not (figures["graphs"] or notices):
        notices.append("No block was compiled: the model has no list of blocks, or torch could not trace them.")
    if figures["new_graphs"] >= _MANY_GRAPHS:
        notices.append("Something changes from block to block or from call to call. TORCH_LOGS=recompiles tells what.")
    graphs = f"{figures['graphs']} {'graph' if figures['graphs'] == 1 else 'graphs'}"
    return (
        f"{graphs} of {settings.backend} for {figures['blocks']} blocks, {figures['new_graphs']} new",
        notices,
        figures,
    )
