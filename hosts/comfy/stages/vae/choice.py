"""Chooses among bands, tiles and ComfyUI's own process, for each call of a VAE."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from comfy.sd import VAE
from torch import Tensor

from nodes import VAEDecodeTiled, VAEEncodeTiled

from .....core.parallel.layout import Layout
from .....core.parallel.vae_bands import MIN_ROWS
from .....core.workers.pool import NoCollectives, RankError
from .....core.workers.wire import CannotSend
from ...ranks import pool
from .bands import InBands, TooLarge, kind_of
from .settings import Settings
from .tiles import in_tiles, tiles_itself

SMALLEST_PIXELS = 512 * 512
"""In all frames of a sample. Below that, exchanges would cost a GPU more than they save."""
_TINY_BYTES = 64 * 2**20  # such a VAE, as TAESD, is quicker than the blending of its tiles
_CALLS = {"encode", "decode", "encode_tiled", "decode_tiled"}
Run = Callable[[VAE], Tensor]


class ParallelVAE(VAE):  # type: ignore[misc]
    """Shares all that it has with the user's VAE."""

    blockstride: Settings

    def decode(self, samples_in: Tensor, vae_options: Any = None) -> Any:
        return decode(self, samples_in, self.blockstride, vae_options)

    def encode(self, pixel_samples: Tensor) -> Any:
        def tiled(vae: VAE) -> Any:
            return VAEEncodeTiled().encode(vae, pixel_samples, *self.blockstride.tiles)[0]["samples"]

        return _spread(self, "encode", pixel_samples, self.blockstride, lambda vae: vae.encode(pixel_samples), tiled)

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
    pool.start_early(settings.config)
    return _as(ParallelVAE, vars(vae) | {"blockstride": settings})


def decode(vae: Any, latent: Tensor, settings: Settings, options: Any = None) -> Any:
    """What `vae.decode(latent)` returns."""
    if options:
        settings.reporter.stayed("A decode with options runs in ComfyUI's own process.")
        return _plain(vae).decode(latent, options)
    latent = latent[:, :, 0] if getattr(vae, "latent_dim", None) == 2 and latent.ndim == 5 else latent

    def tiled(vae: VAE) -> Any:
        (images,) = VAEDecodeTiled().decode(vae, {"samples": latent}, *settings.tiles)
        return images.unflatten(0, (len(latent), -1)) if latent.ndim == 5 else images

    return _spread(vae, "decode", latent, settings, lambda vae: vae.decode(latent), tiled)


def _why_not(vae: Any) -> str:
    if type(vae) is not VAE or vars(vae).keys() & _CALLS:
        return f"Blockstride can't split this kind ({type(getattr(vae, 'first_stage_model', vae)).__name__})"
    vae.throw_exception_if_invalid()
    return "it makes no pictures" if vae.latent_dim == 1 or vae.output_channels == 2 else ""


def _spread(vae: Any, method: str, source: Tensor, settings: Settings, whole: Run | None, tiled: Run) -> Tensor:
    """A caller that asked for tiles gives no `whole`."""
    vae, start, (layout, notices) = _plain(vae), time.perf_counter(), pool.fit(settings.config)
    mode, found = settings.mode if whole else "tiled", None
    bands = partial(_bands, vae, method, source, layout, mode == "auto", notices)
    tiles = partial(_tiles, vae, method, source, layout, tiled)
    try:
        ways = _ways(vae, method, source, mode, notices) if len(layout.devices) > 1 else []
        for way, then in zip(ways, [*ways[1:], "ComfyUI's own process"], strict=False):
            try:
                found = bands() if way == "bands" else tiles()
                break
            except TooLarge as error:
                notices.append(f"{error}, so {then} took over.")
            except NoCollectives as error:
                if mode != "auto":
                    raise
                notices.append(f"There were no bands, because {error}.")
            except RankError as error:
                if not (error.kind == "OutOfMemoryError" or "out of memory" in str(error)):
                    raise
                notices.append(f"A rank ran out of memory, so {then} took over.")
    except CannotSend as error:
        notices.append(f"The VAE ran in ComfyUI's own process, because {error}.")
    result, line, figures = found or ((whole if whole and mode != "tiled" else tiled)(vae), "one process", {})
    figures = {"call": method, "devices": [], "tiles": 0} | figures
    settings.reporter.say(line, notices, figures, time.perf_counter() - start)
    return result


def _ways(vae: VAE, method: str, source: Tensor, mode: str, notices: list[str]) -> list[str]:
    """Those to try, in order."""
    if why := _why_not(vae):
        raise CannotSend(why)
    if mode == "tiled" or tiles_itself(vae):
        return ["tiles"]
    if mode == "auto" and (pixels := _pixels(vae, method, source)) < SMALLEST_PIXELS:
        raise CannotSend(f"{pixels} pixels are too few to gain from ranks")
    if kind_of(vae.first_stage_model, method):
        return ["bands", "tiles"] if mode == "auto" else ["bands"]
    unknown = f"Blockstride can't split this kind ({type(vae.first_stage_model).__name__}) exactly"
    if mode == "exact" or vae.patcher.model_size() < _TINY_BYTES:
        raise CannotSend(unknown)
    notices.append(f"{unknown}, so it ran in tiles.")
    return ["tiles"]


def _pixels(vae: VAE, method: str, source: Tensor) -> int:
    if method == "encode":  # of [frames or batch, height, width, channels]
        return int(source.shape[-3:-1].numel() * (source.shape[-4] if vae.latent_dim == 3 else 1))
    frames = vae.upscale_ratio[0](source.shape[2]) if source.ndim == 5 else 1
    return int(frames * source.shape[-2:].numel() * vae.spacial_compression_decode() ** 2)


def _bands(vae: VAE, method: str, source: Tensor, layout: Layout, careful: bool, notices: list[str]) -> Any:
    bands = InBands(vae, layout, careful)
    result, devices = getattr(bands, method)(source), bands.devices
    if len(devices) < len(layout.devices):
        notices.append(f"Each band needs {MIN_ROWS} of the latent's rows, so some ranks idled.")
    return (
        result,
        f"{len(devices)} exact bands on {', '.join(devices)} over {pool.POOL.transport(devices)}",
        {"devices": [*devices]},
    )


def _tiles(vae: VAE, method: str, source: Tensor, layout: Layout, tiled: Run) -> Any:
    result, devices, count = in_tiles(vae, method, source, tiled, layout.devices)
    return result, f"{count} tiles on {', '.join(devices)}", {"devices": [*devices], "tiles": count}
