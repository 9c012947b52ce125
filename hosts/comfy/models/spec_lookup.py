"""Finds a model's record."""

from collections.abc import Mapping

from torch import nn

from ....core.models.spec import Family
from ....core.base.errors import Misfit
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


def family_of(model: nn.Module, records: Mapping[str, Family] = RECORDS) -> tuple[Family | None, str]:
    """The record, or why there is none."""
    kind = type(model)
    family = records.get(name_of(model))
    try:
        if ATTRIBUTE in vars(kind):
            family = Family.from_data(vars(kind)[ATTRIBUTE])
        if family:
            family.check(model)
            return family, ""
    except Misfit as error:
        return None, f"{kind.__name__} no longer fits its record ({error}; an update of Blockstride may help)"
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        return None, f"{kind.__name__}.{ATTRIBUTE} is not a valid record ({error!r})"
    return None, "This model is a UNet" if is_unet(model) else f"Blockstride has no record of {kind.__name__}"
