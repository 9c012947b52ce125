"""What the operator sets in the environment. No workflow can change it."""

import ipaddress
import os
from dataclasses import dataclass

from ..comm.devices import GLOO, NCCL, SHARED

_SHORTEST_SECRET = 16


def text_of(name: str) -> str:
    return os.environ.get(f"BLOCKSTRIDE_{name}", "").replace("\ufeff", "").strip().strip("\"'")


def _number(name: str, default: int, least: int, most: int) -> int:
    text = text_of(name) or str(default)
    if not (text.isascii() and text.isdigit() and len(text) < 10 and least <= int(text) <= most):
        raise ValueError(
            f"BLOCKSTRIDE_{name} is {text[:40]!r}. Set it to a whole number from {least} to {most}."
        )
    return int(text)


def freeze_seconds() -> int:
    return _number("FREEZE_SECONDS", 120, 1, 86400)


def max_ranks() -> int:
    """On this machine."""
    return _number("MAX_RANKS", 16, 0, 64)


def first_transport() -> str:
    names = {"": NCCL, "auto": NCCL, "shared": SHARED, "gloo": GLOO}
    if (text := text_of("EXCHANGE")).lower() not in names:
        raise ValueError(f"BLOCKSTRIDE_EXCHANGE is {text[:40]!r}. Set it to auto, shared or gloo.")
    return names[text.lower()]


def secret() -> bytes:
    if len(text := text_of("SECRET")) < _SHORTEST_SECRET:
        raise ValueError(
            f"BLOCKSTRIDE_SECRET needs {_SHORTEST_SECRET} or more characters, the same on every machine."
        )
    return text.encode()


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @staticmethod
    def parse(text: str, name: str) -> "Address":
        host, _, port = (part.strip() for part in text.rpartition(":"))
        if not (
            host and port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536
        ):
            raise ValueError(
                f"{name} is {text[:80]!r}. Write an address and a port, such as 10.0.0.1:29600."
            )
        return Address(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def listen() -> Address | None:
    """Where remote ranks may join. Local ranks use the same address to reach them, so it must be a real one."""
    if not (text := text_of("LISTEN")):
        return None
    address = Address.parse(text, "BLOCKSTRIDE_LISTEN")
    try:
        if not ipaddress.ip_address(address.host).is_unspecified:
            return address
    except ValueError:
        pass
    raise ValueError(
        f"BLOCKSTRIDE_LISTEN is {text[:80]!r}. Give this machine's IP address on the trusted network."
    )
