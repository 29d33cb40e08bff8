"""The course of a run, as its events and ticks tell it. Pure: every method is told the time."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from ddpwatch import text
from ddpwatch.model import Action, Tier
from ddpwatch.report.accounts import Accounts
from ddpwatch.report.status import AttemptStatus, Finding, RecentEvent, RunState, Totals

MOST_ATTEMPTS, MOST_EVENTS, MOST_CAUSES = 50, 20, 100
_ENDINGS = {"hang_detected": "hung", "rank_crashed": "crashed", "job_overheated": "overheated"}
_GPU_ALARMS = ("gpu_hot", "gpu_throttling", "gpu_fault")

Event = Mapping[str, Any]


class Course:
    def __init__(self, now: float) -> None:
        self.accounts = Accounts(now)
        self.events: deque[RecentEvent] = deque(maxlen=MOST_EVENTS)
        self.causes: Counter[str] = Counter()  # incidents, by their last cause
        self.alarms: set[tuple[int | None, str]] = set()  # by the GPU's index
        self.verdict: Finding | None = None  # reported, and not yet over
        self.state = RunState.STARTING  # all but what only a tick can tell
        self.exit_code: int | None = None
        self.started = 0  # attempts
        self._attempts: deque[AttemptStatus] = deque(maxlen=MOST_ATTEMPTS)
        self._began: float | None = None  # while the last attempt runs
        self._counted: str | None = None  # the cause under which the open incident is counted
        self._tally: Counter[str] = Counter()
        self._sidecar = False  # which outlives each `job_finished`

    @property
    def watching(self) -> bool:
        return self._began is not None

    def totals(self, now: float) -> Totals:
        return replace(
            self.accounts.totals(now),
            stalls=self._tally["stall_detected"],
            hangs=self._tally["hang_detected"],
            crashes=self._tally["rank_crashed"],
            stragglers=self._tally["straggler_detected"],
        )

    def attempts(self, now: float) -> tuple[AttemptStatus, ...]:
        self._update(now)
        return tuple(self._attempts)

    def progress(self, now: float, steps: int | None) -> None:
        self.accounts.progress(now)
        self._update(now, steps=steps)
        self._clear()

    def hear(self, now: float, event: Event) -> None:
        name = event["event"]
        self._tally[name] += 1
        message = text.shorten(text.redact(event["message"]), 500)
        self.events.append(RecentEvent(event["timestamp"], event["level"], name, message))
        if name == "job_started":
            self._start(now, event["attempt"])
        elif name in (*_ENDINGS, "stall_detected"):
            self._judged(now, event, message)
        elif name == "stall_cleared":
            self._clear()
        elif name == "verdict_withdrawn" and self._attempts and not self.watching:
            self._began, self.state = now - self._attempts[-1].duration_s, RunState.RUNNING
            self._update(now, outcome="running", verdict=None)
            self._clear()
        elif name == "job_restarting":
            self._end(now, "restarted", RunState.RESTARTING)
        elif name == "sidecar_started":
            self._sidecar, self.state = True, RunState.WAITING
        elif name in ("job_stopping", "restart_cancelled") and self.state is not RunState.WAITING:
            self.state = RunState.STOPPING
        elif name == "job_finished":
            self._finish(now, event["exit_code"])
        elif name == "gpu_recovered":
            self.alarms.discard((event.get("gpu_index"), event["alarm"]))
        # A fault that is only a warning has no all-clear.
        elif name in _GPU_ALARMS and (name != "gpu_fault" or event["level"] == "error"):
            self.alarms.add((event.get("gpu_index"), name))

    def close(self, now: float) -> None:
        """A sidecar, or a launch that fails, ends without `job_finished`."""
        self._update(now, outcome="stopped")
        self._began, self.state = None, RunState.FINISHED

    def _update(self, now: float, **changes: Any) -> None:
        if self._began is not None:
            duration_s = round(now - self._began, 3)
            self._attempts[-1] = replace(self._attempts[-1], duration_s=duration_s, **changes)

    def _clear(self) -> None:
        self.verdict = self._counted = None
        if self.state in (RunState.STARTING, RunState.HUNG) and self.accounts.under_way:
            self.state = RunState.RUNNING
        elif self.state is RunState.HUNG:
            self.state = RunState.STARTING

    def _start(self, now: float, attempt: int) -> None:
        if self.watching:
            self._end(now, "restarted", RunState.RESTARTING)
        self._attempts.append(AttemptStatus(attempt, 0.0))
        self.started += 1
        self._began, self.state = now, RunState.STARTING
        self._clear()

    def _end(self, now: float, outcome: str, state: RunState) -> None:
        self._update(now, outcome=outcome, verdict=self.verdict)
        self.accounts.end_attempt(now, failed=True)
        self._began, self.state = None, state

    def _finish(self, now: float, code: int) -> None:
        outcome = "succeeded" if code == 0 else "stopped" if code > 128 else "failed"
        self.verdict = self.verdict if code else None
        self._update(now, outcome=outcome, verdict=self.verdict)
        self.accounts.end_attempt(now, failed=self._sidecar and code != 0)
        self._began = None
        if self._sidecar:
            self.state = RunState.WAITING
        else:
            self.state, self.exit_code = RunState.FINISHED, code

    def _judged(self, now: float, event: Event, message: str) -> None:
        name = event["event"]
        summary = message.partition(": ")[2]  # after the tier, or the stall's age
        self.verdict = verdict = msgspec.convert({**event, "summary": summary}, Finding)
        if name == "stall_detected" and verdict.tier == Tier.WORKING:
            return  # an evaluation or a checkpoint is no trouble
        self.accounts.lose()
        if self._counted:
            self.causes -= Counter([self._counted])
        cause = describe(verdict)
        self._counted = cause if cause in self.causes or len(self.causes) < MOST_CAUSES else "other"
        self.causes[self._counted] += 1
        if event["action"] == Action.RESTART:
            self._end(now, _ENDINGS[name], RunState.RESTARTING)
        elif event["action"] == Action.KILL:
            self._end(now, _ENDINGS[name], RunState.STOPPING)
        elif name in _ENDINGS:
            self.state = RunState.HUNG


def describe(verdict: Finding) -> str:
    """`deadlock (collective_mismatch), rank 1 at train.py:20`"""
    words = f"{verdict.tier} ({verdict.cause})"
    if not verdict.culprits:
        return words  # the place of one suspect among several would point at it
    at = f" at {verdict.file.rpartition('/')[2]}:{verdict.line}" if verdict.file else ""
    return f"{words}, {text.name_ranks(verdict.culprits, 3)}{at}"
