"""Chooses where and in which precision some tiles are upscaled, and reports on that."""

import time
from collections.abc import Generator, Iterator, Sequence

import torch
from spandrel import ImageModelDescriptor
from torch import Tensor

from .....core.base.errors import CannotSend
from .....core.base.notices import Notice
from .....core.base.wording import counted
from .....core.parallel.upscale_tiles import batches_of, estimated_flops, half_agrees
from .....core.session import failures
from ...ranks import pool
from ...report import OWN_PROCESS
from ..optional_ranks import fit_quietly, worthwhile_devices
from .devices import Descriptor, RunBatches, in_this_process, on_ranks, patcher_of
from .settings import FULL, HALF, Settings

FOREIGN_MODEL = Notice(
    "upscale_model_foreign", "This upscale model is another pack's, so it runs as usual."
)


def is_stock(descriptor: object) -> bool:
    """Return whether it is as ComfyUI's loader makes it."""
    return type(descriptor) is ImageModelDescriptor


class Upscaling:
    """The upscaling of one batch of images."""

    def __init__(self, descriptor: Descriptor, settings: Settings, tiles: Sequence[Tensor]) -> None:
        self._descriptor = descriptor
        self._settings = settings
        self._tile_count = len(tiles)
        self._start = time.perf_counter()
        self._notices: list[Notice] = []
        self._rank_failure = ""
        self._half: bool | None = None if settings.precision == HALF else False
        """It is None until a first tile has been compared."""
        if self._half is None and not descriptor.supports_half:
            self._decline_half("upscale_half_unsupported", "this model does not support half")
        self._devices = self._choose_devices(tiles)
        """It is empty if this process does the work."""

    @property
    def has_nothing_to_gain(self) -> bool:
        """Whether it uses neither ranks nor half precision."""
        return not self._devices and self._half is False

    @property
    def device_count(self) -> int:
        return len(self._devices) or 1

    def results(self, tiles: Sequence[Tensor]) -> Generator[Tensor, None, None]:
        """Yield the result of each tile. If the ranks fail, this process does the rest."""
        done = 0
        devices = self._devices
        if devices:
            try:
                with on_ranks(self._descriptor, devices) as run_batches:
                    for result in self._run(run_batches, tiles):
                        done += 1
                        yield result
                return
            except CannotSend as error:
                self._leave_ranks("upscale_cannot_be_sent", str(error))
            except Exception as error:
                self._rank_failure = failures.describe(error)
                reason = f"the ranks could not be used ({self._rank_failure})"
                self._leave_ranks("upscale_ranks_failed", reason)

        with in_this_process(self._descriptor) as run_batches:
            for result in self._run(run_batches, tiles[done:]):
                if self._rank_failure:  # only now is it known that the ranks were to blame
                    pool.POOL.note_failure(devices, self._rank_failure)
                    self._rank_failure = ""
                yield result

    def report(self) -> None:
        precision = HALF if self._half else FULL
        place = f"on {', '.join(self._devices)}" if self._devices else "in one process"
        summary = f"{counted(self._tile_count, 'tile')} {place}, in {precision} precision"
        figures = {
            "devices": list(self._devices),
            "tiles": self._tile_count,
            "precision": precision,
        }
        seconds = time.perf_counter() - self._start
        self._settings.reporter.say(summary, self._notices, figures, seconds)

    def _choose_devices(self, tiles: Sequence[Tensor]) -> Sequence[str]:
        config = self._settings.config
        layout, notices = fit_quietly(config)
        self._notices += notices
        if config.is_fully_automatic and len(layout.devices) > 1:
            pixels = sum(tile.shape[-2:].numel() for tile in tiles)
            flops = estimated_flops(self._descriptor.model, pixels)
            patcher = patcher_of(self._descriptor)
            layout, notices, failure = worthwhile_devices(layout, flops, patcher, torch.float32)
            self._notices += notices
            if failure:
                self._leave_ranks("upscale_ranks_failed_recently", failure)
        devices = layout.devices[: len(tiles)]
        return devices if len(devices) > 1 else ()

    def _run(self, run_batches: RunBatches, tiles: Sequence[Tensor]) -> Iterator[Tensor]:
        if self._half is None and tiles:
            first_tile = tiles[0].clone()
            in_full, in_half = run_batches([(first_tile, False), (first_tile, True)])
            self._half = half_agrees(in_half, in_full)
            if not self._half:
                self._decline_half("upscale_half_differs", "a first tile differed in half")
            yield in_full
            tiles = tiles[1:]
        batches = batches_of(tiles, self.device_count)
        for results in run_batches((batch, bool(self._half)) for batch in batches):
            yield from results.split(1)

    def _decline_half(self, code: str, reason: str) -> None:
        self._half = False
        self._notices.append(Notice(code, f"It ran in full precision, because {reason}."))

    def _leave_ranks(self, code: str, reason: str) -> None:
        self._devices = ()
        self._notices.append(Notice(code, f"The upscale ran in {OWN_PROCESS}, because {reason}."))
