"""A run's status as far as its events tell it, for when status.json is lost, as to a power cut."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ddpwatch.model import JOB_ALARMS, EventName, Tier, decode
from ddpwatch.report.status import history
from ddpwatch.report.status.schema import (
    STATUS_SCHEMA,
    AlarmStatus,
    AttemptStatus,
    RecentEvent,
    RunState,
    RunStatus,
    Totals,
    VerdictStatus,
)


@dataclass(frozen=True, slots=True)
class _Logged:
    timestamp: str
    level: str
    event: str
    run_id: str
    node: str
    attempt: int
    message: str
    exit_code: int | None = None
    duration_s: float = 0.0
    lost_s: float = 0.0
    tier: str | None = None
    cause: str | None = None
    culprits: tuple[int, ...] = ()
    file: str | None = None
    line: int | None = None


def _whole_lines(data: bytes) -> Iterator[_Logged]:
    for line in data.splitlines():
        with contextlib.suppress(ValueError):
            yield decode(line, _Logged)


def status_of(data: bytes) -> RunStatus | None:
    events = list(_whole_lines(data))
    if not events:
        return None
    last = events[-1]
    latest = {event.event: event for event in events}
    verdict = None
    outcome = "stopped"
    for e in events:
        if e.tier and e.cause and e.tier != Tier.WORKING:
            verdict = VerdictStatus(e.tier, e.cause, culprits=e.culprits, file=e.file, line=e.line)
        outcome = history.OUTCOMES.get(e.event, outcome) if e.attempt == last.attempt else outcome
    finish = latest.get(EventName.JOB_FINISHED, last)
    ends = {EventName.JOB_FINISHED, EventName.LAUNCH_FAILED, EventName.SIDECAR_STOPPED}
    return RunStatus(
        STATUS_SCHEMA,
        last.run_id,
        last.node,
        0,
        last.timestamp,
        RunState.FINISHED if ends & latest.keys() else RunState.RUNNING,
        last.attempt,
        Totals(finish.duration_s, lost_s=latest.get(EventName.JOB_SUMMARY, last).lost_s),
        exit_code=finish.exit_code,
        attempts=(AttemptStatus(last.attempt, 0.0, outcome=outcome),),
        events=tuple(
            RecentEvent(e.timestamp, e.level, e.event, e.message)
            for e in events[-history.MAX_EVENTS :]
        ),
        alarms=tuple(
            AlarmStatus(e.timestamp, e.level, e.event, e.message)
            for e in latest.values()
            if e.event in JOB_ALARMS
        ),
        last_verdict=verdict,
    )
