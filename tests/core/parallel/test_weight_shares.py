import random

import pytest
import torch
from torch import nn

from blockstride.core.base.shards import spans
from blockstride.core.models.spec import Part, Stage
from blockstride.core.parallel import batch
from blockstride.core.parallel.partition import assign_blocks, balance_shares
from blockstride.core.parallel.tensor_slices import TensorSlices, slice_block


def weights(rng):
    return tuple(rng.choice([1.0, rng.uniform(0.1, 1)]) for _ in range(rng.randint(2, 6)))


@pytest.mark.parametrize("seed", range(50))
def test_weights_follow_speed_until_a_device_is_full(seed):
    rng = random.Random(seed)
    speeds = weights(rng)
    rooms = [rng.uniform(4, 24) for _ in speeds]
    total = rng.uniform(0.1, 0.99) * sum(rooms)
    held = [share * total for share in balance_shares(total, speeds, rooms)]
    assert sum(held) == pytest.approx(total, rel=1e-4)
    assert all(size <= room + 1e-3 for size, room in zip(held, rooms, strict=True))
    pace = max(size / speed for size, speed in zip(held, speeds, strict=True))
    for size, room, speed in zip(held, rooms, speeds, strict=True):
        assert size == pytest.approx(min(room, pace * speed), rel=1e-3)


@pytest.mark.parametrize("seed", range(50))
def test_each_stage_gets_a_run_of_blocks_within_one_block_of_its_share(seed):
    rng = random.Random(seed)
    parts = weights(rng)
    costs = [rng.choice([1, 2.4]) for _ in range(rng.choice([len(parts), 57]))]
    owners = assign_blocks(costs, parts)
    assert (len(owners), owners, set(owners)) == (
        len(costs),
        sorted(owners),
        set(range(len(parts))),
    )
    for stage, part in enumerate(parts if len(costs) == 57 else ()):
        held = sum(cost for cost, owner in zip(costs, owners, strict=True) if owner == stage)
        assert abs(held - sum(costs) * part / sum(parts)) <= 2.4


@pytest.mark.parametrize("seed", range(50))
def test_the_ranks_slices_make_up_every_layer(seed):
    rng, block = random.Random(seed), nn.Module()
    parts, block.heads, hidden = weights(rng), rng.randint(1, 9), rng.choice([7, 48, 512])
    inner = 4 * block.heads
    widths = {
        "qkv": (8, 3 * inner),
        "out": (inner, 8),
        "up": (8, 2 * hidden),
        "down": (hidden, 8),
        "shift": (8, 48),
    }
    for name, sizes in widths.items():
        block.add_module(name, nn.Linear(*sizes))
    stage = Stage(
        "blocks", {}, "x", parts=[Part("", ["qkv"], ["out"], ["heads"]), Part("", ["up"], ["down"])]
    )
    everyone = [TensorSlices() for _ in parts]
    for rank, slices in enumerate(everyone):
        slice_block(slices, stage, "", block, parts, rank)
    for name in widths:
        cuts = [slices.cuts[name] for slices in everyone]
        covered = sorted(at for cut in cuts for piece in cut.pieces for at in range(*piece))
        assert covered == list(range(block.get_submodule(name).weight.shape[cuts[0].axis]))
    for slices in everyone:
        assert slices.cuts["up"].pieces[:1] == slices.cuts["down"].pieces
        if block.heads >= len(parts):
            ((start, stop),) = slices.cuts["out"].pieces
            assert slices.cuts["qkv"].pieces == tuple(
                (start + at * inner, stop + at * inner) for at in range(3)
            )
            assert stop - start == 4 * slices.sizes["heads"] > 0


@pytest.mark.parametrize("seed", range(20))
def test_a_batch_of_conditionings_is_put_back_in_order(seed):
    rng = random.Random(seed)
    parts, chunks = weights(rng), rng.randint(1, 3)
    samples = rng.randint(len(parts), 9)
    whole = [torch.arange(chunks * samples), {"text": torch.rand(chunks * samples, 2, 3)}]
    pieces = [
        batch.take_batch_share(whole, samples, chunks, span) for span in spans(samples, parts)
    ]
    assert all(
        len(set((piece[0] % samples).tolist())) * chunks == len(piece[0]) for piece in pieces
    )
    torch.testing.assert_close(batch.join_batch_shares(pieces, chunks), whole)
