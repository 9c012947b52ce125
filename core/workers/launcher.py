"""The script that a rank starts as. It uses only the standard library until the set-up has run.

A script has no relative imports, so it names Blockstride's modules, and the statuses that
messages.py describes, in strings.
"""

import ctypes
import faulthandler
import gc
import importlib
import importlib.util
import logging
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

_STDIN = 0
_STDOUT = 1
_STDERR = 2
_PR_SET_PDEATHSIG = 1


class _LogToHost(logging.Handler):
    """Passes this rank's log records to the host."""

    def __init__(self, reply: Callable[..., None]) -> None:
        super().__init__()
        self._reply = reply

    def emit(self, record: logging.LogRecord) -> None:
        self._reply("log", record.levelno, self.format(record))


def _take_over_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Return the pipes from and to the host.

    They are moved off the standard streams, where a stray print would corrupt them.
    """
    request_pipe = os.fdopen(os.dup(_STDIN), "rb")
    reply_pipe = os.fdopen(os.dup(_STDOUT), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
    os.dup2(_STDERR, _STDOUT)
    return request_pipe, reply_pipe


def _read_requests(pipe: BinaryIO, requests: queue.SimpleQueue[Any], folders: list[str]) -> None:
    """Queue the host's requests. When the host goes away, end the rank, whatever it is doing."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def _make_reply(pipe: BinaryIO) -> Callable[..., None]:
    """Return a function by which any thread can send its arguments to the host."""
    lock = threading.RLock()

    def reply(*message: Any) -> None:
        with lock, suppress(OSError):  # if the host has gone, `_read_requests` ends the rank
            pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
            pipe.flush()

    return reply


def _import_package(name: str, root: str) -> None:
    """Import Blockstride under the name that it has in the host, so that its objects unpickle."""
    spec = importlib.util.spec_from_file_location(name, os.path.join(root, "__init__.py"))
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _set_environment(start: dict[str, Any]) -> None:
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # it would listen on a fixed port
    os.environ.update(start["environment"])
    if not start["network"]:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def main() -> None:
    """Read the start message, run the host's set-up, and serve jobs until the host has gone."""
    request_pipe, reply_pipe = _take_over_pipes()
    faulthandler.enable()
    # What the imports make stays for good, and each look through it takes half a second.
    gc.disable()
    if sys.platform == "linux":
        # A stopped rank must wake up to see that its owner has gone.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)

    start = pickle.load(request_pipe)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(
        target=_read_requests, args=(request_pipe, requests, start["folders"]), daemon=True
    ).start()

    sys.path[:] = start["path"]
    package = start["package"]
    _import_package(package, start["root"])

    reply = _make_reply(reply_pipe)
    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[_LogToHost(reply)])
    heartbeat = importlib.import_module(f"{package}.core.workers.heartbeat")
    heartbeat.start(reply, start["freeze_seconds"], start["compiler_folders"])
    _set_environment(start)
    try:
        set_up_module, settings = start["set_up"]
        _, _, device = start["device"].rpartition("/")  # without the machine's name
        importlib.import_module(set_up_module).set_up(device, settings)
        rank = importlib.import_module(f"{package}.core.workers.rank")
        gc.freeze()
        gc.enable()
        rank.serve(start, requests, reply)
    except BaseException as error:
        reply("failed", type(error).__name__, str(error), traceback.format_exc())
        threading.Event().wait()  # leaving now would make the peers fail too, and hide the cause


if __name__ == "__main__":
    main()
