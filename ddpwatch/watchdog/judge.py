"""Decides, tick by tick, what becomes of an attempt, whether it has one node or many."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ddpwatch.diagnose import policy, pulses
from ddpwatch.diagnose.diagnosis import diagnose
from ddpwatch.diagnose.gate import timeouts
from ddpwatch.diagnose.policy import Due
from ddpwatch.diagnose.stall import Stall
from ddpwatch.diagnose.stragglers import Stragglers
from ddpwatch.model import Action, Decision, Look, Notice, Outcome, Snapshot, Tier, Verdict
from ddpwatch.model.nodes import Ask, Pulse
from ddpwatch.watchdog.node import Node
from ddpwatch.watchdog.parts import Parts

MOST_NATIVE = 4
LEAVING_S = 5.0  # from torch's timeout, which looks like progress, to the failure that it causes


@dataclass(frozen=True, slots=True)
class Ending:
    outcome: Outcome  # RUNNING if a signal or a verdict ended it
    decision: Decision | None = None


class Sight(Protocol):
    """The ranks that a judge can see, and the way to make its rulings known."""

    def pulses(self) -> Sequence[Pulse]: ...

    def direct(self, look: Look, pause: str | None) -> None: ...

    def snapshot(self) -> Snapshot | None:
        """None while some of it has yet to come in."""

    def evidence(self, ask: Ask) -> Snapshot: ...

    def obstacle(self) -> str | None:
        """Why no next attempt could be started."""

    def say(self, notice: Notice) -> None: ...

    def report(
        self, event: str, verdict: Verdict, snapshot: Snapshot, decision: Decision
    ) -> Ending | None:
        """Returns the ending, if the decision is one and needs nobody's consent."""

    def end(self, outcome: Outcome) -> Ending | None:
        """The same, for an ending without a verdict."""


class OneNode:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._stragglers = Stragglers()

    def pulses(self) -> Sequence[Pulse]:
        return [self._node.pulse]

    def direct(self, look: Look, pause: str | None) -> None:
        node = self._node
        node.direct(look, pause)
        for notice in self._stragglers.update(node.clock.time, node.ranks, node.snapshot.gpus):
            node.say(notice)

    def snapshot(self) -> Snapshot | None:
        return self._node.snapshot

    def evidence(self, ask: Ask) -> Snapshot:
        return self._node.evidence(ask)

    def obstacle(self) -> str | None:
        return None

    def say(self, notice: Notice) -> None:
        self._node.say(notice)

    def report(
        self, event: str, verdict: Verdict, snapshot: Snapshot, decision: Decision
    ) -> Ending | None:
        self._node.report(event, verdict, snapshot, decision)
        return None if decision.action is Action.REPORT else Ending(Outcome.RUNNING, decision)

    def end(self, outcome: Outcome) -> Ending | None:
        return Ending(outcome)


class Judge:
    def __init__(self, parts: Parts, node: Node, sight: Sight) -> None:
        self._parts, self._clock, self._sight = parts, node.clock, sight
        self._stall = Stall(parts.settings)
        self._saved: tuple[Verdict, Snapshot] | None = None  # just before torch's timeout
        self._stalled_at = 0.0
        self.verdict: Verdict | None = None  # on the present stall
        self.pause: str | None = None

    def tick(self) -> Ending | None:
        sight = self._sight
        beats = sight.pulses()
        outcomes = {pulse.outcome for pulse in beats}
        if Outcome.FAILED in outcomes:
            return self._end_for(Ask(capture=True, final=True, failed=True), "rank_crashed")
        if outcomes == {Outcome.SUCCEEDED}:
            return sight.end(Outcome.SUCCEEDED)
        if Outcome.REGROUP in outcomes and Outcome.SUCCEEDED not in outcomes:
            return sight.end(Outcome.REGROUP)
        if any(pulse.overheating for pulse in beats):
            return self._end_for(Ask(capture=True, final=True), "job_overheated")

        self.pause, look = pulses.pause(beats), pulses.look(beats)
        sight.direct(look, self.pause)
        if self.pause:
            self.verdict = None
            return None
        snapshot: Snapshot | None = Snapshot(())
        if look and not any(pulse.clash for pulse in beats):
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
        for notice in (
            self._stall.clear(verdict, bool(look)),
            self._stall.timeout_warning(verdict),
        ):
            if notice:
                sight.say(notice)
        due = self._stall.due(self._clock.time, verdict, snapshot.ranks)
        return self._act(due, verdict) if due and verdict else None

    def _act(self, due: Due, verdict: Verdict) -> Ending | None:
        settings, proof = self._parts.settings, verdict.tier is Tier.DEADLOCK or verdict.doubted
        final = due is Due.END and settings.on_hang != "report"
        # Native frames take seconds and pause the rank, and a proof has no need of them.
        wanted = (*(verdict.culprits or verdict.suspects)[: MOST_NATIVE - 1], *verdict.waiting[:1])
        snapshot = self._sight.evidence(
            Ask(capture=True, final=final, native=wanted if final and not proof else ())
        )
        confirmed = diagnose(snapshot)
        held_s = float("inf") if proof else 0.0
        if confirmed is None or policy.due(confirmed, snapshot.ranks, settings, held_s) < due:
            self._stall.postpone(self._clock.time)
            return None
        if final:
            self.verdict = confirmed
            return self._end("hang_detected", confirmed, snapshot)
        reported = self._stall.reported
        self._stall.done(due, verdict)
        if due is Due.SAVE:
            self._saved = confirmed, snapshot
            if reported:
                return None
        event, reason = (
            ("hang_detected", "--on-hang is report") if due is Due.END else ("stall_detected", "")
        )
        return self._sight.report(event, confirmed, snapshot, Decision(Action.REPORT, reason))

    def _end_for(self, ask: Ask, event: str) -> Ending | None:
        snapshot = self._sight.evidence(ask)
        verdict = diagnose(snapshot) if snapshot.failed or snapshot.overheating else None
        if snapshot.failed and self._saved and timeouts.explains(*self._saved, snapshot):
            self.verdict = self._saved[0]
            return self._end("hang_detected", *self._saved)
        return self._end(event, verdict, snapshot) if verdict else None

    def withdraw(self) -> None:
        """The ending that it returned was not carried out."""
        self._stall.postpone(self._clock.time)

    def _end(self, event: str, verdict: Verdict, snapshot: Snapshot) -> Ending | None:
        # A scheduler signals the ranks and the watchdogs together.
        if self._parts.signals.stops or any(pulse.stopping for pulse in self._sight.pulses()):
            return None
        obstacle = self._sight.obstacle()
        if verdict.cause == "node_left" and not obstacle:
            return self._sight.end(Outcome.REGROUP)
        decision = self._parts.restarts.decide(verdict, snapshot, obstacle)
        return self._sight.report(event, verdict, snapshot, decision)
