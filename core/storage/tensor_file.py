"""Writes a safetensors file one tensor at a time. The library's writer needs all in memory."""

import json
import struct
from collections.abc import Collection, Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ..patches.tensor_memory import raw_bytes

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_LENGTH = struct.Struct("<Q")
"""The header's length, with which the file begins."""
_ALIGNMENT = 64
_MAX_ENTRY_BYTES = 160
"""What the header says of one tensor, besides its name."""


class TensorFileWriter:
    """Leaves room for the header, writes the tensors as they come, and fills the header in last."""

    def __init__(self, file: BinaryIO, names: Collection[str], metadata: Mapping[str, str]) -> None:
        """`names` must hold every name that may be added."""
        self._file = file
        self._header: dict[str, Any] = {"__metadata__": dict(metadata)}
        self._offset = 0
        self._odd_sized: dict[str, Tensor] = {}
        """These go last, since the format allows no padding and the others must be aligned."""
        most_bytes = len(json.dumps([self._header, *names])) + len(names) * _MAX_ENTRY_BYTES
        self._data_start = (most_bytes // _ALIGNMENT + 2) * _ALIGNMENT
        file.seek(self._data_start)

    def add(self, name: str, tensor: Tensor) -> None:
        if tensor.nbytes % _ALIGNMENT:
            self._odd_sized[name] = tensor.cpu()
        else:
            self._write(name, tensor)

    def finish(self) -> None:
        widest_first = sorted(self._odd_sized.items(), key=lambda item: -item[1].element_size())
        for name, tensor in widest_first:
            self._write(name, tensor)
        header_bytes = self._data_start - _LENGTH.size
        header = json.dumps(self._header, separators=(",", ":")).encode()
        assert len(header) <= header_bytes
        self._file.seek(0)
        self._file.write(_LENGTH.pack(header_bytes) + header.ljust(header_bytes))

    def _write(self, name: str, tensor: Tensor) -> None:
        self._header[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [self._offset, self._offset + tensor.nbytes],
        }
        with raw_bytes(tensor) as data:
            self._file.write(data)
        self._offset += tensor.nbytes
