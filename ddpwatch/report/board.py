"""How the run is doing right now. The loop only leaves its readings here; threads tell of them."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from datetime import datetime, timezone

from ddpwatch import text
from ddpwatch.model import Snapshot, Tier, Verdict
from ddpwatch.report import summary
from ddpwatch.report.course import Course, Event
from ddpwatch.report.events import Events
from ddpwatch.report.readings import Readings
from ddpwatch.report.runs import RunFolder
from ddpwatch.report.status import STATUS_SCHEMA, Finding, RunState, Status, as_json
from ddpwatch.settings import Settings

UNASKED_S = 10.0  # thousands of nodes may share the folder's file system
CLOSE_S = 2.0
_WATCHED = (RunState.STARTING, RunState.RUNNING)


class Board:
    """Make it on the loop's thread, whose health /healthz reports."""

    def __init__(self, run: RunFolder, events: Events, settings: Settings) -> None:
        self._run, self._events = run, events
        self._lock = threading.Lock()  # never held over I/O, nor while an event is emitted
        self._course, self._readings = Course(time.monotonic()), Readings()
        self._closing = False
        self.failed_ticks = 0  # in a row
        self._server = None
        if settings.metrics:
            from ddpwatch.report.server import Server  # few runs need its libraries

            self._server = Server(
                settings.metrics, self.status, lambda: self._readings.at, lambda: self.failed_ticks
            )
        events.listeners.append(self._hear)
        self._writer = threading.Thread(target=self._publish, daemon=True)
        self._writer.start()

    def show(self, snapshot: Snapshot, verdict: Verdict | None, pause: str | None) -> None:
        """Each tick: this node's ranks and GPUs, and the stall's verdict so far, if known here."""
        with self._contained(), self._lock:
            now, course, readings = time.monotonic(), self._course, self._readings
            moved = readings.take(now, snapshot, verdict, pause)
            if course.watching:
                course.accounts.pause(now, pause is not None)
                if moved:
                    course.progress(now, readings.steps)

    def summarize(self) -> None:
        """Just before `job_finished`."""
        with self._contained():
            with self._lock:
                closing = summary.of(self._course, time.monotonic())
            if closing:
                closing.announce(self._events)

    def close(self) -> None:
        """The run is over."""
        with self._lock:
            self._course.close(time.monotonic())
        self._closing = True
        self._run.wanted.set()
        self._writer.join(CLOSE_S)
        if self._server:
            self._server.close()

    def status(self) -> Status:
        with self._lock:
            now, course, readings = time.monotonic(), self._course, self._readings
            verdict = readings.finding(course.verdict) if course.watching else course.verdict
            pause = readings.pause if course.watching else None
            return Status(
                STATUS_SCHEMA,
                self._run.id,
                self._events.node,
                os.getpid(),
                datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
                self._state(verdict, pause),
                self._events.attempt,
                course.totals(now),
                readings.stalled_s if course.watching else None,
                None if readings.at is None else round(now - readings.at, 3),
                pause and text.unicode(pause),
                verdict,
                course.exit_code,
                tuple(readings.ranks(verdict)),
                tuple(readings.gpus(course.alarms)),
                course.attempts(now),
                tuple(course.events),
            )

    def _state(self, verdict: Finding | None, pause: str | None) -> RunState:
        state = self._course.state
        if pause and state is not RunState.STOPPING:
            return RunState.PAUSED
        if verdict is None or state not in _WATCHED:
            return state
        if verdict.tier != Tier.WORKING:
            return RunState.STALLED
        return RunState.WORKING if state is RunState.RUNNING else state

    def _hear(self, event: Event) -> None:
        with self._contained(), self._lock:
            self._course.hear(time.monotonic(), event)
            if event["event"] == "job_started" or self._course.state is RunState.WAITING:
                self._readings = Readings()
            elif event["event"] in ("stall_cleared", "job_resumed"):
                self._readings.forget_pace()
        self._run.wanted.set()

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        """A fault in a display must not keep the loop from acting."""
        try:
            yield
        except Exception as error:
            self._events.own_error("ddpwatch could not update its status", error)

    def _publish(self) -> None:
        last = False
        while not last:
            self._run.wanted.wait(UNASKED_S)
            self._run.wanted.clear()
            last = self._closing
            with self._contained():
                status = self.status()
                # A run that is refused before it starts leaves no folder.
                if last and not status.events:
                    self._run.withdraw_status()
                else:
                    self._write(status)

    def _write(self, status: Status) -> None:
        try:
            self._run.publish_status(as_json(status).encode())
        except OSError as error:
            message = f"can't write to {self._run.path} ({error.strerror}); the job goes on"
            self._events.once("write_failed", "warning", message)
