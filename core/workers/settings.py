"""The `BLOCKSTRIDE_*` variables that the operator sets. No workflow can change them."""

import ipaddress
import os
from dataclasses import dataclass

from ..comm.devices import GLOO, MAX_RANKS, NCCL, SHARED

_MIN_SECRET_LENGTH = 16
_MAX_NUMBER_DIGITS = 9
_MAX_BAKE_GB = 100_000
_MAX_PORT = 65535
_MAX_PORT_DIGITS = 5
_SECONDS_IN_A_DAY = 86400
_TRANSPORTS_BY_NAME = {"": NCCL, "auto": NCCL, "shared": SHARED, "gloo": GLOO}


def read_variable(name: str) -> str:
    """Return `BLOCKSTRIDE_<name>`, or "", without the spaces, quotes and BOM that scripts add."""
    text = os.environ.get(f"BLOCKSTRIDE_{name}", "")
    return text.replace("\ufeff", "").strip().strip("\"'")


def _is_whole_number(text: str, max_digits: int) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= max_digits


def _read_number(name: str, default: int, minimum: int, maximum: int) -> int:
    text = read_variable(name) or str(default)
    if _is_whole_number(text, _MAX_NUMBER_DIGITS) and minimum <= int(text) <= maximum:
        return int(text)
    raise ValueError(
        f"BLOCKSTRIDE_{name} is {text[:40]!r}. "
        f"Set it to a whole number from {minimum} to {maximum}."
    )


def freeze_seconds() -> int:
    """Return how long a busy rank may make no progress before it counts as frozen."""
    return _read_number("FREEZE_SECONDS", default=120, minimum=1, maximum=_SECONDS_IN_A_DAY)


def max_ranks() -> int:
    """Return how many ranks may run on this machine."""
    return _read_number("MAX_RANKS", default=16, minimum=0, maximum=MAX_RANKS)


def bake_limit_gb() -> int:
    """Return the most that all baked models together may take on the disk."""
    return _read_number("BAKE_GB", default=64, minimum=0, maximum=_MAX_BAKE_GB)


def first_transport() -> str:
    """Return the best transport that may be tried."""
    text = read_variable("EXCHANGE")
    if text.lower() not in _TRANSPORTS_BY_NAME:
        raise ValueError(f"BLOCKSTRIDE_EXCHANGE is {text[:40]!r}. Set it to auto, shared or gloo.")
    return _TRANSPORTS_BY_NAME[text.lower()]


def secret() -> bytes:
    """Return the secret by which the host and other machines know each other."""
    text = read_variable("SECRET")
    if len(text) < _MIN_SECRET_LENGTH:
        raise ValueError(
            f"BLOCKSTRIDE_SECRET needs {_MIN_SECRET_LENGTH} or more characters, "
            "the same on every machine."
        )
    return text.encode()


@dataclass(frozen=True)
class Address:
    """A host name or an IP address, with a port."""

    host: str
    port: int

    @staticmethod
    def parse(text: str, name: str) -> "Address":
        """Read `host:port` or `[IPv6 address]:port`. An error calls the text by `name`."""
        host, _, port = (part.strip() for part in text.rpartition(":"))
        if host and _is_whole_number(port, _MAX_PORT_DIGITS) and 0 < int(port) <= _MAX_PORT:
            return Address(host.strip("[]"), int(port))
        raise ValueError(
            f"{name} is {text[:80]!r}. Write an address and a port, such as 10.0.0.1:29600."
        )

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def listen() -> Address | None:
    """Return where remote ranks may join, or None if they may not.

    Local ranks use the same address to reach them, so it must be a real one, not 0.0.0.0.
    """
    text = read_variable("LISTEN")
    if not text:
        return None
    address = Address.parse(text, "BLOCKSTRIDE_LISTEN")
    if not _is_specific_ip_address(address.host):
        raise ValueError(
            f"BLOCKSTRIDE_LISTEN is {text[:80]!r}. "
            "Give this machine's IP address on the trusted network."
        )
    return address


def _is_specific_ip_address(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False
