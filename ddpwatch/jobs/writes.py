"""Lets a large file write finish before the job is ended: it may be an asynchronous checkpoint."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import psutil

LARGE_BYTES = 1 << 20
GROWTH_BYTES = 64 << 10  # in one look; a log grows more slowly
LOOK_S, LIMIT_S = 2.0, 60.0


class _Write(NamedTuple):
    reached: int
    # Only a hint: the clock may have been set since, and a file server has a clock of its own.
    seems_recent: bool


def _written(processes: Iterable[psutil.Process]) -> dict[str, _Write]:
    """Large files that are open for writing."""
    found: dict[str, _Write] = {}
    # A file on a dead mount, which may be why the job hangs, blocks whoever looks at it.
    thread = threading.Thread(target=_scan, args=(processes, found), daemon=True)
    thread.start()
    thread.join(LOOK_S)
    return dict(found)


def _scan(processes: Iterable[psutil.Process], found: dict[str, _Write]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            for file in process.open_files():
                if file.mode != "r" and file.fd > 2 and not file.path.startswith("/dev/"):
                    status = os.stat(file.path)
                    if status.st_size >= GROWTH_BYTES:
                        recent = abs(time.time() - status.st_mtime) < LOOK_S
                        found[file.path] = _Write(status.st_size + file.position, recent)


def await_writes(
    members: Callable[[], Iterable[psutil.Process]],
    announce: Callable[[str], None],
    give_up: Callable[[], bool],
) -> None:
    deadline = time.monotonic() + LIMIT_S
    marks = {path: write.reached for path, write in _written(members()).items()}
    grown: set[str] = set()
    grew_at = time.monotonic()
    announced = False
    while marks and time.monotonic() < min(deadline, grew_at + LOOK_S) and not give_up():
        time.sleep(0.2)
        current = _written(members())
        for path, (reached, _) in current.items():
            if abs(reached - marks.setdefault(path, reached)) >= 2 * GROWTH_BYTES:
                marks[path], grew_at = reached, time.monotonic()
                grown.add(path)
                if not announced and reached >= LARGE_BYTES:
                    announced = True
                    announce(path)
        busy = any(write.seems_recent or path in grown for path, write in current.items())
        if not busy and time.monotonic() - grew_at > 0.6:  # time for a rename, or the next shard
            return
