"""Notices the cards that ComfyUI does not see. On Windows, a recent one shows only the first unless it is told more."""

import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

_ALL = "--cuda-device all"


@cache
def installed() -> int:
    """NVIDIA's, whatever `CUDA_VISIBLE_DEVICES` says."""
    with suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).stdout
        return sum(line.startswith(b"GPU ") for line in listed.splitlines())
    return 0


def flags(comfyui: Path) -> list[str]:
    """Those without which this ComfyUI hides cards by itself."""
    hides = (
        sys.platform == "win32"
        and _ALL.encode() in (comfyui / "main.py").read_bytes()
        and installed() > 1
    )
    return [*_ALL.split(), "--disable-pinned-memory"] * hides


def advice(comfyui: Path, seen: int) -> list[str]:
    """For a ComfyUI that sees so many cards."""
    if not 0 < seen < installed():
        return []
    how = (
        f"with {' '.join(needed)}, and"
        if (needed := flags(comfyui))
        else "without --cuda-device, and"
    )
    found = f"ComfyUI sees {seen} of this machine's {installed()} NVIDIA cards."
    return [f"{found} To use the others, start it {how} without setting CUDA_VISIBLE_DEVICES."]
