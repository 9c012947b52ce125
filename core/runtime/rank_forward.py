"""The model's forward on a rank, which shares each pass with the rest of its model group."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ..base.errors import SpecMismatch
from ..base.torch_private import tree_map, tree_map_only
from ..comm.layout import SEQUENCE
from ..models.block_hooks import (
    AuxiliaryHook,
    BlockCall,
    BlockHook,
    call_directly,
    reject_unlisted_arguments,
)
from ..parallel.pipefusion import BandSharding, KVBuffers
from ..parallel.pipeline import Pipeline
from ..parallel.sequence import SequenceSharding
from ..split.replicated import BLOCK_AXES
from ..split.state import SplitFindings, SplitOptions
from ..split.strategies import BETWEEN, TOGETHER, are_all_by_spec
from .adapter import ForwardPass, PreparedCall
from .pass_hooks import install_hooks, route_attention_without_spec, wrap_blocks
from .rank_state import RankState
from .splitter import Splitter


class RankForward:
    """Makes the passes of one model call: one for each of PipeFusion's bands, or else just one.

    From the outside in, a block's hooks are the token sharding, the runners' hooks, the pipeline,
    the splitter, and the host's way to the attention.
    """

    def __init__(
        self,
        state: RankState,
        prepared: PreparedCall,
        splitting: SplitOptions | None,
        band_memory: KVBuffers | None,
        findings: SplitFindings,
    ) -> None:
        self._state = state
        self._prepared = prepared
        self._splitting = splitting
        self._band_memory = band_memory
        self._findings = findings
        self._strategies: Mapping[str, str] = splitting.strategies if splitting else {}
        self._spec = state.context.spec if not splitting or splitting.records else None
        """The spec to split by. A pass may hook the blocks by a spec even if this is None."""
        self._pipelines: list[Pipeline] = []
        """One for each pass so far, under pipeline parallelism."""

    @property
    def finishing_stage(self) -> int:
        """The pipeline stage that has the model's output."""
        return self._pipelines[-1].output_stage if self._pipelines else 0

    def wait_for_sends(self) -> None:
        """Wait until everything that this stage has handed to other stages is sent."""
        for pipeline in self._pipelines:
            for wait in pipeline.sending:
                wait()

    def run(self, forward_pass: ForwardPass) -> Any:
        """Make one pass, and return the model's output."""
        model = self._state.context.model
        forward_pass = self._with_sharding(forward_pass)
        sharding = forward_pass.sharding
        hooks: list[BlockHook] = [sharding] if sharding else []
        hooks += forward_pass.hooks
        pipeline = None
        if forward_pass.mesh.size("pipeline") > 1:
            pipeline = self._new_pipeline(forward_pass)
            hooks.append(pipeline)

        args = self._prepared.args
        kwargs = self._prepared.kwargs
        if forward_pass.band < forward_pass.bands - 1:
            # A model may change its arguments, which the next band needs again.
            args = tree_map_only(Tensor, Tensor.clone, args)
            kwargs = tree_map(lambda leaf: leaf, kwargs)

        with ExitStack() as stack:
            inner_hooks, auxiliary_hook = self._inner_hooks(stack, forward_pass)
            if pipeline is not None:
                auxiliary_hook = partial(pipeline.aside, auxiliary_hook)
            install_hooks(stack, model, forward_pass, hooks + inner_hooks, auxiliary_hook)
            if isinstance(sharding, BandSharding) and forward_pass.bands > 1:
                stack.enter_context(
                    sharding.running_embedders_once(model, self._state.band_memories.opening)
                )
            output = self._prepared.function(*args, **kwargs)

        if sharding and not sharding.gathered:
            raise SpecMismatch("it left out its last block, where ranks join their tokens")
        return output

    def _needs_all_tokens_between_blocks(self, forward_pass: ForwardPass) -> bool:
        """Return whether a patch or the model itself may look at any token between two blocks."""
        return (
            forward_pass.constraints.between_blocks
            or bool(self._spec and self._spec.alternating)
            or self._strategies.get(BETWEEN) == TOGETHER
        )

    def _with_sharding(self, forward_pass: ForwardPass) -> ForwardPass:
        """Return the pass with the hook that cuts out this rank's tokens, if it needs one."""
        spec = self._spec
        mesh = forward_pass.mesh
        depth = self._state.depth
        if not spec:
            return forward_pass
        if self._band_memory is not None:
            band = BandSharding(
                spec, depth, mesh, self._band_memory, forward_pass.band, forward_pass.bands
            )
            return replace(forward_pass, sharding=band)
        if mesh.size(*SEQUENCE) == 1:
            return forward_pass

        needs_all_tokens = self._needs_all_tokens_between_blocks(forward_pass)
        gathers = needs_all_tokens or not are_all_by_spec(self._strategies)
        # Until it is known whether tokens mix between blocks, NaN in other ranks' tokens tests it.
        tests_mixing = bool(self._splitting) and not gathers and BETWEEN not in self._strategies
        self._findings.probes_between_blocks = tests_mixing
        return replace(
            forward_pass, sharding=SequenceSharding(spec, depth, mesh, gathers, tests_mixing)
        )

    def _new_pipeline(self, forward_pass: ForwardPass) -> Pipeline:
        needs_all_tokens = self._needs_all_tokens_between_blocks(forward_pass)
        hooks_read = forward_pass.reads

        def is_output_read(call: BlockCall) -> bool:
            if hooks_read and not needs_all_tokens:
                return hooks_read(call)
            return needs_all_tokens

        state = self._state
        group = forward_pass.mesh.group("pipeline")
        pipeline = Pipeline(state.stage_of_block, group, state.pipeline_forms, is_output_read)
        self._pipelines.append(pipeline)
        return pipeline

    def _inner_hooks(
        self, stack: ExitStack, forward_pass: ForwardPass
    ) -> tuple[list[BlockHook], AuxiliaryHook]:
        """Return the hooks inside the pipeline's, and the hook for auxiliary calls."""
        shares_blocks = forward_pass.mesh.size(*BLOCK_AXES) > 1
        if shares_blocks and self._splitting and self._splitting.splits:
            return self._splitter_hooks(stack, forward_pass, self._splitting)

        # With no splitter to prove the sharding, at least refuse arguments that the spec lacks.
        hooks: list[BlockHook] = [reject_unlisted_arguments] if forward_pass.sharding else []
        hooks += self._prepared.inside(stack, forward_pass)
        if not shares_blocks:
            route_attention_without_spec(stack, self._state.context, forward_pass)
        return hooks, call_directly

    def _splitter_hooks(
        self, stack: ExitStack, forward_pass: ForwardPass, splitting: SplitOptions
    ) -> tuple[list[BlockHook], AuxiliaryHook]:
        """Put a splitter around every block, and return its block hooks and its auxiliary hook."""
        state = self._state
        splitter = Splitter(
            forward_pass,
            splitting,
            state.splitter_state,
            self._findings,
            state.adapter,
            state.context.device,
        )
        attention = splitter.attention if forward_pass.attention else None
        host_hooks = self._prepared.inside(stack, replace(forward_pass, attention=attention))

        hooks: list[BlockHook] = []
        auxiliary_hook: AuxiliaryHook = call_directly
        if self._spec:
            hooks.append(partial(splitter.with_spec, host_hooks))
            auxiliary_hook = splitter.aside
        else:
            if forward_pass.attention:
                hooks.append(splitter.track_block_call)
            wrap_blocks(stack, state.context.inspected_blocks, splitter.without_spec)
        if forward_pass.constraints.patch:
            stack.enter_context(splitter.agreement.collective_reads())
        return hooks, auxiliary_hook
