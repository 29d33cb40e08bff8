"""Whether the job is writing a large file, such as a checkpoint."""

import time
from collections.abc import Callable, Collection, Mapping

from ddpwatch.background import call_with_deadline
from ddpwatch.model import State
from ddpwatch.observe.processes.procfs import Proc
from ddpwatch.probe.system.open_files import OpenFile

LARGE_BYTES = 1 << 20
GROWTH_BYTES = 128 << 10  # within RECENT_S; a log grows more slowly
RECENT_S = 2.0
SCAN_LIMIT_S = 0.5


class Writes:
    """Tracks the files that the job writes. While stopping it, call `look` a few times a second.

    A scan that blocks is left behind after SCAN_LIMIT_S, and no other starts until it returns.
    """

    def __init__(self, proc: Proc, pids: Callable[[], Collection[int]]) -> None:
        self._proc = proc
        self._pids = pids
        self._scanning = False
        self._extents: dict[str, int] = {}
        self._grew_at: dict[str, float] = {}
        self._totals: dict[int, tuple[float, int]] = {}  # by pid: a time, and its bytes then
        self._burst_at: float | None = None
        self.open: list[OpenFile] = []

    def look(self, probe_tids: Mapping[int, int]) -> None:
        pids = self._pids()
        found = list[OpenFile]()

        def scan() -> None:
            try:
                for file in self._proc.open_files(pids):
                    found.append(file)
            finally:
                self._scanning = False

        # A file on a dead mount, which may be why the job hangs, blocks the scan.
        if not self._scanning:
            self._scanning = True
            call_with_deadline(scan, SCAN_LIMIT_S, None)
        self.open = [file for file in list(found) if file.pid in pids]
        now = time.monotonic()
        for file in self.open:
            reached = file.size + file.position
            grew = abs(reached - self._extents.setdefault(file.path, reached)) >= GROWTH_BYTES
            if grew or (file.path in self._grew_at and self._flushes(file.pid)):
                self._extents[file.path] = reached
                self._grew_at[file.path] = now
        for pid in pids:  # many small files come and go between two scans
            own = self._proc.written_bytes(pid, probe_tids[pid]) if pid in probe_tids else 0
            total = self._proc.written_bytes(pid) - own
            since, before = self._totals.setdefault(pid, (now, total))
            if total - before >= LARGE_BYTES:
                self._burst_at = now
            if total - before >= LARGE_BYTES or now - since > RECENT_S:
                self._totals[pid] = now, total

    def _flushes(self, pid: int) -> bool:
        return any(stat.state is State.DISK_SLEEP for stat in self._proc.thread_stats(pid))

    @property
    def still_s(self) -> float:
        """Returns the time since anything was seen to be written."""
        moments = [*self._grew_at.values(), *filter(None, [self._burst_at])]
        return time.monotonic() - max(moments) if moments else float("inf")

    @property
    def growing(self) -> list[OpenFile]:
        lately = {path for path, at in self._grew_at.items() if time.monotonic() - at < RECENT_S}
        return [file for file in self.open if file.path in lately]

    @property
    def under_way(self) -> list[OpenFile]:
        """Returns the files that are growing, and the large ones that may be."""
        growing = self.growing
        return [f for f in self.open if f in growing or (f.seems_recent and f.size >= LARGE_BYTES)]
