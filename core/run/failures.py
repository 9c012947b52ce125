"""Tells whose fault an error is, and puts it into a notice's words."""

import sys
import traceback

from ..patches.foreign import PACKAGE
from ..workers.pool import RankError

_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}


def is_from_blockstride(error: Exception) -> bool:
    """Return whether our own code raised it, or called the library that did."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    callers = [module for module in modules if module.partition(".")[0] not in _LIBRARIES]
    return bool(callers) and callers[-1].startswith(f"{PACKAGE}.")


def describe(error: Exception) -> str:
    """Return the error's first line, short enough for a notice."""
    text = error.what if isinstance(error, RankError) else f"{type(error).__name__}: {error}"
    return text.strip().partition("\n")[0][:300].rstrip(".")
