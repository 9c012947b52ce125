"""Stands in for a submodule of a block while the block runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..base.torch_private import SUBMODULES


class ModuleProxy(nn.Module):
    """Takes a module's place, and shows that module's attributes wherever it has none itself.

    Setting the module's `forward` instead would tie a compiled graph to that one function.
    """

    def __init__(self, module: nn.Module, **attributes: Any) -> None:
        super().__init__()
        # Past `__setattr__`, which would register the module as a child.
        vars(self).update(attributes, _proxied=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._proxied, name)

    @contextmanager
    def in_place(self, block: nn.Module, path: str) -> Iterator[None]:
        """Stand at `path` in the block, and then put the module back."""
        parent_path, _, name = path.rpartition(".")
        siblings = getattr(block.get_submodule(parent_path), SUBMODULES)
        siblings[name] = self
        try:
            yield
        finally:
            siblings[name] = self._proxied
