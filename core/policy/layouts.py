"""The rules for layouts that need no cost model.

They check and adjust the degrees that a user has set, and lay out text encoders and ControlNets.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import nn

from ..base.errors import InvalidLayout
from ..base.notices import Notice
from ..base.wording import counted
from ..comm.layout import Layout
from ..models.spec import ModelSpec
from ..runtime.workload import Workload

RECORDS_OFF = "records is off"
"""Why there is no model spec, if the user has switched them off."""
WEIGHT_AXES = "pipeline", "tensor"
"""The axes along which ranks hold different weights."""
_MANY_CONVOLUTIONS = 0.25
"""Above this share of the work in convolutions, a model gains more from `cfg` than `ulysses`."""


def splits_weights(layout: Layout) -> bool:
    """Return whether no rank holds the whole model."""
    return layout.size(*WEIGHT_AXES) > 1


def names_tensor_parts(spec: ModelSpec) -> bool:
    """Return whether the model spec says how tensor parallelism slices every block."""
    return all(stage.parts for stage in spec.stages)


def check_layout(
    layout: Layout,
    model: nn.Module,
    spec: ModelSpec | None,
    why_no_spec: str,
    why_not_tensor: Callable[[], str],
) -> None:
    """Raise `InvalidLayout`, naming a layout that works, if the model can't take this one.

    `why_not_tensor` returns what stands against slicing the weights, or an empty string.
    """
    if not splits_weights(layout):
        return
    if spec is None:
        raise InvalidLayout(
            f"{layout.title} needs to know the model's blocks. {why_no_spec}. "
            "Set cfg or data in its place, or every degree to 1 for the planner to choose."
        )
    depth = len(spec.blocks(model))
    if layout.pipeline > depth:
        raise InvalidLayout(
            f"pipeline is {layout.pipeline}, but the model has {counted(depth, 'block')}. "
            f"Set pipeline to {depth} or less, and use ulysses for the other ranks."
        )
    if layout.tensor == 1:
        return
    cause = why_not_tensor() if names_tensor_parts(spec) else "its record names no parts to slice"
    if cause:
        stages = min(layout.size(*WEIGHT_AXES), depth)
        raise InvalidLayout(
            f"tensor {layout.tensor} can't slice this model, because {cause}. "
            f"Set tensor to 1 and pipeline to {stages}, which also splits the weights."
        )


def encoder_layout(available: Layout, depth: int, sliceable: bool) -> Layout:
    """Return a text encoder's layout. It has few tokens, so only its weights are split."""
    layout = Layout(available.devices, available.speeds)
    ranks = len(available.devices)
    if sliceable:
        return layout.with_degrees(tensor=ranks)
    return layout.with_degrees(pipeline=min(ranks, depth))


def controlnet_layout(
    devices: Sequence[str], speeds: Sequence[float] = (), beside: Layout | None = None
) -> Layout:
    """Return a ControlNet's layout, in which every rank has all of its weights.

    It follows the layout of the model that it runs `beside`, unless that one splits the weights.
    """
    if beside and not splits_weights(beside):
        return beside
    return Layout(tuple(devices), tuple(speeds), ulysses=len(devices))


def fold_into_ulysses(layout: Layout, *axes: str) -> Layout:
    """Return the layout in which `ulysses` has taken the ranks of these axes."""
    return layout.with_degrees(**dict.fromkeys(axes, 1), ulysses=layout.size(*axes, "ulysses"))


def adjust_degrees(
    layout: Layout, workload: Workload, colocate_branches: bool, is_unknown_model: bool
) -> tuple[Layout, list[Notice]]:
    """Move ranks off the user's axes that a patch or the model makes useless, with notices.

    With `colocate_branches`, an optimization needs both CFG branches on the same ranks.
    `is_unknown_model` says that nothing describes the model, though the user allows a model spec.
    """
    constraints = workload.constraints
    cfg_splits_batch = workload.batches_branches and not workload.guided
    notices = []

    if constraints.branches and layout.cfg > 1:
        text = (
            f"{constraints.branches} must see each call whole and in its turn, "
            "so ulysses took cfg's ranks."
        )
        notices.append(Notice("patch_rules_out_cfg", text))
        layout = fold_into_ulysses(layout, "cfg")

    batch_axes = ("data", "cfg") if cfg_splits_batch else ("data",)
    if constraints.batch and layout.size(*batch_axes) > 1:
        text = f"{constraints.batch}, so ulysses took the ranks of {' and '.join(batch_axes)}."
        notices.append(Notice("batch_cannot_be_split", text))
        layout = fold_into_ulysses(layout, *batch_axes)

    if colocate_branches and layout.cfg > 1:
        text = (
            "The attention plan lets the negative use the positive's results, "
            "so ulysses took cfg's ranks."
        )
        notices.append(Notice("attention_plan_rules_out_cfg", text))
        return fold_into_ulysses(layout, "cfg"), notices

    branches = workload.at_once
    if cfg_splits_batch:
        branches *= workload.batch // layout.data
    is_cfg_ruled_out = (
        constraints.branches or colocate_branches or (constraints.batch and cfg_splits_batch)
    )
    could_add_cfg = not is_cfg_ruled_out and layout.cfg == 1 and branches > 1 and layout.ulysses > 1
    if is_unknown_model and could_add_cfg and workload.convolutions > _MANY_CONVOLUTIONS:
        text = "No split reaches a UNet's convolutions, so cfg took two of ulysses' ranks."
        notices.append(Notice("convolutions_prefer_cfg", text))
        layout = layout.with_degrees(cfg=2, ulysses=layout.ulysses // 2)
    return layout, notices


def drop_unusable_bands(layout: Layout, spec: ModelSpec | None) -> tuple[Layout, list[Notice]]:
    """Switch PipeFusion off, with a notice, for a model whose tokens can't flow in bands."""
    if layout.bands == 1 or spec is None:
        return layout, []
    if spec.alternating:
        text = "The model rearranges its tokens between blocks, so it ran exactly, without bands."
        return replace(layout, bands=1), [Notice("bands_need_fixed_token_order", text)]
    if spec.has_auxiliary_calls:
        text = "The model keeps keys beside its tokens' own, so it ran exactly, without bands."
        return replace(layout, bands=1), [Notice("bands_cannot_hold_extra_keys", text)]
    return layout, []
