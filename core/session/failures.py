"""Puts an error into a notice's words."""

from ..base.errors import RankError


def describe(error: Exception) -> str:
    """Return the error's first line, short enough for a notice."""
    text = error.what if isinstance(error, RankError) else f"{type(error).__name__}: {error}"
    return text.strip().partition("\n")[0][:300].rstrip(".")
