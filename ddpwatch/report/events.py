"""Structured events: to the run's event file, to stderr as text or JSON, and to collectors."""

import functools
import json
import math
import os
import select
import socket
import threading
import time
import traceback
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import structlog

from ddpwatch import text, urls
from ddpwatch.model import Notice
from ddpwatch.report import collectors
from ddpwatch.report.event_file import EventFile
from ddpwatch.report.outlet import Outlet, Refused
from ddpwatch.settings import Settings

MAX_LINE_BYTES = 4000  # a pipe takes this much in one piece
FLUSH_S = 2.0
BATCH = 32
MAX_OWN_ERRORS = 20
_ENVELOPE = ("timestamp", "level", "event", "run_id", "node", "attempt")
_PATHS = ("incident", "file")


def _render(_logger: object, _method: str, event: MutableMapping[str, Any]) -> str:
    """Valid JSON that fits a line's limit: the longest values are cut until it does."""
    envelope = {name: event.pop(name) for name in _ENVELOPE}
    for name, value in event.items():
        if isinstance(value, str) and name not in _PATHS:
            event[name] = text.conceal(value)
    for limit in (2000, 1000, 500, 250, 120, 60, 30):
        fitted = {name: _fit(value, limit) for name, value in event.items()}
        if len(line := json.dumps(envelope | fitted, separators=(",", ":"))) <= MAX_LINE_BYTES:
            return line
    return json.dumps(envelope | {"message": _fit(event["message"], 200)}, separators=(",", ":"))


def _fit(value: object, limit: int) -> object:
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return round(value, 3) if math.isfinite(value) else None
    if isinstance(value, (list, tuple)):
        return [_fit(item, limit) for item in value[: limit // 8]]
    if isinstance(value, Mapping):
        return {str(key): _fit(item, limit) for key, item in list(value.items())[: limit // 8]}
    return text.shorten(text.unicode(str(value)), limit)


def _print(lines: Sequence[bytes]) -> None:
    for data in lines:
        while data:
            try:
                data = data[os.write(2, data) :]
            except BlockingIOError:  # any process that shares stderr can make it non-blocking
                select.select([], [2], [])
            except OSError as error:
                raise Refused(error.errno, error.strerror) from None


class Events:
    def __init__(self, folder: Path, run_id: str, settings: Settings) -> None:
        text.keep_secret(settings.secrets)
        log_format = settings.log_format
        self.node = text.unicode(socket.gethostname())
        self.attempt = 0
        self.shares_stderr = True  # with the ranks
        self.listeners: list[Callable[[Mapping[str, Any]], None]] = []  # which must not block
        self._folder = folder
        self._json = log_format == "json" or (log_format == "auto" and not os.isatty(2))
        self._warned: set[str] = set()
        self._own_errors = 0
        self._held: list[bytes] = []
        self._lock = threading.RLock()  # so that every outlet has the events in one order
        processors: list[Any] = [structlog.processors.TimeStamper(fmt="iso", utc=True), _render]
        # Wrapped, not configured: configuration is global.
        self._log = structlog.wrap_logger(
            structlog.ReturnLogger(), processors, structlog.BoundLogger
        ).bind(run_id=run_id, node=self.node)
        self._collectors = [self._collector(url) for url in settings.log_to]
        self._file = Outlet("file", EventFile(folder).send, self._file_failed, self._dropped)
        self._stderr = Outlet("stderr", _print, lambda _: None, self._dropped)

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
        with self._lock:
            fields = {"attempt": self.attempt, **fields}
            line = self._log.msg(event, level=level, message=message, **fields)
            for outlet in (self._file, *self._collectors):
                outlet.put(line.encode())
            if self._json:
                # A rank can leave half a line at any moment, so ours is begun in the same write.
                shown = f"\n{line}" if self.shares_stderr else line
            else:
                shown = "ddpwatch: " + text.conceal("\n".join(lines or [text.printable(message)]))
            (self._held.append if hold else self._stderr.put)(f"{text.unicode(shown)}\n".encode())
        for listener in self.listeners:
            try:
                listener(json.loads(line))
            except Exception as error:
                self.own_error(f"ddpwatch could not take note of {event}", error)

    def own_error(self, what: str, error: Exception) -> None:
        """Once for each kind of error and place in the code, whatever numbers its message has."""
        raised = [
            (f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)
        ]
        if self._own_errors < MAX_OWN_ERRORS and self._is_first(f"{type(error)} {raised[-1:]}"):
            self._own_errors += 1
            self.emit("watchdog_error", "error", text.redact(f"{what}: {error!r}"))

    def notice(self, notice: Notice) -> None:
        fields: dict[str, Any] = notice.fields
        self.emit(notice.event, notice.level, notice.message, **fields)

    def once(self, event: str, level: str, message: str) -> None:
        if self._is_first(event):
            self.emit(event, level, message)

    def release(self) -> None:
        with self._lock:
            while self._held:
                self._stderr.put(self._held.pop(0))

    def close(self) -> None:
        self.release()
        outlets = [*self._collectors, self._stderr, self._file]
        for outlet in outlets:
            outlet.finish()
        for _ in range(2):  # the second time, those that work are told what the others have lost
            deadline = time.monotonic() + FLUSH_S
            for outlet in [outlet for outlet in outlets if not outlet.flush(deadline)]:
                outlets.remove(outlet)
                outlet.close()
        for outlet in outlets:
            outlet.close()

    def _is_first(self, key: str) -> bool:
        with self._lock:
            first = key not in self._warned
            self._warned.add(key)
        return first

    def _collector(self, given: str) -> Outlet:
        url = urls.parse(given, urls.COLLECTORS)
        on_error = functools.partial(self._collector_failed, str(url))
        return Outlet(str(url), collectors.sender(url), on_error, self._dropped, BATCH)

    def _collector_failed(self, sink: str, reason: str) -> None:
        if self._is_first(sink):
            self.emit(
                "collector_unreachable",
                "warning",
                f"can't send events to {sink} ({reason}); the job goes on, and they are also in"
                " events.jsonl",
                sink=sink,
            )

    def _file_failed(self, reason: str) -> None:
        self.once(
            "write_failed", "warning", f"can't write to {self._folder} ({reason}); the job goes on"
        )

    def _dropped(self, sink: str, count: int) -> None:
        message = f"{text.count(count, 'event')} did not reach {sink}"
        self.emit("events_dropped", "info", message, sink=sink, count=count)
