"""Reads the `devices` and `speeds` inputs."""

import re
import unicodedata
from collections import Counter

MAX_LENGTH = 1000
TRANSPORTS = NCCL, NO_P2P, SHARED, GLOO = "NCCL", "NCCL without P2P", "shared memory", "gloo"
"""Between ranks, in the order in which they are tried."""
MAX_RANKS = 64
MAX_RANKS_ON_A_DEVICE = 8
_ADVICE = "Write 'auto', or one entry for each rank, such as '0,1', 'cuda:0, cuda:1' or 'cpu,cpu'."
_ADVICE += " Another machine's device is 'name/0'."


def machine_of(device: str) -> str:
    """Empty for the host's."""
    return device.rpartition("/")[0]


def on_its_machine(device: str) -> str:
    return device.rpartition("/")[2]


def parse_devices(text: str) -> tuple[str, ...] | None:
    """One device for each rank, or None for `auto`. Any make of GPU is `cuda` here, until `fit` sees the machine."""
    if not (entries := _entries("devices", text, _ADVICE)):
        return None
    devices = tuple(map(_device, entries))
    if len(devices) > MAX_RANKS:
        raise ValueError(
            f"devices lists {len(devices)} ranks, and the limit is {MAX_RANKS}. Remove some."
        )
    ((device, count),) = Counter(devices).most_common(1)
    if count > MAX_RANKS_ON_A_DEVICE:
        raise ValueError(
            f"devices lists {device} {count} times, and the limit is {MAX_RANKS_ON_A_DEVICE}. Remove some."
        )
    return devices


def parse_speeds(text: str) -> tuple[float, ...]:
    """Relative to the fastest, or none for `auto`."""
    advice = "Write 'auto', or a number from 0.01 to 1000 for each device, such as '1, 0.5'."
    entries = _entries("speeds", text, advice)
    for entry in entries:
        if not (re.fullmatch(r"[0-9]*\.?[0-9]+", entry) and 0.01 <= float(entry) <= 1000):
            raise ValueError(f"speeds has the entry {entry[:40]!r}, which is not a speed. {advice}")
    return tuple(float(entry) / max(map(float, entries)) for entry in entries)


def _entries(name: str, text: str, advice: str) -> list[str]:
    if len(text) > MAX_LENGTH:
        raise ValueError(
            f"{name} is {len(text)} characters long, and the limit is {MAX_LENGTH}. {advice}"
        )
    text = unicodedata.normalize("NFKC", text).replace("\ufeff", "").lower().strip()
    if text in ("", "auto"):
        return []
    return re.split(
        r"\s*[,;]\s*|\s+", re.sub(r"\s*([:/])\s*", r"\1", text).removesuffix(",").strip()
    )


def _device(entry: str) -> str:
    if match := re.fullmatch(
        r"([a-z0-9][a-z0-9._-]{0,62}/)?(?:cpu|(?:cuda:|xpu:|gpu:)?([0-9]{1,3}))", entry
    ):
        return f"{match[1] or ''}{f'cuda:{int(match[2])}' if match[2] else 'cpu'}"
    raise ValueError(f"devices has the entry {entry[:40]!r}, which is not a device. {_ADVICE}")
