"""ComfyUI as the host of a run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import PatcherInjection, WrappersMP
from comfy.samplers import CFGGuider, Sampler
from comfy.utils import get_attr, set_attr
from torch import nn

from ....core.base.errors import CannotSend, RanksDisagreed
from ....core.base.model_call import Constraints
from ....core.base.notices import Notice
from ....core.base.quantization import stored_data
from ....core.base.shards import Span
from ....core.comm.cards import move_tensors
from ....core.comm.layout import Layout
from ....core.comm.parallel_config import ParallelConfig
from ....core.models.block_lists import blocks_of
from ....core.models.spec import ModelSpec
from ....core.parallel import batch
from ....core.patches import foreign
from ....core.patches.state import Snapshot, is_large_tensor
from ....core.patches.views import ModuleAttributes
from ....core.patches.weights import WatchedWeights
from ....core.patches.writes import WriteWatch
from ....core.policy import precedence
from ....core.policy.precedence import Decision, UserSetup
from ....core.runtime.adapter import Adapter
from ....core.runtime.host import Host, HostCall
from ....core.runtime.placement import Placement
from ....core.workers.jobs import Job
from ....core.workers.pickling import pack
from ....core.workers.state_sync import StateSync
from ....core.workers.survey import Sample
from ..models import backends, cut_weights, patches
from ..models.timing_sample import sample_of
from ..ranks import fingerprint, machine, model_jobs, pool
from ..ranks.fingerprint import is_bookkeeping
from ..ranks.model_lifecycle import hand_over
from ..ranks.model_proxy import Invocation
from ..ranks.send_model import Resident
from ..report import OWN_PROCESS
from .adapters import HOST_STATE_TYPES, LocalAdapter, RankAdapter, RankPayload, guest_on_rank
from .patch_state import capture_patch_state, models_held_by_patches
from .users_setup import has_distorch
from .workload import ComfyWorkload


def why_not_tensor(patcher: ModelPatcher, spec: ModelSpec | None) -> str:
    """Return what stands against slicing this model's weights, or an empty string."""
    return cut_weights.why_not_tensor(patcher, spec) if spec else ""


class _RankCopies(dict[int, tuple[Any, ...]]):
    """By an object's id, the job that finds the ranks' copy of it, which is sent in its place."""

    def __init__(self, *tables: Mapping[int, tuple[Any, ...]]) -> None:
        super().__init__()
        for table in tables:
            self.update(table)

    def stand_for(self, patcher: ModelPatcher) -> tuple[Any, ...] | None:
        """Return the job that finds the ranks' own patcher, for a clone of a model they have."""
        model_job = self.get(id(patcher.model))
        if not model_job:
            return None
        _, model_key, *_ = model_job
        return model_jobs.get_part, model_key, None


class ComfyHost(Host):
    """Tells one run how ComfyUI's model is found, sent to ranks and called."""

    workload: ComfyWorkload
    own_process = OWN_PROCESS
    restarts = True  # the sampler has the proxy model by the time that ranks fail
    measured = staticmethod(machine.measured)
    rates = staticmethod(machine.rates)
    proofs_file = staticmethod(machine.proofs_file)
    memory = staticmethod(machine.memory)
    available_memory = staticmethod(machine.available_memory)
    has_dtype = staticmethod(machine.has_dtype)

    def __init__(self, workload: ComfyWorkload, user_setup: UserSetup, decision: Decision) -> None:
        super().__init__(workload)
        self._user_setup = user_setup
        self._decision = decision
        self.patcher = workload.patcher
        self.pool = pool.POOL
        self.poll = pool.poll
        model_config = self.patcher.model.model_config
        supported = getattr(model_config, "supported_inference_dtypes", None) or ()
        self.dtypes = [dtype for dtype in (torch.bfloat16, torch.float16) if dtype in supported]
        self.patch_models: dict[ModelPatcher, torch.dtype | None] = {}
        """The other models that patches hold, each with its dtype if it is a VAE."""
        self._guests = patches.guests(self.patcher.model_options["transformer_options"])
        """The patches that move to the ranks for the length of the run."""
        self._has_foreign_code = False
        """Whether another pack's code may run in this process while ranks have the model."""
        self._patch_iterators: list[Iterator[Any]] = []
        self._write_watch = WriteWatch(self._refuse_write)
        self._refuses_writes = False
        self._watched_weights: WatchedWeights | None = None

    # Planning

    def fit(self, config: ParallelConfig) -> tuple[Layout, list[Notice]]:
        layout, notices = pool.fit(config)
        if len(layout.devices) > 1 and has_distorch(self.patcher) and not config.optional:
            text = (
                "Ranks place their weights themselves, "
                "so DisTorch's allocation holds only in one process."
            )
            notices.append(Notice("distorch_ignored_on_ranks", text))
        return layout, notices

    def name(self, patch: Any) -> str:
        return self.workload.author(patch)

    def faster_kernel(self) -> backends.Choice | None:
        return backends.faster_backend(self.workload.device)

    def in_the_way(self, subject: str) -> str:
        return precedence.in_the_way(subject, self._user_setup, self._decision)

    def sample(self, backend: Any) -> Sample:
        options = self.patcher.model_options["transformer_options"]
        return sample_of(self.workload.sample(), options, backend)

    def why_not_tensor(self) -> str:
        return why_not_tensor(self.patcher, self.workload.spec)

    def rounds_each_slice(self) -> bool:
        """Return whether the model has 8-bit weights that are integers, or are patched."""
        dtypes = {stored_data(weight).dtype for weight in self.workload.model.parameters()}
        is_patched = bool(self.patcher.patches or self.patcher.hook_patches)
        return any(
            dtype.itemsize == 1 and (is_patched or not dtype.is_floating_point) for dtype in dtypes
        )

    def local_adapter(self) -> Adapter:
        return LocalAdapter(self.workload.model, self.workload.device)

    def snapshot_patches(self, guider: CFGGuider, sampler: Sampler, with_tensors: bool) -> Snapshot:
        """Return the state of the patches and the random generators, for a run that starts again.

        The host also notes what the snapshot can't put back, to guard it while ranks run.
        """
        state = capture_patch_state(self.workload, guider, sampler, with_tensors)
        self._patch_iterators = state.iterators
        objects = state.objects
        for tensor in filter(is_large_tensor, objects):  # the snapshot does not hold its numbers
            self._write_watch.add(tensor)
        has_foreign_object = any(map(foreign.is_foreign, [guider, *objects]))
        self._has_foreign_code = _has_injections(self.patcher) or has_foreign_object
        return state.snapshot

    # Sending the model to the ranks

    def prepare_for_sending(self, stack: ExitStack, devices: Sequence[str]) -> None:
        """Patch this process's model as ComfyUI would on loading it, until the stack closes."""
        patcher = self.patcher
        left_to_patcher = patches.load_time_object_patches(patcher)
        if self._patch_iterators:
            iterator_type = type(self._patch_iterators[0]).__name__
            raise RanksDisagreed(
                f"it keeps its place in an iterator ({iterator_type}), "
                "which can't be compared or put back"
            )
        hand_over(patcher, devices, untouched=False)
        if "diffusion_model" in left_to_patcher:
            author = self.name(left_to_patcher["diffusion_model"])
            raise CannotSend(f"{author} replaces the whole transformer")

        for path, value in patcher.object_patches.items():
            if patches.is_in_network(patcher, path) and path not in left_to_patcher:
                _apply_object_patch(stack, patcher, path, value)
        for injection in _injections(patcher):
            injection.inject(patcher)
            stack.callback(injection.eject, patcher)

        self.patch_models = models_held_by_patches(self.workload)
        for model in self.patch_models:
            hand_over(model, devices)

    def send(
        self, workers: Sequence[Any], placement: Placement, begin: Callable[..., None]
    ) -> None:
        patcher = self.patcher
        resident = Resident.of(patcher)
        if placement.shares[0]:
            self._check_blocks_can_be_divided()
        if _may_edit_unwatched(patcher):
            resident.may_have_been_edited()
        resident.send(
            patcher, workers, patcher.model_dtype(), "unet", placement.shares, bool(placement.dtype)
        )
        model_parts = _RankCopies(resident.parts(patcher))
        for model, dtype in self.patch_models.items():
            Resident.of(model).send(model, workers, dtype)
            model_parts.update(Resident.of(model).parts(model))

        job = begin, partial(RankAdapter, resident.key, self._guests)
        jobs = dict.fromkeys(workers, job)
        self.pool.call(jobs, self.poll, refused=(ModelPatcher,), known=model_parts)
        self._start_state_sync(resident.fingerprint_on(workers[0]), model_parts)

    def _check_blocks_can_be_divided(self) -> None:
        stages = self.workload.spec.stages if self.workload.spec else ()
        block_paths = tuple(f"diffusion_model.{stage.blocks}" for stage in stages)
        for path, patch in self.patcher.object_patches.items():
            if isinstance(patch, nn.Module) and path.startswith(block_paths):
                raise CannotSend(
                    f"{self.name(patch)} replaces layers of blocks that pipeline or tensor divides"
                )

    def _start_state_sync(self, sent_fingerprint: Any, model_parts: _RankCopies) -> None:
        """Start to follow the changes that the ranks' replicas must get."""
        workload = self.workload
        module_states = {
            path: ModuleAttributes(module, is_bookkeeping)
            for path, module in workload.model.named_modules()
        }
        self.state_sync = StateSync(
            self.key,
            module_states,
            blocks_of(workload.model, workload.spec),
            workload.device,
            partial(fingerprint.attributes_on_rank, sent_fingerprint),
            self._write_watch,
            HOST_STATE_TYPES,
        )
        guests = {
            id(patch): (guest_on_rank, self.key, index) for index, patch in enumerate(self._guests)
        }
        self.state_sync.known = _RankCopies(self.state_sync.known, model_parts, guests)
        if self._has_foreign_code:
            self._watched_weights = WatchedWeights(workload.model, self._write_watch)
            self._write_watch.start()

    def end(self) -> None:
        if self._write_watch.is_active_in_this_thread:
            self._write_watch.stop()
        if self.state_sync and _may_edit_unwatched(self.patcher):
            Resident.of(self.patcher).may_have_been_edited()

    # Changes that ranks can't follow

    @contextmanager
    def refusing_writes(self) -> Iterator[None]:
        """Prevent writes to watched tensors while the sampler runs.

        A write after the sampler is allowed, since it may be undoing one that came before.
        """
        self._refuses_writes = True
        try:
            yield
        finally:
            self._refuses_writes = False

    def _refuse_write(self) -> None:
        """Make the run start again in one process.

        The write has not happened yet, so it will happen just once.
        """
        if self._refuses_writes:
            self._refuses_writes = False
            raise CannotSend(
                f"{self._suspect()} changes weights or a large tensor in the middle of the run"
            )

    def has_other_weights(self) -> bool:
        """Raise `CannotSend` if the weights have changed, since they can't be resent mid-run."""
        if self._watched_weights and self._watched_weights.have_changed():
            raise CannotSend(
                f"{self._suspect()} changes its layers or weights in the middle of the run"
            )
        return False

    def blame(self, error: Exception) -> str:
        if not self._blamed and self._patch_iterators:
            self._blamed = self._suspect()
        return super().blame(error)

    def _suspect(self) -> str:
        """Return the name of the patch that most likely did what the ranks can't follow."""
        constraints = self.workload.constraints
        return constraints.branches or constraints.patch or "another pack's node"

    # Model calls on the ranks. Their payloads are `RankPayload`s.

    def constraints(self, call: HostCall) -> Constraints:
        patch = call.constraints.patch or self.workload.constraints.patch
        constraints = call.constraints._replace(patch=patch)
        return super().constraints(call._replace(constraints=constraints))

    def cut(self, call: HostCall, span: Span) -> RankPayload:
        invocation, hooks = call.payload
        inputs = dict(invocation.kwargs)
        options = inputs.pop("transformer_options")
        branches = patches.count_branches(options)
        args, kwargs = batch.take_batch_share(
            (invocation.args, inputs), call.samples, branches, span
        )
        # Of the options, only the sigmas have an entry for each sample, which all branches share.
        sigmas = batch.take_batch_share({"sigmas": options["sigmas"]}, call.samples, 1, span)
        kwargs["transformer_options"] = options | sigmas
        return Invocation(invocation.method, args, kwargs), hooks

    def joined(self, call: HostCall, outputs: Sequence[Any]) -> Any:
        return batch.join_batch_shares(
            move_tensors(outputs, self.workload.device), _branch_count(call)
        )

    def samples_of(self, call: HostCall, output: Any, span: Span) -> Any:
        return batch.take_batch_share(output, call.samples, _branch_count(call), span)

    def call(self, jobs: Mapping[Any, Job], calls: Sequence[HostCall]) -> Sequence[Any]:
        """Run the jobs on the ranks. If they can't be sent, name the patches that are to blame."""
        assert self.state_sync
        try:
            results = self.pool.call(
                jobs,
                self.poll,
                self.workload.device,
                refused=(ModelPatcher,),
                known=self.state_sync.known,
                again=True,
            )
            return list(results)
        except CannotSend as error:
            suspects = list(self.state_sync.code)
            for call in calls:
                suspects += call.patches
            if type(error) is not CannotSend or not suspects:  # a subclass has another cause
                raise
            culprits = [patch for patch in suspects if not self._can_be_sent(patch)] or suspects
            names = ", ".join(dict.fromkeys(map(self.name, culprits)))
            raise CannotSend(f"{names} can't be sent to ranks ({error})") from error

    def _can_be_sent(self, patch: object) -> bool:
        with suppress(CannotSend):
            return bool(self.state_sync and pack(patch, (ModelPatcher,), self.state_sync.known))
        return False


def _branch_count(call: HostCall) -> int:
    """Return how many CFG branches a call's batch holds."""
    invocation, _ = call.payload
    return patches.count_branches(invocation.kwargs.get("transformer_options", {}))


def _has_injections(patcher: ModelPatcher) -> bool:
    """Return whether another pack injects code into the model. Bypass LoRAs are ComfyUI's own."""
    return bool(patcher.injections.keys() - {patches.BYPASS})


def _injections(patcher: ModelPatcher) -> Iterator[PatcherInjection]:
    for key, injections in patcher.injections.items():
        if key != patches.BYPASS:
            yield from injections


def _may_edit_unwatched(patcher: ModelPatcher) -> bool:
    """Return whether another pack's code runs on the model just before or after ranks have it."""
    wrappers = patcher.get_all_wrappers(WrappersMP.OUTER_SAMPLE)
    has_callbacks = any(any(by_key.values()) for by_key in patcher.callbacks.values())
    return has_callbacks or _has_injections(patcher) or any(map(foreign.is_undeclared, wrappers))


def _apply_object_patch(stack: ExitStack, patcher: ModelPatcher, path: str, value: object) -> None:
    """Set an attribute of the model by its dotted path, until the stack closes."""
    owner_path, _, attribute = path.rpartition(".")
    owner_state = vars(get_attr(patcher.model, owner_path))
    if attribute in owner_state:
        stack.callback(set_attr, patcher.model, path, owner_state[attribute])
    else:
        stack.callback(owner_state.pop, attribute, None)
    set_attr(patcher.model, path, value)
