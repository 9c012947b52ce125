"""Runs each block by the fastest strategy that is proved for it: its spec, gather-KV or replicated.

A block without a known strategy is proved in the call that meets it. It first runs replicated, on
copies, and then by each faster strategy until one gives the same numbers. The result that counts is
that strategy's own, so a later call gives the same bits.

A proof holds only for the host's own code, and for what is declared token-wise. What other code
does in one call says nothing of the next, so a block that it can reach always runs replicated.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..attention import sdpa
from ..attention.kernel import Mask
from ..base.numerics import float_tensors, has_nan, is_close
from ..models.block_hooks import (
    BlockCall,
    BlockHook,
    BlockOutputs,
    RunBlock,
    call_through_hooks,
    unwrap,
)
from ..models.compiled import Tracing
from ..parallel.attention_routing import SelfAttentionInfo, SubstituteAttention
from ..parallel.pipefusion import BandSharding
from ..patches import foreign
from ..patches.reachability import reachable
from ..patches.rng import RngState
from ..patches.state import Snapshot, read_contents
from ..patches.views import ModuleAttributes
from ..split.agreement import Agreement
from ..split.gather_kv import GatherKV, RowPlan
from ..split.invocation import Arguments, Invocation, copy_arguments, input_tensors, write_back
from ..split.replicated import BLOCK_AXES, FindSubstitute, Replicated
from ..split.state import SplitFindings, SplitOptions, SplitterState
from ..split.strategies import (
    AUXILIARY,
    FROM_SPEC,
    GATHER_KV,
    NO_GATHER_KV,
    REPLICATED,
    describe_block_arguments,
)

if TYPE_CHECKING:
    from .adapter import Adapter, ForwardPass


class _SpecPath(NamedTuple):
    """The way to run a block by its spec, and to compare that with a run on whole tensors."""

    run: Callable[[], BlockOutputs]
    """Returns the outputs for this rank's tokens."""
    take_local: Callable[[BlockOutputs], BlockOutputs]
    """Cuts whole outputs down to the same tokens."""


class _Outcome(NamedTuple):
    """A block's outputs, which are whole unless the strategy is `FROM_SPEC`."""

    strategy: str
    outputs: Any


class Splitter:
    """Chooses, proves and runs the blocks' strategies, for one pass through the model."""

    def __init__(
        self,
        forward_pass: "ForwardPass",
        options: SplitOptions,
        state: SplitterState,
        findings: SplitFindings,
        adapter: "Adapter",
        device: torch.device,
    ) -> None:
        self._pass = forward_pass
        self._options = options
        self._state = state
        self._findings = findings
        self._adapter = adapter
        self._rng_state = RngState(device)
        self.agreement = Agreement(forward_pass.mesh.group(*BLOCK_AXES), options.noise)
        self._failures: set[tuple[object, str]] = set()
        """Each kind of block with a strategy that has failed for it, and is not tried again."""
        self._current_call: BlockCall | None = None
        """The call that the attention hook is told of, while a block runs on whole tensors."""
        self._bypasses_attention_hook = False
        self._is_in_block = False

    # The hooks that the engine installs.

    def with_spec(
        self, routing_hooks: Sequence[BlockHook], call: BlockCall, run: RunBlock
    ) -> BlockOutputs:
        """Run a block that the spec describes.

        This is the innermost block hook, but for the host's `routing_hooks`. Those route the
        attention, and take part only if the block runs by its spec.
        """
        sharding = self._pass.sharding

        def run_by_spec() -> BlockOutputs:
            with self.agreement.working_alone():
                return call_through_hooks(routing_hooks, run, call)

        is_pipefusion = isinstance(sharding, BandSharding)
        if is_pipefusion and (self._pass.bands > 1 or call.stage.role == "prelude"):
            return run_by_spec()

        block = self._make_invocation(call.block, call.args, run)
        strategy = self._known_strategy(block)
        if strategy == FROM_SPEC:
            original_call = sharding.original_call(call) if sharding else call
            if original_call:
                self._compare_inputs(block.module, _without_scratch(original_call))
            self._findings.counts[FROM_SPEC] += 1
            return run_by_spec()

        whole_call = sharding.whole_call(call) if sharding else call
        self._current_call = whole_call

        def run_whole(args: Arguments) -> BlockOutputs:
            return run(replace(whole_call, args=args))

        def take_local(outputs: BlockOutputs) -> BlockOutputs:
            return sharding.local_outputs(call, outputs) if sharding else dict(outputs)

        block = block._replace(args=whole_call.args, run=run_whole)
        if strategy is None and has_nan([whole_call.args[name] for name in call.stage.streams]):
            self._findings.saw_nan = True
        self._compare_inputs(block.module, _without_scratch(whole_call))
        spec_path = _SpecPath(run_by_spec, take_local)
        outcome = self._run(strategy, block, self._findings.counts, spec_path)
        if outcome.strategy == FROM_SPEC:
            return dict(outcome.outputs)
        return take_local(outcome.outputs)

    def without_spec(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a method of a block that no spec describes."""
        if self._is_in_block:  # one of the block's methods calls another
            return forward(*args, **kwargs)
        block = self._capture_call(module, forward, args, kwargs)
        self._compare_inputs(module, block.args)
        return self._run(self._known_strategy(block), block, self._findings.counts).outputs

    def aside(
        self,
        module: nn.Module,
        stores_keys: bool,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Make an auxiliary call of a block, which is outside the chain that the spec describes."""
        block = self._capture_call(module, forward, args, kwargs)
        block = block._replace(key=AUXILIARY + block.key)
        self._current_call = None
        # A host may decide on such calls by its free memory, in which ranks can differ.
        self.agreement.meet(block.key)
        # Stored keys must be whole on every rank, and stored only once.
        strategy = REPLICATED if stores_keys else self._known_strategy(block)
        return self._run(strategy, block, self._findings.asides).outputs

    def track_block_call(self, call: BlockCall, run: RunBlock) -> BlockOutputs:
        """Note the running block for the attention hook, where the spec is not used to split."""
        self._current_call = call
        try:
            return run(call)
        finally:
            self._current_call = None

    def attention(self, info: SelfAttentionInfo) -> SubstituteAttention | None:
        """Ask the pass's attention hook, unless a proof must go without it."""
        if self._pass.attention is None or self._bypasses_attention_hook:
            return None
        return self._pass.attention(info)

    # Describing a block's call.

    def _capture_call(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Invocation:
        """Turn a plain call of a block's method into an `Invocation`."""

        def run(arguments: Arguments) -> Any:
            positional = [arguments[index] for index in range(len(args))]
            named = {name: arguments[name] for name in kwargs}
            self._is_in_block = True
            try:
                return forward(*positional, **named)
            finally:
                self._is_in_block = False

        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        return self._make_invocation(module, arguments, run, foreign.name_of(unwrap(forward)))

    def _make_invocation(
        self, module: nn.Module, args: Arguments, run: Callable[[Any], Any], method: str = ""
    ) -> Invocation:
        patched_modules: list[nn.Module] = []
        foreign_code: list[Any] = []
        if self._pass.constraints.patch:
            patched_modules, foreign_code = self._find_patches(module, args)
        facts = [method, *describe_block_arguments(args), *map(foreign.code_digest, foreign_code)]
        call_hash = zlib.crc32(" ".join(facts).encode())
        key = f"{self._state.paths[module]} {call_hash:x}"
        return Invocation(module, args, run, patched_modules, foreign_code, key)

    def _find_patches(self, block: nn.Module, args: Arguments) -> tuple[list[nn.Module], list[Any]]:
        """Return the block's patched modules, and all foreign code that can reach the block."""
        class_patches = self._state.class_patches(self._adapter.model, block)
        patched_modules = []
        foreign_code = []
        for module in block.modules():
            # The block's own hooks run around all that is split, and so see whole tensors.
            code = _untrusted_code(foreign.patches_on(module, hooks=module is not block))
            foreign_code += code
            if code or foreign.has_changed_class(module, class_patches):
                patched_modules.append(module)
        callbacks = [value for value in args.values() if callable(value)]
        argument_patches = self._adapter.patches_in(args)
        foreign_code += _untrusted_code([*class_patches, *callbacks, *argument_patches])
        return patched_modules, foreign_code

    def _compare_inputs(self, block: nn.Module, args: Arguments) -> None:
        """Check that all ranks give a block the same whole inputs.

        That is done at once if a patch may have run before the block. Otherwise only the first
        block's inputs count, and they are compared when the model call ends.
        """
        if self._pass.constraints.patch:
            self.agreement.meet(self._state.paths[block], input_tensors(args))
        elif not self._findings.counts:
            self._state.first = self.agreement.checksum(input_tensors(args))

    # Choosing and proving a strategy.

    def _known_strategy(self, block: Invocation) -> str | None:
        """Return the strategy that the block is to run by, or None if one must first be proved."""
        if any(map(foreign.is_undeclared, block.foreign_code)):
            return REPLICATED
        stored = self._options.strategies
        strategy = self._findings.strategies.get(block.key) or stored.get(block.key)
        if strategy == GATHER_KV and NO_GATHER_KV in stored:
            return REPLICATED
        return strategy

    def _run(
        self,
        strategy: str | None,
        block: Invocation,
        counts: Counter[str],
        spec_path: _SpecPath | None = None,
    ) -> _Outcome:
        """Run a block that has whole inputs, and add the strategy that it took to `counts`."""
        outcome = None
        if strategy is None:
            outcome = self._prove(block, spec_path)
            self._findings.strategies[block.key] = outcome.strategy
            self._findings.counts["proved"] += 1
        elif strategy == GATHER_KV:
            outputs = self._run_gather_kv(block)
            if outputs is not None:
                outcome = _Outcome(GATHER_KV, outputs)
        if outcome is None:
            outcome = _Outcome(REPLICATED, self._run_on_whole_tensors(block, block.args))
        counts[outcome.strategy] += 1
        return outcome

    def _untried_strategies(self, block: Invocation, has_spec: bool) -> list[str]:
        """Return the strategies that may suit the block better than replicated, fastest first."""
        strategies = []
        if has_spec:
            strategies.append(FROM_SPEC)
        if self._pass.mesh.size("tensor") == 1 and NO_GATHER_KV not in self._options.strategies:
            strategies.append(GATHER_KV)
        return [strategy for strategy in strategies if (block.kind, strategy) not in self._failures]

    def _prove(self, block: Invocation, spec_path: _SpecPath | None) -> _Outcome:
        """Find the fastest strategy that gives the replicated run's numbers, and its outputs."""
        strategies = self._untried_strategies(block, has_spec=spec_path is not None)
        if not strategies:
            return _Outcome(REPLICATED, self._run_on_whole_tensors(block, block.args))

        state_before = self._snapshot(block)
        reads_before = self.agreement.value_reads
        trial_args = copy_arguments(block.args)
        reference_args = copy_arguments(trial_args)
        reference = self._run_on_whole_tensors(block, reference_args, plain=True)
        state_after = self._snapshot(block)
        has_read_values = self.agreement.value_reads != reads_before

        if self.agreement.all_agree(_is_pure(block, state_before, state_after, has_read_values)):
            for strategy in strategies:
                trial_path = spec_path if strategy == FROM_SPEC else None
                outputs = self._run_trial(block._replace(args=trial_args), trial_path)
                expected = trial_path.take_local(reference) if trial_path else reference
                passed = outputs is not None and self.agreement.all_agree(
                    is_close(outputs, expected, self._options.noise) and not state_after.changes()
                )
                state_after.restore()
                if passed:
                    return _Outcome(strategy, write_back(outputs, trial_args, block.args))
                self._failures.add((block.kind, strategy))
        return _Outcome(REPLICATED, write_back(reference, reference_args, block.args))

    def _run_trial(self, block: Invocation, spec_path: _SpecPath | None) -> Any:
        """Run a block by `spec_path`, or else by gather-KV. Returns None if any rank fails."""
        # The attention hook is exact only in a run's first call, so a later proof goes without it.
        self._bypasses_attention_hook = self._state.calls > 0
        if spec_path:
            # Ranks that go on notice a failed one at their next exchange, so none waits for ever.
            with self._pass.mesh.trying(self.agreement.meet):
                outputs = self.agreement.attempt(spec_path.run)
        else:
            outputs = self._run_gather_kv(block)
        self._bypasses_attention_hook = False
        return outputs

    def _snapshot(self, block: Invocation) -> Snapshot:
        """Record the RNG state, and all state that the block or its patches could change."""
        containers = [
            value
            for value in block.args.values()
            if not float_tensors(value) or isinstance(value, dict)
        ]
        attributes = [
            ModuleAttributes(module, self._adapter.is_own) for module in block.module.modules()
        ]
        objects = reachable([*block.foreign_code, *containers, *attributes], self._belongs_to_host)
        return Snapshot([(self._rng_state, read_contents(self._rng_state)), *objects])

    def _belongs_to_host(self, value: object) -> bool:
        if isinstance(value, nn.Module) and value in self._state.paths:
            return True
        return isinstance(value, self._adapter.stops)

    # The strategies that need no spec.

    def _run_gather_kv(self, block: Invocation) -> Any:
        """Return the block's outputs by gather-KV, or None if rows get lost that way."""
        plans = self._state.row_plans
        key = (block.module, block.key, *(tensor.shape for tensor in input_tensors(block.args)))
        if key in plans:
            if not plans[key]:
                return None
            return self._run_on_whole_tensors(block, block.args, plans[key])

        # The first call of some sizes may fail, so it works on copies.
        plan: RowPlan = {}
        copies = copy_arguments(block.args)
        outputs = self.agreement.attempt(
            partial(self._run_on_whole_tensors, block, copies, plan, checks_inputs=True)
        )
        plans[key] = {} if outputs is None else plan
        return write_back(outputs, copies, block.args)

    def _run_on_whole_tensors(
        self,
        block: Invocation,
        args: Arguments,
        plan: RowPlan | None = None,
        checks_inputs: bool = False,
        plain: bool = False,
    ) -> Any:
        """Run a block replicated, or with a `plan` by gather-KV.

        A `plain` run leaves out what optimizations would do to the block.
        """
        forward_pass = self._pass
        make_split: Callable[..., Replicated] = Replicated
        if plan is not None:
            make_split = partial(GatherKV, plan=plan)
        split = make_split(
            forward_pass.mesh,
            self.agreement,
            self._state.candidates,
            min_work=self._options.least_work,
            checks_inputs=checks_inputs or plain or bool(block.foreign_code),
            find_substitute=None if plain else self._make_substitute_finder(),
            substitute_needs_all_queries=forward_pass.groups_queries,
        )
        tensor_parallel = self._adapter.exchanges
        compiler = None if plain or tensor_parallel else forward_pass.compiler

        with ExitStack() as stack:
            if forward_pass.compiler:
                tracing = Tracing.BETWEEN_LAYERS if compiler else Tracing.OFF
                stack.enter_context(forward_pass.compiler.tracing(tracing))
            if tensor_parallel:
                stack.enter_context(tensor_parallel.whole(block.module))
            stack.enter_context(
                split.applied(
                    block.module,
                    list(args.values()),
                    block.patched_modules,
                    only_linears=compiler is not None,
                )
            )
            make_kernel = self._adapter.attending(
                stack, split.attend, block.module, args, isinstance(split, GatherKV)
            )
            stack.enter_context(sdpa.route_sdpa(split.attend, make_kernel, compiler))
            outputs = block.run(args)

        # Even a count of 0 makes the entry, by which `_compare_inputs` knows that a block has run.
        self._findings.counts["shared"] += 1 if split.splits_made else 0
        if isinstance(split, GatherKV):
            return split.gather_outputs(outputs, input_tensors(args))
        return outputs

    def _make_substitute_finder(self) -> FindSubstitute | None:
        """Return a function that offers one block call's self-attentions to the hook, or None."""
        spec = self._pass.spec
        if not self._pass.attention or (spec and not self._current_call):
            return None
        is_first = True

        def find_substitute(q: Tensor, k: Tensor, mask: Mask) -> SubstituteAttention | None:
            nonlocal is_first
            call = self._current_call
            tokens = k.shape[1]
            if call and spec:
                tokens = sum(call.totals.get(kind, 0) for kind in spec.tokens)
            if not q.shape[1] == k.shape[1] == tokens:
                return None
            info = SelfAttentionInfo(
                call=call,
                is_first=is_first,
                queries=q.shape[:3].numel() // self.agreement.group.size,
                keys=tokens,
                is_square=q.shape[:2] == k.shape[:2],
                mask=mask,
            )
            is_first = False
            return self.attention(info)

        return find_substitute


def _untrusted_code(code: Iterable[Any]) -> list[Any]:
    return [item for item in code if foreign.is_foreign(item) and not foreign.is_trusted(item)]


def _is_pure(block: Invocation, before: Snapshot, after: Snapshot, has_read_values: bool) -> bool:
    """Return whether a block that has just run may run again, and on only some of the tokens.

    That holds for code that keeps no tensors, draws no random numbers and decides by no value.
    """
    changed = [owner for owner, _ in before.changes()]
    if any(isinstance(owner, Tensor | RngState) for owner in changed):
        return False
    if not block.foreign_code:
        return True
    new_objects = [owner for key, (owner, _) in after.held.items() if key not in before.held]
    has_stored_tensors = any(isinstance(owner, Tensor) for owner in new_objects)
    return not has_stored_tensors and not has_read_values


def _without_scratch(call: BlockCall) -> Arguments:
    """Return the arguments whose contents count. Uninitialised memory differs among ranks."""
    return {name: value for name, value in call.args.items() if name not in call.stage.scratch}
