"""Reads a few elements of a parameter straight from its memory.

That runs no operation of torch's, so profilers, dispatch modes and OpenMP see nothing of it.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from typing import Any, Sequence

# For each dtype: its size, and the bits of an element's last two bytes that are all set in NaN and
# infinity.
_DTYPES = {
    "torch.float32": (4, 0x7F80),
    "torch.bfloat16": (2, 0x7F80),
    "torch.float16": (2, 0x7C00),
    "torch.float64": (8, 0x7FF0),
}
SENTINEL_BYTES = 64


def local(parameter: Any) -> Any:
    """This rank's shard of a DTensor; any other tensor is itself."""
    return getattr(parameter, "_local_tensor", parameter)


def readable(tensor: Any) -> bool:
    """True if it is real floating-point elements, all allocated, and with no gaps between them."""
    torch = sys.modules["torch"]
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not plain or str(tensor.dtype) not in _DTYPES or tensor.layout is not torch.strided:
        return False
    try:
        end = (tensor.storage_offset() + tensor.numel()) * tensor.element_size()
        dense = tensor.is_contiguous() or any(
            tensor.is_contiguous(memory_format=each)
            for each in (torch.channels_last, torch.channels_last_3d)
        )
        return bool(dense and tensor.numel() and end <= tensor.untyped_storage().nbytes())
    except (RuntimeError, ValueError):  # a lazy module's parameter, before its first forward pass
        return False


def read(tensor: Any, start: int, count: int) -> bytes:
    """Of a readable tensor on the CPU."""
    size = tensor.element_size()
    return ctypes.string_at(tensor.data_ptr() + start * size, count * size)


def values(data: bytes, dtype: str) -> Sequence[float]:
    if dtype == "torch.bfloat16":  # the upper half of a float32
        wide = bytearray(2 * len(data))
        wide[2::4], wide[3::4] = data[0::2], data[1::2]
        data, dtype = bytes(wide), "torch.float32"
    size = _DTYPES[dtype][0]
    return struct.unpack(
        f"{len(data) // size}{'e' if size == 2 else 'f' if size == 4 else 'd'}", data
    )


class Sentinel:
    """The first bytes of one parameter on the CPU, which are cheap enough to read in every step.

    `now` is valid only while the parameter's `data_ptr()` is still `address`.
    """

    __slots__ = (
        "address",
        "after_update",
        "exponent",
        "first",
        "group",
        "index",
        "now",
        "position",
    )

    def __init__(self, tensor: Any, group: int, position: int, index: int) -> None:
        size, self.exponent = _DTYPES[str(tensor.dtype)]
        self.group, self.position, self.index = group, position, index
        self.address: int = tensor.data_ptr()
        length = min(SENTINEL_BYTES, tensor.numel() * size)
        self.now = (ctypes.c_char * length).from_address(self.address)
        self.first = ctypes.c_uint16.from_address(self.address + size - 2)
        self.after_update: bytes = self.now.raw

    @property
    def finite(self) -> bool:
        return self.first.value & self.exponent != self.exponent
