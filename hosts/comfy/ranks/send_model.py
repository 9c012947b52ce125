"""Keeps the ranks' copies of a model the same as the host's."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from uuid import UUID

import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ....core.base.errors import CannotSend
from ....core.parallel.weight_shares import WeightShare
from ....core.patches.contents import GONE, SCALARS, Contents, difference
from ....core.patches.views import ModuleAttributes
from ....core.patches.weights import WeightKey, weights_of
from ....core.workers.jobs import Job
from ....core.workers.pickling import KnownObjects, pack
from ....core.workers.worker import Worker
from ..compat import is_dynamic_vram_handle
from ..models.patches import BYPASS, load_time_object_patches, network_of
from . import model_files, model_jobs
from .fingerprint import (
    Fingerprint,
    ModuleEntry,
    attributes_of,
    attributes_on_rank,
    digests_of,
    is_bookkeeping,
    structure_of,
)
from .memory_proxy import Proxy
from .model_edits import MODEL_EDITS
from .model_jobs import Source
from .pool import POOL, poll

Shares = Mapping[Worker, WeightShare | None]
"""Each rank's share of a model, which is None if it holds all of it."""

_DTYPE_FLAGS = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8_e4m3fn",
    "float8_e5m2": "fp8_e5m2",
    "float8_e8m0fnu": "fp8_e8m0fnu",
}
_COPIED_PATCHER_ATTRIBUTES = (
    "patches",
    "patches_uuid",
    "force_cast_weights",
    "weight_wrapper_patches",
    "hook_mode",
)
_keys = itertools.count()
_residents: "weakref.WeakKeyDictionary[nn.Module, Resident]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _RankCopy:
    """What a rank holds of a model."""

    share: WeightShare | None
    files: list[Hashable] | None
    """The stamps of the files whose pages it shares, if it has read any."""
    fingerprint: Fingerprint | None = None
    """It is None until the rank has been asked."""


class _HostCopy(NamedTuple):
    """What the host holds of a model."""

    files: list[Hashable]
    structure: tuple[ModuleEntry, ...]
    weights: Mapping[WeightKey, Hashable]

    def matches(self, copy: _RankCopy | None, share: WeightShare | None) -> bool:
        """Return whether a rank's copy is known to be this share of the same model."""
        if copy is None or copy.fingerprint is None:
            return False
        return (
            copy.share == share
            and copy.files in (None, self.files)
            and copy.fingerprint.structure == self.structure
            and copy.fingerprint.weights == self.weights
        )


class _PatchVersion(NamedTuple):
    """Compares equal for as long as a rank's patches need not be sent again."""

    patches_uuid: UUID
    force_cast_weights: bool
    may_cast: bool
    hook_mode: object
    injections: list["weakref.ref[Any]"]
    hook_refs: list[object]
    object_patches: list[tuple[str, object]]


class Resident:
    """The host's record of a model that lives on ranks.

    Ranks keep a model for as long as the host keeps its own, and get it again whenever that has
    changed. What a rank holds is noted on its `Worker`, so the note ends with the process.
    """

    def __init__(self) -> None:
        self.key = next(_keys)
        """The ranks know the model by this key."""
        self._copy_note = (self.key, "copy")
        self._patches_note = self.key
        self._proxies: dict[str, Proxy] = {}
        self._digests: Mapping[WeightKey, Hashable] = {}
        self._digests_version: object = None

    @staticmethod
    def of(patcher: ModelPatcher) -> "Resident":
        """Return the record of a patcher's model, which all its clones share."""
        if patcher.model not in _residents:
            resident = Resident()
            _residents[patcher.model] = resident
            finalizer = weakref.finalize(patcher.model, _drop_on_ranks, resident.key)
            finalizer.atexit = False
        return _residents[patcher.model]

    def proxies(self, patcher: ModelPatcher, workers: Sequence[Worker]) -> list[Proxy]:
        """Return what to give `load_models_gpu`, after `send` and before the ranks load."""
        sizes = {worker.device: 0 for worker in workers}
        for worker in workers:
            if not worker.remote_device:
                share = worker.notes[self._copy_note].share
                sizes[worker.device] += int(share.size) if share else patcher.model_size()
        for device, size in sizes.items():
            if device not in self._proxies:
                self._proxies[device] = Proxy(self.key, device)
            proxy = self._proxies[device]
            proxy.size = max(size, proxy.loaded_size())
        return [self._proxies[device] for device in sizes]

    def parts(self, patcher: ModelPatcher) -> KnownObjects:
        """Return the jobs by which a reference to the model, or to a layer, finds a rank's own."""
        jobs: dict[int, Job] = {id(patcher): (model_jobs.get_part, self.key, None)}
        for path, module in patcher.model.named_modules():
            jobs[id(module)] = (model_jobs.get_part, self.key, path)
        return jobs

    def may_have_been_edited(self) -> None:
        """Have the next `send` read all the weights again."""
        self._digests_version = None

    def fingerprint_on(self, worker: Worker) -> Fingerprint:
        """Return the fingerprint of a rank's copy, after `send`."""
        fingerprint: Fingerprint = worker.notes[self._copy_note].fingerprint
        return fingerprint

    def read_early(self, patcher: ModelPatcher, workers: Sequence[Worker]) -> None:
        """Have the local ranks that lack a diffusion model read all of it, and don't wait."""
        new_workers = [
            worker
            for worker in workers
            if not worker.remote_device and self._copy_note not in worker.notes
        ]
        recipe = patcher.cached_patcher_init
        source = Source(recipe, _dtype_flag(patcher.model_dtype(), "unet"), patcher.is_dynamic())
        job: Job = (model_jobs.read, self.key, None, source, {})
        if not new_workers or not recipe:
            return
        if pack(job, (ModelPatcher,)).tensors:  # a job that is not waited for can carry none
            return
        copy = _RankCopy(None, model_files.file_stamps(recipe))
        POOL.tell(new_workers, *job)
        for worker in new_workers:
            worker.notes[self._copy_note] = copy

    def send(
        self,
        patcher: ModelPatcher,
        workers: Sequence[Worker],
        dtype: torch.dtype | None = None,
        model_kind: str = "vae",
        shares: Sequence[WeightShare | None] = (),
        cast: bool = False,
    ) -> None:
        """Give ranks the model as the host now holds it, or each its share, unless they have that.

        The `dtype` is for the `model_kind`, which is `unet` or `vae`, as in ComfyUI's flags. With
        `cast`, inputs will come in another dtype. The host's own copy must be unloaded.
        """
        shares_by_worker = dict(itertools.zip_longest(workers, shares))
        self._send_weights(patcher, shares_by_worker, _dtype_flag(dtype, model_kind))
        if model_kind == "unet":  # its attributes are left to the state sync of its run
            may_cast = cast or patcher.get_model_object("manual_cast_dtype") is not None
        else:
            self._send_attributes(patcher, workers)
            may_cast = cast
        self._send_patches(patcher, workers, may_cast)

    def _send_weights(self, patcher: ModelPatcher, shares: Shares, dtype_flag: str | None) -> None:
        """Have ranks read the model's file, and send the whole model where that is not enough."""
        host_copy = self._describe_host_copy(patcher)
        self._collect_fingerprints(shares)
        stale = self._stale(shares, host_copy)
        if stale:
            sources = _sources_for(patcher, stale, dtype_flag)
            if sources:
                self._read(sources, stale, {}, _RankCopy(None, host_copy.files))
                self._collect_fingerprints(shares)
                stale = self._stale(shares, host_copy)
                self._send_edited_weights(patcher, sources, stale, host_copy)

        stale = self._stale(shares, host_copy)
        if stale:
            attributes = attributes_of(network_of(patcher).module)
            fingerprint = Fingerprint(host_copy.structure, attributes, host_copy.weights)
            with self._replacing_copies(stale, _RankCopy(None, None, fingerprint)):
                self._send_whole_model(patcher, stale)

    def _describe_host_copy(self, patcher: ModelPatcher) -> _HostCopy:
        """Describe the model as it is now.

        Reading all weights takes seconds, so that is done only if they may have changed.
        """
        network = network_of(patcher).module
        files = model_files.file_stamps(patcher.cached_patcher_init)
        structure = structure_of(network)
        is_diffusion_model = hasattr(patcher.model, "diffusion_model")
        version = (MODEL_EDITS.version(is_diffusion_model), structure, files)
        if version != self._digests_version:
            self._digests = digests_of(network)
            self._digests_version = version
        return _HostCopy(files, structure, self._digests)

    def _stale(self, shares: Shares, host_copy: _HostCopy) -> Shares:
        """Return the shares of those ranks whose copy is missing or differs from the host's."""
        return {
            worker: share
            for worker, share in shares.items()
            if not host_copy.matches(worker.notes.get(self._copy_note), share)
        }

    def _collect_fingerprints(self, workers: Iterable[Worker]) -> None:
        """Ask the ranks that have read the file what they found in it."""
        unasked = []
        for worker in workers:
            copy = worker.notes.get(self._copy_note)
            if copy is not None and copy.fingerprint is None:
                unasked.append(worker)
        if not unasked:
            return

        jobs = dict.fromkeys(unasked, (model_jobs.get_fingerprint, self.key))
        for worker, fingerprint in zip(unasked, POOL.call(jobs, poll), strict=True):
            if fingerprint is None:  # the file did not load
                worker.notes[self._copy_note] = None
            else:
                copy = worker.notes[self._copy_note]
                worker.notes[self._copy_note] = replace(copy, fingerprint=fingerprint)

    def _send_edited_weights(
        self,
        patcher: ModelPatcher,
        sources: Mapping[bool, Source],
        stale: Shares,
        host_copy: _HostCopy,
    ) -> None:
        """Have ranks read the file again, with the weights that differ on the host.

        This does nothing unless the file has given each of them the host's structure.
        """
        fingerprints = []
        for worker in stale:
            copy = worker.notes[self._copy_note]
            if copy is None or copy.fingerprint.structure != host_copy.structure:
                return
            fingerprints.append(copy.fingerprint)
        if not fingerprints:
            return

        edited = {}
        for place, weight in weights_of(network_of(patcher).module).items():
            digest = host_copy.weights[place]
            if any(fingerprint.weights.get(place) != digest for fingerprint in fingerprints):
                edited[place] = weight
        after_edits = replace(fingerprints[0], weights=host_copy.weights)
        self._read(sources, stale, edited, _RankCopy(None, host_copy.files, after_edits))

    def _read(
        self,
        sources: Mapping[bool, Source],
        shares: Shares,
        edited: Mapping[WeightKey, Tensor],
        result: _RankCopy,
    ) -> None:
        """Have ranks read the model's file, and note that each then holds its share of `result`."""
        jobs: dict[Worker, Job] = {}
        for is_remote, source in sources.items():
            readers = {
                worker: share
                for worker, share in shares.items()
                if bool(worker.remote_device) == is_remote
            }
            jobs |= self._jobs_by_share(readers, model_jobs.read, source, edited)
        with self._replacing_copies(shares, result):
            _send_jobs(jobs, "its loader")

    def _send_whole_model(self, patcher: ModelPatcher, shares: Shares) -> None:
        """Send a model that has no recipe, or was changed since. The ranks share its weights."""
        settings = _added_settings(patcher)
        patcher_class = None if patcher.is_dynamic() else type(patcher)
        jobs = self._jobs_by_share(shares, model_jobs.adopt, patcher.model, patcher_class, settings)
        with _without_handles_and_code(patcher.model):
            _send_jobs(jobs, "the model itself")

    @contextmanager
    def _replacing_copies(self, shares: Shares, result: _RankCopy) -> Iterator[None]:
        """Note that ranks hold their share of `result`, once the block ends without error."""
        for worker in shares:  # a cancel from here on leaves the rank's model unknown
            worker.notes[self._copy_note] = None
            worker.notes[self._patches_note] = None
            worker.usage.pop(self.key, None)
        yield
        for worker, share in shares.items():
            worker.notes[self._copy_note] = replace(result, share=share)

    def _jobs_by_share(
        self, shares: Shares, function: Callable[..., None], *args: Any
    ) -> dict[Worker, Job]:
        """Return each rank's job. Ranks with the same share get one job, which is pickled once."""
        jobs = {id(share): (function, self.key, share, *args) for share in shares.values()}
        return {worker: jobs[id(share)] for worker, share in shares.items()}

    def _send_attributes(self, patcher: ModelPatcher, workers: Sequence[Worker]) -> None:
        """Send the attributes that are not known to be the same there, so all mutable ones too."""
        on_host = {
            path: ModuleAttributes(module, is_bookkeeping).read()
            for path, module in patcher.model.named_modules()
        }
        jobs = {}
        for worker in workers:
            fingerprint = self.fingerprint_on(worker)
            changes = {}
            for path, attributes in on_host.items():
                change = difference(attributes_on_rank(fingerprint, path, attributes), attributes)
                if change:
                    changes[path] = change
            jobs[worker] = (model_jobs.set_attributes, self.key, changes)
        _send_jobs(jobs, "its layers' settings", self.parts(patcher))

    def _send_patches(
        self, patcher: ModelPatcher, workers: Sequence[Worker], may_cast: bool
    ) -> None:
        """Send the LoRAs and whatever else a rank's own patcher applies, unless ranks have them."""
        object_patches = load_time_object_patches(patcher)
        version = _patch_version(patcher, object_patches, may_cast)
        stale = [worker for worker in workers if worker.notes.get(self._patches_note) != version]
        if not stale:
            return

        attributes = {name: getattr(patcher, name) for name in _COPIED_PATCHER_ATTRIBUTES}
        attributes["object_patches"] = object_patches
        attributes["hook_patches"] = dict(enumerate(patcher.hook_patches.values()))
        attributes["injections"] = {
            key: injections for key, injections in patcher.injections.items() if key == BYPASS
        }
        for worker in stale:  # a cancel from here on leaves the rank's patches unknown
            worker.notes[self._patches_note] = None
        jobs = dict.fromkeys(stale, (model_jobs.set_patches, self.key, attributes, may_cast))
        _send_jobs(jobs, "its weight patches", self.parts(patcher))
        for worker in stale:
            worker.notes[self._patches_note] = version


def _patch_version(
    patcher: ModelPatcher, object_patches: Mapping[str, object], may_cast: bool
) -> _PatchVersion:
    return _PatchVersion(
        patches_uuid=patcher.patches_uuid,
        force_cast_weights=patcher.force_cast_weights,
        may_cast=may_cast,
        hook_mode=patcher.hook_mode,
        injections=[weakref.ref(injection) for injection in patcher.injections.get(BYPASS, ())],
        hook_refs=list(patcher.hook_patches),
        # A patch that can change in place equals nothing, so it is sent each time.
        object_patches=[
            (name, patch if isinstance(patch, SCALARS) else object())
            for name, patch in object_patches.items()
        ],
    )


def _dtype_flag(dtype: torch.dtype | None, model_kind: str) -> str | None:
    """Return the name of ComfyUI's flag that forces this dtype, such as `bf16_unet`."""
    if dtype is None:
        return None
    dtype_name = str(dtype).removeprefix("torch.")
    return f"{_DTYPE_FLAGS[dtype_name]}_{model_kind}"


def _sources_for(
    patcher: ModelPatcher, workers: Iterable[Worker], dtype_flag: str | None
) -> dict[bool, Source]:
    """Return how ranks load the model, by whether they are remote, or nothing if some can't."""
    recipe = patcher.cached_patcher_init
    if not recipe:
        return {}
    sources = {False: Source(recipe, dtype_flag, patcher.is_dynamic())}
    if any(worker.remote_device for worker in workers):
        try:
            portable = model_files.to_portable(recipe, poll)
        except CannotSend:
            return {}
        sources[True] = Source(portable, dtype_flag, patcher.is_dynamic())
    return sources


def _added_settings(patcher: ModelPatcher) -> dict[str, Any]:
    """Return the plain attributes that a loader or a subclass has added to a patcher."""
    stock_attributes = vars(ModelPatcher(nn.Module(), patcher.load_device, patcher.offload_device))
    return {
        name: value
        for name, value in vars(patcher).items()
        if name not in stock_attributes and isinstance(value, bool | int | float | str)
    }


@contextmanager
def _without_handles_and_code(model: nn.Module) -> Iterator[None]:
    """Take off a model's modules what must not travel with it.

    The handles of dynamic VRAM are this process's. Each run sends hooks and methods for itself.
    """
    handles = []
    for module in model.modules():
        state = vars(module)
        for name in list(filter(is_dynamic_vram_handle, state)):
            handles.append((state, name, state.pop(name)))
    views = [ModuleAttributes(module) for module in model.modules()]
    code_by_view = [(view, _hooks_and_methods(view)) for view in views]
    try:
        for view, code in code_by_view:
            view.write(dict.fromkeys(code, GONE))
        yield
    finally:
        for state, name, handle in handles:
            state[name] = handle
        for view, code in code_by_view:
            view.write(code)


def _hooks_and_methods(view: ModuleAttributes) -> Contents:
    """Return a module's hooks, whose keys are no strings, and the methods that are set on it."""
    module_class = type(view.module)
    return {
        key: value
        for key, value in view.read().items()
        if not isinstance(key, str) or (hasattr(module_class, key) and callable(value))
    }


def _send_jobs(jobs: Mapping[Worker, Job], subject: str, known: KnownObjects | None = None) -> None:
    """Run jobs that carry something to the ranks. `subject` names that in an error."""
    try:
        POOL.call(jobs, poll, refused=(ModelPatcher,), known=known, lend=True)
    except CannotSend as error:
        raise CannotSend(f"{subject} can't be sent to ranks ({error})") from error


def _drop_on_ranks(key: int) -> None:
    POOL.tell(list(POOL.workers), model_jobs.drop, key)
