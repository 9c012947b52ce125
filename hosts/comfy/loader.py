"""Lets ComfyUI load a Blockstride that is installed elsewhere.

`blockstride install` copies this file into `custom_nodes`. The copies recognise an installation by
this file's path, so it must not move.
"""

import importlib.util
import sys
from pathlib import Path


def _find_pack() -> Path:
    """Return Blockstride's folder: where it was at installation, or else on Python's path."""
    home_file = Path(__file__).with_name("home.txt")
    recorded = Path(home_file.read_text("utf-8-sig").strip())
    on_python_path = [Path(entry, "blockstride") for entry in sys.path]
    for folder in (recorded, *on_python_path):
        if (folder / "hosts" / "comfy" / "loader.py").is_file():
            return folder
    raise ImportError(
        f"Blockstride is no longer in {recorded}. "
        f"Install it again, or delete {Path(__file__).parent}."
    )


def _import_pack() -> None:
    spec = importlib.util.spec_from_file_location("blockstride", _find_pack() / "__init__.py")
    assert spec and spec.loader
    pack = importlib.util.module_from_spec(spec)
    sys.modules["blockstride"] = pack
    spec.loader.exec_module(pack)


if "blockstride" not in sys.modules:
    _import_pack()

comfy_entrypoint = sys.modules["blockstride"].comfy_entrypoint
WEB_DIRECTORY = str(Path(sys.modules["blockstride"].__path__[0], "web"))
