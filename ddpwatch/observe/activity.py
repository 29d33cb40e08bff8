"""How much a rank computes, reads, writes and receives, by thread and by child."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ddpwatch.model import Activity, Thread
from ddpwatch.observe.procfs import Proc

WINDOW_S, MIN_WINDOW_S = 2.0, 0.4
# Threads with these names wake or spin whatever the script does, so their CPU is not counted.
_RUNTIME_THREADS = ("pt_nccl", "pt_tcpstore", "cuda", "NCCL")


@dataclass(frozen=True, slots=True)
class _Reading:
    at: float
    cpu: dict[int, float]  # by thread
    io: dict[int, int]
    wakeups: dict[int, int]
    child_cpu: float
    total_io: int
    sockets: dict[int, int] | None


class ActivityMeter:
    """Rates for one rank, from the readings of the last two seconds."""

    def __init__(self, pid: int, proc: Proc) -> None:
        self._pid, self._proc = pid, proc
        self._readings: deque[_Reading] = deque()

    def read(
        self,
        now: float,
        threads: Sequence[Thread],
        children: Sequence[int],
        probe_tids: Mapping[int, int],
        sockets: Mapping[int, int] | None,
    ) -> None:
        if self._readings and now <= self._readings[-1].at:
            return
        proc, pid, tree = self._proc, self._pid, [self._pid, *children]
        python = {pid, *(thread.tid for thread in threads if thread.tid)}
        stats = {tid: proc.stat(pid, tid) for tid in proc.thread_ids(pid)}
        cpu = {
            tid: stat.cpu_s
            for tid, stat in stats.items()
            if stat
            and tid != probe_tids.get(pid)
            and (tid in python or not stat.name.startswith(_RUNTIME_THREADS))
        }
        # A child's counters pass to its parent when it is reaped, so these sums don't fall.
        whole = {member: stat for member in tree if (stat := proc.stat(member))}
        child_cpu = sum(s.reaped_cpu_s + (s.cpu_s if p != pid else 0) for p, s in whole.items())
        total_io = sum(proc.io_bytes(member) for member in tree)
        total_io -= sum(proc.io_bytes(p, probe_tids[p]) for p in tree if p in probe_tids)
        own = None
        if sockets is not None:
            inodes = (inode for member in tree for inode in proc.socket_inodes(member))
            own = {inode: sockets[inode] for inode in inodes if inode in sockets}
        io = {tid: proc.io_bytes(pid, tid) for tid in python}
        wakeups = {tid: proc.wakeups(pid, tid) for tid in python}
        self._readings.append(_Reading(now, cpu, io, wakeups, child_cpu, total_io, own))
        while len(self._readings) > 2 and now - self._readings[1].at >= WINDOW_S:
            self._readings.popleft()

    def rates(self, threads: Sequence[Thread]) -> tuple[Activity | None, tuple[Thread, ...]]:
        """The rank's activity, and `threads` with `cpu` and `woke` filled in."""
        if not self._readings or self._readings[-1].at - self._readings[0].at < MIN_WINDOW_S:
            return None, tuple(threads)
        old, new = self._readings[0], self._readings[-1]
        span = new.at - old.at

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
        socket_io = None
        if old.sockets is not None and new.sockets is not None:
            moved = sum(max(0, n - old.sockets.get(inode, 0)) for inode, n in new.sockets.items())
            socket_io = round(moved / span, 1)
        activity = Activity(
            cpu=cpu(training),
            wakeups=rate(old.wakeups, new.wakeups, training),
            io=io,
            native_cpu=sum(cpu(tid) for tid in new.cpu if tid not in python),
            child_cpu=round(max(0.0, new.child_cpu - old.child_cpu) / span, 3),
            other_io=round(max(0.0, (new.total_io - old.total_io) / span - io), 1),
            socket_io=socket_io,
        )
        measured = (replace(t, cpu=cpu(t.tid), woke=woke(t.tid)) if t.tid else t for t in threads)
        return activity, tuple(measured)
