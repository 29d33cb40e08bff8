"""`ddpwatch runs`: the jobs in --dir, past and live, with the latest last."""

import contextlib
import json
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta

from rich.cells import cell_len

from ddpwatch import text
from ddpwatch.model import Exit, UsageError
from ddpwatch.report import job_records, run_finder, run_records
from ddpwatch.report.job_records import JobFilter, JobRecord
from ddpwatch.report.run_records import RunRecord
from ddpwatch.settings import Settings
from ddpwatch.settings.durations import parse_duration

ON_A_TERMINAL = 30  # runs
MAX_NAME = 40
MAX_CAUSE = 100
MAX_COMMAND = 200
_LONG = ("cause", "command")  # they get lines of their own where the terminal is too narrow


def _as_json(whole: JobRecord) -> dict[str, object]:
    record = whole.lead
    job = record.job
    status = record.status
    causes = whole.causes
    timed = status if status and status.totals.duration_s else None
    return {
        "run_id": record.run_id,
        "name": job.name,
        "command": job.command,
        "directory": job.directory,
        "user": job.user,
        "job_id": job.job_id,
        "job_name": job.job_name,
        "node": status and status.node,
        "nodes": whole.nodes,
        "run_ids": sorted(part.run_id for part in whole.parts),
        "started": record.started,
        "duration_s": timed and timed.totals.duration_s,
        "live": record.live,
        "ending": record.ending,
        "exit_code": status and status.exit_code,
        "command_exit_code": status and status.command_exit_code,
        "restarts": status and status.attempt,
        "lost_s": timed and timed.totals.lost_s,
        "lost_by_cause": dict(job_records.lost_by_cause([whole])),
        "step": status.step if status else None,
        "cause": causes[0][0] if causes else None,
        "alarms": whole.alarms,
        "folder": text.unicode(str(record.folder)),
        "error": record.error,
    }


def _ending(record: RunRecord) -> str:
    """`hung (124)`, or with the command's own exit code, `crashed (1; command 42)`."""
    words = record.ending.replace("_", " ")
    status = record.status
    if status is None or not status.exit_code:
        return words
    own = status.command_exit_code
    differs = f"; command {own}" if own and own != status.exit_code else ""
    return f"{words} ({status.exit_code}{differs})"


def _cells(whole: JobRecord) -> dict[str, str]:
    record = whole.lead
    job = record.job
    status = record.status
    nodes = whole.nodes
    totals = status and status.totals
    causes = filter(None, [*(words for _, words in whole.causes), record.error])
    cells = {
        "run": record.run_id,
        "name": text.shorten(job.title or "", MAX_NAME),
        "job": text.shorten(job.job_id or "", MAX_NAME),
        "node": f"{len(nodes)} nodes" if len(nodes) > 1 else text.shorten("".join(nodes), MAX_NAME),
        "took": text.duration(totals.duration_s) if totals and totals.duration_s else "",
        "ending": _ending(record),
        "step": str(status.step) if status and status.step else "",
        "restarts": str(status.attempt) if status else "",
        "lost": text.duration(totals.lost_s) if totals and totals.lost_s else "",
        "cause": text.shorten("; ".join(causes), MAX_CAUSE),
        "command": text.shorten(job.command_line, MAX_COMMAND),
    }
    return {title: text.printable(cell) for title, cell in cells.items()}


def _width(cell: str) -> int:
    return len(cell) if cell.isascii() else cell_len(cell)


def _table(jobs: Sequence[JobRecord], columns: int | None) -> Iterator[str]:
    """Lays the table out by hand, since rich takes a millisecond for each row."""
    rows = list(map(_cells, jobs))
    widths = {title: max(len(title), *(_width(row[title]) for row in rows)) for title in rows[0]}
    if not any(row["job"] for row in rows):
        del widths["job"]
    hosts = {node for job in jobs for node in job.nodes}
    if len(hosts) < 2 and all(len(job.nodes) < 2 for job in jobs):
        del widths["node"]
    below = _LONG if columns and sum(widths.values()) + 2 * (len(widths) - 1) > columns else ()
    widths = {title: width for title, width in widths.items() if title not in below}

    def line(row: dict[str, str]) -> str:
        cells = ((row[title] or "-", width) for title, width in widths.items())
        return "  ".join(cell + " " * (width - _width(cell)) for cell, width in cells).rstrip()

    yield line({title: title for title in widths})
    for row in rows:
        yield line(row)
        yield from (f"    {title:7}  {row[title]}" for title in below if row[title])


def _moment(flag: str, word: str | None) -> datetime | None:
    """Reads a local date or time, or how long ago. --until takes in the whole of its day."""
    if word is None:
        return None
    with contextlib.suppress(ValueError, OverflowError):
        day = date.fromisoformat(word.strip()) + timedelta(days=flag == "--until")
        return datetime.combine(day, time()).astimezone()
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(word.strip().replace("Z", "+00:00")).astimezone()
    with contextlib.suppress(ValueError):
        if not word.strip().isdecimal():
            return datetime.now().astimezone() - timedelta(seconds=parse_duration(word))
    raise UsageError(
        f"{flag}: {text.shorten(word, 40)!r} is not a date or an age; write 2026-03-01,"
        " 2026-03-01T14:00 or 7d"
    )


def _note(words: str) -> None:
    sys.stdout.flush()
    print(text.printable(f"ddpwatch: {words}"), file=sys.stderr)


def _note_losses(jobs: Sequence[JobRecord]) -> None:
    if lost := job_records.lost_by_cause(jobs):
        each = ", ".join(f"{text.duration(seconds)} to {cause}" for cause, seconds in lost)
        _note(f"{text.duration(sum(seconds for _, seconds in lost))} lost in all: {each}")


def main(arguments: Namespace, settings: Settings) -> int:
    wanted = JobFilter(
        _moment("--since", arguments.since),
        _moment("--until", arguments.until),
        arguments.typed_name,
        arguments.failed,
    )
    runs, unreadable = run_finder.all_runs(settings.dir)
    on_terminal = sys.stdout.isatty() and not arguments.json
    jobs = list(filter(wanted, job_records.join(run_records.newest_first(runs))))[::-1]
    shown = jobs[-ON_A_TERMINAL:] if on_terminal else jobs
    if arguments.json:
        print(json.dumps(list(map(_as_json, shown))))  # ASCII can't steer a terminal
    elif shown:
        columns = shutil.get_terminal_size().columns if on_terminal else None
        print("\n".join(_table(shown, columns)))
    if not runs:
        found = run_finder.why_no_runs(settings.dir, unreadable)
        _note(f"no runs in {str(settings.dir)!r}: {found}")
    elif unreadable:
        _note(run_finder.about_unreadable(unreadable))
    if runs and not jobs:
        _note(f"none of the {text.count(len(runs), 'run')} fits these filters")
    if len(jobs) > len(shown):
        _note(f"these are the latest of {len(jobs)} runs; a pipe, as into `less`, gets them all")
    if arguments.json:
        return Exit.SUCCESS
    _note_losses(jobs)
    if troubled := [job.lead for job in shown if job.has_failed or job.alarms]:
        command = run_records.suggest(f"explain {troubled[-1].run_id}", settings.dir)
        _note(f"{command} tells what went wrong in the latest run that had trouble")
    return Exit.SUCCESS
