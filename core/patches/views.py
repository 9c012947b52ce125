"""Views of the state of what each process has its own of, such as a model's modules and classes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from itertools import filterfalse
from types import FunctionType, ModuleType

from torch import nn

from ..base.torch_private import HOOKS_WITH_KWARGS
from . import foreign
from .contents import GONE, Contents, set_or_delete

_TORCH_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_SDPA = "scaled_dot_product_attention"


class StateView(ABC):
    """Some of the state of an object that is never sent, since each process has its own."""

    @abstractmethod
    def read(self) -> Contents:
        """Return the state as it is now."""

    @abstractmethod
    def write(self, change: Contents) -> None:
        """Apply a change to the state."""


class ModuleAttributes(StateView):
    """The attributes of one of the model's modules, and others' hooks on it, but not its weights.

    An attribute's key is its name. A hook's key is `(name of its dict, id)`, and its value is
    `(hook, whether it takes keywords)`.
    """

    def __init__(
        self, module: nn.Module, skipped: Callable[[str], bool] = lambda name: False
    ) -> None:
        self.module = module
        self._is_skipped = skipped

    def read(self) -> Contents:
        attributes = vars(self.module)
        contents: Contents = {}
        for name in sorted(filterfalse(self._is_skipped, attributes.keys() - _TORCH_BOOKKEEPING)):
            hides_method = isinstance(getattr(type(self.module), name, None), FunctionType)
            if not hides_method:
                contents[name] = attributes[name]
            elif method := foreign.replaced_method(self.module, name):
                contents[name] = method

        for hook_dict in foreign.HOOK_DICTS:
            for hook_id, hook in attributes[hook_dict].items():
                if not foreign.is_ours(hook):
                    takes_kwargs = hook_id in attributes[HOOKS_WITH_KWARGS[hook_dict]]
                    contents[hook_dict, hook_id] = hook, takes_kwargs
        return contents

    def write(self, change: Contents) -> None:
        attributes = vars(self.module)
        for key, value in change.items():
            if isinstance(key, str):
                set_or_delete(attributes, key, value)
                continue
            hook_dict, hook_id = key
            hook, takes_kwargs = (GONE, False) if value is GONE else value
            set_or_delete(attributes[hook_dict], hook_id, hook)
            ids_with_kwargs = attributes[HOOKS_WITH_KWARGS[hook_dict]]
            set_or_delete(ids_with_kwargs, hook_id, True if takes_kwargs else GONE)


class ObjectFields(StateView):
    """An object's attributes, other than those that are `skipped`."""

    def __init__(self, owner: object, skipped: Container[str]) -> None:
        self._fields = vars(owner)
        self._skipped = skipped

    def read(self) -> Contents:
        return {name: value for name, value in self._fields.items() if name not in self._skipped}

    def write(self, change: Contents) -> None:
        for name, value in change.items():
            set_or_delete(self._fields, name, value)


class ForeignAdditions(StateView):
    """The functions that others have put into a stock class or a stock Python module."""

    def __init__(self, owner: type | ModuleType) -> None:
        self.owner = owner

    def read(self) -> Contents:
        if isinstance(self.owner, type):
            return foreign.patched_methods(self.owner)
        if self.owner.__name__ == "torch.nn.functional":
            # Replacing this function is a script's usual way to another attention kernel.
            kernel = getattr(self.owner, _SDPA)
            return {_SDPA: kernel} if foreign.is_foreign(kernel) else {}
        return foreign.patched_functions(self.owner)

    def write(self, change: Contents) -> None:
        """Do nothing, since only the host's process changes these."""
