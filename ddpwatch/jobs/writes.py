"""Lets a large file write finish before the job is ended: it may be an asynchronous checkpoint."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable

import psutil

LARGE_BYTES = 1 << 20
GROWTH_BYTES = 64 << 10  # in one look; a log grows more slowly
LOOK_S, LIMIT_S = 2.0, 60.0


def _written(processes: Iterable[psutil.Process]) -> dict[str, int]:
    """Large files that are open for writing and were written lately, with how far that has got."""
    found: dict[str, int] = {}
    # A file on a dead mount, which may be why the job hangs, blocks whoever looks at it.
    thread = threading.Thread(target=_scan, args=(processes, found), daemon=True)
    thread.start()
    thread.join(LOOK_S)
    return dict(found)


def _scan(processes: Iterable[psutil.Process], found: dict[str, int]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            for file in process.open_files():
                if file.mode != "r" and file.fd > 2 and not file.path.startswith("/dev/"):
                    status = os.stat(file.path)
                    if time.time() - status.st_mtime < LOOK_S and status.st_size >= GROWTH_BYTES:
                        found[file.path] = status.st_size + file.position


def await_writes(
    members: Callable[[], Iterable[psutil.Process]],
    announce: Callable[[str], None],
    give_up: Callable[[], bool],
) -> None:
    deadline = time.monotonic() + LIMIT_S
    marks = _written(members())
    grew_at = time.monotonic()
    announced = False
    while marks and time.monotonic() < min(deadline, grew_at + LOOK_S) and not give_up():
        time.sleep(0.2)
        current = _written(members())
        for path, reached in current.items():
            if abs(reached - marks.setdefault(path, reached)) >= 2 * GROWTH_BYTES:
                marks[path], grew_at = reached, time.monotonic()
                if not announced and reached >= LARGE_BYTES:
                    announced = True
                    announce(path)
        if not current and time.monotonic() - grew_at > 0.6:  # time for a rename, or the next shard
            return
