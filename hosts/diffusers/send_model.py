"""Gives ranks their own copy of a module, and keeps its weights, LoRAs and offloading current."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import nn

from ...core.base.errors import CannotSend, RankError
from ...core.parallel.weight_shares import WeightShare
from ...core.patches import foreign
from ...core.patches.weights import WeightKey
from ...core.workers.peers import Peers
from ...core.workers.rank import Rank
from . import model_jobs
from .compat import FORWARD_UNDER_ACCELERATE
from .fingerprint import LORA_ATTRIBUTES, structure_fingerprint, weight_fingerprints
from .model_copy import copy_without_hooks
from .model_jobs import LoraState, WeightSlot, empty_cache
from .offloading import accelerate_hooks, is_sequentially_offloaded
from .ranks import AnyPool, AnyWorker, Ranks, never_cancel
from .tensor_slicing import is_peft_layer

_model_numbers = itertools.count()
_NEVER_SENT = object()


class _Version(NamedTuple):
    """Describes a rank's copy of a model. The host keeps it in that worker's notes."""

    structure: Hashable
    weights: set[Hashable]
    """The fingerprints of all the model's weights."""
    share: WeightShare | None
    dtype: torch.dtype | None


class Resident:
    """A model that ranks hold copies of. The user's own waits in RAM, unless it `stays`."""

    def __init__(self, model: nn.Module, ranks: Ranks, stays: bool = False) -> None:
        self.model = model
        self.ranks = ranks
        self.key = ("diffusers", next(_model_numbers))
        self.home: torch.device | None = None
        """The device that the user's model was on, while it waits in RAM."""
        self._stays = stays
        self._workers: Sequence[AnyWorker] = ()
        finalizer = weakref.finalize(self, _forget, ranks.pool, self.key)
        finalizer.atexit = False

    def send(
        self,
        workers: Sequence[AnyWorker],
        shares: Sequence[WeightShare | None] = (),
        dtype: torch.dtype | None = None,
        mirrored: bool = False,
    ) -> list[int]:
        """Have the model ready on these ranks, and return the bytes of weights that each holds.

        Ranks get only the weights that they lack. `mirrored` says that the caller keeps the model's
        state in sync. Raises `CannotSend`, which without that includes any model with a hook.
        """
        _check_sendable(self.model, mirrored)
        self._free_device(shares)
        places = weight_fingerprints(self.model)
        structure = structure_fingerprint(self.model, mirrored)
        self._workers = workers

        outdated = {}
        for worker, share in itertools.zip_longest(workers, shares):
            version = _Version(structure, set(places), share, dtype)
            if worker.notes.get(self.key) != version:
                outdated[worker] = version
        if outdated:
            self._send_copies(outdated, places)

        job = (model_jobs.load, self.key, _lora_state(self.model))
        return list(self.ranks.pool.call(dict.fromkeys(workers, job), self.ranks.poll))

    def rest(self) -> None:
        """Under model offloading, move the ranks' copies off their devices too."""
        if accelerate_hooks(self.model):
            self._free_on_ranks(model_jobs.offload)

    def take_back(self) -> None:
        """Have the ranks drop their copies, and put the user's model back on its device."""
        if self.home is not None:
            self._free_on_ranks(model_jobs.drop)
        _forget(self.ranks.pool, self.key)
        if self.home is not None:
            nn.Module.to(self.model, self.home)
            self.home = None

    def _free_device(self, shares: Sequence[WeightShare | None]) -> None:
        """Clear this process's device for a rank's copy."""
        hooks = [hook for module in self.model.modules() for hook in accelerate_hooks(module)]
        device = next(self.model.parameters()).device
        # Under torchrun the rank is this process, and a whole copy uses the very same weights.
        shares_weights = isinstance(self.ranks.pool, Peers) and not any(shares)
        if not (hooks or self._stays or device.type == "cpu" or shares_weights):
            nn.Module.to(self.model, "cpu")
            self.home = device
            empty_cache(device)

        # Under model offloading, the model's own call would offload the one before it.
        for hook in hooks:
            previous_hook = getattr(hook, "prev_module_hook", None)
            if previous_hook:
                previous_hook.offload()
                empty_cache(torch.device(hook.execution_device))

    def _send_copies(
        self, versions: Mapping[AnyWorker, _Version], places: Mapping[Hashable, WeightKey]
    ) -> None:
        """Give each of these ranks a new copy, which only refers to the weights that all have."""
        duplicate = copy_without_hooks(self.model, {})
        is_offloaded = is_sequentially_offloaded(self.model)
        slots = {
            fingerprint: WeightSlot(duplicate.get_submodule(path), kind, name)
            for fingerprint, (path, kind, name) in places.items()
        }

        reusable = set(places)
        for worker, version in versions.items():
            reusable &= _reusable_weights(worker.notes.get(self.key), version)
        references = {}
        for fingerprint, slot in slots.items():
            if fingerprint in reusable:
                weight = vars(slot.module)[slot.kind][slot.name]
                references[id(weight)] = (model_jobs.held_weight, self.key, fingerprint)

        # Ranks with the same share get the same job object, which the pool packs only once.
        job_start = (model_jobs.adopt, self.key, duplicate, slots)
        jobs_by_share = {
            id(version.share): (*job_start, version.share, is_offloaded, version.dtype)
            for version in versions.values()
        }
        jobs = {worker: jobs_by_share[id(version.share)] for worker, version in versions.items()}

        for worker in versions:  # a cancel from here on leaves the rank's copy unknown
            worker.notes[self.key] = None
        self.ranks.pool.call(jobs, self.ranks.poll, lend=True, known=references)
        for worker, version in versions.items():
            worker.notes[self.key] = version

    def _free_on_ranks(self, job: Callable[[Rank, Hashable], None]) -> None:
        """Run a job that frees memory, and wait, since this process is about to fill the device."""
        pool = self.ranks.pool
        if isinstance(pool, Peers):
            pool.tell(self._workers, job, self.key)
            return
        living_workers = [worker for worker in self._workers if worker in pool.workers]
        if living_workers:
            with suppress(RankError):  # the pool has then closed, which frees the memory too
                pool.call(dict.fromkeys(living_workers, (job, self.key)), never_cancel)


def _check_sendable(model: nn.Module, is_state_synced: bool) -> None:
    """Raise for a hook whose effects would stay on a rank, or that manages memory here."""
    global_hooks = foreign.on_every_module()
    if global_hooks:
        raise CannotSend(f"{foreign.name_of(global_hooks[0])} hooks every module of this process")
    if not is_state_synced:
        for module_class in foreign.classes_of(model.modules()):
            if foreign.patched_methods(module_class):
                raise CannotSend(f"the program has changed the class {module_class.__name__}")
    for module in model.modules():
        if _has_unsendable_hook(module, is_state_synced):
            raise CannotSend(
                f"its {type(module).__name__} has a hook or another forward, "
                "as group offloading adds"
            )


def _has_unsendable_hook(module: nn.Module, is_state_synced: bool) -> bool:
    for hook in foreign.patches_on(module):
        if not is_state_synced or foreign.defining_module(hook).startswith("diffusers.hooks"):
            return True
    if not accelerate_hooks(module):
        return False
    # accelerate's hook hides a forward that was replaced before it came.
    forward = vars(module).get(FORWARD_UNDER_ACCELERATE)
    return forward is not None and getattr(forward, "__self__", None) is not module


def _reusable_weights(held: _Version | None, wanted: _Version) -> set[Hashable]:
    """Return the fingerprints of the weights that a rank holds in the wanted share and dtype."""
    if held is None or (held.share, held.dtype) != (wanted.share, wanted.dtype):
        return set()
    return held.weights


def _lora_state(model: nn.Module) -> LoraState:
    state = {}
    for path, module in model.named_modules():
        if is_peft_layer(module):
            attributes = vars(module)
            state[path] = {name: attributes[name] for name in LORA_ATTRIBUTES if name in attributes}
    return state


def _forget(pool: AnyPool, key: Hashable) -> None:
    """Tell every rank that may have a copy to drop it, without waiting."""
    holders = []
    for worker in list(pool.workers):
        if worker.notes.pop(key, _NEVER_SENT) is not _NEVER_SENT:
            holders.append(worker)
    pool.tell(holders, model_jobs.drop, key)
