from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from blockstride.core.comm.group import Group
from blockstride.core.comm.rendezvous import Rendezvous
from blockstride.core.parallel.vae_bands import RowBandMode

COUNTS = 3, 2, 4


@pytest.mark.parametrize(
    "width", [1, 64]
)  # a band that is small beside the weights is joined to its halos
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("padding", ["inside", "reflect", "replicate", "below"])
def test_a_convolution_in_uneven_bands_is_that_of_the_whole(tmp_path, width, stride, padding):
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        torch.randn(shape, generator=generator)
        for shape in ((2, 4, 2 * sum(COUNTS), width), (8, 4, 3, 1))
    )

    def layer(x):
        if padding == "below":  # as the downsampling of KL and Wan VAEs
            return F.conv2d(F.pad(x, (0, 0, 0, 1)), weight, None, 2, (0, 0))
        if padding == "inside":
            return F.conv2d(x, weight, None, stride, (1, 0))
        return F.conv2d(F.pad(x, (0, 0, 1, 1), padding), weight, None, stride, (0, 0))

    def band(rank):
        with RowBandMode(
            Group(Rendezvous([str(tmp_path)]), dict.fromkeys(range(3), "cpu"), rank), COUNTS
        ):
            return layer(x.split([2 * count for count in COUNTS], 2)[rank])

    with ThreadPoolExecutor(3) as threads:
        torch.testing.assert_close(torch.cat(list(threads.map(band, range(3))), 2), layer(x))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_group_norm_counts_the_spread_between_bands(tmp_path, batch, dtype, error):
    generator = torch.Generator().manual_seed(0)
    x = (
        torch.randn(batch, sum(COUNTS), 5, 8, generator=generator)
        + torch.arange(9.0)[:, None, None]
    ).movedim(-1, 1)
    x, (weight, bias) = x.to(dtype), torch.rand(2, 8, generator=generator).to(dtype)

    def band(rank):
        with RowBandMode(
            Group(Rendezvous([str(tmp_path)]), dict.fromkeys(range(3), "cpu"), rank), COUNTS
        ):
            return torch.nn.GroupNorm.forward(norm, x.split(COUNTS, 2)[rank])

    norm = SimpleNamespace(num_groups=2, weight=weight, bias=bias, eps=1e-6)
    with ThreadPoolExecutor(3) as threads:
        found = torch.cat(list(threads.map(band, range(3))), 2)
    torch.testing.assert_close(found, F.group_norm(x, 2, weight, bias, 1e-6), atol=error, rtol=0)
