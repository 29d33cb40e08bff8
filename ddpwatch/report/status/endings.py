"""How a run ended, in a word."""

from ddpwatch.model import EventName, Exit, StrEnum
from ddpwatch.report.status.schema import RunStatus


class RunEnding(StrEnum):
    FINISHED = "finished"
    CRASHED = "crashed"
    HUNG = "hung"
    HUNG_AT_EXIT = "hung_at_exit"
    RUINED = "ruined"
    HARDWARE = "hardware"
    STOPPED = "stopped"
    FAILED = "failed"
    KILLED = "killed"  # ddpwatch itself was, so it recorded no ending
    UNKNOWN = "unknown"  # its files can't be read


_BY_EXIT_CODE: dict[int | None, RunEnding] = {
    Exit.SUCCESS: RunEnding.FINISHED,
    Exit.HARDWARE: RunEnding.HARDWARE,
    Exit.RUINED: RunEnding.RUINED,
    Exit.HUNG_AT_EXIT: RunEnding.HUNG_AT_EXIT,
    Exit.HUNG: RunEnding.HUNG,
}
_RUIN = (EventName.WEIGHTS_NOT_FINITE, EventName.REPLICAS_DIVERGED)
_BY_OUTCOME = {
    "succeeded": RunEnding.FINISHED,
    "crashed": RunEnding.CRASHED,
    "hung": RunEnding.HUNG,
    "overheated": RunEnding.HARDWARE,
    "stopped": RunEnding.STOPPED,
}


def launch_failure(status: RunStatus) -> str | None:
    failures = [e.message for e in status.events if e.event == EventName.LAUNCH_FAILED]
    return failures[-1] if failures else None


def ending_of(status: RunStatus) -> RunEnding:
    """Tells how a run that ddpwatch saw to its end has ended, or a sidecar's last attempt."""
    ending = ending_of_processes(status)
    is_ruined = any(alarm.event in _RUIN for alarm in status.alarms)
    return RunEnding.RUINED if is_ruined and ending is RunEnding.FINISHED else ending


def ending_of_processes(status: RunStatus) -> RunEnding:
    code = status.exit_code
    outcome = status.attempts[-1].outcome if status.attempts else "stopped"
    if launch_failure(status):
        return RunEnding.FAILED
    if code is None:
        return _BY_OUTCOME.get(outcome, RunEnding.FAILED)
    # A crashed command's own code, passed on, may look like one of ours.
    if not (outcome == "crashed" and code == status.command_exit_code):
        if code in _BY_EXIT_CODE:
            return _BY_EXIT_CODE[code]
        if code > 128:
            return RunEnding.STOPPED
    return RunEnding.CRASHED if outcome == "crashed" else RunEnding.FAILED
