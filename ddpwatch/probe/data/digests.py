"""Digests of the tensors in a batch, from a few elements of each."""

from __future__ import annotations

import itertools
import sys
import zlib
from typing import Any, Callable, Iterator, NamedTuple

from .. import frames
from ..weights import reading

MAX_TENSORS = 8
MAX_ELEMENTS = 256
MAX_DEPTH = 3


class TensorDigest(NamedTuple):
    value: int
    is_uniform: bool  # its elements are all equal, as in a mask with no padding


def _tensors(value: Any, depth: int = 0) -> Iterator[Any]:
    """Runs no code of the script's. The fields of a dataclass or a UserDict count as items."""
    if issubclass(type(value), sys.modules["torch"].Tensor):
        yield value
    elif depth < MAX_DEPTH:
        if issubclass(type(value), dict):
            items: Any = dict.values(value)
        elif issubclass(type(value), (list, tuple)):
            items = (list if issubclass(type(value), list) else tuple).__iter__(value)
        else:
            items = frames.fields(value).values()
        for item in itertools.islice(items, 4 * MAX_TENSORS):
            yield from _tensors(item, depth + 1)


def _sample(tensor: Any) -> list[Any]:
    """Takes elements from all over the tensor. The stride is odd, to visit different columns."""
    stride = tensor.numel() // MAX_ELEMENTS | 1
    with reading.unseen():
        return list(tensor.detach().reshape(-1)[::stride].tolist())


def of(batch: Any, may_read: Callable[[Any], bool]) -> list[TensorDigest] | None:
    """Returns None if the batch has a tensor that can't be read, since that one may differ."""
    torch = sys.modules["torch"]
    found = []
    for tensor in itertools.islice(_tensors(batch), MAX_TENSORS):
        is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if not is_plain or tensor.layout is not torch.strided or tensor.is_nested:
            return None
        if not may_read(tensor):
            return None
        values = _sample(tensor)
        text = repr((tuple(tensor.shape), values))
        found.append(TensorDigest(zlib.crc32(text.encode()), len(set(values)) <= 1))
    return found
