"""Lets ranks start and read the model while ComfyUI encodes the text."""

from contextlib import suppress

from comfy.model_patcher import ModelPatcher

from ....core.base.errors import CannotSend
from ....core.comm.layout import Layout
from . import machine
from .pool import POOL
from .send_model import Resident


def read_early(patcher: ModelPatcher, layout: Layout) -> None:
    """Have the ranks read a model now, if each will hold all of it.

    A share of a model is not known until the latent's size is.
    """
    devices = layout.devices
    if len(devices) < 2 or layout.size("pipeline", "tensor") > 1:
        return
    is_left_to_planner = layout.size() == 1
    if is_left_to_planner and patcher.model_size() > min(machine.usable_memory(devices)) / 2:
        return  # the planner may split so large a model
    with suppress(CannotSend):  # the sampler finds that again, and says so
        Resident.of(patcher).read_early(patcher, POOL.start(devices))
