"""Chooses among bands, tiles and ComfyUI's own process, for each call of a VAE."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from comfy.sd import VAE
from torch import Tensor

from .....core.base.errors import CannotSend, RankError
from .....core.base.notices import Notice
from .....core.comm.layout import Layout
from .....core.parallel.vae_bands import MIN_ROWS
from .....core.policy.planner import VAE_FLOP_PER_PIXEL
from .....core.session import failures
from ...ranks import machine, pool
from ...report import OWN_PROCESS
from ..optional_ranks import fit_quietly, worthwhile_devices
from .band_specs import supports_bands
from .bands import BandedCall, BandTooLarge, decoded_frames
from .settings import Settings
from .tiles import TiledCall, VAECall, tiles_itself

_MIN_PIXELS = 512 * 512
"""With fewer pixels in all frames of a sample, exchanges would cost a GPU more than they save."""
_VAE_METHODS = {"encode", "decode", "encode_tiled", "decode_tiled"}

# The ways to split a call, as notices name them.
_BANDS = "bands"
_TILES = "tiles"


def why_not_splittable(vae: VAE) -> str:
    """Return why no call of this VAE can run on ranks, or an empty string."""
    if type(vae) is not VAE or vars(vae).keys() & _VAE_METHODS:  # a pack has changed it
        model = getattr(vae, "first_stage_model", vae)
        return f"Blockstride can't split this kind ({type(model).__name__})"
    vae.throw_exception_if_invalid()
    is_audio = vae.latent_dim == 1 or vae.output_channels == 2
    return "it makes no pictures" if is_audio else ""


class _Outcome(NamedTuple):
    """The result of a call, and what to report of it."""

    result: Tensor
    summary: str
    devices: Sequence[str] = ()
    tile_count: int = 0


class Dispatch:
    """One call of `encode` or `decode`.

    `source` is a latent, or pixels as `[frames or batch, height, width, channels]`. `run_whole` and
    `run_tiled` make the stock call on it. A caller that asked for tiles gives no `run_whole`.
    """

    def __init__(
        self,
        vae: VAE,
        method: str,
        source: Tensor,
        settings: Settings,
        run_whole: VAECall | None,
        run_tiled: VAECall,
    ) -> None:
        self._vae = vae
        self._method = method
        self._source = source
        self._settings = settings
        self._run_whole = run_whole
        self._run_tiled = run_tiled
        self._mode = settings.mode if run_whole else "tiled"
        self._notices: list[Notice] = []

    def run(self) -> Tensor:
        """Make the call on ranks if that pays and works, and otherwise as the stock node does."""
        start = time.perf_counter()
        config = self._settings.config
        layout, self._notices = fit_quietly(config)
        has_one_device = len(layout.devices) < 2
        if (
            config.is_fully_automatic
            and len(layout.devices) > 1
            and not why_not_splittable(self._vae)
        ):
            layout = self._worthwhile_layout(layout)

        outcome = None
        failure = ""
        if len(layout.devices) > 1:
            try:
                outcome = self._run_on_ranks(layout)
            except CannotSend as error:
                self._note_fallback("vae_cannot_be_sent", str(error))
            except Exception as error:
                # If the fault is the VAE's or the input's, the stock call raises it again.
                failure = failures.describe(error)
                self._note_fallback("vae_ranks_failed", f"the ranks could not be used ({failure})")
        if outcome is None:
            outcome = _Outcome(self._run_here(), self._usual_summary(has_one_device))
        if failure:  # only now is it known that the ranks were to blame
            pool.POOL.note_failure(layout.devices, failure)

        figures = {
            "call": self._method,
            "devices": list(outcome.devices),
            "tiles": outcome.tile_count,
        }
        seconds = time.perf_counter() - start
        self._settings.reporter.say(outcome.summary, self._notices, figures, seconds)
        return outcome.result

    def _usual_summary(self, has_one_device: bool) -> str:
        """Return the summary of a call in this process. Any notice gives the reason itself."""
        if self._notices:
            return "one process"
        why = "it has no other GPU" if has_one_device else "other GPUs would not be faster"
        return f"{self._method}d as usual, since {why}"

    def _note_fallback(self, code: str, reason: str) -> None:
        self._notices.append(Notice(code, f"The VAE ran in {OWN_PROCESS}, because {reason}."))

    def _run_here(self) -> Tensor:
        if self._run_whole and self._mode != "tiled":
            return self._run_whole(self._vae)
        return self._run_tiled(self._vae)

    def _worthwhile_layout(self, layout: Layout) -> Layout:
        """Return the layout with only the devices that are worth a rank, without starting any."""
        vae = self._vae
        sample_count = 1 if self._encodes_video() else len(self._source)
        flops = sample_count * self._pixels_per_sample() * VAE_FLOP_PER_PIXEL
        worthwhile = worthwhile_devices(layout, flops, vae.patcher, vae.vae_dtype)
        self._notices.extend(worthwhile.notices)
        if worthwhile.recent_failure:
            self._note_fallback("vae_ranks_failed_recently", worthwhile.recent_failure)
        return worthwhile.layout

    def _run_on_ranks(self, layout: Layout) -> _Outcome | None:
        """Try each way of splitting in turn. Return None if all of them lacked memory."""
        ways = self._ways_to_try(layout)
        successors = [*ways[1:], OWN_PROCESS]
        for way, successor in zip(ways, successors, strict=True):
            try:
                return self._run_in_bands(layout) if way == _BANDS else self._run_in_tiles(layout)
            except BandTooLarge as error:
                text = f"{error}, so {successor} took over."
                self._notices.append(Notice("vae_band_too_large", text))
            except RankError as error:
                if error.kind != "OutOfMemoryError" and "out of memory" not in str(error):
                    raise
                text = f"A rank ran out of memory, so {successor} took over."
                self._notices.append(Notice("vae_rank_out_of_memory", text))
        return None

    def _ways_to_try(self, layout: Layout) -> list[str]:
        """Return the ways to split the call, in order, or raise `CannotSend`.

        Tiles change the picture, so `auto` takes them only for lack of memory.
        """
        vae = self._vae
        reason = why_not_splittable(vae)
        if reason:
            raise CannotSend(reason)
        if self._mode == "tiled" or tiles_itself(vae):
            return [_TILES]

        insists_on_bands = self._mode == "exact" and not self._settings.config.is_fully_automatic
        pixels = self._pixels_per_sample()
        if pixels < _MIN_PIXELS and not insists_on_bands:
            raise CannotSend(f"{pixels} pixels are too few to gain from ranks")
        if supports_bands(vae.first_stage_model, self._method):
            return [_BANDS, _TILES] if self._mode == "auto" else [_BANDS]

        model_name = type(vae.first_stage_model).__name__
        reason = f"Blockstride can't split this kind ({model_name}) exactly"
        if self._mode == "exact" or self._fits_on_first_device(layout):
            raise CannotSend(reason)
        text = f"{reason}, and it would not fit on one device, so tiles took over."
        self._notices.append(Notice("vae_kind_needs_tiles", text))
        return [_TILES]

    def _encodes_video(self) -> bool:
        """Return whether the source's first axis is the frames of one sample, and not a batch."""
        return bool(self._method == "encode" and self._vae.latent_dim == 3)

    def _fits_on_first_device(self, layout: Layout) -> bool:
        """Return whether one whole sample fits there, by ComfyUI's estimate."""
        vae = self._vae
        shape = self._source.shape
        if self._method == "encode":
            height, width, channels = shape[-3:]
            frames = shape[:1] if self._encodes_video() else ()
            shape = torch.Size([1, channels, *frames, height, width])
        estimate = getattr(vae, f"memory_used_{self._method}")
        needed = estimate(shape, vae.vae_dtype) + vae.patcher.model_size()
        return bool(needed <= machine.usable_memory(layout.devices[:1])[0])

    def _pixels_per_sample(self) -> int:
        """Return the pixels in all frames of one sample."""
        shape = self._source.shape
        if self._method == "encode":
            frame_count = shape[-4] if self._encodes_video() else 1
            return frame_count * shape[-3:-1].numel()
        frame_area = shape[-2:].numel() * self._vae.spacial_compression_decode() ** 2
        return int(decoded_frames(self._vae, self._source) * frame_area)

    def _run_in_bands(self, layout: Layout) -> _Outcome:
        call = BandedCall(self._vae, layout)
        run = call.encode if self._method == "encode" else call.decode
        result = run(self._source)
        devices = call.devices
        if len(devices) < len(layout.devices):
            text = f"Each band needs {MIN_ROWS} of the latent's rows, so some ranks idled."
            self._notices.append(Notice("vae_too_few_rows", text))
        transport = pool.POOL.transport(devices)
        summary = f"{len(devices)} exact bands on {', '.join(devices)} over {transport}"
        return _Outcome(result, summary, devices)

    def _run_in_tiles(self, layout: Layout) -> _Outcome:
        call = TiledCall(self._vae, self._method, self._source, self._run_tiled)
        tiled = call.run(layout.devices)
        summary = f"{tiled.tile_count} tiles on {', '.join(tiled.devices)}"
        return _Outcome(tiled.output, summary, tiled.devices, tiled.tile_count)
