import psutil
import pytest
import torch


def cpus(ranks):
    return ranks and ",".join(["cpu"] * ranks)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    ("name", "shape"),
    [("flux", (2, 16, 7, 5)), ("flux", (1, 16, 12, 9)), ("wan", (1, 16, 4, 7, 5)), ("wan", (2, 16, 1, 8, 6))],
)
def test_bands_match_the_untiled_decode(comfy, name, shape, ranks):
    plain, spread = comfy.decode(name, shape, kind="VAEDecode"), comfy.decode(name, shape, cpus(ranks))
    assert len(spread.report("VAEDecode")["devices"]) == ranks
    assert ((plain.value > 0) & (plain.value < 1)).float().mean() > 0.7  # clipping would hide errors
    assert spread.differs_by(plain) < 1e-4


def test_a_latent_with_too_few_rows_uses_fewer_ranks(comfy):
    for rows, ranks in ((5, 2), (3, 0)):
        spread = comfy.decode("flux", (1, 16, rows, 4), cpus(3))
        assert spread.differs_by(comfy.decode("flux", (1, 16, rows, 4), kind="VAEDecode")) < 1e-4
        assert len(spread.report("VAEDecode")["devices"]) == ranks
        assert "rows" in spread.notices("VAEDecode")


@pytest.mark.parametrize(
    ("name", "shape", "ranks", "notice"),
    [("pixel_space", (1, 3, 8, 8), 2, "can't split"), ("flux", (1, 16, 8, 8), None, "no GPU")],
)
def test_an_unknown_vae_or_no_gpu_gets_the_stock_decode_and_a_notice(comfy, name, shape, ranks, notice):
    ours = comfy.decode(name, shape, cpus(ranks))
    assert torch.equal(ours.value, comfy.decode(name, shape, kind="VAEDecode").value)
    assert notice in ours.notices("VAEDecode")


def test_the_ranks_do_the_decoding_and_share_it(comfy):
    """By the processor time that each process uses, on a decode that is long beside its overheads."""
    comfy.decode("flux", (1, 16, 8, 8), cpus(2))
    host, *ranks = processes = [psutil.Process(comfy.server.process.pid), *comfy.ranks()]
    before = {process: process.cpu_times().user for process in processes}
    comfy.decode("flux", (1, 16, 64, 64), cpus(2))
    used = {process: process.cpu_times().user - before[process] for process in processes}
    first, second, *_ = sorted((used[rank] for rank in ranks), reverse=True)
    assert used[host] < second and first < 2 * second
