"""Cheap copies of state dicts: numbers and small tensors are copied, and large tensors watched."""

from __future__ import annotations

import collections
from typing import Any

from .models import torch

MAX_COPIED_NUMEL = 16_384
_PLAIN = {int, float, bool, str, bytes, type(None)}


class StateCopy:
    """`value` as it was when this was made, for as long as `is_intact`."""

    def __init__(self, value: Any) -> None:
        self._shared: list[tuple[Any, int]] = []
        self.value = self._copy(value)

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, dict):
            items = {k: v if type(v) in _PLAIN else self._copy(v) for k, v in value.items()}
            return collections.Counter(items) if kind is collections.Counter else items
        if kind in (list, tuple, set):
            return kind([v if type(v) in _PLAIN else self._copy(v) for v in value])
        if isinstance(value, torch().Tensor):
            if value.numel() <= MAX_COPIED_NUMEL:
                return value.detach().clone()
            self._shared.append((value, value._version))
            return value.detach()
        # weights_only refuses numpy's numbers, which a hand-written schedule often gives.
        return value.item() if kind.__module__ == "numpy" and value.ndim == 0 else value

    def is_intact(self) -> bool:
        return all(tensor._version == version for tensor, version in self._shared)

    def differs_from(self, earlier: StateCopy) -> bool:
        return not earlier.is_intact() or _differs(self.value, earlier.value)


def _differs(new: Any, old: Any) -> bool:
    if type(new) is not type(old):
        return True
    if isinstance(new, dict):
        return new.keys() != old.keys() or any(_differs(new[key], old[key]) for key in new)
    if isinstance(new, (list, tuple)):
        return len(new) != len(old) or any(map(_differs, new, old))
    if isinstance(new, torch().Tensor):  # reading one on a GPU would wait for the GPU
        return new.is_cpu and new.numel() <= MAX_COPIED_NUMEL and not new.equal(old)
    return type(new) in _PLAIN and bool(new != old)
