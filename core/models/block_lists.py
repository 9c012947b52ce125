"""Lists a model's blocks, from its spec or else from the structure of its modules."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn

from .spec import ModelSpec


def blocks_of(model: nn.Module, spec: ModelSpec | None) -> list[nn.Module]:
    """Return the blocks of all the spec's stages. Without a spec, guess them."""
    if spec is None:
        return list(_guess_blocks(model))
    return [block for stage in spec.stages for block in stage.of(model)]


@cache
def forward_methods_of(block_class: Any) -> list[str]:
    """Return the names of the methods by which a model may call a block of this class."""
    return [
        name
        for name in dir(block_class)
        if name.startswith("forward") and callable(getattr(block_class, name))
    ]


def _guess_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of lists that have submodules, but are no stages themselves."""
    holds_blocks = _is_list_of_blocks(module)
    for child in module.children():
        inner_blocks = list(_guess_blocks(child))
        if holds_blocks and any(child.children()) and not _is_stage(child, inner_blocks):
            yield child
        else:
            yield from inner_blocks


def _is_list_of_blocks(module: nn.Module) -> bool:
    """Return whether it is a list, a dict, or a sequence of like modules with attention."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return True
    if not isinstance(module, nn.Sequential):
        return False
    child_classes = {type(child) for child in module.children()}
    return len(child_classes) == 1 and _count_attentions(module) > 0


def _is_stage(module: nn.Module, inner_blocks: list[nn.Module]) -> bool:
    """Return whether a module only groups blocks.

    A UNet's stages are sequences that it never calls whole, or hold all their attention in lists
    of their own.
    """
    if isinstance(module, nn.Sequential | nn.ModuleList):
        return True
    attentions_in_blocks = sum(map(_count_attentions, inner_blocks))
    return attentions_in_blocks > 0 and attentions_in_blocks == _count_attentions(module)


def _count_attentions(module: nn.Module) -> int:
    """Return how many attention modules lie beneath a module, not counting itself."""
    return sum(
        type(descendant).__name__.endswith("Attention")
        for descendant in module.modules()
        if descendant is not module
    )
