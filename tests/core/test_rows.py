import random

import pytest
import torch

from blockstride.core.parallel.rows import Rows


@pytest.mark.parametrize("seed", range(100))
def test_the_ranks_rows_make_up_the_sequence(seed):
    rng = random.Random(seed)
    totals, ranks = {"text": rng.randint(0, 9), "picture": rng.randint(1, 20)}, rng.randint(1, 8)
    whole = torch.arange(sum(totals.values()))
    everyone = [Rows(totals, ranks, rank) for rank in range(ranks)]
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
        assert torch.equal(rows.only("picture").take(whole[totals["text"] :], 0), own[rows.lengths["text"] :])
    assert torch.equal(rebuilt, whole)
