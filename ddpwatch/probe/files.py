"""Source files, read without hanging the probe's thread on a dead mount."""

from __future__ import annotations

import contextlib
import linecache
from _thread import allocate_lock, get_ident, start_new_thread

READ_TIMEOUT_S = 0.2
MAX_BLOCKED = 8
guarded_thread = 0  # the probe's thread; the script's own threads read files directly
testers: set[int] = set()  # our other threads, which reports leave out
_readable: dict[str, bool] = {}
_loaded: set[str] = set()  # the files that we have put in linecache


def _is_readable(file: str) -> bool:
    """Whether another thread read one byte in time. More would count as the job's own I/O."""
    blocked = list(_readable.values()).count(False)
    if file not in _readable and blocked < MAX_BLOCKED:
        done = allocate_lock()
        done.acquire()

        def test() -> None:
            testers.add(get_ident())
            with contextlib.suppress(OSError, ValueError), open(file, "rb", buffering=0) as source:
                source.read(1)
            _readable[file] = True
            testers.discard(get_ident())
            done.release()

        _readable[file] = False
        start_new_thread(test, ())
        done.acquire(timeout=READ_TIMEOUT_S / (1 + 9 * blocked))
    return _readable.get(file, False)


def lines(file: str) -> list[str]:
    if file not in linecache.cache:
        if get_ident() == guarded_thread and not _is_readable(file):
            return []
        _loaded.add(file)
    return linecache.getlines(file)


def forget() -> None:
    while _loaded:
        linecache.cache.pop(_loaded.pop(), None)


def line(file: str, number: int) -> str:
    return "".join(lines(file)[max(0, number - 1) : number])
