"""Publishes the run's live status, as status.json and through --metrics."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timezone

from ddpwatch import text
from ddpwatch.model import Event, EventName, Snapshot, Tier, Verdict, WorkAtRisk
from ddpwatch.report.events.log import EventLog
from ddpwatch.report.job_label import JobLabel
from ddpwatch.report.run_folder import RunFolder
from ddpwatch.report.status import summary
from ddpwatch.report.status.history import RunHistory
from ddpwatch.report.status.latest_tick import LatestTick
from ddpwatch.report.status.schema import STATUS_SCHEMA, RunState, RunStatus, VerdictStatus, as_json
from ddpwatch.settings import Settings

PUBLISH_INTERVAL_S = 10.0  # thousands of nodes may share the folder's file system
CLOSE_TIMEOUT_S = 2.0


class StatusPublisher:
    """Publishes the run's status, in status.json and over HTTP.

    Create it on the loop's thread, whose health /healthz reports. The loop calls `show`, which does
    no I/O and never raises. Other threads write and serve.
    """

    def __init__(self, run: RunFolder, events: EventLog, settings: Settings, job: JobLabel) -> None:
        self._run = run
        self._events = events
        self._job = job
        self._lock = threading.Lock()  # never held over I/O, nor while an event is emitted
        self._history = RunHistory(time.monotonic())
        self._latest = LatestTick()
        self._closing = False
        self.shared_id: str | None = None
        self.failed_ticks = 0  # in a row
        self._server = None
        if settings.metrics:
            from ddpwatch.report.status.server import MetricsServer  # few runs need its libraries

            self._server = MetricsServer(
                settings.metrics, self._served, lambda: self._latest.at, lambda: self.failed_ticks
            )
        events.listeners.append(self._on_event)
        run.status_requested.set()  # so that `runs` knows the job, however soon it is killed
        self._writer = threading.Thread(target=self._publish, daemon=True)
        self._writer.start()

    def show(self, snapshot: Snapshot, verdict: Verdict | None, pause: str | None) -> None:
        """Takes this node's ranks and GPUs in each tick, and any verdict on a stall so far."""
        with self._logging_errors(), self._lock:
            now = time.monotonic()
            history = self._history
            latest = self._latest
            moved = latest.take(now, snapshot, verdict, pause)
            if history.watching:
                history.goodput.pause(now, pause is not None)
                if moved:
                    history.progress(now, latest.steps)

    def show_work(self, at_risk: WorkAtRisk | None, redone_s: float) -> None:
        with self._lock:
            self._latest.at_risk = at_risk
            self._history.goodput.redone_s = redone_s

    def summarize(self) -> None:
        """Logs the closing summary, if the run had trouble. Call just before `job_finished`."""
        with self._logging_errors():
            with self._lock:
                closing = summary.of(self._history, time.monotonic())
            if closing:
                event, lines = closing
                self._events.emit(event, lines=lines)

    def close(self) -> None:
        """Writes the final status, within a deadline, and stops the server."""
        with self._lock:
            self._history.close(time.monotonic())
        self._closing = True
        self._run.status_requested.set()
        self._writer.join(CLOSE_TIMEOUT_S)
        if self._server:
            self._server.close()

    def status(self) -> RunStatus:
        with self._lock:
            now = time.monotonic()
            history = self._history
            latest = self._latest
            verdict = history.verdict
            pause = None
            if history.watching:
                verdict = latest.current_verdict(verdict)
                pause = latest.pause
            return RunStatus(
                STATUS_SCHEMA,
                self._run.id,
                self._events.identity.node,
                os.getpid(),
                datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
                self._state(verdict, pause),
                self._events.identity.attempt,
                history.totals(now),
                latest.stalled_s if history.watching else None,
                None if latest.at is None else round(now - latest.at, 3),
                pause and text.unicode(pause),
                verdict,
                history.exit_code,
                tuple(latest.ranks(verdict)),
                tuple(latest.gpus(history.gpu_alarms)),
                history.attempts(now),
                tuple(history.events),
                latest.at_risk if history.watching else None,
                tuple(history.alarms.values()),
                history.last_verdict,
                self._job,
                history.command_exit_code,
                self.shared_id,
                history.has_judged,
                history.step,
                history.lost_by_cause(now),
            )

    def _served(self) -> RunStatus:
        """The port has no password, and a command may hold a secret that looks like none."""
        return replace(self.status(), job=replace(self._job, command=None))

    def _state(self, verdict: VerdictStatus | None, pause: str | None) -> RunState:
        state = self._history.state
        if pause and state is not RunState.STOPPING:
            return RunState.PAUSED
        if verdict is None or state not in (RunState.STARTING, RunState.RUNNING):
            return state
        if verdict.tier != Tier.WORKING:
            return RunState.STALLED
        return RunState.WORKING if state is RunState.RUNNING else state

    def _on_event(self, event: Event, timestamp: str) -> None:
        with self._logging_errors(), self._lock:
            self._history.record(time.monotonic(), event, timestamp, self._events.identity.attempt)
            if event.name is EventName.JOB_STARTED or self._history.state is RunState.WAITING:
                self._latest = LatestTick()
            elif event.name in (EventName.STALL_CLEARED, EventName.JOB_RESUMED):
                self._latest.forget_pace()
        self._run.status_requested.set()

    @contextlib.contextmanager
    def _logging_errors(self) -> Iterator[None]:
        """Logs an exception and goes on: a bug in the status must not stop the watchdog."""
        try:
            yield
        except Exception as error:
            self._events.own_error("ddpwatch could not update its status", error)

    def _publish(self) -> None:
        last = False
        while not last:
            self._run.status_requested.wait(PUBLISH_INTERVAL_S)
            self._run.status_requested.clear()
            last = self._closing
            with self._logging_errors():
                status = self.status()
                # A run that is refused before it starts leaves no folder.
                if last and not status.events:
                    self._run.withdraw_status()
                else:
                    self._write(status)

    def _write(self, status: RunStatus) -> None:
        try:
            self._run.publish_status(as_json(status).encode())
        except OSError as error:
            self._events.write_failed(f"can't write to {self._run.path} ({error.strerror})")
