"""The one place that names torch's private parts.

Each is here because torch has no public way to the same end. tests/core/base/test_torch_private.py
fails when a new torch changes one.
"""

from typing import TypeVar

from torch import Tensor
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

# Keys of `vars(module)`. The public accessors recurse, skip duplicates or can't write.
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
SUBMODULES = "_modules"
FORWARD_PRE_HOOKS = "_forward_pre_hooks"
FORWARD_HOOKS = "_forward_hooks"

CALL_IMPL = "_call_impl"
"""The method that `module(...)` runs. A wrapper of it also surrounds the module's hooks."""
COMPILED_CALL_IMPL = "_compiled_call_impl"
"""What `module.compile()` puts in its place."""
COMPILED_ORIGINAL = "_orig_mod"
"""The attribute under which `torch.compile(module)` keeps the module."""

TensorType = TypeVar("TensorType", bound=Tensor)


def make_subclass(kind: type[TensorType], tensor: Tensor) -> TensorType:
    """Return a tensor of this class on the same memory, without running any code of either class."""
    return Tensor._make_subclass(kind, tensor)
