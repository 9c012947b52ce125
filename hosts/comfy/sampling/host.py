"""ComfyUI as the host of a run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from io import IOBase
from itertools import chain
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy.samplers import CFGGuider
from comfy.sd import CLIP, VAE
from comfy.utils import get_attr, set_attr
from torch import Tensor, nn

from ....core.base.errors import CannotSend, RanksDisagreed
from ....core.base.model_call import Constraints
from ....core.base.shards import Span
from ....core.comm.cards import moved
from ....core.comm.layout import Layout, ParallelConfig
from ....core.models.compiled import blocks_of
from ....core.models.spec import ModelSpec
from ....core.parallel import batch
from ....core.patches import foreign
from ....core.patches.rng import RngState
from ....core.patches.state import Attributes, Fields, Snapshot, is_large, reachable
from ....core.patches.weights import WatchedWeights
from ....core.patches.writes import WriteWatch
from ....core.runtime.adapter import Adapter
from ....core.runtime.host import Host, HostCall
from ....core.runtime.placement import Placement
from ....core.workers.pool import Job
from ....core.workers.state_sync import StateSync
from ....core.workers.survey import Sample
from ....core.workers.wire import pack
from ..models import backends, cut_weights, patches
from ..models.sample import sample_of
from ..ranks import fingerprint, machine, model_jobs, pool
from ..ranks.fingerprint import is_bookkeeping
from ..ranks.model_proxy import Invocation
from ..ranks.send_model import Resident, hand_over
from ..report import OWN_PROCESS
from .adapters import STOPS, LocalAdapter, RankAdapter, guest
from .users_setup import UsersSetup, has_distorch
from .workload import ComfyWorkload

_SET_BY_COMFYUI = {
    "model_patcher",
    "model_options",
    "original_conds",
    "conds",
    "inner_model",
    "loaded_models",
}
"""A guider's attributes that each attempt at a run sets anew, or leaves alone."""


def why_not_tensor(patcher: ModelPatcher, spec: ModelSpec | None) -> str:
    return cut_weights.why_not_tensor(patcher, spec) if spec else ""


def _may_edit_unwatched(patcher: ModelPatcher) -> bool:
    """Return whether another pack's code runs on this model just before the ranks get it, or just after."""
    wrappers = patcher.get_all_wrappers(WrappersMP.OUTER_SAMPLE)
    has_callbacks = any(
        callbacks for by_key in patcher.callbacks.values() for callbacks in by_key.values()
    )
    is_injected = bool(patcher.injections.keys() - {patches.BYPASS})
    return has_callbacks or is_injected or any(map(foreign.is_undeclared, wrappers))


class _Known(dict[int, tuple[Any, ...]]):
    """A clone of a model that the ranks have stands for their own."""

    def __init__(self, *known: Mapping[int, tuple[Any, ...]]) -> None:
        super().__init__(pair for some in known for pair in some.items())

    def stand_for(self, patcher: ModelPatcher) -> tuple[Any, ...] | None:
        found = self.get(id(patcher.model))
        return found and (model_jobs.part, found[1], None)


class ComfyHost(Host):
    own_process = OWN_PROCESS
    restarts = True  # the sampler has the stand-in by the time that ranks fail
    measured, proofs_file = staticmethod(machine.measured), staticmethod(machine.proofs_file)
    rates = staticmethod(machine.rates)
    memory, has_dtype = staticmethod(machine.memory), staticmethod(machine.has_dtype)
    available_memory = staticmethod(machine.available_memory)
    workload: ComfyWorkload

    def __init__(self, workload: ComfyWorkload, users_setup: UsersSetup) -> None:
        super().__init__(workload)
        self._users_setup = users_setup
        self.patcher, self.pool, self.poll = workload.patcher, pool.POOL, pool.poll
        allowed = getattr(self.patcher.model.model_config, "supported_inference_dtypes", None) or ()
        self.dtypes = [dtype for dtype in (torch.bfloat16, torch.float16) if dtype in allowed]
        self.guests = patches.guests(self.patcher.model_options["transformer_options"])
        self.held: dict[ModelPatcher, Any] = {}
        """The other models that patches hold, each with its dtype if it is a VAE."""
        self.has_foreign_code = False
        """Whether another pack's code may run on the host while ranks have the model."""
        self._unrewindable: list[Any] = []
        self._watch = WriteWatch(self._refuse_write)
        self._refuses_writes = False
        self._weights: WatchedWeights | None = None

    def fit(self, config: ParallelConfig) -> tuple[Layout, list[str]]:
        layout, notices = pool.fit(config)
        if len(layout.devices) > 1 and has_distorch(self.patcher) and not config.optional:
            notices.append(
                "Ranks place their weights themselves, so DisTorch's allocation holds only in one process."
            )
        return layout, notices

    def name(self, patch: Any) -> str:
        return self.workload.author(patch)

    def faster_kernel(self) -> Any:
        return backends.faster(self.workload.device)

    def in_the_way(self, subject: str) -> str:
        return self._users_setup.in_the_way(subject)

    def sample(self, backend: Any) -> Sample:
        return sample_of(
            self.workload.sample(), self.patcher.model_options["transformer_options"], backend
        )

    def why_not_tensor(self) -> str:
        return why_not_tensor(self.patcher, self.workload.spec)

    def rounds_each_slice(self) -> bool:
        kinds = {
            getattr(weight, "_qdata", weight).dtype for weight in self.workload.model.parameters()
        }
        is_patched = bool(self.patcher.patches or self.patcher.hook_patches)
        return any(
            kind.itemsize == 1 and (is_patched or not kind.is_floating_point) for kind in kinds
        )

    def local_adapter(self) -> Adapter:
        return LocalAdapter(self.workload.model, self.workload.device)

    def patches_now(self, guider: Any, sampler: Any, with_tensors: bool) -> Snapshot:
        """Return the patches' state and the random generators', for a run that must start again.

        It looks into no model that a patch holds, and reads its small tensors only `with_tensors`.
        """
        patcher, constraints = self.patcher, self.workload.constraints
        modules = set(patcher.model.modules())
        roots = [
            RngState(self.workload.device),
            *guider.model_options.values(),
            *self.workload.code,
        ]
        roots += [sampler, Fields(guider, _SET_BY_COMFYUI)]
        for by_key in (*patcher.wrappers.values(), *patcher.callbacks.values()):
            roots += chain.from_iterable(by_key.values())
        if constraints.patch or constraints.branches:
            roots += [Attributes(module, is_bookkeeping) for module in modules]
        ends = (
            (*STOPS, CFGGuider, VAE, CLIP)
            if with_tensors
            else (*STOPS, CFGGuider, VAE, CLIP, Tensor)
        )

        def stops(value: Any) -> bool:
            return isinstance(value, ends) or (isinstance(value, nn.Module) and value in modules)

        opaque: list[Any] = []
        snapshot = Snapshot(reachable(roots, stops, opaque.append))
        self._unrewindable = [
            value
            for value in opaque
            if isinstance(value, Iterator) and not isinstance(value, IOBase)
        ]
        things = [thing for thing, _ in snapshot.held.values()]
        for tensor in filter(is_large, things):  # the snapshot can't put its numbers back
            self._watch.add(tensor)
        is_injected = bool(patcher.injections.keys() - {patches.BYPASS})
        self.has_foreign_code = is_injected or any(map(foreign.is_foreign, [guider, *things]))
        return snapshot

    def hand_over(self, stack: ExitStack, devices: Sequence[str]) -> None:
        """Puts on the host's own model what ComfyUI would on loading it, for as long as the stack is open."""
        patcher, own = self.patcher, patches.for_the_patcher(self.patcher)
        if self._unrewindable:
            kind = type(self._unrewindable[0]).__name__
            raise RanksDisagreed(
                f"it keeps its place in an iterator ({kind}), which can't be compared or put back"
            )
        hand_over(patcher, devices, untouched=False)
        if "diffusion_model" in own:
            raise CannotSend(f"{self.name(own['diffusion_model'])} replaces the whole transformer")
        for name, value in patcher.object_patches.items():
            if patches.is_inside(patcher, name) and name not in own:
                owner, _, last = name.rpartition(".")
                state = vars(get_attr(patcher.model, owner))
                stack.callback(
                    partial(set_attr, patcher.model, name, state[last])
                    if last in state
                    else partial(state.pop, last, None)
                )
                set_attr(patcher.model, name, value)
        for injection in (
            one for key, some in patcher.injections.items() if key != patches.BYPASS for one in some
        ):
            injection.inject(patcher)
            stack.callback(injection.eject, patcher)
        self.held = self._held()
        for model in self.held:
            hand_over(model, devices)

    def _held(self) -> dict[ModelPatcher, Any]:
        """A control model or an adapter, and the VAE that encodes its picture."""
        modules, found = (
            set(self.patcher.model.modules()),
            dict[nn.Module, tuple[ModelPatcher, Any]](),
        )

        def stops(value: Any) -> bool:
            if (
                isinstance(own := value.patcher if isinstance(value, VAE) else value, ModelPatcher)
                and own.model not in modules
            ):
                found[own.model] = (
                    own,
                    getattr(value, "vae_dtype", None) or found.get(own.model, (own, None))[1],
                )
            is_own_module = isinstance(value, nn.Module) and value in modules
            return is_own_module or isinstance(value, (*STOPS, VAE, CFGGuider, Tensor))

        options = patches.for_ranks(self.patcher.model_options["transformer_options"])
        list(reachable([*patches.state_in(options), *self.workload.code], stops))
        return dict(found.values())

    def send(
        self, workers: Sequence[Any], placement: Placement, begin: Callable[..., None]
    ) -> None:
        patcher, resident, load = self.patcher, Resident.of(self.patcher), self.workload
        if placement.shares[0] and (cut := self._replaced_in_blocks()):
            raise CannotSend(
                f"{self.name(cut[0])} replaces layers of blocks that pipeline or tensor divides"
            )
        if _may_edit_unwatched(patcher):
            resident.may_have_been_edited()
        resident.send(
            patcher, workers, patcher.model_dtype(), "unet", placement.shares, bool(placement.dtype)
        )
        parts = _Known(resident.parts(patcher))
        for model, dtype in self.held.items():
            Resident.of(model).send(model, workers, dtype)
            parts |= Resident.of(model).parts(model)
        job = begin, partial(RankAdapter, resident.key, self.guests)
        self.pool.call(dict.fromkeys(workers, job), self.poll, refused=(ModelPatcher,), known=parts)

        views = {
            path: Attributes(module, is_bookkeeping) for path, module in load.model.named_modules()
        }
        blocks = blocks_of(load.model, load.spec)
        on_ranks = partial(fingerprint.on_ranks, resident.outline_on(workers[0]))
        self.state_sync = StateSync(
            self.key, views, blocks, load.device, on_ranks, self._watch, STOPS
        )
        guests = {id(patch): (guest, self.key, place) for place, patch in enumerate(self.guests)}
        self.state_sync.known = _Known(self.state_sync.known, parts, guests)
        if self.has_foreign_code:
            self._weights = WatchedWeights(load.model, self._watch)
            self._watch.start()

    def end(self) -> None:
        if self._watch.is_on_here:
            self._watch.stop()
        if self.state_sync and _may_edit_unwatched(self.patcher):
            Resident.of(self.patcher).may_have_been_edited()

    @contextmanager
    def refusing_writes(self) -> Iterator[None]:
        """Prevent writes while the sampler runs. One that comes after it may be undoing one that came before."""
        self._refuses_writes = True
        try:
            yield
        finally:
            self._refuses_writes = False

    def _refuse_write(self) -> None:
        """The run starts again in one process. The write has not happened yet, so it will happen just once."""
        if self._refuses_writes:
            self._refuses_writes = False
            raise CannotSend(
                f"{self._suspect()} changes weights or a large tensor in the middle of the run"
            )

    def _suspect(self) -> str:
        return (
            self.workload.constraints.branches
            or self.workload.constraints.patch
            or "another pack's node"
        )

    def blame(self, error: Exception) -> str:
        self._blamed = self._blamed or (self._suspect() if self._unrewindable else "")
        return super().blame(error)

    def _replaced_in_blocks(self) -> list[Any]:
        stages = tuple(
            f"diffusion_model.{stage.blocks}" for stage in getattr(self.workload.spec, "stages", ())
        )
        return [
            one
            for name, one in self.patcher.object_patches.items()
            if isinstance(one, nn.Module) and name.startswith(stages)
        ]

    def has_other_weights(self) -> bool:
        if self._weights and self._weights.have_changed():
            raise CannotSend(
                f"{self._suspect()} changes its layers or weights in the middle of the run"
            )
        return False

    def constraints(self, call: HostCall) -> Constraints:
        patch = call.constraints.patch or self.workload.constraints.patch
        return super().constraints(
            call._replace(constraints=call.constraints._replace(patch=patch))
        )

    def cut(self, call: HostCall, span: Span) -> Any:
        (whole, hooks), rest = call.payload, dict(call.payload[0].kwargs)
        options = rest.pop("transformer_options")
        args, kwargs = batch.share(
            (whole.args, rest), call.samples, patches.branches_in(options), span
        )
        kwargs["transformer_options"] = options | batch.share(
            {"sigmas": options["sigmas"]}, call.samples, 1, span
        )
        return Invocation(whole.method, args, kwargs), hooks

    def joined(self, call: HostCall, outputs: Sequence[Any]) -> Any:
        branches = patches.branches_in(call.payload[0].kwargs.get("transformer_options", {}))
        return batch.joined(moved(outputs, self.workload.device), branches)

    def samples_of(self, call: HostCall, output: Any, span: Span) -> Any:
        return batch.share(
            output,
            call.samples,
            patches.branches_in(call.payload[0].kwargs["transformer_options"]),
            span,
        )

    def call(self, jobs: Mapping[Any, Job], calls: Sequence[HostCall]) -> Sequence[Any]:
        assert self.state_sync
        try:
            device, known = self.workload.device, self.state_sync.known
            return list(
                self.pool.call(
                    jobs, self.poll, device, refused=(ModelPatcher,), known=known, again=True
                )
            )
        except CannotSend as error:
            suspects = [*self.state_sync.code, *(one for call in calls for one in call.patches)]
            if type(error) is not CannotSend or not suspects:
                raise
            names = [self.name(one) for one in suspects if not self._packs(one)] or map(
                self.name, suspects
            )
            raise CannotSend(
                f"{', '.join(dict.fromkeys(names))} can't be sent to ranks ({error})"
            ) from error

    def _packs(self, patch: Any) -> bool:
        with suppress(CannotSend):
            return bool(self.state_sync and pack(patch, (ModelPatcher,), self.state_sync.known))
        return False
