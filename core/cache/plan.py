"""A plan: the steps that Auto Cache computes, as small, versioned JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from .schedule import same_sigma

FORMAT, VERSION = "blockstride-plan", 1
MAX_CHARACTERS, MAX_STEPS, _MAX_NAME = 1_000_000, 10_000, 200
_OVERHANG = 0.1  # how far a run may reach outside the plan's sigmas, as a share of their range


class Unsuited(Exception):
    """A plan says nothing about this run."""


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
        return self.steps > 0 and all(math.inf > high > low >= 0 for high, low in pairwise(self.sigmas))


@dataclass(frozen=True)
class Plan:
    setup: Setup
    computed: Sequence[int]

    def __post_init__(self) -> None:
        if not self.setup.falls or self.setup.steps > MAX_STEPS:
            raise ValueError(f"A plan's sigmas must fall from each to the next, in 1 to {MAX_STEPS:,} steps.")
        last = self.setup.steps - 1
        if [*self.computed[:1], *self.computed[-1:]] != [0, last] or any(a >= b for a, b in pairwise(self.computed)):
            raise ValueError(f"A plan's computed steps must rise from 0 to {last}, the last step of its sigmas.")

    @property
    def speedup(self) -> float:
        return self.setup.steps / len(self.computed)

    def pace(self, run: Setup) -> tuple[list[float], list[str]]:
        """For each step of `run`, how many of the plan's computed steps lie above its sigma; and notices."""
        own = self.setup
        if run.model.casefold() != own.model.casefold():
            raise Unsuited(f"it is for {own.model}, and this is {run.model}")
        high, low = own.sigmas[0], own.sigmas[-1]
        margin = _OVERHANG * (high - low)
        if not run.falls or run.sigmas[0] > high + margin or run.sigmas[-1] < low - margin:
            span = f"{run.sigmas[0]:.3g} to {run.sigmas[-1]:.3g}"
            raise Unsuited(f"it is for sigmas that fall from {high:.3g} to {low:.3g}, and these go from {span}")
        notices = []
        if run.steps != own.steps or not all(map(same_sigma, run.sigmas, own.sigmas)):
            notices.append(f"The plan is for other sigmas ({own.steps} steps), and was fitted to these.")
        if run.sampler != own.sampler:
            notices.append(f"The plan was tuned with {own.sampler}, and may suit {run.sampler} less.")
        counts = np.interp(range(own.steps + 1), [*self.computed, own.steps], range(len(self.computed) + 1))
        return np.interp(run.sigmas[:-1], own.sigmas[::-1], counts[::-1]).tolist(), notices

    def to_json(self) -> str:
        own = self.setup
        fields = {"format": FORMAT, "version": VERSION, "model": own.model, "sampler": own.sampler}
        fields |= {"sigmas": [float(f"{sigma:.8g}") for sigma in own.sigmas], "computed": list(self.computed)}
        return "{\n" + ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in fields.items()) + "\n}\n"

    @staticmethod
    def from_json(text: str) -> "Plan":
        """Fields that it does not know are passed over."""
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"The plan is longer than {MAX_CHARACTERS:,} characters, so it is not from Tune Cache.")
        try:
            fields = json.loads(text.lstrip("\ufeff").replace("\xa0", " "), object_pairs_hook=_fields)
        except RecursionError:
            raise ValueError("The plan is nested too deeply. A plan is one object that holds flat lists.") from None
        except json.JSONDecodeError as error:
            raise ValueError(f"The plan is not valid JSON: {error}. Copy all of it again.") from None
        if not isinstance(fields, dict) or str(fields.get("format")).strip().lower() != FORMAT:
            raise ValueError(f'This is not a plan from Tune Cache: it lacks "format": "{FORMAT}".')
        if (version := _numbers("version", [fields.get("version")], whole=True)[0]) != VERSION:
            raise ValueError(f"The plan has version {version}, and this Blockstride reads {VERSION}. Update it.")
        model, sampler = _name("model", fields.get("model")), _name("sampler", fields.get("sampler")).lower()
        setup = Setup(model, sampler, _numbers("sigmas", fields.get("sigmas")))
        return Plan(setup, _numbers("computed", fields.get("computed"), whole=True))


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name.strip().lower(), value) != value:
            raise ValueError(f"The plan gives {name[:_MAX_NAME]!r} twice. Remove one.")
    return fields


def _name(field: str, value: Any) -> str:
    if not isinstance(value, str) or len(value) > _MAX_NAME:
        raise ValueError(f'The plan\'s "{field}" must be a text of at most {_MAX_NAME} characters.')
    return " ".join(value.split())


def _numbers(field: str, values: Any, whole: bool = False) -> tuple[Any, ...]:
    if not isinstance(values, list):
        raise ValueError(f'The plan\'s "{field}" must be a list of numbers.')
    for value in values:
        if type(value) not in (int, float) or not abs(value) < 1e30 or (whole and value != int(value)):
            kind = "whole number" if whole else "number"
            raise ValueError(f'The plan\'s "{field}" has {json.dumps(value)[:40]}, which is not a {kind}.')
    return tuple(map(int if whole else float, values))
