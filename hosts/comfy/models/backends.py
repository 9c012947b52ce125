"""Puts one of ComfyUI's attention functions in place of the one that it chose at its start."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from comfy.cli_args import args as comfy_args
from comfy.ldm.modules import attention
from torch import Tensor

from ....core.attention.trial import KernelTrial, make_timing_key
from ..compat import AttentionFunction

Options = Mapping[str, Any]
"""ComfyUI's `transformer_options`."""
Override = Callable[..., Any]
"""Is called in place of an attention function, with that function and then its arguments."""

OVERRIDE = "optimized_attention_override"
"""The key of the override in the options."""
PREFERRED = "blockstride_preferred"
"""Under this keyword an override gets the kernel that the checkpoint names for the layer."""
EXACT_KERNELS = ("attention_pytorch", "attention_flash", "attention_xformers")
"""The attention functions that are exact, as torch's fused kernels are."""

_PACKAGES = {
    "flash": "flash-attn",
    "sage": "sageattention",
    "sage3": "sageattn3",
    "xformers": "xformers",
}
"""The backends that need a GPU, with the package that each also needs."""
_ALIASES = {"sdpa": "pytorch"}
_MAX_QUOTED_LENGTH = 80


def names() -> list[str]:
    """Return all backends, even those that this machine lacks: a workflow may be for another."""
    return list(dict.fromkeys(["pytorch", *_PACKAGES, *attention.REGISTERED_ATTENTION_FUNCTIONS]))


@dataclass(frozen=True)
class Choice:
    """An attention override that attends with the chosen backend."""

    name: str
    function: AttentionFunction
    other_override: Override | None
    """Another pack's override, which stays in front and is handed the function."""
    trial: KernelTrial | None = None
    """With this, the function attends only where the trial lets it."""
    on_blocks = False

    @staticmethod
    def find(typed_name: str, other_override: Override | None) -> "Choice | None":
        """Return the backend that a user typed, or None if this ComfyUI has none of that name."""
        wanted = typed_name.strip(" \t\r\n\ufeff").casefold()
        wanted = _ALIASES.get(wanted, wanted)
        for name, function in attention.REGISTERED_ATTENTION_FUNCTIONS.items():
            if name.casefold() == wanted:
                return Choice(name, function, other_override)
        return None

    def runs_on(self, device: torch.device) -> bool:
        """Return whether this process can run the backend on that device."""
        if self.name not in _PACKAGES:
            return True
        return self.name in attention.REGISTERED_ATTENTION_FUNCTIONS and device.type != "cpu"

    def in_place_of(self, stock: AttentionFunction, device: torch.device) -> AttentionFunction:
        """Return what attends on this device where ComfyUI would call `stock`."""
        if not self.runs_on(device):
            return stock
        if self.trial:
            return update_wrapper(partial(self._attend_on_trial, self.trial, stock), stock)
        return self.function

    def _attend_on_trial(
        self,
        trial: KernelTrial,
        stock: AttentionFunction,
        q: Tensor,
        k: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        case = make_timing_key(f"{self.name} against {stock.__name__}", q, k)
        faster = partial(self.function, q, k, *args, **kwargs)
        usual = partial(stock, q, k, *args, **kwargs)
        return trial.attend(case, faster, usual)

    def lacking(self) -> str:
        """Return the notice for a device on which the backend does not run."""
        return unavailable_notice(self.name)

    def ring_fallback(self) -> str:
        """Return what Ring attention did instead of using this backend, if that needs saying."""
        if self.other_override or self.name == "pytorch":
            return ""
        if self.function.__name__ in EXACT_KERNELS:
            return "torch's own kernel attended"
        return "ranks gathered all keys"

    def __call__(self, stock: AttentionFunction, q: Tensor, *args: Any, **kwargs: Any) -> Any:
        resolved = resolve_attention({OVERRIDE: self}, stock, q.device, kwargs.pop(PREFERRED, None))
        return resolved.combined()(q, *args, **kwargs)


class ResolvedAttention(NamedTuple):
    """The function that attends, and another pack's override if one stands in front of it."""

    function: AttentionFunction
    other_override: Override | None

    def combined(self) -> AttentionFunction:
        """Return both as one attention function."""
        if self.other_override:
            return partial(self.other_override, self.function)
        return self.function


def resolve_attention(
    options: Options,
    stock: AttentionFunction,
    device: torch.device,
    preferred: AttentionFunction | None,
) -> ResolvedAttention:
    """Return what attends under these options where ComfyUI would call `stock`.

    The kernel that the checkpoint has `preferred` for the layer goes before the chosen backend.
    Only another pack's override goes before that kernel.
    """
    function = stock
    override = options.get(OVERRIDE)
    if isinstance(override, Choice):
        function = override.in_place_of(stock, device)
        override = override.other_override
    if preferred and not override:
        function = preferred
    return ResolvedAttention(function, override)


def unavailable_notice(name: str) -> str:
    """Return the notice that the backend of this name, as a user typed it, could not be used."""
    quoted = repr(name[:_MAX_QUOTED_LENGTH])
    text = f"The backend {quoted} is not available, so ComfyUI's own choice attended."
    if name in _PACKAGES:
        text += f" It needs a GPU and the package {_PACKAGES[name]}."
    return text


def faster_backend(device: torch.device) -> Choice | None:
    """Return SageAttention, if it runs on the device and ComfyUI was started without it."""
    sage = Choice.find("sage", None)
    if sage and sage.runs_on(device) and sage.function is not attention.optimized_attention:
        return sage
    return None


def startup_flag() -> str:
    """Return the flag with which the user chose ComfyUI's attention, or "" if there is none."""
    for name, value in vars(comfy_args).items():
        if value is True and re.fullmatch("use_.*_attention", name):
            return f"--{name.replace('_', '-')}"
    return ""
