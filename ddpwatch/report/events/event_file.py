"""The run's event file: whole lines only, and bounded in size."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

ROTATE_BYTES = 10 << 20
MAX_ROTATED = 4


class EventFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "events.jsonl"
        self._rotations = 0

    def send(self, lines: Sequence[bytes]) -> None:
        data = b"".join(line + b"\n" for line in lines)
        # Opened each time, so that the log goes on if someone deletes or moves it.
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            if self._path.stat().st_size + len(data) > ROTATE_BYTES:
                self._rotate()
        with self._path.open("ab", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(size)  # a disk that fills takes part of a line
                raise

    def _rotated(self, number: int) -> Path:
        # Such names sort from the oldest to events.jsonl itself.
        return self._path.with_name(f"events.{number:06}.jsonl")

    def _rotate(self) -> None:
        self._path.replace(self._rotated(self._rotations + 1))
        self._rotations += 1
        if self._rotations > MAX_ROTATED:
            self._rotated(self._rotations - MAX_ROTATED).unlink(missing_ok=True)
