"""Reads the `devices` input."""

import re
import unicodedata
from collections import Counter

MAX_LENGTH = 1000
MAX_RANKS = 64
MAX_RANKS_ON_A_DEVICE = 8
_ADVICE = "Write 'auto', or one entry for each rank, such as '0,1', 'cuda:0, cuda:1' or 'cpu,cpu'."


def parse_devices(text: str) -> tuple[str, ...] | None:
    """One torch device name for each rank, or None for `auto`."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"devices is {len(text)} characters long, and the limit is {MAX_LENGTH}. {_ADVICE}")
    text = unicodedata.normalize("NFKC", text).replace("\ufeff", "").lower().strip()
    if text in ("", "auto"):
        return None
    entries = re.split(r"\s*[,;]\s*|\s+", re.sub(r"\s*:\s*", ":", text).removesuffix(",").strip())
    devices = tuple(map(_device, entries))
    if len(devices) > MAX_RANKS:
        raise ValueError(f"devices lists {len(devices)} ranks, and the limit is {MAX_RANKS}. Remove some.")
    ((device, count),) = Counter(devices).most_common(1)
    if count > MAX_RANKS_ON_A_DEVICE:
        raise ValueError(
            f"devices lists {device} {count} times, and the limit is {MAX_RANKS_ON_A_DEVICE}. Remove some."
        )
    return devices


def _device(entry: str) -> str:
    if entry == "cpu":
        return entry
    if match := re.fullmatch(r"(?:cuda:|gpu:)?([0-9]{1,3})", entry):
        return f"cuda:{int(match[1])}"
    raise ValueError(f"devices has the entry {entry[:40]!r}, which is not a device. {_ADVICE}")
