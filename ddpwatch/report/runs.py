"""Run folders: making one, finding the live ones, and asking one to snooze."""

import contextlib
import fcntl
import os
import secrets
import threading
import time
from datetime import datetime, timezone
from pathlib import Path

from ddpwatch.model import UsageError

_LOCK, _SNOOZE = ".live", ".snooze"


class RunFolder:
    """Private to the user, and locked for as long as the run is live."""

    def __init__(self, parent: Path) -> None:
        self.id = f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        self.shown = parent / self.id
        self.path = self.shown.absolute()
        try:
            self.path.mkdir(mode=0o700, parents=True)
            self._lock = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise UsageError(
                f"--dir: can't write to {str(parent)!r} ({error.strerror}); choose another folder"
            ) from None
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._snooze_until = 0.0
        self._closed = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def snooze_left_s(self) -> float:
        return self._snooze_until - time.monotonic()

    def _listen(self) -> None:
        """Take requests to snooze. On a thread of its own, since the folder's mount may block."""
        while not self._closed.wait(0.3):
            with contextlib.suppress(OSError, ValueError):
                self._snooze_until = time.monotonic() + float((self.path / _SNOOZE).read_bytes())
                (self.path / _SNOOZE).unlink()

    def close(self) -> None:
        self._closed.set()
        os.close(self._lock)
        with contextlib.suppress(OSError):
            (self.path / _LOCK).unlink()
            self.path.rmdir()  # only if nothing was ever logged


def _is_live(folder: Path) -> bool:
    try:
        with (folder / _LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (FileNotFoundError, PermissionError, NotADirectoryError):
        return False
    except OSError:
        return True  # held; or there are no locks here, and the file's presence must do
    return False


def live_run(parent: Path) -> Path:
    found = [folder for folder in (parent, *sorted(parent.glob("*"))) if _is_live(folder)]
    if not found:
        raise UsageError(f"no live run in {str(parent)!r}; give the job's own --dir")
    if len(found) > 1:
        names = ", ".join(folder.name for folder in found)
        raise UsageError(f"{len(found)} live runs ({names}); choose one with --dir {found[0]}")
    return found[0]


def ask_snooze(run: Path, seconds: float) -> Path:
    """Returns the request, which the watchdog removes when it has taken it."""
    draft = run / f"{_SNOOZE}.{os.getpid()}"
    draft.write_text(repr(seconds))
    return draft.replace(run / _SNOOZE)
