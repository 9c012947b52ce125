"""Tells ranks what is proved for a call, and draws the conclusions from what they find."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from ..base.errors import CannotSend, ReplanRequired
from ..base.notices import Notice
from ..base.numerics import FOUR_BIT_NOISE, float_tensors
from ..comm.layout import MODEL_PARALLEL, SEQUENCE
from ..split import strategies
from ..split.state import SplitFindings, SplitOptions
from ..split.strategies import (
    APART,
    BATCH,
    BETWEEN,
    FROM_SPEC,
    GATHER_KV,
    NO_GATHER_KV,
    REPLICATED,
    STRATEGIES,
    TOGETHER,
    USUAL,
)
from .host import Host, HostCall
from .placement import Placement
from .proofs import Proofs
from .rank_jobs import RankReply, StateChange

_MODEL_NOISE_FACTOR = 10
"""How many times a block's rounding error a whole model's may be."""
_MAX_MODEL_NOISE = 0.1


class CallProof(NamedTuple):
    """What is proved for calls of one kind, and the key under which that is stored."""

    key: str
    splitting: SplitOptions

    @property
    def is_all_by_spec(self) -> bool:
        """Whether nothing is known against splitting the whole model as its spec says."""
        proved = self.splitting.strategies
        return proved.get(BETWEEN) != TOGETHER and strategies.are_all_by_spec(proved)


class Validator:
    """Validates the calls of one placement, on the host."""

    def __init__(self, host: Host, placement: Placement, proofs: Proofs) -> None:
        self._host = host
        self._placement = placement
        self._layout = placement.layout
        self._proofs = proofs
        self._totals: Counter[str] = Counter()
        """The sums of `SplitFindings.counts`, with the numbers of calls and auxiliary calls."""
        self._state_version = 1
        self._slowing_patch = ""
        """The first patch under which some block needed a fallback strategy."""
        self._gathered_between_blocks = False
        self.is_sound = False
        """Whether the latest call was usable and free of NaN."""

    def proof_for(self, call: HostCall, part_count: int) -> CallProof:
        """Return what is proved for a call whose batch is cut into so many parts."""
        workload = self._host.workload
        placement = self._placement
        proofs = self._proofs
        state_sync = self._host.state_sync
        if state_sync and state_sync.version > self._state_version:
            self._state_version = state_sync.version
            proofs.model_has_changed()

        key = proofs.call_key(
            str([self._layout.degrees[axis] for axis in MODEL_PARALLEL]),
            str(placement.dtype),
            str(strategies.describe_model_arguments(call.arguments)),
            str(workload.fingerprint) if call.constraints.patch else "",
        )
        # Checking the batch takes another call, which would overwrite the keys in a store.
        checks_batch = part_count > 1 and BATCH not in proofs[None] and not call.store
        splits_blocks = not workload.has_cp_plan
        splitting = SplitOptions(
            proofs[key],
            placement.records,
            placement.least_work,
            proofs.noise,
            splits_blocks,
            checks_batch,
        )
        return CallProof(key, splitting)

    def check_replies(self, proof: CallProof, call: HostCall, replies: Sequence[RankReply]) -> None:
        """Store what the ranks have found in a call.

        Raises `ReplanRequired` or `CannotSend` if the call's output can't be used.
        """
        self.is_sound = False
        all_findings = [reply.findings for reply in replies]
        if any(findings.batch_failed for findings in all_findings):
            self._refuse_batch_split()
        counts = self._block_counts(all_findings)
        auxiliary_counts = all_findings[0].asides
        has_nan = any(findings.saw_nan for findings in all_findings)
        tested_mixing = any(findings.probes_between_blocks for findings in all_findings)

        if has_nan and tested_mixing:
            self._proofs.add(proof.key, {BETWEEN: TOGETHER})
            raise ReplanRequired
        if has_nan and (counts[GATHER_KV] or auxiliary_counts[GATHER_KV]):
            self._proofs.add(proof.key, {NO_GATHER_KV: NO_GATHER_KV})
            raise ReplanRequired
        self._check_state(call, replies)

        proved = _slowest_strategies(all_findings)
        if tested_mixing:
            proved[BETWEEN] = APART
        self._proofs.add(proof.key, proved)

        if not self._slowing_patch and (counts[GATHER_KV] or counts[REPLICATED]):
            self._slowing_patch = call.constraints.patch
        if call.constraints.between_blocks or proof.splitting.strategies.get(BETWEEN) == TOGETHER:
            self._gathered_between_blocks = True
        self._check_work_is_shared(proof, counts)
        self._totals += counts + Counter({"calls": 1, "asides": auxiliary_counts.total()})

        is_news = self._proofs.learn_usual_strategy(counts)
        if is_news and self._placement.would_differ(self._proofs[None][USUAL]):
            raise ReplanRequired
        self.is_sound = not has_nan

    def _block_counts(self, all_findings: Sequence[SplitFindings]) -> Counter[str]:
        """Count each block once, by the first rank of each stage of the first model group."""
        group_size = self._layout.size(*MODEL_PARALLEL)
        stage_size = group_size // self._layout.size("pipeline")
        counts: Counter[str] = Counter()
        for findings in all_findings[:group_size:stage_size]:
            counts += findings.counts
        return counts

    def _check_work_is_shared(self, proof: CallProof, counts: Counter[str]) -> None:
        """Refuse ranks that only share tokens, if each did all the work of the first call."""
        shares_only_tokens = self._layout.size(*SEQUENCE) == self._layout.size()
        is_first_call = not self._totals
        has_shared = counts[FROM_SPEC] or counts["shared"]
        if proof.splitting.splits and shares_only_tokens and is_first_call and not has_shared:
            raise CannotSend("it has no blocks whose work can be shared")

    def _check_state(self, call: HostCall, replies: Sequence[RankReply]) -> None:
        """Take over the state that a call has changed, or raise if this layout can't keep it."""
        state_change = max(reply.state_change for reply in replies)
        if state_change == StateChange.NONE:
            return
        workload = self._host.workload
        if self._layout.size("cfg", "data") > 1:
            name = call.constraints.patch or "The model"
            workload.constraints = workload.constraints._replace(
                branches=name, batch=f"{name} keeps state or draws random numbers"
            )
            raise ReplanRequired
        if self._layout.pipeline > 1 and state_change == StateChange.BEYOND_BLOCKS:
            raise CannotSend(
                f"{call.constraints.patch or 'it'} keeps state or draws random numbers, "
                "which a pipeline's stages can't share"
            )
        changes = next(reply.changes for reply in replies if reply.output is not None)
        if self._layout.pipeline == 1 and self._host.state_sync and changes:
            self._host.state_sync.take_over(changes, workload.device)

    def compare_batch(self, apart: Any, together: Any) -> None:
        """Compare the same samples from shares of a batch and from one call, and store the result.

        Raises `ReplanRequired` if they differ.
        """
        tolerance = min(_MODEL_NOISE_FACTOR * self._proofs.noise, _MAX_MODEL_NOISE)
        if not _outputs_match(apart, together, tolerance):
            self._refuse_batch_split()
        self._proofs.add(None, {BATCH: APART})

    def _refuse_batch_split(self) -> NoReturn:
        self._proofs.add(None, {BATCH: TOGETHER})
        raise ReplanRequired

    def fallback_strategies(self) -> list[str]:
        """Return the strategies that need no spec, of those that blocks have run by."""
        return [strategy for strategy in (GATHER_KV, REPLICATED) if self._totals[strategy]]

    def figures(self) -> dict[str, Any]:
        """Return the report's figures on how the blocks were split."""
        return {
            "splits": {strategy: self._totals[strategy] for strategy in STRATEGIES},
            "proved_blocks": self._totals["proved"],
            "asides": self._totals["asides"],
        }

    def notices(self) -> list[Notice]:
        """Return what the user should know about how the blocks were split."""
        workload = self._host.workload
        uses_spec = workload.spec and self._placement.records
        fallbacks = " or ".join(self.fallback_strategies())
        notices = []
        if fallbacks and uses_spec:
            notices.append(self._wrong_spec_notice(fallbacks))
        elif fallbacks and self._placement.records:
            text = f"{workload.why_no_spec}, so its blocks ran {fallbacks}."
            notices.append(Notice("split_without_spec", text))

        exchanges_tokens = self._layout.size("pipeline", *SEQUENCE) > 1
        if self._gathered_between_blocks and uses_spec and exchanges_tokens:
            text = (
                "A patch runs between blocks, so ranks also exchanged all tokens after each block."
            )
            notices.append(Notice("patch_between_blocks", text))
        if self._totals[FROM_SPEC] and self._proofs.noise == FOUR_BIT_NOISE:
            text = (
                "With 4-bit weights, the proof of the record sees only gross faults. "
                "Turn records off to go without."
            )
            notices.append(Notice("weak_proof_with_4_bits", text))
        return notices

    def _wrong_spec_notice(self, fallbacks: str) -> Notice:
        totals = self._totals
        block_calls = sum(totals[strategy] for strategy in STRATEGIES)
        share = (totals[GATHER_KV] + totals[REPLICATED]) / block_calls
        model = f"the model under {self._slowing_patch}" if self._slowing_patch else "this model"
        return Notice(
            "spec_fails_for_some_blocks",
            f"The record does not hold for {share:.0%} of the blocks of {model}, "
            f"so those ran {fallbacks}, which is slower.",
        )


def _slowest_strategies(all_findings: Sequence[SplitFindings]) -> dict[str, str]:
    """Return each newly proved block's strategy. Where ranks differ, the slowest one counts."""
    proved = [entry for findings in all_findings for entry in findings.strategies.items()]
    return dict(sorted(proved, key=lambda entry: STRATEGIES.index(entry[1])))


def _outputs_match(actual: Any, expected: Any, tolerance: float) -> bool:
    """Return whether two outputs have the same tensors, within a relative error."""
    actual_tensors = float_tensors(actual)
    expected_tensors = float_tensors(expected)
    if not actual_tensors or len(actual_tensors) != len(expected_tensors):
        return False
    for tensor, reference in zip(actual_tensors, expected_tensors, strict=True):
        if tensor.shape != reference.shape:
            return False
        if (tensor - reference).float().norm() > tolerance * reference.float().norm():
            return False
    return True
