"""The files that processes have open for writing. Used by the watchdog and by sidecar_proxy."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from typing import Iterable, Iterator, NamedTuple

from ..files import real_open

MIN_BYTES = 64 << 10
RECENT_S = 2.0


class OpenFile(NamedTuple):
    path: str
    pid: int
    size: int
    position: int
    # Only a hint: the clock may have been set since, and a file server has a clock of its own.
    seems_recent: bool


def _describe(pid: int, descriptor: str) -> OpenFile | None:
    link = f"/proc/{pid}/fd/{descriptor}"
    path = os.readlink(link)
    if not path.startswith("/") or path.startswith(("/dev/", "/proc/", "/memfd:")):
        return None
    with real_open(f"/proc/{pid}/fdinfo/{descriptor}") as info:
        position, flags = (info.readline().split()[1] for _ in range(2))
    if int(flags, 8) & os.O_ACCMODE == os.O_RDONLY:
        return None
    status = os.stat(link)  # through /proc, since the path may be another container's
    if not stat.S_ISREG(status.st_mode) or status.st_size < MIN_BYTES:
        return None
    recent = abs(time.time() - status.st_mtime) < RECENT_S
    return OpenFile(path, pid, status.st_size, int(position), recent)


def find(pids: Iterable[int]) -> Iterator[OpenFile]:
    """Skips the standard streams. Blocks on a file that is on a dead mount."""
    for pid in pids:
        with contextlib.suppress(OSError):
            for descriptor in set(os.listdir(f"/proc/{pid}/fd")) - {"0", "1", "2"}:
                with contextlib.suppress(OSError, IndexError):
                    if found := _describe(pid, descriptor):
                        yield found
