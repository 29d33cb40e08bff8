"""Source files, read without hanging the probe's thread on a dead mount."""

from __future__ import annotations

import contextlib
import linecache
from _thread import allocate_lock, get_ident, start_new_thread

WAIT_S = 0.2
MAX_BLOCKED = 8
guarded_thread = 0  # the probe's; the script's own threads would be no better off without us
testers: set[int] = set()  # threads of ours, which are not the script's
_answered: dict[str, bool] = {}


def _answers(file: str) -> bool:
    """Whether another thread could read a byte. More would count as the job's own I/O."""
    blocked = list(_answered.values()).count(False)
    if file not in _answered and blocked < MAX_BLOCKED:
        done = allocate_lock()
        done.acquire()

        def test() -> None:
            testers.add(get_ident())
            with contextlib.suppress(OSError, ValueError), open(file, "rb", buffering=0) as source:
                source.read(1)
            _answered[file] = True
            testers.discard(get_ident())
            done.release()

        _answered[file] = False
        start_new_thread(test, ())
        done.acquire(timeout=WAIT_S / (1 + 9 * blocked))
    return _answered.get(file, False)


def lines(file: str) -> list[str]:
    safe = file in linecache.cache or get_ident() != guarded_thread or _answers(file)
    return linecache.getlines(file) if safe else []


def line(file: str, number: int) -> str:
    return "".join(lines(file)[max(0, number - 1) : number])
