"""Finds, signals and ends the job's processes, and no others."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable

import psutil

from ddpwatch.jobs.standby import rank
from ddpwatch.model import HELPER_ENVIRONMENT, HELPER_VARIABLE, Worker

_PR_SET_CHILD_SUBREAPER = 36
KILL_WAIT_S = 30.0  # a process with much GPU memory is slow to exit


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)  # psutil checks that the pid has not been reused


def _alive(process: psutil.Process) -> bool:
    try:
        # A main thread can be a zombie while others still hold the GPU.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _is_helper(process: psutil.Process) -> bool:
    tracker_module = sys.modules.get("multiprocessing.resource_tracker")
    tracker = getattr(tracker_module, "_resource_tracker", None)
    try:
        mark = process.environ().get(HELPER_VARIABLE, "")
    except psutil.Error:
        return False
    ours = mark == HELPER_ENVIRONMENT[HELPER_VARIABLE] or mark.startswith(rank.MARK)
    return ours or process.pid == getattr(tracker, "_pid", None)


class Reaper:
    """Used by the watchdog's loop. Never signals ddpwatch's helpers or inherited children."""

    def __init__(self) -> None:
        # Orphans come to us in place of init, so not even a daemon leaves the tree.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        # After `exec ddpwatch`, the shell's children, such as a `tee`, are ours but not the job's.
        self._inherited = set(psutil.Process().children(recursive=True))
        self._zombie: int | None = None

    def members(self) -> dict[psutil.Process, int]:
        """Every live process of the job, with its parent's pid."""
        parents = {}
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                parents[process] = process.ppid()
        excluded = {
            process.pid
            for process, parent in parents.items()
            if process in self._inherited or (parent == os.getpid() and _is_helper(process))
        }
        while more := {p.pid for p, parent in parents.items() if parent in excluded} - excluded:
            excluded |= more
        return {p: parent for p, parent in parents.items() if p.pid not in excluded and _alive(p)}

    def parents(self) -> dict[int, int]:
        return {process.pid: parent for process, parent in self.members().items()}

    def collect_orphans(self, workers: Collection[Worker]) -> None:
        """Reap zombies that no other code has waited for since the last call."""
        running = {worker.pid for worker in workers if worker.exit_code is None}
        overdue = False
        with contextlib.suppress(ChildProcessError):
            while found := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                overdue = overdue or found.si_pid == self._zombie
                self._zombie = found.si_pid
                if not overdue or found.si_pid in running:
                    return
                os.waitpid(found.si_pid, os.WNOHANG)

    def pass_on(self, number: int, workers: Collection[Worker], *, groups: bool) -> None:
        """Signal the workers; with `groups`, their process groups, as torchrun does."""
        pids = {worker.pid for worker in workers}
        for process in self.members():
            with contextlib.suppress(OSError):
                if process.pid in pids or (groups and os.getpgid(process.pid) in pids):
                    send([process], number)

    def suspend(self) -> None:
        """Ctrl+Z: stop the job, then ourselves, and resume the job when we are resumed."""
        members = self.members()
        send(members, signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        send(members, signal.SIGCONT)

    def wait(self, limit_s: float, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Returns whether every process exited in time."""
        deadline = time.monotonic() + limit_s
        while self.members():
            if time.monotonic() >= deadline or give_up():
                return False
            time.sleep(0.03)
        return True

    def terminate(self) -> None:
        # Stopped first, so that no rank lives to see a peer die and print a traceback about it.
        members = self.members()
        for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):
            send(members, number)

    def kill(self, give_up: Callable[[], bool]) -> list[int]:
        """SIGKILL until nothing is left, since a process may fork as it dies. Returns survivors."""
        deadline = time.monotonic() + KILL_WAIT_S
        while members := self.members():
            send(members, signal.SIGSTOP)
            send(members, signal.SIGKILL)
            if not self.wait(0.5) and (time.monotonic() >= deadline or give_up()):
                return [process.pid for process in self.members()]
        return []
