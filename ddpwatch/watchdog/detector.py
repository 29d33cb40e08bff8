"""The diagnose step: observes a stall closely, and confirms its verdict on full evidence."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from ddpwatch.diagnose.alarms import ruin
from ddpwatch.diagnose.decide import policy
from ddpwatch.diagnose.decide.policy import Due
from ddpwatch.diagnose.decide.stall import Clock, Stall
from ddpwatch.diagnose.diagnosis import diagnose
from ddpwatch.diagnose.evidence import node_summary
from ddpwatch.diagnose.gate import timeouts
from ddpwatch.model import (
    Action,
    Decision,
    DetailLevel,
    End,
    Event,
    EventName,
    Outcome,
    Ruin,
    Snapshot,
    Tier,
    Verdict,
)
from ddpwatch.model.nodes import NodeSummary, SnapshotRequest
from ddpwatch.settings import Settings
from ddpwatch.watchdog.job_view import Conclusion, Detection

MAX_NATIVE_STACKS = 4
TIMEOUT_TO_EXIT_S = 5.0  # torch's timeout looks like progress, until the rank fails of it


class RankSource(Protocol):
    """Where a detector reads ranks: OneNode, or a Leader for all nodes."""

    def summaries(self) -> Sequence[NodeSummary]: ...

    def set_detail(self, detail: DetailLevel, pause: str | None) -> None: ...

    def snapshot(self) -> Snapshot | None:
        """Returns None while some node's part has yet to come in."""

    def evidence(self, request: SnapshotRequest) -> Snapshot: ...

    def obstacle(self) -> str | None:
        """Says why no next attempt could be started."""

    def emit(self, event: Event) -> None: ...


class Detector:
    """Called once a tick. Every verdict that it returns was reached on evidence with all stacks."""

    def __init__(self, settings: Settings, clock: Clock, source: RankSource) -> None:
        self._settings = settings
        self._clock = clock
        self._source = source
        self._stall = Stall(settings)
        self._before_timeout: tuple[Verdict, Snapshot] | None = None
        self._stalled_at = 0.0
        self._out_of_reach = False
        self.verdict: Verdict | None = None  # on the present stall
        self.pause: str | None = None

    def diagnose(self, summaries: Sequence[NodeSummary], ruined: Ruin | None) -> Conclusion | None:
        """`ruined` says why the job must be ended for its weights, if it must."""
        outcomes = {summary.outcome for summary in summaries}
        if Outcome.FAILED in outcomes:
            return self._diagnose_failure(EventName.RANK_CRASHED)
        if ruined:
            evidence = replace(self._source.evidence(SnapshotRequest(capture=True)), ruin=ruined)
            return self._fault(Detection(EventName.JOB_RUINED, ruin.verdict(ruined), evidence))
        if outcomes == {Outcome.SUCCEEDED}:
            return Conclusion(End.SUCCEEDED)
        if Outcome.REGROUP in outcomes and Outcome.SUCCEEDED not in outcomes:
            return Conclusion(End.REGROUP)
        if any(summary.overheating for summary in summaries):
            return self._diagnose_failure(EventName.JOB_OVERHEATED)
        self.pause = node_summary.pause(summaries)
        detail = node_summary.detail(summaries)
        self._source.set_detail(detail, self.pause)
        if self.pause:
            self.verdict = None
            if self._clock.idle:
                self._end_stall()
            return None
        readable = detail and not any(summary.clash for summary in summaries)
        snapshot = self._source.snapshot() if readable else Snapshot(())
        self._out_of_reach = any(summary.out_of_reach for summary in summaries)
        if self._out_of_reach and snapshot and not any(r.distributed for r in snapshot.ranks):
            snapshot = Snapshot(())  # it has only a launcher, which waits for ranks elsewhere
        return self._diagnose_stall(snapshot, stalled=bool(detail)) if snapshot else None

    def postpone(self) -> None:
        self._stall.postpone(self._clock.time)

    def _end_stall(self) -> None:
        """What stalled has finished or was interrupted, so the next stall is another."""
        self._before_timeout = None
        if event := self._stall.clear(None, stalled=False):
            self._source.emit(event)

    def _diagnose_stall(self, snapshot: Snapshot, *, stalled: bool) -> Conclusion | None:
        now = self._clock.time
        stall = self._stall
        self.verdict = verdict = diagnose(snapshot)
        if verdict and verdict.stalled_s >= 2:
            self._stalled_at = now
        elif self._before_timeout and now - self._stalled_at < TIMEOUT_TO_EXIT_S:
            return None
        else:
            self._before_timeout = None
        for event in filter(None, (stall.clear(verdict, stalled), stall.timeout_warning(verdict))):
            self._source.emit(event)
        due = stall.due(now, verdict, snapshot.ranks)
        return self._confirm(due, verdict) if due and verdict else None

    def _confirm(self, due: Due, verdict: Verdict) -> Conclusion | None:
        proof = verdict.tier is Tier.DEADLOCK or verdict.doubted
        final = due is Due.END and self._settings.on_hang != "report" and not self._out_of_reach
        # Native frames take seconds and pause the rank, and a proof has no need of them.
        named = (verdict.culprits or verdict.suspects)[: MAX_NATIVE_STACKS - 1]
        native = (*named, *verdict.waiting[:1]) if final and not proof else ()
        snapshot = self._source.evidence(SnapshotRequest(capture=True, final=final, native=native))
        confirmed = diagnose(snapshot)
        held_s = float("inf") if proof else 0.0
        if confirmed is None or policy.due(confirmed, snapshot.ranks, self._settings, held_s) < due:
            self.postpone()
            return None
        if final:
            self.verdict = confirmed
            return self._fault(Detection(EventName.HANG_DETECTED, confirmed, snapshot))
        reported = self._stall.reported
        self._stall.done(due, verdict)
        if due is Due.SAVE:
            self._before_timeout = confirmed, snapshot
            if reported:
                return None
        name = EventName.HANG_DETECTED if due is Due.END else EventName.STALL_DETECTED
        why = "the ranks are out of reach" if self._out_of_reach else "--on-hang is report"
        decision = Decision(Action.REPORT, why if due is Due.END else "")
        return Conclusion(None, Detection(name, confirmed, snapshot), decision)

    def _diagnose_failure(self, name: EventName) -> Conclusion | None:
        failed = name is EventName.RANK_CRASHED
        saved = self._before_timeout
        snapshot = self._source.evidence(SnapshotRequest(capture=True, final=True, failed=failed))
        verdict = diagnose(snapshot) if snapshot.failed or snapshot.overheating else None
        if snapshot.failed and saved and timeouts.explains(*saved, snapshot):
            self.verdict = saved[0]
            return self._fault(Detection(EventName.HANG_DETECTED, *saved))
        return self._fault(Detection(name, verdict, snapshot)) if verdict else None

    def _fault(self, detection: Detection) -> Conclusion | None:
        if any(summary.stopping for summary in self._source.summaries()):
            return None  # another node was signalled, which explains its ranks' end
        return Conclusion(End.FAULT, detection, obstacle=self._source.obstacle())
