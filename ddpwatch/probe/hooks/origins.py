"""Notes who starts each thread, task, child process and exit handler: the script, or a library.

A stack can't tell. The script's pool may run a library's function, and a library's event loop may
show only frames of the standard library.
"""

from __future__ import annotations

import atexit
import collections
import functools
import itertools
import re
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Iterable

from .. import frames
from ..stacks import source
from . import dead_threads
from .wrapping import note_calls

# Any owner but these two is the name of an installed package.
SCRIPT = "<script>"
PYTHON = "<python>"
_PACKAGE = re.compile(r"-packages/(\w+)")
# The threads that these start only carry tasks and results. See `awaits_tasks`.
_CARRIES_TASKS = re.compile(r"/multiprocessing/|/concurrent/futures/process\.py$")
# A trainer's thread that only ends the job when a rank has died.
_ONLY_OBSERVES = "/strategies/launchers/subprocess_script.py"
_RUNS_TASKS = (("concurrent/futures/thread.py", "run"), ("asyncio/base_events.py", "run_forever"))
# The threads that collect a pool's results. Their third argument holds its unfinished tasks.
_POOL_RESULT_THREADS = ("_handle_results", "_queue_management_worker")

_threads: weakref.WeakKeyDictionary[threading.Thread, str] = weakref.WeakKeyDictionary()
_tasks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # the script's
_children: collections.deque[tuple[int, str]] = collections.deque(maxlen=64)  # libraries'
_steppers: set[str] = set()  # the packages through which optimizer steps are taken
has_exit_handler = False


def _owner_of(frame: FrameType) -> str | None:
    """Returns None for a frame of the standard library's, or of ours."""
    if source.is_scripts(frame):
        return SCRIPT
    package = _PACKAGE.search(frame.f_code.co_filename)
    return package[1] if package and not frame.f_code.co_filename.startswith(frames.OURS) else None


def _caller(skipped: object = None) -> str | None:
    """Says who is making the present call. A frame of the code `skipped` only passes it on."""
    for frame in frames.walk(sys._getframe()):
        file = frame.f_code.co_filename
        if _CARRIES_TASKS.search(file) or file.endswith(_ONLY_OBSERVES):
            return PYTHON
        if frame.f_code is not skipped and (owner := _owner_of(frame)):
            return owner
    return _starter(frames.python_threads().get(threading.get_ident()))


def _starter(thread: threading.Thread | None) -> str | None:
    """Returns None if its start was not seen. A subclass's own `__hash__` is never called."""
    return _threads.get(thread) if thread and type(thread).__hash__ is object.__hash__ else None


def note_starts() -> None:
    start = threading.Thread.start

    @functools.wraps(start)
    def wrapper(self: threading.Thread) -> None:
        # A subclass, or a tracing library, may have put a `start` of its own before this one.
        owner = _caller(getattr(type(self).start, "__code__", None))
        if owner and type(self).__hash__ is object.__hash__:
            _threads[self] = owner
        dead_threads.follow(self)
        start(self)

    threading.Thread.start = wrapper  # type: ignore[method-assign]


def note_tasks() -> bool:
    """Returns False if the script has yet to import concurrent.futures."""

    def note(future: object, *_: object) -> None:
        if _caller() == SCRIPT:
            _tasks[id(future)] = future

    names = ("Future.add_done_callback", "Future.__init__")
    return all(note_calls("concurrent.futures._base", name, note) for name in names)


def note_children() -> bool:
    """Returns False if the script has yet to import subprocess."""
    popen: Any = getattr(sys.modules.get("subprocess"), "Popen", None)
    execute = getattr(popen, "_execute_child", None)
    if execute is None:
        return False

    @functools.wraps(execute)
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> None:
        execute(self, *arguments, **keywords)
        if (owner := _caller()) not in (None, SCRIPT, PYTHON):
            _children.append((self.pid, str(owner)))

    popen._execute_child = wrapper
    return True


def note_exit_handlers() -> None:
    """Wraps atexit.register, since Python has no way to list exit handlers."""
    register: Any = atexit.register

    @functools.wraps(register)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        global has_exit_handler
        caller = sys._getframe().f_back
        has_exit_handler |= caller is not None and source.is_scripts(caller)
        return register(*arguments, **keywords)

    atexit.register = wrapper


def _packages_inside_script(stack: Iterable[FrameType]) -> list[str]:
    """Lists the packages other than torch that the script's line has called, innermost first."""
    owners = itertools.takewhile(lambda owner: owner != SCRIPT, map(_owner_of, stack))
    return [owner for owner in owners if owner and owner != "torch"]


def note_step() -> None:
    """Is called in an optimizer's step. A package that only started this thread is no trainer."""
    launcher = _starter(frames.python_threads().get(threading.get_ident()))
    _steppers.update(set(_packages_inside_script(frames.walk(sys._getframe()))) - {launcher})


def started_by_script(thread: threading.Thread | None) -> bool:
    return _starter(thread) == SCRIPT


def awaits_tasks(thread: threading.Thread | None) -> bool:
    """Says whether the thread collects the results of a pool that has unfinished tasks."""
    fields = frames.fields(thread)
    if getattr(fields.get("_target"), "__name__", None) in _POOL_RESULT_THREADS:
        return any(fields.get("_args", ())[2:3])
    return bool(fields.get("pending_work_items"))  # ProcessPoolExecutor's, from Python 3.9


class Owners:
    """Says what belongs to the script at one moment. An installed trainer counts as the script."""

    def __init__(self, training: FrameType | None, is_main: bool) -> None:
        stack = list(frames.walk(training))
        self._scripts = {SCRIPT, *_steppers}
        if stack and "/torch/distributed/" in stack[0].f_code.co_filename:
            self._scripts.update(_packages_inside_script(stack)[:1])
        # A program that was installed with pip has no script, other than its entry point.
        called = [frame for frame in stack if "/bin/" not in frame.f_code.co_filename]
        if is_main and not any(map(source.is_scripts, called)):
            self._scripts.update(_packages_inside_script(called)[-1:])
        tasks = (reference() for reference in _tasks.valuerefs())
        states = (frames.fields(task).get("_state") for task in tasks)
        self._has_tasks = any(state in ("PENDING", "RUNNING") for state in states)

    def is_scripts(self, thread: threading.Thread | None, frame: FrameType) -> bool | None:
        """Returns None if the thread's start was not seen."""
        stack = list(frames.walk(frame))
        places = ((each.f_code.co_filename, each.f_code.co_name) for each in stack)
        runs_tasks = any(
            f.endswith(file) and n == name for f, n in places for file, name in _RUNS_TASKS
        )
        if self._has_tasks and runs_tasks:
            return True
        if thread is threading.main_thread():
            return any(_owner_of(each) in self._scripts for each in stack)
        starter = _starter(thread)
        return None if starter is None else starter in self._scripts

    def libraries_children(self) -> list[int]:
        return [pid for pid, owner in list(_children) if owner not in self._scripts]


def fork_server() -> int | None:
    """Returns the pid of multiprocessing's, which starts workers by default from Python 3.14."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    return frames.fields(server).get("_forkserver_pid")
