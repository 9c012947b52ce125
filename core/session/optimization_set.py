"""The optimizations that one run was asked for: those in use, and why the others are not."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..base.errors import NotApplicable
from ..base.notices import Notice, Report
from ..comm.layout import Layout
from ..runtime.host import Host
from ..runtime.optimization import Optimization, OptimizationConfig, Requirements
from ..runtime.runner import MakeRunner


class OptimizationSet:
    """Makes a run's optimizations from their configs, and keeps track of the dropped ones."""

    def __init__(
        self, host: Host, configs: Iterable[OptimizationConfig], optional_names: Collection[str]
    ) -> None:
        """Of two configs with one name, the later counts. Nothing is made before `restart`."""
        self._host = host
        self._configs = {config.kind.name: config for config in configs}
        self._optional_names = optional_names
        self._why_dropped: dict[str, Notice | None] = {}
        self.active: dict[str, Optimization] = {}
        self.gave_way: dict[str, str] = {}
        """For each optional one that was left out for the user's setup, that part of the setup."""

    def restart(self) -> None:
        """Make every optimization anew that has not been dropped."""
        self.active = {}
        self.remake([name for name in self._configs if name not in self._why_dropped])

    def remake(self, names: Sequence[str]) -> None:
        """Make these optimizations anew, for the workload as it is now."""
        for name in names:
            config = self._configs[name]
            try:
                self.active[name] = config.kind(config.settings, self._host.workload)
            except NotApplicable as refusal:
                self.drop(name, _notice_of(refusal))
                continue
            obstacle = self._host.in_the_way(name) if name in self._optional_names else ""
            if obstacle:
                self.gave_way[name] = obstacle
                text = f"It was left out, to keep {obstacle} as it is."
                self.drop(name, Notice("gave_way_to_users_setup", text))

    def drop(self, name: str, notice: Notice | None = None) -> None:
        """Go on without an optimization. Its report will have the notice, if there is one."""
        self._why_dropped[name] = notice
        self.active.pop(name, None)

    def names_on_blocks(self) -> list[str]:
        """Return the names of those in use that hook the blocks by the model's spec."""
        return [name for name, optimization in self.active.items() if optimization.on_blocks]

    def optional_names(self) -> list[str]:
        """Return the names of those in use that nobody asked for by name."""
        return [name for name in self.active if name in self._optional_names]

    def all_requirements(self) -> list[Requirements]:
        return [optimization.requirements for optimization in self.active.values()]

    def runner_factories(self) -> dict[str, MakeRunner]:
        """Return what makes each runner, outermost first. Those that hook blocks are innermost."""
        ordered = sorted(self.active.values(), key=lambda optimization: optimization.on_blocks)
        return {
            optimization.name: optimization.make_runner
            for optimization in ordered
            if optimization.make_runner
        }

    def summary(
        self, name: str, layout: Layout, all_stats: Sequence[Any], spilled_calls: int
    ) -> Report:
        """Return an optimization's report, whether it is in use or was dropped."""
        if name in self._why_dropped:
            notice = self._why_dropped[name]
            return Report(self._configs[name].kind.unused, [notice] if notice else [], {})
        optimization = self.active[name]
        line, notices, figures = optimization.summary(layout, all_stats)
        figures = figures | {"most_gain": optimization.requirements.gain}
        if optimization.requirements.memory:
            figures["spilled_calls"] = spilled_calls
        return Report(line, notices, figures)


def _notice_of(refusal: NotApplicable) -> Notice:
    """Return the notice that an optimization declined with, or make one of its plain text."""
    if refusal.args and isinstance(refusal.args[0], Notice):
        return refusal.args[0]
    return Notice("not_applicable", str(refusal))
