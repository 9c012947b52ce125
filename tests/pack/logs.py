"""What the probes share."""

import json
import os
import sys


def callers(*names):
    """The frames of such functions. traceback's walk also finds each one's line, which is slow."""
    frame = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name in names:
            yield frame


def log(path, **entry):
    """Leaves out what runs only to be compared, unless the path asks for it."""
    frames = callers("is_tokenwise", "rehearse", "_run_on_whole_tensors")
    spare = any(
        frame.f_code.co_name != "_run_on_whole_tensors" or frame.f_locals["plain"]
        for frame in frames
    )
    if not spare or path.endswith("spares"):
        with open(path, "a") as file:
            file.write(json.dumps({"pid": os.getpid(), **entry}) + "\n")
    return not spare


def kernel(function):
    """A probe only looks, so it need not change how the model is split."""
    function.blockstride_kernel = True
    return function
