"""Describes a denoiser's run, and each of its calls, in the terms of `core/runtime/`."""

import math

import torch
from torch import Tensor, nn

from ...core.base.model_call import NEGATIVE, POSITIVE, CallLabel, Constraints
from ...core.base.plan_format import model_name
from ...core.models.spec import ModelSpec
from ...core.patches import foreign
from ...core.runtime.workload import Workload
from ...core.split.strategies import describe_model_arguments
from .arguments import Arguments, first_tensor
from .batch import samples_in
from .clock import Clock
from .cp_plan import ContextParallelPlan
from .spec_lookup import grid_of, spec_of

CFG_BRANCHES = {"cond": POSITIVE, "uncond": NEGATIVE}
"""The branches, by the names that pipelines give their calls for diffusers' own caches."""
_VALUES_PER_TOKEN = 64
"""How many of the latent's numbers make a token, where nothing better is known."""
_SIGMA_MARGIN = 1.000001


class DiffusersWorkload(Workload):
    """A run of one denoiser, as its first call shows it."""

    batches_branches = True
    moves_calls = False

    def __init__(
        self,
        model: nn.Module,
        record: ModelSpec | None,
        declared: ContextParallelPlan | None,
        clock: Clock,
        kwargs: Arguments,
        guided: bool,
    ) -> None:
        """Describe the run whose first call has `kwargs`.

        `record` and `declared` are the spec or the context-parallel plan that the user gave, if
        any. With `guided`, a call for the negative branch may follow this one.
        """
        spec, self.why_no_spec = spec_of(model, record)
        self.model = model
        self.declared = declared
        self.has_cp_plan = bool(declared)
        self.spec = None if declared else spec
        self.setup = clock.setup(model_name(type(model), model))
        self.flow = clock.is_flow

        latent = first_tensor(kwargs)
        self.device = latent.device
        self.batch = samples_in(kwargs)
        self.dtype = latent.dtype
        if not latent.is_floating_point():  # some models take their text's token ids first
            self.dtype = next(model.parameters()).dtype
        self.latent_rounding = torch.finfo(self.dtype).eps / 2

        self.guided = guided
        self.conditionings = 2 if guided else 1
        self.at_once = self.conditionings

        patches = foreign.patches_within(model)
        self.constraints = Constraints(patch=foreign.name_of(patches[0]) if patches else "")
        self.fingerprint = str(
            [describe_model_arguments(kwargs), sorted(set(map(foreign.code_digest, patches)))]
        )

        self._grids: dict[torch.Size, tuple[int, ...]] = {}
        self._first_label = self.label(kwargs, None, 0)
        text = first_tensor(kwargs.get("encoder_hidden_states"))
        self._tokens_per_sample = self._count_tokens(latent, text)

    def _count_tokens(self, latent: Tensor, text: Tensor | None) -> float:
        """Return one sample's tokens, of picture and text. `text` is `[..., tokens, dim]`."""
        label = self._first_label
        if label.grid:
            grid_tokens: float = math.prod(label.grid)
        else:
            grid_tokens = latent.numel() / self.batch / _VALUES_PER_TOKEN
        text_tokens = 0 if text is None else text.shape[-2]
        return grid_tokens * label.samples / self.batch + text_tokens

    def label(self, kwargs: Arguments, context: str | None, sigma: float) -> CallLabel:
        """Return what is known about a call that the pipeline has named `context`."""
        shape = first_tensor(kwargs).shape
        samples = samples_in(kwargs)
        if shape not in self._grids:  # finding a grid may wait for the device
            self._grids[shape] = grid_of(self.model, kwargs)
        view = (*shape, samples, str(kwargs.get("skip_layers")))
        branch = CFG_BRANCHES.get(context or "", POSITIVE)
        if self.spec and self.spec.alternating:  # such a model folds its frames into the batch
            samples *= shape[2]
        return CallLabel(sigma, context, view, branch, self._grids[shape], samples)

    def grid(self) -> tuple[int, ...]:
        return self._first_label.grid

    def picture_samples(self) -> int:
        return self._first_label.samples

    def tokens(self) -> list[float]:
        return [self._tokens_per_sample] * self.conditionings

    def sigma_at(self, share: float) -> float:
        """Return the sigma at a share of the steps, a little over so that rounding can't decide."""
        return self.setup.sigmas[round(share * self.setup.steps)] * _SIGMA_MARGIN
