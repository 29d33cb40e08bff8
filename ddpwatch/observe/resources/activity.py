"""How much a rank computes, reads, writes and receives, by thread and by child."""

from collections import deque
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from ddpwatch.model import Activity, Thread
from ddpwatch.observe.processes.procfs import Proc

WINDOW_S = 2.0
MIN_WINDOW_S = 0.4
# A library's threads and children are averaged over longer. An upload still counts as work, but
# not the burst in which a logger reads the machine's state every few seconds.
LIBRARY_WINDOW_S = 30.0
# Threads with these names wake or spin whatever the script does, so their CPU is not counted.
_RUNTIME_THREADS = ("pt_nccl", "pt_tcpstore", "cuda", "NCCL")


@dataclass(frozen=True, slots=True)
class _Usage:
    """Of some processes and threads together."""

    at: float
    cpu_s: float
    io: int
    sockets: dict[int, int] | None  # bytes, by inode


@dataclass(frozen=True, slots=True)
class _Reading:
    cpu: dict[int, float]  # by thread
    io: dict[int, int]
    wakeups: dict[int, int]


class _RateWindow:
    def __init__(self, length_s: float) -> None:
        self._length_s = length_s
        self.totals: deque[_Usage] = deque()

    def add(self, totals: _Usage) -> None:
        self.totals.append(totals)
        while len(self.totals) > 2 and totals.at - self.totals[1].at >= self._length_s:
            self.totals.popleft()

    @property
    def span_s(self) -> float:
        return self.totals[-1].at - self.totals[0].at if self.totals else 0.0

    def rates(self) -> tuple[float, float, float | None]:
        """Cores, and bytes a second for files and for sockets."""
        old = self.totals[0]
        new = self.totals[-1]
        socket_io = None
        if old.sockets is not None and new.sockets is not None:
            moved = sum(max(0, n - old.sockets.get(inode, 0)) for inode, n in new.sockets.items())
            socket_io = moved / self.span_s
        cpu_s = max(0.0, new.cpu_s - old.cpu_s)
        io = max(0, new.io - old.io)
        return cpu_s / self.span_s, io / self.span_s, socket_io


class ActivityMeter:
    """Rates for one rank, from the readings of the last two seconds."""

    def __init__(self, pid: int, proc: Proc) -> None:
        self._pid = pid
        self._proc = proc
        self._readings: deque[_Reading] = deque()  # one for each of the script's totals
        self._scripts = _RateWindow(WINDOW_S)
        self._libraries = _RateWindow(LIBRARY_WINDOW_S)

    def read(
        self,
        now: float,
        threads: Sequence[Thread],
        children: Sequence[int],
        libraries: Container[int],
        probe_tids: Mapping[int, int],
        sockets: Mapping[int, int] | None,
    ) -> None:
        """`libraries` tells which of the children a library has started."""
        if self._readings and now <= self._scripts.totals[-1].at:
            return
        proc = self._proc
        pid = self._pid
        python = {pid, *(thread.tid for thread in threads if thread.tid)}
        stats = {tid: proc.stat(pid, tid) for tid in proc.thread_ids(pid)}
        cpu = {
            tid: stat.cpu_s
            for tid, stat in stats.items()
            if stat
            and tid != probe_tids.get(pid)
            and (tid in python or not stat.name.startswith(_RUNTIME_THREADS))
        }
        io = {tid: proc.io_bytes(pid, tid) for tid in python}
        wakeups = {tid: proc.wakeups(pid, tid) for tid in python}
        beside = sum(
            io[t.tid] for t in threads if t.tid and t.started_by_library and not t.training
        )
        own = [pid, *(child for child in children if child not in libraries)]
        scripts = self._totals(now, own, probe_tids, sockets)
        others = self._totals(now, [c for c in children if c in libraries], probe_tids, sockets)
        self._scripts.add(replace(scripts, io=scripts.io - beside))
        self._libraries.add(replace(others, io=others.io + beside))
        self._readings.append(_Reading(cpu, io, wakeups))
        while len(self._readings) > len(self._scripts.totals):
            self._readings.popleft()

    def _totals(
        self,
        now: float,
        pids: Sequence[int],
        probe_tids: Mapping[int, int],
        sockets: Mapping[int, int] | None,
    ) -> _Usage:
        """A child's counters pass to its parent when it is reaped, so these sums don't fall."""
        proc = self._proc
        stats = {pid: stat for pid in pids if (stat := proc.stat(pid))}
        cpu_s = sum(s.reaped_cpu_s + (s.cpu_s if p != self._pid else 0) for p, s in stats.items())
        io = sum(map(proc.io_bytes, pids))
        io -= sum(proc.io_bytes(pid, probe_tids[pid]) for pid in pids if pid in probe_tids)
        if sockets is None:
            return _Usage(now, cpu_s, io, None)
        inodes = (inode for pid in pids for inode in proc.socket_inodes(pid))
        return _Usage(
            now, cpu_s, io, {inode: sockets[inode] for inode in inodes if inode in sockets}
        )

    def rates(self, threads: Sequence[Thread]) -> tuple[Activity | None, tuple[Thread, ...]]:
        """Returns the rank's activity, and `threads` with `cpu` and `woke` filled in."""
        span = self._scripts.span_s
        if span < MIN_WINDOW_S:
            return None, tuple(threads)
        old = self._readings[0]
        new = self._readings[-1]

        def rate(before: Mapping[int, float], after: Mapping[int, float], key: int) -> float:
            known = key in before and key in after
            return round(max(0.0, after[key] - before[key]) / span, 3) if known else 0.0

        def cpu(tid: int) -> float:
            return round(max(0.0, new.cpu.get(tid, 0) - old.cpu.get(tid, 0)) / span, 3)

        def woke(tid: int) -> bool:
            return rate(old.wakeups, new.wakeups, tid) > 0

        training = next((t.tid for t in threads if t.training and t.tid), self._pid)
        python = {training, *(thread.tid for thread in threads)}
        io = rate(old.io, new.io, training)
        child_cpu, total_io, socket_io = self._scripts.rates()
        library_cpu, library_io, library_socket_io = self._libraries.rates()
        activity = Activity(
            cpu=cpu(training),
            wakeups=rate(old.wakeups, new.wakeups, training),
            io=io,
            native_cpu=sum(cpu(tid) for tid in new.cpu if tid not in python),
            child_cpu=round(child_cpu + library_cpu, 3),
            other_io=round(max(0.0, total_io - io) + library_io, 1),
            socket_io=None if socket_io is None else round(socket_io + (library_socket_io or 0), 1),
        )
        measured = (replace(t, cpu=cpu(t.tid), woke=woke(t.tid)) if t.tid else t for t in threads)
        return activity, tuple(measured)
