"""Tells what the devices can do.

Their speeds are measured once and stored in `devices.json`, so that plans stay the same.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy import model_management

from ....core.base.json_store import JsonStore
from ....core.comm import cards
from ....core.comm.devices import machine_of
from ....core.comm.hardware import Card, Link, Machine, Rates
from ....core.workers import survey
from ....core.workers.rank import Rank
from . import memory_accounting
from .pool import POOL, poll

_HALF_DTYPES = (torch.bfloat16, torch.float16)
_DAMAGED_ENTRY_ERRORS = (TypeError, KeyError, ValueError, OverflowError)


def memory(device: str) -> float:
    """Return the total bytes of a device, which may be another machine's."""
    return float(_device_fact(device, "memory"))


def usable_memory(devices: Sequence[str]) -> list[float]:
    """Return the bytes that a rank may use on each of these devices."""
    return cards.usable_memory_per_rank(devices, memory)


def available_memory(device: str) -> float:
    """Return the bytes of a card that are free, or that ComfyUI can free."""
    card = torch.device(device)
    free = cards.free_memory(device)
    reserved = torch.get_device_module(card).memory_reserved(card)
    return float(free + max(reserved, memory_accounting.loaded_on(card)))


def has_dtype(device: str | torch.device, dtype: torch.dtype) -> bool:
    """Return whether ComfyUI would compute in this dtype on a device of any machine."""
    if dtype not in _HALF_DTYPES:
        return True
    if not isinstance(device, str):
        return dtype in _half_dtypes_of(device)
    if machine_of(device):
        return dtype in _device_fact(device, "dtypes")
    return dtype in _half_dtypes_of(torch.device(device))


def _half_dtypes_of(device: torch.device) -> list[torch.dtype]:
    dtypes = []
    if model_management.should_use_bf16(device):
        dtypes.append(torch.bfloat16)
    if model_management.should_use_fp16(device):
        dtypes.append(torch.float16)
    return dtypes


def _device_fact(device: str, name: str) -> Any:
    """Return a device's `name` or `memory`, or the `dtypes` of another machine's.

    Another machine's device is asked once, by a rank that starts on it.
    """
    if not machine_of(device):
        return _describe_device(device)[name]
    (worker,) = POOL.start([device], poll)
    assert worker.remote_device
    if not worker.remote_device.facts:
        (worker.remote_device.facts,) = POOL.call({worker: (_describe_remote_device, device)}, poll)
    return worker.remote_device.facts[name]


def _describe_device(device: str) -> dict[str, Any]:
    local_device = cards.local_device(device)
    if local_device.type == "cpu":
        return {
            "name": f"cpu with {torch.get_num_threads()} threads",
            "memory": model_management.get_total_memory(local_device),
        }
    return {"name": cards.identity(local_device), "memory": cards.memory(device)}


def _describe_remote_device(rank: Rank, device: str) -> dict[str, Any]:
    """Return all facts of a device. This is a job for the rank on it."""
    return {"dtypes": _half_dtypes_of(cards.local_device(device)), **_describe_device(device)}


def proofs_file() -> Path:
    """Return the file that keeps the results of validating splits."""
    return user_folder() / "proofs.json"


def user_folder() -> Path:
    """Return the folder that keeps what has been measured on this machine."""
    return Path(folder_paths.get_user_directory(), "blockstride")


def _measurements() -> JsonStore:
    return JsonStore(user_folder() / "devices.json", indent=1)


def _entry_key(devices: Sequence[str], dtype: torch.dtype) -> str:
    names = [f"{machine_of(device)} {_device_fact(device, 'name')}".strip() for device in devices]
    return f"{', '.join(names)} in {dtype}"


def measured(devices: Sequence[str], dtype: torch.dtype) -> Machine:
    """Return the speeds of these devices and their links, measuring them if none are stored."""
    key = _entry_key(devices, dtype)
    with suppress(*_DAMAGED_ENTRY_ERRORS):
        return _parse_machine(devices, _measurements().read()[key])

    machine = survey.measure_machine(POOL, poll, devices, dtype, memory)
    entry = {
        "cards": [asdict(card) for card in machine.cards],
        "links": [asdict(link) for link in machine.links],
    }
    _measurements().update({key: entry})
    return machine


def _parse_machine(devices: Sequence[str], entry: Any) -> Machine:
    """Return the machine of a stored entry, or raise one of `_DAMAGED_ENTRY_ERRORS`."""
    card_figures = [
        _positive_figures(card, "alone", "together", "upload") for card in entry["cards"]
    ]
    link_figures = [_positive_figures(link, "bandwidth", "latency") for link in entry["links"]]
    if len(link_figures) != len(devices) - 1:
        raise ValueError("the entry is for another number of devices")

    stored_cards = tuple(
        Card(device, memory(device), *figures)
        for device, figures in zip(devices, card_figures, strict=True)
    )
    return Machine(stored_cards, tuple(Link(*figures) for figures in link_figures))


def _positive_figures(stored: Any, *names: str) -> list[float]:
    figures = [float(stored[name]) for name in names]
    if not all(0 < figure < math.inf for figure in figures):
        raise ValueError("a figure is not positive and finite")
    return figures


def rates(devices: Sequence[str], dtype: torch.dtype, sample: survey.Sample) -> tuple[Rates, ...]:
    """Return how fast a model's own kernels are on each device, measuring that if need be.

    The rates are stored inside the entry that `measured` has made.
    """
    key = _entry_key(devices, dtype)
    entry = _measurements().read().get(key) or {}
    by_sample = entry["models"] if isinstance(entry.get("models"), dict) else {}
    with suppress(*_DAMAGED_ENTRY_ERRORS):
        stored = tuple(_parse_rates(figures) for figures in by_sample[sample.name])
        if len(stored) == len(devices):
            return stored

    all_rates = survey.measure_rates(POOL, poll, devices, dtype, sample)
    by_sample = by_sample | {sample.name: [card_rates._asdict() for card_rates in all_rates]}
    _measurements().update({key: entry | {"models": by_sample}})
    return all_rates


def _parse_rates(stored: Any) -> Rates:
    """Return one card's stored rates, or raise one of `_DAMAGED_ENTRY_ERRORS`."""
    parsed = Rates(*(float(stored[name]) for name in Rates._fields))
    has_valid_signs = parsed.linear > 0 and parsed.attention > 0 and parsed.ring >= 0
    if not (has_valid_signs and sum(parsed) < math.inf):
        raise ValueError("a rate is out of range")
    return parsed
