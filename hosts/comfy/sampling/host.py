"""ComfyUI as the host of a run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.samplers import CFGGuider
from comfy.sd import CLIP, VAE
from comfy.utils import get_attr, set_attr
from torch import Tensor, nn

from ....core.blocks.compiled import blocks_of
from ....core.blocks.family import Family
from ....core.parallel import batch
from ....core.parallel.cards import moved
from ....core.parallel.layout import Layout, ParallelConfig
from ....core.parallel.rows import Span
from ....core.parallel.survey import Sample
from ....core.patches.mirror import Mirror
from ....core.patches.state import Attributes, Dice, Snapshot, reachable
from ....core.patches.weights import Weights
from ....core.run.call import Needs
from ....core.run.engine import Adapter
from ....core.run.host import Host, HostCall
from ....core.run.placement import Placement
from ....core.workers.pool import Job
from ....core.workers.wire import CannotSend, pack
from ..models import backends, cut_weights, patches
from ..models.sample import sample_of
from ..ranks import machine, model_jobs, outline, pool
from ..ranks.send_model import Resident, hand_over, is_bookkeeping
from .calls import STOPS, AtHome, OnARank, guest
from .precedence import UsersSetup, has_distorch
from .stand_in import Invocation
from .workload import ComfyWorkload


def why_not_tensor(patcher: ModelPatcher, family: Family | None) -> str:
    return cut_weights.why_not_tensor(patcher, family) if family else ""


class _Known(dict[int, tuple[Any, ...]]):
    """A clone of a model that the ranks have stands for their own."""

    def __init__(self, *known: Mapping[int, tuple[Any, ...]]) -> None:
        super().__init__(pair for some in known for pair in some.items())

    def stand_for(self, patcher: ModelPatcher) -> tuple[Any, ...] | None:
        found = self.get(id(patcher.model))
        return found and (model_jobs.part, found[1], None)


class ComfyHost(Host):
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
        self._weights: Weights | None = None
        self._numbers: dict[str, float] = {}
        self._unsettled = False

    def fit(self, config: ParallelConfig) -> tuple[Layout, list[str]]:
        layout, notices = pool.fit(config)
        if len(layout.devices) > 1 and has_distorch(self.patcher) and not config.optional:
            notices.append("Ranks place their weights themselves, so DisTorch's allocation holds only in one process.")
        return layout, notices

    def name(self, patch: Any) -> str:
        return self.workload.author(patch)

    def faster_kernel(self) -> Any:
        return backends.faster(self.workload.device)

    def in_the_way(self, subject: str) -> str:
        return self._users_setup.in_the_way(subject)

    def sample(self, backend: Any) -> Sample:
        return sample_of(self.workload.sample(), self.patcher.model_options["transformer_options"], backend)

    def why_not_tensor(self) -> str:
        return why_not_tensor(self.patcher, self.workload.family)

    def rounds_each_slice(self) -> bool:
        kinds = {getattr(weight, "_qdata", weight).dtype for weight in self.workload.model.parameters()}
        is_patched = bool(self.patcher.patches or self.patcher.hook_patches)
        return any(kind.itemsize == 1 and (is_patched or not kind.is_floating_point) for kind in kinds)

    def at_home(self) -> Adapter:
        return AtHome(self.workload.model, self.workload.device)

    def patches_now(self, model_options: Mapping[str, Any]) -> Snapshot:
        """Return the patches' state and the random generators', for a run that must start again.

        It reads no tensor, and looks into no model that a patch holds.
        """
        needs = self.workload.needs
        modules = set(self.patcher.model.modules())
        roots = [Dice(self.workload.device), *model_options.values(), *self.workload.code]
        for by_key in self.patcher.wrappers.values():
            roots += chain.from_iterable(by_key.values())
        if needs.patch or needs.sides:
            roots += [Attributes(module, is_bookkeeping) for module in modules]

        def stops(value: Any) -> bool:
            is_own_module = isinstance(value, nn.Module) and value in modules
            return is_own_module or isinstance(value, (*STOPS, CFGGuider, VAE, CLIP, Tensor))

        return Snapshot(reachable(roots, stops))

    def hand_over(self, stack: ExitStack, devices: Sequence[str]) -> None:
        """Puts on the host's own model what ComfyUI would on loading it, for as long as the stack is open."""
        patcher, own = self.patcher, patches.for_the_patcher(self.patcher)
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
        for injection in (one for key, some in patcher.injections.items() if key != patches.BYPASS for one in some):
            injection.inject(patcher)
            stack.callback(injection.eject, patcher)
        self.held = self._held()
        for model in self.held:
            hand_over(model, devices)

    def _held(self) -> dict[ModelPatcher, Any]:
        """A control model or an adapter, and the VAE that encodes its picture."""
        modules, found = set(self.patcher.model.modules()), dict[nn.Module, tuple[ModelPatcher, Any]]()

        def stops(value: Any) -> bool:
            if (
                isinstance(own := value.patcher if isinstance(value, VAE) else value, ModelPatcher)
                and own.model not in modules
            ):
                found[own.model] = own, getattr(value, "vae_dtype", None) or found.get(own.model, (own, None))[1]
            is_own_module = isinstance(value, nn.Module) and value in modules
            return is_own_module or isinstance(value, (*STOPS, VAE, CFGGuider, Tensor))

        options = patches.for_ranks(self.patcher.model_options["transformer_options"])
        list(reachable([*patches.state_in(options), *self.workload.code], stops))
        return dict(found.values())

    def send(self, workers: Sequence[Any], placement: Placement, begin: Callable[..., None]) -> None:
        patcher, resident, load = self.patcher, Resident.of(self.patcher), self.workload
        if placement.shares[0] and (cut := self._replaced_in_blocks()):
            raise CannotSend(f"{self.name(cut[0])} replaces layers of blocks that pipeline or tensor divides")
        resident.send(patcher, workers, patcher.model_dtype(), "unet", placement.shares, bool(placement.dtype))
        parts = _Known(resident.parts(patcher))
        for model, dtype in self.held.items():
            Resident.of(model).send(model, workers, dtype)
            parts |= Resident.of(model).parts(model)
        job = begin, partial(OnARank, resident.key, self.guests)
        self.pool.call(dict.fromkeys(workers, job), self.poll, refused=(ModelPatcher,), known=parts)

        views = {path: Attributes(module, is_bookkeeping) for path, module in load.model.named_modules()}
        has = partial(outline.has, workers[0].notes[resident.key, "outline"])
        self.mirror = Mirror(self.key, views, blocks_of(load.model, load.family), load.device, has, STOPS)
        self.mirror.known = _Known(
            self.mirror.known, parts, {id(one): (guest, self.key, at) for at, one in enumerate(self.guests)}
        )
        self._weights = Weights(load.model) if patcher.callbacks or load.needs.sides else None

    def _replaced_in_blocks(self) -> list[Any]:
        stages = tuple(f"diffusion_model.{stage.blocks}" for stage in getattr(self.workload.family, "stages", ()))
        return [
            one
            for name, one in self.patcher.object_patches.items()
            if isinstance(one, nn.Module) and name.startswith(stages)
        ]

    def has_other_weights(self) -> bool:
        if self._weights and self._weights.have_changed():
            blamed = self.workload.needs.sides or "a node's callback"
            raise CannotSend(f"{blamed} changes its layers or weights in the middle of the run")
        return False

    def needs(self, call: HostCall) -> Needs:
        numbers = patches.numbers_in(call.payload[0].kwargs.get("transformer_options", {}))
        self._unsettled |= any(self._numbers.setdefault(name, number) != number for name, number in numbers.items())
        patch = call.needs.patch or self.workload.needs.patch
        return super().needs(call._replace(needs=call.needs._replace(patch=patch, unsettled=self._unsettled)))

    def cut(self, call: HostCall, span: Span) -> Any:
        (whole, hooks), rest = call.payload, dict(call.payload[0].kwargs)
        options = rest.pop("transformer_options")
        args, kwargs = batch.share((whole.args, rest), call.samples, patches.sides_in(options), span)
        kwargs["transformer_options"] = options | batch.share({"sigmas": options["sigmas"]}, call.samples, 1, span)
        return Invocation(whole.method, args, kwargs), hooks

    def joined(self, call: HostCall, outputs: Sequence[Any]) -> Any:
        sides = patches.sides_in(call.payload[0].kwargs.get("transformer_options", {}))
        return batch.joined(moved(outputs, self.workload.device), sides)

    def samples_of(self, call: HostCall, output: Any, span: Span) -> Any:
        return batch.share(output, call.samples, patches.sides_in(call.payload[0].kwargs["transformer_options"]), span)

    def call(self, jobs: Mapping[Any, Job], calls: Sequence[HostCall]) -> Sequence[Any]:
        assert self.mirror
        try:
            device, known = self.workload.device, self.mirror.known
            return list(self.pool.call(jobs, self.poll, device, refused=(ModelPatcher,), known=known, again=True))
        except CannotSend as error:
            suspects = [*self.mirror.code, *(one for call in calls for one in call.patches)]
            if type(error) is not CannotSend or not suspects:
                raise
            names = [self.name(one) for one in suspects if not self._packs(one)] or map(self.name, suspects)
            raise CannotSend(f"{', '.join(dict.fromkeys(names))} can't be sent to ranks ({error})") from error

    def _packs(self, patch: Any) -> bool:
        with suppress(CannotSend):
            return bool(self.mirror and pack(patch, (ModelPatcher,), self.mirror.known))
        return False
