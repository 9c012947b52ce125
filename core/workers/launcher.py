"""The script that a rank starts as. It uses only the standard library until the host's set-up has run."""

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
from contextlib import suppress
from typing import Any, BinaryIO


def listen(pipe: BinaryIO, messages: "queue.SimpleQueue[Any]", folders: list[str]) -> None:
    """Ends the rank when the host goes away, even in the middle of an import or a collective."""
    try:
        while True:
            messages.put(pickle.load(pipe))
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def main() -> None:
    # The pipes move off the standard streams, where a stray print would corrupt them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    gc.disable()  # what the imports make stays for good, and looking through it takes half a second each time
    if (
        sys.platform == "linux"
    ):  # PR_SET_PDEATHSIG: a stopped rank must wake up to see that its owner has gone
        ctypes.CDLL(None).prctl(1, signal.SIGCONT)
    start = pickle.load(requests)
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(
        target=listen, args=(requests, messages, start["folders"]), daemon=True
    ).start()

    # ComfyUI names the pack after its folder. Under the same name here, the pack's objects unpickle.
    sys.path[:] = start["path"]
    package = start["package"]
    spec = importlib.util.spec_from_file_location(
        package, os.path.join(start["root"], "__init__.py")
    )
    assert spec and spec.loader
    sys.modules[package] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[package])

    turn = threading.RLock()

    def reply(*message: Any) -> None:
        with turn, suppress(OSError):  # if the host has gone, `listen` ends the rank
            pickle.dump(message, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()

    class ToTheHost(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            reply("log", record.levelno, self.format(record))

    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[ToTheHost()])
    importlib.import_module(f"{package}.core.workers.heartbeat").start(
        reply, start["freeze_seconds"]
    )
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # it would listen on a fixed port
    os.environ.update(start["environment"])
    if not start["network"]:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    try:
        module, settings = start["set_up"]
        importlib.import_module(module).set_up(start["device"].rpartition("/")[2], settings)
        rank = importlib.import_module(f"{package}.core.workers.rank")
        gc.freeze()
        gc.enable()
        rank.serve(start, messages.get, reply)
    except BaseException as error:
        reply("failed", type(error).__name__, str(error), traceback.format_exc())
        threading.Event().wait()  # leaving now would make the peers fail too, and hide the cause


if __name__ == "__main__":
    main()
