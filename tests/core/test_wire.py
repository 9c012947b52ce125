import threading

import pytest
import torch

from blockstride.core.workers.wire import CannotSend, Outbox, pack, unpack

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int64])
def test_tensors_cross_by_shared_memory_even_inside_closures(tmp_path, dtype):
    large = (10 * torch.rand(300, 300)).to(dtype)
    view = large.T[:100, ::2]
    (letter,) = Outbox([str(tmp_path)]).post([pack([lambda: view, view, large[:0], large[0, 0]])])
    assert len(letter[0]) < 2000
    assert letter[2] < view.nbytes + 200  # not the whole storage, and only once
    closure, same, empty, scalar = unpack(letter, CPU)
    assert closure() is same
    assert same.dtype == dtype
    assert torch.equal(same.float(), view.float())
    assert (empty.shape, scalar.item()) == ((0, 300), large[0, 0].item())


def test_what_was_received_outlives_the_next_post_and_the_release(tmp_path):
    outbox = Outbox([str(tmp_path / "full"), str(tmp_path)])  # the first folder is unusable, so the second serves
    received = unpack(outbox.post([pack(torch.ones(4))])[0], CPU)
    outbox.post([pack(torch.zeros(4))])
    outbox.release()
    assert received.tolist() == [1] * 4
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "value", [threading.Lock(), bytes(65 * 2**20), {"in": [torch.nn.ReLU()]}], ids=["lock", "large", "refused"]
)
def test_what_cannot_cross_is_refused(value):
    with pytest.raises(CannotSend):
        pack(value, refused=(torch.nn.Module,))
