"""The /proc of a trainer that a sidecar can't see, as the launcher's probe copies it."""

import contextlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ddpwatch.model import State, decode
from ddpwatch.observe.heartbeats import ProcessId
from ddpwatch.observe.processes.procfs import Proc, Stat
from ddpwatch.probe.system.open_files import OpenFile
from ddpwatch.sidecar.probe_dir import ProbeDir

MAX_COPY_AGE_S = 2.0


@dataclass(frozen=True, slots=True)
class _ProcCopy:
    at: float
    files: dict[str, str] = field(default_factory=dict)
    lists: dict[str, list[str]] = field(default_factory=dict)
    links: dict[str, list[str]] = field(default_factory=dict)
    written: tuple[OpenFile, ...] = ()


class Relay(Proc):
    """Stands in for /proc, from the copies that the last `refresh` read."""

    local = False

    def __init__(self, probe_dir: ProbeDir) -> None:
        self._probe_dir = probe_dir
        self._copies: list[_ProcCopy] = []

    def refresh(self, now: float, proxies: Collection[ProcessId]) -> None:
        """All or nothing: a process that is left out would seem to be idle."""
        self._copies = []
        with contextlib.suppress(OSError, ValueError):
            copies = [decode(self._probe_dir.relayed(proxy), _ProcCopy) for proxy in proxies]
            if all(abs(now - copy.at) < MAX_COPY_AGE_S for copy in copies):
                self._copies = copies

    def _read(self, path: str) -> str:
        return next((copy.files[path] for copy in self._copies if path in copy.files), "")

    def _list(self, path: str) -> list[str]:
        return [name for copy in self._copies for name in copy.lists.get(path, ())]

    def _links(self, path: str) -> list[str]:
        return [target for copy in self._copies for target in copy.links.get(path, ())]

    def open_files(self, pids: Iterable[int]) -> Iterable[OpenFile]:
        return [file for copy in self._copies for file in copy.written]

    def read_at(self, now: float) -> float | None:
        return min((copy.at for copy in self._copies), default=None)

    def pids(self) -> list[int]:
        names = {path.partition("/")[0] for copy in self._copies for path in copy.lists}
        copied = {int(name) for name in names if name.isdecimal() and len(name) < 8}
        return sorted(copied | {sender.pid for sender in self._probe_dir.admitted})

    def stat(self, pid: int, tid: int | None = None) -> Stat | None:
        """Copies lag, and are made only in a stall, so a probe's lock decides if it is alive."""
        copied = super().stat(pid, tid)
        sender = max((s for s in self._probe_dir.admitted if s.pid == pid), default=None)
        if tid or sender is None or (copied and copied.started > sender.started):
            return copied
        if not self._probe_dir.alive(sender):
            return None
        if copied and copied.started == sender.started:
            return copied
        beat = self._probe_dir.read(sender)
        parent = beat.parent if beat else 0
        return Stat("python", State.SLEEPING, False, parent, 0, False, 0, 0, sender.started, None)
