"""The one place that reaches into ComfyUI's private parts."""

from collections.abc import Mapping
from typing import Any

from ...core.base.stacks import stacks

_EXECUTE = "execution", "execute"


def executing() -> Mapping[str, Any]:
    """What ComfyUI knows of the running prompt, such as its history and its cache.

    No call gives these, so this finds the executor's variables on a stack, which under `cfg` is another thread's.
    """
    frames = (frame for stack in stacks().values() for frame, _ in stack)
    frame = next(
        (f for f in frames if (f.f_globals.get("__name__"), f.f_code.co_name) == _EXECUTE), None
    )
    frames.close()  # it holds this frame, a cycle that would keep the sampler's model until the next collection
    return frame.f_locals if frame else {}
