"""A model that lives on ranks, as the host sees it."""

import itertools
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from torch import nn

from ....core.base.errors import CannotSend
from ....core.base.torch_switches import switches
from ....core.comm.devices import machine_of, on_its_machine
from ....core.parallel.weight_shares import Share
from ....core.patches.state import GONE, SCALARS, Attributes, difference
from ....core.patches.weights import Place, weights_of
from ....core.workers.pool import Job
from ....core.workers.wire import Known, pack
from ....core.workers.worker import Worker
from ..models.patches import BYPASS, for_the_patcher, network
from ..models.untouched import check_modules, check_patcher
from ..models.weights import is_handle
from . import model_files, model_jobs, room
from .fingerprint import Fingerprint, attributes_of, digests_of, is_bookkeeping, layers_of, on_ranks
from .memory_proxy import Proxy, held_beside
from .model_jobs import Source
from .pool import POOL, poll
from .touches import TOUCHES

_DTYPE_FLAGS = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_DTYPE_FLAGS |= {f"float8_{kind}": f"fp8_{kind}" for kind in ("e4m3fn", "e5m2", "e8m0fnu")}
_CARRIED = "patches", "patches_uuid", "force_cast_weights", "weight_wrapper_patches", "hook_mode"
_keys = itertools.count()
_residents: "weakref.WeakKeyDictionary[torch.nn.Module, Resident]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Copy:
    """What a rank holds of a model."""

    share: Share | None
    files: list[Hashable] | None
    """The stamps of the files whose pages it shares, if it has read any."""
    outline: Fingerprint | None = None
    """None until the rank has been asked."""


class Resident:
    """Ranks keep a model for as long as the host keeps its own, and get it again whenever that has changed."""

    def __init__(self) -> None:
        self.key = next(_keys)
        self._proxies: dict[str, Proxy] = {}
        self._digests: Mapping[Place, Hashable] = {}
        self._digests_hold_for: Hashable = None

    @staticmethod
    def of(patcher: ModelPatcher) -> "Resident":
        if patcher.model not in _residents:
            resident = _residents[patcher.model] = Resident()
            weakref.finalize(patcher.model, _forget, resident.key).atexit = False
        return _residents[patcher.model]

    def proxies(self, patcher: ModelPatcher, workers: Sequence[Worker]) -> list[Proxy]:
        """What to give `load_models_gpu`, after `send` and before `load`."""
        sizes = dict.fromkeys((worker.device for worker in workers), 0)
        for worker in (worker for worker in workers if not worker.seat):
            share = worker.notes[self.key, "copy"].share
            sizes[worker.device] += int(share.size) if share else patcher.model_size()
        for device, size in sizes.items():
            if device not in self._proxies:
                self._proxies[device] = Proxy(self.key, device)
            self._proxies[device].size = max(size, self._proxies[device].loaded_size())
        return [self._proxies[device] for device in sizes]

    def parts(self, patcher: ModelPatcher) -> Known:
        """Lets what refers to the model, or to a layer of it, refer to the rank's own."""
        modules = {
            id(module): (model_jobs.part, self.key, path)
            for path, module in patcher.model.named_modules()
        }
        return {id(patcher): (model_jobs.part, self.key, None), **modules}

    def may_have_been_edited(self) -> None:
        """Have the next `send` read all the weights again."""
        self._digests_hold_for = None

    def outline_on(self, worker: Worker) -> Fingerprint:
        """Return that of a rank's copy, after `send`."""
        found: Fingerprint = worker.notes[self.key, "copy"].outline
        return found

    def read_early(self, patcher: ModelPatcher, workers: Sequence[Worker]) -> None:
        """Has ranks that know nothing of a diffusion model read all of it, and does not wait."""
        new = [
            worker
            for worker in workers
            if not worker.seat and (self.key, "copy") not in worker.notes
        ]
        recipe = patcher.cached_patcher_init
        source = Source(recipe, _flag(patcher.model_dtype(), "unet"), patcher.is_dynamic())
        job: Job = model_jobs.read, self.key, None, source, {}
        if new and recipe and not pack(job, (ModelPatcher,)).tensors:
            early = _Copy(None, model_files.stamps(recipe))
            POOL.tell(new, *job)
            for worker in new:
                worker.notes[self.key, "copy"] = early

    def send(
        self,
        patcher: ModelPatcher,
        workers: Sequence[Worker],
        dtype: Any = None,
        part: str = "vae",
        shares: Sequence[Share | None] = (),
        cast: bool = False,
    ) -> None:
        """Give ranks the model as the host now holds it, or each its share, unless they have that already.

        A `dtype` is for the `unet` or the `vae`, as in ComfyUI's flags. With `cast`, inputs will come in another dtype.
        The host's own copy must be unloaded. A diffusion model's attributes are left to its run's mirror.
        """
        self._send_weights(
            patcher, dict(itertools.zip_longest(workers, shares)), _flag(dtype, part)
        )
        if part != "unet":
            self._send_attributes(patcher, workers)
        may_cast = cast or (
            part == "unet" and patcher.get_model_object("manual_cast_dtype") is not None
        )
        changes = {name: getattr(patcher, name) for name in _CARRIED}
        changes["object_patches"] = objects = for_the_patcher(patcher)
        changes["hook_patches"] = dict(enumerate(patcher.hook_patches.values()))
        changes["injections"] = {
            key: some for key, some in patcher.injections.items() if key == BYPASS
        }
        injections = [weakref.ref(injection) for injection in patcher.injections.get(BYPASS, ())]
        version: tuple[Any, ...] = (
            patcher.patches_uuid,
            patcher.force_cast_weights,
            may_cast,
            patcher.hook_mode,
        )
        version += injections, list(patcher.hook_patches)
        version += tuple(
            (name, one if isinstance(one, SCALARS) else object()) for name, one in objects.items()
        )
        if stale := [worker for worker in workers if worker.notes.get(self.key) != version]:
            for worker in stale:  # a cancel from here on leaves the rank's patches unknown
                worker.notes[self.key] = None
            jobs = dict.fromkeys(stale, (model_jobs.patch, self.key, changes, may_cast))
            _give(jobs, "its weight patches", self.parts(patcher))
            for worker in stale:
                worker.notes[self.key] = version

    def _send_weights(
        self, patcher: ModelPatcher, shares: Mapping[Worker, Share | None], flag: str | None
    ) -> None:
        """Ranks read the file, and are sent whatever the host holds otherwise: some weights, or the whole model."""
        model = network(patcher)[0]
        files = model_files.stamps(patcher.cached_patcher_init)
        layers = layers_of(model)
        weights = self._current_digests(
            model, hasattr(patcher.model, "diffusion_model"), (layers, files)
        )

        def is_current(worker: Worker) -> bool:
            copy = worker.notes.get((self.key, "copy"))
            if copy is None or copy.share != shares[worker] or copy.files not in (None, files):
                return False
            return copy.outline is not None and (copy.outline.layers, copy.outline.weights) == (
                layers,
                weights,
            )

        def stale() -> dict[Worker, Share | None]:
            return {worker: share for worker, share in shares.items() if not is_current(worker)}

        self._ask_for_outlines(shares)
        if stale() and (recipes := _recipes(patcher, stale())):
            sources = {
                remote: Source(recipe, flag, patcher.is_dynamic())
                for remote, recipe in recipes.items()
            }
            self._read(stale(), sources, {}, _Copy(None, files))
            self._ask_for_outlines(shares)
            copies = [worker.notes[self.key, "copy"] for worker in stale()]
            outlines = [copy.outline for copy in copies if copy and copy.outline.layers == layers]
            if outlines and len(outlines) == len(copies):
                edited = {
                    place: weight
                    for place, weight in weights_of(model).items()
                    if any(theirs.weights.get(place) != weights[place] for theirs in outlines)
                }
                self._read(
                    stale(),
                    sources,
                    edited,
                    _Copy(None, files, replace(outlines[0], weights=weights)),
                )
        if lacking := stale():
            with self._replacing(
                lacking, _Copy(None, None, Fingerprint(layers, attributes_of(model), weights))
            ):
                self._send_whole(patcher, lacking)

    def _current_digests(
        self, model: nn.Module, is_diffusion_model: bool, facts: Any
    ) -> Mapping[Place, Hashable]:
        """Reading every weight takes seconds, so it is done only if something could have changed them."""
        circumstances = TOUCHES.mark(is_diffusion_model), facts
        if circumstances != self._digests_hold_for:
            self._digests = digests_of(model)
            self._digests_hold_for = circumstances
        return self._digests

    def _ask_for_outlines(self, workers: Iterable[Worker]) -> None:
        copies = {worker: worker.notes.get((self.key, "copy")) for worker in workers}
        unknown = [worker for worker, copy in copies.items() if copy and copy.outline is None]
        outlines = (
            POOL.call(dict.fromkeys(unknown, (model_jobs.outline_of, self.key)), poll)
            if unknown
            else []
        )
        for worker, found in zip(unknown, outlines, strict=True):
            worker.notes[self.key, "copy"] = found and replace(
                worker.notes[self.key, "copy"], outline=found
            )

    def _read(
        self,
        shares: Mapping[Worker, Share | None],
        sources: Mapping[bool, Source],
        edited: Any,
        copy: _Copy,
    ) -> None:
        jobs: dict[Worker, Job] = {}
        for remote, source in sources.items():
            some = {
                worker: share for worker, share in shares.items() if bool(worker.seat) == remote
            }
            jobs |= self._jobs(some, model_jobs.read, source, edited)
        with self._replacing(shares, copy):
            _give(jobs, "its loader")

    @contextmanager
    def _replacing(self, shares: Mapping[Worker, Share | None], copy: _Copy) -> Iterator[None]:
        for worker in shares:  # a cancel from here on leaves the rank's model unknown
            worker.notes[self.key, "copy"] = worker.notes[self.key] = None
            worker.usage.pop(self.key, None)
        yield
        for worker, share in shares.items():
            worker.notes[self.key, "copy"] = replace(copy, share=share)

    def _send_attributes(self, patcher: ModelPatcher, workers: Sequence[Worker]) -> None:
        """Send all that is not known to be the same there, which includes whatever can be changed in place."""
        own = {
            path: Attributes(module, is_bookkeeping).read()
            for path, module in patcher.model.named_modules()
        }
        jobs = {}
        for worker in workers:
            theirs = self.outline_on(worker)
            changes = {
                path: difference(on_ranks(theirs, path, own[path]), own[path]) for path in own
            }
            jobs[worker] = (
                model_jobs.set_attributes,
                self.key,
                {path: new for path, new in changes.items() if new},
            )
        _give(jobs, "its layers' settings", self.parts(patcher))

    def _jobs(
        self, shares: Mapping[Worker, Share | None], function: Any, *args: Any
    ) -> dict[Worker, Job]:
        """Ranks with one share get one job, which is pickled once."""
        jobs = {id(share): (function, self.key, share, *args) for share in shares.values()}
        return {worker: jobs[id(share)] for worker, share in shares.items()}

    def _send_whole(self, patcher: ModelPatcher, shares: Mapping[Worker, Share | None]) -> None:
        """For a loader that left no recipe, or a model that was changed since. The ranks share its weights."""
        usual = vars(ModelPatcher(torch.nn.Module(), patcher.load_device, patcher.offload_device))
        settings = {
            k: v
            for k, v in vars(patcher).items()
            if k not in usual and isinstance(v, bool | int | float | str)
        }
        states = [vars(module) for module in patcher.model.modules()]
        handles = [
            (state, name, state.pop(name))
            for state in states
            for name in list(state)
            if is_handle(name)
        ]
        views = [(view, view.read()) for view in map(Attributes, patcher.model.modules())]
        code = [
            (
                view,
                {
                    key: one
                    for key, one in own.items()
                    if not isinstance(key, str)
                    or (hasattr(type(view.module), key) and callable(one))
                },
            )
            for view, own in views
        ]
        try:
            for view, own in code:  # each run sends these for itself
                view.write(dict.fromkeys(own, GONE))
            kind = None if patcher.is_dynamic() else type(patcher)
            _give(
                self._jobs(shares, model_jobs.adopt, patcher.model, kind, settings),
                "the model itself",
            )
        finally:
            for state, name, value in handles:
                state[name] = value
            for view, own in code:
                view.write(own)


def _flag(dtype: Any, part: str) -> str | None:
    return f"{_DTYPE_FLAGS[str(dtype).removeprefix('torch.')]}_{part}" if dtype else None


def _recipes(patcher: ModelPatcher, workers: Iterable[Worker]) -> dict[bool, Any]:
    """How ranks here, and those on other machines, can load the model themselves. Empty if some can't."""
    recipes = {False: patcher.cached_patcher_init} if patcher.cached_patcher_init else {}
    if recipes and any(worker.seat for worker in workers):
        try:
            recipes[True] = model_files.by_name(recipes[False], poll)
        except CannotSend:
            return {}
    return recipes


def _give(jobs: Mapping[Worker, Job], what: str, known: Known | None = None) -> None:
    try:
        POOL.call(jobs, poll, refused=(ModelPatcher,), known=known, lend=True)
    except CannotSend as error:
        raise CannotSend(f"{what} can't be sent to ranks ({error})") from error


def load(
    residents: Sequence[Resident],
    workers: Sequence[Worker],
    memory: float,
    least_memory: float,
    whole: bool = False,
) -> float:
    """Puts the weights on the devices, and returns the bytes that the tightest rank has left."""
    sharing, keys = (
        Counter(worker.device for worker in workers),
        [resident.key for resident in residents],
    )
    pinners = Counter(
        ["", *(machine_of(worker.device) for worker in POOL.workers)]
    )  # the host is one
    room.pin_at_most(room.PINNED_BUDGET / pinners[""])
    waiting, free = list(workers), {}
    while waiting:  # ranks on one card load in turn, so that each sees what the last has taken
        evaluation = list(
            {w if on_its_machine(w.device) == "cpu" else w.device: w for w in waiting}.values()
        )
        waiting = [worker for worker in waiting if worker not in evaluation]
        jobs = {}
        for worker in evaluation:
            count, machine = sharing[worker.device], machine_of(worker.device)
            wanted = {
                "memory_required": memory * count,
                "minimum_memory_required": least_memory * count,
            }
            wanted["force_full_load"] = whole
            jobs[worker] = (
                model_jobs.load,
                keys,
                wanted,
                pinners[machine],
                held_beside(worker),
                switches(),
            )
        for worker, left in zip(evaluation, POOL.call(jobs, poll), strict=True):
            free[worker.device] = left / sharing[worker.device]
    return float(min(free.values()))


def _forget(key: int) -> None:
    POOL.tell(list(POOL.workers), model_jobs.drop, key)


def hand_over(patcher: ModelPatcher, devices: Sequence[str], untouched: bool = True) -> None:
    """Raises `CannotSend` unless ranks on these devices may take the model over, `untouched` by other packs' code.

    The host's own weights leave its card, where an earlier run or `--highvram` put them.
    """
    if patcher.load_device.type == "cpu" and set(map(on_its_machine, devices)) != {"cpu"}:
        raise CannotSend("it is assigned to the CPU")
    if untouched:
        check_patcher(patcher)
    if any(loaded and loaded.model is patcher.model for loaded in model_management.loaded_models()):
        Resident.of(patcher).may_have_been_edited()  # by any patch that has run on it here
    model_management.unload_model_and_clones(
        patcher, unload_additional_models=False, all_devices=True
    )
    if patcher.offload_device.type != "cpu":
        patcher.model.to("cpu")
        patcher.model.device = torch.device("cpu")
        model_management.soft_empty_cache()
    if untouched:
        check_modules(patcher.model)  # only now, since unloading undoes the patches of other clones


def finish(patcher: ModelPatcher, workers: Sequence[Worker]) -> None:
    POOL.tell(workers, model_jobs.tidy, Resident.of(patcher).key)
    POOL.rest()
    room.take_pins_back(POOL.workers)


@contextmanager
def residing(
    patcher: ModelPatcher, workers: Sequence[Worker], memory: float, together: bool, dtype: Any = None,
    shares: Sequence[Share | None] = (), whole: bool = False,
) -> Iterator[int]:  # fmt: skip
    """Has a model that was handed over ready on the ranks, with `memory` for its work, and gives its key.

    With `whole`, none of it is offloaded.
    """
    resident = Resident.of(patcher)
    try:
        POOL.join(
            workers,
            [workers] * together,
            poll,
            [workers] * any(share and share.owners for share in shares),
        )
        resident.send(patcher, workers, dtype, shares=shares)
        model_management.load_models_gpu(resident.proxies(patcher, workers), memory_required=memory)
        load([resident], workers, memory, memory, whole)
        yield resident.key
    finally:
        finish(patcher, workers)
