"""The doctor's tests of devices and links, which need only torch."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.attention.ring import circulate_kv, find_lse_kernel, ring
from ...core.attention.ulysses import ulysses
from ...core.base.shards import shares
from ...core.comm import cards
from ...core.comm.mesh import Members
from ...core.workers import survey
from ...core.workers.pool import Pool
from ...core.workers.rank import Rank
from ...core.workers.worker import members

# Neither the tokens nor the heads divide evenly among ranks.
_TOKENS = 1001
_HEADS = 5
_HEAD_DIM = 64
_MAX_ERROR = {torch.float32: 1e-4, torch.float16: 5e-3}


def chosen(listed: Sequence[str] | None) -> list[str]:
    """Return the devices of at least two ranks, which share a device if there is only one."""
    gpus = [
        f"cuda:{index}" for index in range(len(cards.gpus()))
    ]  # `parse_devices` names any make so
    missing = sorted(set(listed or ()) - {"cpu", *gpus})
    if missing:
        raise ValueError(f"This machine has no {' or '.join(missing)}.")
    ranks = list(listed or gpus or ["cpu"])
    return ranks * 2 if len(ranks) == 1 else ranks


def devices() -> Iterator[str]:
    """Yield a line for each device, and one for the GPU libraries."""
    yield f"cpu: {cards.memory('cpu') / 2**30:.0f} GB of RAM, threads: {torch.get_num_threads()}"
    for gpu in cards.gpus():
        yield f"{gpu}: {cards.properties(gpu).name}, {cards.memory(gpu) / 2**30:.0f} GB"
    if torch.cuda.is_available():
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        nccl = "absent"
        if torch.distributed.is_nccl_available():
            nccl = ".".join(map(str, torch.cuda.nccl.version()))
        yield f"{toolkit}, NCCL {nccl}"
    elif not cards.gpus():
        yield "torch sees no GPU"


def tested(ranks: Sequence[str]) -> Iterator[str]:
    """Start ranks on these devices, and yield their speeds and the results of the self-test."""
    dtype = torch.float32 if "cpu" in ranks else torch.float16
    with closing(Pool(lambda: (cards.__name__, None))) as pool:
        yield from _speeds(pool, ranks, dtype)
        yield from _self_test(pool, ranks, dtype)


def _never_cancel() -> None:
    """Only Ctrl-C cancels the doctor."""


def _speeds(pool: Pool, ranks: Sequence[str], dtype: torch.dtype) -> Iterator[str]:
    machine = survey.measure_machine(pool, _never_cancel, ranks, dtype, lambda device: 0)
    dtype_name = str(dtype).removeprefix("torch.")
    cards_by_device = {card.device: card for card in machine.cards}
    for device, card in cards_by_device.items():
        upload = "" if device == "cpu" else f", {card.upload / 1e9:.1f} GB/s from RAM"
        yield f"{device}: {card.alone / 1e12:.3g} TFLOPS in {dtype_name}{upload}"
    for (first, second), link in zip(pairwise(ranks), machine.links, strict=True):
        speed = f"{link.bandwidth / 1e9:.1f} GB/s, {link.latency * 1e6:.0f} microseconds"
        yield f"{first} to {second} over {pool.transport([first, second])}: {speed}"


def _self_test(pool: Pool, ranks: Sequence[str], dtype: torch.dtype) -> Iterator[str]:
    workers = pool.start(ranks)
    job = _attention_errors, members(workers), dtype
    errors_by_rank = pool.call(dict.fromkeys(workers, job), _never_cancel)
    for method in errors_by_rank[0]:
        errors = [rank_errors[method] for rank_errors in errors_by_rank]
        verdict = "ok" if all(error < _MAX_ERROR[dtype] for error in errors) else "FAILED"
        yield (
            f"{verdict}: {method} attention on {len(ranks)} ranks differs from one by "
            f"{max(errors):.0e}"
        )


def _attention_errors(rank: Rank, group_members: Members, dtype: torch.dtype) -> dict[str, float]:
    """Return, for each way to share attention, the relative error of this rank's tokens."""
    group = rank.group(group_members)
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(3, 1, _TOKENS, _HEADS, _HEAD_DIM, generator=generator).to(rank.device, dtype)
    counts = list(shares(_TOKENS, group.size))
    q, k, v = qkv.split(counts, 2)[group.rank]
    expected = _attend(*qkv).split(counts, 1)[group.rank].float()
    results = {"Ulysses": ulysses((q, k, v), _attend, group, counts, group.size, None)}
    kernel = find_lse_kernel(q, k, v, None)
    all_have_a_kernel = group.stack(torch.tensor(kernel is not None, device=rank.device)).all()
    if all_have_a_kernel and kernel:
        results["Ring"] = ring(q, circulate_kv(k, v, counts, group), kernel)
    return {
        method: float((result.float() - expected).norm() / expected.norm())
        for method, result in results.items()
    }


def _attend(q: Tensor, k: Tensor, v: Tensor, heads: slice | None = None) -> Tensor:
    """Attend with torch's kernel. All tensors are `[batch, tokens, heads, dim]`."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
