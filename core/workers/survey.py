"""Measures devices, the links between them and a model's kernels, for the planner.

Each job takes a rank about a second. The `nominal_` functions guess instead, and start no process.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..attention.kernel import Kernel
from ..attention.ring import find_lse_kernel, ring
from ..attention.sdpa import make_torch_kernel
from ..base.errors import CannotSend
from ..base.quantization import quantization_format
from ..comm.cards import local_device, pinned, properties, synchronize
from ..comm.devices import machine_of
from ..comm.hardware import Card, Link, Machine, Rates
from ..comm.mesh import Members
from ..parallel.tensor_slices import convrot_group
from .jobs import Poll
from .peers import Peers
from .pool import Pool
from .rank import Rank
from .worker import members

_SECONDS_PER_MEASUREMENT = 0.3
_ROUNDS = 6  # the first only warms up
_BANDWIDTH_BYTES = 16 << 20
_LATENCY_BYTES = 64
_UPLOAD_BYTES = 64 << 20
_INSTANT_UPLOAD = 1e15

# An unmeasured machine is taken to have slow cards and a fast link, which speaks for ranks.
_FLOPS_OF_A_MULTIPROCESSOR = 5e11  # about 60% of what a GeForce's reaches in 16 bits
_FLOPS_OF_A_CPU = 2e10
_USUAL_MULTIPROCESSORS = 32
_FIRST_MAJOR_WITH_TENSOR_CORES = 7
_NOMINAL_UPLOAD = 1e10
_NOMINAL_LINK = Link(bandwidth=1e11, latency=2e-5)


class _ProblemSizes(NamedTuple):
    """How large the measured operations are."""

    matrix_side: int
    linear_tokens: int
    attention_tokens: int
    heads: int


_CPU_SIZES = _ProblemSizes(matrix_side=768, linear_tokens=256, attention_tokens=1024, heads=2)
_GPU_SIZES = _ProblemSizes(matrix_side=4096, linear_tokens=4096, attention_tokens=8192, heads=16)


def _default_kernel(device: torch.device) -> Kernel:
    return make_torch_kernel(None, 0)


class Sample(NamedTuple):
    """The kernels that a model computes with, in a form that ranks can time."""

    layer: Any
    """The model's largest linear layer, of whatever class, or None if that can't be sent."""
    head_width: int
    kernel: Callable[[torch.device], Kernel] = _default_kernel
    """Returns the model's attention kernel on a device."""
    kernel_name: str = "torch"

    @property
    def name(self) -> str:
        """The key under which its rates are stored. Samples with one name are equally fast."""
        attention = f"heads of {self.head_width} by {self.kernel_name}"
        weight = getattr(self.layer, "weight", None)
        if weight is None:
            return attention
        # GGUF's weights have a `tensor_type`.
        precision = quantization_format(self.layer) or getattr(weight, "tensor_type", weight.dtype)
        if convrot_group(weight) > 1:
            precision = f"{precision} with ConvRot"
        shape = f"{self.layer.in_features} by {self.layer.out_features}"
        return f"{shape} in {precision}, and {attention}"


# On the host


def nominal_flops(device: str, dtype: torch.dtype) -> float:
    """Return a low estimate of a device's operations a second, from its properties alone."""
    if local_device(device).type == "cpu":
        return _FLOPS_OF_A_CPU
    card = None if machine_of(device) else properties(device)
    multiprocessors = getattr(card, "multi_processor_count", _USUAL_MULTIPROCESSORS)
    major = getattr(card, "major", _FIRST_MAJOR_WITH_TENSOR_CORES)
    flops = multiprocessors * _FLOPS_OF_A_MULTIPROCESSOR
    uses_tensor_cores = major >= _FIRST_MAJOR_WITH_TENSOR_CORES and dtype.itemsize <= 2
    return flops if uses_tensor_cores else flops / 2


def nominal_machine(
    devices: Sequence[str], dtype: torch.dtype, memory: Callable[[str], float]
) -> Machine:
    """Return the machine as it can be guessed without starting any process."""
    cards = []
    for device in devices:
        flops = nominal_flops(device, dtype)
        card = Card(device, memory(device), alone=flops, together=flops, upload=_NOMINAL_UPLOAD)
        cards.append(card)
    return Machine(tuple(cards), (_NOMINAL_LINK,) * (len(devices) - 1))


def measure_machine(
    pool: Pool | Peers,
    poll: Poll,
    devices: Sequence[str],
    dtype: torch.dtype,
    memory: Callable[[str], float],
) -> Machine:
    """Start ranks on these devices, and measure each device and the link from each to the next."""
    workers = pool.start(devices, poll)
    pairs = list(pairwise(workers))
    pool.join(workers, pairs, poll)

    flops_together = pool.call(dict.fromkeys(workers, (_measure_flops, dtype)), poll)
    flops_alone = {}
    uploads = {}
    worker_by_device = {worker.device: worker for worker in workers}
    for device, worker in worker_by_device.items():
        threads = 0 if worker.remote_device else torch.get_num_threads()
        (flops_alone[device],) = pool.call({worker: (_measure_flops, dtype, threads)}, poll)
        (uploads[device],) = pool.call({worker: (_measure_upload,)}, poll)
    cards = tuple(
        Card(device, memory(device), flops_alone[device], together, uploads[device])
        for device, together in zip(devices, flops_together, strict=True)
    )

    links = []
    for pair in pairs:
        link, _ = pool.call(dict.fromkeys(pair, (_measure_link, members(pair))), poll)
        links.append(link)
    return Machine(cards, tuple(links))


def measure_rates(
    pool: Pool | Peers, poll: Poll, devices: Sequence[str], dtype: torch.dtype, sample: Sample
) -> tuple[Rates, ...]:
    """Return the rates of a model's kernels for each entry. Those for one device share figures.

    If the sample can't be sent, torch's attention is measured in its place.
    """
    worker_by_device = {worker.device: worker for worker in pool.start(devices, poll)}
    pool.make_room(list(worker_by_device))
    job = (_measure_kernels, dtype, sample)
    try:
        rates = pool.call(dict.fromkeys(worker_by_device.values(), job), poll)
    except CannotSend:
        if sample.layer is None and sample.kernel is _default_kernel:
            raise
        return measure_rates(pool, poll, devices, dtype, Sample(None, sample.head_width))
    rates_by_device = dict(zip(worker_by_device, rates, strict=True))
    return tuple(rates_by_device[device] for device in devices)


# On a rank


def _measure_flops(rank: Rank, dtype: torch.dtype, threads: int = 0) -> float:
    """Return a matmul's operations a second, with so many CPU threads or else the rank's own."""
    side = _sizes_for(rank.device).matrix_side
    usual_threads = torch.get_num_threads()
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(side, side, generator=generator).to(rank.device, dtype)
    torch.set_num_threads(threads or usual_threads)
    seconds = _time_with_enough_repeats(lambda: matrix @ matrix, rank.device)
    torch.set_num_threads(usual_threads)
    return 2 * side**3 / seconds


def _measure_kernels(rank: Rank, dtype: torch.dtype, sample: Sample) -> Rates:
    """Return the rates of a model's kernels.

    A kernel that fails here counts as a plain matmul. If the fault is real, the run meets it.
    """
    device = rank.device
    sizes = _sizes_for(device)
    matmul_flops = _measure_flops(rank, dtype)
    rates = Rates()

    with torch.random.fork_rng([]), suppress(Exception):
        linear_flops = _measure_linear(sample.layer, sizes.linear_tokens, device, dtype)
        rates = rates._replace(linear=linear_flops / matmul_flops)

    with torch.random.fork_rng([]), suppress(Exception):
        # [q/k/v, batch, tokens, heads, dim]
        qkv = torch.randn(3, 1, sizes.attention_tokens, sizes.heads, sample.head_width)
        qkv = qkv.to(device, dtype)
        kernel = sample.kernel(device)
        rates = rates._replace(attention=_measure_attention(kernel, qkv) / matmul_flops, ring=0)
        ring_flops = _measure_ring_attention(kernel, qkv)
        if ring_flops is not None:
            rates = rates._replace(ring=ring_flops / matmul_flops)
    return rates


def _measure_linear(layer: Any, tokens: int, device: torch.device, dtype: torch.dtype) -> float:
    """Return a linear layer's operations a second."""
    layer = nn.Module.to(layer, device)  # its class may override `to`
    inputs = torch.randn(1, tokens, layer.in_features).to(device, dtype)
    operations: int = 2 * tokens * layer.in_features * layer.out_features
    return operations / _time_with_enough_repeats(lambda: layer(inputs), device)


def _measure_attention(kernel: Kernel, qkv: Tensor) -> float:
    """Return an attention kernel's operations a second."""
    q, k, v = qkv
    seconds = _time_with_enough_repeats(lambda: kernel.attend(q, k, v, None), qkv.device)
    return _attention_operations(q) / seconds


def _measure_ring_attention(kernel: Kernel, qkv: Tensor) -> float | None:
    """Return the operations a second of a ring of two, or None if the kernel allows no ring."""
    if not kernel.matches_torch or kernel.needs_order:
        return None
    q, k, v = qkv
    fused_kernel = find_lse_kernel(q, k, v, None)
    if not fused_kernel:
        return None
    kv_shards = [shard.contiguous() for shard in qkv[1:].chunk(2, dim=2)]
    seconds = _time_with_enough_repeats(lambda: ring(q, iter(kv_shards), fused_kernel), qkv.device)
    return _attention_operations(q) / seconds


def _attention_operations(q: Tensor) -> int:
    """Return the operations of self-attention for queries `[batch, tokens, heads, dim]`."""
    tokens = q.shape[1]
    return 4 * tokens * q.numel()


def _measure_upload(rank: Rank) -> float:
    """Return the bytes a second from RAM to the card. On a CPU the weights are already there."""
    device = rank.device
    if device.type == "cpu":
        return _INSTANT_UPLOAD
    with pinned(torch.zeros(_UPLOAD_BYTES, dtype=torch.uint8), device) as data:
        return len(data) / _time(lambda: data.to(device, non_blocking=True), device, repeats=2)


def _measure_link(rank: Rank, pair: Members) -> Link:
    """Return the bandwidth and the latency between two ranks, which must both run this."""
    group = rank.group(pair)

    def time_swap(size: int, repeats: int) -> float:
        data = torch.zeros(size, dtype=torch.uint8, device=rank.device)
        sizes = [size, size]
        sizes[group.rank] = 0
        return _time(lambda: group.exchange(data, sizes, sizes)(), rank.device, repeats)

    bandwidth = _BANDWIDTH_BYTES / time_swap(_BANDWIDTH_BYTES, repeats=1)
    latency = time_swap(_LATENCY_BYTES, repeats=10)
    return Link(bandwidth, latency)


def _sizes_for(device: torch.device) -> _ProblemSizes:
    return _CPU_SIZES if device.type == "cpu" else _GPU_SIZES


def _time(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """Return the seconds that `work` takes, as the median of some rounds of so many repeats."""
    seconds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        synchronize(device)
        seconds.append((time.perf_counter() - start) / repeats)
    return statistics.median(seconds[1:])


def _time_with_enough_repeats(work: Callable[[], object], device: torch.device) -> float:
    """Return the seconds that `work` takes, repeating it to fill the time of a measurement."""
    estimate = _time(work, device, repeats=1)
    return _time(work, device, math.ceil(_SECONDS_PER_MEASUREMENT / _ROUNDS / estimate))
