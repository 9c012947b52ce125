"""Chooses among bands, tiles and ComfyUI's own process, for each call of a VAE."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from comfy.sd import VAE
from torch import Tensor

from nodes import VAEDecodeTiled, VAEEncodeTiled

from .....core.base.errors import CannotSend, RankError
from .....core.comm.layout import Layout
from .....core.parallel.vae_bands import MIN_ROWS
from .....core.policy.planner import only_on, usable_devices, vae_pays
from .....core.session import failures
from ...ranks import machine, pool
from .bands import InBands, TooLarge, kind_of
from .settings import Settings
from .tiles import in_tiles, tiles_itself

SMALLEST_PIXELS = 512 * 512
"""In all frames of a sample. Below that, exchanges would cost a GPU more than they save."""
_CALLS = {"encode", "decode", "encode_tiled", "decode_tiled"}
Run = Callable[[VAE], Tensor]


class ParallelVAE(VAE):  # type: ignore[misc]
    """Shares all that it has with the user's VAE."""

    blockstride: Settings

    def decode(self, samples_in: Tensor, vae_options: Any = None) -> Any:
        return decode(self, samples_in, self.blockstride, vae_options)

    def encode(self, pixel_samples: Tensor) -> Any:
        def tiled(vae: VAE) -> Any:
            return VAEEncodeTiled().encode(vae, pixel_samples, *self.blockstride.tiles)[0][
                "samples"
            ]

        return _spread(
            self,
            "encode",
            pixel_samples,
            self.blockstride,
            lambda vae: vae.encode(pixel_samples),
            tiled,
        )

    def decode_tiled(self, samples: Tensor, *args: Any, **kwargs: Any) -> Any:
        tiled = lambda vae: vae.decode_tiled(samples, *args, **kwargs)  # noqa: E731
        return _spread(self, "decode", samples, self.blockstride, None, tiled)

    def encode_tiled(self, pixel_samples: Tensor, *args: Any, **kwargs: Any) -> Any:
        tiled = lambda vae: vae.encode_tiled(pixel_samples, *args, **kwargs)  # noqa: E731
        return _spread(self, "encode", pixel_samples, self.blockstride, None, tiled)

    def __copy__(self) -> Any:
        return _as(ParallelVAE, vars(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A patch may take its VAE to a rank, where it is an ordinary one."""
        return object.__new__, (VAE,), vars(_plain(self))


def _as(kind: Any, attributes: Mapping[str, Any]) -> Any:
    vae = object.__new__(kind)
    vars(vae).update(attributes)
    return vae


def _plain(vae: Any) -> Any:
    if not isinstance(vae, ParallelVAE):
        return vae
    return _as(VAE, {name: value for name, value in vars(vae).items() if name != "blockstride"})


def on_ranks(vae: Any, settings: Settings) -> Any:
    if why := _why_not(_plain(vae)):
        settings.reporter.stayed(f"The VAE stays in ComfyUI's own process, because {why}.")
        return vae
    if (
        not settings.config.leaves_all_open
    ):  # otherwise only a call can show that ranks are worth starting
        pool.start_early(settings.config)
    return _as(ParallelVAE, vars(vae) | {"blockstride": settings})


def decode(vae: Any, latent: Tensor, settings: Settings, options: Any = None) -> Any:
    """What `vae.decode(latent)` returns."""
    if options:
        settings.reporter.stayed("A decode with options runs in ComfyUI's own process.")
        return _plain(vae).decode(latent, options)
    latent = (
        latent[:, :, 0] if getattr(vae, "latent_dim", None) == 2 and latent.ndim == 5 else latent
    )

    def tiled(vae: VAE) -> Any:
        (images,) = VAEDecodeTiled().decode(vae, {"samples": latent}, *settings.tiles)
        return images.unflatten(0, (len(latent), -1)) if latent.ndim == 5 else images

    return _spread(vae, "decode", latent, settings, lambda vae: vae.decode(latent), tiled)


def _why_not(vae: Any) -> str:
    if type(vae) is not VAE or vars(vae).keys() & _CALLS:
        return f"Blockstride can't split this kind ({type(getattr(vae, 'first_stage_model', vae)).__name__})"
    vae.throw_exception_if_invalid()
    return "it makes no pictures" if vae.latent_dim == 1 or vae.output_channels == 2 else ""


class _Outcome(NamedTuple):
    result: Tensor
    line: str = "one process"
    devices: Sequence[str] = ()
    tiles: int = 0


def _spread(
    vae: Any, method: str, source: Tensor, settings: Settings, whole: Run | None, tiled: Run
) -> Tensor:
    """Encode or decode on ranks if that pays and works, and otherwise as the stock node does.

    A caller that asked for tiles gives no `whole`.
    """
    start = time.perf_counter()
    vae = _plain(vae)
    mode = settings.mode if whole else "tiled"
    layout, notices = pool.fit(settings.config)
    if settings.config.leaves_all_open and len(layout.devices) > 1 and not _why_not(vae):
        layout = _worthwhile(vae, method, source, layout, notices)
    outcome = None
    failure = ""
    if len(layout.devices) > 1:
        try:
            outcome = _on_ranks(
                vae, method, source, replace(settings, mode=mode), layout, tiled, notices
            )
        except CannotSend as error:
            notices.append(f"The VAE ran in ComfyUI's own process, because {error}.")
        except (
            Exception
        ) as error:  # if the fault is the VAE's or the input's, the stock call raises it again
            failure = failures.describe(error)
            notices.append(
                f"The VAE ran in ComfyUI's own process, because the ranks could not be used ({failure})."
            )
    if outcome is None:
        outcome = _Outcome(whole(vae) if whole and mode != "tiled" else tiled(vae))
    if failure:
        pool.POOL.note_failure(layout.devices, failure)
    figures = {"call": method, "devices": list(outcome.devices), "tiles": outcome.tiles}
    settings.reporter.say(outcome.line, notices, figures, time.perf_counter() - start)
    return outcome.result


def _worthwhile(
    vae: VAE, method: str, source: Tensor, layout: Layout, notices: list[str]
) -> Layout:
    """Return the layout with only the devices that are worth a rank for this call. Nothing is started for that."""
    able = [device for device in layout.devices if machine.has_dtype(device, vae.vae_dtype)]
    samples = 1 if method == "encode" and vae.latent_dim == 3 else len(source)
    pixels = samples * _pixels(vae, method, source)
    if len(able) < 2 or not vae_pays(pixels, vae.patcher.model_size(), able, vae.vae_dtype):
        return only_on(layout, ())
    if cause := pool.POOL.recent_failure(able):
        notices.append(
            f"The VAE ran in ComfyUI's own process, because the ranks failed a few minutes ago ({cause})."
        )
        return only_on(layout, ())
    layout, left_out = usable_devices(
        only_on(layout, able), math.inf, pool.POOL, vae.device, machine.available_memory
    )
    notices += left_out
    return layout


def _on_ranks(
    vae: VAE,
    method: str,
    source: Tensor,
    settings: Settings,
    layout: Layout,
    tiled: Run,
    notices: list[str],
) -> _Outcome | None:
    """Try each way in turn. Return None if all of them lacked memory."""
    ways = _ways(vae, method, source, settings, layout, notices)
    for way, successor in zip(ways, [*ways[1:], "ComfyUI's own process"], strict=True):
        try:
            if way == "bands":
                return _bands(vae, method, source, layout, notices)
            return _tiles(vae, method, source, layout, tiled)
        except TooLarge as error:
            notices.append(f"{error}, so {successor} took over.")
        except RankError as error:
            if not (error.kind == "OutOfMemoryError" or "out of memory" in str(error)):
                raise
            notices.append(f"A rank ran out of memory, so {successor} took over.")
    return None


def _ways(
    vae: VAE, method: str, source: Tensor, settings: Settings, layout: Layout, notices: list[str]
) -> list[str]:
    """Return the ways to try, in order. Tiles change the picture, so `auto` takes them only for lack of memory."""
    if why := _why_not(vae):
        raise CannotSend(why)
    if settings.mode == "tiled" or tiles_itself(vae):
        return ["tiles"]
    is_insisted_on = settings.mode == "exact" and not settings.config.leaves_all_open
    if (pixels := _pixels(vae, method, source)) < SMALLEST_PIXELS and not is_insisted_on:
        raise CannotSend(f"{pixels} pixels are too few to gain from ranks")
    if kind_of(vae.first_stage_model, method):
        return ["bands", "tiles"] if settings.mode == "auto" else ["bands"]
    unknown = f"Blockstride can't split this kind ({type(vae.first_stage_model).__name__}) exactly"
    if settings.mode == "exact" or _fits_whole(vae, method, source, layout):
        raise CannotSend(unknown)
    notices.append(f"{unknown}, and it would not fit on one device, so tiles took over.")
    return ["tiles"]


def _fits_whole(vae: VAE, method: str, source: Tensor, layout: Layout) -> bool:
    """Return whether one sample fits on the first device, by ComfyUI's estimate."""
    shape = source.shape
    if method == "encode":
        frames = shape[:1] if vae.latent_dim == 3 else ()
        shape = torch.Size([1, shape[-1], *frames, *shape[-3:-1]])
    needed = getattr(vae, f"memory_used_{method}")(shape, vae.vae_dtype) + vae.patcher.model_size()
    return bool(needed <= machine.rooms(layout.devices[:1])[0])


def _pixels(vae: VAE, method: str, source: Tensor) -> int:
    if method == "encode":  # of [frames or batch, height, width, channels]
        return int(source.shape[-3:-1].numel() * (source.shape[-4] if vae.latent_dim == 3 else 1))
    frames = vae.upscale_ratio[0](source.shape[2]) if source.ndim == 5 else 1
    return int(frames * source.shape[-2:].numel() * vae.spacial_compression_decode() ** 2)


def _bands(vae: VAE, method: str, source: Tensor, layout: Layout, notices: list[str]) -> _Outcome:
    bands = InBands(vae, layout)
    result = getattr(bands, method)(source)
    devices = bands.devices
    if len(devices) < len(layout.devices):
        notices.append(f"Each band needs {MIN_ROWS} of the latent's rows, so some ranks idled.")
    line = f"{len(devices)} exact bands on {', '.join(devices)} over {pool.POOL.transport(devices)}"
    return _Outcome(result, line, devices)


def _tiles(vae: VAE, method: str, source: Tensor, layout: Layout, tiled: Run) -> _Outcome:
    result, devices, count = in_tiles(vae, method, source, tiled, layout.devices)
    return _Outcome(result, f"{count} tiles on {', '.join(devices)}", devices, count)
