"""The library as the host of a run."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...core.base.notices import Notice
from ...core.base.shards import Span
from ...core.comm import cards
from ...core.comm.layout import Layout
from ...core.comm.parallel_config import ParallelConfig
from ...core.models.block_lists import blocks_of
from ...core.patches.contents import SCALARS, Contents
from ...core.patches.views import ModuleAttributes
from ...core.patches.weights import WatchedWeights
from ...core.patches.writes import WriteWatch
from ...core.policy import precedence
from ...core.policy.precedence import Decision, UserSetup
from ...core.runtime.adapter import Adapter
from ...core.runtime.host import Host, HostCall
from ...core.runtime.placement import Placement
from ...core.workers.state_sync import StateSync
from ...core.workers.survey import Sample
from . import batch
from .adapters import LocalAdapter, RankAdapter, cast_tensors
from .attention import BackendChoice
from .model_copy import HOST_ONLY_ATTRIBUTES, copy_without_hooks
from .offloading import is_sequentially_offloaded
from .send_model import Resident
from .tensor_slicing import why_not_tensor
from .workload import DiffusersWorkload


class DiffusersHost(Host):
    """Tells one run how a diffusers model is found, sent to ranks and called."""

    workload: DiffusersWorkload
    casts_weights = True  # to fp32, since diffusers does not say which models overflow in fp16

    def __init__(
        self,
        workload: DiffusersWorkload,
        resident: Resident | None,
        user_setup: UserSetup,
        decision: Decision,
    ) -> None:
        """Host a run. Only one that may use ranks has a `resident`."""
        super().__init__(workload)
        self._resident = resident
        self._user_setup = user_setup
        self._decision = decision
        self._dtype_on_ranks = workload.dtype
        self.offloads = is_sequentially_offloaded(workload.model)
        if resident:
            self._ranks = resident.ranks
            self.pool = resident.ranks.pool
            self.poll = resident.ranks.poll

    def fit(self, config: ParallelConfig) -> tuple[Layout, list[Notice]]:
        return self._ranks.fit()

    def faster_kernel(self) -> BackendChoice | None:
        sage = BackendChoice.named("sage")
        device = self.workload.device
        return sage if device.type == "cuda" and sage.runs_on(device) else None

    def in_the_way(self, subject: str) -> str:
        return precedence.in_the_way(subject, self._user_setup, self._decision)

    def sample(self, backend: Any) -> Sample:
        """Return what the planner times: a copy of one linear layer, unless that is offloaded."""
        sample = self.workload.sample()
        if self.offloads or sample.layer is None:
            return sample._replace(layer=None)
        return sample._replace(layer=copy_without_hooks(sample.layer, {}))

    def why_not_tensor(self) -> str:
        return why_not_tensor(blocks_of(self.workload.model, self.workload.spec))

    def proofs_file(self) -> Path:
        configured = os.environ.get("BLOCKSTRIDE_PROOFS")
        if configured:
            return Path(configured)
        return Path.home() / ".cache" / "blockstride" / "proofs.json"

    def local_adapter(self) -> Adapter:
        if self._resident:
            self._resident.take_back()
        return LocalAdapter(self.workload.model)

    def send(
        self, workers: Sequence[Any], placement: Placement, begin: Callable[..., None]
    ) -> None:
        assert self._resident
        workload = self.workload
        self.weight_bytes = self._resident.send(
            workers, placement.shares, placement.dtype, mirrored=True
        )
        self._dtype_on_ranks = placement.dtype or workload.dtype
        cp_plan = workload.declared if workload.has_cp_plan else None
        cast_from_to = (workload.dtype, placement.dtype) if placement.dtype else None
        make_adapter = partial(RankAdapter, self._resident.key, cp_plan, cast_from_to)
        self.pool.call(dict.fromkeys(workers, (begin, make_adapter)), self.poll)
        self._start_state_sync()

    def _start_state_sync(self) -> None:
        """Start to follow the changes that the ranks' replicas must get."""
        workload = self.workload
        module_states = {
            path: ModuleAttributes(module, HOST_ONLY_ATTRIBUTES.__contains__)
            for path, module in workload.model.named_modules()
        }
        blocks = blocks_of(workload.model, workload.spec)
        self._write_watch = WriteWatch()
        self.state_sync = StateSync(
            self.key, module_states, blocks, workload.device, _already_on_ranks, self._write_watch
        )
        self._watched_weights = WatchedWeights(workload.model, self._write_watch)
        self._write_watch.start()

    def end(self) -> None:
        if self.state_sync:
            self._write_watch.stop()

    def has_other_weights(self) -> bool:
        """Return whether the weights have changed, or could have without being noticed."""
        return (
            self._watched_weights.have_changed() or not self._write_watch.is_active_in_this_thread
        )

    def cut(self, call: HostCall, span: Span) -> Any:
        return batch.share(call.payload, span)

    def joined(self, call: HostCall, outputs: Sequence[Any]) -> Any:
        output = cast_tensors(batch.joined(outputs), self._dtype_on_ranks, self.workload.dtype)
        return cards.move_tensors(output, self.workload.device)

    def samples_of(self, call: HostCall, output: Any, span: Span) -> Any:
        prediction = output[0]
        if isinstance(prediction, list):  # some models return a tensor for each sample
            return prediction[slice(*span)]
        return super().samples_of(call, output, span)


def _already_on_ranks(path: str, attributes: Contents) -> Contents:
    """Return the attributes of a module that need no first sync.

    The ranks have just been given the model, so only what can change in place must be synced.
    """
    return {name: value for name, value in attributes.items() if isinstance(value, SCALARS)}
