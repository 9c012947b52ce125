"""Describes a sampler's run, and each of its model calls, in the terms of `core/runtime/`."""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from comfy import model_management, sampler_helpers
from comfy.model_patcher import ModelPatcher
from comfy.samplers import CFGGuider, Sampler
from torch import Tensor, nn

from ....core.base.model_call import CallLabel, Constraints
from ....core.base.plan_format import SamplingSetup, model_name
from ....core.models.spec import ModelSpec
from ....core.patches import foreign
from ....core.runtime.workload import Workload
from ..compat import set_context_handler_step
from ..models import conditionings, patches
from ..models.patch_authors import PatchAuthors
from ..models.spec_lookup import is_unet, spec_of

Shape = Sequence[int]
"""A latent's shape: `[batch, channels, frames, height, width]`, or with fewer trailing axes."""

_UNET_ATTENTION_STRIDE = 4
"""Most of a UNet's attention is at a quarter of the latent's height and width."""
_PATCH_SIZE_ATTRIBUTES = "patch_size", "patch", "patch_spatial"
_PADDED_TEXT_TOKENS = {"Flux2": 512}
"""By class of model, the length to which it pads a shorter prompt."""
_MAX_FLOW_SIGMA = 1.01


def setup_of(patcher: ModelPatcher, sampler: Sampler, sigmas: Tensor) -> SamplingSetup:
    """Return the model, sampler and schedule of a run, as stored plans name them."""
    transformer = patcher.get_model_object("diffusion_model")
    model = model_name(type(patcher.model.model_config), transformer)
    return SamplingSetup(model, sampler_name(sampler), sigmas.tolist())


def sampler_name(sampler: Sampler) -> str:
    """Return the name by which the user has chosen a sampler. ComfyUI keeps only its function."""
    function = getattr(sampler, "sampler_function", None)
    name = getattr(function, "__name__", type(sampler).__name__)
    name = name.removeprefix("sample_").removesuffix("_function").lower().replace("unipc", "uni_pc")
    if name == "euler" and getattr(sampler, "inpaint_options", {}).get("random"):
        return "ddim"
    return f"{name} with churn" if getattr(sampler, "extra_options", {}).get("s_churn") else name


def is_flow(patcher: ModelPatcher) -> bool:
    """Return whether the model does flow matching, whose sigmas end at 1."""
    return float(patcher.get_model_object("model_sampling").sigma_max) < _MAX_FLOW_SIGMA


class ComfyWorkload(Workload):
    """A sampler's run. What takes a look at every module is worked out only when asked for."""

    def __init__(self, guider: CFGGuider, setup: SamplingSetup, shapes: Sequence[Shape]) -> None:
        """Describe a run with these latents: the picture's and, if there is one, the sound's."""
        patcher = guider.model_patcher
        self.patcher = patcher
        self.setup = setup
        self.flow = is_flow(patcher)
        self.model = patcher.get_model_object("diffusion_model")
        self.is_unet = is_unet(self.model)
        self.device = patcher.load_device
        self.dtype = patcher.get_model_object("manual_cast_dtype") or patcher.model_dtype()
        self.author = PatchAuthors(patcher)
        """Gives the name by which the user knows a patch."""
        self._model_options = guider.model_options

        self._conds = conditionings.active_conditionings(guider, setup.sampler)
        self.conditionings = len(self._conds)
        self.at_once = conditionings.count_per_step(self._conds)
        has_both_branches = set(guider.conds) == {"positive", "negative"}
        self.guided = has_both_branches and conditionings.has_negative(guider, setup.sampler)

        picture_shape, *sound_shapes = shapes
        self.streams = [math.prod(shape[1:]) for shape in shapes] if sound_shapes else []
        context = _context_windows(guider.model_options, picture_shape, setup.steps)
        self.windows = max(map(len, context.by_step), default=1)
        self.windows_move = any(windows != context.by_step[0] for windows in context.by_step)
        self._call_shapes = [context.shape, *sound_shapes]
        """The latents of one model call."""
        self.batch = context.shape[0]
        self.room = self.conditionings * self.windows

    @cached_property
    def spec(self) -> ModelSpec | None:  # type: ignore[override]
        spec, _ = spec_of(self.model)
        return spec

    @cached_property
    def why_no_spec(self) -> str:  # type: ignore[override]
        _, reason = spec_of(self.model)
        return reason

    @cached_property
    def moves_calls(self) -> bool:  # type: ignore[override]
        return not _looks_up_sigmas(self.model)

    @cached_property
    def module_patches(self) -> list[Any]:
        """The code that other packs run inside the transformer's modules."""
        return patches.foreign_module_code(self.patcher)

    @cached_property
    def constraints(self) -> Constraints:  # type: ignore[override]
        options = self._model_options["transformer_options"]
        constraints = patches.constraints(self.model, options, self.author, self.module_patches)
        call_wrappers = patches.foreign_call_wrappers(self.patcher, self._model_options)
        if call_wrappers and not constraints.branches:
            return constraints._replace(branches=self.author(call_wrappers[0]))
        return constraints

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        call_wrappers = patches.foreign_call_wrappers(self.patcher, self._model_options)
        options = patches.options_for_ranks(self._model_options["transformer_options"])
        option_patches = patches.patch_state(options)
        code = filter(callable, [*self.module_patches, *call_wrappers, *option_patches])
        input_names = {
            name for cond in self._conds for name, value in cond.items() if value is not None
        }
        return str(sorted(input_names | set(map(foreign.code_digest, code))))

    def may_unbatch(self, model_options: Mapping[str, Any]) -> bool:
        """Return whether no patch could tell that the conditionings are no longer batched.

        It takes the options of one call, since a guider may bring patches of its own.
        """
        options = model_options["transformer_options"]
        call_constraints = patches.constraints(self.model, options, foreign.name_of)
        if self.constraints.branches or call_constraints.branches:
            return False
        return not patches.foreign_call_wrappers(self.patcher, model_options)

    def label(
        self,
        x: Tensor,
        sigma: Tensor,
        control: object,
        options: patches.Options,
        latent_shapes: Sequence[Shape] | None,
    ) -> CallLabel:
        """Return the label of a call of `apply_model`.

        `latent_shapes` are given if `x` packs picture and sound into one row.
        """
        window = tuple(getattr(options.get("context_window"), "index_list", ()))
        branches = tuple(options.get("cond_or_uncond") or [0])
        conditioning = branches, tuple(options.get("uuids", ()))
        view = tuple(x.shape), window, patches.signature(options), control is not None
        picture_shape = latent_shapes[0] if latent_shapes else x.shape
        grid = _token_grid(self.model, picture_shape) if self.spec else ()
        size = len(branches) if window else x.numel() / sum(map(math.prod, self._call_shapes))
        call_sigma = float(sigma.flatten()[0])
        return CallLabel(call_sigma, conditioning, view, branches, grid, len(x), size, bool(window))

    def grid(self) -> tuple[int, ...]:
        return _token_grid(self.model, self._call_shapes[0])

    def tokens(self) -> list[float]:
        return [self._tokens_with(cond) for cond in self._conds or [{}]]

    def sigma_at(self, share: float) -> float:
        return float(self.patcher.get_model_object("model_sampling").percent_to_sigma(share))

    def device_memory(self) -> float:
        return float(model_management.get_total_memory(self.device))

    def activations(self) -> float:
        """Return ComfyUI's estimate of the bytes that a call needs for one sample."""
        shape: Shape
        if (
            self.streams
        ):  # It expects picture and sound packed into one row, as its sampler has them.
            shape = (1, 1, sum(math.prod(latent[1:]) for latent in self._call_shapes))
        else:
            shape = (1, *self._call_shapes[0][1:])
        conds = {"all": self._conds}
        _, minimum_bytes = sampler_helpers.estimate_memory(self.patcher, shape, conds)
        return float(minimum_bytes)

    def weights(self) -> float:
        return float(self.patcher.model_size())

    def _tokens_with(self, cond: Mapping[str, Any]) -> float:
        """Return the tokens of one sample, with a conditioning's text and reference latents."""
        model_class = type(self.patcher.model).__name__
        picture_shape, *sound_shapes = self._call_shapes
        if model_class == "LTXAV":  # One token of its sound holds all frequencies of a frame.
            sound_shapes = [shape[:3] for shape in sound_shapes]
        reference_shapes = [latent.shape for latent in cond.get("reference_latents") or ()]
        shapes = picture_shape, *sound_shapes, *reference_shapes
        positions = sum(math.prod(shape[2:]) for shape in shapes)

        text = cond.get("cross_attn")  # [batch, tokens, channels]
        text_tokens = 0 if text is None else text.shape[-2]
        text_tokens = max(text_tokens, _PADDED_TEXT_TOKENS.get(model_class, 0))
        tokens = float(positions / math.prod(_patch_size(self.model)) + text_tokens)
        return tokens / _UNET_ATTENTION_STRIDE**2 if self.is_unet else tokens


class _ContextWindows(NamedTuple):
    """How a context handler cuts a long latent."""

    by_step: list[list[Any]]
    """Each step's windows. Empty if the latent is not cut."""
    shape: Shape
    """The shape of one window, or of the whole latent."""


def _context_windows(options: Mapping[str, Any], shape: Shape, steps: int) -> _ContextWindows:
    handler: Any = copy.copy(options.get("context_handler"))  # a copy, since its step is set
    axis = getattr(handler, "dim", 0)
    schedule: Any = getattr(handler, "context_schedule", None)
    if not hasattr(schedule, "func") or axis >= len(shape) or shape[axis] <= handler.context_length:
        return _ContextWindows([], shape)
    by_step = []
    for step in range(steps):
        set_context_handler_step(handler, step)
        by_step.append(schedule.func(shape[axis], handler, options))
    length = handler.context_length
    if getattr(handler, "causal_window_fix", False):  # It adds the frame before the window.
        length += 1
    return _ContextWindows(by_step, (*shape[:axis], length, *shape[axis + 1 :]))


def _looks_up_sigmas(transformer: nn.Module) -> bool:
    """Return whether a model may look its sigma up in the schedule.

    A distilled model does that to find its step, and so the sigma at which it is to land.
    """
    if not getattr(transformer, "flow_map", True):
        return False
    return foreign.methods_mention(type(transformer).__mro__, "sample_sigmas")


def _patch_size(transformer: nn.Module) -> tuple[int, ...]:
    """Return how many latent positions one token spans along each of the last axes."""
    sizes = (getattr(transformer, name, None) for name in _PATCH_SIZE_ATTRIBUTES)
    size = next(filter(None, sizes), 1)
    return (size, size) if isinstance(size, int) else tuple(size)


def _token_grid(transformer: nn.Module, shape: Shape) -> tuple[int, ...]:
    """Return a latent's tokens along time, if it has that axis, and along height and width."""
    lengths = shape[2:]
    patch_size = (1, 1, 1, *_patch_size(transformer))[-len(lengths) :]
    return tuple(math.ceil(length / size) for length, size in zip(lengths, patch_size, strict=True))
