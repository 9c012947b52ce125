"""Finds out which split each of a ComfyUI's models would get, by building them without weights."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from ...hosts.comfy.models.spec_lookup import key_of, spec_of
from ...hosts.comfy.models.specs import MODEL_SPECS
from ...testbed.miniatures import WITH_RECORD

SupportedModel = Any
"""A class of `comfy.supported_models`."""


class Survey(NamedTuple):
    fitting: list[str]
    """The names of the specs that fit their models."""
    lost: dict[str, str]
    """For the name of each spec that does not fit, the reason."""
    absent: list[str]
    """The names of the specs whose models this ComfyUI lacks."""
    others: list[str]
    """The names of the transformer classes that have no spec."""


def class_of(supported: SupportedModel) -> Any:
    """Return the class of a model's transformer, or None.

    ComfyUI names it only as it builds the model.
    """
    stop_building = mock.patch("comfy.model_base.BaseModel.__init__", side_effect=StopIteration)
    with stop_building as constructor, suppress(Exception):
        supported(dict(supported.unet_config)).get_model({})
    return constructor.call_args.kwargs.get("unet_model") if constructor.call_args else None


def survey(comfyui: Path) -> Survey:
    sys.path.insert(0, str(comfyui))
    from comfy.cli_args import args

    args.cpu = True
    from comfy import supported_models

    models_by_class: dict[type, list[SupportedModel]] = {}
    for supported in supported_models.models:
        transformer_class = class_of(supported)
        if transformer_class:
            models_by_class.setdefault(transformer_class, []).append(supported)
    present = set()
    lost = {}
    others = set()
    for transformer_class, models in models_by_class.items():
        spec = MODEL_SPECS.get(key_of(transformer_class))
        if spec is None:
            others.add(transformer_class.__name__)
            continue
        present.add(spec.name)
        reason = _why_the_spec_fails(transformer_class, models)
        if reason:
            lost[spec.name] = reason
    names = list(dict.fromkeys(spec.name for spec in MODEL_SPECS.values()))
    return Survey(
        fitting=[name for name in names if name in present and name not in lost],
        lost=lost,
        absent=[name for name in names if name not in present],
        others=sorted(others),
    )


def listed(comfyui: Path) -> Iterator[str]:
    """Yield the lines of the doctor's section on models."""
    models = survey(comfyui)
    yield f"Split by their record: {'; '.join(models.fitting)}"
    for name, reason in models.lost.items():
        yield f"{name} is split lean or replicated, which is slower. {reason}."
    yield f"Split lean or replicated, where they have blocks to share: {', '.join(models.others)}"
    if models.absent:
        yield f"Not in this ComfyUI: {'; '.join(models.absent)}"


def _why_the_spec_fails(transformer_class: type, models: list[SupportedModel]) -> str:
    """Return why the spec does not fit this class, or nothing if it does.

    A model's sizes come from its file, so those of a miniature or the class's defaults stand in.
    """
    from comfy.ops import disable_weight_init

    small_configs = {miniature.host: miniature.config for miniature in WITH_RECORD.values()}
    miniatures_first = sorted(models, key=lambda supported: supported.__name__ not in small_configs)
    failures = []
    for supported in miniatures_first:
        config = (
            supported.unet_config
            | supported.unet_extra_config
            | small_configs.get(supported.__name__, {})
        )
        try:
            model = transformer_class(
                **config, device="meta", dtype=torch.float32, operations=disable_weight_init
            )
            _, reason = spec_of(model)
        except Exception as error:
            failures.append(error)
        else:
            return reason
    return f"{transformer_class.__name__} can't be built without its file ({failures[0]!r:.200})"
