"""Compares a worker's results with ComfyUI's own, to decide whether it may be believed."""

from typing import NamedTuple

from . import values
from .jobs import Job
from .rules import Claim

_PSNR_ON_LIKE_CARDS = 60.0
_PSNR_ON_UNLIKE_CARDS = 30.0
"""Another kind of card rounds differently, and a sampler makes that grow."""


class TrialOutcome(NamedTuple):
    verified: frozenset[Claim] = frozenset()
    refuted: frozenset[Claim] = frozenset()


def judge_trial(job: Job, is_on_like_cards: bool) -> TrialOutcome:
    """Return what a finished trial has shown. That is nothing, if ComfyUI lacks the results."""
    assert job.evaluation and job.host_outputs is not None
    least_psnr = _PSNR_ON_LIKE_CARDS if is_on_like_cards else _PSNR_ON_UNLIKE_CARDS
    graph = job.prompt.graph
    compared = []
    for node in graph:
        result = job.evaluation.results.get(node.id)
        expected = job.host_outputs.get(node.id)
        if result is None or expected is None:
            continue
        for slot in graph.linked_slots[node.id]:
            if not values.are_alike(result.outputs[slot], expected[slot], least_psnr):
                return TrialOutcome(refuted=_suspects(job, node.id))
        compared.append(node.id)

    if not set(job.evaluation.results) <= graph.lineage(compared):
        return TrialOutcome()
    return TrialOutcome(verified=job.at_stake)


def _suspects(job: Job, differing_node: str) -> frozenset[Claim]:
    """Return the claims that are most likely false, given the first node whose results differ."""
    graph = job.prompt.graph
    untested = job.plan.claims - job.verified
    lineage = graph.lineage([differing_node])
    about_results = [claim for claim in untested if not claim.is_about_edits]
    about_itself = [claim for claim in about_results if claim.node.id == differing_node]
    about_ancestors = [claim for claim in about_results if claim.node.id in lineage]
    return frozenset(about_itself or about_ancestors or untested)
