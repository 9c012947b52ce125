"""The ways between real ranks, and what the host sends them only once."""

import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import closing, nullcontext
from types import SimpleNamespace

import cloudpickle
import pytest
import torch

from blockstride.core.attention.ulysses import ulysses
from blockstride.core.base import shards
from blockstride.core.base.errors import RankError
from blockstride.core.comm.channel import Receiver, Sender
from blockstride.core.comm.devices import NO_P2P, SHARED
from blockstride.core.workers.pool import Pool
from blockstride.core.workers.worker import members

pytestmark = pytest.mark.linux

cloudpickle.register_pickle_by_value(sys.modules[__name__])
PLAIN = "blockstride.core.comm.cards", None
# Cards on which NCCL fails with P2P, or in any case. Where it works, gloo does its work.
CARDS = """
import os, torch.distributed as dist
from blockstride.core.comm import cards, group
from blockstride.core.workers import rank

def set_up(device, works):
    def nccl(store, number, size, options):
        if not (works and os.environ.get("NCCL_P2P_DISABLE")):
            raise RuntimeError("unhandled system error")
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        return dist.ProcessGroupGloo(store, number, size, options)

    nccl.Options, dist.ProcessGroupNCCL = dist.ProcessGroupGloo._Options, nccl
    dist.is_nccl_available = lambda: True
    group.local_device = rank.local_device = lambda device: cards.local_device("cpu")
    group.Group._mark = lambda self: None
"""


def never():
    pass


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """They meet in a folder whose name no ANSI code page holds."""
    with pytest.MonkeyPatch.context() as patch, closing(Pool(lambda: PLAIN)) as pool:
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("t") / "Jürgen 李"))
        os.mkdir(tempfile.tempdir)
        workers = pool.start(["cpu"] * 3, never)
        pool.call(
            dict.fromkeys(workers, (lambda rank: delattr(torch.distributed, "FileStore"),)), never
        )
        pool.join(workers, [workers], never)
        assert "李" in pool._folders[-1]
        yield (
            pool,
            lambda *job, **options: pool.call(dict.fromkeys(workers, job), never, **options),
            members(workers),
        )


@pytest.mark.slow
def test_parcels_of_any_size_arrive_whole_and_in_order_while_several_are_under_way(three):
    def parcel(sender, receiver, evaluation):
        generator = torch.Generator().manual_seed(100 * evaluation + 10 * sender + receiver)
        return torch.rand(
            [0, 1, 70_001, 2_500_003][(sender + 2 * receiver + evaluation) % 4], generator=generator
        )

    def trade(rank, model_group):
        group, peers, waits = rank.group(model_group), range(3), []
        for evaluation in range(4):
            sent, due = (
                [parcel(group.rank, to, evaluation) for to in peers],
                [parcel(by, group.rank, evaluation) for by in peers],
            )
            waits.append(
                (
                    group.exchange(torch.cat(sent), [*map(len, sent)], [*map(len, due)]),
                    torch.cat(due),
                )
            )
        return group._channels is not None and all(
            torch.equal(wait(), due) for wait, due in reversed(waits)
        )

    assert three[1](trade, three[2]) == [True] * 3


def test_ulysses_gives_the_same_bits_in_waves_and_sends_the_next_before_it_attends(three):
    def attend(q, k, v, heads=None):
        return torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v))
        ).transpose(1, 2)

    def both(rank, model_group, counts=(9, 5, 7)):
        group, qkv = (
            rank.group(model_group),
            torch.randn(3, 2, 21, 10, 8, generator=torch.Generator().manual_seed(0)),
        )
        own, sent, results = qkv.split(counts, 2)[group.rank], [], []
        for shards._QUERIES_A_WAVE in (1, 1 << 16):
            start = group.sent
            track_block_call = lambda *args: sent.append(group.sent - start) or attend(*args)  # noqa: B023, E731
            results.append(ulysses(list(own), track_block_call, group, counts, 3, None))
        return (
            torch.equal(*results),
            (results[0] - attend(*qkv).split(counts, 1)[group.rank]).abs().max(),
            sent,
        )

    for same, error, (first, _, _, whole) in three[1](both, three[2]):
        assert same
        assert error < 1e-5
        assert whole / 2 < first < whole


def test_an_unchanged_tensor_is_sent_once_and_a_job_may_still_change_it(three):
    def use(rank, text, latent):
        return text.sum().item(), latent.sum().item(), text.zero_().numel(), len(rank.tensor_cache)

    (pool, call, _), sizes, post = three, [], three[0]._outbox.post
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            pool._outbox,
            "post",
            lambda parcels, poll: sizes.append(len(parcels[0].tensors)) or post(parcels),
        )
        for step in range(8):
            text, latent = torch.full((1 << 15,), step % 2.0), torch.full((1 << 14,), float(step))
            text[-1] += step == 6
            replies = call(use, text, latent, again=True)
            assert {one[:2] for one in replies} == {(text.sum().item(), latent.sum().item())}
    assert (sizes, replies[0][3]) == ([2, 2, 1, 1, 1, 1, 2, 1], 3)
    pool.rest()
    assert call(lambda rank: len(rank.tensor_cache)) == [0] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "said"), [(signal.SIGKILL, "ended by signal 9"), (signal.SIGSTOP, "it froze")]
)
def test_a_peer_that_dies_or_freezes_amid_an_exchange_gives_one_error_within_five_seconds(
    fault, said
):
    def trade(rank, model_group):
        wait = rank.group(model_group).exchange(torch.zeros(1 << 24), [1 << 23] * 2, [1 << 23] * 2)
        return os.kill(os.getpid(), fault) if rank.number else wait()

    with closing(Pool(lambda: PLAIN)) as pool:
        pool.join(workers := pool.start(["cpu"] * 2, never), [workers], never)
        pool._freeze_seconds, start = 2, time.monotonic()
        with pytest.raises(RankError, match=f"rank 1 on cpu failed: .*{said}"):
            pool.call(dict.fromkeys(workers, (trade, members(workers))), never)
        assert time.monotonic() - start < 5


@pytest.mark.slow
@pytest.mark.parametrize(("works", "way"), [(True, NO_P2P), (False, SHARED)])
def test_nccl_gets_a_second_try_without_p2p_and_then_shared_memory_takes_over(
    tmp_path, monkeypatch, works, way
):
    (tmp_path / "two_cards.py").write_text(CARDS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    rooms, devices = [], ["cuda:0", "cuda:1"]
    with closing(
        Pool(lambda: ("two_cards", works), lambda some: rooms.append((some, len(pool.workers))))
    ) as pool:
        pool.join(workers := pool.start(devices, never), [workers], never)
        assert pool.transport(devices) == way
        job = (
            lambda rank, model_group: (
                os.getpid(),
                rank.group(model_group).sum(torch.ones(1)).item(),
            ),
            members(workers),
        )
        assert [total for _, total in pool.call(dict.fromkeys(workers, job), never)] == [2, 2]
        assert rooms[:2] == [
            (devices, 0),
            (devices, 2),
        ]  # before the ranks start, and before they form a group
        processes, rooms[:] = [worker.process for worker in workers], []
        pool.join(again := pool.start(devices, never), [again], never)
        assert ([worker.process for worker in again], any(some for some, _ in rooms)) == (
            processes,
            False,
        )


def test_on_a_card_copies_wait_on_a_stream_of_their_own_for_the_kernels_before_them(monkeypatch):
    """The streams are stand-ins, which note what they are told."""
    card, told = torch.device("cuda", 1), []
    stream = SimpleNamespace(wait_event=lambda event: told.append(event))
    module = SimpleNamespace(
        Stream=lambda device: stream, stream=lambda own: nullcontext(told.append(own is stream))
    )
    module.current_stream = lambda device: SimpleNamespace(
        record_event=lambda: f"after the kernels on {device}"
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    with socket.create_server(("127.0.0.1", 0)) as door:
        lines, ring = (
            (socket.create_connection(door.getsockname()), door.accept()[0]),
            torch.zeros(64).byte(),
        )
    data, place = torch.arange(201).byte(), torch.zeros(201).byte()
    waits = Sender(lines[0], ring, card).start(data), Receiver(lines[1], ring, card).start(place)
    for wait in reversed(waits):
        wait()
    assert torch.equal(place, data)
    assert sorted(map(str, told)) == ["True"] * 2 + ["after the kernels on cuda:1"] * 2
