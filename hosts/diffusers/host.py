"""The library as the host of a run."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...core.base.shards import Span
from ...core.comm import cards
from ...core.comm.layout import Layout, ParallelConfig
from ...core.models.compiled import blocks_of
from ...core.optimizations.backend import Backend
from ...core.optimizations.fast_attention.adaptive import SparseAttention
from ...core.optimizations.step_cache.auto_cache import AutoCache
from ...core.patches.state import SCALARS, Attributes, Contents
from ...core.patches.weights import WatchedWeights
from ...core.patches.writes import WriteWatch
from ...core.runtime.adapter import Adapter
from ...core.runtime.host import Host, HostCall
from ...core.runtime.placement import Placement
from ...core.workers.state_sync import StateSync
from ...core.workers.survey import Sample
from . import batch
from .adapters import LocalAdapter, RankAdapter, cast
from .attention import Choice, has_own_backend
from .send_model import OF_THIS_PROCESS, Resident, goes_by_layer, twin, why_not_tensor
from .workload import DiffusersWorkload


def _on_ranks(path: str, attributes: Contents) -> Contents:
    """The ranks have just been given the model, so only what can change in place must be mirrored."""
    return {name: value for name, value in attributes.items() if isinstance(value, SCALARS)}


class DiffusersHost(Host):
    workload: DiffusersWorkload
    casts_weights = True  # to fp32, since diffusers does not say which models overflow in fp16

    def __init__(
        self, workload: DiffusersWorkload, resident: Resident | None, keeps_compile: bool = False
    ) -> None:
        """Only a run with ranks has a `resident`. With `keeps_compile`, the user's own torch.compile is to stay."""
        super().__init__(workload)
        self._keeps_compile = keeps_compile
        self._resident, self._dtype = resident, workload.dtype
        self.offloads = goes_by_layer(workload.model)
        if resident:
            self._ranks, self.pool, self.poll = (
                resident.ranks,
                resident.ranks.pool,
                resident.ranks.poll,
            )

    def fit(self, config: ParallelConfig) -> tuple[Layout, list[str]]:
        return self._ranks.fit()

    def faster_kernel(self) -> Any:
        sage = Choice.named("sage")
        device = self.workload.device
        return sage if device.type == "cuda" and sage.runs_on(device) else None

    def in_the_way(self, subject: str) -> str:
        if self._keeps_compile and subject != AutoCache.name:  # which stays outside the model
            return "torch.compile"
        if subject in (Backend.name, SparseAttention.name) and has_own_backend(self.workload.model):
            return "your attention backend"
        return ""

    def sample(self, backend: Any) -> Sample:
        sample = self.workload.sample()
        return sample._replace(
            layer=None if self.offloads else sample.layer and twin(sample.layer, {})
        )

    def why_not_tensor(self) -> str:
        return why_not_tensor(blocks_of(self.workload.model, self.workload.spec))

    def local_adapter(self) -> Adapter:
        if self._resident:
            self._resident.come_home()
        return LocalAdapter(self.workload.model)

    def send(
        self, workers: Sequence[Any], placement: Placement, begin: Callable[..., None]
    ) -> None:
        assert self._resident
        load = self.workload
        self.weight_bytes = self._resident.send(
            workers, placement.shares, placement.dtype, mirrored=True
        )
        self._dtype, dtypes = (
            placement.dtype or self.workload.dtype,
            (self.workload.dtype, placement.dtype),
        )
        adapter = partial(
            RankAdapter,
            self._resident.key,
            load.declared if load.has_cp_plan else None,
            placement.dtype and dtypes,
        )
        self.pool.call(dict.fromkeys(workers, (begin, adapter)), self.poll)
        views = {
            path: Attributes(module, OF_THIS_PROCESS.__contains__)
            for path, module in load.model.named_modules()
        }
        self._watch = WriteWatch()
        self.state_sync = StateSync(
            self.key, views, blocks_of(load.model, load.spec), load.device, _on_ranks, self._watch
        )
        self._weights = WatchedWeights(load.model, self._watch)
        self._watch.start()

    def end(self) -> None:
        if self.state_sync:
            self._watch.stop()

    def has_other_weights(self) -> bool:
        return self._weights.have_changed() or not self._watch.is_on_here

    def proofs_file(self) -> Path:
        return Path(
            os.environ.get("BLOCKSTRIDE_PROOFS")
            or Path.home() / ".cache" / "blockstride" / "proofs.json"
        )

    def samples_of(self, call: HostCall, output: Any, span: Span) -> Any:
        first = output[0]
        return (
            first[slice(*span)]
            if isinstance(first, list)
            else super().samples_of(call, output, span)
        )

    def cut(self, call: HostCall, span: Span) -> Any:
        return batch.share(call.payload, span)

    def joined(self, call: HostCall, outputs: Sequence[Any]) -> Any:
        return cards.moved(
            cast(batch.joined(outputs), self._dtype, self.workload.dtype), self.workload.device
        )
