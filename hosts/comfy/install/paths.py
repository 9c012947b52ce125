"""Finds this machine's ComfyUI and tells what is installed, without importing it or torch."""

import hashlib
import os
import re
import sys
from importlib import metadata
from pathlib import Path

VERSION = "0.1.0"
PACK = Path(__file__).parents[3]
DEMO_MODELS = {kind: str(PACK / "demo" / "models" / kind) for kind in ("diffusion_models", "vae")}


def typed_folder(text: str) -> Path:
    return Path(os.path.expanduser(text.strip().strip('"')))


def find_comfyui(given: str | None = None) -> Path:
    text = (given or os.environ.get("COMFYUI_PATH", "")).strip()
    if not (
        (root := typed_folder(text) if text else PACK.parents[1]) / "comfy" / "sd.py"
    ).is_file():
        raise ValueError(f"{root} is not ComfyUI's folder. Name that with --comfyui.")
    return root.resolve()


def code() -> str:
    """A digest of all that a rank may run."""
    sources = sorted(
        path.relative_to(PACK).parts
        for top in ("core", "hosts")
        for path in (PACK / top).rglob("*.py")
    )
    text = b"".join(PACK.joinpath(*path).read_bytes().replace(b"\r", b"") for path in sources)
    return hashlib.sha256(text).hexdigest()[:8]


def comfyui_version(comfyui: Path) -> str:
    number = re.search(r'__version__ = "(.*)"', (comfyui / "comfyui_version.py").read_text("utf-8"))
    return number[1] if number else "unknown"


def versions(comfyui: Path) -> dict[str, str]:
    """What must be the same on all machines, since jobs name functions and may carry their bytecode."""
    return {
        "Blockstride": code(),
        "ComfyUI": comfyui_version(comfyui),
        "Python": "{}.{}".format(*sys.version_info),
        "torch": metadata.version("torch").partition("+")[0],
    }
