"""What a run needs of whatever makes its model calls."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ..base.model_call import ModelCall
from .host import HostCall
from .optimization import Optimization


class Executor(Protocol):
    """Makes model calls: `LocalExecutor` in this process, and `DistributedExecutor` on ranks."""

    kernel_speeds: dict[str, str]
    """The timings of attention kernels that the runners knew or have measured."""

    def execute(
        self,
        calls: Sequence[HostCall],
        model_calls: Sequence[ModelCall | None],
        optimizations: Mapping[str, Optimization],
    ) -> list[Any]:
        """Make the calls inside the optimizations' runners, and return the output of each.

        `model_calls` has each call as the run has numbered it, or None for a call that the
        optimizations are to stay out of.
        """

    def stats_of(self, name: str) -> list[Any]:
        """Return the latest stats of an optimization's runner, from each process that used it."""

    def end(self) -> None:
        """Free the runners and their tensors. The stats stay."""
