"""Splits the tokens of a model that has no record, by a context-parallel plan in diffusers' own format."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...core.attention.ulysses import ulysses
from ...core.base.errors import SpecMismatch
from ...core.base.shards import TokenShard
from ...core.comm.layout import SEQUENCE
from ...core.comm.mesh import Mesh
from ...core.models.block_hooks import wrapped
from ...core.parallel.attention_routing import round_a_ring
from .attention import kernel_of, processors

Plan = Mapping[str, Any]
_SPLIT = object()


def modules_of(model: nn.Module, pattern: str) -> list[nn.Module]:
    named = model.named_modules()
    return [
        one
        for path, one in named
        if path.count(".") == pattern.count(".") and fnmatchcase(path, pattern)
    ]


class Declared:
    """For one model call. A plan does not say what attends to what, so ranks tell each other their lengths."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._group = mesh, mesh.group(*SEQUENCE)
        self._attended = False

    @contextmanager
    def applied(self, model: nn.Module, plan: Plan) -> Iterator[None]:
        """By hooks, which run outside the seam. A processor says by `parallel_config` which attention spans ranks."""
        with ExitStack() as stack:
            for pattern, entry in plan.items():
                for module in modules_of(model, pattern):
                    if isinstance(entry, Mapping):
                        stack.callback(
                            module.register_forward_pre_hook(
                                partial(self._inputs, entry), with_kwargs=True
                            ).remove
                        )
                    stack.callback(
                        module.register_forward_hook(partial(self._outputs, entry)).remove
                    )
            for processor in processors(model):
                processor._parallel_config = _SPLIT
                stack.callback(delattr, processor, "_parallel_config")
            for home in {
                sys.modules[type(processor).__module__] for processor in processors(model)
            }:
                if hasattr(home, "dispatch_attention_fn"):
                    stack.enter_context(wrapped(home, self._dispatch, "dispatch_attention_fn"))
            yield
        if not self._attended:
            raise SpecMismatch(
                "none of its attention processors takes a parallel_config, so tokens can't be split"
            )

    def _split(self, value: Any, how: Any) -> Any:
        if isinstance(how, list | tuple):
            return type(value)(map(self._split, value, how)) if value is not None else None
        if (
            not isinstance(value, Tensor)
            or how is None
            or how.expected_dims not in (None, value.ndim)
        ):
            return value
        rows = TokenShard(
            {"": value.shape[how.split_dim]}, self._mesh.weights(*SEQUENCE), self._group.rank
        )
        if rows.has_copies:
            raise SpecMismatch("it has fewer tokens than there are ranks")
        return rows.take(value, how.split_dim)

    def _inputs(self, entry: Plan, module: nn.Module, args: Any, kwargs: Any) -> Any:
        names = list(inspect.signature(type(module).forward).parameters)[1:]
        own = {name: how for name, how in entry.items() if not getattr(how, "split_output", False)}
        split = [
            self._split(value, own.get(name)) for name, value in zip(names, args, strict=False)
        ]
        return (*split, *args[len(split) :]), {
            name: self._split(one, own.get(name)) for name, one in kwargs.items()
        }

    def _outputs(self, entry: Any, module: nn.Module, args: Any, output: Any) -> Any:
        outputs = [output] if isinstance(output, Tensor) else output
        if isinstance(entry, Mapping):
            if not any(isinstance(place, int) for place in entry):
                return output
            outputs = [self._split(one, entry.get(place)) for place, one in enumerate(outputs)]
        else:
            hows = entry if isinstance(entry, list | tuple) else [entry]
            outputs = [
                self._whole(one, how.gather_dim) if how else one
                for one, how in zip(outputs, hows, strict=True)
            ]
        return outputs[0] if isinstance(output, Tensor) else tuple(outputs)

    def _counts(self, length: Any) -> list[Any]:
        return list(self._group.stack(torch.tensor(length, device=self._group.device)).tolist())

    def _whole(self, own: Tensor, axis: int) -> Tensor:
        return self._group.gather(own, self._counts(own.shape[axis]), axis).contiguous()

    def _dispatch(
        self,
        stock: Callable[..., Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Any = None,
        **kw: Any,
    ) -> Any:
        if kw.pop("parallel_config", None) is not _SPLIT:
            return stock(q, k, v, attn_mask, **kw)
        self._attended, mesh, kernel = (
            True,
            self._mesh,
            kernel_of(kw.get("backend"), kw.get("scale")),
        )
        queries, keys = map(list, zip(*self._counts([q.shape[1], k.shape[1]]), strict=True))
        if kw.get("is_causal") or (attn_mask is not None and attn_mask.shape[-1] != k.shape[1]):
            raise SpecMismatch("its attention has a mask that its plan does not split")
        if attn_mask is not None or queries != keys or q.shape != k.shape:
            mask = (
                attn_mask
                if attn_mask is None
                else self._group.gather(attn_mask, keys, -1).contiguous()
            )
            return stock(q, *self._group.gather(torch.stack([k, v]), keys, 2), mask, **kw)

        def attend(q: Tensor, k: Tensor, v: Tensor, own: slice = slice(None)) -> Tensor:
            return stock(q, k, v, None, **kw)

        if mesh.layout.ring > 1:
            return round_a_ring(attend, (q, k, v), mesh, keys, kernel)
        return ulysses((q, k, v), attend, self._group, keys, mesh.weights(*SEQUENCE), None)
