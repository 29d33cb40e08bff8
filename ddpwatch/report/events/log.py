"""Structured events: to the run's event file, to stderr as text or JSON, and to collectors."""

import functools
import math
import os
import select
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import structlog
from structlog.processors import JSONRenderer, TimeStamper
from structlog.typing import EventDict

from ddpwatch import masking, text, urls
from ddpwatch.model import AlarmEvent, Event, EventName, RunIdentity, VerdictEvent
from ddpwatch.report import console
from ddpwatch.report.events import collectors
from ddpwatch.report.events.event_file import EventFile
from ddpwatch.report.events.sink import Refused, Sink
from ddpwatch.settings import Settings

MAX_LINE_BYTES = 4000  # a pipe takes this much in one piece
FLUSH_S = 2.0
COLLECTOR_BATCH = 32
MAX_OWN_ERRORS = 20
_ENVELOPE = ("timestamp", "level", "event", "run_id", "node", "attempt")
_UNMASKED = (*_ENVELOPE, "incident", "file")
_TO_JSON = JSONRenderer(separators=(",", ":"))

Listener = Callable[[Event, str], None]  # is given each event and its timestamp, and must not block


def _mask(_logger: object, _method: str, record: EventDict) -> EventDict:
    return {
        name: masking.conceal(value) if isinstance(value, str) and name not in _UNMASKED else value
        for name, value in record.items()
    }


def _bound(_logger: object, _method: str, record: EventDict) -> EventDict:
    """Cuts the longest values until the record fits a line."""
    envelope = {name: record.pop(name) for name in _ENVELOPE}
    for limit in (2000, 1000, 500, 250, 120, 60, 30):
        fitted = envelope | {name: _fit(value, limit) for name, value in record.items()}
        if len(_TO_JSON(None, "", fitted)) <= MAX_LINE_BYTES:
            return fitted
    return envelope | {"message": _fit(record["message"], 200)}


def _render(logger: object, method: str, record: EventDict) -> tuple[tuple[Any, ...], EventDict]:
    """Returns the line and its timestamp, which ReturnLogger hands back."""
    return (_TO_JSON(logger, method, record), record["timestamp"]), {}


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


class EventLog:
    """Any thread may call `emit`, which never blocks on I/O. All sinks get events in one order."""

    def __init__(self, folder: Path, identity: RunIdentity, settings: Settings) -> None:
        masking.keep_secret(settings.secrets | masking.secrets_in(os.environ))
        log_format = settings.log_format
        self.identity = identity
        self.shares_stderr = True  # with the ranks
        self.listeners: list[Listener] = []
        self._folder = folder
        self._terminal = os.isatty(2)
        self._json = log_format == "json" or (log_format == "auto" and not self._terminal)
        self._trouble_as_text = log_format != "json"
        self._warned: set[str] = set()
        self._own_errors = 0
        self._held: list[bytes] = []
        self._lock = threading.RLock()
        processors: list[Any] = [TimeStamper(fmt="iso", utc=True), _mask, _bound, _render]
        # Wrapped, not configured: configuration is global.
        self._log = structlog.wrap_logger(
            structlog.ReturnLogger(), processors, structlog.BoundLogger
        ).bind(run_id=identity.run_id, node=identity.node)
        self._collectors = [self._collector(url) for url in settings.log_to]
        self._file = Sink("file", EventFile(folder).send, self._file_failed, self._dropped)
        self._stderr = Sink("stderr", _print, lambda _: None, self._dropped)

    def emit(self, event: Event, *, lines: Sequence[str] = (), hold: bool = False) -> None:
        """`lines` replace the message on a console. `hold` keeps it from stderr until `release`."""
        with self._lock:
            log = self._log.bind(attempt=self.identity.attempt, level=event.level)
            (line, timestamp), _ = log.msg(event.name, message=event.message, **event.fields)
            for sink in (self._file, *self._collectors):
                sink.put(line.encode())
            for shown in self._for_stderr(event, line, lines):
                (self._held.append if hold else self._stderr.put)(text.unicode(shown).encode())
        for listener in self.listeners:
            try:
                listener(event, timestamp)
            except Exception as error:
                self.own_error(f"ddpwatch could not take note of {event.name}", error)

    def _for_stderr(self, event: Event, line: str, lines: Sequence[str]) -> Iterator[str]:
        """Each is one write. It starts a new line, since a rank may have left half of one."""
        is_advice = event.name is EventName.RESCUE_KEPT
        is_trouble = is_advice or isinstance(event, (VerdictEvent, AlarmEvent))
        start = (
            "\n" if self.shares_stderr and (is_trouble or self._json or not self._terminal) else ""
        )
        if self._json:
            yield f"{start}{line}\n"
        if not self._json or (is_trouble and self._trouble_as_text):
            if isinstance(event, AlarmEvent):
                lines = lines or console.alarm_lines(event.name, event.message)
            body = "\n".join(lines or [text.printable(event.message)])
            yield f"{start}ddpwatch: {masking.conceal(body)}\n"

    def own_error(self, what: str, error: Exception) -> None:
        """Logs an error in ddpwatch itself, once for each exception type and line that raises."""
        raised = [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
        if self._own_errors < MAX_OWN_ERRORS and self._is_first(f"{type(error)} {raised[-1:]}"):
            self._own_errors += 1
            self.emit(Event(EventName.WATCHDOG_ERROR, masking.redact(f"{what}: {error!r}")))

    def once(self, event: Event) -> None:
        """Emits the event, unless `once` has already emitted one of the same name."""
        if self._is_first(event.name):
            self.emit(event)

    def write_failed(self, problem: str) -> None:
        """Warns of the first failure to write to the run's folder, and of no later one."""
        self.once(Event(EventName.WRITE_FAILED, f"{problem}; the job goes on"))

    def release(self) -> None:
        with self._lock:
            while self._held:
                self._stderr.put(self._held.pop(0))

    def close(self) -> None:
        self.release()
        sinks = [*self._collectors, self._stderr, self._file]
        for sink in sinks:
            sink.finish()
        for _ in range(2):  # the second pass delivers the events that report the first's drops
            deadline = time.monotonic() + FLUSH_S
            for sink in [sink for sink in sinks if not sink.flush(deadline)]:
                sinks.remove(sink)
                sink.close()
        for sink in sinks:
            sink.close()

    def _is_first(self, key: str) -> bool:
        with self._lock:
            first = key not in self._warned
            self._warned.add(key)
        return first

    def _collector(self, given: str) -> Sink:
        url = urls.parse(given, urls.COLLECTORS)
        on_error = functools.partial(self._collector_failed, str(url))
        return Sink(str(url), collectors.sender(url), on_error, self._dropped, COLLECTOR_BATCH)

    def _collector_failed(self, sink: str, reason: str) -> None:
        if self._is_first(sink):
            advice = "the job goes on, and they are also in events.jsonl"
            message = f"can't send events to {sink} ({reason}); {advice}"
            self.emit(Event(EventName.COLLECTOR_UNREACHABLE, message, {"sink": sink}))

    def _file_failed(self, reason: str) -> None:
        self.write_failed(f"can't write to {self._folder} ({reason})")

    def _dropped(self, sink: str, count: int) -> None:
        message = f"{text.count(count, 'event')} did not reach {sink}"
        self.emit(Event(EventName.EVENTS_DROPPED, message, {"sink": sink, "count": count}))
