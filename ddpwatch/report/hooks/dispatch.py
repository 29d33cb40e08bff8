"""When --notify and --on-incident run: beside the loop, and once for each stage of an incident."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from ddpwatch import text
from ddpwatch.model import Event, EventName, Incident
from ddpwatch.report.events.log import EventLog
from ddpwatch.report.hooks.hook_command import Command
from ddpwatch.settings import Settings

HURRIED_S = 5.0  # Kubernetes stops a sidecar the moment that it has ended the trainer
MAX_PENDING = 50


class Hook(Protocol):
    flag: str
    limit_s: float

    def run(self, folder: Path, incident: Incident) -> str | None:
        """What went wrong, if anything."""

    def close(self) -> None: ...


class _HookThread:
    """Runs one hook for one incident at a time, always with its latest version."""

    def __init__(self, hook: Hook, events: EventLog) -> None:
        self._hook, self._events = hook, events
        self._pending: dict[Path, Incident] = {}
        self._running: Path | None = None
        self._finished_at: float | None = None
        self._abandoned = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name=hook.flag, daemon=True)
        self._thread.start()

    def put(self, folder: Path, incident: Incident) -> None:
        with self._changed:
            self._pending[folder] = incident
            skipped = list(self._pending)[:-MAX_PENDING]
            for old in skipped:
                del self._pending[old]
            self._changed.notify()
        for old in skipped:
            self._failed(old, "skipped, since too many incidents were waiting")

    def finish(self) -> None:
        with self._changed:
            self._finished_at = time.monotonic()
            self._changed.notify()

    def close(self, stopping: Callable[[], bool]) -> None:
        """What is left has one time limit between them, and a moment to say that it ran out."""
        assert self._finished_at
        while self._thread.is_alive():
            limit_s = HURRIED_S if stopping() else self._hook.limit_s + 1
            if time.monotonic() > self._finished_at + limit_s:
                break
            self._thread.join(0.05)
        with self._changed:
            self._abandoned = True
            left = [*filter(None, [self._running]), *self._pending]
        self._hook.close()
        for folder in dict.fromkeys(left):
            self._failed(folder, "cut short, since ddpwatch is exiting")

    def _next(self) -> tuple[Path, Incident] | None:
        with self._changed:
            self._running = None
            self._changed.wait_for(lambda: self._pending or self._finished_at)
            if self._abandoned or not self._pending:
                return None
            # At exit time is short, and the last incident is the one that ended the job.
            self._running = list(self._pending)[-1 if self._finished_at else 0]
            return self._running, self._pending.pop(self._running)

    def _work(self) -> None:
        while found := self._next():
            try:
                failure = self._hook.run(*found)
            except Exception as error:
                failure = text.redact(repr(error))
            if failure and not self._abandoned:
                self._failed(found[0], failure)

    def _failed(self, folder: Path, failure: str) -> None:
        flag = self._hook.flag
        self._events.emit(
            Event(
                EventName.HOOK_FAILED,
                f"{flag} failed for {folder.name}: {failure}",
                {"hook": flag.lstrip("-"), "incident": str(folder)},
            )
        )


class Hooks:
    def __init__(
        self, settings: Settings, events: EventLog, stopping: Callable[[], bool] = lambda: False
    ) -> None:
        """`stopping` says that ddpwatch has been told to stop, and must not linger."""
        hooks: list[Hook] = []
        if settings.on_incident:
            hooks.append(Command(settings.on_incident))
        if settings.notify:
            from ddpwatch.report.hooks.webhook import Webhook  # urllib and ssl are heavy

            hooks.append(Webhook(settings.notify))
        self._workers = [_HookThread(hook, events) for hook in hooks]
        self._stopping = stopping
        self._last: object = None

    def incident_saved(self, folder: Path, incident: Incident) -> None:
        """After each write of an incident, once all its files are there, or have failed."""
        verdict = incident.verdict
        stage = folder, incident.action, incident.outcome, verdict.tier, verdict.culprits
        if stage != self._last:
            self._last = stage
            for worker in self._workers:
                worker.put(folder, incident)

    def close(self) -> None:
        """The run is over."""
        for worker in self._workers:
            worker.finish()
        for worker in self._workers:
            worker.close(self._stopping)
