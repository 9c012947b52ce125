"""Shards the tokens of a model without a spec, by a context-parallel plan in diffusers' format."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...core.attention.hybrid import hybrid_attention
from ...core.attention.ulysses import ulysses
from ...core.base.errors import SpecMismatch
from ...core.base.shards import TokenShard
from ...core.comm.layout import SEQUENCE
from ...core.comm.mesh import Mesh
from ...core.models.block_hooks import wrapped
from .arguments import Arguments, parameter_names
from .attention import kernel_of, processors
from .compat import PARALLEL_CONFIG

ContextParallelPlan = Mapping[str, Any]
"""Maps a pattern of module paths to an entry, which is one of two things.

A mapping holds a `ContextParallelInput` for each argument, by name, or for each output, by
position, that is to be sharded. Anything else holds a `ContextParallelOutput` for each output that
is to be gathered.
"""

_SPANS_RANKS = object()
"""What processors get as their parallel config. They hand it to the attention that spans ranks."""
_DISPATCH = "dispatch_attention_fn"


def matching_modules(model: nn.Module, pattern: str) -> list[nn.Module]:
    """Return the modules whose paths match a plan's pattern, in which `*` is within one name."""
    return [
        module
        for path, module in model.named_modules()
        if path.count(".") == pattern.count(".") and fnmatchcase(path, pattern)
    ]


class PlanSharding:
    """Follows a plan for one model call.

    A plan does not say what attends to what, so ranks tell each other their tensors' lengths.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._group = mesh.group(*SEQUENCE)
        self._has_attended = False

    @contextmanager
    def applied(self, model: nn.Module, plan: ContextParallelPlan) -> Iterator[None]:
        """Shard the model's tokens, by torch's module hooks, which run outside the block hooks."""
        with ExitStack() as stack:
            for pattern, entry in plan.items():
                for module in matching_modules(model, pattern):
                    self._hook_module(stack, module, entry)
            self._hook_attention(stack, model)
            yield
        if not self._has_attended:
            raise SpecMismatch(
                "none of its attention processors takes a parallel_config, so tokens can't be split"
            )

    def _hook_module(self, stack: ExitStack, module: nn.Module, entry: Any) -> None:
        if isinstance(entry, Mapping):
            shard_inputs = partial(self._shard_inputs, entry)
            stack.callback(module.register_forward_pre_hook(shard_inputs, with_kwargs=True).remove)
            output_hook = partial(self._shard_outputs, entry)
        else:
            output_hook = partial(self._gather_outputs, entry)
        stack.callback(module.register_forward_hook(output_hook).remove)

    def _hook_attention(self, stack: ExitStack, model: nn.Module) -> None:
        """Mark the processors, and wrap diffusers' dispatcher in each file that defines one."""
        all_processors = processors(model)
        for processor in all_processors:
            setattr(processor, PARALLEL_CONFIG, _SPANS_RANKS)
            stack.callback(delattr, processor, PARALLEL_CONFIG)
        python_modules = {sys.modules[type(processor).__module__] for processor in all_processors}
        for python_module in python_modules:
            if hasattr(python_module, _DISPATCH):
                stack.enter_context(wrapped(python_module, self._dispatch_attention, _DISPATCH))

    def _shard(self, value: Any, rule: Any) -> Any:
        """Return this rank's tokens of a value, by a `ContextParallelInput` or a list of those."""
        if isinstance(rule, list | tuple):
            return None if value is None else type(value)(map(self._shard, value, rule))
        if rule is None or not isinstance(value, Tensor):
            return value
        if rule.expected_dims not in (None, value.ndim):
            return value
        length = value.shape[rule.split_dim]
        token_shard = TokenShard({"": length}, self._mesh.weights(*SEQUENCE), self._group.rank)
        if token_shard.has_copies:
            raise SpecMismatch("it has fewer tokens than there are ranks")
        return token_shard.take(value, rule.split_dim)

    def _shard_inputs(
        self, entry: Mapping[Any, Any], module: nn.Module, args: tuple[Any, ...], kwargs: Arguments
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        rules = {
            name: rule for name, rule in entry.items() if not getattr(rule, "split_output", False)
        }
        named_args = zip(parameter_names(module), args, strict=False)
        local_args = [self._shard(value, rules.get(name)) for name, value in named_args]
        local_args.extend(args[len(local_args) :])
        local_kwargs = {name: self._shard(value, rules.get(name)) for name, value in kwargs.items()}
        return tuple(local_args), local_kwargs

    def _shard_outputs(self, entry: Any, module: nn.Module, args: Any, output: Any) -> Any:
        if not any(isinstance(key, int) for key in entry):
            return output
        if isinstance(output, Tensor):
            return self._shard(output, entry.get(0))
        return tuple(self._shard(value, entry.get(index)) for index, value in enumerate(output))

    def _gather_outputs(self, entry: Any, module: nn.Module, args: Any, output: Any) -> Any:
        outputs = [output] if isinstance(output, Tensor) else output
        rules = entry if isinstance(entry, list | tuple) else [entry]
        gathered = [
            self._gather(value, rule.gather_dim) if rule else value
            for value, rule in zip(outputs, rules, strict=True)
        ]
        return gathered[0] if isinstance(output, Tensor) else tuple(gathered)

    def _exchange_lengths(self, lengths: int | list[int]) -> list[Any]:
        """Return the length, or the list of lengths, that each rank has given."""
        local_lengths = torch.tensor(lengths, device=self._group.device)
        return list(self._group.stack(local_lengths).tolist())

    def _gather(self, shard: Tensor, axis: int) -> Tensor:
        lengths = self._exchange_lengths(shard.shape[axis])
        return self._group.gather(shard, lengths, axis).contiguous()

    def _dispatch_attention(
        self,
        original: Callable[..., Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Attend across the ranks' shards. q, k and v are `[batch, tokens, heads, dim]`."""
        if options.pop("parallel_config", None) is not _SPANS_RANKS:
            return original(q, k, v, attn_mask, **options)
        self._has_attended = True
        kernel = kernel_of(options.get("backend"), options.get("scale"))
        lengths = self._exchange_lengths([q.shape[1], k.shape[1]])
        query_lengths = [query_length for query_length, _ in lengths]
        key_lengths = [key_length for _, key_length in lengths]

        has_unsharded_mask = attn_mask is not None and attn_mask.shape[-1] != k.shape[1]
        if options.get("is_causal") or has_unsharded_mask:
            raise SpecMismatch("its attention has a mask that its plan does not split")

        # Ulysses and Ring suit only plain self-attention. Otherwise each rank gathers all keys.
        if attn_mask is not None or query_lengths != key_lengths or q.shape != k.shape:
            if attn_mask is not None:
                attn_mask = self._group.gather(attn_mask, key_lengths, -1).contiguous()
            all_keys, all_values = self._group.gather(torch.stack([k, v]), key_lengths, 2)
            return original(q, all_keys, all_values, attn_mask, **options)

        def attend(q: Tensor, k: Tensor, v: Tensor, heads: slice = slice(None)) -> Tensor:
            return original(q, k, v, None, **options)

        mesh = self._mesh
        if mesh.layout.ring > 1:
            return hybrid_attention(attend, (q, k, v), mesh, key_lengths, kernel)
        return ulysses((q, k, v), attend, self._group, key_lengths, mesh.weights(*SEQUENCE), None)
