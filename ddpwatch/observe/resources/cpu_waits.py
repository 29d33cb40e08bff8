"""How long a job was kept from the CPU, which tells a busy machine from a slow job."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ddpwatch.model.trends import CpuUse
from ddpwatch.observe.processes import procfs
from ddpwatch.probe.system import cgroups


@dataclass(frozen=True, slots=True)
class _RankTimes:
    """Of a rank and its descendants."""

    threads: dict[int, tuple[float, float]]  # by id: seconds on a CPU, and in a run queue
    cpu_s: float  # also of the threads and children that have ended


def _rank_times(pid: int) -> _RankTimes:
    threads = {}
    cpu_s = 0.0
    for process in family(pid):
        if stat := procfs.stat(process):
            cpu_s += stat.cpu_s + stat.reaped_cpu_s
        for tid in procfs.LOCAL.thread_ids(process):
            if words := cgroups.read(f"/proc/{process}/task/{tid}/schedstat").split():
                threads[tid] = int(words[0]) / 1e9, int(words[1]) / 1e9
    return _RankTimes(threads, cpu_s)


def family(pid: int) -> list[int]:
    """Returns the process and its descendants. psutil would read every process of the machine."""
    found = [pid]
    for process in found:
        for tid in procfs.LOCAL.thread_ids(process):
            found += map(int, cgroups.read(f"/proc/{process}/task/{tid}/children").split())
    return found


def _queued_s(old: _RankTimes, new: _RankTimes) -> float:
    ran_s = queued_s = 0.0
    for tid, (ran, queued) in new.threads.items():
        ran_before, queued_before = old.threads.get(tid, (0.0, 0.0))
        ran_s += max(0.0, ran - ran_before)
        queued_s += max(0.0, queued - queued_before)
    # Those that have ended, as loader workers do after an epoch, will have waited like the rest.
    return queued_s * max(1.0, (new.cpu_s - old.cpu_s) / max(ran_s, 1e-3))


def _throttled_s(pid: int) -> float:
    stats = [cgroups.read(folder / "cpu.stat") for folder in cgroups.folders(pid, "cpu")]
    return sum(
        cgroups.number(stat, "throttled_usec") / 1e6 + cgroups.number(stat, "throttled_time") / 1e9
        for stat in stats
    )


class _CpuCounters:
    def __init__(self, pids: Sequence[int]) -> None:
        self._at = time.monotonic()
        self._ranks = {pid: _rank_times(pid) for pid in pids}
        self._throttled_s = _throttled_s(pids[0]) if pids else 0.0
        ticks = cgroups.read("/proc/stat").partition("\n")[0].split()[1:9]
        user, nice, system, *_, steal = [int(n) * procfs.TICK_S for n in ticks] or [0.0] * 4
        self._busy_s = user + nice + system + steal
        self._stolen_s = steal

    def since(self, old: "_CpuCounters", *, on_gpu: bool) -> CpuUse:
        span_s = self._at - old._at
        both = {pid: new for pid, new in self._ranks.items() if pid in old._ranks and new.threads}
        if not both:  # nothing tells but the machine's load
            busy = max(os.getloadavg()[:2]) > 0.75 * (os.cpu_count() or 1)
            return CpuUse(0.0 if on_gpu else span_s, math.inf if busy else 0.0)
        queued = [_queued_s(old._ranks[pid], new) for pid, new in both.items()]
        stolen_s = self._stolen_s - old._stolen_s
        stolen_s = min(stolen_s, span_s * stolen_s / max(self._busy_s - old._busy_s, 1e-3))
        running_s = max(
            new.threads.get(pid, (0, 0))[0] - old._ranks[pid].threads.get(pid, (0, 0))[0]
            for pid, new in both.items()
        )
        # Ranks wait side by side, but a step is held up now by one and now by another.
        denied_s = min(sum(queued), 2 * max(queued)) + stolen_s
        return CpuUse(0.0 if on_gpu else running_s, denied_s + self._throttled_s - old._throttled_s)


class CpuMeter:
    """It reads every thread of the job, so use it only on suspicion."""

    def __init__(self) -> None:
        self._last: _CpuCounters | None = None

    def read(self, pids: Sequence[int], *, on_gpu: bool) -> CpuUse:
        """Reads what has changed since the last call.

        `pids` are the ranks'; none if they are in another /proc.
        """
        old = self._last
        self._last = _CpuCounters(pids)
        return self._last.since(old or self._last, on_gpu=on_gpu)
