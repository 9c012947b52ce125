"""The jobs that a host sends to its ranks during a run, and the messages that go with them.

A run is `begin`, any number of `sync_state` and `evaluate`, and `end`.
"""

import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from ..base.errors import ExchangeError, RanksDisagreed, SpecMismatch
from ..base.model_call import Constraints
from ..base.numerics import has_nan
from ..comm.cards import synchronize
from ..comm.mesh import Mesh, ModelGroup
from ..models.spec import ModelSpec
from ..parallel.pipefusion import PipeFusionCall
from ..split.agreement import Agreement
from ..split.replicated import BLOCK_AXES
from ..split.state import SplitFindings, SplitOptions
from ..split.strategies import STRATEGIES
from ..workers.pickling import PackedObject
from ..workers.rank import Rank
from ..workers.state_update import StateUpdate
from .adapter import Adapter, ForwardPass
from .rank_forward import RankForward
from .rank_state import RankState
from .runner import MakeRunner, chain_runners

_MAX_CAUSE_LENGTH = 300

_Changes = list[tuple[Any, Any]]
"""What a call has changed: each owner with its new attributes. A module is named by its path."""


class RankCall(NamedTuple):
    """One model group's part of a model call, as each of its ranks gets it."""

    payload: Any
    model_group: ModelGroup
    constraints: Constraints
    call_args: Mapping[str, Any] = {}
    """The arguments for each runner that takes part, by its optimization's name."""
    fusing: PipeFusionCall | None = None
    """PipeFusion's arguments, if the call may run in bands."""
    splitting: SplitOptions | None = None
    """What is proved for the call. Without it, the spec is trusted and no state is watched."""


class StateChange(IntEnum):
    """How far a call's changes to the state of the model and its patches reach."""

    NONE = 0
    IN_BLOCKS = 1
    """Only attributes of modules within blocks have changed."""
    BEYOND_BLOCKS = 2


class RankReply(NamedTuple):
    """One rank's answer to a `RankCall`."""

    output: Any
    """The model's output from one rank of the group, and None from the others."""
    findings: SplitFindings
    all_stats: Mapping[str, Any] = {}
    """The stats of each runner that took part."""
    in_bands: bool = False
    seconds: float = 0
    waited_seconds: float = 0
    """The part of `seconds` in which it waited for other ranks."""
    sent_bytes: int = 0
    memory_bytes: int = 0
    changes: PackedObject | None = None
    """The changed state, for `StateSync.take_over`. It comes with the output."""
    state_change: StateChange = StateChange.NONE
    kernel_speeds: Mapping[str, str] = {}


def begin(
    rank: Rank,
    make_adapter: Callable[[Rank], Adapter],
    key: Hashable,
    spec: ModelSpec | None,
    runner_factories: Mapping[str, MakeRunner],
    kernel_speeds: Mapping[str, str] = {},
) -> None:
    """Start a run on this rank. The first of the `runner_factories` makes the outermost runner."""
    rank.kept[key] = RankState(rank, make_adapter(rank), spec, runner_factories, kernel_speeds)


def end(rank: Rank, key: Hashable) -> None:
    """Free what this rank holds for a run, if it holds anything."""
    state = rank.kept.pop(key, None)
    if state:
        state.close()


def sync_state(rank: Rank, key: Hashable, update: StateUpdate) -> None:
    """Apply what has changed on the host to this rank's copy of the model and its patches."""
    rank.kept[key].replica.apply(update)


def evaluate(rank: Rank, key: Hashable, call: RankCall) -> RankReply:
    """Make this rank's part of a model call."""
    state: RankState = rank.kept[key]
    start = time.perf_counter()
    sent_before = rank.sent
    rank.reset_wait_time()

    mesh = state.mesh_for(call.model_group)
    exchanges = state.adapter.exchanges
    if exchanges and mesh.size("tensor") > 1:
        exchanges.group = mesh.group("tensor")
        exchanges.mesh = mesh
    band_memory = None
    in_bands = False
    if call.fusing:
        band_memory, in_bands = state.band_memories.recall(call.fusing)

    findings = SplitFindings()
    try:
        prepared = state.adapter.work(call.payload, call.model_group)
        forward = RankForward(state, prepared, call.splitting, band_memory, findings)
        output = _run_bands(state, call, mesh, forward, in_bands)
    except (SpecMismatch, ExchangeError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if call.splitting and call.splitting.probes_batch and mesh.size("pipeline") == 1:
            return RankReply(None, replace(findings, batch_failed=True))
        if call.splitting and call.constraints.patch:
            # If the fault is the patch's own, the host meets it again in one process.
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:_MAX_CAUSE_LENGTH]
            raise RanksDisagreed(f"it failed on the ranks ({cause})") from error
        raise
    forward.wait_for_sends()

    has_output = mesh.index("pipeline") == forward.finishing_stage
    sends_output = has_output and mesh.index(*BLOCK_AXES) == 0
    changes: _Changes = []
    if call.splitting:
        changes = state.replica.changes()
        finished_output = output if has_output else None
        findings.saw_nan |= has_nan(finished_output)
        if mesh.size(*BLOCK_AXES) > 1:
            _check_agreement(state, mesh, call.splitting, finished_output, changes, findings)
    packed_changes = state.replica.packed(changes) if changes and sends_output else None
    state_change = _reach_of(changes, state)

    synchronize(rank.device)  # for the timing; copying the reply would wait anyway
    return RankReply(
        output=output if sends_output else None,
        findings=findings,
        all_stats={name: state.runners[name].stats for name in call.call_args},
        in_bands=in_bands,
        seconds=time.perf_counter() - start,
        waited_seconds=rank.waited(),
        sent_bytes=rank.sent - sent_before,
        memory_bytes=rank.memory(),
        changes=packed_changes,
        state_change=state_change,
        kernel_speeds=state.context.kernel_speeds,
    )


def rehearse(rank: Rank, key: Hashable, call: RankCall) -> RankReply:
    """Make a call whose output is only compared. This name marks it as such in a stack trace."""
    return evaluate(rank, key, call)


def _run_bands(
    state: RankState, call: RankCall, mesh: Mesh, forward: RankForward, in_bands: bool
) -> Any:
    """Make a pass through the runners and the model for each band, and return the last output."""
    bands = call.model_group.layout.bands if in_bands else 1
    proceed = chain_runners(state.runners, call.call_args, forward.run)
    has_patches = bool(call.constraints.patch)
    with state.replica.watching(has_patches) if call.splitting else nullcontext():
        for band in range(bands):
            output = proceed(ForwardPass(mesh, call.constraints, state.context.spec, band, bands))
    return output


def _check_agreement(
    state: RankState,
    mesh: Mesh,
    splitting: SplitOptions,
    output: Any,
    changes: _Changes,
    findings: SplitFindings,
) -> None:
    """Raise unless all ranks that share the blocks have come to one output and one state."""
    splitter_state = state.splitter_state
    if any(findings.counts.get(strategy) for strategy in STRATEGIES):
        splitter_state.calls += 1
    new_values = []
    if mesh.size("pipeline") == 1:
        new_values = [list(change.values()) for _, change in changes]
    agreement = Agreement(mesh.group(*BLOCK_AXES), splitting.noise)
    agreement.meet("end", output, new_values, splitter_state.first)


def _reach_of(changes: _Changes, state: RankState) -> StateChange:
    if not changes:
        return StateChange.NONE
    in_blocks = {module for block in state.context.inspected_blocks for module in block.modules()}
    for owner, _ in changes:
        if not (isinstance(owner, str) and state.adapter.modules[owner] in in_blocks):
            return StateChange.BEYOND_BLOCKS
    return StateChange.IN_BLOCKS
