"""What a node tells its user: a report, and the notices in it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

THIS_PROCESS = "this process"
"""What notices call the host's own process, unless the host has a better name for it."""


class Notice(str):
    """A message for the user. Its `code` names the cause, and stays when the wording changes."""

    code: str

    def __new__(cls, code: str, text: str) -> "Notice":
        notice = super().__new__(cls, text)
        notice.code = code
        return notice

    def __reduce__(self) -> tuple[type["Notice"], tuple[str, str]]:
        return Notice, (self.code, str(self))


def codes_of(notices: Iterable[Notice]) -> list[str]:
    """Return the code of each notice."""
    return [notice.code for notice in notices]


class Report(NamedTuple):
    """What an optimization, or the ranks, did in one run."""

    summary: str
    notices: list[Notice]
    figures: dict[str, Any]
    """Further keys of the entry in the history, as docs/guide/servers.md lists them."""
