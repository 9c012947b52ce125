"""Keeps ranks that run one program in step, and notices when they are not.

A gather alone would hide that ranks have drifted apart.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..base.errors import ExchangeError, SpecMismatch
from ..base.numerics import float_tensors, l2_norms
from ..base.torch_private import ValueRead, intercept_value_reads
from ..comm.group import Group
from ..patches.foreign import is_foreign_frame

Result = TypeVar("Result")

_MAX_DECIDING_NUMBERS = 64
"""The largest tensor whose value code is taken to read in order to decide something."""
_DRIFT_FACTOR = 10
"""How many times one block's noise is allowed. Unlike cards round differently, and that adds up."""


class Diverged(SpecMismatch):
    """The ranks no longer run the same program on the same numbers. All of them raise it."""


class Checksum(NamedTuple):
    """Two numbers that stand for some tensors. They stay on the device until they are compared."""

    total: Tensor | float
    norm: Tensor | float


class _Marks(NamedTuple):
    """Every rank's checksum."""

    totals: tuple[float, ...]
    norms: tuple[float, ...]


class Agreement:
    """Compares the progress and the numbers of the ranks that work on a block together."""

    def __init__(self, group: Group, noise: float) -> None:
        """`noise` is the relative difference that rounding may cause in one block."""
        self.group = group
        self.noise = noise
        self.is_working_alone = False
        """Whether this rank is at work on a part that only it has."""
        self.value_reads = 0
        """How often foreign code has asked for a tensor's value."""

    @contextmanager
    def working_alone(self) -> Iterator[None]:
        """Mark work in which ranks differ by design, so that nothing in it is split or agreed."""
        was_working_alone = self.is_working_alone
        self.is_working_alone = True
        try:
            yield
        finally:
            self.is_working_alone = was_working_alone

    def checksum(self, values: Any) -> Checksum:
        """Return the checksum of the floating-point tensors in `values` that are on this device."""
        tensors = [tensor for tensor in float_tensors(values) if tensor.device == self.group.device]
        total = sum(
            tensor.sum(-1, dtype=torch.float32).sum(dtype=torch.float64) for tensor in tensors
        )
        norm = sum(l2_norms(tensor, None) for tensor in tensors)
        return Checksum(total, norm)

    def meet(self, place: object, *values: Any) -> None:
        """Raise `Diverged` unless all ranks are at this place, with these values up to rounding.

        This waits for the device.
        """
        totals, norms = self._marks(place, self.checksum(values))
        limit = _DRIFT_FACTOR * self.noise * max(norms)
        only_some_have_nan = len({math.isnan(total) for total in totals}) > 1
        totals_differ = max(totals) - min(totals) > limit
        norms_differ = max(norms) - min(norms) > limit
        if totals_differ or norms_differ or only_some_have_nan:
            raise Diverged("the ranks computed different numbers")

    def all_agree(self, vote: bool) -> bool:
        """Return whether all ranks vote yes. Raises `Diverged` if another rank is not at a vote."""
        marks = self._marks("vote", Checksum(float(vote), 0.0))
        return all(marks.totals)

    def attempt(self, run: Callable[[], Result]) -> Result | None:
        """Return the result of `run`, or None if it fails on any rank.

        `run` must `meet` before each exchange. That is where the others notice that one has failed.
        """
        try:
            result = run()
        except Diverged:
            return None
        except (ExchangeError, torch.OutOfMemoryError):
            raise
        except Exception:
            result = None
        try:
            succeeded_everywhere = self.all_agree(result is not None)
        except Diverged:
            return None
        return result if succeeded_everywhere else None

    def collective_reads(self) -> AbstractContextManager[None]:
        """Return a context in which a patch that reads a tensor's value gets the first rank's.

        All ranks then decide alike, even where their rounding differs.
        """
        return intercept_value_reads(self._read_value)

    def _read_value(self, read: ValueRead, tensor: Tensor, caller: FrameType) -> Any:
        may_decide = (
            not self.is_working_alone
            and type(tensor) is Tensor
            and 0 < tensor.numel() <= _MAX_DECIDING_NUMBERS
            and is_foreign_frame(caller)
        )
        if not may_decide:
            return read(tensor)
        self.value_reads += 1
        self.meet(("read", *tensor.shape, tensor.dtype))
        with self.working_alone():
            by_rank = self.group.stack(tensor.to(self.group.device))
            return read(by_rank[0])

    def _marks(self, place: object, checksum: Checksum) -> _Marks:
        """Exchange checksums, and raise `Diverged` unless all ranks are at this place.

        Every message here has one form, so ranks at different places can still tell each other.
        """
        with self.working_alone():
            message = torch.empty(3, dtype=torch.float64, device=self.group.device)
            message[0] = zlib.crc32(str(place).encode())
            message[1] = checksum.total
            message[2] = checksum.norm
            places, totals, norms = zip(*self.group.stack(message).tolist(), strict=True)
        if len(set(places)) > 1:
            raise Diverged("the ranks took different paths through it")
        return _Marks(totals, norms)
