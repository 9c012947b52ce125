"""ComfyUI as the host of a run."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE

from ....core.blocks.family import Family
from ....core.parallel import batch
from ....core.parallel.cards import moved
from ....core.parallel.rows import Span
from ....core.run.engine import Adapter
from ....core.run.host import Host, HostCall
from ....core.run.placement import Placement
from ....core.workers.pool import Job
from ....core.workers.wire import CannotSend, Known
from ..models import cut_weights, patches
from ..ranks import machine, pool
from ..ranks.send_model import Resident, hand_over
from .calls import AtHome, OnARank, guest
from .stand_in import Invocation
from .workload import ComfyWorkload


def why_not_tensor(patcher: ModelPatcher, family: Family | None) -> str:
    if inside := patches.in_blocks(patcher.model_options["transformer_options"]):
        return f"the patch {inside[0].partition('.')[0]} may need all heads"
    return cut_weights.why_not_tensor(patcher, family) if family else ""


class ComfyHost(Host):
    restarts = True  # the sampler has the stand-in by the time that ranks fail
    fit, measured = staticmethod(pool.fit), staticmethod(machine.measured)
    memory, has_dtype = staticmethod(machine.memory), staticmethod(machine.has_dtype)

    def __init__(self, workload: ComfyWorkload) -> None:
        super().__init__(workload)
        self.patcher, self.pool, self.poll = workload.patcher, pool.POOL, pool.poll
        allowed = getattr(self.patcher.model.model_config, "supported_inference_dtypes", None) or ()
        self.dtypes = [dtype for dtype in (torch.bfloat16, torch.float16) if dtype in allowed]
        self.guests = patches.guests(self.patcher.model_options["transformer_options"])
        self._known: Known = {id(patch): (guest, self.key, index) for index, patch in enumerate(self.guests)}

    def why_not_tensor(self) -> str:
        return why_not_tensor(self.patcher, self.workload.family)

    def at_home(self) -> Adapter:
        return AtHome(self.workload.model, self.workload.device)

    def hand_over(self, devices: Sequence[str]) -> None:
        """Raises `CannotSend` if something would not reach the ranks."""
        patches.check_options(self.patcher.model_options["transformer_options"], self._known)
        for model in (self.patcher, *self._held_by_guests):
            hand_over(model, devices)
        self._watch = patches.ModuleWatch(self.patcher.model.modules())

    def send(self, workers: Sequence[Any], placement: Placement, begin: Callable[..., None]) -> None:
        patcher, resident, parts = self.patcher, Resident.of(self.patcher), dict[int, Any]()
        resident.send(patcher, workers, patcher.model_dtype(), "unet", placement.shares, bool(placement.dtype))
        for model, dtype in self._held_by_guests.items():
            Resident.of(model).send(model, workers, dtype)
            parts |= Resident.of(model).parts(model)
        job = begin, partial(OnARank, resident.key, self.guests)
        self.pool.call(dict.fromkeys(workers, job), self.poll, refused=(ModelPatcher,), known=parts)

    def cut(self, call: HostCall, span: Span) -> Any:
        (whole, hooks), rest = call.payload, dict(call.payload[0].kwargs)
        options = rest.pop("transformer_options")
        args, kwargs = batch.share((whole.args, rest), call.samples, patches.sides_in(options), span)
        kwargs["transformer_options"] = options | batch.share({"sigmas": options["sigmas"]}, call.samples, 1, span)
        return Invocation(whole.method, args, kwargs), hooks

    def joined(self, call: HostCall, outputs: Sequence[Any]) -> Any:
        sides = patches.sides_in(call.payload[0].kwargs.get("transformer_options", {}))
        return batch.joined(moved(outputs, self.workload.device), sides)

    def call(self, jobs: Mapping[Any, Job], calls: Sequence[HostCall]) -> Sequence[Any]:
        limits: dict[str, Any] = {"refused": (ModelPatcher,), "known": self._known, "meanwhile": self._watch.check}
        try:
            return list(self.pool.call(jobs, self.poll, self.workload.device, **limits))
        except CannotSend:
            for call in calls:
                patches.check_options(call.payload[0].kwargs.get("transformer_options", {}), self._known)  # names it
            raise

    @cached_property
    def _held_by_guests(self) -> dict[ModelPatcher, Any]:
        """A control model, and with its dtype the VAE that encodes its picture."""
        values = [value for patch in self.guests for value in vars(patch).values()]
        models = {one: None for value in values if isinstance(one := getattr(value, "patcher", value), ModelPatcher)}
        return models | {value.patcher: value.vae_dtype for value in values if isinstance(value, VAE)}
