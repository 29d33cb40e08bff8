"""Decides, tick by tick, what becomes of an attempt, whether it has one node or many."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ddpwatch.diagnose import node_summary, policy
from ddpwatch.diagnose.diagnosis import diagnose
from ddpwatch.diagnose.gate import timeouts
from ddpwatch.diagnose.policy import Due
from ddpwatch.diagnose.stall import Stall
from ddpwatch.diagnose.stragglers import Stragglers
from ddpwatch.model import (
    Action,
    Cause,
    Decision,
    DetailLevel,
    Event,
    EventName,
    Outcome,
    Snapshot,
    Tier,
    Verdict,
)
from ddpwatch.model.nodes import NodeSummary, SnapshotRequest
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.node import Node

MAX_NATIVE = 4
LEAVING_S = 5.0  # from torch's timeout, which looks like progress, to the failure that it causes


@dataclass(frozen=True, slots=True)
class AttemptEnd:
    outcome: Outcome  # RUNNING if a signal or a verdict ended it
    decision: Decision | None = None


class JobView(Protocol):
    """The ranks that a judge can see, and the way to make its rulings known."""

    def summaries(self) -> Sequence[NodeSummary]: ...

    def direct(self, look: DetailLevel, pause: str | None) -> None: ...

    def snapshot(self) -> Snapshot | None:
        """None while some of it has yet to come in."""

    def evidence(self, ask: SnapshotRequest) -> Snapshot: ...

    def obstacle(self) -> str | None:
        """Why no next attempt could be started."""

    def say(self, event: Event) -> None: ...

    def report(
        self, name: EventName, verdict: Verdict, snapshot: Snapshot, decision: Decision
    ) -> AttemptEnd | None:
        """Returns the ending, if the decision is one and needs nobody's consent."""

    def end(self, outcome: Outcome) -> AttemptEnd | None:
        """The same, for an ending without a verdict."""


class OneNode:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._stragglers = Stragglers()

    def summaries(self) -> Sequence[NodeSummary]:
        return [self._node.summary]

    def direct(self, look: DetailLevel, pause: str | None) -> None:
        node = self._node
        node.direct(look, pause)
        for event in self._stragglers.update(node.clock.time, node.ranks, node.snapshot.gpus):
            node.say(event)

    def snapshot(self) -> Snapshot | None:
        return self._node.snapshot

    def evidence(self, ask: SnapshotRequest) -> Snapshot:
        return self._node.evidence(ask)

    def obstacle(self) -> str | None:
        return None

    def say(self, event: Event) -> None:
        self._node.say(event)

    def report(
        self, name: EventName, verdict: Verdict, snapshot: Snapshot, decision: Decision
    ) -> AttemptEnd | None:
        self._node.report(name, verdict, snapshot, decision)
        return None if decision.action is Action.REPORT else AttemptEnd(Outcome.RUNNING, decision)

    def end(self, outcome: Outcome) -> AttemptEnd | None:
        return AttemptEnd(outcome)


class Monitor:
    def __init__(self, context: RunContext, node: Node, sight: JobView) -> None:
        self._context, self._clock, self._sight = context, node.clock, sight
        self._stall = Stall(context.settings)
        self._saved: tuple[Verdict, Snapshot] | None = None  # just before torch's timeout
        self._stalled_at = 0.0
        self.verdict: Verdict | None = None  # on the present stall
        self.pause: str | None = None

    def tick(self) -> AttemptEnd | None:
        sight = self._sight
        beats = sight.summaries()
        outcomes = {summary.outcome for summary in beats}
        if Outcome.FAILED in outcomes:
            return self._end_for(
                SnapshotRequest(capture=True, final=True, failed=True), EventName.RANK_CRASHED
            )
        if outcomes == {Outcome.SUCCEEDED}:
            return sight.end(Outcome.SUCCEEDED)
        if Outcome.REGROUP in outcomes and Outcome.SUCCEEDED not in outcomes:
            return sight.end(Outcome.REGROUP)
        if any(summary.overheating for summary in beats):
            return self._end_for(
                SnapshotRequest(capture=True, final=True), EventName.JOB_OVERHEATED
            )

        self.pause, look = node_summary.pause(beats), node_summary.look(beats)
        sight.direct(look, self.pause)
        if self.pause:
            self.verdict = None
            return None
        snapshot: Snapshot | None = Snapshot(())
        if look and not any(summary.clash for summary in beats):
            snapshot = sight.snapshot()
        if snapshot is None:
            return None
        self.verdict = verdict = diagnose(snapshot)
        if verdict and verdict.stalled_s >= 2:
            self._stalled_at = self._clock.time
        elif self._saved and self._clock.time - self._stalled_at < LEAVING_S:
            return None
        else:
            self._saved = None
        for event in (
            self._stall.clear(verdict, bool(look)),
            self._stall.timeout_warning(verdict),
        ):
            if event:
                sight.say(event)
        due = self._stall.due(self._clock.time, verdict, snapshot.ranks)
        return self._act(due, verdict) if due and verdict else None

    def _act(self, due: Due, verdict: Verdict) -> AttemptEnd | None:
        settings, proof = self._context.settings, verdict.tier is Tier.DEADLOCK or verdict.doubted
        final = due is Due.END and settings.on_hang != "report"
        # Native frames take seconds and pause the rank, and a proof has no need of them.
        wanted = (*(verdict.culprits or verdict.suspects)[: MAX_NATIVE - 1], *verdict.waiting[:1])
        snapshot = self._sight.evidence(
            SnapshotRequest(capture=True, final=final, native=wanted if final and not proof else ())
        )
        confirmed = diagnose(snapshot)
        held_s = float("inf") if proof else 0.0
        if confirmed is None or policy.due(confirmed, snapshot.ranks, settings, held_s) < due:
            self._stall.postpone(self._clock.time)
            return None
        if final:
            self.verdict = confirmed
            return self._end(EventName.HANG_DETECTED, confirmed, snapshot)
        reported = self._stall.reported
        self._stall.done(due, verdict)
        if due is Due.SAVE:
            self._saved = confirmed, snapshot
            if reported:
                return None
        name, reason = (
            (EventName.HANG_DETECTED, "--on-hang is report")
            if due is Due.END
            else (EventName.STALL_DETECTED, "")
        )
        return self._sight.report(name, confirmed, snapshot, Decision(Action.REPORT, reason))

    def _end_for(self, ask: SnapshotRequest, name: EventName) -> AttemptEnd | None:
        snapshot = self._sight.evidence(ask)
        verdict = diagnose(snapshot) if snapshot.failed or snapshot.overheating else None
        if snapshot.failed and self._saved and timeouts.explains(*self._saved, snapshot):
            self.verdict = self._saved[0]
            return self._end(EventName.HANG_DETECTED, *self._saved)
        return self._end(name, verdict, snapshot) if verdict else None

    def withdraw(self) -> None:
        """The ending that it returned was not carried out."""
        self._stall.postpone(self._clock.time)

    def _end(self, name: EventName, verdict: Verdict, snapshot: Snapshot) -> AttemptEnd | None:
        # A scheduler signals the ranks and the watchdogs together.
        if self._context.signals.stops or any(
            summary.stopping for summary in self._sight.summaries()
        ):
            return None
        obstacle = self._sight.obstacle()
        if verdict.cause == Cause.NODE_LEFT and not obstacle:
            return self._sight.end(Outcome.REGROUP)
        decision = self._context.restarts.decide(verdict, snapshot, obstacle)
        return self._sight.report(name, verdict, snapshot, decision)
