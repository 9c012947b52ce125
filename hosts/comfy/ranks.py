"""The one pool that all nodes share."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from comfy import memory_management, model_management
from comfy.cli_args import args

from ...core.parallel.layout import Layout
from ...core.workers.pool import Pool
from . import boot


def _set_up() -> tuple[str, dict[str, Any]]:
    return boot.__name__, {
        "root": str(Path(model_management.__file__).parents[1]),
        "args": pickle.dumps(vars(args)),  # its enums can't be read before the rank has a path
        "dynamic_vram": memory_management.aimdo_enabled,
    }


POOL = Pool(_set_up)
poll = model_management.throw_exception_if_processing_interrupted


def gpus() -> Sequence[str]:
    return [str(device) for device in model_management.get_all_torch_devices() if device.type == "cuda"]


def start_early(layout: Layout) -> None:
    """Lets the ranks import torch while the rest of the workflow loads and encodes."""
    if len(layout.devices) > 1:
        POOL.start(layout.devices)
