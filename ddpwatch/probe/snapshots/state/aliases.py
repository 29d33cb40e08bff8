"""Tells which tensors in a named list or dict may be restored in place.

One that has stayed in its slot is, since the script may also hold it under another name. One that
has taken another's slot, as after a shuffle, is not: that would overwrite the other tensor's data.
"""

from __future__ import annotations

import collections
from typing import Any, Iterator

from .encoding import SCALARS
from .models import torch


def _slots(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if torch().is_tensor(value) or type(value).__name__ == "ndarray":
        yield path, value
    elif isinstance(value, (dict, list, tuple, collections.deque)):
        items = value.values() if isinstance(value, dict) else value
        if not SCALARS.issuperset(map(type, items)):
            for key, item in zip(value if isinstance(value, dict) else range(len(value)), items):
                yield from _slots(item, f"{path}[{key!r}]")


def slots(objects: dict[str, Any]) -> dict[str, Any]:
    """Lists the tensors and arrays by their paths, such as `batches[3][0]`."""
    return {path: value for name, thing in objects.items() for path, value in _slots(thing, name)}


class FirstTensors:
    """Remembers which tensor was in each slot when a loop began. It keeps none of them alive."""

    def __init__(self, objects: dict[str, Any]) -> None:
        self._ids = {path: id(value) for path, value in slots(objects).items()}

    def replaced(self, objects: dict[str, Any]) -> list[str]:
        """Lists the slots that now hold another."""
        now = slots(objects).items() if self._ids else ()
        return [path for path, value in now if self._ids.get(path, id(value)) != id(value)]
