"""Which split each of a ComfyUI's models would get. They are built without weights, in this process."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from ...hosts.comfy.models.spec_lookup import key_of, spec_of
from ...hosts.comfy.models.specs import RECORDS
from ...testbed.miniatures import WITH_RECORD


class Survey(NamedTuple):
    fitting: list[str]
    """The names of records."""
    lost: dict[str, str]
    """By the same, why one does not fit."""
    absent: list[str]
    """Those whose models this ComfyUI lacks."""
    others: list[str]
    """The classes with no record."""


def class_of(host: Any) -> Any:
    """ComfyUI names it only as it builds the model."""
    with (
        mock.patch("comfy.model_base.BaseModel.__init__", side_effect=StopIteration) as build,
        suppress(Exception),
    ):
        host(dict(host.unet_config)).get_model({})
    return build.call_args and build.call_args.kwargs.get("unet_model")


def _why_not(kind: Any, hosts: list[Any]) -> str:
    """Empty if its record fits. A model's file gives its sizes, so a miniature's or its own defaults stand in."""
    from comfy.ops import disable_weight_init

    small, why = {spec.host: spec.config for spec in WITH_RECORD.values()}, ""
    for host in sorted(hosts, key=lambda host: host.__name__ not in small):
        config = host.unet_config | host.unet_extra_config | small.get(host.__name__, {})
        try:
            return spec_of(
                kind(**config, device="meta", dtype=torch.float32, operations=disable_weight_init)
            )[1]
        except Exception as error:
            why = why or f"{kind.__name__} can't be built without its file ({error!r:.200})"
    return why


def survey(comfyui: Path) -> Survey:
    sys.path.insert(0, str(comfyui))
    from comfy.cli_args import args

    args.cpu = True
    from comfy import supported_models

    hosts: dict[Any, list[Any]] = {}
    for host in supported_models.models:
        hosts.setdefault(class_of(host), []).append(host)
    known = {kind: RECORDS[key_of(kind)].name for kind in hosts if kind and key_of(kind) in RECORDS}
    lost = {name: why for kind, name in known.items() if (why := _why_not(kind, hosts[kind]))}
    names = list(dict.fromkeys(spec.name for spec in RECORDS.values()))
    fitting = [name for name in names if name in known.values() and name not in lost]
    others = sorted({kind.__name__ for kind in hosts if kind and kind not in known})
    return Survey(fitting, lost, [name for name in names if name not in known.values()], others)


def listed(comfyui: Path) -> Iterator[str]:
    found = survey(comfyui)
    yield f"Split by their record: {'; '.join(found.fitting)}"
    yield from (
        f"{name} is split lean or replicated, which is slower. {why}."
        for name, why in found.lost.items()
    )
    yield f"Split lean or replicated, where they have blocks to share: {', '.join(found.others)}"
    yield from [f"Not in this ComfyUI: {'; '.join(found.absent)}"] * bool(found.absent)
