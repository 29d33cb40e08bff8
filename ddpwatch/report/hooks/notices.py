"""What --notify tells, and what it leaves out. Pure: every method is told the time."""

import signal
from dataclasses import dataclass, replace
from pathlib import Path

from ddpwatch.model import Action, AlarmEvent, Incident, Level, StrEnum
from ddpwatch.report.status.endings import RunEnding, ending_of_processes
from ddpwatch.report.status.schema import RunState, RunStatus

REPEAT_AFTER_S = 3600.0
MAX_VERDICTS = 6  # within REPEAT_AFTER_S; the one that ends the job is told regardless
RECOVERED_AFTER_S = 30.0  # of training, so that a job in a crash loop never seems to recover
HOLD_S = 10.0  # how long a verdict that ends the job waits, to be told with the exit code


class Sequel(StrEnum):
    """What came of a job's trouble."""

    RECOVERED = "recovered"
    FINISHED = "finished"
    GAVE_UP = "gave_up"
    STOPPED = "stopped"


_SEQUELS = {
    RunEnding.FINISHED: Sequel.FINISHED,
    RunEnding.HUNG_AT_EXIT: Sequel.FINISHED,
    RunEnding.STOPPED: Sequel.STOPPED,
}


@dataclass(frozen=True)
class Notice:
    """One post: a verdict, an alarm or a sequel, or the last verdict together with its sequel."""

    incident: Incident | None = None
    folder: Path | None = None
    alarm: AlarmEvent | None = None
    sequel: Sequel | None = None
    saved_step: int | None = None  # of the rescue that the run has left
    untold: int = 0  # verdicts that were left out since the last post


class Notices:
    """Each method returns what is to be posted now, if anything. It is not thread-safe."""

    def __init__(self, *, sidecar: bool) -> None:
        """Under a sidecar, ending an attempt is not giving up: somebody else starts the next."""
        self._sidecar = sidecar
        self._verdicts_at: dict[object, float] = {}
        self._alarms_at: dict[str, float] = {}
        self._held: tuple[float, Path, Incident] | None = None
        self._untold = 0
        self._owes_recovery = self._owes_ending = False
        self._saved_step: int | None = None
        self._trained_s = 0.0  # at the last verdict

    def of_verdict(
        self, now: float, status: RunStatus, folder: Path, incident: Incident
    ) -> Notice | None:
        self._held = None
        self._trained_s = status.totals.training_s
        if incident.leader:
            return None
        if incident.action is Action.KILL and not self._sidecar:
            self._held = now, folder, incident
            return None
        # A healthy job may stall at every checkpoint, and a broken one crash at every start.
        told = {key: at for key, at in self._verdicts_at.items() if now - at < REPEAT_AFTER_S}
        if _signature(incident) in told or len(told) >= MAX_VERDICTS:
            self._untold += 1
            return None
        self._verdicts_at = told | {_signature(incident): now}
        self._owes_recovery = self._owes_ending = True
        return self._notice(incident, folder)

    def of_alarm(self, now: float, alarm: AlarmEvent) -> Notice | None:
        if alarm.name in self._alarms_at and now - self._alarms_at[alarm.name] < REPEAT_AFTER_S:
            return None
        self._alarms_at[alarm.name] = now
        # Not for a warning: every node of a large job may have raised it.
        self._owes_ending |= alarm.level is Level.ERROR
        return Notice(alarm=alarm)

    def note_kept(self, step: int) -> None:
        self._saved_step = step

    def follow_up(self, now: float, status: RunStatus, *, exiting: bool) -> Notice | None:
        """Call it every few seconds, and with `exiting` after the last verdict and alarm."""
        ending = ending_of_processes(status)
        waits = status.state is RunState.WAITING
        # Only rank 0's node tells of a preemption, and nobody is told of their own Ctrl+C.
        is_stopped = ending is RunEnding.STOPPED and status.exit_code != 128 + signal.SIGINT
        is_first_node = any(rank.rank == 0 for rank in status.ranks) or not status.ranks
        is_preempted = is_stopped and self._saved_step is not None and is_first_node
        over = exiting
        if self._sidecar:
            over = is_preempted or (waits and ending is RunEnding.FINISHED)
        held_at, folder, incident = self._held or (now, None, None)
        if over and (incident or self._owes_ending or is_preempted):
            self._held = None
            self._owes_recovery = False
            self._owes_ending = False
            step = self._saved_step
            self._saved_step = None
            notice = self._notice(incident, folder, _SEQUELS.get(ending, Sequel.GAVE_UP))
            return replace(notice, saved_step=None if ending is RunEnding.FINISHED else step)
        if now - held_at >= HOLD_S:
            self._held = None
            self._owes_ending = True
            return self._notice(incident, folder)
        trains = status.state is RunState.RUNNING and not self._held
        trained_s = status.totals.training_s - self._trained_s
        if self._owes_recovery and trains and trained_s >= RECOVERED_AFTER_S:
            self._owes_recovery = False
            return self._notice(None, None, Sequel.RECOVERED)
        return None

    def undelivered(self, notice: Notice) -> None:
        """Its like may then be told again."""
        self._untold += notice.untold
        if notice.incident:
            self._verdicts_at.pop(_signature(notice.incident), None)
        if notice.alarm:
            self._alarms_at.pop(notice.alarm.name, None)

    def _notice(
        self, incident: Incident | None, folder: Path | None, sequel: Sequel | None = None
    ) -> Notice:
        untold = self._untold
        self._untold = 0
        return Notice(incident, folder, sequel=sequel, untold=untold)


def _signature(incident: Incident) -> object:
    """The outcome of a restart has its number, which makes no verdict a new one."""
    verdict = incident.verdict
    outcome = incident.action is Action.REPORT and incident.outcome
    return verdict.tier, verdict.cause, verdict.culprits, incident.action, outcome
