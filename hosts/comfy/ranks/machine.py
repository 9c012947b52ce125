"""What the devices can do. They are measured once, and the result is stored, so that plans stay the same."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy import model_management

from ....core.base import drafts
from ....core.comm import cards
from ....core.comm.devices import machine_of
from ....core.comm.hardware import Card, Link, Machine, Rates
from ....core.workers import survey
from ....core.workers.rank import Rank
from . import room
from .pool import POOL, poll

_MAX_BYTES = 1 << 22
_HALVES = torch.bfloat16, torch.float16
_known: dict[str, Any] = {}  # stands in for the file where that can't be written


def _file() -> Path:
    return Path(folder_paths.get_user_directory(), "blockstride", "devices.json")


def proofs_file() -> Path:
    return _file().with_name("proofs.json")


def _dtypes(device: torch.device) -> list[torch.dtype]:
    asks = model_management.should_use_bf16, model_management.should_use_fp16
    return [dtype for dtype, has in zip(_HALVES, asks, strict=True) if has(device)]


def _describe(rank: Rank | None, device: str) -> dict[str, Any]:
    own = cards.own_device(device)
    facts: dict[str, Any] = {"dtypes": _dtypes(own)} if rank else {}
    if own.type == "cpu":
        return facts | {
            "name": f"cpu with {torch.get_num_threads()} threads",
            "memory": model_management.get_total_memory(own),
        }
    return facts | {"name": cards.identity(own), "memory": cards.memory(device)}


def _fact(device: str, name: str) -> Any:
    if not machine_of(device):
        return _describe(None, device)[name]
    (worker,) = POOL.start([device], poll)
    assert worker.seat
    if not worker.seat.facts:
        (worker.seat.facts,) = POOL.call({worker: (_describe, device)}, poll)
    return worker.seat.facts[name]


def memory(device: str) -> float:
    """Of any machine's."""
    return float(_fact(device, "memory"))


def available_memory(device: str) -> float:
    """Return the bytes of a card that are free, or that ComfyUI can free."""
    own = torch.device(device)
    free = cards.free_memory(device)
    return free + max(torch.get_device_module(own).memory_reserved(own), room.loaded_on(own))


def rooms(devices: Sequence[str]) -> list[float]:
    return cards.rooms(devices, memory)


def _name(device: str) -> str:
    return f"{machine_of(device)} {_fact(device, 'name')}".strip()


def _stored() -> dict[str, Any]:
    drafts.remove_abandoned(_file())
    with suppress(OSError, ValueError, RecursionError), _file().open("rb") as file:
        if isinstance(found := json.loads(file.read(_MAX_BYTES)), dict):
            return found
    return {}


def _read(devices: Sequence[str], entry: Any) -> Machine | None:
    with suppress(TypeError, KeyError, ValueError, OverflowError):
        figures = [
            [float(card[name]) for name in ("alone", "together", "upload")]
            for card in entry["cards"]
        ]
        links = [
            [float(link[name]) for name in ("bandwidth", "latency")] for link in entry["links"]
        ]
        if len(links) == len(devices) - 1 and all(
            0 < x < math.inf for row in figures + links for x in row
        ):
            found = (
                Card(device, memory(device), *row)
                for device, row in zip(devices, figures, strict=True)
            )
            return Machine(tuple(found), tuple(Link(*row) for row in links))
    return None


def _key(devices: Sequence[str], dtype: torch.dtype) -> str:
    return f"{', '.join(map(_name, devices))} in {dtype}"


def _entry(key: str) -> Any:
    return _known.get(key) or _stored().get(key)


def _store(key: str, entry: Any) -> None:
    try:
        drafts.replace_text(_file(), json.dumps(_stored() | {key: entry}, indent=1))
        _known.pop(key, None)
    except OSError:
        _known[key] = entry


def measured(devices: Sequence[str], dtype: torch.dtype) -> Machine:
    """A damaged entry is measured again."""
    if not (machine := _read(devices, _entry(key := _key(devices, dtype)))):
        machine = survey.machine(POOL, poll, devices, dtype, memory)
        _store(
            key,
            {"cards": list(map(asdict, machine.cards)), "links": list(map(asdict, machine.links))},
        )
    return machine


def rates(devices: Sequence[str], dtype: torch.dtype, sample: survey.Sample) -> tuple[Rates, ...]:
    """They are kept with the entry of `measured`."""
    entry = _entry(key := _key(devices, dtype)) or {}
    known = entry["models"] if isinstance(entry.get("models"), dict) else {}
    with suppress(TypeError, KeyError, ValueError, OverflowError):
        found = tuple(
            Rates(*(float(one[name]) for name in Rates._fields)) for one in known[sample.name]
        )
        if len(found) == len(devices) and all(
            min(one[:2]) > 0 <= one.ring and sum(one) < math.inf for one in found
        ):
            return found
    found = survey.rates_on(POOL, poll, devices, dtype, sample)
    _store(key, entry | {"models": known | {sample.name: [one._asdict() for one in found]}})
    return found


def has_dtype(device: str | torch.device, dtype: torch.dtype) -> bool:
    if dtype not in _HALVES:
        return True
    if not isinstance(device, str):
        return dtype in _dtypes(device)
    return dtype in (
        _fact(device, "dtypes") if machine_of(device) else _dtypes(torch.device(device))
    )
