"""Blockstride: block caching and multi-GPU sampling for diffusion transformers.

Importing this package needs neither ComfyUI nor torch. A rank relies on that: it sets up memory before torch loads.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .hosts.diffusers.api import *  # noqa: F403

WEB_DIRECTORY = "web"
_LIBRARY = {
    f"enable_{name}"
    for name in ("cache", "pruning", "fast_attention", "attention_backend", "compile")
}
_LIBRARY |= {
    "accelerate",
    "enable_parallel",
    "calibrate_attention",
    "tune_cache",
    "warm_up",
    "report",
    "disable",
}


def __getattr__(name: str) -> Any:
    """The functions for diffusers, which is imported when the first is asked for."""
    if name not in _LIBRARY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .hosts.diffusers import api

    return getattr(api, name)


def comfy_entrypoint() -> Any:
    from .nodes import Extension

    return Extension()
