"""`ddpwatch runs [--json]`: the runs in --dir, past and live, with the latest last."""

import io
import itertools
import json
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from ddpwatch import text
from ddpwatch.model import Exit
from ddpwatch.report import run_finder, run_records
from ddpwatch.report.run_records import RunRecord
from ddpwatch.report.status.endings import RunEnding
from ddpwatch.settings import Settings

ON_A_TERMINAL = 30  # runs
MAX_NAME, MAX_CAUSE, MAX_COMMAND = 40, 100, 200
_LONG = ("cause", "command")  # they get lines of their own where the terminal is too narrow
_NO_FAULT = (RunEnding.FINISHED, RunEnding.STOPPED)


def _as_json(record: RunRecord) -> dict[str, object]:
    job, status, causes = record.job, record.status, record.causes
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
        "started": record.started,
        "duration_s": timed and timed.totals.duration_s,
        "live": record.live,
        "ending": record.ending,
        "exit_code": status and status.exit_code,
        "command_exit_code": status and status.command_exit_code,
        "restarts": status and status.attempt,
        "lost_s": timed and timed.totals.lost_s,
        "cause": causes[0][0] if causes else None,
        "alarms": [alarm.event for alarm in status.alarms] if status else [],
        "folder": text.unicode(str(record.folder)),
        "error": record.error,
    }


def _ending(record: RunRecord) -> str:
    """`hung (124)`, or with the command's own exit code, `crashed (1; command 42)`."""
    words, status = record.ending.replace("_", " "), record.status
    if status is None or not status.exit_code:
        return words
    own = status.command_exit_code
    differs = f"; command {own}" if own and own != status.exit_code else ""
    return f"{words} ({status.exit_code}{differs})"


def _cells(record: RunRecord) -> dict[str, str]:
    job, status = record.job, record.status
    totals = status and status.totals
    causes = filter(None, [*(words for _, words in record.causes), record.error])
    cells = {
        "run": record.run_id,
        "name": text.shorten(job.title or "", MAX_NAME),
        "job": text.shorten(job.job_id or "", MAX_NAME),
        "node": text.shorten(status.node, MAX_NAME) if status else "",
        "took": text.duration(totals.duration_s) if totals and totals.duration_s else "",
        "ending": _ending(record),
        "restarts": str(status.attempt) if status else "",
        "lost": text.duration(totals.lost_s) if totals and totals.lost_s else "",
        "cause": text.shorten("; ".join(causes), MAX_CAUSE),
        "command": text.shorten(job.command_line, MAX_COMMAND),
    }
    return {title: text.printable(cell) for title, cell in cells.items()}


def _width(cell: str) -> int:
    return len(cell) if cell.isascii() else cell_len(cell)


def _table(rows: Sequence[dict[str, str]], columns: int | None) -> Iterator[str]:
    """Laid out here, since rich takes a millisecond for each row."""
    widths = {title: max(len(title), *(_width(row[title]) for row in rows)) for title in rows[0]}
    if not any(row["job"] for row in rows):
        del widths["job"]
    if len({row["node"] for row in rows} - {""}) < 2:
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


def _had_trouble(record: RunRecord) -> bool:
    failed = not record.live and record.ending not in _NO_FAULT
    return failed or bool(record.status and record.status.alarms)


def _note(words: str) -> None:
    sys.stdout.flush()
    print(text.printable(f"ddpwatch: {words}"), file=sys.stderr)


def main(arguments: Namespace, settings: Settings) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    runs, unreadable = run_finder.all_runs(settings.dir)
    on_terminal = sys.stdout.isatty() and not arguments.json
    latest = itertools.islice(
        run_records.newest_first(runs), ON_A_TERMINAL if on_terminal else None
    )
    records = list(latest)[::-1]
    if arguments.json:
        print(json.dumps(list(map(_as_json, records))))  # ASCII can't steer a terminal
    elif records:
        columns = shutil.get_terminal_size().columns if on_terminal else None
        print("\n".join(_table(list(map(_cells, records)), columns)))
    if not runs:
        found = run_finder.why_no_runs(settings.dir, unreadable)
        _note(f"no runs in {str(settings.dir)!r}: {found}")
    elif unreadable:
        _note(run_finder.about_unreadable(unreadable))
    if len(runs) > len(records):
        _note(f"these are the latest of {len(runs)} runs; a pipe, as into `less`, gets them all")
    if not arguments.json and (troubled := list(filter(_had_trouble, records))):
        command = run_records.suggest(f"explain {troubled[-1].run_id}", settings.dir)
        _note(f"{command} tells what went wrong in the latest run that had trouble")
    return Exit.SUCCESS
