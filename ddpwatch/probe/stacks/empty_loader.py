"""Notices a loop that starts a DataLoader again and again, and never gets a batch from it.

`len(loader)` would run the script's code, so this goes by samples of the loader's iterators.
"""

from __future__ import annotations

import collections
import weakref
from types import FrameType
from typing import Any

from .. import frames
from . import variables

LOADER_FILE = "torch/utils/data/dataloader.py"
MIN_PASSES = 6
MIN_SHARE = 0.1  # of the samples, which must find the thread in the loader
_MAP_STYLE = 0


def _iterator(stack: list[FrameType]) -> object:
    """Returns the innermost DataLoader iterator that the stack is in, or None."""
    for frame in stack:
        if frame.f_code.co_filename.endswith(LOADER_FILE):
            owner = variables.of(frame).get("self")
            if "_index_sampler" in frames.fields(owner):
                return owner
    return None


def iterator_fields(stack: list[FrameType]) -> dict[str, Any]:
    return frames.fields(_iterator(stack))


def _has_batch(stack: list[FrameType], fields: dict[str, Any]) -> bool:
    def inside(file: str) -> bool:
        paths = (f.f_code.co_filename for f in stack if f.f_code.co_name != "__init__")
        return any(path.endswith(f"torch/utils/data/_utils/{file}") for path in paths)

    # A map-style dataset is asked only for batches that exist.
    asked = fields.get("_dataset_kind") == _MAP_STYLE and (
        inside("fetch.py") or fields.get("_send_idx")
    )
    return bool(asked or fields.get("_num_yielded") or inside("collate.py"))


def _settings(fields: dict[str, Any]) -> str:
    batches = frames.fields(fields["_index_sampler"])
    found = {
        "batch_size": batches.get("batch_size"),
        "drop_last": batches.get("drop_last"),
        "samples on this rank": frames.fields(batches.get("sampler")).get("num_samples"),
    }
    return ", ".join(f"{name}={v}" for name, v in found.items() if type(v) in (int, bool))


class EmptyLoaderWatch:
    """Sampled only during a stall. Keeps none of the script's objects."""

    def __init__(self) -> None:
        self._reset(0)

    def _reset(self, progress: int) -> None:
        self._progress = progress
        self._samples = 0
        self._inside = 0
        # By the dataset's id: a script may start many loaders once each, before it reads any.
        self._passes: collections.Counter[int] = collections.Counter()
        self._last: weakref.ref[object] | None = None
        self._yielded = False
        self._settings = ""

    def sample(self, stack: list[FrameType], progress: int) -> dict[str, Any] | None:
        if progress != self._progress:
            self._reset(progress)
        if self._yielded:
            return None
        self._samples += 1
        iterator = _iterator(stack)
        if fields := frames.fields(iterator):
            self._inside += 1
            self._yielded = _has_batch(stack, fields)
            self._settings = _settings(fields)
            # Each pass has a new iterator, except with persistent workers, where one is reset.
            # A weak reference tells them apart; an id would not, since the next one reuses it.
            new = self._last is None or self._last() is not iterator
            resets = fields.get("_persistent_workers") and any(
                frame.f_code.co_name == "_reset" and variables.of(frame).get("first_iter") is False
                for frame in stack
            )
            self._passes[id(fields.get("_dataset"))] += new or bool(resets)
            self._last = weakref.ref(iterator)
        passes = max(self._passes.values(), default=0)
        often = passes >= MIN_PASSES and self._inside >= MIN_SHARE * self._samples
        if often and not self._yielded:
            return {"kind": "empty loader", "name": self._settings}
        return None
