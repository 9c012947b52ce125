"""Blockstride: block caching and multi-GPU sampling for diffusion transformers.

Importing this package needs neither ComfyUI nor torch. A rank relies on that: it sets up memory before torch loads.
"""

from typing import Any


def comfy_entrypoint() -> Any:
    from .nodes import Extension

    return Extension()
