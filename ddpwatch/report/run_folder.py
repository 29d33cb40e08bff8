"""Run folders, from the watchdog's side: making one, keeping it locked, and taking requests."""

import contextlib
import fcntl
import functools
import itertools
import json
import os
import secrets
import socket
import threading
import time
from datetime import datetime, timezone
from pathlib import Path

from ddpwatch.background import write_atomically
from ddpwatch.model import UsageError

LOCK = ".live"
SNOOZE = ".snooze"
STATUS_REQUEST = ".look"
STATUS = "status.json"
SAVE_REQUEST = ".save"
SAVE_REPLY = ".saved"
REQUEST_POLL_S = 0.3
IDLE_POLL_S = 1.0
CLOSE_TIMEOUT_S = 1.0
ATTENDED_S = 60.0  # after a request, more are likely


@functools.cache
def this_machine() -> tuple[bytes, bytes]:
    """Returns its name, and its kernel's boot id, which containers of other names share with it."""
    boot_id = b""
    with contextlib.suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
    return os.fsencode(socket.gethostname()), boot_id


def _new_folder(parent: Path) -> str:
    parent.mkdir(parents=True, exist_ok=True)
    # The nodes of a large job start in the same second, and some draw the same name.
    for tries in itertools.count():
        name = f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{secrets.token_hex(2 + tries)}"
        with contextlib.suppress(FileExistsError):
            (parent / name).mkdir(mode=0o700)
            break
    return name


class RunFolder:
    """The folder of one run, which is private to the user and locked until `close`.

    Its own thread takes the request files of `status`, `top`, `snooze` and `save`, so no dead mount
    blocks the loop.
    """

    def __init__(self, parent: Path) -> None:
        try:
            self.id = _new_folder(parent)
            self.shown = parent / self.id
            self.path = self.shown.absolute()
            self._lock = self._take_lock()
        except OSError as error:
            raise UsageError(
                f"--dir: can't write to {str(parent)!r} ({error.strerror}); choose another folder"
            ) from None
        self.status_requested = threading.Event()
        self._snooze_until = 0.0
        self._save_wanted = False
        self._save_reply: bytes | None = None
        self._closed = threading.Event()
        self._attended_until = time.monotonic() + 5 * IDLE_POLL_S
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def snooze_left_s(self) -> float:
        return self._snooze_until - time.monotonic()

    def take_save_request(self) -> bool:
        wanted = self._save_wanted
        self._save_wanted = False
        return wanted

    def answer_save(self, saved: bool, message: str) -> None:
        self._save_reply = json.dumps([saved, message]).encode()

    def publish_status(self, data: bytes) -> None:
        """May block, or raise OSError."""
        with contextlib.suppress(OSError):  # a sign of life for other hosts, even on a full disk
            os.utime(self.path / LOCK)
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(self.path / STATUS, [data])

    def withdraw_status(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / STATUS).unlink()

    def close(self) -> None:
        self._closed.set()
        self._listener.join(CLOSE_TIMEOUT_S)

    def _take_lock(self) -> int:
        lock = os.open(self.path / LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        with contextlib.suppress(OSError):  # for readers on other hosts, which may not see locks
            os.write(lock, b"\n".join(this_machine()))
        return lock

    def _listen(self) -> None:
        while not self._closed.wait(
            REQUEST_POLL_S if time.monotonic() < self._attended_until else IDLE_POLL_S
        ):
            with contextlib.suppress(OSError, ValueError):
                self._take_requests()
        for name in (LOCK, STATUS_REQUEST, SNOOZE, SAVE_REQUEST, SAVE_REPLY):
            with contextlib.suppress(OSError):
                (self.path / name).unlink()
        with contextlib.suppress(OSError):
            os.close(self._lock)
            self.path.rmdir()  # only if nothing was ever logged

    def _take_requests(self) -> None:
        names = os.listdir(self.path)
        if not {STATUS_REQUEST, SAVE_REQUEST, SNOOZE}.isdisjoint(names):
            self._attended_until = time.monotonic() + ATTENDED_S
        if LOCK not in names:  # the folder was deleted, and has been made again
            old = self._lock
            self._lock = self._take_lock()
            os.close(old)
        if STATUS_REQUEST in names:
            self.status_requested.set()
            (self.path / STATUS_REQUEST).unlink()
        if reply := self._save_reply:
            self._save_reply = None
            write_atomically(self.path / SAVE_REPLY, [reply])
        if SAVE_REQUEST in names:
            (self.path / SAVE_REQUEST).unlink()
            self._save_wanted = True
        if SNOOZE in names:
            request = (self.path / SNOOZE).read_bytes()
            # Removed first: a request that stayed would start the snooze again for ever.
            (self.path / SNOOZE).unlink()
            self._snooze_until = time.monotonic() + float(request)
