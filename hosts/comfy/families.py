"""The models whose blocks we know."""

from typing import Any

import torch
from comfy.ldm.flux.model import Flux
from comfy.ldm.wan.model import VaceWanModel, WanModel
from torch import Tensor, nn

from ...core.blocks.family import Family, Stage, along, ranges
from ...core.parallel.rows import Rows

FLUX = Family(
    "Flux",
    tokens=("txt", "img"),
    stages=(
        Stage(
            "double_blocks",
            streams={"img": ("img",), "txt": ("txt",)},
            returns=("img", "txt"),
            per_token={"pe": along(2), "modulation_dims_img": ranges("img"), "modulation_dims_txt": ranges("txt")},
        ),
        Stage(
            "single_blocks",
            streams={"x": ("txt", "img")},
            returns=("x",),
            per_token={"pe": along(2), "modulation_dims": ranges("txt", "img")},
        ),
    ),
    head="final_layer",
)


def _by_frame(modulation: Tensor, rows: Rows) -> Any:
    """Wan's modulation is `[batch, frames, 6, width]` when frames have timesteps of their own."""
    if modulation.ndim < 4 or modulation.shape[1] == 1:
        return modulation
    tokens = rows.take(torch.arange(rows.total, device=modulation.device), 0)
    return modulation[:, tokens // -(-rows.total // modulation.shape[1])]


_WAN_ARGUMENTS = {"freqs": along(1), "e": _by_frame}
_WAN_BLOCKS = Stage("blocks", {"x": ("video",)}, ("x",), _WAN_ARGUMENTS, "self_attn")
_VACE_BLOCKS = Stage(
    "vace_blocks", {"c": ("video",)}, ("skip", "c"), _WAN_ARGUMENTS | {"x": along(1)}, "self_attn", side=True
)

# A subclass may do anything between its blocks, so only these very classes count.
_FAMILIES: dict[type, Family] = {
    Flux: FLUX,
    WanModel: Family("Wan", ("video",), (_WAN_BLOCKS,), "head"),
    VaceWanModel: Family("Wan VACE", ("video",), (_WAN_BLOCKS, _VACE_BLOCKS), "head"),
}


def family_of(model: nn.Module) -> Family | None:
    return _FAMILIES.get(type(model))


def unknown(model: nn.Module) -> str:
    """The notice for a model that has no family."""
    name = type(model).__name__
    what = "is a UNet, not a transformer" if name == "UNetModel" else f"({name}) is not one that Blockstride knows"
    return f"This model {what}, so it ran as it would without this node."
