"""Past and live runs, as `runs`, `explain` and `status` find them. A damaged one hides no other."""

import contextlib
import difflib
import itertools
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from pathlib import Path

from ddpwatch import text
from ddpwatch.model import EventName, UsageError, decode
from ddpwatch.report import run_finder
from ddpwatch.report.incidents import incident_file
from ddpwatch.report.incidents.archive import Archive
from ddpwatch.report.job_label import JobLabel
from ddpwatch.report.run_folder import STATUS
from ddpwatch.report.status import from_events, history
from ddpwatch.report.status.endings import RunEnding, ending_of, launch_failure
from ddpwatch.report.status.schema import RunState, RunStatus, VerdictStatus
from ddpwatch.settings import Settings

NOT_ANSWERING = "not_answering"
SILENT_S = 60.0  # a live run writes its status every 10 s
NODES_START_WITHIN = timedelta(minutes=1)
MAX_INCIDENT_BYTES = 4 << 20  # that are read only for the command of an old run
RUN_ID = re.compile(r"(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)(\d\d)-[0-9a-f]+", re.ASCII)
_TO_THE_SECOND = slice(len("20260102-030405"))


@dataclass(frozen=True, slots=True)
class RunRecord:
    folder: Path
    run_id: str
    ending: str  # a RunEnding; of a live run, its state or NOT_ANSWERING
    live: bool
    status: RunStatus | None
    error: str | None  # why status.json can't be read; `status` is then what the events tell

    @property
    def job(self) -> JobLabel:
        return self.status.job if self.status else JobLabel()

    @property
    def started(self) -> str | None:
        found = RUN_ID.fullmatch(self.run_id)
        return found and "{}-{}-{}T{}:{}:{}Z".format(*found.groups())

    @property
    def began(self) -> datetime:
        """This is finer than the id, which has whole seconds."""
        with contextlib.suppress(ValueError, OverflowError):
            if status := self.status:
                written = datetime.fromisoformat(status.timestamp.replace("Z", "+00:00"))
                lasted = timedelta(seconds=status.totals.duration_s)
                return written.astimezone(timezone.utc) - lasted
        return datetime.min.replace(tzinfo=timezone.utc)

    @property
    def shared_id(self) -> str | None:
        return self.status.shared_id if self.status else None

    @property
    def verdict(self) -> VerdictStatus | None:
        """Returns the latest that meant trouble. An old run has it only among its attempts."""
        if not self.status:
            return None
        ended = (attempt.verdict for attempt in reversed(self.status.attempts))
        return self.status.last_verdict or next(filter(None, ended), None)

    @property
    def causes(self) -> list[tuple[str, str]]:
        """Gives each as a name and in words, starting with the one that ended the run."""
        if not self.status:
            return []
        found = [(alarm.event, alarm.event) for alarm in self.status.alarms]
        if verdict := self.verdict:
            found.insert(0, (verdict.cause, history.describe(verdict)))
        if failure := launch_failure(self.status):
            found.insert(0, (str(EventName.LAUNCH_FAILED), failure))
        return found

    def goes_by(self, word: str) -> bool:
        return word in (self.job.name, self.job.job_id, self.job.job_name)


@dataclass(frozen=True, slots=True)
class _OldCommand:
    command: tuple[str, ...] | None = None


def _with_command(run: Path, status: RunStatus) -> RunStatus:
    """The first release saved the command only with an incident."""
    if status.job.command is None:
        with contextlib.suppress(OSError, ValueError):
            path = run / Archive.name(1) / incident_file.FILE
            command = decode(run_finder.read_file(path, MAX_INCIDENT_BYTES), _OldCommand).command
            return replace(status, job=JobLabel(command=command))
    return status


def read(run: Path) -> RunRecord:
    live = run_finder.is_live(run)  # before the read: a run unlocks after its last write
    status = None
    error = None
    try:
        status = run_finder.read_status(run)
    except (OSError, ValueError) as problem:
        reason = problem.strerror if isinstance(problem, OSError) else problem
        error = text.shorten(f"can't read {STATUS}: {reason}", 200)
        with contextlib.suppress(OSError):
            status = from_events.status_of(run_finder.read_file(run / run_finder.EVENTS))
    ending: str = RunEnding.KILLED if status or run_finder.has_lock_file(run) else RunEnding.UNKNOWN
    if status and status.state is RunState.FINISHED:
        ending = ending_of(status)
        live = False
    elif live and run_finder.unwritten_s(run) > SILENT_S:
        ending = NOT_ANSWERING
    elif live:
        ending = status.state if status else RunState.STARTING
    # A folder that was renamed still knows its id.
    run_id = status.run_id if status and not RUN_ID.fullmatch(run.name) else run.name
    status = status and _with_command(run, status)
    return RunRecord(run, text.unicode(run_id), str(ending), live, status, error)


def _second(run: Path) -> str:
    run_id = run.name if RUN_ID.fullmatch(run.name) else read(run).run_id
    return run_id[_TO_THE_SECOND] if RUN_ID.fullmatch(run_id) else ""


def newest_first(runs: Iterable[Path]) -> Iterator[RunRecord]:
    """Reads no more of them than are taken."""
    ordered = sorted(((_second(run), run) for run in runs), key=lambda pair: pair[0], reverse=True)
    for _, together in itertools.groupby(ordered, key=lambda pair: pair[0]):
        yield from sorted((read(run) for _, run in together), key=lambda r: r.began, reverse=True)


def most_telling(parts: Iterable[RunRecord]) -> RunRecord:
    """Picks one of a job's runs: that of a node which stayed to the end, and led if it can be."""

    def weigh(record: RunRecord) -> tuple[int, bool, bool, int, int]:
        status = record.status
        if status is None or not status.attempts:
            return -1, False, False, 0, 0
        is_known = record.ending != RunEnding.KILLED
        last = status.attempts[-1].attempt
        return last, is_known, status.has_judged, len(status.attempts), len(record.causes)

    return max(parts, key=weigh)


def _of_same_job(latest: RunRecord, earlier: Iterable[RunRecord]) -> Iterable[RunRecord]:
    """The runs of an earlier release share no id, so they are told by name and time."""
    job = latest.job.name, latest.job.job_id
    if latest.shared_id:
        return [latest, *(record for record in earlier if record.shared_id == latest.shared_id)]
    if not latest.status or not any(job):
        return [latest]
    by_node = {latest.status.node: latest}
    for record in itertools.takewhile(
        lambda r: latest.began - r.began < NODES_START_WITHIN, earlier
    ):
        if record.status and (record.job.name, record.job.job_id) == job:
            by_node.setdefault(record.status.node, record)
    return by_node.values()


def suggest(words: str, parent: Path) -> str:
    """Returns a command that reads the same runs."""
    where = "" if parent == Settings().dir else f" --dir {shlex.quote(str(parent))}"
    return f"`ddpwatch {words}{where}`"


def find(parent: Path, word: str) -> RunRecord:
    """Returns the run with that id, or else the latest of that name or job.

    With no word, the latest.
    """
    runs, unreadable = run_finder.all_runs(parent)
    if exact := [run for run in runs if run.name == word]:
        return read(exact[0])
    known: set[str | None] = set()
    for record in (records := newest_first(runs)):
        if word == record.run_id:
            return record
        if not word or record.goes_by(word):
            return most_telling(_of_same_job(record, records))
        known |= {record.run_id, record.job.title}
    if not runs:
        found = run_finder.why_no_runs(parent, unreadable)
        missing = f"no run {word!r}" if word else "no run"
        raise UsageError(f"{missing} in {str(parent)!r}: {found}")
    close = difflib.get_close_matches(word, filter(None, known), 1)
    advice = f"did you mean {close[0]!r}?" if close else f"{suggest('runs', parent)} lists them"
    raise UsageError(f"no run in {str(parent)!r} has the name or id {word!r}; {advice}")
