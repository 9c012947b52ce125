"""Compilation: torch.compile for one block at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from ..base.errors import NotApplicable
from ..base.notices import Report
from ..comm.layout import Layout
from ..models.compiled import Account, Compiler, CompileSettings, blocks_of
from ..runtime.adapter import ForwardPass
from ..runtime.engine import Engine, OptimizationRunner
from ..runtime.optimization import Optimization, Requirements
from ..runtime.workload import Workload

_MANY_GRAPHS = 24


class Compilation(Optimization):
    name, requirements = "compile", Requirements(compiles=True)

    def __init__(self, settings: CompileSettings, workload: Workload) -> None:
        if settings.backend not in (known := torch.compiler.list_backends(exclude_tags=())):
            usual = ", ".join(name for name in known if "_" not in name)
            raise NotApplicable(f"torch has no backend {settings.backend!r}, but has {usual}.")
        self._backend, self.make_runner = settings.backend, partial(_Graphs, settings)

    def summary(self, layout: Layout, all_stats: Sequence[Account]) -> Report:
        """Each figure is that of the process with the most."""
        counts = [
            (len(one.graphs), len(one.blocks), one.compiled) for one in all_stats or [Account()]
        ]
        graphs, blocks, new = map(max, zip(*counts, strict=True))
        notices = list(dict.fromkeys(notice for one in all_stats for notice in one.notices))
        if not (graphs or notices):
            notices.append(
                "No block was compiled: the model has no list of blocks, or torch could not trace them."
            )
        if self._backend == "cudagraphs":
            notices.insert(
                0, "A CUDA graph would fix what attention decides, so none is made. Use inductor."
            )
        if new >= _MANY_GRAPHS:
            notices.append(
                "Something changes from block to block or from call to call. TORCH_LOGS=recompiles tells what."
            )
        line = f"{graphs} {'graph' if graphs == 1 else 'graphs'} of {self._backend} for {blocks} blocks, {new} new"
        return Report(line, notices, {"graphs": graphs, "blocks": blocks, "new_graphs": new})


class _Graphs(OptimizationRunner):
    def __init__(self, settings: CompileSettings, engine: Engine) -> None:
        self._settings, self._engine = settings, engine

    @cached_property
    def _compiler(self) -> Compiler:
        """Made once the weights are loaded."""
        adapter, engine = self._engine.adapter, self._engine
        blocks, widths = (
            blocks_of(engine.model, engine.spec),
            adapter.exchanges.widths if adapter.exchanges else {},
        )
        method = engine.spec.stages[0].method if engine.spec else "forward"

        def is_opaque(module: Any) -> bool:
            return module in engine.uncompiled or adapter.is_opaque(module)

        return Compiler(self._settings, blocks, engine.rank.device, is_opaque, widths, method)

    def around(self, order: None, one: ForwardPass, proceed: Callable[[ForwardPass], Any]) -> Any:
        self.stats = self._compiler.stats
        if one.constraints.in_blocks:  # a graph would fix the block's number and the sigma
            notice = f"{one.constraints.in_blocks} runs inside blocks, so its calls ran uncompiled."
            self.stats.notices[notice] = None
            return proceed(one)
        with self._compiler.applied():
            return proceed(replace(one, compiler=self._compiler))
