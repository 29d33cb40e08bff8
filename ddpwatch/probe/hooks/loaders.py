"""Keeps a list of the script's DataLoaders, so that a snapshot can hold their generators."""

from __future__ import annotations

import gc
import itertools
import sys
import weakref
from typing import Any, Callable, NamedTuple

from .. import frames
from ..stacks import variables
from .wrapping import note_calls


class Loader(NamedTuple):
    """Both are weak references."""

    loader: Callable[[], Any]
    wrapper: Callable[[], Any]  # accelerate's, which counts the epochs for the sampler


_made: dict[int, Loader] = {}


def hook() -> bool:
    """Returns False if torch has not defined DataLoader yet."""
    name = "DataLoader.check_worker_number_rationality"  # its constructor calls this last
    return note_calls("torch.utils.data.dataloader", name, _note)


def _note(loader: Any) -> None:
    key = id(loader)
    if key in _made:
        return
    wrapper: Callable[[], Any] = type(None)
    for frame in itertools.islice(frames.walk(sys._getframe()), 6):
        if frame.f_code.co_filename.endswith("accelerate/data_loader.py"):
            wrapper = weakref.ref(variables.of(frame)["self"])
            break
    _made[key] = Loader(weakref.ref(loader, lambda _: _made.pop(key, None)), wrapper)


def in_use() -> list[Loader]:
    """Lists the loaders that the script can still reach, in the order in which they were made.

    Every attempt must get the same list, so it may not depend on when garbage was last collected.
    """
    if len(_made) > 1:
        gc.collect()
    return list(_made.values())


def behind(iterable: object) -> list[Loader]:
    """Lists the loader that this iterable is, if it is one."""
    if iterable is None:
        return []
    made = list(_made.values())
    return [each for each in made if iterable is each.loader() or iterable is each.wrapper()]
