"""Finds the modules in a block that may work token by token, so that ranks could share them."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import nn

from ..base.quantization import quantization_format
from ..models.layers import is_linear


class Candidate(NamedTuple):
    """An activation, a linear layer, or a module with linear layers in it, such as an MLP."""

    module: nn.Module
    kind: Hashable
    """The same for the like modules of like blocks, so that one probe serves them all."""
    work: float
    """How many weights it applies for each column of its output."""
    linear_layers: int


class Candidates:
    """What a rank has learnt about the blocks' modules, in one run."""

    def __init__(self) -> None:
        self._by_block: dict[nn.Module, list[Candidate]] = {}
        self.probe_results: dict[Hashable, bool] = {}
        """Whether a kind of module was found to be token-wise, for a kind of input."""

    def in_block(self, block: nn.Module) -> list[Candidate]:
        """Return a block's candidates, each before those within it."""
        if block not in self._by_block:
            self._by_block[block] = _find_candidates(block)
        return self._by_block[block]


def _find_candidates(block: nn.Module) -> list[Candidate]:
    candidates = []
    for path, module in block.named_modules():
        contents = [(type(inner), quantization_format(inner)) for inner in module.modules()]
        kind: Any = (type(block), path, *contents)
        linears: list[Any] = [inner for inner in module.modules() if is_linear(inner)]
        if isinstance(module, nn.GELU | nn.SiLU):
            candidates.append(Candidate(module, kind, work=0, linear_layers=0))
        elif module is block or not linears:
            continue
        elif is_linear(module):
            candidates.append(Candidate(module, kind, linears[0].in_features, linear_layers=1))
        else:
            weights = sum(layer.in_features * layer.out_features for layer in linears)
            work = weights / max(linears[-1].out_features, 1)
            candidates.append(Candidate(module, kind, work, len(linears)))
    return candidates
