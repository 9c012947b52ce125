"""Real ranks, with torch and without ComfyUI."""

import ctypes
import gc
import io
import logging
import os
import signal
import stat
import subprocess
import sys
import threading
import time
import weakref
from contextlib import redirect_stderr
from types import SimpleNamespace

import cloudpickle
import psutil
import pytest
import torch

from blockstride.core.base.errors import RankError
from blockstride.core.workers.peers import Peers
from blockstride.core.workers.pool import Pool
from blockstride.core.workers.worker import members

pytestmark = pytest.mark.linux

cloudpickle.register_pickle_by_value(sys.modules[__name__])
SET_UP = "def set_up(device, settings): pass"


def never():
    pass


@pytest.fixture
def pool(tmp_path, monkeypatch):
    (tmp_path / "plain_rank.py").write_text(SET_UP)
    monkeypatch.syspath_prepend(tmp_path)
    pool = Pool(lambda: ("plain_rank", {}))
    yield pool
    pool.close()


def started(pool, count=2, freeze_seconds=None):
    workers = pool.start(["cpu"] * count, never)
    pool.join(workers, [workers], never)
    pool._freeze_seconds = (
        freeze_seconds or pool._freeze_seconds
    )  # only now, as imports on a busy machine are slow
    return workers


def on_all(pool, workers, *job, poll=never):
    return pool.call(dict.fromkeys(workers, job), poll)


def cancel():
    raise KeyboardInterrupt


@pytest.mark.slow
def test_long_work_and_waiting_for_it_are_no_freeze_but_ranks_that_wait_for_each_other_are(pool):
    def slow(rank, model_group):
        deadline = time.monotonic() + 2.5
        while rank.number and time.monotonic() < deadline:
            torch.ones(1500, 1500) @ torch.ones(1500, 1500)
        compiler = f"import subprocess; subprocess.run(['sleep', '{2.5 * rank.number}'])"
        exec(compile(compiler, os.path.join("torch", "_inductor", "cpp_builder.py"), "exec"))
        return rank.group(model_group).sum(torch.ones(1)).item()

    workers = started(pool, freeze_seconds=1.5)
    assert on_all(pool, workers, slow, members(workers)) == [2, 2]
    time.sleep(2)  # nor is idling
    assert on_all(pool, workers, lambda rank: rank.number) == [0, 1]
    with pytest.raises(
        RankError, match=r"rank \d on cpu failed: it froze, and waited 1.5 s for ranks"
    ):
        on_all(
            pool,
            workers,
            lambda rank, model_group: rank.group(model_group).receive(
                [1], torch.uint8, 1 - rank.number
            ),
            members(workers),
        )


def test_a_job_that_silences_its_errors_is_not_taken_for_frozen(pool):
    def work_quietly(rank):
        deadline = time.monotonic() + 2.5
        with redirect_stderr(io.StringIO()):
            while time.monotonic() < deadline:
                torch.ones(500, 500) @ torch.ones(500, 500)
        return "done"

    workers = started(pool, count=1, freeze_seconds=1.5)
    assert on_all(pool, workers, work_quietly) == ["done"]


@pytest.mark.slow
def test_the_calls_that_are_made_of_nccl_give_the_right_data_on_gloo_which_has_them_too(
    pool, monkeypatch
):
    def as_nccl(rank, model_group):
        group = rank.group(model_group)
        group._nccl, group._mark = True, lambda: None
        own = torch.full(
            (2, rank.number), rank.number, dtype=torch.bfloat16
        )  # the first rank has no rows
        return group._passes_its_test(), group._paired, group.gather(own, [0, 1, 2], 1).tolist()

    monkeypatch.setenv("BLOCKSTRIDE_EXCHANGE", "gloo")
    workers = pool.start(["cpu"] * 3, never)
    pool.join(workers, [workers], never, pipelines=[workers])
    assert on_all(pool, workers, as_nccl, members(workers)) == [(True, True, [[1, 2, 2]] * 2)] * 3


@pytest.mark.slow
def test_a_crash_is_named_and_its_stack_and_other_lines_are_logged_once(pool, caplog):
    def talk(rank):
        print("printed by both, in \x1b[31mred")
        logging.warning("logged by both")
        logging.warning("logged by %d", rank.number)

    caplog.set_level(logging.INFO)
    workers = started(pool)
    on_all(pool, workers, talk)
    with pytest.raises(RankError, match="rank 1 on cpu failed: its process was ended by signal 11"):
        on_all(pool, workers[1:], lambda rank: ctypes.string_at(0))
    said = [message.split(": ", 1) for message in caplog.messages]
    texts = [text for _, text in said]
    assert texts.count("printed by both, in  [31mred") == texts.count("logged by both") == 1
    assert all(
        [f"Blockstride rank {number} on cpu", f"logged by {number}"] in said for number in range(2)
    )
    errors = " ".join(
        record.message for record in caplog.records if record.levelno == logging.ERROR
    )
    assert "Segmentation fault" in errors and "string_at" in errors and "printed" not in errors


@pytest.mark.long
def test_the_heartbeat_survives_collections_that_let_the_main_thread_run():
    script = """
import gc, time
from blockstride.core.workers import heartbeat

class Litter:
    def __init__(self):
        self.itself = self
    def __del__(self):
        time.sleep(0)

def descend(depth):
    Litter(), time.sleep(0)
    return depth and descend(depth - 1)

heartbeat.BEAT_SECONDS, beats = 0, []
gc.set_threshold(5)
heartbeat.start(lambda *beat: beats.append(beat), 60)
while len(beats) < 500:
    descend(300)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_freed_model_is_gone_at_once_and_only_a_cycle_costs_a_collection(in_a_cycle, monkeypatch):
    rank, model, collect, collections = (
        Peers(["cpu"]).rank,
        torch.nn.Linear(1, 1),
        gc.collect,
        [],
    )
    monkeypatch.setattr(gc, "collect", lambda: collections.append(collect()))
    model.patch, weight = model.forward if in_a_cycle else None, weakref.ref(model.weight)
    rank.kept["it"] = SimpleNamespace(modules={"": model})
    del model
    rank.free("it")
    assert (weight(), len(collections)) == (None, in_a_cycle)


@pytest.mark.slow
def test_a_cancel_unwinds_a_paused_job_and_a_failure_after_it_is_not_the_next_runs(pool):
    def pausing(rank, model_group):
        try:
            while True:
                rank.pause(rank.group(model_group).sum(torch.ones(1)))
        finally:
            rank.kept["unwound"] = True

    workers = started(pool)
    with pytest.raises(KeyboardInterrupt):
        pool.call_with_pauses(
            dict.fromkeys(workers, (pausing, members(workers))),
            never,
            None,
            take=lambda values: cancel(),
        )
    assert on_all(pool, workers, lambda rank: rank.kept["unwound"]) == [True, True]
    with pytest.raises(KeyboardInterrupt):
        on_all(pool, workers, lambda rank: time.sleep(0.5) or 1 / 0, poll=cancel)
    fresh = pool.start(["cpu"], never)
    assert fresh[0] not in workers
    assert on_all(pool, fresh, lambda rank: 7) == [7]


def test_a_pools_files_are_private_and_it_never_exceeds_the_operators_limit(pool, monkeypatch):
    monkeypatch.setenv("BLOCKSTRIDE_MAX_RANKS", " 2\r\n")
    pool.start(["cpu", "cpu"])
    assert {stat.S_IMODE(os.stat(folder).st_mode) for folder in pool._folders} == {0o700}
    assert [worker.device for worker in pool.start(["cuda:7"])] == [
        worker.device for worker in pool.workers
    ]


def host(tmp_path, script):
    (tmp_path / "plain_rank.py").write_text(SET_UP)
    start = (
        "import torch; from blockstride.core.workers.pool import Pool; pool = Pool(lambda: "
        "('plain_rank', {}))"
    )
    start += "; ask = lambda *job: pool.call({pool.start(['cpu'])[0]: job}, lambda: None)[0]"
    return [sys.executable, "-c", f"{start}\n{script}"]


@pytest.mark.slow
def test_a_stopped_rank_goes_when_its_host_is_killed(tmp_path):
    script = (
        "print(ask(lambda rank: __import__('os').getpid()), *pool._folders, flush=True); input()"
    )
    with subprocess.Popen(
        host(tmp_path, script), cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        pid, *folders = process.stdout.readline().split()
        rank = psutil.Process(int(pid))
        rank.send_signal(signal.SIGSTOP)
        process.kill()
    deadline = time.monotonic() + 10
    while psutil.pid_exists(rank.pid) and rank.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        threading.Event().wait(0.05)
    assert not any(map(os.path.exists, folders))


@pytest.mark.slow
def test_a_small_or_full_dev_shm_is_survived(tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs mount namespaces")
    script = """
for size in (10, 2**20):
    assert ask(lambda rank, x: x + 1, torch.ones(size)).sum() == 2 * size
pool.close()
with open('/dev/shm/filler', 'wb') as file:
    file.write(bytes(2**20))
assert ask(lambda rank, x: x + 1, torch.ones(10)).sum() == 20
"""
    small = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"',
        "sh",
    ]
    done = subprocess.run(
        [*small, *host(tmp_path, script)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
