"""Adds source lines to stacks that came without. The files may be on a dead mount."""

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import replace

from ddpwatch.background import call_with_deadline
from ddpwatch.model import Frame, Thread

MAX_SOURCE_BYTES = 4 << 20
READ_LIMIT_S = 0.5
_blocked: set[str] = set()  # files whose read has not returned; they are not tried meanwhile


def _read(file: str, pid: int | None) -> list[str]:
    """The process may be in another container, and what it names may not be source at all."""
    for path in (f"/proc/{pid}/root{file}", file) if pid else (file,):
        with contextlib.suppress(OSError, ValueError):
            status = os.lstat(path)
            if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_SOURCE_BYTES:
                with open(path, errors="replace") as source:
                    return source.readlines()
    return []


def with_source(threads: Iterable[Thread], pid: int | None) -> tuple[Thread, ...]:
    threads = tuple(threads)
    files = dict.fromkeys(f.file for t in threads for f in t.frames if f.file.endswith(".py"))
    sources: dict[str, list[str]] = {}
    late = False

    def read_all() -> None:
        for file in (file for file in files if file not in _blocked):
            current[:] = [file]
            sources[file] = _read(file, pid)
            if late:
                _blocked.discard(file)
                return

    def described(frame: Frame) -> Frame:
        found = sources.get(frame.file, [])[max(0, frame.line - 1) : frame.line]
        return replace(frame, code="".join(found).strip()[:300] or None)

    current: list[str] = []
    if files:
        call_with_deadline(read_all, READ_LIMIT_S, None)
    late = True
    _blocked.update(file for file in current if file not in sources)
    return tuple(replace(t, frames=tuple(map(described, t.frames))) for t in threads)
