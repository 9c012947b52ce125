"""Measures devices, the links between them and a model's kernels. Each job takes a rank about a second."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from ..attention.kernel import Kernel
from ..attention.ring import kernel_for, ring
from ..attention.sdpa import torchs
from ..base.errors import CannotSend
from ..comm.cards import own_device, pinned, properties, wait_for
from ..comm.devices import machine_of
from ..comm.hardware import Card, Link, Machine, Rates
from ..comm.mesh import Members
from ..parallel.tensor import convrot_group
from .pool import Poll
from .rank import Rank
from .worker import members

_SECONDS = 0.3
_PARCEL = 16 << 20
# An unmeasured machine is taken to have slow cards and a fast link, which speaks for ranks.
_FLOPS_OF_A_MULTIPROCESSOR = 5e11  # about 60% of what a GeForce's reaches in 16 bits
_FLOPS_OF_A_CPU = 2e10
_USUAL_MULTIPROCESSORS = 32
_UPLOAD = 1e10
_FAST_LINK = Link(1e11, 2e-5)


def _torchs(device: torch.device) -> Kernel:
    return torchs(None, 0)


class Sample(NamedTuple):
    """What a model computes with."""

    layer: Any
    """Its largest linear layer, if that can be sent."""
    head_width: int
    kernel: Callable[[torch.device], Kernel] = _torchs
    kernel_name: str = "torch"

    @property
    def name(self) -> str:
        """Samples with one name are equally fast."""
        weight, found = (
            getattr(self.layer, "weight", None),
            f"heads of {self.head_width} by {self.kernel_name}",
        )
        if weight is None:
            return found
        kind = getattr(self.layer, "quant_format", None) or getattr(
            weight, "tensor_type", weight.dtype
        )
        kind = f"{kind} with ConvRot" if convrot_group(weight) > 1 else kind
        return f"{self.layer.in_features} by {self.layer.out_features} in {kind}, and {found}"


def _timed(work: Callable[[], Any], device: torch.device, repeats: int) -> float:
    """The seconds that `work` takes, by the median of some rounds, after one to warm up."""
    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        wait_for(device)
        rounds.append((time.perf_counter() - start) / repeats)
    return sorted(rounds[1:])[2]


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    return _timed(work, device, math.ceil(_SECONDS / 6 / _timed(work, device, 1)))


def flops(rank: Rank, dtype: torch.dtype, threads: int = 0) -> float:
    """`threads` stands in for the rank's own share of the host's."""
    side, usual = 768 if rank.device.type == "cpu" else 4096, torch.get_num_threads()
    matrix = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(
        rank.device, dtype
    )
    torch.set_num_threads(threads or usual)
    seconds = _seconds(lambda: matrix @ matrix, rank.device)
    torch.set_num_threads(usual)
    return 2 * side**3 / seconds


def rates(rank: Rank, dtype: torch.dtype, sample: Sample) -> Rates:
    """A kernel that fails here counts as a plain product. If the fault is real, the run meets it."""
    device, plain, found = rank.device, flops(rank, dtype), Rates()
    rows, tokens, heads = (256, 1024, 2) if device.type == "cpu" else (4096, 8192, 16)
    with torch.random.fork_rng([]), suppress(Exception):
        layer, x = (
            nn.Module.to(sample.layer, device),
            torch.randn(1, rows, sample.layer.in_features).to(device, dtype),
        )
        work = 2 * rows * layer.in_features * layer.out_features
        found = found._replace(linear=work / _seconds(lambda: layer(x), device) / plain)
    with torch.random.fork_rng([]), suppress(Exception):
        q, k, v = qkv = torch.randn(3, 1, tokens, heads, sample.head_width).to(device, dtype)
        kernel, work = sample.kernel(device), 4 * tokens * q.numel()
        own = work / _seconds(lambda: kernel.attend(q, k, v, None), device) / plain
        found = Rates(found.linear, own, 0)
        if fused := kernel.like_torchs and not kernel.needs_order and kernel_for(q, k, v, None):
            halves = [half.contiguous() for half in qkv[1:].chunk(2, 2)]
            found = found._replace(
                ring=work / _seconds(lambda: ring(q, iter(halves), fused), device) / plain
            )
    return found


def upload(rank: Rank) -> float:
    """On a CPU the weights are already where they are used."""
    if rank.device.type == "cpu":
        return 1e15
    with pinned(torch.zeros(4 * _PARCEL, dtype=torch.uint8), rank.device) as parcel:
        return len(parcel) / _timed(
            lambda: parcel.to(rank.device, non_blocking=True), rank.device, 2
        )


def link(rank: Rank, pair: Members) -> Link:
    group = rank.group(pair)

    def swap(size: int, repeats: int) -> float:
        parcel, sizes = torch.zeros(size, dtype=torch.uint8, device=rank.device), [size, size]
        sizes[group.rank] = 0
        return _timed(lambda: group.exchange(parcel, sizes, sizes)(), rank.device, repeats)

    return Link(_PARCEL / swap(_PARCEL, 1), swap(64, 10))


def nominal_flops(device: str, dtype: torch.dtype) -> float:
    """Return a low estimate of a device's operations a second, from its properties alone."""
    if own_device(device).type == "cpu":
        return _FLOPS_OF_A_CPU
    card = None if machine_of(device) else properties(device)
    multiprocessors = getattr(card, "multi_processor_count", _USUAL_MULTIPROCESSORS)
    has_tensor_cores = getattr(card, "major", 7) >= 7 and dtype.itemsize <= 2
    return multiprocessors * _FLOPS_OF_A_MULTIPROCESSOR / (1 if has_tensor_cores else 2)


def nominal_machine(
    devices: Sequence[str], dtype: torch.dtype, memory: Callable[[str], float]
) -> Machine:
    """Return the machine as it can be guessed without starting any process."""
    cards = []
    for device in devices:
        speed = nominal_flops(device, dtype)
        cards.append(Card(device, memory(device), speed, speed, _UPLOAD))
    return Machine(tuple(cards), (_FAST_LINK,) * (len(devices) - 1))


def machine(
    pool: Any,
    poll: Poll,
    devices: Sequence[str],
    dtype: torch.dtype,
    memory: Callable[[str], float],
) -> Machine:
    workers = pool.start(devices, poll)
    pairs = list(pairwise(workers))
    pool.join(workers, pairs, poll)
    together = pool.call(dict.fromkeys(workers, (flops, dtype)), poll)
    alone, uploads = {}, {}
    for device, worker in {worker.device: worker for worker in workers}.items():
        (alone[device],) = pool.call(
            {worker: (flops, dtype, 0 if worker.seat else torch.get_num_threads())}, poll
        )
        (uploads[device],) = pool.call({worker: (upload,)}, poll)
    cards = (
        Card(d, memory(d), alone[d], own, uploads[d])
        for d, own in zip(devices, together, strict=True)
    )
    links = (pool.call(dict.fromkeys(pair, (link, members(pair))), poll)[0] for pair in pairs)
    return Machine(tuple(cards), tuple(links))


def rates_on(
    pool: Any, poll: Poll, devices: Sequence[str], dtype: torch.dtype, sample: Sample
) -> tuple[Rates, ...]:
    """For each entry. Those for one device share its figures."""
    workers = {worker.device: worker for worker in pool.start(devices, poll)}
    pool.make_room(list(workers))
    try:
        found = pool.call(dict.fromkeys(workers.values(), (rates, dtype, sample)), poll)
    except CannotSend:
        if sample.layer is None and sample.kernel is _torchs:
            raise
        return rates_on(pool, poll, devices, dtype, Sample(None, sample.head_width))
    return tuple(dict(zip(workers, found, strict=True))[device] for device in devices)
