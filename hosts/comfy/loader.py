"""Lets ComfyUI load a Blockstride that is installed elsewhere. `blockstride install` copies this file there."""

import importlib.util
import sys
from pathlib import Path


def _home() -> Path:
    """Where it was when this was installed, or else on Python's path, as after the installation has been moved."""
    noted = Path(Path(__file__).with_name("home.txt").read_text("utf-8-sig").strip())
    for folder in (noted, *(Path(entry, "blockstride") for entry in sys.path)):
        if (folder / "hosts" / "comfy" / "loader.py").is_file():
            return folder
    raise ImportError(
        f"Blockstride is no longer in {noted}. Install it again, or delete {Path(__file__).parent}."
    )


if "blockstride" not in sys.modules:
    _spec = importlib.util.spec_from_file_location("blockstride", _home() / "__init__.py")
    assert _spec and _spec.loader
    sys.modules["blockstride"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["blockstride"])

comfy_entrypoint = sys.modules["blockstride"].comfy_entrypoint
WEB_DIRECTORY = str(Path(sys.modules["blockstride"].__path__[0], "web"))
