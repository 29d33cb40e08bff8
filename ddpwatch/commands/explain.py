"""`ddpwatch explain [RUN|INCIDENT]`: how a run ended, and its evidence diagnosed again."""

import io
import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ddpwatch import text
from ddpwatch.diagnose.diagnosis import diagnose
from ddpwatch.model import Exit, Incident, UsageError, Verdict, decode, encode
from ddpwatch.report import console, run_account, run_finder, run_records
from ddpwatch.report.incidents import incident_file
from ddpwatch.report.run_records import RunRecord
from ddpwatch.report.status.history import describe
from ddpwatch.settings import Settings

MAX_DEPTH = 4
MAX_FOLDERS = 20_000
MAX_EARLIER = 8  # incidents that are listed before a run's last


@dataclass(frozen=True, slots=True)
class _Saved:
    """The fields of an incident that can be read without decoding its ranks."""

    verdict: msgspec.Raw
    attempt: int
    action: str
    timestamp: str = ""


def main(arguments: Namespace, settings: Settings) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    word = arguments.operand
    as_json = arguments.json
    if not word:
        _explain_run(run_records.find(settings.dir, ""), as_json)
        return Exit.SUCCESS
    try:
        _explain_path(Path(word), as_json)
    except UsageError as as_path:
        # A run is often named after its script or its output folder, which hold no incident.
        try:
            record = run_records.find(settings.dir, word)
        except UsageError as as_name:
            is_path = os.path.lexists(word) or os.sep in word or word.endswith(".json")
            raise as_path if is_path else as_name from None
        _explain_run(record, as_json)
    return Exit.SUCCESS


def _explain_path(path: Path, as_json: bool) -> None:
    if path.name in (incident_file.STACKS, incident_file.PAGE) and _has_incident(path.parent):
        path = path.parent
    if _has_incident(path):
        _explain(path / incident_file.FILE, as_json)
    elif os.path.exists(path / run_finder.EVENTS):
        _explain_run(run_records.read(path), as_json)
    elif os.path.isdir(path):
        _list(path, as_json)
    else:
        _explain(path, as_json)


def _explain_run(record: RunRecord, as_json: bool) -> None:
    """How it ended, its earlier incidents in brief, and the last in full."""
    folders = [folder for folder, files in _folders(record.folder) if incident_file.FILE in files]
    if as_json:
        _print_json([_entry(folder)[0] for folder in folders])
        return
    _print([*run_account.lines(record), ""])
    if not folders:
        verdict = record.verdict
        _print([f"no incident is saved of {describe(verdict)}" if verdict else "no incidents"])
        return
    *earlier, last = folders
    if len(earlier) > MAX_EARLIER:
        left_out = text.count(len(earlier) - MAX_EARLIER, "incident")
        _print([f"{left_out} left out after the first; --json lists all"])
        del earlier[1 : 1 - MAX_EARLIER]
    if earlier:
        _print([*(line for folder in earlier for line in _entry(folder)[1]), "", "the last:"])
    try:
        _explain(last / incident_file.FILE, as_json=False)
    except UsageError as error:
        _print([str(error)])
    else:
        _print([f"{last / incident_file.STACKS} has every stack and exception in full"])


def _has_incident(folder: Path) -> bool:
    return os.path.lexists(folder / incident_file.FILE)


def _why(error: OSError | ValueError) -> str:
    if isinstance(error, FileNotFoundError):
        return "there is no such file or folder; give an incident's folder or its incident.json"
    if isinstance(error, PermissionError):
        return "permission denied; incidents are private, so run this as the job's user"
    return text.shorten(str(error.strerror if isinstance(error, OSError) else error), 300)


def _print(lines: Iterable[str]) -> None:
    print("\n".join(map(text.printable, lines)))


def _print_json(record: object) -> None:
    print(json.dumps(json.loads(incident_file.to_json(record))))  # ASCII can't steer a terminal


def _blame(verdict: Verdict) -> object:
    """Returns what must be the same in every release. An earlier one may have used other words."""
    ranks = verdict.culprits, verdict.suspects, verdict.waiting
    return verdict.tier, verdict.cause, ranks, verdict.where


def _again(incident: Incident) -> tuple[Verdict, str | None]:
    """Returns the verdict to show, and a note if it is not simply the saved one."""
    saved = incident.verdict
    if incident.leader is not None:
        return saved, None
    try:
        verdict = diagnose(incident.snapshot)
    except Exception as error:  # evidence that contradicts itself
        raise ValueError(f"its evidence can't be diagnosed ({error!r}); copy it again") from None
    if verdict and _blame(verdict) == _blame(saved):
        return saved, None
    if verdict is None or incident.trimmed:
        return saved, "this is the saved verdict; too little evidence is left to reach it again"
    if (verdict.tier, verdict.summary) == (saved.tier, saved.summary):
        return verdict, "this differs in detail from the saved verdict"
    was = text.shorten(f"{saved.tier}: {saved.summary}", console.MAX_CHARACTERS)
    return verdict, f"this differs from the saved verdict, which was {was}"


def _explain(path: Path, as_json: bool) -> None:
    try:
        data = incident_file.read(path)
        incident = incident_file.parse(data)
        verdict, note = _again(incident)
    except (OSError, ValueError) as error:
        raise UsageError(f"can't read {str(path)!r}: {_why(error)}") from None
    if as_json:
        note = note or console.whole_is_elsewhere(incident)
        # As it was saved: an older file lacks the fields that were added since.
        _print_json(decode(data, _Saved).verdict if verdict is incident.verdict else verdict)
    else:
        page = path.with_name(incident_file.PAGE)
        evidence = page if path.name == incident_file.FILE and os.path.isfile(page) else path
        _print(console.incident_lines(replace(incident, verdict=verdict), str(evidence)))
    if note:
        print(text.printable(f"ddpwatch: {note}"), file=sys.stderr)


def _folders(top: Path) -> Iterator[tuple[Path, list[str]]]:
    def refuse(error: OSError) -> None:
        if Path(error.filename) == top:
            raise UsageError(f"can't read {str(top)!r}: {_why(error)}")

    for count, (name, below, files) in enumerate(os.walk(top, onerror=refuse)):
        if count > MAX_FOLDERS:
            raise UsageError(f"{str(top)!r} holds too many folders to search; give a run's own")
        if len(Path(name).relative_to(top).parts) >= MAX_DEPTH:
            below.clear()
        below.sort(key=lambda word: re.sub(r"\d+", lambda number: number[0].zfill(20), word))
        yield Path(name), files


def _entry(folder: Path) -> tuple[dict[str, object], list[str]]:
    """Describes one incident of a list, as JSON and as lines of text."""
    try:
        saved = decode(incident_file.read(folder / incident_file.FILE), _Saved)
        verdict = decode(encode(saved.verdict), Verdict)
    except (OSError, ValueError) as error:
        lines = [str(folder), f"  can't be read: {_why(error)}"]
        return {"incident": str(folder), "error": _why(error)}, lines
    entry: dict[str, object] = {
        "incident": str(folder),
        "timestamp": saved.timestamp,
        "attempt": saved.attempt,
        "action": saved.action,
        "tier": verdict.tier,
        "cause": verdict.cause,
        "summary": verdict.summary,
    }
    return entry, [
        f"{folder}  {console.moment(saved.timestamp)}  attempt {saved.attempt}  {saved.action}",
        f"  {verdict.tier}: {text.shorten(verdict.summary, 200)}",
    ]


def _list(top: Path, as_json: bool) -> None:
    found = []
    is_run = False
    for folder, files in _folders(top):
        is_run = is_run or any(re.fullmatch(r"events.*\.jsonl", name) for name in files)
        if incident_file.FILE in files:
            found.append(_entry(folder))
    if not found and not is_run:
        raise UsageError(
            f"there is no incident or run in {str(top)!r}; give an incident's folder, its"
            f" {incident_file.FILE}, or the job's --dir"
        )
    if as_json:
        _print_json([entry for entry, _ in found])
    elif found:
        _print(line for _, lines in found for line in lines)
        _print([f"{text.count(len(found), 'incident')}; give a folder to `ddpwatch explain`"])
    else:
        _print([f"no incidents in {top}"])
