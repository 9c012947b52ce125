"""Reads the sizes of a warm-up."""

import re
from typing import Any

MAX_SIZES = 64
_SIZE = r"(\d{1,6})x(\d{1,6})(?:x(\d{1,6}))?"


def parse_sizes(given: Any, axes: tuple[str, str, str]) -> list[dict[str, int]]:
    """From a text, or a list of texts or tuples. `axes` names width, height and frames. No size is one empty one."""
    listed = given if isinstance(given, list) else [given or ""]
    text = " ".join(
        "x".join(map(str, one)) if isinstance(one, tuple | list) else str(one) for one in listed
    )
    words = re.sub(
        r" ?[x*\xd7] ?", "x", " ".join(re.sub("[,;\ufeff]", " ", text.lower()).split())
    ).split()
    if len(words) > MAX_SIZES:
        raise ValueError(f"There are {len(words)} sizes, and may be {MAX_SIZES}.")
    found = []
    for word in dict.fromkeys(words):
        if not (match := re.fullmatch(_SIZE, word)):
            raise ValueError(
                f"{word[:40]!r} is no size. Write 1024x1024, or 832x480x33 with the number of frames."
            )
        found.append(
            {axis: int(value) for axis, value in zip(axes, match.groups(), strict=True) if value}
        )
    return found or [{}]
