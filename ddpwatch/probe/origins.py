"""Which threads work for the script, though their stacks hold none of its code."""

from __future__ import annotations

import functools
import sys
import threading
import weakref

from . import frames, source

# The threads that collect a pool's results. Their third argument holds its unfinished tasks.
_COLLECTORS = ("_handle_results", "_queue_management_worker")
_started_by_script: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def note_starts() -> None:
    """A server that the script puts in a thread looks just like one that a library runs."""
    start = threading.Thread.start

    @functools.wraps(start)
    def noting(self: threading.Thread) -> None:
        caller = sys._getframe().f_back
        if caller is not None and source.is_scripts(caller):
            _started_by_script.add(self)
        start(self)

    threading.Thread.start = noting  # type: ignore[method-assign]


def started_by_script(thread: threading.Thread | None) -> bool:
    return thread in _started_by_script


def awaits_tasks(thread: threading.Thread | None) -> bool:
    """Whether it collects the results of a pool that has unfinished tasks."""
    fields = frames.fields(thread)
    if getattr(fields.get("_target"), "__name__", None) in _COLLECTORS:
        return any(fields.get("_args", ())[2:3])
    return bool(fields.get("pending_work_items"))  # ProcessPoolExecutor's, from Python 3.9
