"""Blockstride: block caching and multi-GPU sampling for diffusion transformers.

Importing this package needs neither ComfyUI nor torch. A rank relies on that, because it sets up
its memory before torch loads.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .hosts.diffusers.api import *  # noqa: F403

WEB_DIRECTORY = "web"
_LIBRARY = {
    "enable_cache",
    "enable_pruning",
    "enable_fast_attention",
    "enable_attention_backend",
    "enable_compile",
    "accelerate",
    "enable_parallel",
    "calibrate_attention",
    "tune_cache",
    "warm_up",
    "report",
    "disable",
}


def __getattr__(name: str) -> Any:
    """Return a function of the library. diffusers is imported only when one is asked for."""
    if name not in _LIBRARY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .hosts.diffusers import api

    return getattr(api, name)


def comfy_entrypoint() -> Any:
    """Return the extension with our nodes. ComfyUI calls this when it loads the package."""
    from .nodes import Extension

    return Extension()
