"""Which processes a thread waits for, in a pool, an executor, a DataLoader or a queue.

Each function takes the variables of a library's frame. `certain` is set only if the wait has no
timeout and nothing but those processes can end it, since a job may be ended on that.
"""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any, Iterable

from .. import frames
from .empty_loader import iterator_fields

MAX_PIDS = 256
_POOL_PARTS = ("/multiprocessing/pool.py", "/multiprocessing/connection.py", "/threading.py")
# For each thread of a Pool, the innermost functions in which it waits for the workers or for work.
_POOL_THREADS = {"_task_handler": ("_handle_tasks", "_send"), "_result_handler": ("_recv",)}


def _pids(processes: Iterable[object]) -> list[int]:
    found = (frames.fields(frames.fields(p).get("_popen")).get("pid") for p in list(processes))
    return sorted(pid for pid in found if type(pid) is int)[:MAX_PIDS]


def _stack(thread: object) -> list[FrameType]:
    found = frames.python_threads().items()
    ident = next((ident for ident, each in found if each is thread), 0)
    return list(frames.walk(frames.current().get(ident)))


def _rests(thread: object, functions: tuple[str, ...]) -> bool:
    codes = [frame.f_code for frame in _stack(thread)]
    own = all(code.co_filename.endswith(_POOL_PARTS) for code in codes)
    return own and bool(codes) and codes[0].co_name in functions


def _tids(threads: Iterable[object]) -> list[int]:
    return [tid for t in threads if type(tid := frames.fields(t).get("_native_id")) is int]


def pool(scope: dict[str, Any]) -> dict[str, Any] | None:
    """Describes a wait in a method of a Pool, or of one of its results."""
    fields = frames.fields(scope.get("self"))
    fields = fields if "_task_handler" in fields else frames.fields(fields.get("_pool"))
    pids = _pids(fields.get("_pool") or ())
    if not pids:
        return None
    rests = all(_rests(fields.get(name), at) for name, at in _POOL_THREADS.items())
    certain = rests and scope.get("timeout") is None and 0 < len(pids) < MAX_PIDS
    helpers = _tids(map(fields.get, _POOL_THREADS)) if certain else []
    unfinished = bool(fields.get("_cache"))
    return {"kind": "pool", "pids": pids, "certain": certain and unfinished, "helpers": helpers}


def executor(scope: dict[str, Any]) -> dict[str, Any] | None:
    """Describes a wait in `result`, `wait`, `as_completed` or `shutdown` of concurrent.futures."""
    own = scope.get("self")
    several = scope.get("pending", scope.get("not_done"))
    futures = {id(f) for f in (list(several) if type(several) is set else [own])}
    closing = frames.fields(own).get("_executor_manager_thread")
    for thread in frames.python_threads().values():
        fields = frames.fields(thread)
        items = fields.get("pending_work_items")
        processes = fields.get("processes")
        if type(items) is not dict or type(processes) is not dict:
            continue
        held = {id(frames.fields(item).get("future")) for item in list(items.values())}
        if futures & held or (thread is closing and held):
            pids = _pids(processes.values())
            names = [f.f_code.co_name for f in _stack(thread)]
            rests = names[:3] == ["select", "wait", "wait_result_broken_or_wakeup"]
            whole = (thread is closing or futures <= held) and len(pids) < MAX_PIDS
            certain = rests and whole and scope.get("timeout") is None
            helpers = _tids([thread]) if certain else []
            return {"kind": "executor", "pids": pids, "certain": certain, "helpers": helpers}
    return None


def loader(stack: list[FrameType]) -> dict[str, Any] | None:
    """Describes a DataLoader that waits for a worker's batch."""
    fields = iterator_fields(stack)
    workers = fields.get("_workers")
    tasks = fields.get("_task_info")
    if type(workers) is not list or type(tasks) is not dict:
        return None
    task = tasks.get(fields.get("_rcvd_idx"), ())
    if len(task) != 1 or not fields.get("_in_order", True):
        return {"kind": "loader", "pids": _pids(workers)}
    waits = stack[0].f_code.co_filename.endswith(("/selectors.py", "/threading.py"))
    timeout = fields.get("_timeout")
    certain = waits and type(timeout) in (int, float) and timeout == 0
    return {"kind": "loader", "pids": _pids([workers[task[0]]]), "certain": certain}


def process(scope: dict[str, Any]) -> dict[str, Any]:
    """Describes a wait in `Process.join`."""
    pids = _pids([scope.get("self")])
    return {"kind": "child", "pids": pids, "certain": bool(pids) and scope.get("timeout") is None}


def children() -> list[int]:
    """Returns those that multiprocessing has started, and not yet found to have exited."""
    return _pids(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))


def queue(scope: dict[str, Any]) -> dict[str, Any]:
    """Describes a wait in `get` of a multiprocessing queue.

    The watchdog adds whoever else has its pipe open.
    """
    pids = children()
    made_here = frames.fields(scope.get("self")).get("_opid") == os.getpid()
    certain = made_here and scope.get("timeout") is None and scope.get("block") is True
    return {"kind": "queue", "pids": pids, "certain": certain and 0 < len(pids) < MAX_PIDS}
