"""Runs --notify and --on-incident off the loop's thread."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ddpwatch import masking
from ddpwatch.background import TaskQueue
from ddpwatch.model import AlarmEvent, Event, EventName, Incident, KeptEvent
from ddpwatch.report.events.log import EventLog
from ddpwatch.report.hooks.hook_command import HookCommand
from ddpwatch.report.status.schema import RunStatus
from ddpwatch.settings import Settings

if TYPE_CHECKING:
    from ddpwatch.report.hooks.webhook import Webhook

STOPPING_LIMIT_S = 5.0  # Kubernetes stops a sidecar the moment that it has ended the trainer
MAX_PENDING = 50
FOLLOW_UP_S = 2.0

Subject = Path | str  # an incident's folder, or the name of what else a hook is run for
Task = Callable[[], str | None]  # returns what went wrong, if anything


class Hook(Protocol):
    flag: str
    limit_s: float

    def run(self, folder: Path, incident: Incident) -> str | None:
        """Says what went wrong, if anything."""

    def close(self) -> None: ...


class _HookQueue:
    """Runs one hook for one subject at a time, always with its latest version."""

    def __init__(self, hook: Hook, events: EventLog) -> None:
        self._hook = hook
        self._events = events
        self._tasks = TaskQueue()
        self._last_task: Future[None] | None = None
        self._lock = threading.Lock()
        self._pending: dict[Subject, Task] = {}
        self._running: Subject | None = None
        self._abandoned = self._latest_first = False
        self._last_folder: Path | None = None

    def put(self, subject: Subject, task: Task) -> None:
        with self._lock:
            self._pending[subject] = task
            skipped = list(self._pending)[:-MAX_PENDING]
            for old in skipped:
                del self._pending[old]
            self._last_task = self._tasks.submit(self._run_next)
        for old in skipped:
            self._failed(old, "skipped, since too many incidents were waiting")

    def put_incident(self, folder: Path, incident: Incident) -> None:
        self._last_folder = folder
        self.put(folder, partial(self._hook.run, folder, incident))

    def begin_exit(self) -> None:
        """Time is short now, and the last incident is the one that ended the job."""
        self._latest_first = True

    def close(self, began: float, stopping: Callable[[], bool]) -> None:
        """The pending runs share one time limit, plus a second in which to report a timeout."""
        while self._last_task and not self._last_task.done():
            limit_s = STOPPING_LIMIT_S if stopping() else self._hook.limit_s + 1
            if time.monotonic() > began + limit_s:
                break
            wait([self._last_task], 0.05)
        with self._lock:
            self._abandoned = True
            left = [*filter(None, [self._running]), *self._pending]
        self._hook.close()
        for subject in dict.fromkeys(left):
            self._failed(subject, "cut short, since ddpwatch is exiting")

    def _run_next(self) -> None:
        with self._lock:
            if self._abandoned or not self._pending:
                return
            self._running = subject = list(self._pending)[-1 if self._latest_first else 0]
            task = self._pending.pop(subject)
        try:
            failure = task()
        except Exception as error:
            failure = masking.redact(repr(error))
        if failure and not self._abandoned:
            self._failed(subject, failure)
        self._running = None

    def _failed(self, subject: Subject, failure: str) -> None:
        message = f"{self._hook.flag} failed for {Path(subject).name}: {failure}"
        folder = subject if isinstance(subject, Path) else self._last_folder
        fields = {"hook": self._hook.flag.lstrip("-"), "incident": folder and str(folder)}
        self._events.emit(Event(EventName.HOOK_FAILED, message, fields))


class _PostQueue(_HookQueue):
    """The queue of --notify, which also posts alarms, and what came of the trouble."""

    def __init__(self, webhook: "Webhook", events: EventLog) -> None:
        super().__init__(webhook, events)
        self._webhook = webhook
        self._closing = threading.Event()
        events.listeners.append(self._on_event)
        threading.Thread(target=self._follow, daemon=True).start()

    def begin_exit(self) -> None:
        """Posts keep their order, since each goes on from the one before."""
        self._closing.set()
        if self._last_task:
            self.put("the ending", partial(self._webhook.follow_up, exiting=True))

    def _on_event(self, event: Event, _timestamp: str) -> None:
        if isinstance(event, AlarmEvent) and not event.relayed:
            self.put(str(event.name), partial(self._webhook.alarm, event))
        elif isinstance(event, KeptEvent):
            self.put("the rescue", partial(self._webhook.note_kept, event.step))

    def _follow(self) -> None:
        while not self._closing.wait(FOLLOW_UP_S):
            if self._last_task and self._last_task.done():
                self.put("a follow-up", self._webhook.follow_up)


class Hooks:
    """Runs the user's hooks, each on a thread of its own.

    The Saver's thread calls `incident_saved`, which never blocks. A hook that fails is logged, and
    never affects the job.
    """

    def __init__(
        self,
        settings: Settings,
        events: EventLog,
        status: Callable[[], RunStatus],
        stopping: Callable[[], bool],
        *,
        sidecar: bool = False,
    ) -> None:
        """`stopping` returns True once ddpwatch has been told to stop, which shortens `close`."""
        self._queues: list[_HookQueue] = []
        if settings.on_incident:
            self._queues.append(_HookQueue(HookCommand(settings.on_incident), events))
        if settings.notify:
            from ddpwatch.report.hooks.webhook import Webhook  # urllib and ssl are heavy

            webhook = Webhook(settings.notify, status, sidecar=sidecar)
            self._queues.append(_PostQueue(webhook, events))
        self._stopping = stopping
        self._last_stage: object = None

    def incident_saved(self, folder: Path, incident: Incident) -> None:
        """Call it after each write of an incident, once all its files are there, or have failed."""
        verdict = incident.verdict
        stage = folder, incident.action, incident.outcome, verdict.tier, verdict.culprits
        if stage != self._last_stage:
            self._last_stage = stage
            for queue in self._queues:
                queue.put_incident(folder, incident)

    def close(self) -> None:
        """Waits, for a bounded time, for the hooks that have yet to finish."""
        began = time.monotonic()
        for queue in self._queues:
            queue.begin_exit()
        for queue in self._queues:
            queue.close(began, self._stopping)
