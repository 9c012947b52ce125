"""Measures how like a reference a result is."""

import torch
import torch.nn.functional as F
from torch import Tensor

IDENTICAL = 100.0
"""The PSNR of identical tensors, in dB. No PSNR is higher."""

# SSIM's constants are those of Wang, Bovik, Sheikh and Simoncelli (2004).
_WINDOW_SIZE = 11
_WINDOW_SIGMA = 1.5
_C1 = 0.01**2
_C2 = 0.03**2


def psnr(result: Tensor, reference: Tensor, peak: float | None = None) -> float:
    """Return the PSNR of two tensors `[batch, ...]` in dB, as the mean over the batch.

    Without a `peak`, the range of each reference is taken, which suits a latent.
    """
    reference = reference.flatten(1).float()
    errors = (result.flatten(1).float() - reference).square().mean(1)
    value_range = peak or reference.amax(1) - reference.amin(1)
    decibels = 10 * torch.log10(value_range**2 / errors)
    decibels = decibels.nan_to_num(0.0).clamp(0, IDENTICAL)
    return float(torch.where(errors == 0, IDENTICAL, decibels).mean())


def _gaussian_blur(images: Tensor) -> Tensor:
    """Return the mean of each window that lies inside `[1, channels, height, width]`."""
    channels = images.shape[1]
    for axis, kernel_shape in ((2, (-1, 1)), (3, (1, -1))):
        size = min(_WINDOW_SIZE, images.shape[axis])
        offsets = torch.arange(size, device=images.device) - (size - 1) / 2
        window = torch.softmax(-(offsets**2) / (2 * _WINDOW_SIGMA**2), 0)
        kernel = window.view(kernel_shape).expand(channels, 1, -1, -1)
        images = F.conv2d(images, kernel, groups=channels)
    return images


def ssim(result: Tensor, reference: Tensor) -> float:
    """Return the SSIM of two pictures `[height, width, channels]` with values from 0 to 1.

    It is the mean over the channels, and over the windows that lie inside the picture.
    """
    x = result.float().movedim(-1, 0)
    y = reference.float().movedim(-1, 0)
    means = _gaussian_blur(torch.cat([x, y, x * x, y * y, x * y])[None])
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = means[0].chunk(5)

    variance_x = mean_xx - mean_x * mean_x
    variance_y = mean_yy - mean_y * mean_y
    covariance = mean_xy - mean_x * mean_y
    luminance = (2 * mean_x * mean_y + _C1) / (mean_x * mean_x + mean_y * mean_y + _C1)
    structure = (2 * covariance + _C2) / (variance_x + variance_y + _C2)
    return float((luminance * structure).mean().nan_to_num(0.0))
