"""Collectives among some ranks: NCCL between distinct CUDA cards, and otherwise gloo through host memory.

Groups stand alone, with no default process group, so any ranks of a pool can form one and the pool can grow.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

_PATIENCE = timedelta(hours=1)  # the host notices a lost rank; a slow one must not trip this


class ExchangeError(RuntimeError):
    """A collective failed, usually because another rank did."""


def transport(devices: Sequence[str]) -> str:
    distinct_cards = len(set(devices)) == len(devices) and all(device.startswith("cuda") for device in devices)
    return "NCCL" if distinct_cards and dist.is_nccl_available() else "gloo"


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ExchangeError(str(error)) from error


def _pinned(like: Tensor) -> Tensor:
    return torch.empty_like(like, device="cpu", pin_memory=True)


class Group:
    def __init__(self, meeting_file: str, members: Mapping[int, str], number: int) -> None:
        """`members` gives each one's number in the pool and its device."""
        numbers, devices = list(members), list(members.values())
        rank, c10d = numbers.index(number), cast(Any, dist)
        self.rank, self.size, self.device = rank, len(devices), torch.device(devices[rank])
        nccl = self._nccl = transport(devices) == "NCCL"
        kind = c10d.ProcessGroupNCCL if nccl else c10d.ProcessGroupGloo
        options = kind.Options() if nccl else kind._Options()
        options._timeout = _PATIENCE
        with _talking():
            store = c10d.PrefixStore(str(numbers), c10d.FileStore(meeting_file, -1))
            if nccl:
                options.global_ranks_in_group, options.group_name = numbers, str(numbers)
            else:
                options._devices = [kind.create_device(hostname="127.0.0.1")]
            self._backend = kind(store, rank, self.size, options)
        heard = self.stack(torch.tensor(rank, device=self.device)).tolist()
        if heard != list(range(self.size)):
            raise ExchangeError(f"the self-test of {transport(devices)} gave {heard}")

    def exchange(self, sent: Tensor, sizes: Sequence[int], expected: Sequence[int]) -> Callable[[], Tensor]:
        """Starts an all-to-all of a flat tensor, and returns the function that waits for the result.

        Rank `i` gets the next `sizes[i]` elements and gives `expected[i]`. They travel as bytes, so any dtype works.
        """
        received, width = sent.new_empty(sum(expected)), sent.element_size()
        source, target = sent.view(torch.uint8), received.view(torch.uint8)
        sizes, expected = [count * width for count in sizes], [count * width for count in expected]
        landings: list[tuple[Tensor, Tensor]]
        with _talking():
            if self._nccl:
                works, landings = (
                    [self._backend.alltoall_base(target, source, expected, sizes, dist.AllToAllOptions())],
                    [],
                )
            else:
                works, landings = self._by_pairs(source.split(sizes), target.split(expected))

        def wait() -> Tensor:
            with _talking():
                for work in works:
                    work.wait()  # under NCCL only the stream waits
            for place, landed in landings:
                place.copy_(landed, non_blocking=True)
            return received

        return wait

    def _by_pairs(self, parcels: Sequence[Tensor], places: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
        """gloo needs host memory, so the parcel that a rank keeps for itself does not go through it."""
        works, landings, on_card = [], [], self.device.type != "cpu"
        peers = [peer for peer in range(self.size) if peer != self.rank]
        for peer in (peer for peer in peers if len(places[peer])):
            if on_card:
                landings.append((places[peer], _pinned(places[peer])))
            works.append(self._backend.recv([landings[-1][1] if on_card else places[peer]], peer, 0))
        for peer in (peer for peer in peers if len(parcels[peer])):
            parcel = _pinned(parcels[peer]).copy_(parcels[peer]) if on_card else parcels[peer]
            works.append(self._backend.send([parcel], peer, 0))
        places[self.rank].copy_(parcels[self.rank])
        return works, landings

    def gather(self, own: Tensor, counts: Sequence[int], axis: int = 0) -> Tensor:
        """Every rank's tensor, joined on an axis where rank `i` has `counts[i]` entries."""
        own = own.movedim(axis, 0)
        row = own.shape[1:]
        copies = own.expand(self.size, *own.shape).contiguous().view(-1)
        joined = self.exchange(copies, [own.numel()] * self.size, [count * row.numel() for count in counts])()
        return joined.view(sum(counts), *row).movedim(0, axis)

    def stack(self, own: Tensor) -> Tensor:
        """Every rank's tensor of one shape, along a new first axis."""
        return self.gather(own[None], [1] * self.size)

    def sum(self, own: Tensor) -> Tensor:
        """The sum of a small tensor, added in one order so that every rank gets the same bits."""
        return self.stack(own).sum(0)
