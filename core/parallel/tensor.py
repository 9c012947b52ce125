"""Runs tensor parallelism: the collectives that make up for the slices which a rank lacks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.shards import Span, cut, paste
from ..comm.group import Group
from .tensor_slices import LayerCut, TensorSlices

if TYPE_CHECKING:
    from ..comm.mesh import Mesh


class _Size(NamedTuple):
    """The two values of an attribute that counts heads or widths."""

    local: int
    whole: int


class TensorParallelHooks:
    """The forward hooks of a model whose weights have been cut. They stay on it for good."""

    group: Group
    """The ranks that hold the slices. It is set for each call."""
    mesh: "Mesh | None" = None

    def __init__(self, model: nn.Module, slices: TensorSlices) -> None:
        self._cuts = {
            model.get_submodule(path): layer_cut for path, layer_cut in slices.cuts.items()
        }
        self.widths = {
            layer: layer_cut.width for layer, layer_cut in self._cuts.items() if layer_cut.counts
        }
        """The whole width of each layer whose outputs are gathered."""
        self._is_whole = False
        self._sizes: dict[nn.Module, dict[str, _Size]] = {}
        for path, local_size in slices.sizes.items():
            module_path, _, name = path.rpartition(".")
            module_sizes = self._sizes.setdefault(model.get_submodule(module_path), {})
            module_sizes[name] = _Size(local_size, slices.whole_sizes[path])

        for layer, layer_cut in self._cuts.items():
            if layer_cut.then:
                layer.register_forward_hook(partial(self._complete_output, layer_cut))
        for path, heads in slices.heads.items():
            hook = partial(self._take_local_heads, heads.span, heads.units, heads.per_head)
            model.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True)
        for path, span in slices.tables.items():
            model.get_submodule(path).register_forward_hook(partial(self._take_local_columns, span))

    @contextmanager
    def whole(self, block: nn.Module) -> Iterator[None]:
        """Make each layer of a block take and give its whole width.

        The block's code then can't tell that its weights have been cut.
        """
        with ExitStack() as stack:
            for layer in block.modules():
                layer_cut = self._cuts.get(layer)
                if layer_cut is None:
                    continue
                if not layer_cut.then:
                    hook = partial(self._complete_output, layer_cut)
                    stack.enter_context(layer.register_forward_hook(hook, prepend=True))
                elif layer_cut.then != "gather":
                    pre_hook = partial(self._take_local_input, layer_cut)
                    stack.enter_context(layer.register_forward_pre_hook(pre_hook))
            self._set_sizes(block, is_whole=True)
            stack.callback(self._set_sizes, block, is_whole=False)
            yield

    def _set_sizes(self, block: nn.Module, is_whole: bool) -> None:
        self._is_whole = is_whole
        for module in block.modules():
            for name, size in self._sizes.get(module, {}).items():
                vars(module)[name] = size.whole if is_whole else size.local

    def _take_local_input(
        self, layer_cut: LayerCut, layer: nn.Module, args: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        return (cut(args[0], -1, layer_cut.pieces).contiguous(), *args[1:])

    def _complete_output(
        self, layer_cut: LayerCut, layer: nn.Module, args: tuple[Any, ...], output: Tensor
    ) -> Tensor:
        """Run the collective that follows a cut layer."""
        if self.mesh and self.mesh.meet and layer_cut.then:
            self.mesh.meet((layer_cut.then, layer_cut.width))
        if layer_cut.then == "add":
            return self.group.add(output.contiguous())
        if layer_cut.then == "gather":
            return self.group.gather(output, layer_cut.counts, -1).contiguous()
        if layer_cut.then == "norm":
            output = self._correct_rms_norm(layer, args[0], output, layer_cut.width)
        if not self._is_whole:
            return output
        whole_output = output.new_zeros(*output.shape[:-1], layer_cut.width)
        paste(whole_output, output, -1, layer_cut.pieces)
        return self.group.add(whole_output)

    def _correct_rms_norm(self, norm: Any, x: Tensor, output: Tensor, width: int) -> Tensor:
        """Rescale a norm's output from the RMS of this rank's channels to that of all `width`."""
        eps = torch.finfo(x.dtype).eps if norm.eps is None else norm.eps
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square()
        local_mean_square = squares / x.shape[-1] + eps  # before `add`, which may work in place
        whole_mean_square = self.group.add(squares) / width + eps
        return output.mul_((local_mean_square / whole_mean_square).sqrt())

    def _take_local_columns(
        self, span: Span, table: nn.Module, args: tuple[Any, ...], output: Tensor
    ) -> Tensor:
        if self._is_whole:
            return output
        return output[..., slice(*span)]

    def _take_local_heads(
        self,
        span: Span,
        units: int,
        per_head: Mapping[str, Callable[..., Any]],
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Cut those keyword arguments of a module that have an entry for each head."""
        if self._is_whole:
            return args, kwargs
        start, stop = span

        def take(value: Tensor, axis: int) -> Tensor:
            unit_width = value.shape[axis] // units
            return value.narrow(axis, unit_width * start, unit_width * (stop - start)).contiguous()

        local_kwargs = {
            name: select(kwargs[name], take)
            for name, select in per_head.items()
            if kwargs.get(name)
        }
        return args, kwargs | local_kwargs
