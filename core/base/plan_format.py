"""What all plans share: small, versioned JSON that names the run it was made for."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import nn

from ..base.errors import NotApplicable
from .schedule import same_sigma

FORMAT, VERSION = "blockstride-plan", 2
MAX_CHARACTERS, MAX_STEPS, _MAX_NAME = 1_000_000, 10_000, 200
_FENCE = re.compile(
    r"\A(`{1,9}|~{3,9})[ \t]{0,9}\w{0,9}|(`{1,9}|~{3,9})\Z"
)  # as around code in Markdown
_OVERHANG = 0.1  # how far a run may reach outside the plan's sigmas, as a share of their range


@dataclass(frozen=True)
class Setup:
    """What a run is, as far as a plan cares."""

    model: str
    sampler: str
    sigmas: Sequence[float]

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1

    @property
    def falls(self) -> bool:
        return self.steps > 0 and all(
            math.inf > high > low >= 0 for high, low in pairwise(self.sigmas)
        )

    def check(self) -> None:
        if not self.falls or self.steps > MAX_STEPS:
            raise ValueError(
                f"A plan's sigmas must fall from each to the next, in 1 to {MAX_STEPS:,} steps."
            )

    def suits(self, run: "Setup") -> list[str]:
        """Raises `NotApplicable` unless a plan made for this can be fitted to `run`, and returns notices."""
        if run.model.casefold() != self.model.casefold():
            raise NotApplicable(f"it is for {self.model}, and this is {run.model}")
        high, low = self.sigmas[0], self.sigmas[-1]
        margin = _OVERHANG * (high - low)
        if not run.falls or run.sigmas[0] > high + margin or run.sigmas[-1] < low - margin:
            span = f"{run.sigmas[0]:.3g} to {run.sigmas[-1]:.3g}"
            raise NotApplicable(
                f"it is for sigmas that fall from {high:.3g} to {low:.3g}, and these go from {span}"
            )
        notices = []
        if run.steps != self.steps or not all(map(same_sigma, run.sigmas, self.sigmas)):
            notices.append(
                f"The plan is for other sigmas ({self.steps} steps), and was fitted to these."
            )
        if run.sampler != self.sampler:
            notices.append(
                f"The plan was tuned with {self.sampler}, and may suit {run.sampler} less."
            )
        return notices


def model_name(kind: type, network: nn.Module) -> str:
    """A model is known by its kind and its number of blocks, so a plan also serves its fine-tunes and quantisations."""
    depth = sum(len(child) for child in network.children() if isinstance(child, nn.ModuleList))
    return f"{kind.__name__} with {depth} blocks"


def written(setup: Setup, own: Mapping[str, Any], version: int = 1) -> str:
    fields = {"format": FORMAT, "version": version, "model": setup.model, "sampler": setup.sampler}
    fields |= {"sigmas": [float(f"{sigma:.8g}") for sigma in setup.sigmas], **own}
    return (
        "{\n"
        + ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in fields.items())
        + "\n}\n"
    )


def is_blank(text: str) -> bool:
    return not text.replace("\ufeff", "").strip()


def read(text: str) -> tuple[Setup, dict[str, Any]]:
    """Also returns all fields. A reader passes over those that it does not know."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"The plan is longer than {MAX_CHARACTERS:,} characters, so it is not from Blockstride."
        )
    try:
        fields = json.loads(
            _FENCE.sub("", text.replace("\ufeff", "").replace("\xa0", " ").strip()),
            object_pairs_hook=_fields,
        )
    except RecursionError:
        raise ValueError(
            "The plan is nested too deeply. A plan is one object that holds flat lists."
        ) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"The plan is not valid JSON: {error}. Copy all of it again.") from None
    if not isinstance(fields, dict) or str(fields.get("format")).strip().lower() != FORMAT:
        raise ValueError(f'This is not a plan from Blockstride: it lacks "format": "{FORMAT}".')
    if not 1 <= (version := numbers("version", [fields.get("version")], whole=True)[0]) <= VERSION:
        raise ValueError(
            f"The plan has version {version}, and this Blockstride reads 1 to {VERSION}. Update it."
        )
    model, sampler = (
        _name("model", fields.get("model")),
        _name("sampler", fields.get("sampler")).lower(),
    )
    return Setup(model, sampler, numbers("sigmas", fields.get("sigmas"))), fields


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name.strip().lower(), value) not in [
            value
        ]:  # NaN is not equal to itself
            raise ValueError(f"The plan gives {name[:_MAX_NAME]!r} twice. Remove one.")
    return fields


def _name(field: str, value: Any) -> str:
    if not isinstance(value, str) or len(value) > _MAX_NAME:
        raise ValueError(f'The plan\'s "{field}" must be a text of at most {_MAX_NAME} characters.')
    return " ".join(value.split())


def numbers(field: str, values: Any, whole: bool = False) -> tuple[Any, ...]:
    if not isinstance(values, list):
        raise ValueError(f'The plan\'s "{field}" must be a list of numbers.')
    for value in values:
        if (
            type(value) not in (int, float)
            or not abs(value) < 1e30
            or (whole and value != int(value))
        ):
            kind = "whole number" if whole else "number"
            raise ValueError(
                f'The plan\'s "{field}" has {json.dumps(value)[:40]}, which is not a {kind}.'
            )
    return tuple(map(int if whole else float, values))
