"""Reads the picture sizes that a user lists for a warm-up."""

import re

MAX_SIZES = 64
_SIZE_PATTERN = r"(\d{1,6})x(\d{1,6})(?:x(\d{1,6}))?"


def parse_sizes(sizes: object, axes: tuple[str, str, str]) -> list[dict[str, int]]:
    """Return each distinct size in a text, or in a list of texts or tuples, as a dict.

    `axes` are the keys for the width, the height and the number of frames. If no size is listed,
    the result is one empty dict.
    """
    words = _split_sizes(_as_text(sizes))
    if len(words) > MAX_SIZES:
        raise ValueError(f"There are {len(words)} sizes, and may be {MAX_SIZES}.")
    parsed = [_parse_size(word, axes) for word in dict.fromkeys(words)]
    return parsed or [{}]


def _as_text(sizes: object) -> str:
    entries = sizes if isinstance(sizes, list) else [sizes or ""]
    texts = []
    for entry in entries:
        if isinstance(entry, tuple | list):
            texts.append("x".join(map(str, entry)))
        else:
            texts.append(str(entry))
    return " ".join(texts)


def _split_sizes(text: str) -> list[str]:
    """Return one word for each size, such as `832x480` for `832 * 480,`."""
    text = re.sub("[,;\ufeff]", " ", text.lower())
    text = " ".join(text.split())
    text = re.sub(r" ?[x*\xd7] ?", "x", text)
    return text.split()


def _parse_size(word: str, axes: tuple[str, str, str]) -> dict[str, int]:
    match = re.fullmatch(_SIZE_PATTERN, word)
    if not match:
        raise ValueError(
            f"{word[:40]!r} is no size. Write 1024x1024, or 832x480x33 with the number of frames."
        )
    return {axis: int(value) for axis, value in zip(axes, match.groups(), strict=True) if value}
