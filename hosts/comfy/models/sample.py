"""What the planner times of one of ComfyUI's models: its largest layer, and its attention."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules import attention
from torch import Tensor, nn

from ....core.attention.kernel import Kernel
from ....core.patches import foreign
from ....core.workers.survey import Sample
from .backends import OVERRIDE, TORCHS, Choice, unwrapped
from .weights import is_handle


def _bare(layer: nn.Module) -> nn.Module:
    """On the same weights, without hooks, patches or what loading has left on it."""
    own = vars(twin := copy.copy(layer))
    for name in [name for name in own if is_handle(name) or name == "forward"]:
        del own[name]
    own |= {name: {} for name in foreign.HOOKS} | {"weight_function": [], "bias_function": []}
    own["comfy_cast_weights"] = True
    return twin


def _kernel(override: Any, device: torch.device) -> Kernel:
    stock, theirs = unwrapped({OVERRIDE: override}, attention.optimized_attention, device, None)
    function = partial(theirs, stock) if theirs else stock

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Any:
        return function(
            q.flatten(2), k.flatten(2), v.flatten(2), q.shape[2], transformer_options={}
        )

    return Kernel(attend, getattr(stock, "__name__", "") in TORCHS, needs_order=bool(theirs))


def sample_of(plain: Sample, options: Mapping[str, Any], choice: Choice | None) -> Sample:
    """Of other packs' overrides, only a known kernel is timed."""
    theirs = choice.theirs if choice else options.get(OVERRIDE)
    theirs = theirs if theirs and foreign.is_trusted(theirs) else None
    override = Choice(choice.name, choice.function, theirs) if choice else theirs
    name = (
        foreign.name_of(theirs)
        if theirs
        else choice.name
        if choice
        else attention.optimized_attention.__name__
    )
    return plain._replace(
        layer=plain.layer and _bare(plain.layer),
        kernel=partial(_kernel, override),
        kernel_name=name,
    )
