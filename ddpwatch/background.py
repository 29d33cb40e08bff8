"""Work that may block for good, as on a dead mount, and so must stay off the loop's thread.

The threads here are daemons, since ThreadPoolExecutor's would be joined at exit.
"""

import contextlib
import os
import queue
import secrets
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def _run(action: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(action())
    except BaseException as error:
        future.set_exception(error)


def start(action: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    threading.Thread(target=_run, args=(action, future), daemon=True).start()
    return future


def call_with_deadline(action: Callable[[], T], limit_s: float, late: T) -> T:
    """Returns `late` if the action has not returned in time. It then goes on in the background."""
    future = start(action)
    return future.result() if wait([future], limit_s).done else late


class TaskQueue:
    """Runs tasks one at a time, in the order given. Only one thread may submit them."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._worker: Future[None] | None = None

    def submit(self, action: Callable[[], T]) -> Future[T]:
        self._worker = self._worker or start(self._work)
        future: Future[T] = Future()
        self._tasks.put((action, future))
        return future

    @property
    def backlog(self) -> int:
        return self._tasks.qsize()

    def _work(self) -> None:
        while True:
            _run(*self._tasks.get())


def write_atomically(
    path: Path, pieces: Iterable[bytes], *, shared: bool = False
) -> os.stat_result:
    """Returns the new file's status. A failure leaves the old file as it was.

    `shared` is for a file that others read, in a folder that they too write to.
    """
    draft = path.with_name(f".{path.name}" + (f".{secrets.token_hex(8)}" if shared else ""))
    flags = os.O_WRONLY | os.O_CREAT | (os.O_EXCL if shared else os.O_TRUNC)
    try:
        with open(os.open(draft, flags, 0o600), "wb") as file:
            if shared:
                with contextlib.suppress(OSError):  # some file systems have no modes
                    os.fchmod(file.fileno(), 0o644)
            file.writelines(pieces)
        status = os.lstat(draft)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
    return status
