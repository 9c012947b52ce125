"""Finds the spec of one of diffusers' models."""

from typing import Any

from torch import nn

from ...core.base.errors import SpecMismatch
from ...core.models.spec import ModelSpec
from .arguments import Arguments
from .grids import Grid
from .specs import CONTROLNETS, TRANSFORMERS


def _stock_class_name(model: nn.Module) -> str:
    """Return the model's class name, or an empty string if the class is not diffusers' own.

    A subclass may do anything between its blocks, so it needs a spec of its own.
    """
    model_class = type(model)
    return model_class.__name__ if model_class.__module__.startswith("diffusers.") else ""


def _built_in_spec(model: nn.Module) -> ModelSpec | None:
    name = _stock_class_name(model)
    if name in TRANSFORMERS:
        return TRANSFORMERS[name].spec
    return CONTROLNETS.get(name)


def spec_of(model: nn.Module, user_spec: ModelSpec | None = None) -> tuple[ModelSpec | None, str]:
    """Return the user's spec or the built-in one if it fits the model, or None and the reason."""
    spec = user_spec or _built_in_spec(model)
    if spec is None:
        return None, f"Blockstride has no record of {type(model).__name__}"
    try:
        spec.check(model)
    except SpecMismatch as error:
        return None, f"{type(model).__name__} does not fit its record ({error})"
    return spec, ""


def grid_of(model: Any, args: Arguments) -> Grid:
    """Return the grid of the picture's tokens in a call, which is empty for an unknown model."""
    transformer = TRANSFORMERS.get(_stock_class_name(model))
    return transformer.find_grid(model.config, args) if transformer else ()
