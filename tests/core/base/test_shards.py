import random
from itertools import product

import pytest
import torch

from blockstride.core.base.shards import TokenShard, shares


@pytest.mark.parametrize("seed", range(100))
def test_the_ranks_rows_make_up_the_sequence(seed):
    rng = random.Random(seed)
    totals, ranks = {"text": rng.randint(0, 9), "picture": rng.randint(1, 20)}, rng.randint(1, 8)
    weights = tuple(rng.choice([1.0, 1.0, 0.5, 0.05]) for _ in range(ranks))
    whole = torch.arange(sum(totals.values()))
    everyone = [TokenShard(totals, weights, rank) for rank in range(ranks)]
    dealt = torch.cat([rows.take(whole, 0) for rows in everyone])
    rebuilt = torch.full_like(whole, -1)
    for rows in everyone:
        own = rows.take(whole, 0)
        rows.put(rebuilt, own, 0)
        assert torch.equal(rows.arrange(dealt, 0), whole)
        assert torch.equal(rows.deal(whole, 0), dealt)
        assert len(own) == sum(rows.lengths.values()) == rows.counts[rows.rank]
        assert [rows.position(row) for row in range(len(whole) + 1)] == [
            sum(own < row) for row in range(len(whole) + 1)
        ]
        assert torch.equal(
            rows.only("picture").take(whole[totals["text"] :], 0), own[rows.lengths["text"] :]
        )
    assert torch.equal(rebuilt, whole)


@pytest.mark.parametrize("seed", range(100))
def test_no_other_shares_would_finish_sooner(seed):
    rng = random.Random(seed)
    weights = tuple(rng.choice([1.0, rng.uniform(0.05, 1)]) for _ in range(rng.randint(1, 4)))
    count = rng.randint(len(weights), 14)

    def last(split):
        return max(share / weight for share, weight in zip(split, weights, strict=True))

    splits = [
        split for split in product(range(1, count + 1), repeat=len(weights)) if sum(split) == count
    ]
    assert shares(count, weights) in splits
    assert last(shares(count, weights)) == pytest.approx(min(map(last, splits)))
