"""Lets `python -m blockstride` and `import blockstride` work inside a clone of any name.

This module replaces itself with the package around it, so nothing has to be installed.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

_root = Path(__file__).resolve().parent
_spec = importlib.util.spec_from_file_location("blockstride", _root / "__init__.py")
assert _spec and _spec.loader
sys.modules["blockstride"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["blockstride"])

if __name__ == "__main__":
    # With our root on the path, our nodes/ would hide ComfyUI's nodes.py.
    sys.path[:] = [path for path in sys.path if Path(path).resolve() != _root]
    runpy.run_module("blockstride", run_name="__main__")
