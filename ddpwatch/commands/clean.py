"""`ddpwatch clean`: deletes old runs and rescues, and nothing that ddpwatch has not made."""

import contextlib
import os
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ddpwatch import text
from ddpwatch.model import Exit, UsageError
from ddpwatch.probe.snapshots.storage import parts
from ddpwatch.report import run_finder
from ddpwatch.report.run_records import RUN_ID
from ddpwatch.settings import Settings
from ddpwatch.settings.durations import parse_duration
from ddpwatch.watchdog.recovery import export
from ddpwatch.watchdog.recovery.sources import IN_RUN
from ddpwatch.watchdog.recovery.writes import IN_USE_S


@dataclass(frozen=True, slots=True)
class _Folder:
    path: Path
    size: int
    age_s: float  # since anything in it was written
    has_rescue: bool


def _measure(path: Path) -> _Folder:
    size = 0
    newest = path.lstat().st_mtime
    has_rescue = bool(parts.JOB_NAME.fullmatch(path.name))
    for parent, folders, files in os.walk(path):
        has_rescue = has_rescue or any(map(parts.JOB_NAME.fullmatch, folders))
        for name in (*folders, *files):
            with contextlib.suppress(FileNotFoundError):
                found = os.lstat(os.path.join(parent, name))
                size += found.st_size
                newest = max(newest, found.st_mtime)
    return _Folder(path, size, time.time() - newest, has_rescue)


def _candidates(settings: Settings) -> Iterator[Path]:
    """A run's folder that the user has renamed is one that they want to keep."""
    runs = run_finder.all_runs(settings.dir)[0]
    named = (run for run in runs if RUN_ID.fullmatch(run.name))
    yield from (run for run in named if not run_finder.is_live(run))
    # train.sbatch keeps a job's rescues beside its runs.
    beside = [settings.dir / IN_RUN, *settings.dir.glob(f"*/{IN_RUN}")]
    roots = [root for root in beside if not run_finder.is_run(root.parent)]
    for root in {root.resolve(): root for root in (*roots, settings.rescue) if root}.values():
        with contextlib.suppress(OSError):
            yield from (job for job in sorted(root.iterdir()) if parts.JOB_NAME.fullmatch(job.name))


def _old(settings: Settings, age_s: float) -> Iterator[_Folder]:
    """A live run renews its rescues' times, wherever its own folder is."""
    for path in _candidates(settings):
        with contextlib.suppress(OSError):
            if path.is_symlink() or path.lstat().st_uid != os.geteuid():
                continue
            folder = _measure(path)
            if folder.age_s >= max(age_s, IN_USE_S if folder.has_rescue else 0):
                yield folder


def _delete(path: Path) -> None:
    copy = path.parent / export.FILE
    shutil.rmtree(path)
    if copy.is_file() and (export.comment_of(copy) or {}).get("folder") == path.name:
        copy.unlink()


def _is_confirmed(question: str) -> bool:
    with contextlib.suppress(EOFError):
        return sys.stdin.isatty() and input(question).strip().lower() in ("y", "yes")
    return False


def main(arguments: Namespace, settings: Settings) -> int:
    try:
        age_s = parse_duration(arguments.older_than, zero=True)
    except ValueError as error:
        raise UsageError(f"--older-than: {error}") from None
    if arguments.older_than.strip().replace(".", "").isdecimal() and age_s:
        raise UsageError(f"--older-than needs a unit, as in {arguments.older_than.strip()}d")
    old = list(_old(settings, age_s))
    if not old:
        print(f"nothing that has ended is older than {arguments.older_than}")
        return Exit.SUCCESS
    for folder in old:
        note = ", with a rescue" if folder.has_rescue else ""
        print(text.printable(f"{folder.path}  {folder.size / 1e6:.1f} MB{note}"))
    total = f"{text.count(len(old), 'folder')}, {sum(f.size for f in old) / 1e6:.1f} MB"
    if not arguments.yes and not _is_confirmed(f"Delete these {total}? [y/N] "):
        print(f"nothing was deleted; add --yes to delete these {total}")
        return Exit.SUCCESS
    # While the question stood, a job may have gone on from one of these.
    listed = {folder.path for folder in old}
    still = [folder for folder in _old(settings, age_s) if folder.path in listed]
    for folder in still:
        try:
            _delete(folder.path)
        except OSError as error:
            raise UsageError(f"can't delete {str(folder.path)!r} ({error.strerror})") from None
    print(f"deleted {text.count(len(still), 'folder')}, {sum(f.size for f in still) / 1e6:.1f} MB")
    return Exit.SUCCESS
