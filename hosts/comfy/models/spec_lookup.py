"""Finds a model's spec."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from ....core.base.errors import SpecMismatch
from ....core.models.spec import ModelSpec
from .specs import MODEL_SPECS

ATTRIBUTE = "blockstride_family"
"""Another pack sets this on a model's class, to a spec in plain data, without importing us."""


class SpecLookup(NamedTuple):
    """A model's spec, or the reason why it has none."""

    spec: ModelSpec | None
    why_no_spec: str


def key_of(module_class: type) -> str:
    """Return the key of a class in the tables of specs."""
    return f"{module_class.__module__}.{module_class.__name__}".removeprefix("comfy.ldm.")


def name_of(model: object) -> str:
    """Return the key of an object's class."""
    return key_of(type(model))


def is_unet(model: nn.Module) -> bool:
    return type(model).__name__ == "UNetModel"


def spec_of(model: nn.Module, specs: Mapping[str, ModelSpec] = MODEL_SPECS) -> SpecLookup:
    """Return the spec that the model's class declares, or else the table's, if it fits."""
    model_class = type(model)
    class_name = model_class.__name__
    spec = specs.get(name_of(model))
    try:
        if ATTRIBUTE in vars(model_class):
            spec = ModelSpec.from_data(vars(model_class)[ATTRIBUTE])
        if spec:
            spec.check(model)
            return SpecLookup(spec, "")
    except SpecMismatch as error:
        advice = "an update of Blockstride may help"
        return SpecLookup(None, f"{class_name} no longer fits its record ({error}; {advice})")
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        return SpecLookup(None, f"{class_name}.{ATTRIBUTE} is not a valid record ({error!r})")

    if is_unet(model):
        return SpecLookup(None, "This model is a UNet")
    return SpecLookup(None, f"Blockstride has no record of {class_name}")
