"""Tells a rank's owner, twice a second, whether its main thread is getting anywhere."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from ..base.stacks import stacks

BEAT_SECONDS = 0.5
ONE_LINE = 10
"""How many times the freeze limit a busy thread may stay on one line. A hung GPU looks like that."""
_BUSY = 0.01  # of a core
_COMPILERS = tuple(
    f"{os.sep}{name}{os.sep}" for name in ("_inductor", "_dynamo", "triton")
)  # they wait for others
_COLLECTIVES = os.path.join("parallel", "group.py")


def start(send: Callable[..., None], freeze_seconds: float) -> None:
    """Called by the main thread."""
    main, processor_time = threading.get_ident(), time.process_time
    if sys.platform == "linux":
        processor_time = partial(time.clock_gettime, time.pthread_getcpuclockid(main))

    def beat() -> None:
        before, used, moved = list[tuple[str, int]](), 0.0, 0.0
        while True:
            # If this thread can't run, nor can the one that ends the rank when its owner has gone. This timer can.
            faulthandler.dump_traceback_later(ONE_LINE * freeze_seconds, exit=True)
            stack = [(at.f_code.co_filename, line) for at, line in stacks()[main]]
            now, earlier, used = time.monotonic(), used, processor_time()
            moved = now if stack != before else moved
            busy = used - earlier > _BUSY * BEAT_SECONDS or any(
                name in file for file, _ in stack for name in _COMPILERS
            )
            working = stack != before or (busy and now - moved < ONE_LINE * freeze_seconds)
            send(
                "beat",
                working,
                any(file.endswith(_COLLECTIVES) for file, _ in stack),
                "{}, line {}".format(*stack[0]),
            )
            before = stack
            time.sleep(BEAT_SECONDS)

    threading.Thread(target=beat, daemon=True).start()
