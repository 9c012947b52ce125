from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from blockstride.core.parallel.bands import Bands
from blockstride.core.parallel.group import Group

COUNTS = 3, 2, 4


@pytest.mark.parametrize("width", [1, 64])  # a band that is small beside the weights is joined to its halos
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("padding", ["inside", "reflect", "replicate", "below"])
def test_a_convolution_in_uneven_bands_is_that_of_the_whole(tmp_path, width, stride, padding):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator) for shape in ((2, 4, 2 * sum(COUNTS), width), (8, 4, 3, 1)))

    def layer(x):
        if padding == "below":  # as the downsampling of KL and Wan VAEs
            return F.conv2d(F.pad(x, (0, 0, 0, 1)), weight, None, 2, (0, 0))
        if padding == "inside":
            return F.conv2d(x, weight, None, stride, (1, 0))
        return F.conv2d(F.pad(x, (0, 0, 1, 1), padding), weight, None, stride, (0, 0))

    def band(rank):
        with Bands(Group(str(tmp_path / "store"), dict.fromkeys(range(3), "cpu"), rank), COUNTS):
            return layer(x.split([2 * count for count in COUNTS], 2)[rank])

    with ThreadPoolExecutor(3) as threads:
        torch.testing.assert_close(torch.cat(list(threads.map(band, range(3))), 2), layer(x))
