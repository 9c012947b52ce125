import torch

from blockstride.core.patches.tokenwise import is_tokenwise


def test_a_layer_whose_first_call_rounds_otherwise_still_goes_by_rows():
    """Under dynamic VRAM, an fp8 layer with a LoRA first uses the patched weight, and then that
    weight rounded.
    """
    weight = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    weights = [weight]

    def forward(x):
        result = x @ weights[-1]
        weights.append(weight.to(torch.float8_e4m3fn).float())
        return result

    assert is_tokenwise(forward, torch.empty(1, 100, 8), slice(1, None, 2), 1e-4)


def test_a_layer_that_mixes_rows_does_not():
    assert not is_tokenwise(
        lambda x: x + x.mean(-2, keepdim=True), torch.empty(1, 100, 8), slice(1, None, 2), 1e-4
    )
