"""Offers one device of this machine to another machine's pool, and runs a rank on it when asked.

The agent never imports torch. Its counterpart on the host is `remote_ranks.RemoteDevice`.
"""

import logging
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from ..base.wording import counted
from .link import Link, Refused
from .messages import FORWARD_REQUEST, START_RANK, StartMessage
from .process import Process
from .settings import Address

_CONNECT_SECONDS = 5
_RETRY_SECONDS = 1
_EXIT_SECONDS = 10
_COUNT_GPUS = "import torch; print(torch.accelerator.device_count())"


def check_device(device: str) -> None:
    """Raise `ValueError` if this machine lacks the GPU, which would otherwise fail a prompt."""
    _, _, index = device.partition(":")
    if not index:
        return
    counting = subprocess.run([sys.executable, "-c", _COUNT_GPUS], stdout=subprocess.PIPE)
    if counting.returncode:
        raise ValueError("This Python can't use torch. Run the command with ComfyUI's Python.")
    gpu_count = int(counting.stdout.split()[-1])
    if int(index) >= gpu_count:
        raise ValueError(
            f"{device} can't be offered, since torch sees {counted(gpu_count, 'GPU')} here. "
            "Start one process for each GPU, and no more."
        )


def offer_device(
    host: Address,
    secret: bytes,
    device: str,
    versions: Mapping[str, str],
    local_settings: Mapping[str, Any],
) -> None:
    """Join a host, and join again whenever the link is lost. This ends only by raising `Refused`.

    `local_settings` override those with which the host has its ranks set up.
    """
    last_logged = ""
    while True:
        try:
            connection = socket.create_connection((host.host, host.port), _CONNECT_SECONDS)
            link = Link(connection, secret, listening=False)
            try:
                link.send(device, dict(versions))
                (refusal,) = link.receive()
                if refusal:
                    raise Refused(refusal)
                last_logged = f"{device} has joined {host}."
                logging.info(last_logged)
                _serve(link, local_settings)
            finally:
                link.close()
        except Refused:
            raise
        except OSError as error:
            warning = f"{device} is waiting for {host} ({error})."
            if warning != last_logged:
                logging.warning(warning)
                last_logged = warning
        time.sleep(_RETRY_SECONDS)


def _serve(link: Link, local_settings: Mapping[str, Any]) -> None:
    """Carry out the host's commands until the link is lost."""
    rank = None
    try:
        while True:
            command, launch, content = link.receive()
            if command == START_RANK:
                start = _for_this_machine(content, local_settings, link.local_address)
                rank = Process(start, partial(link.send, launch))
            elif rank and command == FORWARD_REQUEST:
                rank.send(content)
            elif rank:  # KILL_RANK
                rank.kill()
                rank.wait(_EXIT_SECONDS)  # the next rank needs its memory
            del content  # it may hold weights, which must not stay while the agent waits
    finally:
        if rank:
            rank.kill()


def _for_this_machine(
    start: StartMessage, local_settings: Mapping[str, Any], local_address: str
) -> StartMessage:
    """Return the host's start message with this machine's settings and address in it."""
    module, settings = start["set_up"]
    assert start["network"]
    store_host, store_port, _ = start["network"]
    return {
        **start,
        "set_up": (module, {**settings, **local_settings}),
        "network": (store_host, store_port, local_address),
        "folders": [],
    }
