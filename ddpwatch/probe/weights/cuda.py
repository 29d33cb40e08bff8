"""Copies a few elements off a GPU without waiting for it. No GPU has run this."""

from __future__ import annotations

import sys
from typing import Any, Sequence

from . import memory

BUFFER_BYTES = 64 << 10


class DeviceReader:
    """One batch of copies at a time. They are queued on the current stream, so they see the
    weights as of this point of the script, and their event is only ever queried."""

    def __init__(self) -> None:
        self._buffer: Any = None
        self._events: list[Any] = []
        self._places: list[tuple[int, int]] = []

    def begin(self, pieces: Sequence[tuple[Any, int, int]]) -> None:
        """Each piece is a readable tensor, its first element and their number."""
        torch, end = sys.modules["torch"], 0
        with torch.inference_mode(False):
            if self._buffer is None:
                self._buffer = self._allocate()
            self._places = []
            for tensor, start, count in pieces:
                piece = tensor.detach().as_strided((count,), (1,), tensor.storage_offset() + start)
                length = count * tensor.element_size()
                self._buffer[end : end + length].copy_(piece.view(torch.uint8), non_blocking=True)
                self._places.append((end, length))
                end += length
        self._events = [self._record(device) for device in {piece[0].device for piece in pieces}]

    def result(self) -> list[bytes] | None:
        """None until the GPU has made the copies."""
        if not all(event.query() for event in self._events):
            return None
        return [memory.read(self._buffer, start, length) for start, length in self._places]

    def _allocate(self) -> Any:
        torch = sys.modules["torch"]
        return torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)

    def _record(self, device: Any) -> Any:
        return sys.modules["torch"].cuda.current_stream(device).record_event()
