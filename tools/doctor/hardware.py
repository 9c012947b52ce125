"""The tests that need only torch."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.attention.ring import going_round, kernel_for, ring
from ...core.attention.ulysses import ulysses
from ...core.base.shards import shares
from ...core.comm import cards
from ...core.comm.mesh import Members
from ...core.workers import survey
from ...core.workers.pool import Pool
from ...core.workers.rank import Rank
from ...core.workers.worker import members

_TOKENS, _HEADS, _DIM = 1001, 5, 64  # neither divides evenly
_ROUNDING = {torch.float32: 1e-4, torch.float16: 5e-3}


def chosen(listed: Sequence[str] | None) -> list[str]:
    """At least two ranks, which share a device if there is only one."""
    numbered = [
        f"cuda:{at}" for at in range(len(cards.gpus()))
    ]  # as `parse_devices` names any make
    if missing := sorted(set(listed or ()) - {"cpu", *numbered}):
        raise ValueError(f"This machine has no {' or '.join(missing)}.")
    found = list(listed or numbered or ["cpu"])
    return found * 2 if len(found) == 1 else found


def devices() -> Iterator[str]:
    yield f"cpu: {cards.memory('cpu') / 2**30:.0f} GB of RAM, threads: {torch.get_num_threads()}"
    yield from (
        f"{gpu}: {cards.properties(gpu).name}, {cards.memory(gpu) / 2**30:.0f} GB"
        for gpu in cards.gpus()
    )
    if torch.cuda.is_available():
        nccl = (
            ".".join(map(str, torch.cuda.nccl.version()))
            if torch.distributed.is_nccl_available()
            else "absent"
        )
        yield f"{f'ROCm {torch.version.hip}' if torch.version.hip else f'CUDA {torch.version.cuda}'}, NCCL {nccl}"
    elif not cards.gpus():
        yield "torch sees no GPU"


def _attend(q: Tensor, k: Tensor, v: Tensor, heads: slice | None = None) -> Tensor:
    return F.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    ).transpose(1, 2)


def _errors(rank: Rank, model_group: Members, dtype: torch.dtype) -> dict[str, float]:
    """Of this rank's rows of a shared attention, against the whole one."""
    group, noise = rank.group(model_group), torch.Generator().manual_seed(0)
    whole = torch.randn(3, 1, _TOKENS, _HEADS, _DIM, generator=noise).to(rank.device, dtype)
    counts = list(shares(_TOKENS, group.size))
    (q, k, v), plain = (
        whole.split(counts, 2)[group.rank],
        _attend(*whole).split(counts, 1)[group.rank].float(),
    )
    results = {"Ulysses": ulysses((q, k, v), _attend, group, counts, group.size, None)}
    kernel = kernel_for(q, k, v, None)
    if group.stack(torch.tensor(kernel is not None, device=rank.device)).all() and kernel:
        results["Ring"] = ring(q, going_round(k, v, counts, group), kernel)
    return {
        name: float((one.float() - plain).norm() / plain.norm()) for name, one in results.items()
    }


def tested(ranks: Sequence[str]) -> Iterator[str]:
    pool, dtype = (
        Pool(lambda: (cards.__name__, None)),
        torch.float32 if "cpu" in ranks else torch.float16,
    )
    try:
        machine = survey.machine(pool, lambda: None, ranks, dtype, lambda device: 0)
        for card in {card.device: card for card in machine.cards}.values():
            upload = "" if card.device == "cpu" else f", {card.upload / 1e9:.1f} GB/s from RAM"
            yield f"{card.device}: {card.alone / 1e12:.3g} TFLOPS in {str(dtype).removeprefix('torch.')}{upload}"
        for pair, link in zip(pairwise(ranks), machine.links, strict=True):
            speed = f"{link.bandwidth / 1e9:.1f} GB/s, {link.latency * 1e6:.0f} microseconds"
            yield f"{pair[0]} to {pair[1]} over {pool.transport(pair)}: {speed}"
        workers = pool.start(ranks)
        found = pool.call(dict.fromkeys(workers, (_errors, members(workers), dtype)), lambda: None)
        for name in found[0]:
            errors = [one[name] for one in found]
            verdict = "ok" if all(error < _ROUNDING[dtype] for error in errors) else "FAILED"
            yield f"{verdict}: {name} attention on {len(ranks)} ranks differs from one by {max(errors):.0e}"
    finally:
        pool.close()
