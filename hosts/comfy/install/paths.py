"""Finds this machine's ComfyUI and tells what is installed, without importing it or torch."""

import hashlib
import os
import re
import sys
from importlib import metadata
from pathlib import Path

VERSION = "0.1.0"
PACK = Path(__file__).parents[3]
"""Blockstride's own folder."""
DEMO_MODELS = {kind: str(PACK / "demo" / "models" / kind) for kind in ("diffusion_models", "vae")}

_DIGEST_LENGTH = 8


def parse_folder(text: str) -> Path:
    """Return the folder that a user typed or pasted, which may be quoted or start with `~`."""
    return Path(os.path.expanduser(text.strip().strip('"')))


def find_comfyui(folder: str | None = None) -> Path:
    """Return ComfyUI's folder: the one named, or `COMFYUI_PATH`, or the one that holds the pack."""
    text = (folder or os.environ.get("COMFYUI_PATH", "")).strip()
    root = parse_folder(text) if text else PACK.parents[1]
    if not (root / "comfy" / "sd.py").is_file():
        raise ValueError(f"{root} is not ComfyUI's folder. Name that with --comfyui.")
    return root.resolve()


def code_digest() -> str:
    """Return a digest of all the code that a rank may run. It is the same on every system."""
    sources = [*(PACK / "core").rglob("*.py"), *(PACK / "hosts").rglob("*.py")]
    digest = hashlib.sha256()
    for source in sorted(sources, key=lambda path: path.parts):
        digest.update(source.read_bytes().replace(b"\r", b""))
    return digest.hexdigest()[:_DIGEST_LENGTH]


def comfyui_version(comfyui: Path) -> str:
    """Return the version number of the ComfyUI in this folder."""
    source = (comfyui / "comfyui_version.py").read_text("utf-8")
    match = re.search(r'__version__ = "(.*)"', source)
    return match[1] if match else "unknown"


def versions(comfyui: Path) -> dict[str, str]:
    """Return the versions that must be the same on all machines.

    Jobs name functions, and may carry their bytecode.
    """
    return {
        "Blockstride": code_digest(),
        "ComfyUI": comfyui_version(comfyui),
        "Python": "{}.{}".format(*sys.version_info),
        "torch": metadata.version("torch").partition("+")[0],
    }
