"""Looks at what this process's threads are doing."""

import gc
import sys
import threading
import traceback
from types import FrameType

_turn = threading.RLock()


def stacks() -> dict[int, list[tuple[FrameType, int]]]:
    """Each thread's frames with their lines, innermost first. They hold the caller's frame, so it must not keep them.

    Before Python 3.12, looking at a frame may start a collection, during which its thread may run and free it.
    """
    with _turn:
        if collects := gc.isenabled():
            gc.disable()
        try:
            return {
                thread: list(traceback.walk_stack(top))
                for thread, top in sys._current_frames().items()
            }
        finally:
            if collects:
                gc.enable()
