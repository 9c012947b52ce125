"""Reads and writes what all plans share: small, versioned JSON that names the run it is for."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from torch import nn

from .errors import NotApplicable
from .notices import Notice
from .schedule import same_sigma
from .wording import counted

FORMAT = "blockstride-plan"
VERSION = 2
MAX_CHARACTERS = 1_000_000
MAX_STEPS = 10_000
_MAX_NAME_LENGTH = 200
_MAX_MAGNITUDE = 1e30
_MARKDOWN_FENCE = re.compile(r"\A(`{1,9}|~{3,9})[ \t]{0,9}\w{0,9}|(`{1,9}|~{3,9})\Z")
_BYTE_ORDER_MARK = "\ufeff"
_NO_BREAK_SPACE = "\xa0"
_MAX_OVERHANG = 0.1
"""How far a run may reach outside the plan's sigmas, as a share of their range."""


@dataclass(frozen=True)
class SamplingSetup:
    """What a run is, as far as a plan cares."""

    model: str
    sampler: str
    sigmas: Sequence[float]

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1

    @property
    def has_falling_sigmas(self) -> bool:
        """Whether there is a step, and the sigmas are finite, not negative and strictly falling."""
        if self.steps <= 0:
            return False
        return all(math.inf > high > low >= 0 for high, low in pairwise(self.sigmas))

    def check(self) -> None:
        """Raise `ValueError` unless a plan can be made for these sigmas."""
        if not self.has_falling_sigmas or self.steps > MAX_STEPS:
            raise ValueError(
                f"A plan's sigmas must fall from each to the next, in 1 to {MAX_STEPS:,} steps."
            )

    def check_applies_to(self, run: "SamplingSetup") -> list[Notice]:
        """Return notices of how `run` differs from the setup that a plan was made for.

        Raises `NotApplicable` if the plan can't be fitted to `run` at all.
        """
        if run.model.casefold() != self.model.casefold():
            raise NotApplicable(f"it is for {self.model}, and this is {run.model}")

        high = self.sigmas[0]
        low = self.sigmas[-1]
        margin = _MAX_OVERHANG * (high - low)
        if (
            not run.has_falling_sigmas
            or run.sigmas[0] > high + margin
            or run.sigmas[-1] < low - margin
        ):
            raise NotApplicable(
                f"it is for sigmas that fall from {high:.3g} to {low:.3g}, "
                f"and these go from {run.sigmas[0]:.3g} to {run.sigmas[-1]:.3g}"
            )

        notices: list[Notice] = []
        if run.steps != self.steps or not all(map(same_sigma, run.sigmas, self.sigmas)):
            steps = counted(self.steps, "step")
            text = f"The plan is for other sigmas ({steps}), and was fitted to these."
            notices.append(Notice("plan_for_other_sigmas", text))
        if _algorithm(run.sampler) != _algorithm(self.sampler):
            text = f"The plan was tuned with {self.sampler}, and may suit {run.sampler} less."
            notices.append(Notice("plan_for_other_sampler", text))
        return notices


class ParsedPlan(NamedTuple):
    """A plan's JSON, with the part that all plans share already checked."""

    setup: SamplingSetup
    fields: dict[str, Any]
    """All fields, by their names in lower case. A reader passes over those it does not know."""


def _algorithm(sampler: str) -> str:
    """Return one name for all that mean the same sampler. A stored plan may have any of them."""
    return {"ddim": "euler"}.get(sampler, sampler.replace("uni_pc", "unipc"))


def model_name(model_class: type, network: nn.Module) -> str:
    """Return the name by which a plan knows a model.

    It holds only the class and the number of blocks, so a plan also serves the model's fine-tunes
    and quantisations.
    """
    depth = sum(len(child) for child in network.children() if isinstance(child, nn.ModuleList))
    return f"{model_class.__name__} with {depth} blocks"


def format_plan_json(
    setup: SamplingSetup, extra_fields: Mapping[str, Any], version: int = 1
) -> str:
    """Return a plan as JSON, with one field on each line."""
    fields = {
        "format": FORMAT,
        "version": version,
        "model": setup.model,
        "sampler": setup.sampler,
        "sigmas": [float(f"{sigma:.8g}") for sigma in setup.sigmas],
        **extra_fields,
    }
    lines = [f'  "{name}": {json.dumps(value)}' for name, value in fields.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def is_blank(text: str) -> bool:
    """Return whether a text holds nothing but white space and byte order marks."""
    return not text.replace(_BYTE_ORDER_MARK, "").strip()


def parse_plan_json(text: str) -> ParsedPlan:
    """Read a plan that a user has pasted or stored. Raises `ValueError` with advice for them."""
    fields = _load_json(text)
    if not isinstance(fields, dict) or str(fields.get("format")).strip().lower() != FORMAT:
        raise ValueError(f'This is not a plan from Blockstride: it lacks "format": "{FORMAT}".')

    (version,) = parse_numbers("version", [fields.get("version")], whole=True)
    if not 1 <= version <= VERSION:
        raise ValueError(
            f"The plan has version {version}, and this Blockstride reads 1 to {VERSION}. Update it."
        )

    setup = SamplingSetup(
        model=_parse_name("model", fields.get("model")),
        sampler=_parse_name("sampler", fields.get("sampler")).lower(),
        sigmas=parse_numbers("sigmas", fields.get("sigmas")),
    )
    return ParsedPlan(setup, fields)


def _load_json(text: str) -> object:
    """Parse JSON, and forgive what copying it from a web page or an editor may have added."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"The plan is longer than {MAX_CHARACTERS:,} characters, so it is not from Blockstride."
        )
    text = text.replace(_BYTE_ORDER_MARK, "").replace(_NO_BREAK_SPACE, " ").strip()
    text = _MARKDOWN_FENCE.sub("", text)
    try:
        return json.loads(text, object_pairs_hook=_normalize_fields)
    except RecursionError:
        raise ValueError(
            "The plan is nested too deeply. A plan is one object that holds flat lists."
        ) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"The plan is not valid JSON: {error}. Copy all of it again.") from None


def _normalize_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object with its names in lower case. No name may have two different values."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        first_value = fields.setdefault(name.strip().lower(), value)
        if first_value is not value and first_value != value:  # NaN is not equal to itself
            raise ValueError(f"The plan gives {name[:_MAX_NAME_LENGTH]!r} twice. Remove one.")
    return fields


def _parse_name(field: str, value: object) -> str:
    if not isinstance(value, str) or len(value) > _MAX_NAME_LENGTH:
        raise ValueError(
            f'The plan\'s "{field}" must be a text of at most {_MAX_NAME_LENGTH} characters.'
        )
    return " ".join(value.split())


def parse_numbers(field: str, values: object, whole: bool = False) -> tuple[Any, ...]:
    """Return a field's list as floats, or as ints if `whole`. Raises `ValueError` if it is none."""
    if not isinstance(values, list):
        raise ValueError(f'The plan\'s "{field}" must be a list of numbers.')
    for value in values:
        is_number = type(value) in (int, float) and abs(value) < _MAX_MAGNITUDE
        if not is_number or (whole and value != int(value)):
            expected = "whole number" if whole else "number"
            raise ValueError(
                f'The plan\'s "{field}" has {json.dumps(value)[:40]}, which is not a {expected}.'
            )
    convert = int if whole else float
    return tuple(convert(value) for value in values)
