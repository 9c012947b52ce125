"""A rank's process on this machine. Threads serve its pipes, so that its owner never blocks on one."""

import logging
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

Deliver = Callable[[tuple[Any, ...]], None]
"""Gets each message from a rank: `done`, `misfit`, `failed`, `beat` or `log`, and last of all `ended`."""
_LINE_BYTES = 4096
_CRASH = b"Fatal Python error", b"Windows fatal exception: access violation"  # its stack follows


class Process:
    def __init__(self, start: dict[str, Any], deliver: Deliver) -> None:
        self._deliver = deliver
        self._child = subprocess.Popen(
            [sys.executable, "-u", str(Path(__file__).with_name("launcher.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the owner; a rank follows when its pipe closes
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.send(start | {"path": list(sys.path), "root": str(Path(__file__).parents[2])})
        self._printer = threading.Thread(target=self._print, daemon=True)
        self._printer.start()
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, message: Any) -> None:
        self._messages.put(message)

    def kill(self) -> None:
        """Nothing gentler frees a rank from a collective."""
        self._child.kill()
        self._messages.put(None)

    def wait(self, seconds: float) -> None:
        with suppress(
            subprocess.TimeoutExpired
        ):  # a process that is stuck in a driver can't even be killed
            self._child.wait(seconds)

    def _write(self) -> None:
        assert self._child.stdin
        with suppress(OSError), self._child.stdin as pipe:
            while (message := self._messages.get()) is not None:
                pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
                pipe.flush()
                del message

    def _read(self) -> None:
        assert self._child.stdout
        with suppress(OSError, EOFError, pickle.UnpicklingError), self._child.stdout as pipe:
            while True:
                self._deliver(pickle.load(pipe))
        code = self._child.wait()
        self._printer.join(0.5)
        cause = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
        self._deliver(
            ("ended", f"its process {cause}" + ", as happens when RAM runs out" * (code == -9))
        )

    def _print(self) -> None:
        assert self._child.stderr
        level = logging.INFO
        with suppress(OSError), self._child.stderr as pipe:
            while line := pipe.readline(_LINE_BYTES):
                level = logging.ERROR if line.startswith(_CRASH) else level
                self._deliver(("log", level, line.decode(errors="replace")))
