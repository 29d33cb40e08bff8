"""How much a rank computes, reads, writes and receives, by thread and by child."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ddpwatch.model import Activity, Thread
from ddpwatch.observe.procfs import Proc

WINDOW_S, SHORTEST_S = 2.0, 0.4
# These wake or spin whatever the script does.
_HOUSEKEEPING = ("pt_nccl", "pt_tcpstore", "cuda", "NCCL")


@dataclass(frozen=True, slots=True)
class _Reading:
    at: float
    cpu: dict[int, float]  # by thread
    io: dict[int, int]
    wakeups: dict[int, int]
    child_cpu: float
    total_io: int
    sockets: dict[int, int] | None


class Meter:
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
        proc, pid, family = self._proc, self._pid, [self._pid, *children]
        python = {pid, *(thread.tid for thread in threads if thread.tid)}
        stats = {tid: proc.stat(pid, tid) for tid in proc.thread_ids(pid)}
        cpu = {
            tid: stat.cpu_s
            for tid, stat in stats.items()
            if stat
            and tid != probe_tids.get(pid)
            and (tid in python or not stat.name.startswith(_HOUSEKEEPING))
        }
        # A child's counters pass to its parent when it is reaped, so these sums don't fall.
        whole = {member: stat for member in family if (stat := proc.stat(member))}
        child_cpu = sum(s.reaped_cpu_s + (s.cpu_s if p != pid else 0) for p, s in whole.items())
        total_io = sum(proc.io_bytes(member) for member in family)
        total_io -= sum(proc.io_bytes(p, probe_tids[p]) for p in family if p in probe_tids)
        own = None
        if sockets is not None:
            own = {
                i: sockets[i]
                for member in family
                for i in proc.socket_inodes(member)
                if i in sockets
            }
        io = {tid: proc.io_bytes(pid, tid) for tid in python}
        wakeups = {tid: proc.wakeups(pid, tid) for tid in python}
        self._readings.append(_Reading(now, cpu, io, wakeups, child_cpu, total_io, own))
        while len(self._readings) > 2 and now - self._readings[1].at >= WINDOW_S:
            self._readings.popleft()

    def rates(self, threads: Sequence[Thread]) -> tuple[Activity | None, tuple[Thread, ...]]:
        """The rank's activity, and its threads with their own."""
        if not self._readings or self._readings[-1].at - self._readings[0].at < SHORTEST_S:
            return None, tuple(threads)
        old, new = self._readings[0], self._readings[-1]
        span = new.at - old.at

        def rate(before: Mapping[int, float], after: Mapping[int, float], key: int) -> float:
            return (
                round(max(0.0, after[key] - before[key]) / span, 3)
                if key in before and key in after
                else 0.0
            )

        def cpu(tid: int) -> float:
            return round(max(0.0, new.cpu.get(tid, 0) - old.cpu.get(tid, 0)) / span, 3)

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
        return activity, tuple(
            replace(t, cpu=cpu(t.tid), woke=rate(old.wakeups, new.wakeups, t.tid) > 0)
            if t.tid
            else t
            for t in threads
        )
