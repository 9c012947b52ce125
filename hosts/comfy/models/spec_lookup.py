"""Finds a model's record."""

from collections.abc import Mapping

from torch import nn

from ....core.base.errors import SpecMismatch
from ....core.models.spec import ModelSpec
from .specs import RECORDS

ATTRIBUTE = "blockstride_family"
"""Another pack sets this on a model's class, to a record in plain data. It need not import Blockstride."""


def key_of(kind: type) -> str:
    """As records are keyed."""
    return f"{kind.__module__}.{kind.__name__}".removeprefix("comfy.ldm.")


def name_of(model: object) -> str:
    return key_of(type(model))


def is_unet(model: nn.Module) -> bool:
    return type(model).__name__ == "UNetModel"


def spec_of(
    model: nn.Module, records: Mapping[str, ModelSpec] = RECORDS
) -> tuple[ModelSpec | None, str]:
    """The record, or why there is none."""
    kind = type(model)
    spec = records.get(name_of(model))
    try:
        if ATTRIBUTE in vars(kind):
            spec = ModelSpec.from_data(vars(kind)[ATTRIBUTE])
        if spec:
            spec.check(model)
            return spec, ""
    except SpecMismatch as error:
        return (
            None,
            f"{kind.__name__} no longer fits its record ({error}; an update of Blockstride may help)",
        )
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        return None, f"{kind.__name__}.{ATTRIBUTE} is not a valid record ({error!r})"
    return None, "This model is a UNet" if is_unet(
        model
    ) else f"Blockstride has no record of {kind.__name__}"
