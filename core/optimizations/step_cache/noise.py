"""Allows for the fresh noise of ancestral and SDE samplers, which no forecast foresees.

Such a sampler moves the latent towards a weighted mean of its predictions, and each of them answers the noise of its
own step. The model's answer to the same mean of the latents holds all of those answers, to first order. So a computed
call is made at that mean of its own latent and the skipped ones, and stands for them all.

Here a latent is scaled to `picture + level * noise`.
"""

import math

import torch
from torch import Tensor

_NOISY = 0.1  # the eta from which a sampler counts as adding noise
_LEAST_KEPT = 0.01  # of the old noise; less can't be told from none


class FreshNoise:
    """It knows no sampler by name, and measures the eta of any from its calls."""

    def __init__(self, flow: bool) -> None:
        self._flow = flow
        self._last: tuple[Tensor, Tensor, float] | None = None
        self._renewed = self._fallen = 0.0
        self.forget()

    def forget(self) -> None:
        """The skipped steps need no mending, or can get none."""
        self._latents: Tensor | float = 0.0
        self._stand_ins: Tensor | float = 0.0
        self._weight = self._share = self._variance = self._covariance = 0.0

    @property
    def eta(self) -> float:
        """A step that lowers the level to a share `s` keeps `s ** eta` of the old noise."""
        return self._renewed / self._fallen if self._fallen > 0 else 0.0

    @property
    def is_added(self) -> bool:
        return self.eta > _NOISY

    @property
    def is_pending(self) -> bool:
        return self._weight > 0

    def measure(self, x: Tensor, sigma: float) -> None:
        """How much of the noise in the call before is still in `x`. It waits for the device."""
        level = self._level(sigma)
        if self._last and self._last[0].shape == x.shape and 0 < level < math.inf:
            noise, picture, before = self._last
            kept = (
                float(((self._scaled(x, sigma) - picture) * noise).sum() / noise.square().sum())
                * before
                / level
            )
            self._renewed -= math.log(max(_LEAST_KEPT, kept))
            self._fallen -= math.log(max(_LEAST_KEPT, level / before))

    def remember(self, x: Tensor, sigma: float, given: Tensor) -> None:
        """`given` is the prediction that the sampler gets."""
        level = self._level(sigma)
        self._last = (
            (self._scaled(x, sigma) - given, given.clone(), level) if 0 < level < math.inf else None
        )

    def skip(self, x: Tensor, sigma: float, next_sigma: float, stand_in: Tensor) -> None:
        self._add(x, sigma, next_sigma)
        self._stand_ins = self._stand_ins + self._share * stand_in

    def centre(self, x: Tensor, sigma: float, next_sigma: float) -> tuple[Tensor, float]:
        """The latent and the sigma at which to call the model."""
        self._add(x, sigma, next_sigma)
        if not self.is_pending:
            return x, sigma
        level = max(math.sqrt(self._variance) / self._weight, self._level(sigma))
        scale = 1 / (1 + level) if self._flow else 1.0
        return torch.as_tensor(self._latents) * (scale / self._weight), level * scale

    def mend(self, denoised: Tensor) -> Tensor:
        """What the sampler should get, for it to end up as if it had had `denoised` in the skipped steps too."""
        mended = (
            (self._weight * denoised - self._stand_ins) / self._share
            if self.is_pending
            else denoised
        )
        self.forget()
        return mended

    def _add(self, x: Tensor, sigma: float, next_sigma: float) -> None:
        """A step takes its share in the next latent from the earlier steps."""
        level, next_level = self._level(sigma), self._level(next_sigma)
        if not 0 <= next_level < level < math.inf:
            return self.forget()
        kept = math.pow(next_level / level, max(self.eta, 0))
        old = kept * next_level / level
        share = self._share = 1 - old
        self._latents, self._stand_ins = (
            old * self._latents + share * self._scaled(x, sigma),
            old * self._stand_ins,
        )
        self._variance = (
            old**2 * self._variance
            + 2 * old * share * level * self._covariance
            + (share * level) ** 2
        )
        self._weight, self._covariance = (
            old * self._weight + share,
            kept * (old * self._covariance + share * level),
        )

    def _level(self, sigma: float) -> float:
        return sigma if not self._flow else sigma / (1 - sigma) if sigma < 1 else math.inf

    def _scaled(self, x: Tensor, sigma: float) -> Tensor:
        return x / (1 - sigma) if self._flow else x
