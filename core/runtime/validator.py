"""Tells ranks what is proved for a call, and draws the conclusions from what they find."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..base.errors import CannotSend, ReplanRequired
from ..base.numerics import FOUR_BITS, numbers
from ..comm.layout import MODEL_PARALLEL, SEQUENCE
from ..split import strategies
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
from .engine import Reply
from .host import Host, HostCall
from .placement import Placement
from .proofs import Proofs
from .splitter import Splitting

_WHOLE_CALL = 10, 0.1  # a whole model's rounding, in times a block's, and at most


class Case(NamedTuple):
    key: str
    splitting: Splitting

    @property
    def by_spec(self) -> bool:
        known = self.splitting.strategies
        return known.get(BETWEEN) != TOGETHER and strategies.are_all_by_spec(known)


class Validator:
    """For one placement."""

    def __init__(self, host: Host, placement: Placement, proofs: Proofs) -> None:
        self._host, self._placement, self._layout, self._proofs = (
            host,
            placement,
            placement.layout,
            proofs,
        )
        self._counts, self._version, self._patch = Counter[str](), 1, ""
        self._between = False
        self.is_sound = False

    def case(self, call: HostCall, parts: int) -> Case:
        host, proofs, placement = self._host, self._proofs, self._placement
        if host.state_sync and host.state_sync.version > self._version:
            self._version = host.state_sync.version
            proofs.model_has_changed()
        patches = str(host.workload.fingerprint) if call.constraints.patch else ""
        degrees = [self._layout.degrees[axis] for axis in MODEL_PARALLEL]
        key = proofs.key(
            str(degrees),
            str(placement.dtype),
            str(strategies.of_arguments(call.arguments)),
            patches,
        )
        tries_batch = (
            parts > 1 and BATCH not in proofs[None] and not call.store
        )  # which the trial would overwrite
        splits = not host.workload.has_cp_plan
        return Case(
            key,
            Splitting(
                proofs[key],
                placement.records,
                placement.least_work,
                proofs.noise,
                splits,
                tries_batch,
            ),
        )

    def hear(self, case: Case, call: HostCall, replies: Sequence[Reply]) -> None:
        """Raises `ReplanRequired` or `CannotSend` if the call's result can't be used."""
        findings, proofs, self.is_sound = [reply.findings for reply in replies], self._proofs, False
        if any(one.batch_failed for one in findings):
            self.compare_batch(None, None)
        of_each_stage = findings[
            : self._layout.size(*MODEL_PARALLEL) : self._layout.size(*MODEL_PARALLEL[1:])
        ]
        counts = sum((one.counts for one in of_each_stage), Counter[str]())
        spoiled, tried = (
            any(one.spoiled for one in findings),
            any(one.tries_between for one in findings),
        )
        if spoiled and (tried or counts[GATHER_KV] or findings[0].asides[GATHER_KV]):
            proofs.add(case.key, {BETWEEN: TOGETHER} if tried else {NO_GATHER_KV: NO_GATHER_KV})
            raise ReplanRequired
        self._mind_state(call, replies)
        found = sorted(
            (one for some in findings for one in some.strategies.items()),
            key=lambda one: STRATEGIES.index(one[1]),
        )
        proofs.add(case.key, dict(found) | ({BETWEEN: APART} if tried else {}))
        if counts[GATHER_KV] or counts[REPLICATED]:
            self._patch = self._patch or call.constraints.patch
        self._between |= (
            call.constraints.between_blocks or case.splitting.strategies.get(BETWEEN) == TOGETHER
        )
        only_tokens = case.splitting.splits and self._layout.size(*SEQUENCE) == self._layout.size()
        if only_tokens and not (self._counts or counts[FROM_SPEC] or counts["shared"]):
            raise CannotSend("it has no blocks whose work can be shared")
        self._counts += counts + Counter(calls=1, asides=findings[0].asides.total())
        if proofs.learn_the_usual(counts) and self._placement.would_differ(proofs[None][USUAL]):
            raise ReplanRequired
        self.is_sound = not spoiled

    def _mind_state(self, call: HostCall, replies: Sequence[Reply]) -> None:
        load, name = self._host.workload, call.constraints.patch or "The model"
        if not (state := max(reply.keeps_state for reply in replies)):
            return
        if self._layout.size("cfg", "data") > 1:
            load.constraints = load.constraints._replace(
                branches=name, batch=f"{name} keeps state or draws random numbers"
            )
            raise ReplanRequired
        if self._layout.pipeline > 1 and state > 1:
            raise CannotSend(
                f"{call.constraints.patch or 'it'} keeps state or draws random numbers, which a pipeline's stages can't share"
            )
        changes = next(reply.changes for reply in replies if reply.output is not None)
        if self._layout.pipeline == 1 and self._host.state_sync and changes:
            self._host.state_sync.take_over(changes, load.device)

    def compare_batch(self, apart: Any, together: Any) -> None:
        """The same samples, from shares of a batch and from one call."""
        apart, together = numbers(apart), numbers(together)
        limit = min(_WHOLE_CALL[0] * self._proofs.noise, _WHOLE_CALL[1])
        pairs = list(zip(apart, together, strict=False)) if len(apart) == len(together) else []
        same = pairs and not any(
            a.shape != b.shape or (a - b).float().norm() > limit * b.float().norm()
            for a, b in pairs
        )
        self._proofs.add(None, {BATCH: APART if same else TOGETHER})
        if not same:
            raise ReplanRequired

    @property
    def free_splits(self) -> list[str]:
        return [split for split in (GATHER_KV, REPLICATED) if self._counts[split]]

    @property
    def figures(self) -> dict[str, Any]:
        return {
            "splits": {split: self._counts[split] for split in STRATEGIES},
            "proved_blocks": self._counts["proved"],
            "asides": self._counts["asides"],
        }

    @property
    def notices(self) -> list[str]:
        load, counts, found = self._host.workload, self._counts, []
        how, by_spec = " or ".join(self.free_splits), load.spec and self._placement.records
        if how and by_spec:
            share = (counts[GATHER_KV] + counts[REPLICATED]) / sum(
                counts[split] for split in STRATEGIES
            )
            model = f"the model under {self._patch}" if self._patch else "this model"
            fault = f"The record does not hold for {share:.0%} of the blocks of {model}"
            found.append(f"{fault}, so those ran {how}, which is slower.")
        elif how and self._placement.records:
            found.append(f"{load.why_no_spec}, so its blocks ran {how}.")
        if self._between and by_spec and self._layout.size("pipeline", *SEQUENCE) > 1:
            found.append(
                "A patch runs between blocks, so ranks also exchanged all tokens after each block."
            )
        if counts[FROM_SPEC] and self._proofs.noise == FOUR_BITS:
            found.append(
                "With 4-bit weights, the proof of the record sees only gross faults. Turn records off to go without."
            )
        return found
