"""Run folders, from another process: finding them, and the live one, and sending it requests."""

import contextlib
import fcntl
import math
import os
import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ddpwatch import text
from ddpwatch.background import write_atomically
from ddpwatch.model import UsageError, decode
from ddpwatch.report.incidents.incident_file import SchemaHeader
from ddpwatch.report.run_folder import LOCK, SNOOZE, STATUS, STATUS_REQUEST, this_machine
from ddpwatch.report.status.schema import STATUS_SCHEMA, RunState, RunStatus

EVENTS = "events.jsonl"
MAX_BYTES = 16 << 20
MAX_NAMED = 8
MAX_DEPTH = 3
MAX_FOLDERS = 100_000
LIVE_IF_WRITTEN_S = 120.0
STATUS_TIMEOUT_S = 3.0


def read_file(path: Path, most: int = MAX_BYTES) -> bytes:
    """Returns its first `most` bytes.

    A pipe or a device in its place gives none, and blocks nothing.
    """
    with open(
        path, "rb", 0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
    ) as file:
        return file.read(min(most, os.fstat(file.fileno()).st_size)) or b""


def read_status(run: Path) -> RunStatus:
    """Raises OSError or ValueError."""
    data = read_file(run / STATUS)
    if (schema := decode(data, SchemaHeader).schema) > STATUS_SCHEMA:
        raise ValueError(f"it has schema {schema}; upgrade ddpwatch to read it")
    return decode(data, RunStatus)


def ask_snooze(run: Path, seconds: float) -> Path:
    """Returns the request, which the watchdog removes when it has taken it."""
    write_atomically(run / SNOOZE, [repr(seconds).encode()], shared=True)
    return run / SNOOZE


def is_live(run: Path) -> bool:
    try:
        with (run / LOCK).open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            except OSError:
                return _written_lately(run)  # there are no locks here
            host, _, boot_id = lock.read(512).partition(b"\n")
            our_host, our_boot_id = this_machine()
            here = host in (b"", our_host) or (boot_id and boot_id == our_boot_id)
            return not here and _written_lately(run)  # another host's lock may not show here
    except OSError:
        return False


def has_lock_file(run: Path) -> bool:
    """A run removes it as it ends."""
    return os.path.exists(run / LOCK)


def unwritten_s(run: Path) -> float:
    """Returns the age of the run's last write.

    Not the folder's, which a reader's request renews.
    """
    ages_s = [math.inf]
    for name in (LOCK, STATUS):
        with contextlib.suppress(OSError):
            ages_s.append(abs(time.time() - (run / name).stat().st_mtime))
    return min(ages_s)


def _written_lately(run: Path) -> bool:
    return unwritten_s(run) < LIVE_IF_WRITTEN_S


def is_run(folder: Path) -> bool:
    return any(os.path.exists(f"{folder}/{name}") for name in (EVENTS, LOCK, STATUS))


def _subfolders(folders: Iterable[Path]) -> Iterator[Path]:
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            names = sorted(entry.name for entry in entries if os.path.isdir(entry))
            yield from (folder / name for name in names)


def _levels(parent: Path, unreadable: list[Path]) -> Iterator[list[Path]]:
    """Yields the runs at each depth below `parent`.

    Adds the folders that this user can't look into.
    """
    level = [parent]
    for _ in range(MAX_DEPTH):
        found = _subfolders(level)
        runs = []
        level = []
        for folder in found:
            if not os.access(folder, os.R_OK | os.X_OK):
                unreadable.append(folder)
            elif is_run(folder):
                runs.append(folder)
            elif len(level) < MAX_FOLDERS:
                level.append(folder)
            else:
                raise UsageError(
                    f"{str(parent)!r} holds over {MAX_FOLDERS} folders that are not runs; give the"
                    " job's own --dir"
                )
        yield runs


def all_runs(parent: Path) -> tuple[list[Path], list[Path]]:
    """Returns the runs below `parent`, and the folders that can't be read.

    `parent` may itself be a run.
    """
    unreadable: list[Path] = []
    runs = [run for level in _levels(parent, unreadable) for run in level]
    return runs or ([parent] if is_run(parent) else []), unreadable


def about_unreadable(folders: Sequence[Path]) -> str:
    return f"{text.count(len(folders), 'folder')} can't be read; run this as the job's user"


def why_no_runs(parent: Path, unreadable: Sequence[Path]) -> str:
    if unreadable:
        return about_unreadable(unreadable)
    if os.path.isdir(parent) and not os.access(parent, os.R_OK | os.X_OK):
        return "it can't be read; run this as the job's user"
    found = "it has no runs" if os.path.isdir(parent) else "there is no such folder"
    return f"{found}; run this where the job was started, or give the job's own --dir"


def _describe(run: Path) -> str:
    try:
        status = read_status(run)
    except (OSError, ValueError):
        return run.name
    ranks = f", {text.name_ranks([r.rank for r in status.ranks], 2)}" if status.ranks else ""
    if status.state is RunState.FINISHED:
        how = "finished" if status.exit_code is None else f"exit code {status.exit_code}"
    else:
        how = f"{status.state} on {status.node}{ranks}" if is_live(run) else "killed"
    title = f"{text.shorten(status.job.title, 40)}: " if status.job.title else ""
    return f"{run.name} ({title}{how})"


class OnlyEndedRuns(UsageError):
    """There are runs, but no live one."""


def live_run(parent: Path, *, or_named: bool = False) -> Path:
    """Returns the one live run in `parent`, or `parent` itself if that is a run.

    With `or_named`, a run that is named in this way may have ended.
    """
    if is_live(parent):
        return parent
    runs: list[Path] = []
    unreadable: list[Path] = []
    for level in _levels(parent, unreadable):
        live = [run for run in level if is_live(run)]
        if len(live) == 1:
            return live[0]
        if live:
            names = [_describe(run) for run in live[:MAX_NAMED]]
            names += [f"{len(live) - MAX_NAMED} more"] if len(live) > MAX_NAMED else []
            raise UsageError(
                f"{len(live)} live runs: {', '.join(names)}; choose one, as with"
                f" --dir {shlex.quote(str(live[0]))}"
            )
        runs += level
    if or_named and not runs and os.path.exists(parent / STATUS):
        return parent
    no_live_run = f"no live run in {str(parent)!r}"
    if runs:
        latest = max(runs, key=lambda run: run.name)
        raise OnlyEndedRuns(
            f"{no_live_run}: it has {text.count(len(runs), 'ended run')}, the latest"
            f" {_describe(latest)}; give the job's own --dir, or see that one with"
            f" `ddpwatch status --dir {shlex.quote(str(latest))}`"
            + (f". {about_unreadable(unreadable)}" if unreadable else "")
        )
    if is_run(parent):
        raise UsageError(f"{no_live_run}: that run has ended; give the job's own --dir")
    raise UsageError(f"{no_live_run}: {why_no_runs(parent, unreadable)}")


class Follower:
    """Polls one run's status.json. It compares contents, since the run's clock may differ."""

    def __init__(self, run: Path) -> None:
        self.run = run
        self.live = True
        self.status: RunStatus | None = None
        self._problem = ""
        self._changed_at = time.monotonic()
        self._read()

    @property
    def silent(self) -> bool:
        return self.live and time.monotonic() - self._changed_at >= STATUS_TIMEOUT_S

    def poll(self) -> bool:
        """Requests a new status. True if the file has changed since the last read."""
        self.live = is_live(self.run)  # before the read: a run unlocks after its last write
        news = self._read()
        if self.live:
            with contextlib.suppress(OSError):  # the run also writes its status every few seconds
                (self.run / STATUS_REQUEST).touch()
        return news

    def first(self) -> RunStatus:
        """Waits for a fresh status. If the run does not answer, returns the last that it wrote."""
        self.poll()
        while self.live and not self.silent:
            time.sleep(0.05)
            if self._read():
                break
            self.live = is_live(self.run)
        if self.status is None:
            raise UsageError(f"can't read {str(self.run / STATUS)!r}: {self._problem}")
        return self.status

    def _read(self) -> bool:
        try:
            status = read_status(self.run)
        except OSError as error:
            self._problem = f"{error.strerror}; the job may have a full disk, or an older ddpwatch"
            return False
        except ValueError as error:
            self._problem = str(error)
            return False
        if status == self.status:
            return False
        self.status = status
        self._changed_at = time.monotonic()
        return True
