"""Plants faults in ranks. Python runs this at start-up when its folder is on PYTHONPATH.

A file in the folder `RIG_FAULTS`, named after a phase, holds a kind of fault. The first rank to reach that phase takes
the file and strikes, after noting its number and the time in `struck`.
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


def _maybe(phase: str) -> None:
    folder = Path(os.environ["RIG_FAULTS"])
    try:
        (folder / phase).rename(folder / "taken")
    except FileNotFoundError:
        return
    frame, kind = sys._getframe(), (folder / "taken").read_text()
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
    """A rank imports `comfy.sd` last of all."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name != "comfy.sd":
            return
        _maybe("start")
        management: Any = sys.modules["comfy.model_management"]
        stock, calls = management.load_models_gpu, itertools.count(1)

        def load(*args: Any, **kwargs: Any) -> Any:
            _maybe("load")
            return stock(*args, **kwargs)

        def before(module: Any, args: Any) -> None:
            phase = {"Linear": "step", "CausalConv3d": "decode"}.get(type(module).__name__)
            if phase and not next(calls) % 11:
                _maybe(phase)

        management.load_models_gpu = load
        sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook(before)


if sys.argv[0].endswith("launcher.py"):
    sys.meta_path.insert(0, _Watcher())
