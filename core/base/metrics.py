"""How like a reference a result is."""

import torch
import torch.nn.functional as F
from torch import Tensor

IDENTICAL = 100.0  # dB
_WINDOW, _SIGMA = 11, 1.5  # as in Wang, Bovik, Sheikh and Simoncelli (2004)


def psnr(result: Tensor, reference: Tensor, peak: float | None = None) -> float:
    """The mean over the batch. Without a `peak`, each reference's own range is taken, as for a latent."""
    reference = reference.flatten(1).float()
    errors = (result.flatten(1).float() - reference).square().mean(1)
    decibels = 10 * torch.log10((peak or reference.amax(1) - reference.amin(1)) ** 2 / errors)
    return float(
        torch.where(errors == 0, IDENTICAL, decibels.nan_to_num(0.0).clamp(0, IDENTICAL)).mean()
    )


def ssim(result: Tensor, reference: Tensor) -> float:
    """Of `[height, width, channels]` from 0 to 1: the mean over channels, and over the windows that lie inside."""
    a, b = (one.float().movedim(-1, 0) for one in (result, reference))
    local = torch.cat([a, b, a * a, b * b, a * b])[None]
    for axis, shape in ((2, (-1, 1)), (3, (1, -1))):
        size = min(_WINDOW, local.shape[axis])
        bell = torch.softmax(
            -((torch.arange(size, device=a.device) - (size - 1) / 2) ** 2) / (2 * _SIGMA**2), 0
        )
        local = F.conv2d(
            local, bell.view(shape).expand(local.shape[1], 1, -1, -1), groups=local.shape[1]
        )
    a, b, aa, bb, ab = local[0].chunk(5)
    brightness = (2 * a * b + 0.01**2) / (a * a + b * b + 0.01**2)
    structure = (2 * (ab - a * b) + 0.03**2) / (aa - a * a + (bb - b * b) + 0.03**2)
    return float((brightness * structure).mean().nan_to_num(0.0))
