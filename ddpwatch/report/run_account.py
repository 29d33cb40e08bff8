"""One run as a few lines of text: how it ended, which job it was, and what else went wrong."""

import signal
from collections.abc import Iterator

from ddpwatch import text
from ddpwatch.model import JOB_ALARMS, EventName, Level
from ddpwatch.report import console
from ddpwatch.report.run_records import NOT_ANSWERING, RunRecord
from ddpwatch.report.status import history, summary
from ddpwatch.report.status.endings import RunEnding
from ddpwatch.report.status.schema import RunStatus

MAX_EVENTS = 6
# The heading, the alarms and the incidents tell of these.
_TOLD = {
    *JOB_ALARMS,
    *history.OUTCOMES,
    EventName.STALL_DETECTED,
    EventName.JOB_RESTARTING,
    EventName.JOB_FINISHED,
}
_SIGNALS = {128 + number: number.name for number in signal.Signals}
_MEANINGS: dict[str, str] = {
    RunEnding.KILLED: "ddpwatch was killed outright, or its machine was lost. Look for a time"
    " limit or a lack of memory in `sacct`, `kubectl describe pod` or `dmesg`",
    RunEnding.HUNG_AT_EXIT: "training finished, but a rank hung while exiting",
    RunEnding.HARDWARE: "a hardware fault: try another node, and run `ddpwatch doctor` on this one",
    NOT_ANSWERING: "ddpwatch is suspended, its disk is full, or its machine was lost just now",
}


def _times(record: RunRecord, status: RunStatus) -> Iterator[tuple[str, str]]:
    if record.started:
        yield "started", f"{console.moment(record.started)} on {status.node}"
    if record.ending in (RunEnding.KILLED, NOT_ANSWERING):
        yield "last seen", f"{console.moment(status.timestamp)}, when it was {status.state}"
    if not record.error:
        attempts = text.count(status.attempt + 1, "attempt")
        yield "time", f"{attempts}; {summary.time_spent(status.totals)}"
    if status.at_risk and record.ending == RunEnding.KILLED:
        yield "at risk", console.work_at_risk(status.at_risk)


def _heading(record: RunRecord) -> str:
    name = f" ({record.job.title})" if record.job.title else ""
    heading = f"run {record.run_id}{name}: {record.ending.replace('_', ' ')}"
    if record.status and (code := record.status.exit_code) is not None:
        by = (
            f" by {_SIGNALS[code]}"
            if record.ending == RunEnding.STOPPED and code in _SIGNALS
            else ""
        )
        heading += f"{by}, exit code {code}"
        if (own := record.status.command_exit_code) and own != code:
            heading += f"; the command's own was {own}"
    return heading


def lines(record: RunRecord) -> Iterator[str]:
    status = record.status
    rows = record.job.rows()
    if status:
        rows += _times(record, status)
    notes = [_MEANINGS.get(record.ending), record.error]
    if record.ending == RunEnding.CRASHED and not record.job.output:
        notes.append("ddpwatch keeps no output of the job; see its terminal or scheduler's log")
    rows += [("note", note) for note in notes if note]
    yield _heading(record)
    yield from console.aligned([*rows, ("folder", str(record.folder))])
    if status is None:
        return
    notable = [
        f"{console.moment(event.timestamp)}  {event.message}"
        for event in status.events
        if event.event == EventName.RESCUE_SAVED
        or (event.level != Level.INFO and event.event not in _TOLD)
    ]
    if notable:
        yield from ("", *notable[-MAX_EVENTS:])
    for alarm in status.alarms:
        name = f"{alarm.event}, {console.moment(alarm.timestamp)}"
        yield from ("", *console.alarm_lines(name, alarm.message))
