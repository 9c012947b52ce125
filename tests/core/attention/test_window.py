import math
import random

import pytest
import torch
import torch.nn.functional as F

from blockstride.core.attention.window import Picture, Window, window_box_sides

CPU = torch.device("cpu")


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(
        *(one.transpose(1, 2) for one in (q, k, v)), mask
    ).transpose(1, 2)


def visible(picture, share):
    """With equal weights and a one-hot value for each key, a query's result shows which keys it
    saw.
    """
    size, eye = math.prod(picture.grid), torch.eye(picture.total)[None, :, None]
    return (
        Window(picture, share, (0, size), CPU)(0 * eye[:, :size], eye, eye, None, attend)[0, :, 0]
        > 0
    )


def drawn(seed):
    rng = random.Random(seed)
    grid, start = tuple(rng.randint(1, 9) for _ in range(rng.randint(1, 3))), rng.choice([0, 5])
    return (
        rng,
        Picture(grid, start, start + math.prod(grid) + rng.choice([0, 3])),
        rng.choice([0.05, 0.125, 0.4]),
    )


@pytest.mark.parametrize("seed", range(30))
def test_a_query_sees_a_box_around_itself_and_all_that_is_no_picture(seed):
    _, picture, share = drawn(seed)
    seen, box = visible(picture, share), window_box_sides(picture.grid, share)
    assert seen[:, : picture.start].all() and seen[:, picture.stop :].all()
    inside = seen[:, picture.start : picture.stop]
    assert inside.diagonal().all()
    for row in inside:
        places = row.view(picture.grid).nonzero()
        assert (places.amax(0) - places.amin(0) + 1).tolist() == box and len(places) == math.prod(
            box
        )


@pytest.mark.parametrize("seed", range(30))
def test_the_kernel_matches_dense_masked_attention(seed):
    rng, picture, share = drawn(seed)
    q, k, v = torch.randn(3, 2, picture.total, 3, 8, generator=torch.Generator().manual_seed(seed))
    first, last = sorted(rng.sample(range(math.prod(picture.grid) + 1), 2))
    mask = rng.choice([None, k[:, None, None, :, 0, 0], k[:1, :, :, 1].transpose(1, 2)[:, :, None]])
    dense = torch.where(visible(picture, share)[first:last], 0.0, -math.inf) + (
        0 if mask is None else mask
    )
    own = q[:, picture.start + first : picture.start + last]
    result = Window(picture, share, (first, last), CPU)(own, k, v, mask, attend)
    torch.testing.assert_close(result, attend(own, k, v, dense))


@pytest.mark.parametrize("grid", [(10, 40, 40), (1, 128, 125), (21, 30, 52), (64, 64)])
def test_an_eighth_window_multiplies_about_an_eighth_of_the_pairs(grid):
    size, pairs = math.prod(grid), []

    def count(q, k, v, mask):
        pairs.append(len(q) * q.shape[1] * k.shape[1])
        assert len(k) * k.shape[1] <= size and mask is None
        return q

    window = Window(Picture(grid, 0, size), 1 / 8, (0, size), CPU)
    window(*torch.zeros(3, 1, size, 1, 1), None, count)
    assert sum(pairs) == window.pairs
    assert 0.11 < window.pairs / size**2 < 0.145
