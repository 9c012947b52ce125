"""The one place that names torch's private parts.

Each is here because torch has no public way to the same end. tests/core/base/test_torch_private.py
fails when a new torch changes one.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn, overrides
from torch._compile import _disable_dynamo
from torch.nn.modules.conv import _ConvNd
from torch.utils._device import DeviceContext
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
    """Return a tensor of this class on the same memory, without running any code of
    either class.
    """
    return Tensor._make_subclass(kind, tensor)


OPERATOR_TYPES = torch._ops.OpOverload, torch._ops.OpOverloadPacket
"""The classes of what `torch.ops` holds."""

DYNAMO_ORIGINAL = "_torchdynamo_orig_callable"
"""The attribute under which `torch.compile` and `torch.compiler.disable` keep a function."""
DYNAMO_DISABLED = "_torchdynamo_disable"
"""The attribute that is true on what `torch.compiler.disable` returns."""

disable_dynamo_lazily = _disable_dynamo
"""Like `torch.compiler.disable`, but it imports dynamo only when the function is first called."""


def is_dynamo_loaded() -> bool:
    """Return whether dynamo has been imported. Until then, nothing can have been compiled."""
    return "torch._dynamo" in sys.modules


def patch_dynamo_config(**settings: Any) -> AbstractContextManager[Any]:
    """Return a context in which dynamo has these settings."""
    context: AbstractContextManager[Any] = torch._dynamo.config.patch(**settings)
    return context


def lookup_compile_backend(name: str) -> Callable[..., Callable[..., Any]]:
    """Return the function that turns a graph and its example inputs into a compiled callable."""
    return torch._dynamo.lookup_backend(name)


def dynamo_control_exceptions() -> tuple[type[Exception], ...]:
    """Return the exceptions by which a backend steers dynamo. They are no failures."""
    return torch._dynamo.exc.RestartAnalysis, torch._dynamo.exc.SkipFrame


def inductor_mode_options(mode: str) -> dict[str, Any]:
    """Return the settings of inductor that a `mode` of `torch.compile` stands for."""
    return torch._inductor.list_mode_options(mode)


def global_forward_hooks() -> list[Callable[..., Any]]:
    """Return the hooks that run before or after the forward of every module."""
    registry = nn.modules.module
    return [*registry._global_forward_pre_hooks.values(), *registry._global_forward_hooks.values()]


def function_modes() -> list[overrides.TorchFunctionMode]:
    """Return this thread's open function modes, from the bottom of their stack to its top."""
    modes: list[overrides.TorchFunctionMode] = overrides._get_current_function_mode_stack()
    return modes


def set_function_modes(modes: list[overrides.TorchFunctionMode]) -> None:
    """Replace this thread's stack of function modes. In public, torch only pushes and pops."""
    for _ in function_modes():
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)


def is_default_device_mode(mode: overrides.TorchFunctionMode) -> bool:
    """Return whether a mode sets the default device. That one insists on the stack's bottom."""
    return isinstance(mode, DeviceContext)


HOOKS_WITH_KWARGS = {
    FORWARD_PRE_HOOKS: "_forward_pre_hooks_with_kwargs",
    FORWARD_HOOKS: "_forward_hooks_with_kwargs",
}
"""For each dict of a module's hooks, the dict that holds the ids of those that take keywords."""
COMPILER_FOLDERS = ("_inductor", "_dynamo", "triton")
"""The folders with the code of `torch.compile`. Only a stack's file names tell that it runs."""


def gloo_options(gloo_class: Any, network_device: Any) -> Any:
    """Return options for a `ProcessGroupGloo` that listens on this gloo device alone."""
    options = gloo_class._Options()
    options._devices = [network_device]
    return options


def set_process_group_timeout(options: Any, timeout: timedelta) -> None:
    """Set the timeout in the options of a process group made without `init_process_group`."""
    options._timeout = timeout


# Ring attention needs each query's log-sum-exp, which the public attention function drops.
# In these four, q, k and v are [batch, heads, tokens, dim].


def cpu_attention_with_lse(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of torch's flash attention for CPUs."""
    output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, scale=scale)
    return output, lse


def flash_attention_with_lse(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of torch's flash attention for CUDA."""
    output, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)
    return output, lse


def cudnn_attention_with_lse(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of cuDNN's attention."""
    kernel = torch.ops.aten._scaled_dot_product_cudnn_attention
    output, lse, *_ = kernel(q, k, v, None, True, scale=scale)  # no bias; compute the log-sum-exp
    return output, lse


def efficient_attention_with_lse(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of torch's memory-efficient attention."""
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    output, lse, *_ = kernel(q, k, v, None, True, scale=scale)  # no bias; compute the log-sum-exp
    return output, lse


ValueRead = Callable[[Tensor], Any]
"""A method of `Tensor` that turns a tensor into Python values, such as `item`."""
_VALUE_READS = ("item", "tolist", "__bool__", "__float__", "__int__")


@contextmanager
def intercept_value_reads(handler: Callable[[ValueRead, Tensor, FrameType], Any]) -> Iterator[None]:
    """Send every call of `Tensor.item` and its kin, in the whole process, to `handler`.

    The handler gets the original method, the tensor, and the frame of the code that asked. torch
    has no hook for these methods alone, so they are replaced on the class.
    """

    def replacement_for(original: ValueRead) -> ValueRead:
        def read(tensor: Tensor) -> Any:
            # Frame 1 is the code that asked only while this function is the method itself.
            return handler(original, tensor, sys._getframe(1))

        return read

    with ExitStack() as stack:
        for name in _VALUE_READS:
            if name in vars(Tensor):
                stack.callback(setattr, Tensor, name, vars(Tensor)[name])
            else:  # it is inherited from the base class, which is written in C++
                stack.callback(delattr, Tensor, name)
            setattr(Tensor, name, replacement_for(getattr(Tensor, name)))
        yield


AnyConvolution = _ConvNd
"""The base class of all convolutions, of any dimension and transposed or not."""
LOAD_FROM_STATE_DICT = "_load_from_state_dict"
"""The method that loads one module's own weights. No public hook can make it assign, not copy."""


def is_compiled(value: object) -> bool:
    """Return whether `torch.compile` has made this module or function."""
    attributes = getattr(value, "__dict__", {})
    return DYNAMO_ORIGINAL in attributes or "_orig_mod" in attributes.get(SUBMODULES, ())
