"""Tells each node, after a run, what came of its request."""

from comfy.model_patcher import ModelPatcher

from ....core.base.notices import Notice, Report
from ....core.optimizations.backend import Backend
from ....core.optimizations.step_cache.auto_cache import AutoCache
from ....core.policy.precedence import CACHE, CHUNKS, COMPILE
from ....core.policy.presets import ACCELERATE
from ....core.runtime.optimization import PARALLEL
from ....core.session import failures, gains
from ....core.session.run import Run
from .host_advice import host_advice
from .node_requests import NodeRequest, ResolvedRequests, later_counts, requests_of

_NODE_KINDS = {CACHE: "cache", PARALLEL: "Parallel Config"}
"""What a notice calls two nodes of one subject, where that is not by the later one's title."""


def report_run(resolved: ResolvedRequests, run: Run, seconds: float) -> None:
    """Report to every node of a finished run. The first also speaks for what has no node."""
    for index, (name, request) in enumerate(resolved.requests.items()):
        report = _report_of(resolved, run, name)
        if index == 0:
            report = _with_converted_compile(report, resolved, run)
            report = _with_chunks(report, run)
            if not resolved.preset:  # Accelerate's own report says what gave way.
                summary = ", and ".join([report.summary, *gains.gave_way_clauses(run.gave_way)])
                report = report._replace(summary=summary)
        if resolved.preset and name == ACCELERATE:
            advice = host_advice(resolved.patcher, resolved.preset)
            report.figures["next_step"] = run.next_step(advice)
        request.reporter.say(*report, seconds, mentions_seconds=name != ACCELERATE)
        _report_to_replaced_nodes(request)


def report_failed_plan(patcher: ModelPatcher, error: Exception) -> None:
    """Report that Accelerate, the model's only request, could not plan the run."""
    notice = Notice(
        "run_not_understood",
        "Accelerate stood aside, because it does not understand this run "
        f"({failures.describe(error)}).",
    )
    for request in requests_of(patcher).values():
        figures = {"quality": request.optimization_config.quality, "devices": []}
        request.reporter.say("changed nothing", [notice], figures)


def report_second_model(patcher: ModelPatcher) -> None:
    """Report to the nodes of a dual-model guider's second model that they had no effect."""
    text = "A dual-model guider runs its second model without this node."
    for request in requests_of(patcher).values():
        request.reporter.say("not used", [Notice("second_model_of_guider", text)])


def _report_of(resolved: ResolvedRequests, run: Run, name: str) -> Report:
    if name == PARALLEL or resolved.is_granted(name):
        report = run.summary(name)
    else:
        report = Report(AutoCache.unused if name == CACHE else Backend.unused, [], {})
    return report._replace(notices=[*resolved.notices.get(name, ()), *report.notices])


def _with_converted_compile(report: Report, resolved: ResolvedRequests, run: Run) -> Report:
    """Add what came of the user's torch.compile, if it was converted and has no node of ours."""
    if not resolved.decision.converted_compile or COMPILE in resolved.requests:
        return report
    compilation = _report_of(resolved, run, COMPILE)
    notices = list(report.notices)
    figures = report.figures
    if compilation.figures:
        text = f"TorchCompileModel was applied block by block: {compilation.summary}."
        notices.append(Notice("stock_compile_converted", text))
        figures = figures | {"compiled": compilation.figures}
    return Report(report.summary, [*notices, *compilation.notices], figures)


def _with_chunks(report: Report, run: Run) -> Report:
    """Add what came of working in chunks, which no node requests."""
    if CHUNKS not in run.optimizations:
        return report
    chunks = run.summary(CHUNKS)
    notices = [*report.notices, *chunks.notices]
    if not chunks.figures["chunked_calls"]:
        return report._replace(notices=notices)
    summary = f"{report.summary}, and {chunks.summary}"
    return Report(summary, notices, report.figures | chunks.figures)


def _report_to_replaced_nodes(request: NodeRequest) -> None:
    node_kind = _NODE_KINDS.get(request.name, f"{request.reporter.title} node")
    text = f"{later_counts(node_kind)}: node {request.reporter.node}."
    for reporter in request.replaced:
        reporter.say("not used", [Notice("replaced_by_later_node", text)])
