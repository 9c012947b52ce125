"""A rank's process on this machine. The agent uses it too, so it must import nothing heavy."""

import logging
import pickle
import queue
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from .messages import ENDED, LOG, Deliver, StartMessage

_MAX_LINE_BYTES = 4096
_LAST_OUTPUT_SECONDS = 0.5
_SIGKILL = 9  # Windows' `signal` has no name for it
_CRASH_HEADINGS = (b"Fatal Python error", b"Windows fatal exception: access violation")
"""What faulthandler prints before the stack of a crash."""


class Process:
    """Runs launcher.py. Threads serve its pipes, so that its owner never blocks on one."""

    def __init__(self, start: StartMessage, deliver: Deliver) -> None:
        self._deliver = deliver
        self._child = subprocess.Popen(
            [sys.executable, "-u", str(Path(__file__).with_name("launcher.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the owner; a rank follows when its pipe closes
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._outgoing: queue.SimpleQueue[Any] = queue.SimpleQueue()
        package_root = Path(__file__).parents[2]
        self.send({**start, "path": list(sys.path), "root": str(package_root)})
        self._output_thread = threading.Thread(target=self._forward_output, daemon=True)
        self._output_thread.start()
        threading.Thread(target=self._write_messages, daemon=True).start()
        threading.Thread(target=self._read_messages, daemon=True).start()

    def send(self, message: Any) -> None:
        """Queue a message for the rank."""
        self._outgoing.put(message)

    def kill(self) -> None:
        """Kill the process. Nothing gentler frees a rank from a collective."""
        self._child.kill()
        self._outgoing.put(None)

    def wait(self, seconds: float) -> None:
        """Wait at most so long for the process to end. One stuck in a driver can't be killed."""
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(seconds)

    def _write_messages(self) -> None:
        assert self._child.stdin
        with suppress(OSError), self._child.stdin as pipe:
            while (message := self._outgoing.get()) is not None:
                pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
                pipe.flush()
                del message  # it may be large, and must not stay while this thread waits

    def _read_messages(self) -> None:
        """Deliver the rank's messages, and at last the news of its end."""
        assert self._child.stdout
        with suppress(OSError, EOFError, pickle.UnpicklingError), self._child.stdout as pipe:
            while True:
                self._deliver(pickle.load(pipe))
        exit_code = self._child.wait()
        self._output_thread.join(_LAST_OUTPUT_SECONDS)
        self._deliver((ENDED, _describe_exit(exit_code)))

    def _forward_output(self) -> None:
        """Deliver what the rank prints as log lines, which are errors from a crash onwards."""
        assert self._child.stderr
        level = logging.INFO
        with suppress(OSError), self._child.stderr as pipe:
            while line := pipe.readline(_MAX_LINE_BYTES):
                if line.startswith(_CRASH_HEADINGS):
                    level = logging.ERROR
                self._deliver((LOG, level, line.decode(errors="replace")))


def _describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"its process exited with code {exit_code}"
    signal_number = -exit_code
    cause = f"its process was ended by signal {signal_number}"
    if signal_number == _SIGKILL:
        return f"{cause}, as happens when RAM runs out"
    return cause
