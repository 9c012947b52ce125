"""Puts one of ComfyUI's attention functions in the place of the one that it chose at its start."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

from comfy.cli_args import args
from comfy.ldm.modules import attention
from torch import Tensor

from ....core.attention.trial import KernelTrial, case_of

OVERRIDE = "optimized_attention_override"
TORCHS = (
    "attention_pytorch",
    "attention_flash",
    "attention_xformers",
)  # exact, as torch's fused kernels are
PREFERRED = "blockstride_preferred"
"""Under this keyword an override gets the kernel that the checkpoint names for the layer."""
_PACKAGES = {
    "flash": "flash-attn",
    "sage": "sageattention",
    "sage3": "sageattn3",
    "xformers": "xformers",
}
_ALIASES = {"sdpa": "pytorch"}


def names() -> list[str]:
    """With those that this machine lacks, since a workflow may be for another."""
    return list(dict.fromkeys(["pytorch", *_PACKAGES, *attention.REGISTERED_ATTENTION_FUNCTIONS]))


@dataclass(frozen=True)
class Choice:
    """An attention override. `theirs` is another pack's, which stays in front and is handed the function."""

    name: str
    function: Callable[..., Any]
    theirs: Any
    trial: KernelTrial | None = None
    """With this, the function attends only where the trial lets it."""
    on_blocks = False

    @staticmethod
    def find(typed: str, theirs: Any) -> "Choice | None":
        wanted = typed.strip(" \t\r\n\ufeff").casefold()
        wanted = _ALIASES.get(wanted, wanted)
        registered = attention.REGISTERED_ATTENTION_FUNCTIONS.items()
        found = (Choice(name, one, theirs) for name, one in registered if name.casefold() == wanted)
        return next(found, None)

    def runs_on(self, device: Any) -> bool:
        installed = self.name in attention.REGISTERED_ATTENTION_FUNCTIONS
        return self.name not in _PACKAGES or (installed and device.type != "cpu")

    def in_place_of(self, stock: Callable[..., Any], device: Any) -> Callable[..., Any]:
        """Return what attends on this device where ComfyUI would call `stock`."""
        if not self.runs_on(device):
            return stock
        if self.trial:
            return update_wrapper(partial(self._on_trial, self.trial, stock), stock)
        return self.function

    def _on_trial(
        self, trial: KernelTrial, stock: Any, q: Tensor, k: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        case = case_of(f"{self.name} against {stock.__name__}", q, k)
        faster = partial(self.function, q, k, *args, **kwargs)
        usual = partial(stock, q, k, *args, **kwargs)
        return trial.attend(case, faster, usual)

    def lacking(self) -> str:
        return lacking(self.name)

    def in_a_ring(self) -> str:
        if self.theirs or self.name == "pytorch":
            return ""
        return (
            "torch's own kernel attended"
            if self.function.__name__ in TORCHS
            else "ranks gathered all keys"
        )

    def __call__(self, stock: Any, q: Any, *args: Any, **kwargs: Any) -> Any:
        function, theirs = unwrapped({OVERRIDE: self}, stock, q.device, kwargs.pop(PREFERRED, None))
        return (partial(theirs, function) if theirs else function)(q, *args, **kwargs)


def unwrapped(
    options: Mapping[str, Any], stock: Any, device: Any, preferred: Any
) -> tuple[Any, Any]:
    """The function that attends, and another pack's override if there is one. Only that goes before the `preferred`."""
    if isinstance(theirs := options.get(OVERRIDE), Choice):
        stock, theirs = theirs.in_place_of(stock, device), theirs.theirs
    return stock if theirs or not preferred else preferred, theirs


def lacking(name: str) -> str:
    advice = f" It needs a GPU and the package {_PACKAGES[name]}." if name in _PACKAGES else ""
    return f"The backend {name[:80]!r} is not available, so ComfyUI's own choice attended.{advice}"


def faster(device: Any) -> Choice | None:
    """SageAttention, where it is installed and ComfyUI was started without it."""
    found = Choice.find("sage", None)
    return (
        found
        if found and found.runs_on(device) and found.function is not attention.optimized_attention
        else None
    )


def flag_at_start() -> str:
    """Return the flag with which the user chose ComfyUI's attention, if there is one."""
    chosen = (
        name
        for name, is_on in vars(args).items()
        if is_on is True and re.fullmatch("use_.*_attention", name)
    )
    return next((f"--{name.replace('_', '-')}" for name in chosen), "")
