"""Stops an attempt's processes: lets writes finish, signals, gives the grace, and kills."""

import signal
import time
from collections.abc import Callable, Iterable

from ddpwatch import text
from ddpwatch.diagnose.evidence.work import SUBSTANTIAL_CORES
from ddpwatch.diagnose.gate import Grace, grace
from ddpwatch.model import DetailLevel, Effort, Event, EventName
from ddpwatch.observe.resources.writes import LARGE_BYTES, RECENT_S, Writes
from ddpwatch.probe.system.open_files import OpenFile
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.multinode.restart import WRITE_BEFORE_SIGNAL_S
from ddpwatch.watchdog.multinode.session import ClusterSession
from ddpwatch.watchdog.node import Node

POLL_S = 0.2
BETWEEN_FILES_S = 0.6  # for a rename, or the next shard


class Shutdown:
    """One attempt's end on this node. If it meets an error, the ranks get all their grace."""

    def __init__(self, context: RunContext, node: Node, session: ClusterSession) -> None:
        self._context = context
        self._node = node
        self._session = session
        self._reaper = node.target.reaper
        self._proc = node.target.heartbeats.proc
        self._writes = Writes(self._proc, self._reaper.parents)
        self._cpu: tuple[float, dict[int, float]] = (0.0, {})
        self._announced = False
        self._cut: set[str] = set()

    def impatient(self) -> bool:
        """Says whether Ctrl+C has come twice.

        SIGTERM does not count, since schedulers repeat it.
        """
        stops = self._context.signals.stops
        return len(stops) > 1 and stops[-1] == signal.SIGINT

    def await_writes(self) -> None:
        """Delays the signal while a checkpoint is written, since it may kill the writer."""
        writes = self._writes
        began = time.monotonic()
        self._scan_writes()
        while writes.open or writes.still_s < RECENT_S:
            passed_s = time.monotonic() - began
            still_s = min(passed_s, writes.still_s)
            busy = writes.growing or any(file.seems_recent for file in writes.open)
            over = still_s >= (RECENT_S if busy else BETWEEN_FILES_S)
            if over or passed_s >= WRITE_BEFORE_SIGNAL_S or self._context.signals.stops:
                return
            time.sleep(POLL_S)
            self._session.keep_up()
            self._node.poll()
            self._scan_writes()
            self._announce(WRITE_BEFORE_SIGNAL_S)

    def warn_of_cut_writes(self, number: int) -> None:
        """Name the writes that this signal will cut off."""
        with contained(self._context.events):
            self._scan_writes()
            doomed = (f for f in self._writes.under_way if self._proc.dies_of(f.pid, number))
            self._warn_cut(doomed, f"its process does not handle {signal.Signals(number).name}")

    def wait(self, limit_s: float, *, in_full: bool, over: Callable[[], bool] = bool) -> None:
        """Waits until all processes have exited, their grace has run out, or `over` is true."""
        context = self._context
        allowed = Grace(limit_s, in_full=in_full)
        began = time.monotonic()
        stood_at = frozenset(self._node.stood_at)
        while not self._reaper.wait(POLL_S, self.impatient) and not self.impatient():
            own = effort = Effort.WORKING
            with contained(context.events):
                own = effort = self._effort(stood_at)
                effort = max(own, self._session.share_effort(own))
            if allowed.is_over(time.monotonic() - began, effort):
                return
            if own is not Effort.WRITING and over():
                return

    def kill(self) -> list[int]:
        """Returns the pids that survived SIGKILL."""
        context = self._context
        with contained(context.events):
            if self._reaper.parents():
                self._scan_writes()
                why = "Ctrl+C came again" if self.impatient() else "its time had run out"
                self._warn_cut(self._writes.growing, why)
        survivors = self._reaper.kill(self.impatient)
        with contained(context.events):
            self._session.share_effort(Effort.NONE)
        with contained(context.events):
            self._node.target.job.release()
        context.events.release()
        if survivors:
            message = (
                f"pid {text.ranges(survivors)} survived SIGKILL, probably inside a driver or on a"
                " dead mount; the node may need a reboot"
            )
            context.emit(Event(EventName.KILL_FAILED, message))
        return survivors

    def _effort(self, stood_at: frozenset[grace.Place]) -> Effort:
        node = self._node
        node.poll()
        node.observer.ask(DetailLevel.THREADS)
        node.observe()
        self._scan_writes()
        if self._writes.still_s < RECENT_S:
            self._announce(grace.WRITE_LIMIT_S)
            return Effort.WRITING
        works = self._others_compute() or any(grace.at_work(r, stood_at) for r in node.ranks)
        return Effort.WORKING if works else Effort.NONE

    def _others_compute(self) -> bool:
        """A rank's child may outlive it, to finish a checkpoint."""
        pids = self._reaper.parents().keys() - {rank.pid for rank in self._node.ranks}
        used = {pid: stat.cpu_s for pid in pids if (stat := self._proc.stat(pid))}
        since, before = self._cpu
        self._cpu = (time.monotonic(), used)
        burnt_s = sum(used[pid] - before[pid] for pid in used.keys() & before.keys())
        return burnt_s >= 2 * SUBSTANTIAL_CORES * (self._cpu[0] - since)

    def _scan_writes(self) -> None:
        processes = self._node.observer.process_table.processes.values()
        self._writes.look(
            {p.pid: p.beat.probe_tid for p in processes if p.beat and p.beat.probe_tid}
        )

    def _announce(self, limit_s: float) -> None:
        large = [file for file in self._writes.growing if file.size >= LARGE_BYTES]
        if large and not self._announced:
            self._announced = True
            message = (
                f"letting the write of {large[0].path} finish, for up to {text.duration(limit_s)}"
            )
            self._context.emit(Event(EventName.AWAITING_WRITE, message))

    def _warn_cut(self, files: Iterable[OpenFile], why: str) -> None:
        for path in sorted({file.path for file in files} - self._cut)[:8]:
            self._cut.add(path)
            message = f"the write of {path} is cut off, since {why}; the file may be incomplete"
            self._context.emit(Event(EventName.WRITE_CUT_OFF, message, {"path": path}))
