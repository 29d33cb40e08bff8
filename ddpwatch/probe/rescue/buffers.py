"""Copies a model's buffers after every update, in few calls however many there are."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from .copies import MAX_COPIED_NUMEL, StateCopy
from .models import torch


class _Batch(NamedTuple):
    """Scalars, or vectors, of one dtype and device."""

    keys: list[str]
    tensors: list[Any]
    lengths: list[int] | None  # None for scalars


class BufferCopy:
    def __init__(
        self, joined: list[tuple[list[str], list[int] | None, Any]], rest: StateCopy
    ) -> None:
        self._joined, self._rest = joined, rest
        self.is_intact = rest.is_intact

    def by_key(self) -> dict[str, Any]:
        found = dict(self._rest.value)
        for keys, lengths, whole in self._joined:
            parts = whole.unbind() if lengths is None else whole.split(lengths)
            found.update((key, part.clone()) for key, part in zip(keys, parts))
        return found


class BufferCopier:
    """It keeps the buffers alive until `clear`."""

    def __init__(self, model: Any) -> None:
        self._modules = [
            (path, module._buffers, module._non_persistent_buffers_set)
            for path, module in model.named_modules()
            if module._buffers
        ]
        self._plan()

    def __bool__(self) -> bool:
        return bool(self._modules)

    def clear(self) -> None:
        self._modules = []
        self._plan()

    def _current(self) -> list[Any]:
        return [buffer for _, buffers, _ in self._modules for buffer in buffers.values()]

    def _plan(self) -> None:
        self._planned = self._current()
        self._rest: dict[str, Any] = {}
        batches: dict[object, _Batch] = {}
        for path, buffers, unsaved in self._modules:
            for name, buffer in buffers.items():
                key = f"{path}.{name}".lstrip(".")
                if buffer is None or name in unsaved:
                    continue
                plain = type(buffer) is torch().Tensor and buffer.layout is torch().strided
                small = plain and buffer.dim() < 2 and buffer.numel() <= MAX_COPIED_NUMEL
                if not small or buffer.requires_grad or buffer.is_quantized:
                    self._rest[key] = buffer
                    continue
                kind = buffer.dtype, buffer.device, buffer.dim()
                batch = batches.setdefault(kind, _Batch([], [], [] if buffer.dim() else None))
                batch.keys.append(key)
                batch.tensors.append(buffer)
                if batch.lengths is not None:
                    batch.lengths.append(len(buffer))
        self._batches = list(batches.values())

    def copy(self) -> BufferCopy:
        current = self._current()
        if len(current) != len(self._planned) or not all(map(operator.is_, current, self._planned)):
            self._plan()
        try:
            return self._copy()
        except (RuntimeError, ValueError):  # one has been resized in place
            self._plan()
            return self._copy()

    def _copy(self) -> BufferCopy:
        joined = []
        for keys, tensors, lengths in self._batches:
            whole = torch().stack(tensors) if lengths is None else torch().cat(tensors)
            if whole.shape != (len(keys) if lengths is None else sum(lengths),):
                raise ValueError("a buffer has another size")
            joined.append((keys, lengths, whole))
        return BufferCopy(joined, StateCopy(self._rest))
