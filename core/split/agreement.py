"""Keeps ranks that run one program in step, and notices when they are not. A gather would hide that."""

import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ..base.errors import ExchangeError, SpecMismatch
from ..base.numerics import (
    _sizes,
    numbers,
)
from ..comm.group import Group
from ..patches.foreign import is_calling

_READS = "item", "tolist", "__bool__", "__float__", "__int__"
_FEW = 64  # numbers in a tensor that code may decide by


class Diverged(SpecMismatch):
    """The ranks no longer run the same program on the same numbers. All of them raise it."""


class Agreement:
    """Of the ranks that work on a block together."""

    def __init__(self, group: Group, noise: float) -> None:
        self.group, self.noise = group, noise
        self.alone = False
        """Whether this rank is at work on a part that is its own."""
        self.reads = 0
        """How often code has asked for a tensor's value."""

    @contextmanager
    def apart(self) -> Iterator[None]:
        before, self.alone = self.alone, True
        try:
            yield
        finally:
            self.alone = before

    def _marks(self, place: Any, total: Any, size: Any) -> list[tuple[float, ...]]:
        """Every message here has one form, so ranks that are at different places can still tell each other."""
        with self.apart():
            own = torch.empty(3, dtype=torch.float64, device=self.group.device)
            own[0], own[1], own[2] = zlib.crc32(str(place).encode()), total, size
            places, *rest = zip(*self.group.stack(own).tolist(), strict=True)
        if len(set(places)) > 1:
            raise Diverged("the ranks took different paths through it")
        return rest

    def sums(self, values: Any) -> tuple[Any, Any]:
        """Their total and their size."""
        tensors = [one for one in numbers(values) if one.device == self.group.device]
        total = sum(one.sum(-1, dtype=torch.float32).sum(dtype=torch.float64) for one in tensors)
        return total, sum(_sizes(one, None) for one in tensors)

    def meet(self, place: Any, *values: Any) -> None:
        """Raises `Diverged` unless all are at this place with these values. It waits for the device."""
        sums, sizes = self._marks(place, *self.sums(values))
        # Unlike cards round differently, and that adds up over the blocks.
        limit, finite = 10 * self.noise * max(sizes), {one == one for one in sums}
        if max(sums) - min(sums) > limit or max(sizes) - min(sizes) > limit or len(finite) > 1:
            raise Diverged("the ranks computed different numbers")

    def all(self, holds: bool) -> bool:
        """Raises `Diverged` if another rank is at no such vote."""
        return all(self._marks("vote", float(holds), 0.0)[0])

    def attempt(self, run: Callable[[], Any]) -> Any:
        """None if it fails on any rank. It must `meet` before each exchange, where the others then notice."""
        try:
            result = run()
        except Diverged:
            return None
        except (ExchangeError, torch.OutOfMemoryError):
            raise
        except Exception:
            result = None
        with suppress(Diverged):
            return result if self.all(result is not None) else None
        return None

    @contextmanager
    def deciding_alike(self) -> Iterator[None]:
        """A patch's decision by a tensor's value takes the first rank's."""

        def agreed(stock: Callable[..., Any]) -> Callable[..., Any]:
            def read(x: Tensor) -> Any:
                if (
                    self.alone
                    or type(x) is not Tensor
                    or not 0 < x.numel() <= _FEW
                    or not is_calling(sys._getframe(1))
                ):
                    return stock(x)
                self.reads += 1
                self.meet(("read", *x.shape, x.dtype))
                with self.apart():
                    return stock(self.group.stack(x.to(self.group.device))[0])

            return read

        with ExitStack() as stack:
            for name in _READS:
                own = vars(Tensor).get(name)
                stack.callback(setattr, Tensor, name, own) if own else stack.callback(
                    delattr, Tensor, name
                )
                setattr(Tensor, name, agreed(getattr(Tensor, name)))
            yield
