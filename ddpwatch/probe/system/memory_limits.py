"""The limits on a process's memory, and how much is in use under each."""

from __future__ import annotations

import contextlib
import resource
from pathlib import Path
from typing import NamedTuple

from . import cgroups
from .cgroups import number, read

MACHINE = "the machine's size"
ADDRESS_SPACE = "ulimit -v"
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


class Limit(NamedTuple):
    """Bytes under one limit. Its fields are those of the model's Capacity."""

    name: str
    used: int
    free: int
    shared: int = 0


class MemoryLimits:
    """Those of one process. Its cgroups can change, so make a new one now and then."""

    def __init__(self, pid: int, proc: Path = cgroups.PROC) -> None:
        self._pid = pid
        self._meminfo = str(proc / "meminfo")
        self._statm = str(proc / f"{pid}/statm")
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

    def read(self) -> list[Limit]:
        """The page cache grows to any limit but can be reclaimed, so it does not count as used."""
        found = []
        for name, path, limit in self._cgroups:
            if stat := read(path):
                old = "total_rss" in stat
                shared = number(stat, "total_shmem" if old else "shmem")
                used = number(stat, "total_rss" if old else "anon") + shared
                found.append(Limit(name, used, max(0, limit - used), shared))
        machine = read(self._meminfo)
        if free := number(machine, "MemAvailable"):
            found.append(Limit(MACHINE, self._total - free, free, number(machine, "Shmem")))
        allowed = resource.RLIM_INFINITY
        with contextlib.suppress(OSError):  # it is read each time, since a script may set its own
            allowed = resource.prlimit(self._pid, resource.RLIMIT_AS)[0]
        if allowed != resource.RLIM_INFINITY and (pages := read(self._statm).split()):
            used = int(pages[0]) * resource.getpagesize()
            found.append(Limit(ADDRESS_SPACE, used, max(0, allowed - used)))
        return found
