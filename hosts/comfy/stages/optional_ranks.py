"""Picks the devices for a stage whose node leaves that choice open, without starting a rank."""

import math
from typing import NamedTuple

import torch
from comfy.model_patcher import ModelPatcher

from ....core.base.notices import Notice
from ....core.comm.layout import Layout
from ....core.comm.parallel_config import SINGLE_DEVICE, ParallelConfig
from ....core.policy.planner import restrict_to_devices, stage_pays, usable_devices
from ..ranks import machine, pool


class WorthwhileDevices(NamedTuple):
    layout: Layout
    """It has no devices if ranks would not pay."""
    notices: list[Notice]
    recent_failure: str = ""
    """A clause, if ranks would pay but have lately failed."""


def fit_quietly(config: ParallelConfig) -> pool.FitResult:
    """Fit a config to this machine. Having one card is no fault, unless more were asked for."""
    layout, notices = pool.fit(config)
    if config.is_fully_automatic:
        notices = [notice for notice in notices if notice.code != SINGLE_DEVICE]
    return pool.FitResult(layout, notices)


def worthwhile_devices(
    layout: Layout, flops: float, patcher: ModelPatcher, dtype: torch.dtype
) -> WorthwhileDevices:
    """Return the layout with only the devices that are worth a rank for so much work."""
    capable = [device for device in layout.devices if machine.has_dtype(device, dtype)]
    no_devices = restrict_to_devices(layout, ())
    if len(capable) < 2 or not stage_pays(flops, patcher.model_size(), capable, dtype):
        return WorthwhileDevices(no_devices, [])
    cause = pool.POOL.recent_failure(capable)
    if cause:
        return WorthwhileDevices(no_devices, [], f"the ranks failed a few minutes ago ({cause})")

    layout, notices = usable_devices(
        restrict_to_devices(layout, capable),
        math.inf,
        pool.POOL,
        patcher.load_device,
        machine.available_memory,
    )
    return WorthwhileDevices(layout, notices)
