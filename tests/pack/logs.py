"""What the probes share."""

import json
import os
import sys
import traceback


def log(path, **entry):
    """Leaves out what runs only to be compared, unless the path asks for it."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    spare = any(
        frame.f_code.co_name in ("goes_by_rows", "rehearse")
        or (frame.f_code.co_name == "_free" and frame.f_locals["plain"])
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
