"""Tells whether the kernel's OOM killer can be the cause of a rank's SIGKILL."""

import os
from pathlib import Path

from ddpwatch.probe.system import cgroups

READ_EVERY_S = 5.0
DYING_S = 30.0  # a killed process is seen to exit only once it has freed its memory


def counter_of(pid: int, proc: Path = cgroups.PROC) -> Path:
    """Returns the file that counts the OOM kills in the process's cgroup, of version 1 or 2."""
    for folder in cgroups.folders(pid, "memory", proc):
        for name in ("memory.events", "memory.oom_control"):
            if cgroups.read(folder / name):
                return folder / name
    return proc / "vmstat"  # version 2 has no such file for its root, which is the whole machine


class OomKills:
    """The kernel counts kills without naming the victims, so this notes when the count rose."""

    def __init__(self, now: float, counter: Path | None = None) -> None:
        self._counter = counter or counter_of(os.getpid())
        self._count = self._read()
        self._read_at = now
        self._rose_at: float | None = None
        self._explained: dict[float, bool] = {}

    def update(self, now: float) -> None:
        if now - self._read_at >= READ_EVERY_S:
            self._look(now)

    def explain(self, died_at: float) -> bool:
        """Says whether a kill came just before that death. A later kill can't change the answer."""
        if died_at not in self._explained:
            self._look(died_at)
            is_recent = self._rose_at is not None and died_at - self._rose_at <= DYING_S
            self._explained[died_at] = is_recent
        return self._explained[died_at]

    def _look(self, now: float) -> None:
        count = self._read()
        if count > self._count:
            self._count = count
            self._rose_at = now
        self._read_at = now

    def _read(self) -> int:
        return cgroups.number(cgroups.read(self._counter), "oom_kill")
