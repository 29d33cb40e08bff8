"""Run folders, from another process: finding the live one, and sending it requests."""

import contextlib
import fcntl
import os
import shlex
import socket
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from ddpwatch import text
from ddpwatch.background import write_atomically
from ddpwatch.model import UsageError, decode
from ddpwatch.report.incidents.incident_file import SchemaHeader
from ddpwatch.report.run_folder import LOCK, SNOOZE, STATUS, STATUS_REQUEST
from ddpwatch.report.status.schema import STATUS_SCHEMA, RunState, RunStatus

MAX_BYTES = 16 << 20
MAX_NAMED, MAX_DEPTH, MAX_FOLDERS = 8, 3, 20_000
LIVE_IF_WRITTEN_S = 120.0
STATUS_TIMEOUT_S = 3.0


def read_status(run: Path) -> RunStatus:
    """Raises OSError or ValueError."""
    with (run / STATUS).open("rb") as file:
        data = file.read(MAX_BYTES)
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
            elsewhere = os.fsdecode(lock.read(256)) not in ("", socket.gethostname())
            return elsewhere and _written_lately(run)
    except OSError:
        return False


def _written_lately(run: Path) -> bool:
    return abs(time.time() - run.stat().st_mtime) < LIVE_IF_WRITTEN_S


def _is_run(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (LOCK, STATUS, "events.jsonl"))


def _subfolders(folders: Iterable[Path]) -> Iterator[Path]:
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            yield from sorted(Path(entry) for entry in entries if os.path.isdir(entry))


def _search(parent: Path) -> tuple[list[Path], list[Path]]:
    """The runs below `parent`, oldest first; and the folders that this user can't look into."""
    runs, unreadable, level = [], [], [parent]
    for _ in range(MAX_DEPTH):
        found = list(_subfolders(level))
        level = []
        for folder in found:
            if not os.access(folder, os.R_OK | os.X_OK):
                unreadable.append(folder)
            elif _is_run(folder):
                runs.append(folder)
            elif len(level) < MAX_FOLDERS:
                level.append(folder)
        if runs:
            break
    return sorted(runs, key=lambda run: run.name), unreadable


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
    return f"{run.name} ({how})"


def live_run(parent: Path, *, or_named: bool = False) -> Path:
    """The one live run in `parent`, or `parent` itself, which with `or_named` may have ended."""
    if is_live(parent):
        return parent
    runs, unreadable = _search(parent)
    live = [run for run in runs if is_live(run)]
    if len(live) == 1:
        return live[0]
    if live:
        names = [_describe(run) for run in live[:MAX_NAMED]]
        names += [f"{len(live) - MAX_NAMED} more"] * (len(live) > MAX_NAMED)
        raise UsageError(
            f"{len(live)} live runs: {', '.join(names)}; choose one, as with"
            f" --dir {shlex.quote(str(live[0]))}"
        )
    if or_named and not runs and os.path.exists(parent / STATUS):
        return parent
    advice = "give the job's own --dir"
    if runs:
        found = f"it has {text.count(len(runs), 'ended run')}, the latest {_describe(runs[-1])}"
        advice += f", or see that one with `ddpwatch status --dir {shlex.quote(str(runs[-1]))}`"
    elif not os.path.isdir(parent):
        found = "there is no such folder"
    elif not os.access(parent, os.R_OK | os.X_OK):
        found, advice = "it can't be read", "run this as the job's user"
    else:
        found = "that run has ended" if _is_run(parent) else "it has no runs"
    if unreadable:
        folders = text.count(len(unreadable), "folder")
        advice += f". {folders} can't be read; run this as the job's user"
    raise UsageError(f"no live run in {str(parent)!r}: {found}; {advice}")


class Follower:
    """Polls one run's status.json. It compares contents, since the run's clock may differ."""

    def __init__(self, run: Path) -> None:
        self.run, self.live = run, True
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
            self._problem = f"{error.strerror}; the job's disk may be full, or its ddpwatch older"
            return False
        except ValueError as error:
            self._problem = str(error)
            return False
        if status == self.status:
            return False
        self.status, self._changed_at = status, time.monotonic()
        return True
