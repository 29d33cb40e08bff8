"""Reports a verdict: saves its incident, and logs its event."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from ddpwatch import masking, text
from ddpwatch.model import (
    SCHEMA,
    Action,
    Decision,
    Event,
    EventName,
    Incident,
    Snapshot,
    Verdict,
    VerdictEvent,
    WorkAtRisk,
)
from ddpwatch.report import console
from ddpwatch.report.events.log import EventLog
from ddpwatch.report.incidents import excerpts, incident_file
from ddpwatch.report.incidents.archive import Archive
from ddpwatch.report.incidents.saver import Saver
from ddpwatch.report.run_folder import RunFolder


class Reporter:
    """Reports stalls and crashes, on the loop's thread.

    Each gets one incident folder, which later reports rewrite. `report` returns once the evidence
    is on disk, or the Saver has given up.
    """

    def __init__(
        self,
        run: RunFolder,
        events: EventLog,
        command: Sequence[str],
        on_saved: Callable[[Path, Incident], None],
    ) -> None:
        self._run = run
        self._events = events
        self._command = masking.redact_command(command)
        self._saver = Saver(run.path, events, on_saved)
        self._number = 0
        self._incident: Incident | None = None

    def close(self) -> None:
        """The run is over. Waits for the pages that are still being written."""
        self._saver.close()

    @property
    def verdict(self) -> Verdict | None:
        """Returns the latest verdict that was reported for the current stall or crash."""
        return self._incident.verdict if self._incident else None

    def end_stall(self) -> None:
        """The stall is over; the next is another incident."""
        self._incident = None

    def report(
        self,
        name: EventName,
        verdict: Verdict,
        snapshot: Snapshot,
        decision: Decision,
        environment: Mapping[str, str],
        leader: str | None = None,
        at_risk: WorkAtRisk | None = None,
    ) -> None:
        """With `leader`, the verdict is that node's, and `snapshot` is this node's part."""
        self._number += self._incident is None
        outcome = _outcome(decision, sum(rank.alive for rank in snapshot.ranks))
        live_pid = next((rank.pid for rank in snapshot.ranks if rank.alive), None)
        self._incident = Incident(
            SCHEMA,
            self._events.identity.attempt,
            decision.action,
            verdict,
            snapshot.ranks,
            snapshot.gpus,
            snapshot.versions,
            snapshot.failed,
            snapshot.overheating,
            run_id=self._run.id,
            node=self._events.identity.node,
            timestamp=datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
            outcome=outcome,
            command=self._command,
            environment=incident_file.scrub_environment(environment),
            cut_off=snapshot.cut_off,
            leader=leader,
            excerpts=excerpts.capture(verdict, live_pid),
            blocks=snapshot.blocks,
            difference=snapshot.difference,
            links=snapshot.links,
            forecast=decision.forecast,
            at_risk=at_risk,
            ruin=snapshot.ruin,
        )
        failure = self._saver.save(self._number, self._incident)
        folder = self._run.path / Archive.name(self._number)
        evidence = f"{self._run.shown / folder.name}/"
        evidence += f" (not saved: {failure})" if failure else ""
        lines = console.incident_lines(self._incident, evidence)
        message = f"{verdict.tier}: {verdict.summary}"
        where = next(iter(verdict.where), None)
        if name is EventName.STALL_DETECTED:
            stalled = f"no progress for {text.duration(verdict.stalled_s)}"
            lines[0] = f"{stalled}; {lines[0]}"
            message = f"{stalled}: {verdict.summary}"
            if where:
                message += (
                    f"; rank {where.rank} is at {console.short_path(where.file)}:{where.line}"
                )
            message += f"; not ended, since {verdict.unless}" if verdict.unless else ""
        fields = {
            "tier": verdict.tier,
            "cause": verdict.cause,
            "culprits": verdict.culprits,
            "suspects": verdict.suspects,
            "waiting": verdict.waiting,
            "file": where and where.file,
            "line": where and where.line,
            "phase": where and where.phase,
            "advice": verdict.advice,
            "gpu": verdict.gpu,
            "link": verdict.link,
            "nodes": verdict.nodes,
            "unless": verdict.unless,
            "divergence": verdict.divergence,
            "forecast": decision.forecast,
            "stalled_s": verdict.stalled_s,
            "action": decision.action,
            "incident": folder,
        }
        event = VerdictEvent(name, message, fields, incident=self._incident, folder=folder)
        # Shown once the ranks are gone, so that their last output does not bury it.
        self._events.emit(event, lines=lines, hold=decision.action is not Action.REPORT)

    def withdraw(self) -> None:
        """Records that the job resumed before the announced kill or restart, and is left alone."""
        self._events.release()
        message = "the job moved before it was signalled, so it is left alone"
        self._events.emit(Event(EventName.VERDICT_WITHDRAWN, message))
        self._amend(Action.REPORT, f"none: {message}")
        self.end_stall()

    def overrule(self, reason: str) -> None:
        """Records that the announced restart is cancelled."""
        self._events.emit(Event(EventName.RESTART_CANCELLED, f"not restarting after all: {reason}"))
        self._amend(Action.KILL, f"not restarting: {reason}")

    def _amend(self, action: Action, outcome: str) -> None:
        if self._incident:
            self._incident = replace(self._incident, action=action, outcome=outcome, forecast=None)
            self._saver.save(self._number, self._incident)


def _outcome(decision: Decision, live: int) -> str:
    if decision.action is Action.REPORT:
        return f"none: {decision.reason}" if decision.reason else "none yet"
    stopped = f"stopped {text.count(live, 'rank')}; " if live else ""
    if decision.action is Action.RESTART:
        return f"{stopped}restarting ({decision.reason})"
    return f"{stopped}not restarting: {decision.reason}"
