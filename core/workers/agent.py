"""Offers one device of this machine to another's pool, and runs a rank on it whenever asked. It never imports torch."""

import logging
import socket
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from .link import Link, Refused
from .process import Process
from .settings import Address

_RETRY_SECONDS = 1


def requirements(
    host: Address, secret: bytes, device: str, versions: Mapping[str, str], own: Mapping[str, Any]
) -> None:
    """Joins, and joins again whenever the link is lost, until it is `Refused`. `own` overrides the host's settings."""
    said = ""
    while True:
        try:
            link = Link(
                socket.create_connection((host.host, host.port), 5), secret, listening=False
            )
            try:
                link.send(device, dict(versions))
                if why := link.receive()[0]:
                    raise Refused(why)
                logging.info(said := f"{device} has joined {host}.")
                _serve(link, own)
            finally:
                link.close()
        except Refused:
            raise
        except OSError as error:
            if said != (said := f"{device} is waiting for {host} ({error})."):
                logging.warning(said)
        time.sleep(_RETRY_SECONDS)


def _serve(link: Link, own: Mapping[str, Any]) -> None:
    rank = None
    try:
        while True:
            order, run, content = link.receive()
            if order == "start":
                (module, settings), (*store, _) = content["set_up"], content["network"]
                here = {
                    "set_up": (module, {**settings, **own}),
                    "network": (*store, link.own_address),
                    "folders": [],
                }
                rank = Process(content | here, partial(link.send, run))
            elif rank and order == "job":
                rank.send(content)
            elif rank:
                rank.kill()
                rank.wait(10)  # for its memory
            del content
    finally:
        if rank:
            rank.kill()
