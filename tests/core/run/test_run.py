"""A run under the least host that there can be, on real ranks."""

import os
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import MethodType

import pytest
import torch

from blockstride.core.base.errors import NotApplicable, SpecMismatch
from blockstride.core.base.model_call import Label
from blockstride.core.comm import cards
from blockstride.core.comm.layout import ParallelConfig
from blockstride.core.models.spec import Part
from blockstride.core.optimizations.block_cache.optimization import BlockCache
from blockstride.core.optimizations.block_cache.settings import DBCacheSettings
from blockstride.core.runtime.engine import OptimizationRunner
from blockstride.core.runtime.host import HostCall
from blockstride.core.runtime.optimization import PARALLEL, Optimization, OptimizationConfig
from blockstride.core.session.run import Run
from blockstride.core.workers import peers
from blockstride.core.workers.pool import Pool
from blockstride.dev import ROOT
from blockstride.testbed import plain

CASE = plain.Case(torch.float32, depth=4, grid=(2, 5, 6))


@pytest.fixture(scope="module")
def pool():
    with closing(Pool(lambda: (cards.__name__, None))) as pool:
        yield pool


def sample(pool, *optimization_configs, change=lambda host: None, **degrees):
    """Returns the last output and the reports."""
    host = plain.PlainHost(plain.PlainWorkload(CASE, torch.device("cpu")), pool)
    change(host)
    with closing(
        Run(
            host,
            optimization_configs,
            ParallelConfig(("cpu", "cpu"), **degrees) if degrees else None,
        )
    ) as run:
        with torch.inference_mode():
            outputs = [
                run.call([HostCall((at, True), Label(at))])[0]
                for at in host.workload.setup.sigmas[:-1]
            ]
        return outputs[-1], {
            name: run.summary(name)
            for name in (
                PARALLEL,
                *(optimization_config.kind.name for optimization_config in optimization_configs),
            )
        }


def documented_technique():
    text = (ROOT / "docs/architecture.md").read_text("utf-8").split("```py\n")[1].split("```")[0]
    names = {
        "Optimization": Optimization,
        "OptimizationRunner": OptimizationRunner,
        "NotApplicable": NotApplicable,
        "replace": replace,
        "__name__": "__main__",
    }
    exec(text, names)
    return names["SkipBlock"]


@pytest.mark.parametrize("degrees", [{}, {"ulysses": 2}, {"tensor": 2}], ids=str)
def test_the_documented_technique_works_here_and_on_ranks_with_no_code_in_the_host(pool, degrees):
    adapter = plain.PlainAdapter(CASE, None, torch.device("cpu"))
    del adapter.model.blocks[2]
    work = adapter.work((0.25, True), None)
    output, reports = sample(pool, OptimizationConfig(documented_technique(), 2), **degrees)
    assert (
        (output - work.function(*work.args)).abs().max()
        < 1e-5
        < 0.01
        < (output - sample(pool)[0]).abs().max()
    )
    assert reports["skip_block"][0] == "skipped block 2 in 4 calls"
    assert len(reports[PARALLEL][2]["devices"]) == 2 * bool(degrees)


def test_a_technique_that_declines_says_why_and_changes_nothing(pool):
    output, reports = sample(pool, OptimizationConfig(documented_technique(), 9))
    assert torch.equal(output, sample(pool)[0])
    assert reports["skip_block"] == ("not used", ["The model has only 4 blocks."], {})


def test_one_process_pickles_and_copies_nothing(pool, monkeypatch):
    class Spy(plain.PlainAdapter):
        def work(self, payload, model_group):
            return super().work(payload, model_group)._replace(function=lambda x: made)

    made = torch.ones(3)
    monkeypatch.setattr(plain, "PlainAdapter", Spy)
    monkeypatch.delattr(peers, "pack")
    assert sample(None)[0] is made


def test_the_gain_that_a_cache_offers_is_what_it_reaches_when_it_skips_all_it_may(pool):
    figures = sample(pool, OptimizationConfig(BlockCache, DBCacheSettings(threshold=9.0)))[1][
        "cache"
    ][2]
    assert (
        figures["blocks"] / (figures["blocks"] - figures["skipped_blocks"])
        == figures["most_gain"]
        == 1.6
    )


def wrong_record(**changes):
    def change(host):
        host.workload.spec = replace(
            plain.FAMILY, stages=[replace(plain.FAMILY.stages[0], **changes)]
        )
        host.workload.model = model

    model = plain.PlainWorkload(CASE, torch.device("cpu")).model
    return change


def test_a_misfit_that_all_ranks_meet_leaves_them_alive_without_the_record_and_is_remembered(
    pool, monkeypatch
):
    sample(pool, ulysses=2)
    workers, change = list(pool.workers), wrong_record(returns=["x"])
    output, reports = sample(pool, change=change, ulysses=2)
    assert (output - sample(pool)[0]).abs().max() < 1e-5
    assert (
        "no longer returns" in reports[PARALLEL][1][0]
        and reports[PARALLEL][2]["splits"]["lean"] == 16
    )
    assert pool.workers == workers
    monkeypatch.delattr(Run, "give_up")
    again, remembered = sample(pool, change=change, ulysses=2)
    assert torch.equal(again, output) and remembered[PARALLEL][1] == reports[PARALLEL][1]


def test_a_misfit_that_leaves_a_rank_waiting_takes_fresh_ranks(pool):
    sample(pool, ulysses=2)
    workers, (first,) = (
        list(pool.workers),
        pool.call({pool.workers[0]: (lambda rank: os.getpid(),)}, lambda: None),
    )

    def on_the_first(args):
        if os.getpid() == first:
            raise SpecMismatch("it does not suit this rank")

    output, reports = sample(pool, change=wrong_record(is_aside=on_the_first), pipeline=2)
    assert (output - sample(pool)[0]).abs().max() < 1e-5
    assert "need a record" in reports[PARALLEL][1][0] and not set(pool.workers) & set(workers)


@pytest.mark.parametrize(
    ("degrees", "changes", "split"),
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
def test_a_record_is_proved_and_a_wrong_one_gives_way(pool, degrees, changes, split):
    (output, first), (again, second) = (
        sample(pool, change=wrong_record(**changes), **degrees) for _ in range(2)
    )
    assert (output - sample(pool)[0]).abs().max() < 1e-5 and torch.equal(again, output)
    assert [
        (one[PARALLEL][2]["splits"][split], one[PARALLEL][2]["proved_blocks"])
        for one in (first, second)
    ] == [
        (16, 4),
        (16, 0),
    ]


def mixing(self, x, place):
    for block in self.blocks:
        x = block(x, place)
        x = x + 0.5 * x.roll(1, 1)
    return x


def unseeded(self, x, place):
    return self.blocks[0](x + os.getpid() % 1000, place)


def with_forward(forward):
    """As after an update of the host, so no patch is to be seen."""

    class Adapter(plain.PlainAdapter):
        def __init__(self, *args):
            super().__init__(*args)
            self.model.forward = MethodType(forward, self.model)

    forward.__module__ = Adapter.__module__ = "__main__"
    return Adapter


def test_mixing_between_blocks_is_found(pool, monkeypatch):
    monkeypatch.setattr(plain, "PlainAdapter", with_forward(mixing))
    output, reports = sample(pool, change=wrong_record(shared=["mixing"]), ulysses=2)
    assert (output - sample(pool)[0]).abs().max() < 1e-4 * output.abs().max()
    assert (
        reports[PARALLEL][2]["splits"]["record"] == 16
        and "between blocks" in reports[PARALLEL][1][0]
    )


def test_ranks_that_disagree_are_caught_and_not_gathered(pool, monkeypatch):
    monkeypatch.setattr(plain, "PlainAdapter", with_forward(unseeded))
    output, reports = sample(pool, ulysses=2, records=False)
    assert torch.equal(output, sample(pool)[0])
    assert (
        reports[PARALLEL][2]["devices"] == []
        and "computed different numbers" in reports[PARALLEL][1][0]
    )


def test_a_call_reaches_a_block_by_the_files_that_the_manual_names(pool, monkeypatch):
    def forward(self, x, place):
        frame, files = sys._getframe(), set()
        while frame := frame.f_back:
            files.add(Path(frame.f_code.co_filename).resolve())
        seen.update(
            path.relative_to(ROOT).as_posix() for path in files if ROOT / "core" in path.parents
        )
        return x

    seen, manual = set(), (ROOT / "docs/architecture.md").read_text("utf-8")
    monkeypatch.setattr(plain.Block, "forward", forward)
    sample(pool, OptimizationConfig(BlockCache, DBCacheSettings()))
    assert len(seen) > 5
    assert [path for path in seen if f"`{path}`" not in manual] == []
