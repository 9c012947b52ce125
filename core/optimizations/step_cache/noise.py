"""Makes up for the fresh noise of ancestral and SDE samplers, which no forecast foresees.

Such a sampler moves the latent towards a weighted mean of its predictions, and each of them
answers the noise of its own step. The model's answer to the same mean of the latents holds all of
those answers, to first order. So a computed call is *centred*: it is made at that mean of its own
latent and the skipped ones, and stands for them all.

In this file, latents are scaled to `picture + level * noise`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_MIN_NOISY_ETA = 0.1
"""Above this eta, a sampler counts as adding noise."""
_MIN_RETAINED = 0.01
"""A smaller share of the old noise can't be told from none."""


class _Prediction(NamedTuple):
    """A scaled latent, as a prediction has split it."""

    scaled_noise: Tensor
    """This is `level * noise`."""
    picture: Tensor
    level: float


class FreshNoise:
    """Measures a sampler's eta from its calls, never from its name, and centres computed calls."""

    def __init__(self, flow: bool) -> None:
        self._flow = flow
        self._last_prediction: _Prediction | None = None
        # Sums over all steps of -log(share of the old noise retained), and -log(ratio of levels).
        self._log_renewal = 0.0
        self._log_fall = 0.0
        self.forget_skipped()

    def forget_skipped(self) -> None:
        """Drop the skipped steps, because they need no repair or can get none."""
        # Each step in these sums is weighted by its share in the sampler's next latent.
        self._latent_sum: Tensor | float = 0.0
        self._forecast_sum: Tensor | float = 0.0
        self._total_weight = 0.0
        self._newest_weight = 0.0
        # The variance of the noise in `_latent_sum`, and its covariance with the next latent's.
        self._variance = 0.0
        self._covariance = 0.0

    @property
    def eta(self) -> float:
        """A step that lowers the level to a share `s` retains `s ** eta` of the old noise."""
        return self._log_renewal / self._log_fall if self._log_fall > 0 else 0.0

    @property
    def is_added(self) -> bool:
        return self.eta > _MIN_NOISY_ETA

    @property
    def has_skipped_steps(self) -> bool:
        """Whether skipped steps are waiting for a centred call."""
        return self._total_weight > 0

    def measure(self, x: Tensor, sigma: float) -> None:
        """Measure how much of the last call's noise is still in `x`. This waits for the device."""
        last = self._last_prediction
        level = self._noise_level(sigma)
        if last is None or last.scaled_noise.shape != x.shape or not 0 < level < math.inf:
            return
        overlap = ((self._scaled(x, sigma) - last.picture) * last.scaled_noise).sum()
        projection = float(overlap / last.scaled_noise.square().sum())
        retained = projection * last.level / level
        self._log_renewal -= math.log(max(_MIN_RETAINED, retained))
        self._log_fall -= math.log(max(_MIN_RETAINED, level / last.level))

    def remember(self, x: Tensor, sigma: float, denoised: Tensor) -> None:
        """Take note of the prediction that the sampler gets."""
        level = self._noise_level(sigma)
        if 0 < level < math.inf:
            scaled_noise = self._scaled(x, sigma) - denoised
            self._last_prediction = _Prediction(scaled_noise, denoised.clone(), level)
        else:
            self._last_prediction = None

    def record_skipped(self, x: Tensor, sigma: float, next_sigma: float, forecast: Tensor) -> None:
        """Take note of a step in which the sampler got `forecast`."""
        self._add_step(x, sigma, next_sigma)
        self._forecast_sum = self._forecast_sum + self._newest_weight * forecast

    def centre(self, x: Tensor, sigma: float, next_sigma: float) -> tuple[Tensor, float]:
        """Return the latent and the sigma at which to call the model."""
        self._add_step(x, sigma, next_sigma)
        if not self.has_skipped_steps:
            return x, sigma
        level_of_mean = math.sqrt(self._variance) / self._total_weight
        level = max(level_of_mean, self._noise_level(sigma))
        scale = 1 / (1 + level) if self._flow else 1.0
        mean_latent = torch.as_tensor(self._latent_sum) * (scale / self._total_weight)
        return mean_latent, level * scale

    def compensate(self, denoised: Tensor) -> Tensor:
        """Return a prediction that acts as if the skipped steps had got `denoised` too."""
        if self.has_skipped_steps:
            denoised = (self._total_weight * denoised - self._forecast_sum) / self._newest_weight
        self.forget_skipped()
        return denoised

    def _add_step(self, x: Tensor, sigma: float, next_sigma: float) -> None:
        """Add a step to the sums. It takes its share in the next latent from the earlier steps."""
        level = self._noise_level(sigma)
        next_level = self._noise_level(next_sigma)
        if not 0 <= next_level < level < math.inf:
            self.forget_skipped()
            return
        retained = math.pow(next_level / level, max(self.eta, 0))
        decay = retained * next_level / level
        weight = 1 - decay

        self._newest_weight = weight
        self._total_weight = decay * self._total_weight + weight
        self._latent_sum = decay * self._latent_sum + weight * self._scaled(x, sigma)
        self._forecast_sum = decay * self._forecast_sum
        self._variance = (
            decay**2 * self._variance
            + 2 * decay * weight * level * self._covariance
            + (weight * level) ** 2
        )
        self._covariance = retained * (decay * self._covariance + weight * level)

    def _noise_level(self, sigma: float) -> float:
        if not self._flow:
            return sigma
        return sigma / (1 - sigma) if sigma < 1 else math.inf

    def _scaled(self, x: Tensor, sigma: float) -> Tensor:
        return x / (1 - sigma) if self._flow else x
