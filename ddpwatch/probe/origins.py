"""Tells the threads and exit handlers that the script set up from those of libraries."""

from __future__ import annotations

import atexit
import functools
import sys
import threading
import weakref
from typing import Any

from . import frames, source

# The threads that collect a pool's results. Their third argument holds its unfinished tasks.
_POOL_RESULT_THREADS = ("_handle_results", "_queue_management_worker")
_POOL_FILES = ("concurrent/futures/thread.py", "concurrent/futures/_base.py")
_started_by_script: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
has_exit_handler = False


def _called_by_script() -> bool:
    """A pool starts its thread for whoever submits a task, whatever function that task runs."""
    callers = frames.walk(sys._getframe(1).f_back)
    caller = next((f for f in callers if not f.f_code.co_filename.endswith(_POOL_FILES)), None)
    return caller is not None and source.is_scripts(caller)


def note_starts() -> None:
    """A server that the script puts in a thread looks just like one that a library runs."""
    start = threading.Thread.start

    @functools.wraps(start)
    def wrapper(self: threading.Thread) -> None:
        if _called_by_script():
            _started_by_script.add(self)
        start(self)

    threading.Thread.start = wrapper  # type: ignore[method-assign]


def note_exit_handlers() -> None:
    """Wraps atexit.register, since Python has no way to list exit handlers."""
    register: Any = atexit.register

    @functools.wraps(register)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        global has_exit_handler
        has_exit_handler |= _called_by_script()
        return register(*arguments, **keywords)

    atexit.register = wrapper


def started_by_script(thread: threading.Thread | None) -> bool:
    return thread in _started_by_script


def awaits_tasks(thread: threading.Thread | None) -> bool:
    """Whether the thread collects the results of a pool that has unfinished tasks."""
    fields = frames.fields(thread)
    if getattr(fields.get("_target"), "__name__", None) in _POOL_RESULT_THREADS:
        return any(fields.get("_args", ())[2:3])
    return bool(fields.get("pending_work_items"))  # ProcessPoolExecutor's, from Python 3.9
