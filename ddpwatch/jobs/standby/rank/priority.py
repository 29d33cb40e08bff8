"""Lowers a standby's priority, by means that any user can undo.

A rank must get its priority back, and without privileges neither a nice value nor SCHED_IDLE can be
left again. Nice values also count for nothing between sessions, where the kernel groups by those.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

NICE = 5
CPU_SHARE = 0.25  # of one core, while others want it
_SLICE_S = 0.02
_OOM_SCORE = "/proc/self/oom_score_adj"
_NAME = "/proc/self/comm"


def _nice_can_be_undone() -> bool:
    undone = []

    def trial() -> None:  # on Linux each thread has its own value, which ends with it
        with contextlib.suppress(OSError):
            os.nice(NICE)
            os.nice(-1)
            undone.append(True)

    thread = threading.Thread(target=trial, name="trial")
    thread.start()
    thread.join()
    return bool(undone)


def _swap_setting(path: str, value: bytes) -> bytes:
    """Write a setting of the process, if it has it, and return the one before."""
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
        before = file.read().rstrip(b"\n")
        file.seek(0)
        file.write(value)
        return before
    return value


@contextlib.contextmanager
def lowered() -> Iterator[None]:
    nice = os.nice(0)
    batch = False
    if _nice_can_be_undone():
        os.nice(NICE)
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # never preempts a rank
            batch = True
    score = _swap_setting(_OOM_SCORE, b"1000")
    name = _swap_setting(_NAME, b"ddpwatch-warm")
    yield
    _swap_setting(_OOM_SCORE, score)
    for thread in map(int, os.listdir("/proc/self/task")):  # a BLAS starts its threads on import
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            if os.getpriority(os.PRIO_PROCESS, thread) != nice:
                os.setpriority(os.PRIO_PROCESS, thread, nice)
            if batch:
                os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))
    _swap_setting(_NAME, name)


class ImportThrottle:
    """An import finder that finds nothing, but sleeps between modules if its core is contended."""

    def __init__(self) -> None:
        self._since = time.monotonic(), time.thread_time()

    def find_spec(self, *_: object, **__: object) -> None:
        passed_s = time.monotonic() - self._since[0]
        ran_s = time.thread_time() - self._since[1]
        if ran_s >= _SLICE_S:
            if passed_s > 1.25 * ran_s:
                time.sleep(max(0.0, ran_s / CPU_SHARE - passed_s))
            self._since = time.monotonic(), time.thread_time()

    def invalidate_caches(self) -> None:
        """importlib calls this on every finder."""
