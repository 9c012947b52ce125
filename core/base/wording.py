"""Words for numbers and devices, as messages to the user need them."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    """Return a number with its noun, as in `1 step` and `2 steps`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def device_title(device: str) -> str:
    """Return what a user calls a device, such as `GPU 1`. Another machine's keeps its name."""
    if "/" in device:
        return device
    _, _, index = device.partition(":")
    return f"GPU {index}" if index else "the CPU"


def duration(seconds: float) -> str:
    """Return a time as exactly as it matters, as in `2.4 s`, `37 s` and `12 min`."""
    if seconds < 10:
        return f"{seconds:.1f} s"
    return f"{seconds:.0f} s" if seconds < 600 else f"{seconds / 60:.0f} min"


def size(byte_count: float) -> str:
    """Return an amount of memory, as in `310 MB` and `11.2 GB`."""
    return f"{byte_count / 2**20:.0f} MB" if byte_count < 2**30 else f"{byte_count / 2**30:.1f} GB"


def listed(items: Sequence[str], last_joint: str = " and ") -> str:
    """Return items as a sentence lists them, as in `a, b and c`."""
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])}{last_joint}{items[-1]}"


def capitalized(text: str) -> str:
    """Return a text with a capital first letter, and all others as they are."""
    return text[:1].upper() + text[1:]
