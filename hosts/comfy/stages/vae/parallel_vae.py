"""A VAE whose calls go to the ranks, and the decode of the Parallel VAE Decode node."""

from collections.abc import Mapping
from typing import Any

from comfy.sd import VAE
from torch import Tensor

from nodes import VAEDecodeTiled, VAEEncodeTiled

from .....core.base.notices import Notice
from ...ranks import pool
from ...report import OWN_PROCESS
from ..optional_ranks import fit_quietly
from .band_specs import VIDEO_NDIM
from .dispatch import Dispatch, why_not_splittable
from .settings import Settings


class ParallelVAE(VAE):  # type: ignore[misc]
    """A VAE that encodes and decodes on ranks. It shares all that it has with the user's VAE."""

    blockstride: Settings

    def decode(self, samples_in: Tensor, vae_options: Any = None) -> Any:
        return decode(self, samples_in, self.blockstride, vae_options)

    def encode(self, pixel_samples: Tensor) -> Tensor:
        settings = self.blockstride

        def run_whole(vae: VAE) -> Any:
            return vae.encode(pixel_samples)

        def run_tiled(vae: VAE) -> Any:
            outputs = VAEEncodeTiled().encode(vae, pixel_samples, *settings.tiled_node_arguments())
            return outputs[0]["samples"]

        return Dispatch(_stock(self), "encode", pixel_samples, settings, run_whole, run_tiled).run()

    def decode_tiled(self, samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def run_tiled(vae: VAE) -> Any:
            return vae.decode_tiled(samples, *args, **kwargs)

        return Dispatch(_stock(self), "decode", samples, self.blockstride, None, run_tiled).run()

    def encode_tiled(self, pixel_samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def run_tiled(vae: VAE) -> Any:
            return vae.encode_tiled(pixel_samples, *args, **kwargs)

        settings = self.blockstride
        return Dispatch(_stock(self), "encode", pixel_samples, settings, None, run_tiled).run()

    def __copy__(self) -> Any:
        """Return a copy that is still parallel, which one made by `__reduce_ex__` would not be."""
        return _new_vae(ParallelVAE, vars(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle it as an ordinary VAE, since a patch may take its VAE to a rank."""
        return object.__new__, (VAE,), vars(_stock(self))


def _new_vae(vae_class: type[VAE], attributes: Mapping[str, Any]) -> VAE:
    """Return an instance with these attributes, without the constructor, which loads weights."""
    vae = object.__new__(vae_class)
    vars(vae).update(attributes)
    return vae


def _stock(vae: VAE) -> VAE:
    """Return a `ParallelVAE` as an ordinary one, and any other VAE as it is."""
    if not isinstance(vae, ParallelVAE):
        return vae
    attributes = {name: value for name, value in vars(vae).items() if name != "blockstride"}
    return _new_vae(VAE, attributes)


def on_ranks(vae: VAE, settings: Settings) -> VAE:
    """Return a copy of a VAE that runs on ranks, or the VAE itself if it can't."""
    reason = why_not_splittable(_stock(vae))
    if reason:
        layout, notices = fit_quietly(settings.config)
        if len(layout.devices) < 2 and not notices:  # nothing is lost, so it is no warning
            settings.reporter.say("works as usual, since it has no other GPU", [], {"devices": []})
        else:
            text = f"The VAE stays in {OWN_PROCESS}, because {reason}."
            settings.reporter.stayed(Notice("vae_kind_unsupported", text))
        return vae
    # If the config leaves all open, only a call can show that ranks are worth starting.
    if not settings.config.is_fully_automatic:
        pool.start_early(settings.config)
    return _new_vae(ParallelVAE, vars(vae) | {"blockstride": settings})


def decode(vae: VAE, latent: Tensor, settings: Settings, options: Any = None) -> Any:
    """Return what `vae.decode(latent, options)` does, from the ranks if possible."""
    if options:
        text = f"A decode with options runs in {OWN_PROCESS}."
        settings.reporter.stayed(Notice("vae_decode_has_options", text))
        return _stock(vae).decode(latent, options)
    is_picture_vae = getattr(vae, "latent_dim", None) == 2
    if is_picture_vae and latent.ndim == VIDEO_NDIM:
        latent = latent[:, :, 0]

    def run_whole(vae: VAE) -> Any:
        return vae.decode(latent)

    def run_tiled(vae: VAE) -> Any:
        sizes = settings.tiled_node_arguments()
        (images,) = VAEDecodeTiled().decode(vae, {"samples": latent}, *sizes)
        if latent.ndim == VIDEO_NDIM:  # the node has folded the frames into the batch
            return images.unflatten(0, (len(latent), -1))
        return images

    return Dispatch(_stock(vae), "decode", latent, settings, run_whole, run_tiled).run()
