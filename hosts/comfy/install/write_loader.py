"""Puts a loader for this copy of Blockstride into ComfyUI's `custom_nodes`."""

import shutil
from pathlib import Path

from .paths import PACK, typed_folder


def _custom_nodes(given: str) -> Path:
    """The portable build has ComfyUI one folder down, and the desktop app's folder has no code."""
    root = typed_folder(given).resolve()
    for folder in (root, root / "ComfyUI", *[root.parent] * (root.name == "custom_nodes")):
        if (folder / "custom_nodes").is_dir() or (folder / "comfy" / "sd.py").is_file():
            return folder / "custom_nodes"
    raise ValueError(f"{root} is not ComfyUI's folder. Name the one that holds custom_nodes.")


def install(comfyui: str) -> Path:
    """Returns the loader's folder. It writes over an earlier loader, and over nothing else."""
    folder = _custom_nodes(comfyui) / "blockstride"
    clones = (shim.parent for shim in folder.parent.glob("*/blockstride.py"))
    if clone := next((one for one in clones if one.suffix != ".disabled"), None):
        raise ValueError(
            f"ComfyUI already loads Blockstride from {clone}. Use that, or move it away first."
        )
    if folder.exists() and not (folder / "home.txt").is_file():
        raise ValueError(f"{folder} exists, and is not Blockstride's loader. Move it away first.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "home.txt").write_text(str(PACK.resolve()), "utf-8")
    # ComfyUI looks for templates only inside custom_nodes. The copies must be writable, whatever the originals are.
    for source in (path for path in (PACK / "workflows").iterdir() if path.is_file()):
        (folder / "workflows").mkdir(exist_ok=True)
        shutil.copyfile(source, folder / "workflows" / source.name)
    shutil.copyfile(PACK / "hosts" / "comfy" / "loader.py", folder / "__init__.py")
    return folder
