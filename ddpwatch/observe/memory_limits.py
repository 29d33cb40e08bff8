"""The limits on a job's memory, and how much is in use under each."""

import contextlib
import resource
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ddpwatch.model.trends import Capacity
from ddpwatch.observe import cgroups
from ddpwatch.observe.cgroups import number, read
from ddpwatch.observe.cpu_waits import family

MACHINE, ADDRESS_SPACE = "the machine's size", "ulimit -v"
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


class MemoryLimits:
    """Those of one process. They can change while it runs, so make a new one now and then."""

    def __init__(self, pid: int, proc: Path = cgroups.PROC) -> None:
        self._meminfo, self._statm = str(proc / "meminfo"), str(proc / f"{pid}/statm")
        self._total = number(read(self._meminfo), "MemTotal")
        self._cgroups: list[tuple[str, str, int]] = []
        folders = cgroups.folders(pid, "memory", proc)
        for folder in folders:
            words = [read(folder / name).strip() for name in _LIMIT_FILES]
            limits = [int(word) for word in words if word.isdecimal()]
            if folder == folders[-1]:  # version 1 also tells of ancestors outside the container
                limits += [number(read(folder / "memory.stat"), "hierarchical_memory_limit")]
            if (limit := min(filter(None, limits), default=self._total)) < self._total:
                group = "/".join(folder.relative_to(folders[-1]).parts)[-100:]
                name = f"the limit of cgroup {group}" if group else "the container's limit"
                self._cgroups.append((name, str(folder / "memory.stat"), limit))
        self._address_space = resource.RLIM_INFINITY
        with contextlib.suppress(OSError):
            self._address_space = resource.prlimit(pid, resource.RLIMIT_AS)[0]

    def read(self) -> list[Capacity]:
        """The page cache grows to any limit but can be reclaimed, so it does not count as used."""
        found = []
        for name, path, limit in self._cgroups:
            if stat := read(path):
                old = "total_rss" in stat
                shared = number(stat, "total_shmem" if old else "shmem")
                used = number(stat, "total_rss" if old else "anon") + shared
                found.append(Capacity(name, used, max(0, limit - used), shared))
        machine = read(self._meminfo)
        if free := number(machine, "MemAvailable"):
            found.append(Capacity(MACHINE, self._total - free, free, number(machine, "Shmem")))
        if self._address_space != resource.RLIM_INFINITY and (pages := read(self._statm).split()):
            used = int(pages[0]) * resource.getpagesize()
            found.append(Capacity(ADDRESS_SPACE, used, max(0, self._address_space - used)))
        return found


@dataclass(frozen=True, slots=True)
class JobMemory:
    """Bytes, without shared memory."""

    ranks: int
    children: int


def _private_bytes(pid: int) -> int:
    # A forked worker's resident size stays the same while it copies its parent's pages.
    rollup = read(f"/proc/{pid}/smaps_rollup")
    return number(rollup, "Pss_Anon") or number(read(f"/proc/{pid}/status"), "RssAnon")


def job_memory(pids: Sequence[int]) -> JobMemory:
    """The kernel walks all their pages, so call it only on suspicion, and off the loop's thread."""
    children = {child for pid in pids for child in family(pid)} - set(pids)
    return JobMemory(sum(map(_private_bytes, pids)), sum(map(_private_bytes, children)))
