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
from ..demo.server import Result, Server, Workflow
from .cases import Case, Inputs

Round = dict[str, dict[str, float]]
"""The figures of one round, by way and then by the figure's name."""
AT_MOST = (
    "share of the model",
    "milliseconds a call",
    "share of the plain peak",
    "times as long",
    "seconds added",
    "times the model",
    "percent added",
    "times the model's growth",
    "times Ulysses'",
    "calls added",
    "plain copies",
    "times the error",
    "times the result's growth",
)
"""The figures for which less is better."""


@dataclass(frozen=True)
class Servers:
    """The ComfyUI servers of a benchmark. `twin` runs beside `main` to find the ceiling."""

    main: Server
    twin: Server
    two_threads: Server | None
    fresh: Callable[..., AbstractContextManager[Server]]
    """Its arguments are further flags for ComfyUI."""


def seconds_of(work: Callable[[], Any]) -> float:
    """Return how long `work` takes. On a GPU, that is the median of several runs."""
    times = []
    for _ in range(9 if torch.cuda.is_available() else 1):
        start = time.perf_counter()
        work().flatten()[0].item()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def timed(server: Server, case: Case, node: Inputs | None = None) -> Result:
    """Run the case after a warm-up, which is due each time: a way may unload another's weights."""
    server.run(case.workflow(node, warm_up=True))
    return server.run(case.workflow(node))


def report_of(result: Result) -> Any:
    """Return the report of the workflow's only Blockstride node."""
    (report,) = result.reports().values()
    return report


def _two_at_once(case: Case, servers: Servers) -> float:
    """Return the seconds that two plain runs take side by side."""
    for server in (servers.main, servers.twin):
        server.run(case.workflow(warm_up=True))
    prompts = [(server, server.submit(case.workflow())) for server in (servers.main, servers.twin)]
    return max(server.wait(prompt).seconds for server, prompt in prompts)


def _ranks_of(server: Server) -> list[psutil.Process]:
    return sorted(psutil.Process(server.process.pid).children(), key=lambda rank: rank.pid)


@contextmanager
def _slowed(server: Server) -> Iterator[None]:
    """Make the second rank share its core with a busy process."""

    def pin(process: psutil.Process, cores: list[int]) -> None:
        for thread in process.threads():
            with suppress(psutil.NoSuchProcess):  # a rank's watchdog is a new thread at every beat
                psutil.Process(thread.id).cpu_affinity(cores)

    cores = psutil.Process().cpu_affinity()
    first, second, *_ = _ranks_of(server)
    busy_loop = [sys.executable, "-c", "while True: pass"]
    with subprocess.Popen(busy_loop, start_new_session=True) as busy:
        try:
            pin(first, [cores[0]])
            pin(second, [cores[1]])
            pin(psutil.Process(busy.pid), [cores[1]])
            yield
        finally:
            busy.kill()
            for process in (first, second):
                pin(process, cores)


def _traffic(case: Case, report: Any) -> dict[str, float]:
    """Return the MB that both ranks send in a step, and the least that the method needs."""
    state, blocks, parts = case.subject.states
    least = {"ulysses": 2 * blocks, "ring": 2 * blocks, "tensor": 2 * parts, "pipeline": 1}
    numbers = state * sum(count for axis, count in least.items() if report[axis] > 1)
    bytes_per_number = 2 if torch.cuda.is_available() else 4
    branches = 1 if case.cfg == 1 else 2
    size = bytes_per_number * case.batch * branches
    return {
        "MB a step": report["exchanged_bytes"] / case.steps / 1e6,
        "least MB": numbers * size / 1e6,
    }


def ranks(case: Case, servers: Servers) -> Round:
    """Measure each layout's speed-up against the ceiling, which is two plain runs at once.

    The ceiling is taken before and after the ways, since machines drift.
    """
    plain = timed(servers.main, case)
    pair_before = _two_at_once(case, servers)
    results = {}
    for name, way in case.ways.items():
        # On a warm-up's small inputs the planner would choose one process, so it gets a whole run.
        servers.main.run(case.workflow(way.node, warm_up=name != "planner"))
        with _slowed(servers.main) if way.slowed else nullcontext():
            results[name] = servers.main.run(case.workflow(way.node))
    ceiling = 4 * plain.seconds / (pair_before + _two_at_once(case, servers))
    figures: Round = {"plain": {"seconds": plain.seconds, "ceiling": ceiling}}
    if servers.two_threads:
        figures["plain"]["two threads"] = plain.seconds / timed(servers.two_threads, case).seconds
    for name, result in results.items():
        report = report_of(result)
        if len(report["devices"]) != 2 and name != "planner":
            raise SystemExit(f"The ranks were not used: {report['notices']}")
        gain = plain.seconds / result.seconds
        figures[name] = {"largest error": error_of(result, plain)}
        if "exchanged_bytes" in report:
            figures[name] |= _traffic(case, report)
        figures[name]["speed-up"] = gain
        if case.ways[name].slowed:
            # One rank at full speed and one at half do three quarters of the work of two.
            figures[name]["share of the ideal"] = gain / ceiling / 0.75
        else:
            figures[name]["share of the ceiling"] = gain / ceiling
    if "planner" in results:
        print(f"  {report_of(results['planner'])['reason']}", flush=True)
    return figures


def paired(case: Case, servers: Servers) -> Round:
    """Each way is held against the two plain runs at once that come just before and after it, on
    the same busy cores.

    The shares of waiting and of the host come from one clock within one run, so the cores' pace is
    not in them.
    """
    plain = timed(servers.main, case)
    figures: Round = {}
    pairs = [_two_at_once(case, servers)]
    for name, way in case.ways.items():
        result = _on_two(timed(servers.main, case, way.node))
        pairs.append(_two_at_once(case, servers))
        report = report_of(result)
        share = statistics.mean(pairs[-2:]) / 2 / result.seconds
        figures[name] = {
            "largest error": error_of(result, plain),
            "speed-up": plain.seconds / result.seconds,
        }
        if "wait_seconds" in report:
            computing = statistics.mean(report["compute_seconds"])
            waiting = statistics.mean(report["wait_seconds"])
            figures[name]["share waiting"] = waiting / result.seconds
            figures[name]["share in the host"] = 1 - (computing + waiting) / result.seconds
        figures[name]["share of the ceiling"] = share
    ceiling = 2 * plain.seconds / statistics.mean(pairs)
    return {"plain": {"seconds": plain.seconds, "ceiling": ceiling}, **figures}


def held(case: Case, servers: Servers) -> Round:
    """Measure the weights that the fullest rank holds, against Ulysses, which holds them all."""
    most_bytes = {}
    for name, way in case.ways.items():
        report = report_of(servers.main.run(case.workflow(way.node)))
        most_bytes[name] = max(report["weight_bytes"])
    whole = most_bytes.pop("ulysses")
    return {
        name: {"MB held": size / 1e6, "share of the model": size / whole}
        for name, size in most_bytes.items()
    }


def unknown(case: Case, servers: Servers) -> Round:
    """Measure a model without its spec, beside the same model with it."""
    runnable_ways = {name: way for name, way in case.ways.items() if way.node}
    figures = ranks(replace(case, ways=runnable_ways), servers)
    # The target is for the last figure, so the speed-up moves to the end.
    figures["lean"]["speed-up"] = figures["lean"].pop("speed-up")
    traffic_ratio = figures["lean"]["MB a step"] / figures["ulysses"]["MB a step"]
    figures["lean's traffic"] = {"times Ulysses'": traffic_ratio}
    return figures


def proof(case: Case, servers: Servers) -> Round:
    """Measure how many calls' time the numerical check adds when no result of it is stored."""
    figures: Round = {}
    for name, way in case.ways.items():
        from_store = timed(servers.main, case, way.node)
        (servers.main.base / "user" / "blockstride" / "proofs.json").unlink()
        validating = servers.main.run(case.workflow(way.node))
        if report_of(from_store)["proved_blocks"] or not report_of(validating)["proved_blocks"]:
            raise SystemExit("The proof ran in the wrong run.")
        figures[name] = {"calls added": validating.seconds / from_store.seconds - 1}
    return figures


def bands(case: Case, servers: Servers) -> Round:
    """Measure the pipeline in bands.

    The first step is exact, so the steps in bands are timed as what they add to a run of one step.
    """
    ((name, way),) = case.ways.items()
    one_step = replace(case, steps=1)
    plain = timed(servers.main, one_step).seconds
    exact = timed(servers.main, one_step, way.node).seconds
    result = servers.main.run(case.workflow(way.node))
    gain = plain * (case.steps - 1) / (result.seconds - exact)
    count = way.node["bands"]
    figures = _traffic(case, report_of(result)) | {
        "speed-up": gain,
        "share of the formula": gain * (count + 1) / 2 / count,
    }
    return {"pipeline": {"speed-up": plain / exact}, name: figures}


def cache(case: Case, servers: Servers) -> Round:
    """Measure how much of the work that a cache skips turns into saved time."""
    ((name, way),) = case.ways.items()
    plain = timed(servers.main, case)
    cached = timed(servers.main, case, way.node)
    report = report_of(cached)
    if "speedup" in report:
        skipped = 1 - 1 / report["speedup"]
    else:
        skipped = report["skipped_blocks"] / report["blocks"]
    gain = plain.seconds / cached.seconds
    return {
        name: {"speed-up": gain, "work skipped": skipped, "share gained": (1 - 1 / gain) / skipped}
    }


def overhead(case: Case, servers: Servers) -> Round:
    """Measure a model call's time in ComfyUI, less the slowest rank's time inside the model."""
    reports = {
        name: report_of(timed(servers.main, case, way.node)) for name, way in case.ways.items()
    }
    return {
        name: {"milliseconds a call": 1000 * report["overhead_seconds"]}
        for name, report in reports.items()
    }


def nothing_chosen(case: Case, servers: Servers) -> Round:
    """Return what the node adds to a sampler's call, with its report, as the median of some
    prompts.
    """

    def seconds_added(node: Inputs) -> float:
        workflow = case.workflow(node)
        accelerate = workflow[f"Blockstride{case.kind}"]["inputs"]
        sampler = workflow["KSampler"]["inputs"]
        for name, reader in (("outer", accelerate), ("inner", sampler)):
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
    """Measure a rank's peak memory while it loads its share of the weights.

    The file is in half precision. A CPU casts it, so there a rank's weights are all private memory.
    """
    figures: Round = {}
    for name, way in case.ways.items():
        with servers.fresh() as server, ThreadPoolExecutor(1) as thread:
            # A tiny model starts the ranks.
            server.run(variant(cache=False, devices=way.node["devices"]))
            processes = _ranks_of(server)
            before = [_private(rank) for rank in processes]
            growth = 0
            run = thread.submit(server.run, case.workflow(way.node, warm_up=True))
            while not run.done():
                for rank, start in zip(processes, before, strict=True):
                    growth = max(growth, _private(rank) - start)
                time.sleep(0.002)
            held = max(report_of(run.result())["weight_bytes"])
            unsplit = server.run(case.workflow({**way.node, name: 1, "ulysses": 2}, warm_up=True))
            whole = report_of(unsplit)["weight_bytes"][0]
            peak = held if torch.cuda.is_available() else growth
            figures[name] = {
                "MB held": held / 1e6,
                "MB at the peak": peak / 1e6,
                "share of the model": peak / whole,
            }
    return figures


def error_of(result: Result, reference: Result) -> float:
    """Return the largest absolute difference between the tensors that two runs saved."""
    actual = torch.load(result.outputs["RigSave"]["saved"][0])
    expected = torch.load(reference.outputs["RigSave"]["saved"][0])
    return float((actual - expected).abs().max())


def _on_two(result: Result) -> Result:
    """Return the result, or end the case if it did not run on two ranks."""
    for report in result.reports().values():
        if len(report["devices"]) != 2:
            raise SystemExit(f"The ranks were not used: {report['notices']}")
    return result


def stage(case: Case, servers: Servers) -> Round:
    """Measure a stage other than the denoiser on two ranks, against the stock node."""
    ((name, way),) = case.ways.items()
    stock = timed(servers.main, case)
    parallel = _on_two(timed(servers.main, case, way.node))
    plain = stock.seconds
    figures = {"largest error": error_of(parallel, stock)}
    if held := report_of(parallel).get("weight_bytes"):
        figures["share of the weights"] = max(held) / report_of(parallel)["model_bytes"]
    ceiling = 2 * plain / _two_at_once(case, servers)
    return {
        "plain": {"seconds": plain, "ceiling": ceiling},
        name: figures | {"speed-up": plain / parallel.seconds},
    }


def control(case: Case, servers: Servers) -> Round:
    """Measure a whole run in which three of four blocks are the ControlNet's."""
    plain = timed(servers.main, case)
    figures: Round = {"plain": {"seconds": plain.seconds}}
    for name, way in case.ways.items():
        result = _on_two(timed(servers.main, case, way.node))
        figures[name] = {
            "largest error": error_of(result, plain),
            "speed-up": plain.seconds / result.seconds,
        }
    return figures


def _with_peak(server: Server, case: Case, node: Inputs | None = None) -> tuple[Result, int]:
    """Return a run and the bytes that it adds to the host, or to the fullest rank."""

    def run(workflow: Workflow) -> Result:
        peaks = {"class_type": "RigPeaks", "inputs": workflow["RigSave"]["inputs"]}
        return server.run(workflow | {"RigPeaks": peaks})

    warm_up_node = {**node, "mode": "exact"} if node and "mode" in node else node
    run(case.workflow(warm_up_node, warm_up=True))
    result = _on_two(run(case.workflow(node)))
    host, *ranks = result.outputs["RigPeaks"]["peaks"]
    return result, max(ranks) if result.reports() else host


def peak(case: Case, servers: Servers) -> Round:
    """Measure each way's peak memory against the plain run's."""
    with servers.fresh() as server:
        plain, plain_peak = _with_peak(server, case)
        figures: Round = {"plain": {"MB at the peak": plain_peak / 1e6}}
        for name, way in case.ways.items():
            result, way_peak = _with_peak(server, case, way.node)
            figures[name] = {
                "speed-up": plain.seconds / result.seconds,
                "share of the plain peak": way_peak / plain_peak,
            }
    return figures


def frames(case: Case, servers: Servers) -> Round:
    """Compare 17 frames with 169.

    That is a little under ten times as many, so the time is scaled up to ten times.
    """
    ((name, way),) = case.ways.items()
    channels, _, *size = case.subject.latent
    long = replace(case, subject=replace(case.subject, latent=(channels, 43, *size)))
    with servers.fresh() as server:
        short_before, _ = _with_peak(server, case, way.node)
        long_run, long_peak = _with_peak(server, long, way.node)
        short_after, short_peak = _with_peak(server, case, way.node)
    longer = long_run.seconds / (short_before.seconds + short_after.seconds) * 2 * 170 / 169
    return {
        name: {
            "MB at the peak": short_peak / 1e6,
            "times the memory": long_peak / short_peak,
            "times as long": longer,
        }
    }


def warm(case: Case, servers: Servers) -> Round:
    """Measure what a warm pool adds, on inputs so small that the model takes next to no time."""
    ((name, way),) = case.ways.items()

    def seconds(node: Inputs | None) -> float:
        return statistics.median(
            [servers.main.run(case.workflow(node, warm_up=True)).seconds for _ in range(8)][1:]
        )

    plain = seconds(None)
    return {"plain": {"seconds": plain}, name: {"seconds added": seconds(way.node) - plain}}


def mapped(case: Case, servers: Servers) -> Round:
    """Measure how much memory four ranks add for weights that they map from one file.

    A process's proportional memory (PSS) counts its fraction of each shared page.
    """
    ((name, way),) = case.ways.items()
    with servers.fresh() as server:
        tiny = variant(cache=False, devices=way.node["devices"])
        config = next(
            node for node in tiny.values() if node["class_type"] == "BlockstrideParallelConfig"
        )
        config["inputs"]["ulysses"] = 4
        server.run(tiny)
        before = sum(rank.memory_full_info().pss for rank in _ranks_of(server))
        size = report_of(server.run(case.workflow(way.node, warm_up=True)))["weight_bytes"][0]
        added = sum(rank.memory_full_info().pss for rank in _ranks_of(server)) - before
    return {name: {"MB of weights": size / 1e6, "times the model": added / size}}


def _private(process: psutil.Process) -> int:
    """Return the resident bytes that a process shares with no other."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
