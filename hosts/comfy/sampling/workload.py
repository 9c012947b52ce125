"""Describes a sampler's run, and each of its model calls, in the terms of `core/run/`."""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from comfy import model_management, sampler_helpers
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ....core.base.model_call import Constraints, Label
from ....core.base.plan_format import Setup, model_name
from ....core.models.spec import ModelSpec
from ....core.patches import foreign
from ....core.runtime.workload import Workload
from ..models import conditionings, patches
from ..models.authors import Authors
from ..models.spec_lookup import is_unet, spec_of

_UNET_STRIDE = 4  # most of its attention is at a quarter of the latent's size
_PATCH_SIZES = "patch_size", "patch", "patch_spatial"
_PADDED_TEXT = {"Flux2": 512}


def setup_of(patcher: ModelPatcher, sampler: Any, sigmas: Tensor) -> Setup:
    name = getattr(getattr(sampler, "sampler_function", None), "__name__", type(sampler).__name__)
    name = name.removeprefix("sample_").removesuffix("_function").lower()
    churns = getattr(sampler, "extra_options", {}).get("s_churn")
    model = model_name(
        type(patcher.model.model_config), patcher.get_model_object("diffusion_model")
    )
    return Setup(model, f"{name} with churn" if churns else name, sigmas.tolist())


def is_flow(patcher: ModelPatcher) -> bool:
    return float(patcher.get_model_object("model_sampling").sigma_max) < 1.01


def _looks_up_sigmas(transformer: nn.Module) -> bool:
    """A distilled model may find its step, and so where it is to land, by its sigma's place in the schedule."""
    return getattr(transformer, "flow_map", True) and foreign.mention(
        type(transformer).__mro__, "sample_sigmas"
    )


def _patch(transformer: nn.Module) -> tuple[int, ...]:
    patch = next(filter(None, (getattr(transformer, name, None) for name in _PATCH_SIZES)), 1)
    return (patch, patch) if isinstance(patch, int) else tuple(patch)


def token_grid(transformer: nn.Module, shape: Sequence[int]) -> tuple[int, ...]:
    """The tokens of a latent along time, if it has that, and height and width."""
    patch = (1, 1, 1, *_patch(transformer))[-len(shape[2:]) :]
    return tuple(-(-length // step) for length, step in zip(shape[2:], patch, strict=True))


def _windows(
    options: Mapping[str, Any], shape: Sequence[int], steps: int
) -> tuple[list[Any], Sequence[int]]:
    """Return each step's context windows, and the shape of one."""
    handler: Any = copy.copy(options.get("context_handler"))
    axis = getattr(handler, "dim", 0)
    schedule = getattr(handler, "context_schedule", None)
    if not hasattr(schedule, "func") or axis >= len(shape) or shape[axis] <= handler.context_length:
        return [], shape
    windows = []
    for handler._step in range(steps):
        windows.append(handler.context_schedule.func(shape[axis], handler, options))
    length = handler.context_length + getattr(
        handler, "causal_window_fix", False
    )  # it adds the frame before
    return windows, (*shape[:axis], length, *shape[axis + 1 :])


class ComfyWorkload(Workload):
    """What takes a look at every module is worked out only when it is asked for."""

    def __init__(self, guider: Any, setup: Setup, shapes: Sequence[Sequence[int]]) -> None:
        """`shapes` are those of the picture's latent and, if there is one, the sound's."""
        self.patcher = patcher = guider.model_patcher
        self.setup = setup
        self.flow = is_flow(patcher)
        self.model = patcher.get_model_object("diffusion_model")
        self.is_unet = is_unet(self.model)
        self.device = patcher.load_device
        self.dtype = patcher.get_model_object("manual_cast_dtype") or patcher.model_dtype()
        self.author = Authors(patcher)
        self._model_options = guider.model_options

        self._conds = conditionings.live(guider, setup.sampler)
        self.conditionings = len(self._conds)
        self.at_once = conditionings.at_once(self._conds)
        has_both_sides = set(guider.conds) == {"positive", "negative"}
        self.guided = has_both_sides and conditionings.has_negative(guider, setup.sampler)

        self.streams = [math.prod(shape[1:]) for shape in shapes] if len(shapes) > 1 else []
        windows_by_step, picture = _windows(guider.model_options, shapes[0], setup.steps)
        self.windows = max(map(len, windows_by_step), default=1)
        self.windows_move = any(windows != windows_by_step[0] for windows in windows_by_step)
        self._shapes = [picture, *shapes[1:]]
        self.batch = picture[0]
        self.room = self.conditionings * self.windows

    @cached_property
    def spec(self) -> ModelSpec | None:  # type: ignore[override]
        return spec_of(self.model)[0]

    @cached_property
    def why_no_spec(self) -> str:  # type: ignore[override]
        return spec_of(self.model)[1]

    @cached_property
    def moves_calls(self) -> bool:  # type: ignore[override]
        return not _looks_up_sigmas(self.model)

    @cached_property
    def code(self) -> list[Any]:
        """What other packs run inside the transformer's modules."""
        return patches.on_modules(self.patcher)

    @cached_property
    def constraints(self) -> Constraints:  # type: ignore[override]
        constraints = patches.constraints(
            self.model, self._model_options["transformer_options"], self.author, self.code
        )
        around = patches.around_calls(self.patcher, self._model_options)
        return (
            constraints._replace(branches=self.author(around[0]))
            if around and not constraints.branches
            else constraints
        )

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        around = patches.around_calls(self.patcher, self._model_options)
        in_options = patches.state_in(patches.for_ranks(self._model_options["transformer_options"]))
        code = filter(callable, [*self.code, *around, *in_options])
        keys = {key for cond in self._conds for key, value in cond.items() if value is not None}
        return str(sorted(keys | set(map(foreign.digest, code))))

    def may_take_apart(self, model_options: Mapping[str, Any]) -> bool:
        """Whether no patch could tell that the conditionings are no longer batched. A guider may bring its own."""
        late = patches.constraints(
            self.model, model_options["transformer_options"], foreign.name_of
        ).branches
        return not (
            self.constraints.branches or late or patches.around_calls(self.patcher, model_options)
        )

    def label(
        self, x: Tensor, sigma: Tensor, control: Any, options: patches.Options, shapes: Any
    ) -> Label:
        window, branches = (
            tuple(getattr(options.get("context_window"), "index_list", ())),
            options.get("cond_or_uncond"),
        )
        branches, uuids = tuple(branches or [0]), tuple(options.get("uuids", ()))
        view = tuple(x.shape), window, patches.signature(options), control is not None
        grid = token_grid(self.model, (shapes or [x.shape])[0]) if self.spec else ()
        size = len(branches) if window else x.numel() / sum(map(math.prod, self._shapes))
        return Label(
            float(sigma.flatten()[0]),
            (branches, uuids),
            view,
            branches,
            grid,
            len(x),
            size,
            bool(window),
        )

    def grid(self) -> tuple[int, ...]:
        return token_grid(self.model, self._shapes[0])

    def tokens(self) -> list[float]:
        kind = type(self.patcher.model).__name__
        # One token of LTX's sound holds all frequencies of a frame.
        own = [
            self._shapes[0],
            *(sound[:3] if kind == "LTXAV" else sound for sound in self._shapes[1:]),
        ]

        def of(cond: Any) -> float:
            shapes = *own, *(latent.shape for latent in cond.get("reference_latents") or ())
            text = cond["cross_attn"].shape[-2] if cond.get("cross_attn") is not None else 0
            text = max(text, _PADDED_TEXT.get(kind, 0))
            return float(
                sum(math.prod(shape[2:]) for shape in shapes) / math.prod(_patch(self.model)) + text
            )

        return [of(cond) / (_UNET_STRIDE**2 if self.is_unet else 1) for cond in self._conds or [{}]]

    def sigma_at(self, share: float) -> float:
        return float(self.patcher.get_model_object("model_sampling").percent_to_sigma(share))

    def device_memory(self) -> float:
        return float(model_management.get_total_memory(self.device))

    def activations(self) -> float:
        """ComfyUI's estimate expects picture and sound packed into one row, as its sampler has them."""
        shape = (
            (1, sum(math.prod(one[1:]) for one in self._shapes))
            if self.streams
            else self._shapes[0][1:]
        )
        return float(
            sampler_helpers.estimate_memory(self.patcher, (1, *shape), {"all": self._conds})[1]
        )

    def weights(self) -> float:
        return float(self.patcher.model_size())
