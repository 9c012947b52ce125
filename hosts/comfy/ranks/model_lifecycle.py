"""Takes a model through one use on ranks: handing it over, loading it, and cleaning up."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher

from ....core.base.errors import CannotSend
from ....core.base.torch_switches import switches
from ....core.comm.devices import machine_of, without_machine
from ....core.parallel.weight_shares import WeightShare
from ....core.workers.worker import Worker
from ..models.stock_checks import check_modules, check_patcher
from . import memory_accounting, model_jobs
from .memory_proxy import memory_held_by_others
from .pool import POOL, poll
from .send_model import Resident

_THIS_MACHINE = ""
"""What `machine_of` returns for the host's own devices."""


def hand_over(patcher: ModelPatcher, devices: Sequence[str], untouched: bool = True) -> None:
    """Prepare a model for ranks on these devices, or raise `CannotSend` if they may not take it.

    The host's own weights leave its card, where an earlier run or `--highvram` put them. With
    `untouched`, the model must also be free of other packs' code.
    """
    if patcher.load_device.type == "cpu" and set(map(without_machine, devices)) != {"cpu"}:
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


def load_on_ranks(
    residents: Sequence[Resident],
    workers: Sequence[Worker],
    memory: float,
    least_memory: float,
    whole: bool = False,
) -> float:
    """Put models' weights on the devices, and return the bytes that the tightest rank has left.

    Each rank wants `memory` bytes for its work, and needs `least_memory`. With `whole`, no weight
    is offloaded.
    """
    keys = [resident.key for resident in residents]
    ranks_per_device = Counter(worker.device for worker in workers)
    processes_per_machine = Counter(machine_of(worker.device) for worker in POOL.workers)
    processes_per_machine[_THIS_MACHINE] += 1  # the host pins memory too
    memory_accounting.limit_pinned_memory(
        memory_accounting.PINNED_BUDGET / processes_per_machine[_THIS_MACHINE]
    )

    free_per_rank = {}
    for wave in _loading_waves(workers):
        jobs = {}
        for worker in wave:
            sharers = ranks_per_device[worker.device]
            options = {
                "memory_required": memory * sharers,
                "minimum_memory_required": least_memory * sharers,
                "force_full_load": whole,
            }
            processes = processes_per_machine[machine_of(worker.device)]
            held = memory_held_by_others(worker)
            jobs[worker] = (model_jobs.load, keys, options, processes, held, switches())
        for worker, free in zip(wave, POOL.call(jobs, poll), strict=True):
            free_per_rank[worker.device] = free / ranks_per_device[worker.device]
    return float(min(free_per_rank.values()))


def _loading_waves(workers: Sequence[Worker]) -> Iterator[list[Worker]]:
    """Yield the groups of ranks that load at the same time.

    Ranks on one card load one after another, so that each sees what the last has taken.
    """
    waiting = list(workers)
    while waiting:
        one_per_card: dict[Worker | str, Worker] = {}
        for worker in waiting:
            is_on_cpu = without_machine(worker.device) == "cpu"
            one_per_card[worker if is_on_cpu else worker.device] = worker
        wave = list(one_per_card.values())
        waiting = [worker for worker in waiting if worker not in wave]
        yield wave


def finish_on_ranks(patcher: ModelPatcher, workers: Sequence[Worker]) -> None:
    """End a use of a model. Its weights stay on the ranks."""
    POOL.tell(workers, model_jobs.clean_up, Resident.of(patcher).key)
    POOL.rest()
    memory_accounting.reclaim_pinned_budget(POOL.workers)


@contextmanager
def loaded_on_ranks(
    patcher: ModelPatcher,
    workers: Sequence[Worker],
    memory: float,
    together: bool,
    dtype: torch.dtype | None = None,
    shares: Sequence[WeightShare | None] = (),
    whole: bool = False,
) -> Iterator[int]:
    """Have a model that was handed over ready on the ranks, and yield its key.

    Each rank keeps `memory` bytes for its work. With `together`, the ranks form a group. With
    `whole`, no weight is offloaded.
    """
    resident = Resident.of(patcher)
    is_pipelined = any(share and share.owners for share in shares)
    groups = [workers] if together else []
    pipelines = [workers] if is_pipelined else []
    try:
        POOL.join(workers, groups, poll, pipelines)
        resident.send(patcher, workers, dtype, shares=shares)
        model_management.load_models_gpu(resident.proxies(patcher, workers), memory_required=memory)
        load_on_ranks([resident], workers, memory, memory, whole)
        yield resident.key
    finally:
        finish_on_ranks(patcher, workers)
