import random

import pytest
import torch
from safetensors import safe_open

from blockstride.core.patches.tensor_memory import bytes_of
from blockstride.core.storage.tensor_file import TensorFileWriter

DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.bool


@pytest.mark.parametrize("seed", range(10))
def test_the_library_reads_back_any_tensors_and_finds_them_aligned(tmp_path, seed):
    rng = random.Random(seed)
    tensors = {}
    for index in range(30):
        shape = [rng.choice([0, 1, 3, 8, 16, 64]) for _ in range(rng.randint(0, 3))]
        tensor = (9 * torch.randn(shape)).to(rng.choice(DTYPES))
        tensors[f'layer "é".{index}'] = tensor.movedim(0, -1) if shape else tensor
    metadata = {"config": '{"ü": 1}' * 100}
    with (tmp_path / "file").open("wb") as file:
        writer = TensorFileWriter(file, tensors, metadata)
        for name, tensor in tensors.items():
            writer.add(name, tensor)
        writer.finish()

    with safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata() == metadata and set(file.keys()) == set(tensors)
        for name, tensor in tensors.items():
            read = file.get_tensor(name)
            assert (read.dtype, read.shape) == (tensor.dtype, tensor.shape)
            assert bytes_of(read) == bytes_of(tensor) and read.data_ptr() % read.element_size() == 0
