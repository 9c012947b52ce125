"""Gives each block the fastest split that has been shown right for it: its record, else lean, else replicated.

A block without a verdict is proved in the call that meets it. It first runs replicated, on copies, and then by each
faster split until one gives the same rows. The result that counts is that split's own, so a later call gives the same
bits. A proof holds only for the host's own code and for what is declared token-wise. What other code does in one call
says nothing of the next, so a block that it can reach always runs replicated.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..attention import sdpa
from ..base.numerics import has_nan, is_close, numbers
from ..base.torch_private import tree_map_only
from ..models.block_hooks import BlockCall, BlockHook, Outputs, RunBlock, beneath, through
from ..models.compiled import Tracing
from ..parallel.attention_routing import Asked
from ..parallel.pipefusion import Band
from ..patches import foreign
from ..patches.rng import RngState
from ..patches.state import Attributes, Snapshot, reachable, read
from ..patches.tracking import Glance
from ..split.agreement import Agreement
from ..split.gather_kv import GatherKV, Plan
from ..split.replicated import BLOCK, Pieces, Replicated
from ..split.strategies import AUXILIARY, FROM_SPEC, GATHER_KV, NO_GATHER_KV, REPLICATED, of_a_call

if TYPE_CHECKING:
    from .adapter import Adapter, ForwardPass


class Splitting(NamedTuple):
    """What the host knows of one call."""

    strategies: Mapping[str, str]
    records: bool
    least_work: float
    noise: float
    splits: bool = True
    """False where the host splits the tokens itself."""
    tries_batch: bool = False
    """Whether it is a share of a batch that may not bear being cut."""


@dataclass
class Findings:
    """Of one rank in one call."""

    strategies: dict[str, str] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    """Of blocks by their split, of those that were `proved`, and of those in which a free split `shared` anything."""
    asides: Counter[str] = field(default_factory=Counter)
    """Of those, by their split."""
    spoiled: bool = False
    """Whether NaN reached a block or the output."""
    tries_between: bool = False
    """Whether that was in other ranks' rows between the blocks."""
    batch_failed: bool = False


@dataclass
class Learnt:
    """What a rank keeps for one run."""

    paths: Mapping[nn.Module, str]
    blocks: Sequence[nn.Module]
    """Those that are split where there is no record."""
    pieces: Pieces = field(default_factory=Pieces)
    plans: dict[Hashable, Plan] = field(default_factory=dict)
    calls: int = 0
    """Those that had more than asides."""
    first: Any = ()
    """The sums of the latest call's first inputs."""
    _in_classes: dict[nn.Module, list[Any]] = field(default_factory=dict)

    @cached_property
    def _code(self) -> Glance:
        classes = foreign.classes_of(self.paths)
        return Glance([vars(owner).values() for owner in (*classes, *foreign.files_of(classes))])

    def in_classes(self, model: nn.Module, block: nn.Module) -> list[Any]:
        """Return what others have done to a block's classes and files, which may be for this one call of it."""
        if self._code.has_changed():
            self._in_classes.clear()
        if block not in self._in_classes:
            self._in_classes[block] = foreign.in_classes(model, block.modules())
        return self._in_classes[block]


class _Block(NamedTuple):
    """One call of one, with whole tensors."""

    module: nn.Module
    args: Any
    run: Callable[[Any], Any]
    patched: Sequence[nn.Module]
    theirs: Sequence[Any]
    entry: str
    """Of its verdict."""


def _copied(value: Any) -> Any:
    """Blocks may work in place. Dicts within the arguments are a patch's to write to, and stay the same."""
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    return value.clone() if isinstance(value, Tensor) else value


def _copy(args: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: _copied(value) for name, value in args.items()}


def _tensors(args: Mapping[Any, Any]) -> list[Any]:
    return [one for one in args.values() if not isinstance(one, dict)]


def _in_place(outputs: Any, copies: Mapping[Any, Any], args: Mapping[Any, Any]) -> Any:
    """Where a block has worked in place on a copy, the original gets the result, since a patch may have kept that."""
    originals = dict(zip(map(id, numbers(_tensors(copies))), numbers(_tensors(args)), strict=True))
    return tree_map_only(
        Tensor, lambda x: originals[id(x)].copy_(x) if id(x) in originals else x, outputs
    )


def _unknown(code: Iterable[Any]) -> list[Any]:
    return [one for one in code if foreign.is_foreign(one) and not foreign.is_trusted(one)]


class Splitter:
    """For one pass through the model."""

    def __init__(
        self,
        one: "ForwardPass",
        asked: Splitting,
        learnt: Learnt,
        findings: Findings,
        adapter: "Adapter",
        device: torch.device,
    ) -> None:
        self._one, self._asked, self._learnt, self._adapter, self._dice = (
            one,
            asked,
            learnt,
            adapter,
            RngState(device),
        )
        self.agreement = Agreement(one.mesh.group(*BLOCK), asked.noise)
        self._findings, self.found, self.counts = findings, findings.strategies, findings.counts
        self._failed: set[Any] = set()
        self._call: BlockCall | None = None
        self._in_full = self._within = False

    def attention(self, asked: Asked) -> Callable[..., Tensor] | None:
        """Stands in for the pass's. That is only exact in a run's first call, so a later proof goes without."""
        return self._one.attention(asked) if self._one.attention and not self._in_full else None

    def noting(self, call: BlockCall, run: RunBlock) -> Outputs:
        """The layer for a record that is not to be split by."""
        self._call = call
        try:
            return run(call)
        finally:
            self._call = None

    def without_spec(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._within:  # one of its methods calls another
            return forward(*args, **kwargs)
        self._compare(block := self._given(module, forward, args, kwargs))
        return self._by(self._verdict(block), block, None, self.counts)[1]

    def aside(
        self,
        module: nn.Module,
        stores: bool,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """What it `stores` must be whole on every rank, and stored once. A host may decide on asides by free memory."""
        block, self._call = self._given(module, forward, args, kwargs), None
        block = block._replace(entry=AUXILIARY + block.entry)
        self.agreement.meet(block.entry)
        return self._by(
            REPLICATED if stores else self._verdict(block), block, None, self._findings.asides
        )[1]

    def _given(
        self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> _Block:
        def run(given: Mapping[Any, Any]) -> Any:
            self._within = True
            try:
                return forward(
                    *(given[at] for at in range(len(args))),
                    **{name: given[name] for name in kwargs},
                )
            finally:
                self._within = False

        return self._described(
            module, {**dict(enumerate(args)), **kwargs}, run, foreign.name_of(beneath(forward))
        )

    def with_spec(self, inner: Sequence[BlockHook], call: BlockCall, run: RunBlock) -> Outputs:
        """The innermost layer but for the host's `inner`, which route the attention by the record."""
        sharding = self._one.sharding

        def by_spec() -> Outputs:
            with self.agreement.apart():
                return through(inner, run, call)

        if isinstance(sharding, Band) and (self._one.bands > 1 or call.stage.role == "prelude"):
            return by_spec()
        block = self._described(call.block, call.args, run)
        if (split := self._verdict(block)) == FROM_SPEC:
            if whole := sharding.untouched(call) if sharding else call:
                self._compare(block._replace(args=whole.args))
            self.counts[FROM_SPEC] += 1
            return by_spec()
        self._call = whole = sharding.whole(call) if sharding else call
        own = partial(sharding.own, call) if sharding else dict
        block = block._replace(args=whole.args, run=lambda args: run(replace(whole, args=args)))
        self._findings.spoiled |= not split and has_nan(
            [whole.args[name] for name in call.stage.streams]
        )
        self._compare(block)
        split, outputs = self._by(split, block, (by_spec, own), self.counts)
        return dict(outputs) if split == FROM_SPEC else own(outputs)

    def _described(
        self, module: nn.Module, args: Any, run: Callable[[Any], Any], method: str = ""
    ) -> _Block:
        patched, theirs = (
            self._patches_of(module, args) if self._one.constraints.patch else ([], [])
        )
        manner = " ".join([method, *of_a_call(args), *map(foreign.digest, theirs)])
        entry = f"{self._learnt.paths[module]} {zlib.crc32(manner.encode()):x}"
        return _Block(module, args, run, patched, theirs, entry)

    def _patches_of(self, module: nn.Module, args: Any) -> tuple[list[nn.Module], list[Any]]:
        in_classes = self._learnt.in_classes(self._adapter.model, module)
        own = {one: _unknown(foreign.on(one, hooks=one is not module)) for one in module.modules()}
        patched = [
            one for one, code in own.items() if code or foreign.has_changed_class(one, in_classes)
        ]
        around = _unknown(
            [*in_classes, *filter(callable, args.values()), *self._adapter.patches_in(args)]
        )
        return patched, [*(one for code in own.values() for one in code), *around]

    def _compare(self, block: _Block) -> None:
        """At once if a patch may have run before it. Otherwise the first block's inputs count at the call's end."""
        given = _tensors(block.args)
        if self._one.constraints.patch:
            self.agreement.meet(self._learnt.paths[block.module], given)
        elif not self.counts:
            self._learnt.first = self.agreement.sums(given)

    def _verdict(self, block: _Block) -> str | None:
        if any(map(foreign.is_undeclared, block.theirs)):
            return REPLICATED
        split = self.found.get(block.entry) or self._asked.strategies.get(block.entry)
        return (
            REPLICATED if split == GATHER_KV and NO_GATHER_KV in self._asked.strategies else split
        )

    def _by(
        self, split: str | None, block: _Block, record: Any, counts: Counter[str]
    ) -> tuple[str, Any]:
        if split is None:
            split, outputs = self._prove(block, record)
            self.found[block.entry] = split
            self.counts["proved"] += 1
        elif split == GATHER_KV and (lean := self._lean(block)) is not None:
            outputs = lean
        else:
            split, outputs = REPLICATED, self._free(Replicated, block, block.args)
        counts[split] += 1
        return split, outputs

    def _prove(self, block: _Block, record: Any) -> tuple[str, Any]:
        """Only code without a memory, that neither draws nor decides by a value, may run twice or on some rows."""
        one, kind = self._one, (type(block.module), block.entry.rpartition(" ")[2])
        may_lean = one.mesh.size("tensor") == 1 and NO_GATHER_KV not in self._asked.strategies
        splits = [FROM_SPEC] * bool(record) + [GATHER_KV] * may_lean
        if not (splits := [split for split in splits if (kind, split) not in self._failed]):
            return REPLICATED, self._free(Replicated, block, block.args)
        before, reads, spare = self._state(block), self.agreement.reads, _copy(block.args)
        expected = self._free(Replicated, block, copies := _copy(spare), plain=True)
        after, exact = self._state(block), not (one.attention and self._learnt.calls)
        changed = [thing for thing, _ in before.changes()]
        stored = block.theirs and any(
            isinstance(one, Tensor) for at, (one, _) in after.held.items() if at not in before.held
        )
        once = (
            stored
            or (block.theirs and reads != self.agreement.reads)
            or any(isinstance(one, Tensor | RngState) for one in changed)
        )
        for split in splits if self.agreement.all(not once) else ():
            self._in_full = not exact
            got = (
                self._tried(record[0])
                if split == FROM_SPEC
                else self._lean(block._replace(args=spare))
            )
            self._in_full = False
            right = record[1](expected) if split == FROM_SPEC else expected
            fits = got is not None and self.agreement.all(
                is_close(got, right, self._asked.noise) and not after.changes()
            )
            after.restore()
            if fits:
                return split, _in_place(got, spare, block.args)
            self._failed.add((kind, split))
        return REPLICATED, _in_place(expected, copies, block.args)

    def _state(self, block: _Block) -> Snapshot:
        roots = [
            *block.theirs,
            *(one for one in block.args.values() if not numbers(one) or isinstance(one, dict)),
        ]
        views = [Attributes(module, self._adapter.is_own) for module in block.module.modules()]
        found = reachable([*roots, *views], self._is_the_hosts)
        return Snapshot([(self._dice, read(self._dice)), *found])

    def _is_the_hosts(self, value: Any) -> bool:
        return (isinstance(value, nn.Module) and value in self._learnt.paths) or isinstance(
            value, self._adapter.stops
        )

    def _tried(self, run: Callable[[], Any]) -> Any:
        """None if it fails on any rank. Those that go on notice at their next exchange, so none waits for ever."""
        with self._one.mesh.trying(self.agreement.meet):
            return self.agreement.attempt(run)

    def _lean(self, block: _Block) -> Any:
        """None if its rows get lost. Its first call of some sizes works on copies."""
        key = block.module, block.entry, *(x.shape for x in numbers(_tensors(block.args)))
        if plan := self._learnt.plans.get(key):
            return self._free(partial(GatherKV, plan=plan), block, block.args)
        if key in self._learnt.plans:
            return None
        plan, copies = {}, _copy(block.args)
        outputs = self.agreement.attempt(
            partial(self._free, partial(GatherKV, plan=plan), block, copies, careful=True)
        )
        self._learnt.plans[key] = {} if outputs is None else plan
        return _in_place(outputs, copies, block.args)

    def _free(
        self,
        kind: Callable[..., Replicated],
        block: _Block,
        args: Any,
        careful: bool = False,
        plain: bool = False,
    ) -> Any:
        """`plain` leaves out what techniques would do to it."""
        one, exchanges, asked = self._one, self._adapter.exchanges, self._asked
        careful |= plain or bool(block.theirs)
        split = kind(one.mesh, self.agreement, self._learnt.pieces, asked.least_work, careful)
        is_seen = one.attention and (self._call or not one.spec)
        split.spare = partial(self._spare, []) if is_seen and not plain else None
        split.groups_queries = one.groups_queries
        compiler = None if plain or exchanges else one.compiler
        with ExitStack() as stack:
            if one.compiler:
                stack.enter_context(
                    one.compiler.tracing(Tracing.BETWEEN_LAYERS if compiler else Tracing.OFF)
                )
            if exchanges:
                stack.enter_context(exchanges.whole(block.module))
            stack.enter_context(
                split.applied(block.module, list(args.values()), block.patched, bool(compiler))
            )
            kernel = self._adapter.attending(
                stack, split.attend, block.module, args, isinstance(split, GatherKV)
            )
            stack.enter_context(sdpa.routed(split.attend, kernel, compiler))
            outputs = block.run(args)
        self.counts["shared"] += bool(split.shared)
        return (
            split.finished(outputs, numbers(_tensors(args)))
            if isinstance(split, GatherKV)
            else outputs
        )

    def _spare(
        self, asked: list[Any], q: Tensor, k: Tensor, mask: Any
    ) -> Callable[..., Tensor] | None:
        call, spec = self._call, self._one.spec
        total = (
            sum(call.totals.get(kind, 0) for kind in spec.tokens) if call and spec else k.shape[1]
        )
        if not q.shape[1] == k.shape[1] == total:
            return None
        queries = q.shape[:3].numel() // self.agreement.group.size
        asked.append(Asked(call, not asked, queries, k.shape[1], q.shape[:2] == k.shape[:2], mask))
        return self.attention(asked[-1])
