"""A run under the smallest possible host, in this process and on real ranks."""

import os
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import MethodType

import pytest
import torch

from blockstride.core.base.errors import CannotSend, RankError, ReplanRequired, SpecMismatch
from blockstride.core.base.model_call import CallLabel
from blockstride.core.base.notices import codes_of
from blockstride.core.comm import cards
from blockstride.core.comm.layout import Layout
from blockstride.core.comm.parallel_config import ParallelConfig
from blockstride.core.models.spec import Part
from blockstride.core.optimizations.block_cache.optimization import BlockCache
from blockstride.core.optimizations.block_cache.settings import DBCacheSettings
from blockstride.core.policy.fallback import (
    MAX_ATTEMPTS,
    Attempt,
    Failure,
    Fallback,
    Remedy,
    choose_fallback,
)
from blockstride.core.runtime.host import HostCall
from blockstride.core.runtime.optimization import PARALLEL, OptimizationConfig
from blockstride.core.session.run import Run
from blockstride.core.workers.pool import Pool
from blockstride.dev import ROOT
from blockstride.testbed import plain

CPU = torch.device("cpu")
CASE = plain.Case(torch.float32, depth=4, grid=(2, 5, 6))
BLOCK_CALLS = CASE.depth * CASE.steps
ROUNDING = 1e-5
ARCHITECTURE = ROOT / "docs/architecture.md"


@pytest.fixture(scope="module")
def pool():
    with closing(Pool(lambda: (cards.__name__, None))) as pool:
        yield pool


def sample(pool, *configs, spec=None, **degrees):
    """Return the last output, and the reports by name. With degrees, it runs on two ranks."""
    workload = plain.PlainWorkload(CASE, CPU)
    workload.spec = spec or workload.spec
    parallel_config = ParallelConfig(("cpu", "cpu"), **degrees) if degrees else None
    with closing(Run(plain.PlainHost(workload, pool), configs, parallel_config)) as run:
        with torch.inference_mode():
            for sigma in workload.setup.sigmas[:-1]:
                (output,) = run.call([HostCall((sigma, True), CallLabel(sigma))])
        names = [PARALLEL, *(config.kind.name for config in configs)]
        return output, {name: run.summary(name) for name in names}


def plain_output():
    output, _ = sample(None)
    return output


def distance(output, expected):
    return (output - expected).abs().max()


def documented_optimization():
    """Return the example's class, as if its file were in `core/optimizations/`."""
    source = ARCHITECTURE.read_text("utf-8").split("```py\n")[1].split("```")[0]
    # Ranks can't import it, and what belongs to `__main__` is sent to them by value.
    namespace = {"__name__": "__main__", "__package__": "blockstride.core.optimizations"}
    exec(source, namespace)
    return namespace["SkipBlock"]


@pytest.mark.long(unless=["{}", "{'ulysses': 2}", "{'tensor': 2}"])
@pytest.mark.parametrize("degrees", [{}, {"ulysses": 2}, {"tensor": 2}, {"pipeline": 2}], ids=str)
def test_the_documented_optimization_works_here_and_on_ranks_with_no_code_in_the_host(
    pool, degrees
):
    adapter = plain.PlainAdapter(CASE, None, CPU)
    del adapter.model.blocks[2]
    last_call = adapter.local_work((0.25, True))

    output, reports = sample(pool, OptimizationConfig(documented_optimization(), 2), **degrees)

    assert distance(output, last_call.function(*last_call.args)) < ROUNDING
    assert distance(output, plain_output()) > 0.01
    assert reports["skip_block"].summary == "skipped block 2 in 4 calls"
    assert codes_of(reports["skip_block"].notices) == ["block_left_out"]
    assert len(reports[PARALLEL].figures["devices"]) == (2 if degrees else 0)


def test_an_optimization_that_declines_says_why_and_changes_nothing():
    output, reports = sample(None, OptimizationConfig(documented_optimization(), 9))
    assert torch.equal(output, plain_output())
    assert reports["skip_block"] == ("not used", ["The model has only 4 blocks."], {})
    assert codes_of(reports["skip_block"].notices) == ["too_few_blocks"]


def test_one_process_needs_no_pool_and_returns_the_models_own_tensor(monkeypatch):
    model_output = torch.ones(3)

    class Spy(plain.PlainAdapter):
        def work(self, payload, model_group):
            return super().work(payload, model_group)._replace(function=lambda x: model_output)

    monkeypatch.setattr(plain, "PlainAdapter", Spy)
    assert plain_output() is model_output


def test_the_gain_that_a_cache_promises_is_what_it_reaches_when_it_skips_all_it_may():
    _, reports = sample(None, OptimizationConfig(BlockCache, DBCacheSettings(threshold=9.0)))
    figures = reports["cache"].figures
    computed_blocks = figures["blocks"] - figures["skipped_blocks"]
    assert figures["blocks"] / computed_blocks == figures["most_gain"] == 1.6


def changed_spec(**changes):
    (stage,) = plain.FAMILY.stages
    return replace(plain.FAMILY, stages=[replace(stage, **changes)])


def test_a_mismatch_that_all_ranks_meet_leaves_them_alive_without_the_spec_and_is_remembered(
    pool, monkeypatch
):
    sample(pool, ulysses=2)
    workers = list(pool.workers)
    spec = changed_spec(returns=["x"])

    output, reports = sample(pool, spec=spec, ulysses=2)
    assert distance(output, plain_output()) < ROUNDING
    assert "no longer returns" in reports[PARALLEL].notices[0]
    assert reports[PARALLEL].figures["splits"]["lean"] == BLOCK_CALLS
    assert pool.workers == workers

    monkeypatch.delattr(Run, "give_up")
    next_output, next_reports = sample(pool, spec=spec, ulysses=2)
    assert torch.equal(next_output, output)
    assert next_reports[PARALLEL].notices == reports[PARALLEL].notices


def test_a_mismatch_that_leaves_a_rank_waiting_takes_fresh_ranks(pool):
    sample(pool, ulysses=2)
    workers = list(pool.workers)
    (first_pid,) = pool.call({workers[0]: (lambda rank: os.getpid(),)}, lambda: None)

    def fail_on_the_first_rank(args):
        if os.getpid() == first_pid:
            raise SpecMismatch("it does not suit this rank")

    output, reports = sample(pool, spec=changed_spec(is_aside=fail_on_the_first_rank), pipeline=2)
    assert distance(output, plain_output()) < ROUNDING
    assert "need a record" in reports[PARALLEL].notices[0]
    assert not set(pool.workers) & set(workers)


@pytest.mark.parametrize(
    ("degrees", "changes", "strategy"),
    [
        ({"ulysses": 2}, {"attention": {}}, "lean"),
        (
            {"ring": 2},
            {"per_token": {"place": lambda place, rows: place[:, : sum(rows.lengths.values())]}},
            "lean",
        ),
        (
            {"tensor": 2},
            {
                "parts": [
                    Part("attention", ("q", "k", "v"), ("o",), sizes=["heads"]),
                    Part("", ("mlp.0",), ("mlp.2",), norms=()),
                ]
            },
            "record",
        ),
        ({"tensor": 2}, {"parts": [Part("attention", ("q", "k", "v"), ("o",))]}, "replicated"),
    ],
    ids=["attention", "places", "right", "heads"],
)
def test_a_spec_is_proved_once_and_a_wrong_one_gives_way(pool, degrees, changes, strategy):
    output, reports = sample(pool, spec=changed_spec(**changes), **degrees)
    next_output, next_reports = sample(pool, spec=changed_spec(**changes), **degrees)
    assert distance(output, plain_output()) < ROUNDING
    assert torch.equal(next_output, output)

    figures = reports[PARALLEL].figures
    next_figures = next_reports[PARALLEL].figures
    assert figures["splits"][strategy] == next_figures["splits"][strategy] == BLOCK_CALLS
    assert figures["proved_blocks"] == CASE.depth
    assert next_figures["proved_blocks"] == 0


def mixing(self, x, place):
    for block in self.blocks:
        x = block(x, place)
        x = x + 0.5 * x.roll(1, 1)
    return x


def unseeded(self, x, place):
    return self.blocks[0](x + os.getpid() % 1000, place)


def with_forward(forward):
    """Return an adapter whose model has another forward, as after an update of the host."""

    class Adapter(plain.PlainAdapter):
        def __init__(self, *args):
            super().__init__(*args)
            self.model.forward = MethodType(forward, self.model)

    forward.__module__ = Adapter.__module__ = "__main__"
    return Adapter


def test_mixing_between_blocks_is_found(pool, monkeypatch):
    monkeypatch.setattr(plain, "PlainAdapter", with_forward(mixing))
    output, reports = sample(pool, spec=changed_spec(shared=["mixing"]), ulysses=2)
    assert distance(output, plain_output()) < 1e-4 * output.abs().max()
    assert reports[PARALLEL].figures["splits"]["record"] == BLOCK_CALLS
    assert codes_of(reports[PARALLEL].notices) == ["patch_between_blocks"]


def test_ranks_that_disagree_are_caught_and_not_gathered(pool, monkeypatch):
    monkeypatch.setattr(plain, "PlainAdapter", with_forward(unseeded))
    output, reports = sample(pool, ulysses=2, records=False)
    assert torch.equal(output, plain_output())
    assert reports[PARALLEL].figures["devices"] == []
    assert "computed different numbers" in reports[PARALLEL].notices[0]


def test_a_run_that_would_replan_for_ever_ends_with_its_error(monkeypatch):
    attempts = []

    def forward(self, x, place):
        attempts.append(x)
        raise ReplanRequired

    monkeypatch.setattr(plain.Block, "forward", forward)
    with pytest.raises(ReplanRequired):
        sample(None)
    assert len(attempts) == MAX_ATTEMPTS


ALONE = Attempt(Layout(("cpu",)), has_spec=True)
ON_RANKS = Attempt(Layout(("cpu", "cpu"), ulysses=2), has_spec=True)
ACCELERATED = replace(
    ON_RANKS, optional_optimizations=["cache"], has_optional_ranks=True, has_preset=True
)


@pytest.mark.parametrize(
    ("error", "attempt", "expected"),
    [
        (SpecMismatch("why"), ON_RANKS, Fallback(Remedy.DROP_SPEC, "why")),
        (
            SpecMismatch("why"),
            replace(ON_RANKS, has_spec=False, has_cp_plan=True),
            Fallback(Remedy.DROP_CP_PLAN, "why"),
        ),
        (
            SpecMismatch("why"),
            replace(ALONE, block_optimizations=["cache"]),
            Fallback(Remedy.DROP_BLOCK_OPTIMIZATIONS, "why", ["cache"]),
        ),
        (SpecMismatch("why"), ALONE, None),
        (CannotSend(), ACCELERATED, Fallback(Remedy.LEAVE_RANKS, "blame")),
        (RankError("why"), ACCELERATED, Fallback(Remedy.DROP_OPTIONAL, "cause", (), True)),
        (KeyError(), ACCELERATED, Fallback(Remedy.DROP_OPTIONAL, "cause", ["cache"], True)),
        (KeyError(), replace(ACCELERATED, has_peers=True), None),
        (KeyError(), ON_RANKS, None),
    ],
)
def test_a_run_gives_up_only_what_may_be_to_blame(error, attempt, expected):
    assert choose_fallback(Failure(error, "cause", "blame"), attempt) == expected


def test_one_process_reaches_a_block_by_the_files_that_the_manual_names(monkeypatch):
    core_files = set()

    def forward(self, x, place):
        frame = sys._getframe()
        while frame := frame.f_back:
            path = Path(frame.f_code.co_filename).resolve()
            if ROOT / "core" in path.parents:
                core_files.add(path.relative_to(ROOT).as_posix())
        return x

    monkeypatch.setattr(plain.Block, "forward", forward)
    sample(None, OptimizationConfig(BlockCache, DBCacheSettings()))

    manual = ARCHITECTURE.read_text("utf-8")
    assert "core/runtime/local_executor.py" in core_files
    assert [path for path in core_files if f"`{path}`" not in manual] == []
    assert [path for path in core_files if path.startswith(("core/workers", "core/comm"))] == []
