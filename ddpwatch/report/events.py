"""Structured events: to the run's event file, and to stderr as text or JSON."""

import json
import math
import os
import queue
import socket
import stat
import threading
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import structlog

from ddpwatch import text
from ddpwatch.model import Notice
from ddpwatch.settings import Settings

MAX_LINE_BYTES = 4000  # a pipe takes this much in one piece
FLUSH_S = 3.0


class _Sink:
    """Writes on a thread of its own, since a full pipe or a dead mount blocks."""

    def __init__(self, write: Callable[[bytes], None], on_error: Callable[[OSError], None]) -> None:
        self._write, self._on_error = write, on_error
        self._queue: queue.SimpleQueue[bytes | threading.Event] = queue.SimpleQueue()
        threading.Thread(target=self._drain, daemon=True).start()

    def put(self, data: bytes) -> None:
        if self._queue.qsize() < 10_000:
            self._queue.put(data)

    def flush(self) -> None:
        reached = threading.Event()
        self._queue.put(reached)
        reached.wait(FLUSH_S)

    def _drain(self) -> None:
        while True:
            item = self._queue.get()
            try:
                item.set() if isinstance(item, threading.Event) else self._write(item)
            except OSError as error:
                self._on_error(error)


def _render(_logger: object, _method: str, event: MutableMapping[str, Any]) -> str:
    """Valid JSON that fits a line's limit: the longest values are cut until it does."""
    limit = 2000
    while True:
        fitted = {name: _fit(value, limit) for name, value in event.items()}
        line = json.dumps(fitted, separators=(",", ":"))
        if len(line) <= MAX_LINE_BYTES or limit < 32:
            return line
        limit //= 2


def _fit(value: object, limit: int) -> object:
    if isinstance(value, str):
        return text.shorten(text.unicode(value), limit)
    if isinstance(value, float):
        return round(value, 3) if math.isfinite(value) else None
    if isinstance(value, (list, tuple)):
        return [_fit(item, limit) for item in value[: limit // 8]]
    return value


def _at_line_start() -> bool:
    """Only a file can tell whether a rank has left half a line on stderr."""
    try:
        if not stat.S_ISREG(os.fstat(2).st_mode):
            return False
        with open("/proc/self/fd/2", "rb") as file:
            size = os.fstat(2).st_size
            return size == 0 or os.pread(file.fileno(), 1, size - 1) == b"\n"
    except OSError:
        return False


class Events:
    def __init__(self, folder: Path, run_id: str, settings: Settings) -> None:
        log_format = settings.log_format
        self.node = text.unicode(socket.gethostname())
        self.attempt = 0
        self._path = folder / "events.jsonl"
        self._json = log_format == "json" or (log_format == "auto" and not os.isatty(2))
        self._warned: set[str] = set()
        self._held: list[bytes] = []
        self._first = True
        self.listeners: list[Callable[[Mapping[str, Any]], None]] = []  # which must not block
        processors: list[Any] = [structlog.processors.TimeStamper(fmt="iso", utc=True), _render]
        # Wrapped, not configured: configuration is global.
        self._log = structlog.wrap_logger(
            structlog.ReturnLogger(), processors, structlog.BoundLogger
        ).bind(run_id=run_id, node=self.node)
        self._file = _Sink(self._append, self._file_failed)
        self._stderr = _Sink(self._print, lambda _: None)

    def emit(
        self,
        event: str,
        level: str,
        message: str,
        *,
        lines: Sequence[str] = (),
        hold: bool = False,
        **fields: object,
    ) -> None:
        """`lines` replace the message on a console. `hold` keeps it from stderr until `release`."""
        line = self._log.msg(event, level=level, message=message, attempt=self.attempt, **fields)
        self._file.put(f"{line}\n".encode())
        for listener in self.listeners:
            listener(json.loads(line))
        shown = line if self._json else "ddpwatch: " + "\n".join(lines or [text.printable(message)])
        (self._held.append if hold else self._stderr.put)(f"{shown}\n".encode())

    def notice(self, notice: Notice) -> None:
        fields: dict[str, Any] = notice.fields
        self.emit(notice.event, notice.level, notice.message, **fields)

    def once(self, event: str, level: str, message: str) -> None:
        if event not in self._warned:
            self._warned.add(event)
            self.emit(event, level, message)

    def release(self) -> None:
        while self._held:
            self._stderr.put(self._held.pop(0))

    def close(self) -> None:
        self._file.flush()
        self._stderr.flush()

    def _append(self, data: bytes) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.write(data)

    def _file_failed(self, error: OSError) -> None:
        self.once(
            "write_failed",
            "warning",
            f"can't write to {self._path.parent} ({error.strerror}); the job goes on",
        )

    def _print(self, data: bytes) -> None:
        # The first event comes before ranks can print. Later ones must not join an unfinished line.
        if self._json and not self._first and not _at_line_start():
            data = b"\n" + data
        self._first = False
        while data:
            data = data[os.write(2, data) :]
