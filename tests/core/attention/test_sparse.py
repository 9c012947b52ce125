from types import SimpleNamespace

import pytest
import torch

from blockstride.core.attention import kitchen
from blockstride.core.attention.sdpa import make_torch_kernel
from blockstride.core.attention.sparse import SparsePattern, SparseSettings, sparse_attention
from blockstride.core.attention.window import Picture

SCALE = 32**-0.5


def dense(q, k, v, mask=None):
    return make_torch_kernel(SCALE, 0).attend(q, k, v, mask)


def sparse(q, k, v, keep, start=0, stop=None, bias=None):
    picture = Picture(((stop or k.shape[1]) - start,), start, k.shape[1])
    return sparse_attention(q, k, v, keep, SCALE, picture, bias=bias)


def clustered(tokens, heads=3, batch=2, seed=0):
    """Each token is of one of 16 kinds, in no order, and attends mostly to its own."""
    generator = torch.Generator().manual_seed(seed)
    kinds = torch.randn(16, heads, 32, generator=generator)[
        torch.randint(16, (batch, tokens), generator=generator)
    ]
    q, k, v = torch.randn(3, batch, tokens, heads, 32, generator=generator)
    return kinds + 0.5 * q, kinds + 0.5 * k, v


def error(got, right):
    return ((got - right).norm() / right.norm()).item()


@pytest.mark.parametrize(("tokens", "start", "stop"), [(1, 0, 1), (700, 0, 700), (1031, 40, 1000)])
def test_keeping_everything_is_sdpa_also_under_a_mask_of_keys(tokens, start, stop):
    q, k, v = clustered(tokens)
    q, bias = (
        q[:, start:stop],
        torch.randn(2, 1, tokens).masked_fill(torch.arange(tokens) % 3 == 1, -torch.inf),
    )
    assert error(sparse(q, k, v, 1, start, stop), dense(q, k, v)) < 1e-5
    assert (
        error(
            sparse(q[:, :300], k, v, 1, start, stop, bias),
            dense(q[:, :300], k, v, bias[:, :, None]),
        )
        < 1e-5
    )


def test_it_finds_like_tokens_wherever_they_lie_and_does_only_the_work_that_it_says(monkeypatch):
    (q, k, v), pairs, stock = clustered(4100), [], torch.nn.functional.scaled_dot_product_attention

    def counted(q, k, *args, **kwargs):
        pairs.append(q.shape[:3].numel() * k.shape[2])
        return stock(q, k, *args, **kwargs)

    monkeypatch.setattr("blockstride.core.attention.sparse.scaled_dot_product_attention", counted)
    errors = [error(sparse(q, k, v, keep), dense(q, k, v)) for keep in (0.2, 0.5)]
    assert errors[1] < errors[0] < error(dense(q, k[:, ::5], v[:, ::5]), dense(q, k, v)) / 5
    assert sum(pairs) / (6 * 4100**2) == pytest.approx(
        sum(SparsePattern.of(4100, 4100, x).keys for x in (0.2, 0.5)) / 4100, 0.01
    )
    assert 0.18 < SparsePattern.of(4100, 4100, 0.2).work / 4100 <= 0.2


def test_skipped_blocks_are_compensated():
    """With no preference among the keys, the result is the mean of all values, which dropped blocks
    would miss.
    """
    q, k, v = clustered(2050)
    assert error(sparse(0 * q, k, v, 0.15), v.mean(1, keepdim=True).expand_as(v)) < 1e-4


def test_keys_outside_the_picture_are_always_seen_exactly():
    q, k, v = clustered(2050)
    bias = torch.zeros(1, 1, 2050).masked_fill(torch.arange(2050) >= 50, -torch.inf)
    assert (
        error(sparse(q[:, 50:], k, v, 0.1, 50, bias=bias), dense(q[:, 50:], k[:, :50], v[:, :50]))
        < 1e-5
    )


def test_a_head_and_a_sample_get_the_same_result_in_any_company():
    q, k, v = clustered(2050, heads=5)
    alone = sparse(*(x[1:, :, 2:4] for x in (q, k, v)), 0.2)
    assert error(alone, sparse(q, k, v, 0.2)[1:, :, 2:4]) < 1e-6


@pytest.mark.parametrize("tokens", [1050, 1300])
def test_rounding_does_not_choose_between_a_key_and_its_copy_that_fills_a_block(tokens):
    """Ranks round differently. One head may still have two unlike tokens that tie."""
    q, k, v = clustered(tokens, heads=16, batch=1)
    noise = 1 + 3e-7 * torch.randn(k.shape, generator=torch.Generator().manual_seed(1))
    moved = (sparse(q, k * noise, v, 0.3) - sparse(q, k, v, 0.3)).abs().amax((0, 1, 3))
    assert (moved > 1e-4).sum() <= 1


@pytest.mark.parametrize("keep", [0, -1, 1.5, float("nan")])
def test_a_wrong_share_is_named(keep):
    with pytest.raises(ValueError, match=f"keep is {keep}"):
        SparseSettings(keep)


def test_comfy_kitchen_gets_text_and_references_as_its_one_dense_run(monkeypatch):
    def sol_attn(q, k, v, scale, sink_blocks, sink_q, topk_ratio, key_order_from=None):
        seen.append((q[0, :70, 0, 0].tolist(), sink_blocks, sink_q, topk_ratio, key_order_from))
        return dense(q, k, v)

    library = SimpleNamespace(
        sol_attn=sol_attn, sol_attn_is_available=lambda device, width: width == 32
    )
    monkeypatch.setattr(kitchen, "_library", lambda: library)
    (q, k, v), seen = clustered(300), []
    assert kitchen.fits(q.half(), k.half(), v.half())
    assert not (kitchen.fits(q, k, v) or kitchen.fits(q[:, :9].half(), k.half(), v.half()))
    assert (
        error(kitchen.attend(q, k, v, 0.2, SCALE, Picture((230,), 30, 300)), dense(q, k, v)) < 1e-5
    )
    assert seen == [(q[0, [*range(260, 300), *range(30)], 0, 0].tolist(), [0, 2], [0, 2], 0.2, 128)]


def test_comfy_kitchen_gets_a_copy_only_of_what_it_cannot_load(monkeypatch):
    def sol_attn(q, k, v, **options):
        given.extend([q, k, v])
        return q

    given = []
    monkeypatch.setattr(kitchen, "_library", lambda: SimpleNamespace(sol_attn=sol_attn))
    heads_first = torch.zeros(1, 2, 128, 32, dtype=torch.float16).transpose(1, 2)
    part_of_qkv = torch.zeros(1, 128, 3, 2, 32, dtype=torch.float16)[:, :, 1]
    misaligned = torch.zeros(1, 128, 2, 33, dtype=torch.float16)[..., 1:]
    kitchen.attend(heads_first, part_of_qkv, misaligned, 0.2, SCALE, Picture((128,), 0, 128))
    assert [tensor.data_ptr() for tensor in given[:2]] == [
        heads_first.data_ptr(),
        part_of_qkv.data_ptr(),
    ]
    assert given[2].is_contiguous()
