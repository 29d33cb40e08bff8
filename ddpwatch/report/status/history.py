"""A run's attempts, incidents and state, from its events. Pure: every method is told the time."""

from collections import Counter, deque
from dataclasses import replace
from typing import Any

from ddpwatch import masking, text
from ddpwatch.model import (
    Action,
    AlarmEvent,
    Event,
    EventName,
    Exit,
    FinishEvent,
    GpuEvent,
    Level,
    LoadedEvent,
    Tier,
    VerdictEvent,
)
from ddpwatch.report.status.goodput import Goodput
from ddpwatch.report.status.schema import (
    AlarmStatus,
    AttemptStatus,
    RecentEvent,
    RunState,
    Totals,
    VerdictStatus,
)

MAX_ATTEMPTS = 50
MAX_EVENTS = 20
MAX_CAUSES = 100
MAX_ALARM_CHARACTERS = 1500
OUTCOMES: dict[str, str] = {  # of an attempt, by the event that ends it
    EventName.HANG_DETECTED: "hung",
    EventName.RANK_CRASHED: "crashed",
    EventName.JOB_OVERHEATED: "overheated",
    EventName.JOB_RUINED: "ruined",
}
_NEXT_STATE = {Action.RESTART: RunState.RESTARTING, Action.KILL: RunState.STOPPING}


class RunHistory:
    """Folds events and progress into the run's state, in bounded memory.

    It is not thread-safe: StatusPublisher calls it under its lock.
    """

    def __init__(self, now: float) -> None:
        self.goodput = Goodput(now)
        self.events: deque[RecentEvent] = deque(maxlen=MAX_EVENTS)
        self.causes: Counter[str] = Counter()  # incidents, by their last cause
        self.alarms: dict[str, AlarmStatus] = {}  # by name; they are never cleared
        self.gpu_alarms: set[tuple[int | None, str]] = set()  # by the GPU's index
        self.verdict: VerdictStatus | None = None  # reported, and not yet over
        self.last_verdict: VerdictStatus | None = None  # that meant trouble
        self.state = RunState.STARTING  # never PAUSED, WORKING or STALLED, which come from ticks
        self.exit_code: int | None = None
        self.command_exit_code: int | None = None
        self.started = 0  # attempts
        self.has_judged = False
        self.step: int | None = None
        self._loaded_step = 0
        self._lost_by_cause: dict[str, float] = {}  # until the last verdict
        self._attempts: deque[AttemptStatus] = deque(maxlen=MAX_ATTEMPTS)
        self._began: float | None = None  # while the last attempt runs
        self._counted_cause: str | None = None  # the open incident's key in `causes`
        self._counts: Counter[EventName] = Counter()
        self._sidecar = False  # a sidecar keeps running after `job_finished`

    @property
    def watching(self) -> bool:
        return self._began is not None

    def totals(self, now: float) -> Totals:
        return replace(
            self.goodput.totals(now),
            stalls=self._counts[EventName.STALL_DETECTED],
            hangs=self._counts[EventName.HANG_DETECTED],
            crashes=self._counts[EventName.RANK_CRASHED],
            stragglers=self._counts[EventName.STRAGGLER_DETECTED],
        )

    def lost_by_cause(self, now: float) -> dict[str, float]:
        """Time that is lost counts toward the cause of the latest verdict."""
        lost = dict(self._lost_by_cause)
        if self.last_verdict:
            rest_s = self.goodput.totals(now).lost_s - sum(lost.values())
            cause = self.last_verdict.cause
            lost[cause] = round(lost.get(cause, 0.0) + rest_s, 3)
        return lost

    def attempts(self, now: float) -> tuple[AttemptStatus, ...]:
        self._update(now)
        return tuple(self._attempts)

    def progress(self, now: float, steps: int | None) -> None:
        self.goodput.progress(now)
        self._update(now, steps=steps)
        self.step = self._loaded_step + steps if steps else self.step
        self._clear_verdict()

    def record(self, now: float, event: Event, timestamp: str, attempt: int) -> None:
        self._counts[event.name] += 1
        name = event.name
        message = masking.redact(text.unicode(event.message))
        self.events.append(RecentEvent(timestamp, event.level, name, text.shorten(message, 500)))
        match event:
            case VerdictEvent():
                self._add_verdict(now, event)
            case AlarmEvent():
                message = text.shorten(message, MAX_ALARM_CHARACTERS)
                count = self._counts[name]
                self.alarms[name] = AlarmStatus(timestamp, event.level, name, message, count)
            case LoadedEvent():
                self.step = self._loaded_step = event.step
            case FinishEvent():
                self._finish(now, event.exit_code)
                self.command_exit_code = event.fields.get("command_exit_code")
            case GpuEvent(cleared=EventName() as alarm):
                self.gpu_alarms.discard((event.gpu_index, alarm))
            case GpuEvent(name=EventName.GPU_FAULT, level=Level.WARNING):
                pass  # no GPU_RECOVERED follows a fault that is only a warning
            case GpuEvent():
                self.gpu_alarms.add((event.gpu_index, event.name))
            case Event(EventName.JOB_STARTED):
                self._start(now, attempt)
            case Event(EventName.STALL_CLEARED):
                self._clear_verdict()
            case Event(EventName.VERDICT_WITHDRAWN) if self._attempts and not self.watching:
                self._began = now - self._attempts[-1].duration_s
                self.state = RunState.RUNNING
                self._update(now, outcome="running", verdict=None)
                self._clear_verdict()
            case Event(EventName.JOB_RESTARTING):
                self._end(now, "restarted", RunState.RESTARTING)
            case Event(EventName.LAUNCH_FAILED) if not self._sidecar:
                self.exit_code = int(Exit.FAILED)  # no `job_finished` may follow
            case Event(EventName.SIDECAR_STARTED):
                self._sidecar = True
                self.state = RunState.WAITING
            case Event(EventName.JOB_STOPPING | EventName.RESTART_CANCELLED):
                self.state = self.state if self.state is RunState.WAITING else RunState.STOPPING

    def close(self, now: float) -> None:
        """A sidecar, or a launch that fails, ends without `job_finished`."""
        self._update(now, outcome="stopped")
        self._began = None
        self.state = RunState.FINISHED

    def _update(self, now: float, **changes: Any) -> None:
        if self._began is not None:
            duration_s = round(now - self._began, 3)
            self._attempts[-1] = replace(self._attempts[-1], duration_s=duration_s, **changes)

    def _clear_verdict(self) -> None:
        self.verdict = self._counted_cause = None
        if self.state in (RunState.STARTING, RunState.HUNG) and self.goodput.under_way:
            self.state = RunState.RUNNING
        elif self.state is RunState.HUNG:
            self.state = RunState.STARTING

    def _start(self, now: float, attempt: int) -> None:
        if self.watching:
            self._end(now, "restarted", RunState.RESTARTING)
        self._attempts.append(AttemptStatus(attempt, 0.0))
        self.started += 1
        self._loaded_step = 0
        self._began = now
        self.state = RunState.STARTING
        self._clear_verdict()

    def _end(self, now: float, outcome: str, state: RunState) -> None:
        self._update(now, outcome=outcome, verdict=self.verdict)
        self.goodput.end_attempt(now, failed=True)
        self._began = None
        self.state = state

    def _finish(self, now: float, code: int) -> None:
        outcome = "succeeded" if code == 0 else "stopped" if code > 128 else "failed"
        self.verdict = self.verdict if code else None
        self._update(now, outcome=outcome, verdict=self.verdict)
        self.goodput.end_attempt(now, failed=self._sidecar and code != 0)
        self._began = None
        if self._sidecar:
            self.state = RunState.WAITING
        else:
            self.state = RunState.FINISHED
            self.exit_code = code

    def _add_verdict(self, now: float, event: VerdictEvent) -> None:
        name = event.name
        action = event.incident.action
        self.verdict = verdict = VerdictStatus.of(event.incident.verdict, str(event.folder))
        if name is EventName.STALL_DETECTED and verdict.tier == Tier.WORKING:
            return  # an evaluation or a checkpoint is no trouble
        self._lost_by_cause = self.lost_by_cause(now)
        self.last_verdict = verdict
        self.has_judged = event.incident.leader is None
        self.goodput.lose()
        if self._counted_cause:
            self.causes -= Counter([self._counted_cause])
        cause = describe(verdict)
        has_room = cause in self.causes or len(self.causes) < MAX_CAUSES
        self._counted_cause = cause if has_room else "other"
        self.causes[self._counted_cause] += 1
        if action in _NEXT_STATE:
            self._end(now, OUTCOMES.get(name, "failed"), _NEXT_STATE[action])
        elif name in OUTCOMES:
            self.state = RunState.HUNG


def describe(verdict: VerdictStatus) -> str:
    """`deadlock (collective_mismatch), rank 1 at train.py:20`"""
    words = f"{verdict.tier} ({verdict.cause})"
    if not verdict.culprits:
        return words  # giving one suspect's line would seem to blame that rank
    at = f" at {verdict.file.rpartition('/')[2]}:{verdict.line}" if verdict.file else ""
    return f"{words}, {text.name_ranks(verdict.culprits, 3)}{at}"
