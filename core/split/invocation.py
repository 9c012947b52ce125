"""One call of a block, in a form that can be repeated on copies of its arguments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..base.numerics import float_tensors
from ..base.torch_private import tree_map_only

Arguments = Mapping[Any, Any]
"""A block's arguments by name. Without a spec, the positional ones are under their index."""


class Invocation(NamedTuple):
    """A block, its arguments, and the foreign code that can reach it in this call."""

    module: nn.Module
    args: Arguments
    run: Callable[[Arguments], Any]
    """Runs the block on these or other arguments."""
    patched_modules: Sequence[nn.Module]
    """Those of its modules that have foreign code on them."""
    foreign_code: Sequence[Any]
    """All foreign code on it, in its classes or in its arguments, but for trusted kernels."""
    key: str
    """The name of its stored strategy: the block's path, a space, and a hash of the call."""

    @property
    def kind(self) -> tuple[type[nn.Module], str]:
        """A value that is the same for blocks of one class that are called in the same way."""
        _, _, call_hash = self.key.rpartition(" ")
        return type(self.module), call_hash


def copy_arguments(args: Arguments) -> Arguments:
    """Return the arguments with their tensors cloned, since blocks may work in place.

    Dicts among them are for patches to write to, and stay the same objects.
    """
    return {name: _copy_value(value) for name, value in args.items()}


def _copy_value(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_copy_value(item) for item in value)
    return value.clone() if isinstance(value, Tensor) else value


def input_tensors(args: Arguments) -> list[Tensor]:
    """Return the floating-point tensors among the arguments, but for those within dicts."""
    return float_tensors([value for value in args.values() if not isinstance(value, dict)])


def write_back(outputs: Any, copies: Arguments, originals: Arguments) -> Any:
    """Return the outputs of a run on `copies` as if it had been a run on the `originals`.

    Where the block has worked in place on a copy, the original gets the result, since a patch may
    have kept the original.
    """
    pairs = zip(input_tensors(copies), input_tensors(originals), strict=True)
    original_by_id = {id(copy): original for copy, original in pairs}

    def replace_copy(output: Tensor) -> Tensor:
        if id(output) in original_by_id:
            return original_by_id[id(output)].copy_(output)
        return output

    return tree_map_only(Tensor, replace_copy, outputs)
