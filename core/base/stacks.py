"""Looks at what this process's threads are doing."""

import gc
import sys
import threading
import traceback
from types import FrameType

_gc_lock = threading.RLock()


def thread_stacks() -> dict[int, list[tuple[FrameType, int]]]:
    """Return each thread's frames with their line numbers, innermost first.

    The result holds the caller's frame, so a caller that keeps it in a variable makes a cycle.

    Before Python 3.12, looking at a frame may start a garbage collection, during which the frame's
    thread may run and free it. So the collector is off meanwhile.
    """
    with _gc_lock:
        gc_was_enabled = gc.isenabled()
        if gc_was_enabled:
            gc.disable()
        try:
            return {
                thread_id: list(traceback.walk_stack(frame))
                for thread_id, frame in sys._current_frames().items()
            }
        finally:
            if gc_was_enabled:
                gc.enable()
