"""Moves an iterator past the items that are done, without loading them where that can be."""

from __future__ import annotations

import collections
import itertools
from time import monotonic
from typing import Any, Callable, Iterator

from .call_sites import digest
from .state.models import is_a, torch

_SAMPLED = 256


def sample(item: Any, depth: int = 0) -> object:
    """Returns a few numbers of an item, to tell whether a replay gives the same data."""
    if isinstance(item, (bool, int, float, str, bytes)):
        return digest(item)
    if type(item).__name__ in ("Tensor", "ndarray") and not getattr(item, "is_sparse", False):
        values = item.reshape(-1)
        return digest(values[:: max(1, len(values) // _SAMPLED)].tolist())
    if depth < 3 and (hasattr(item, "values") or isinstance(item, (list, tuple))):
        values = item.values() if callable(getattr(item, "values", None)) else item
        is_plain = isinstance(item, (list, tuple, dict, collections.UserDict))
        return [sample(each, depth + 1) for each in itertools.islice(values, 8 * is_plain)]
    return None


def source_of(iterator: Any) -> Any:
    """Returns the iterator that an `enumerate` counts, or else this one."""
    return iterator.__reduce__()[1][0] if type(iterator) is enumerate else iterator


def skip(iterator: Iterator[Any], count: int, heartbeat: Callable[[], None]) -> Iterator[Any]:
    """Returns an iterator that is `count` items further on."""
    if type(iterator) is enumerate:
        arguments: Any = iterator.__reduce__()[1]
        inner, number = arguments
        return enumerate(skip(inner, count, heartbeat), number + count)
    count -= _skip_indices(iterator, count)
    beat_at = monotonic()
    for _ in itertools.islice(iterator, count):
        if monotonic() - beat_at > 0.5:
            beat_at = monotonic()
            heartbeat()
    return iterator


def _skip_indices(iterator: Any, count: int) -> int:
    """Takes batches from the sampler of torch's own loader. Returns how many it took."""
    kinds = getattr(torch().utils.data, "dataloader", None)
    is_torchs = type(iterator).__module__ == getattr(kinds, "__name__", None)
    if not is_torchs or is_a(iterator._dataset, "IterableDataset"):
        return 0
    if not getattr(iterator, "_in_order", True):
        return 0
    # The workers have been given some batches already, which are then loaded and dropped.
    count -= iterator._send_idx - iterator._rcvd_idx if iterator._num_workers else 0
    return sum(1 for _ in itertools.islice(iterator._sampler_iter, max(0, count)))
