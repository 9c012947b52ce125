"""Compilation: `torch.compile` for one block at a time, so that like blocks share a graph."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from ..base.errors import NotApplicable
from ..base.notices import Notice, Report
from ..base.wording import counted
from ..comm.layout import Layout
from ..models.block_lists import blocks_of
from ..models.compiled import Compiler, CompileSettings, CompileStats
from ..runtime.adapter import ForwardPass
from ..runtime.optimization import Optimization, Requirements
from ..runtime.runner import OptimizationRunner, Proceed, RunnerContext
from ..runtime.workload import Workload

_MANY_GRAPHS = 24
"""So many new graphs in one run mean that something keeps forcing a recompilation."""


class Compilation(Optimization):
    """Compiles the model's blocks."""

    name = "compile"
    requirements = Requirements(compiles=True)

    def __init__(self, settings: CompileSettings, workload: Workload) -> None:
        backends = torch.compiler.list_backends(exclude_tags=())
        if settings.backend not in backends:
            usual = ", ".join(name for name in backends if "_" not in name)
            text = f"torch has no backend {settings.backend!r}, but has {usual}."
            raise NotApplicable(Notice("unknown_compile_backend", text))
        self._backend = settings.backend
        self.make_runner = partial(_CompileRunner, settings)

    def summary(self, layout: Layout, all_stats: Sequence[CompileStats]) -> Report:
        """Return the report. Each figure is that of the process with the most."""
        graphs = max((len(stats.graphs) for stats in all_stats), default=0)
        blocks = max((len(stats.blocks) for stats in all_stats), default=0)
        new_graphs = max((stats.compiled for stats in all_stats), default=0)

        notices: list[Notice] = []
        for stats in all_stats:
            notices += [notice for notice in stats.notices if notice not in notices]
        if not graphs and not notices:
            text = (
                "No block was compiled: the model has no list of blocks, "
                "or torch could not trace them."
            )
            notices.append(Notice("nothing_compiled", text))
        if self._backend == "cudagraphs":
            text = "A CUDA graph would fix what attention decides, so none is made. Use inductor."
            notices.insert(0, Notice("cuda_graphs_not_made", text))
        if new_graphs >= _MANY_GRAPHS:
            text = (
                "Something changes from block to block or from call to call. "
                "TORCH_LOGS=recompiles tells what."
            )
            notices.append(Notice("many_recompilations", text))

        noun = "graph" if graphs == 1 else "graphs"
        line = (
            f"{graphs} {noun} of {self._backend} for {counted(blocks, 'block')}, {new_graphs} new"
        )
        return Report(line, notices, {"graphs": graphs, "blocks": blocks, "new_graphs": new_graphs})


class _CompileRunner(OptimizationRunner):
    def __init__(self, settings: CompileSettings, context: RunnerContext) -> None:
        self._settings = settings
        self._context = context

    @cached_property
    def _compiler(self) -> Compiler:
        """The compiler is made in the first call, when the weights are loaded."""
        context = self._context
        adapter = context.adapter
        blocks = blocks_of(context.model, context.spec)
        sliced_widths = adapter.exchanges.widths if adapter.exchanges else {}
        method = context.spec.stages[0].method if context.spec else "forward"

        def is_opaque(module: nn.Module) -> bool:
            return module in context.uncompiled or adapter.is_opaque(module)

        return Compiler(self._settings, blocks, context.device, is_opaque, sliced_widths, method)

    def around(self, call_args: None, forward_pass: ForwardPass, proceed: Proceed) -> Any:
        self.stats = self._compiler.stats
        patch = forward_pass.constraints.in_blocks
        if patch:  # it is told the block's number and the sigma, which a graph would fix
            text = f"{patch} runs inside blocks, so its calls ran uncompiled."
            self.stats.notices[Notice("patch_prevents_compilation", text)] = None
            return proceed(forward_pass)
        with self._compiler.applied():
            return proceed(replace(forward_pass, compiler=self._compiler))
