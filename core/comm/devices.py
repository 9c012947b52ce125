"""The names of devices and transports, and parsers for the `devices` and `speeds` inputs.

A device of the host's machine is named as in torch. One of another machine is `machine/device`.
"""

import re
import unicodedata
from collections import Counter

NCCL = "NCCL"
NO_P2P = "NCCL without P2P"
SHARED = "shared memory"
GLOO = "gloo"
TRANSPORTS = (NCCL, NO_P2P, SHARED, GLOO)
"""What can carry data between ranks, in the order in which they are tried."""

MAX_LENGTH = 1000
"""The most characters that an input may have."""
MAX_RANKS = 64
MAX_RANKS_ON_A_DEVICE = 8

_MIN_SPEED = 0.01
_MAX_SPEED = 1000
_DEVICES_ADVICE = (
    "Write 'auto', or one entry for each rank, such as '0,1', 'cuda:0, cuda:1' or 'cpu,cpu'."
    " Another machine's device is 'name/0'."
)
_SPEEDS_ADVICE = "Write 'auto', or a number from 0.01 to 1000 for each device, such as '1, 0.5'."
_DEVICE_PATTERN = (
    r"(?P<machine>[a-z0-9][a-z0-9._-]{0,62}/)?"
    r"(?:cpu|(?:cuda:|xpu:|gpu:)?(?P<index>[0-9]{1,3}))"
)
_DECIMAL_PATTERN = r"[0-9]*\.?[0-9]+"


def machine_of(device: str) -> str:
    """Return the name of a device's machine, or "" for the host's machine."""
    return device.rpartition("/")[0]


def without_machine(device: str) -> str:
    """Return the name that a device has on its own machine."""
    return device.rpartition("/")[2]


def parse_devices(text: str) -> tuple[str, ...] | None:
    """Return one device for each rank, or None for `auto`.

    Any make of GPU is `cuda` here, until `ParallelConfig.fit` sees the machine.
    """
    entries = _split_entries("devices", text, _DEVICES_ADVICE)
    if not entries:
        return None
    devices = tuple(_parse_device(entry) for entry in entries)
    if len(devices) > MAX_RANKS:
        raise ValueError(
            f"devices lists {len(devices)} ranks, and the limit is {MAX_RANKS}. Remove some."
        )
    busiest_device, count = Counter(devices).most_common(1)[0]
    if count > MAX_RANKS_ON_A_DEVICE:
        raise ValueError(
            f"devices lists {busiest_device} {count} times, "
            f"and the limit is {MAX_RANKS_ON_A_DEVICE}. Remove some."
        )
    return devices


def parse_speeds(text: str) -> tuple[float, ...]:
    """Return each device's speed relative to the fastest, or no speeds for `auto`."""
    speeds = [_parse_speed(entry) for entry in _split_entries("speeds", text, _SPEEDS_ADVICE)]
    return tuple(speed / max(speeds) for speed in speeds)


def _split_entries(input_name: str, text: str, advice: str) -> list[str]:
    """Return the entries of a list as people type it, in lower case. `auto` has none."""
    if len(text) > MAX_LENGTH:
        raise ValueError(
            f"{input_name} is {len(text)} characters long, and the limit is {MAX_LENGTH}. {advice}"
        )
    text = unicodedata.normalize("NFKC", text).replace("\ufeff", "").lower().strip()
    if text in ("", "auto"):
        return []
    text = re.sub(r"\s*([:/])\s*", r"\1", text)  # `cuda : 0` is one entry
    text = text.removesuffix(",").strip()
    return re.split(r"\s*[,;]\s*|\s+", text)


def _parse_device(entry: str) -> str:
    match = re.fullmatch(_DEVICE_PATTERN, entry)
    if not match:
        raise ValueError(
            f"devices has the entry {entry[:40]!r}, which is not a device. {_DEVICES_ADVICE}"
        )
    machine = match["machine"] or ""
    if match["index"]:
        return f"{machine}cuda:{int(match['index'])}"
    return f"{machine}cpu"


def _parse_speed(entry: str) -> float:
    if re.fullmatch(_DECIMAL_PATTERN, entry) and _MIN_SPEED <= float(entry) <= _MAX_SPEED:
        return float(entry)
    raise ValueError(f"speeds has the entry {entry[:40]!r}, which is not a speed. {_SPEEDS_ADVICE}")
