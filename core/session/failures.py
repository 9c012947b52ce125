"""Puts an error into a notice's words."""

from ..base.errors import RankError

_MAX_LENGTH = 300


def describe(error: Exception) -> str:
    """Return the error's first line, short enough for a notice."""
    text = error.what if isinstance(error, RankError) else f"{type(error).__name__}: {error}"
    first_line, _, _ = text.strip().partition("\n")
    return first_line[:_MAX_LENGTH].rstrip(".")
