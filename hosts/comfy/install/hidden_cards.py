"""Detects the cards that ComfyUI does not see.

On Windows, a recent ComfyUI shows only the first card unless a flag asks for more.
"""

import subprocess
import sys
from functools import cache
from pathlib import Path

from ....core.base.notices import Notice

_ALL_CARDS_FLAG = "--cuda-device all"
_TIMEOUT_SECONDS = 10


@cache
def count_installed() -> int:
    """Return how many NVIDIA cards the machine has, whatever `CUDA_VISIBLE_DEVICES` says."""
    try:
        result = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return 0
    return sum(line.startswith(b"GPU ") for line in result.stdout.splitlines())


def required_flags(comfyui: Path) -> list[str]:
    """Return the flags without which the ComfyUI in this folder hides cards by itself."""
    hides_cards = (
        sys.platform == "win32"
        and _ALL_CARDS_FLAG.encode() in (comfyui / "main.py").read_bytes()
        and count_installed() > 1
    )
    if not hides_cards:
        return []
    return [*_ALL_CARDS_FLAG.split(), "--disable-pinned-memory"]


def advice(comfyui: Path, visible_cards: int) -> list[Notice]:
    """Return a notice on how to start ComfyUI with all cards, if it sees only some."""
    if not 0 < visible_cards < count_installed():
        return []
    flags = required_flags(comfyui)
    how = f"with {' '.join(flags)}" if flags else "without --cuda-device"
    text = (
        f"ComfyUI sees {visible_cards} of this machine's {count_installed()} NVIDIA cards. "
        f"To use the others, start it {how}, and without setting CUDA_VISIBLE_DEVICES."
    )
    return [Notice("cards_hidden_from_comfyui", text)]
