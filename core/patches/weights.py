"""Notices that a model's layers or weights have changed. Of each weight it reads only a few numbers."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

KINDS = "_parameters", "_buffers"
_SAMPLES = 31


def own_tensors(module: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    for kind in KINDS:
        yield from ((kind, name, tensor) for name, tensor in vars(module)[kind].items() if tensor is not None)


def samples(weight: Tensor, count: int = _SAMPLES) -> Tensor | None:
    """A view, of a plain weight in RAM."""
    plain = type(weight) in (nn.Parameter, Tensor) and weight.is_cpu and weight.is_contiguous()
    return weight.detach().view(-1)[:: weight.numel() // count + 1] if plain else None


def version(weight: Tensor) -> int:
    """Work on `weight.data`, as in fusing a LoRA, leaves it as it was."""
    return 0 if weight.is_inference() else weight._version


class Weights:
    """Quick enough to be asked before every call."""

    def __init__(self, model: nn.Module) -> None:
        self._dicts = [vars(module)[kind].values() for module in model.modules() for kind in (*KINDS, "_modules")]
        self._members = list(chain.from_iterable(self._dicts))
        self._weights = [one for one in self._members if type(one) in (nn.Parameter, Tensor)]
        self._views = defaultdict[torch.dtype, list[Tensor]](list)
        for view in (view for view in map(samples, self._weights) if view is not None):
            self._views[view.dtype].append(view)
        self._seen = self._read()

    def _read(self) -> Any:
        values = [torch.cat(views).view(torch.uint8).numpy().tobytes() for views in self._views.values()]
        return values, list(map(version, self._weights)), list(map(Tensor.data_ptr, self._weights))

    def have_changed(self) -> bool:
        members = list(chain.from_iterable(self._dicts))
        return (
            len(members) != len(self._members)
            or not all(map(is_, members, self._members))
            or self._read() != self._seen
        )
