"""The watcher's Job and Reaper, for a process that it neither started nor may signal."""

import contextlib
import os
from collections.abc import Collection

import psutil

from ddpwatch.jobs.reaper import Reaper
from ddpwatch.model import Outcome, State, Verdict, Worker
from ddpwatch.observe.processes import procfs


class WatchedProcess:
    signal_grace_s = 0.0
    max_restarts = None
    rendezvous = None

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._first = procfs.stat(pid)
        self.exit_code: int | None = None  # known only if we looked before its parent reaped it

    def is_alive(self) -> bool:
        stat = procfs.stat(self.pid)
        if stat is None or self._first is None or stat.started != self._first.started:
            return False
        self.exit_code = stat.exit_code
        return stat.state is not State.EXITED

    def start(self, attempt: int) -> None:
        """It is running already."""

    def poll(self) -> tuple[Outcome, list[Worker]]:
        """Never a failure: the script shows its own exceptions, and a kernel outlives them."""
        return Outcome.RUNNING, [Worker(self.pid, None, None)]

    def note_ending(self, verdict: Verdict | None) -> None:
        """The watcher ends nothing."""

    def release(self) -> None:
        """Its parent reaps it."""


class Descendants(Reaper):
    """Only finds processes."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)

    def members(self) -> dict[psutil.Process, int]:
        parents = {}
        with contextlib.suppress(psutil.Error):
            for process in (self._root, *self._root.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    # As a container's first process, the script adopts the watcher.
                    if os.getpid() not in (process.pid, process.ppid()):
                        parents[process] = process.ppid()
        return parents

    def collect_orphans(self, workers: Collection[Worker]) -> None:
        """Does nothing, since no orphan is handed to the watcher."""
