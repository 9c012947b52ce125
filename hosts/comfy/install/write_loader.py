"""Puts a loader for this copy of Blockstride into ComfyUI's `custom_nodes`."""

import shutil
from pathlib import Path

from .paths import PACK, parse_folder


def install(comfyui: str) -> Path:
    """Write the loader and return its folder. It replaces an earlier loader, and nothing else."""
    folder = _find_custom_nodes(comfyui) / "blockstride"
    _check_no_clone(folder.parent)
    home_file = folder / "home.txt"
    if folder.exists() and not home_file.is_file():
        raise ValueError(f"{folder} exists, and is not Blockstride's loader. Move it away first.")

    folder.mkdir(parents=True, exist_ok=True)
    home_file.write_text(str(PACK.resolve()), "utf-8")
    _copy_workflows(folder / "workflows")
    shutil.copyfile(PACK / "hosts" / "comfy" / "loader.py", folder / "__init__.py")
    return folder


def _find_custom_nodes(comfyui: str) -> Path:
    """Return the `custom_nodes` folder of the installation that the user named.

    The portable build has ComfyUI one folder down, and the desktop app's folder has no code.
    """
    root = parse_folder(comfyui).resolve()
    candidates = [root, root / "ComfyUI"]
    if root.name == "custom_nodes":
        candidates.append(root.parent)
    for folder in candidates:
        if (folder / "custom_nodes").is_dir() or (folder / "comfy" / "sd.py").is_file():
            return folder / "custom_nodes"
    raise ValueError(f"{root} is not ComfyUI's folder. Name the one that holds custom_nodes.")


def _check_no_clone(custom_nodes: Path) -> None:
    """Raise if ComfyUI already loads a clone of Blockstride, whatever its folder is called."""
    for marker in custom_nodes.glob("*/blockstride.py"):
        clone = marker.parent
        if clone.suffix != ".disabled":
            raise ValueError(
                f"ComfyUI already loads Blockstride from {clone}. Use that, or move it away first."
            )


def _copy_workflows(target: Path) -> None:
    """Copy the templates, since ComfyUI looks for them only inside `custom_nodes`."""
    for source in (PACK / "workflows").iterdir():
        if source.is_file():
            target.mkdir(exist_ok=True)
            # This copies no permissions: the copies must be writable, whatever the originals are.
            shutil.copyfile(source, target / source.name)
