"""Source files and other calls on a disk, which must not hang the probe on a dead mount."""

from __future__ import annotations

import contextlib
import linecache
from _thread import allocate_lock, get_ident, start_new_thread
from typing import Callable

real_open = open  # bound now, since a script may mock the builtin, and our threads would see that
READ_TIMEOUT_S = 0.2
MAX_BLOCKED = 8
guarded_thread = 0  # the probe's thread; the script's own threads read files directly
testers: set[int] = set()  # our other threads, which reports leave out
_readable: dict[str, bool] = {}
_loaded: set[str] = set()  # the files that we have put in linecache


def is_probes_thread() -> bool:
    return get_ident() == guarded_thread


def call_with_deadline(call: Callable[[], None], timeout_s: float = READ_TIMEOUT_S) -> None:
    """Runs `call` on another thread, which is left behind if it blocks."""
    done = allocate_lock()
    done.acquire()

    def run() -> None:
        testers.add(get_ident())
        try:
            call()
        finally:
            testers.discard(get_ident())
            done.release()

    with contextlib.suppress(RuntimeError):  # at the limit of threads, or late in Python's exit
        start_new_thread(run, ())
        done.acquire(timeout=timeout_s)


def _is_readable(file: str) -> bool:
    """Says whether another thread read one byte in time. More would count as the job's own I/O."""
    blocked = list(_readable.values()).count(False)
    if file not in _readable and blocked < MAX_BLOCKED:

        def test() -> None:
            with contextlib.suppress(OSError, ValueError), real_open(
                file, "rb", buffering=0
            ) as source:
                source.read(1)
            _readable[file] = True

        _readable[file] = False
        call_with_deadline(test, READ_TIMEOUT_S / (1 + 9 * blocked))
    return _readable.get(file, False)


def lines(file: str) -> list[str]:
    if file not in linecache.cache:
        if is_probes_thread() and not _is_readable(file):
            return []
        _loaded.add(file)
    return linecache.getlines(file)


def forget() -> None:
    while _loaded:
        linecache.cache.pop(_loaded.pop(), None)


def line(file: str, number: int | None) -> str:
    """A frame has no line number at some instructions, such as a loop's jump back."""
    return "".join(lines(file)[number - 1 : number]) if number else ""
