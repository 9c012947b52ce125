"""Describes a denoiser's run, from its first call, and each of its calls, in the terms of `core/run/`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...core.base.model_call import NEGATIVE, POSITIVE, Constraints, Label
from ...core.base.plan_format import model_name
from ...core.models.spec import ModelSpec
from ...core.patches import foreign
from ...core.runtime.workload import Workload
from ...core.split.strategies import of_arguments
from .batch import samples_in
from .clock import Clock
from .cp_plan import Plan
from .specs import first_tensor, grid_of, spec_of

SIDES = {
    "cond": POSITIVE,
    "uncond": NEGATIVE,
}  # as pipelines name their calls to diffusers' own caches
_PATCH = 64  # numbers of the latent in a token, where nothing better is known


class DiffusersWorkload(Workload):
    batches_branches, moves_calls = True, False

    def __init__(
        self, model: nn.Module, record: ModelSpec | None, declared: Plan | None, clock: Clock, kwargs: Mapping[str, Any],
        guided: bool,
    ) -> None:  # fmt: skip
        """With `guided`, a negative's call may follow this one."""
        spec, self.why_no_spec = spec_of(model, record)
        self.declared = declared
        self.model, self.spec, self.has_cp_plan = (
            model,
            None if self.declared else spec,
            bool(self.declared),
        )
        self.setup, self.flow = clock.setup(model_name(type(model), model)), clock.is_flow
        latent, text = first_tensor(kwargs), first_tensor(kwargs.get("encoder_hidden_states"))
        self.device, self.dtype, self.batch = latent.device, latent.dtype, samples_in(kwargs)
        if not latent.is_floating_point():  # some models take their text's tokens first
            self.dtype = next(model.parameters()).dtype
        self.latent_rounding = torch.finfo(self.dtype).eps / 2
        self.guided, self.conditionings, self.at_once = guided, 1 + guided, 1 + guided
        self.constraints = Constraints(
            patch=foreign.name_of(code[0]) if (code := foreign.within(model)) else ""
        )
        self.fingerprint = str([of_arguments(kwargs), sorted(set(map(foreign.digest, code)))])
        self._grids: dict[Any, tuple[int, ...]] = {}
        self._first = self.label(kwargs, None, 0)
        picture = (
            math.prod(self._first.grid)
            if self._first.grid
            else latent.numel() / self.batch / _PATCH
        )
        self._tokens = picture * self._first.samples / self.batch + (
            0 if text is None else text.shape[-2]
        )

    def label(self, kwargs: Mapping[str, Any], context: str | None, sigma: float) -> Label:
        """A model may fold its frames into the batch."""
        shape, samples = first_tensor(kwargs).shape, samples_in(kwargs)
        if shape not in self._grids:
            self._grids[shape] = grid_of(self.model, kwargs) or ()
        view, frames = (
            (*shape, samples, str(kwargs.get("skip_layers"))),
            self.spec and self.spec.alternating,
        )
        side = SIDES.get(context or "", POSITIVE)
        return Label(
            sigma, context, view, side, self._grids[shape], samples * (shape[2] if frames else 1)
        )

    def grid(self) -> tuple[int, ...]:
        return self._first.grid

    def picture_samples(self) -> int:
        return self._first.samples

    def tokens(self) -> list[float]:
        return [self._tokens] * self.conditionings

    def sigma_at(self, share: float) -> float:
        """At a share of the run's own steps, a little over so that rounding does not decide."""
        return self.setup.sigmas[round(share * self.setup.steps)] * 1.000001
