"""Remembers for a while on which devices ranks have failed, so that not every run tries again."""

import time
from collections.abc import Sequence
from typing import NamedTuple

_RETRY_SECONDS = 600


class Failure(NamedTuple):
    """Why some ranks failed, and until when that counts, by `time.monotonic`."""

    reason: str
    expires: float


Failures = dict[frozenset[str], Failure]
"""The latest failure of each set of devices."""


def remember(failures: Failures, devices: Sequence[str], reason: str) -> None:
    """Note that ranks on these devices have just failed."""
    failures[frozenset(devices)] = Failure(reason, time.monotonic() + _RETRY_SECONDS)


def reason_for(failures: Failures, devices: Sequence[str]) -> str:
    """Return why ranks on a subset of these devices have lately failed, or "" if none have."""
    for failed_devices, failure in failures.items():
        if failed_devices <= set(devices) and time.monotonic() < failure.expires:
            return failure.reason
    return ""
