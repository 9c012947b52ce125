"""Lets ranks start and read the model while ComfyUI encodes the text."""

from contextlib import suppress

from comfy.model_patcher import ModelPatcher

from ....core.base.errors import CannotSend
from ....core.comm.layout import Layout
from . import machine
from .pool import POOL
from .send_model import Resident


def read_early(patcher: ModelPatcher, layout: Layout) -> None:
    """Only where each rank will hold the whole model: a share is not known until the latent's size is."""
    devices = layout.devices
    if len(devices) < 2 or layout.size("pipeline", "tensor") > 1:
        return
    if (
        layout.size() == 1 and patcher.model_size() > min(machine.rooms(devices)) / 2
    ):  # the planner may split it
        return
    with suppress(CannotSend):  # the sampler finds that again, and says so
        Resident.of(patcher).read_early(patcher, POOL.start(devices))
