"""Routes a block's self-attention through Ulysses, by ComfyUI's attention override."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ...core.attention.ulysses import ulysses
from ...core.blocks.seam import Call, Outputs, Run, wrapped
from ...core.parallel.group import Group
from ...core.parallel.rows import Rows

OVERRIDE = "optimized_attention_override"


def exchanging(group: Group, call: Call, run: Run) -> Outputs:
    """The layer inside `Sharding`."""
    options = call.args["transformer_options"]
    override = _Override(Rows(call.totals, group.size, group.rank), group, options)
    ours = {**options, OVERRIDE: override}
    if "img_slice" in options:
        ours["img_slice"] = [override.rows.position(row) for row in options["img_slice"]]

    def with_ours(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **{**kwargs, "transformer_options": ours})

    if call.stage.attention is None:
        outputs = run(call.with_args(transformer_options=ours))
    else:
        with wrapped(call.block.get_submodule(call.stage.attention), with_ours):
            outputs = run(call)
    if not override.called:
        raise RuntimeError(
            f"{type(call.block).__name__} did not use ComfyUI's attention override, so its tokens can't be split. "
            "Update Blockstride, or use cfg in place of ulysses"
        )
    return outputs


class _Override:
    """Whatever attends in a plain run, another pack's override included, gets whole sequences of fewer heads."""

    def __init__(self, rows: Rows, group: Group, options: dict[str, Any]) -> None:
        self.rows, self._group, self._options = rows, group, options
        self.called = False

    def __call__(self, stock: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, heads: int, **kw: Any) -> Tensor:
        self.called = True
        theirs, mask = self._options.get(OVERRIDE), kw.get("mask")
        attention = partial(theirs, stock) if theirs else stock
        heads_first, heads_first_out = kw.get("skip_reshape", False), kw.get("skip_output_reshape", False)
        kw["transformer_options"] = self._options

        def ours(tensor: Tensor, heads: int, heads_first: bool) -> Tensor:
            return tensor.transpose(1, 2) if heads_first else tensor.unflatten(2, (heads, -1))

        def hosts(tensor: Tensor, heads_first: bool) -> Tensor:
            return tensor.transpose(1, 2) if heads_first else tensor.flatten(2)

        def attend(q: Tensor, k: Tensor, v: Tensor, own: slice) -> Tensor:
            if mask is not None and mask.ndim == 4 and mask.shape[1] > 1:
                kw["mask"] = mask[:, own]
            count = q.shape[2]
            return ours(attention(*(hosts(t, heads_first) for t in (q, k, v)), count, **kw), count, heads_first_out)

        q, k, v = (ours(tensor, heads, heads_first) for tensor in (q, k, v))
        ordered = mask is not None or theirs is not None
        return hosts(ulysses(q, k, v, attend, self.rows, self._group, ordered), heads_first_out)
