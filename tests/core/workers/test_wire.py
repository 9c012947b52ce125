import pytest
import torch

from blockstride.core.base.errors import CannotSend
from blockstride.core.workers.pickling import pack
from blockstride.core.workers.wire import Outbox, unpack

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int64]
)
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
    outbox = Outbox(
        [str(tmp_path / "full"), str(tmp_path)]
    )  # the first folder is unusable, so the second serves
    received = unpack(outbox.post([pack(torch.ones(4))])[0], CPU)
    outbox.post([pack(torch.zeros(4))])
    outbox.release()
    assert received.tolist() == [1] * 4
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "value",
    [iter(x for x in ()), bytes(65 * 2**20), {"in": [torch.nn.ReLU()]}],
    ids=["generator", "large", "refused"],
)
def test_what_cannot_cross_is_refused(value):
    with pytest.raises(CannotSend):
        pack(value, refused=(torch.nn.Module,))


class Tagged(torch.Tensor):
    """As GGUF's weights are: bytes, with a shape of their own."""

    shape = property(lambda self: self.true_shape)


def test_a_tensor_subclass_and_a_parameter_cross_by_shared_memory_as_themselves(tmp_path):
    tagged = torch.arange(9000).as_subclass(Tagged)
    tagged.true_shape = 5, 7
    (letter,) = Outbox([str(tmp_path)]).post([pack([tagged, torch.nn.Parameter(torch.ones(9000))])])
    assert len(letter[0]) < 9000
    tagged, parameter = unpack(letter, CPU)
    assert (type(tagged).__name__, tagged.shape, int(tagged[-1])) == ("Tagged", (5, 7), 8999)
    assert type(parameter) is torch.nn.Parameter


def test_one_who_writes_to_a_lent_tensor_changes_no_one_elses(tmp_path):
    (letter,) = Outbox([str(tmp_path)]).post([pack(torch.ones(4))])
    mine, theirs = (unpack(letter, CPU, lent=True) for _ in range(2))
    mine += 1
    assert (mine.tolist(), theirs.tolist()) == ([2] * 4, [1] * 4)


def test_a_function_that_names_torch_ops_crosses(tmp_path):
    (letter,) = Outbox([str(tmp_path)]).post([pack(lambda: torch.ops.aten.ones([2]))])
    assert unpack(letter, CPU)().tolist() == [1, 1]
