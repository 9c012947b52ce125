"""Tells a rank's owner, twice a second, whether the rank's main thread is making progress.

It starts before torch is imported, so it must import nothing heavy.
"""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ..base.stacks import thread_stacks
from .messages import BEAT, Reply

BEAT_SECONDS = 0.5
_SAME_LINE_FACTOR = 10
"""A busy thread may stay on one line for so many freeze limits. A hung GPU looks like that."""
_BUSY_CORE_SHARE = 0.01
_COLLECTIVES_FILE = os.path.join("comm", "group.py")
_STDERR = 2
"""The descriptor, since a job may replace `sys.stderr` by an object that has none."""


class _Location(NamedTuple):
    file: str
    line: int


def start(send: Reply, freeze_seconds: float, compiler_folders: Sequence[str] = ()) -> None:
    """Start a thread that reports on the calling thread for as long as the process lives.

    Code in `compiler_folders` counts as busy even when idle, since it waits for other processes.
    """
    main_thread = threading.get_ident()
    cpu_clock = _cpu_clock_of(main_thread)
    compiler_paths = [f"{os.sep}{folder}{os.sep}" for folder in compiler_folders]
    same_line_limit = _SAME_LINE_FACTOR * freeze_seconds

    def beat() -> None:
        previous_stack: list[_Location] = []
        previous_cpu_seconds = 0.0
        last_moved = 0.0
        while True:
            # If this thread can't run, nor can the one that ends the rank when its owner has gone.
            # This timer can, and each beat postpones it.
            faulthandler.dump_traceback_later(same_line_limit, file=_STDERR, exit=True)
            stack = _stack_of(main_thread)
            now = time.monotonic()
            cpu_seconds = cpu_clock()

            has_moved = stack != previous_stack
            if has_moved:
                last_moved = now
            uses_cpu = cpu_seconds - previous_cpu_seconds > _BUSY_CORE_SHARE * BEAT_SECONDS
            is_busy = uses_cpu or _is_within(stack, compiler_paths)
            makes_progress = has_moved or (is_busy and now - last_moved < same_line_limit)
            in_collective = any(frame.file.endswith(_COLLECTIVES_FILE) for frame in stack)
            innermost = stack[0]
            send(BEAT, makes_progress, in_collective, f"{innermost.file}, line {innermost.line}")

            previous_stack = stack
            previous_cpu_seconds = cpu_seconds
            time.sleep(BEAT_SECONDS)

    threading.Thread(target=beat, daemon=True).start()


def _cpu_clock_of(thread: int) -> Callable[[], float]:
    """Return a clock of a thread's CPU time on Linux, and of the whole process's elsewhere."""
    if sys.platform == "linux":
        return partial(time.clock_gettime, time.pthread_getcpuclockid(thread))
    return time.process_time


def _stack_of(thread: int) -> list[_Location]:
    """Return where a thread is, innermost first. No frame is kept, as `thread_stacks` demands."""
    return [_Location(frame.f_code.co_filename, line) for frame, line in thread_stacks()[thread]]


def _is_within(stack: Sequence[_Location], paths: Sequence[str]) -> bool:
    return any(path in frame.file for frame in stack for path in paths)
