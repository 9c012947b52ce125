"""Plants faults in ranks. Python runs this at start-up when its folder is on PYTHONPATH.

A file in the folder `RIG_FAULTS`, named after a phase, holds a kind of fault. The first rank to
reach that phase takes the file and strikes, after noting its number and the time in `struck`.
"""

import itertools
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any


def _strike_if_ordered(phase: str) -> None:
    """Cause the fault that is ordered for this phase, unless another rank has taken it."""
    folder = Path(os.environ["RIG_FAULTS"])
    if not os.access(folder / phase, os.F_OK):  # a queue's worker would stop the mere attempt
        return
    try:
        (folder / phase).rename(folder / "taken")
    except FileNotFoundError:
        return
    kind = (folder / "taken").read_text()
    # The rank's number is in a local variable of its `main`.
    frame = sys._getframe()
    while frame.f_code.co_name != "main" and frame.f_back:
        frame = frame.f_back
    (folder / "struck").write_text(
        json.dumps({"rank": frame.f_locals["start"]["number"], "time": time.time()})
    )
    if kind == "raise":
        raise ValueError("the planted fault")
    if kind == "memory":
        raise sys.modules["torch"].OutOfMemoryError("the planted shortage")
    if kind == "hang":
        threading.Event().wait()
    os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[kind])


class _Watcher:
    """An import hook that plants the faults when a rank reaches `comfy.sd`, its last import."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name != "comfy.sd":
            return
        _strike_if_ordered("start")
        management: Any = sys.modules["comfy.model_management"]
        stock = management.load_models_gpu
        calls = itertools.count(1)

        def load(*args: Any, **kwargs: Any) -> Any:
            _strike_if_ordered("load")
            return stock(*args, **kwargs)

        def before(module: Any, args: Any) -> None:
            phase = {"Linear": "step", "CausalConv3d": "decode"}.get(type(module).__name__)
            if phase and next(calls) % 11 == 0:
                _strike_if_ordered(phase)

        management.load_models_gpu = load
        sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook(before)


if sys.argv[0].endswith("launcher.py"):
    sys.meta_path.insert(0, _Watcher())
