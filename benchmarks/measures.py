"""One round of each kind of case. The last figure of a way is the one that its target is for."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from ..demo.run import variant
from ..demo.server import Result, Server
from .cases import Case, Inputs

Round = dict[str, dict[str, float]]
AT_MOST: tuple[str, ...] = (
    "share of the model",
    "milliseconds a call",
    "share of the plain peak",
    "times as long",
)
AT_MOST += (
    "seconds added",
    "times the model",
    "percent added",
    "times the model's growth",
    "times Ulysses'",
    "calls added",
    "plain copies",
    "times the error",
)
"""The figures for which less is better."""


@dataclass(frozen=True)
class Servers:
    main: Server
    twin: Server
    two_threads: Server | None
    fresh: Callable[..., AbstractContextManager[Server]]
    """Its arguments are further flags for ComfyUI."""


def seconds_of(work: Callable[[], Any]) -> float:
    """On a card, the median of several."""
    times = []
    for _ in range(9 if torch.cuda.is_available() else 1):
        start = time.perf_counter()
        work().flatten()[0].item()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def timed(server: Server, case: Case, node: Inputs | None = None) -> Result:
    server.run(
        case.workflow(node, warm_up=True)
    )  # each time, since one way may unload another's weights
    return server.run(case.workflow(node))


def report_of(result: Result) -> Any:
    (report,) = result.reports().values()
    return report


def _two_at_once(case: Case, servers: Servers) -> float:
    for server in (servers.main, servers.twin):
        server.run(case.workflow(warm_up=True))
    prompts = [(server, server.submit(case.workflow())) for server in (servers.main, servers.twin)]
    return max(server.wait(prompt).seconds for server, prompt in prompts)


def _ranks_of(server: Server) -> list[Any]:
    return sorted(psutil.Process(server.process.pid).children(), key=lambda rank: rank.pid)


@contextmanager
def _slowed(server: Server) -> Iterator[None]:
    def pin(process: Any, cores: list[int]) -> None:
        for thread in process.threads():
            with suppress(psutil.NoSuchProcess):  # a rank's watchdog is a new thread at every beat
                psutil.Process(thread.id).cpu_affinity(cores)

    cores, (first, second, *_) = psutil.Process().cpu_affinity(), _ranks_of(server)
    with subprocess.Popen(
        [sys.executable, "-c", "while True: pass"], start_new_session=True
    ) as busy:
        try:
            for process, core in (
                (first, cores[0]),
                (second, cores[1]),
                (psutil.Process(busy.pid), cores[1]),
            ):
                pin(process, [core])
            yield
        finally:
            busy.kill()
            for process in (first, second):
                pin(process, cores)


def _traffic(case: Case, report: Any) -> dict[str, float]:
    """Of both ranks together, in one step. The least is what the method's formula needs for its blocks."""
    state, blocks, parts = case.subject.states
    least = {"ulysses": 2 * blocks, "ring": 2 * blocks, "tensor": 2 * parts, "pipeline": 1}
    numbers = state * sum(count for axis, count in least.items() if report[axis] > 1)
    size = (2 if torch.cuda.is_available() else 4) * case.batch * (1 if case.cfg == 1 else 2)
    return {
        "MB a step": report["exchanged_bytes"] / case.steps / 1e6,
        "least MB": numbers * size / 1e6,
    }


def ranks(case: Case, servers: Servers) -> Round:
    """The ceiling is two plain runs at once. It is taken before and after the ways, since machines drift."""
    plain, first, results = timed(servers.main, case), _two_at_once(case, servers), {}
    for name, way in case.ways.items():
        # On a warm-up's small inputs the planner would choose one process, so it gets a whole run.
        servers.main.run(case.workflow(way.node, warm_up=name != "planner"))
        with _slowed(servers.main) if way.slowed else nullcontext():
            results[name] = servers.main.run(case.workflow(way.node))
    ceiling = 4 * plain.seconds / (first + _two_at_once(case, servers))
    found: Round = {"plain": {"seconds": plain.seconds, "ceiling": ceiling}}
    if servers.two_threads:
        found["plain"]["two threads"] = plain.seconds / timed(servers.two_threads, case).seconds
    for name, result in results.items():
        report, gain = report_of(result), plain.seconds / result.seconds
        if len(report["devices"]) != 2 and name != "planner":
            raise SystemExit(f"The ranks were not used: {report['notices']}")
        found[name] = {"largest error": error_of(result, plain)}
        found[name] |= _traffic(case, report) if "exchanged_bytes" in report else {}
        ideal = "share of the ideal" if case.ways[name].slowed else "share of the ceiling"
        found[name] |= {
            "speed-up": gain,
            ideal: gain / ceiling / (0.75 if case.ways[name].slowed else 1),
        }
    if "planner" in results:
        print(f"  {report_of(results['planner'])['reason']}", flush=True)
    return found


def paired(case: Case, servers: Servers) -> Round:
    """Each way is held against the two plain runs at once that come just before and after it, on the same busy cores.

    The shares of waiting and of the host come from one clock within one run, so the cores' pace is not in them.
    """
    plain, found = timed(servers.main, case), Round()
    pairs = [_two_at_once(case, servers)]
    for name, way in case.ways.items():
        result = _on_two(timed(servers.main, case, way.node))
        pairs.append(_two_at_once(case, servers))
        report, share = report_of(result), statistics.mean(pairs[-2:]) / 2 / result.seconds
        found[name] = {
            "largest error": error_of(result, plain),
            "speed-up": plain.seconds / result.seconds,
        }
        if "wait_seconds" in report:
            computing, waiting = (
                statistics.mean(report[f"{what}_seconds"]) for what in ("compute", "wait")
            )
            found[name] |= {"share waiting": waiting / result.seconds}
            found[name] |= {"share in the host": 1 - (computing + waiting) / result.seconds}
        found[name]["share of the ceiling"] = share
    return {
        "plain": {"seconds": plain.seconds, "ceiling": 2 * plain.seconds / statistics.mean(pairs)}
    } | found


def held(case: Case, servers: Servers) -> Round:
    sizes = {
        name: report_of(servers.main.run(case.workflow(way.node)))["weight_bytes"]
        for name, way in case.ways.items()
    }
    whole = max(sizes.pop("ulysses"))
    return {
        name: {"MB held": max(own) / 1e6, "share of the model": max(own) / whole}
        for name, own in sizes.items()
    }


def unknown(case: Case, servers: Servers) -> Round:
    """A model without its record, beside the same with it."""
    found = ranks(
        replace(case, ways={name: way for name, way in case.ways.items() if way.node}), servers
    )
    found["lean"]["speed-up"] = found["lean"].pop("speed-up")
    return found | {
        "lean's traffic": {
            "times Ulysses'": found["lean"]["MB a step"] / found["ulysses"]["MB a step"]
        }
    }


def proof(case: Case, servers: Servers) -> Round:
    """What a run of one call takes longer with no verdict on file, in such calls."""
    found: Round = {}
    for name, way in case.ways.items():
        known = timed(servers.main, case, way.node)
        (servers.main.base / "user" / "blockstride" / "proofs.json").unlink()
        proving = servers.main.run(case.workflow(way.node))
        if report_of(known)["proved_blocks"] or not report_of(proving)["proved_blocks"]:
            raise SystemExit("The proof ran in the wrong run.")
        found[name] = {"calls added": proving.seconds / known.seconds - 1}
    return found


def bands(case: Case, servers: Servers) -> Round:
    """The first step is exact, so the steps in bands are timed as what they add to a run of one step."""
    ((name, way),), one = case.ways.items(), replace(case, steps=1)
    plain, exact = timed(servers.main, one).seconds, timed(servers.main, one, way.node).seconds
    result = servers.main.run(case.workflow(way.node))
    gain, count = plain * (case.steps - 1) / (result.seconds - exact), way.node["bands"]
    figures = _traffic(case, report_of(result)) | {
        "speed-up": gain,
        "share of the formula": gain * (count + 1) / 2 / count,
    }
    return {"pipeline": {"speed-up": plain / exact}, name: figures}


def cache(case: Case, servers: Servers) -> Round:
    ((name, way),) = case.ways.items()
    plain, ours = timed(servers.main, case), timed(servers.main, case, way.node)
    report = report_of(ours)
    skipped = (
        1 - 1 / report["speedup"]
        if "speedup" in report
        else report["skipped_blocks"] / report["blocks"]
    )
    gain = plain.seconds / ours.seconds
    return {
        name: {"speed-up": gain, "work skipped": skipped, "share gained": (1 - 1 / gain) / skipped}
    }


def overhead(case: Case, servers: Servers) -> Round:
    """A model call's time as ComfyUI sees it, less the slowest rank's time inside the model."""
    reports = {
        name: report_of(timed(servers.main, case, way.node)) for name, way in case.ways.items()
    }
    return {
        name: {"milliseconds a call": 1000 * report["overhead_seconds"]}
        for name, report in reports.items()
    }


def nothing_chosen(case: Case, servers: Servers) -> Round:
    """Return what the node adds to a sampler's call, with its report, as the median of some prompts."""

    def seconds_added(node: Inputs) -> float:
        workflow = case.workflow(node)
        ours = workflow[f"Blockstride{case.kind}"]["inputs"]
        sampler = workflow["KSampler"]["inputs"]
        for name, reader in (("outer", ours), ("inner", sampler)):
            inputs = {"model": reader["model"], "is_outer": name == "outer"}
            workflow[name] = {"class_type": "RigStopwatch", "inputs": inputs}
            reader["model"] = [name, 0]
        return float(servers.main.run(workflow).outputs["RigSave"]["added"][0])

    return {
        name: {
            "milliseconds a call": 1000
            * statistics.median(seconds_added(way.node) for _ in range(7))
        }
        for name, way in case.ways.items()
    }


def weights(case: Case, servers: Servers) -> Round:
    """The file is in half precision. A CPU casts it, so there a rank's weights are all private memory."""
    found: Round = {}
    for name, way in case.ways.items():
        with servers.fresh() as server, ThreadPoolExecutor(1) as thread:
            server.run(
                variant(cache=False, devices=way.node["devices"])
            )  # starts the ranks, on a tiny model
            processes, growth = _ranks_of(server), 0
            before = list(map(_private, processes))
            run = thread.submit(server.run, case.workflow(way.node, warm_up=True))
            while not run.done():
                growth = max(
                    growth,
                    *(
                        _private(rank) - start
                        for rank, start in zip(processes, before, strict=True)
                    ),
                )
                time.sleep(0.002)
            held = max(report_of(run.result())["weight_bytes"])
            unsplit = server.run(case.workflow({**way.node, name: 1, "ulysses": 2}, warm_up=True))
            whole = report_of(unsplit)["weight_bytes"][0]
            peak = held if torch.cuda.is_available() else growth
            found[name] = {
                "MB held": held / 1e6,
                "MB at the peak": peak / 1e6,
                "share of the model": peak / whole,
            }
    return found


def error_of(one: Result, other: Result) -> float:
    ours, theirs = (torch.load(result.outputs["RigSave"]["saved"][0]) for result in (one, other))
    return float((ours - theirs).abs().max())


def _on_two(result: Result) -> Result:
    for report in result.reports().values():
        if len(report["devices"]) != 2:
            raise SystemExit(f"The ranks were not used: {report['notices']}")
    return result


def stage(case: Case, servers: Servers) -> Round:
    ((name, way),), stock = case.ways.items(), timed(servers.main, case)
    ours = _on_two(timed(servers.main, case, way.node))
    plain, figures = stock.seconds, {"largest error": error_of(ours, stock)}
    if held := report_of(ours).get("weight_bytes"):
        figures["share of the weights"] = max(held) / report_of(ours)["model_bytes"]
    ceiling = 2 * plain / _two_at_once(case, servers)
    return {
        "plain": {"seconds": plain, "ceiling": ceiling},
        name: figures | {"speed-up": plain / ours.seconds},
    }


def control(case: Case, servers: Servers) -> Round:
    """Of the whole run, in which three of four blocks are the ControlNet's."""
    plain = timed(servers.main, case)
    found: Round = {"plain": {"seconds": plain.seconds}}
    for name, way in case.ways.items():
        result = _on_two(timed(servers.main, case, way.node))
        found[name] = {
            "largest error": error_of(result, plain),
            "speed-up": plain.seconds / result.seconds,
        }
    return found


def _with_peak(server: Server, case: Case, node: Inputs | None = None) -> tuple[Result, int]:
    """What the run adds to the memory of the process that computes, or of the fullest rank."""

    def run(workflow: Any) -> Result:
        return server.run(
            workflow
            | {"RigPeaks": {"class_type": "RigPeaks", "inputs": workflow["RigSave"]["inputs"]}}
        )

    run(case.workflow({**node, "mode": "exact"} if node and "mode" in node else node, warm_up=True))
    result = _on_two(run(case.workflow(node)))
    host, *ranks = result.outputs["RigPeaks"]["peaks"]
    return result, max(ranks) if result.reports() else host


def peak(case: Case, servers: Servers) -> Round:
    with servers.fresh() as server:
        plain, most = _with_peak(server, case)
        found: Round = {"plain": {"MB at the peak": most / 1e6}}
        for name, way in case.ways.items():
            result, own = _with_peak(server, case, way.node)
            found[name] = {
                "speed-up": plain.seconds / result.seconds,
                "share of the plain peak": own / most,
            }
    return found


def frames(case: Case, servers: Servers) -> Round:
    """Of 17 frames and of 169, which is a little under ten times as many, so the time is scaled up to that."""
    ((name, way),), (channels, _, *size) = case.ways.items(), case.subject.latent
    long = replace(case, subject=replace(case.subject, latent=(channels, 43, *size)))
    with servers.fresh() as server:
        (few, _), (many, high), (again, low) = (
            _with_peak(server, one, way.node) for one in (case, long, case)
        )
    longer = many.seconds / (few.seconds + again.seconds) * 2 * 170 / 169
    return {
        name: {"MB at the peak": low / 1e6, "times the memory": high / low, "times as long": longer}
    }


def warm(case: Case, servers: Servers) -> Round:
    """On inputs so small that the model takes no time to speak of, so the difference is the pool's."""
    ((name, way),) = case.ways.items()

    def seconds(node: Inputs | None) -> float:
        return statistics.median(
            [servers.main.run(case.workflow(node, warm_up=True)).seconds for _ in range(8)][1:]
        )

    plain = seconds(None)
    return {"plain": {"seconds": plain}, name: {"seconds added": seconds(way.node) - plain}}


def mapped(case: Case, servers: Servers) -> Round:
    """A process's proportional memory counts a page that several share as its fraction of it."""
    ((name, way),) = case.ways.items()
    with servers.fresh() as server:
        tiny = variant(cache=False, devices=way.node["devices"])
        next(one for one in tiny.values() if one["class_type"] == "BlockstrideParallelConfig")[
            "inputs"
        ]["ulysses"] = 4
        server.run(tiny)
        before = sum(rank.memory_full_info().pss for rank in _ranks_of(server))
        size = report_of(server.run(case.workflow(way.node, warm_up=True)))["weight_bytes"][0]
        added = sum(rank.memory_full_info().pss for rank in _ranks_of(server)) - before
    return {name: {"MB of weights": size / 1e6, "times the model": added / size}}


def _private(process: Any) -> int:
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
