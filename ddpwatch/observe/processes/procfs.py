"""What /proc says of a process or a thread. psutil has no per-thread I/O and no start ticks."""

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from ddpwatch.model import State
from ddpwatch.probe.system import open_files
from ddpwatch.probe.system.open_files import OpenFile

TICK_S = 1 / os.sysconf("SC_CLK_TCK")
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_SOCKET = re.compile(r"socket:\[(\d{1,20})\]")
_STATES = {
    "R": State.RUNNING,
    "D": State.DISK_SLEEP,
    "T": State.STOPPED,
    "t": State.STOPPED,
    "Z": State.EXITED,
    "X": State.EXITED,
}


@dataclass(frozen=True, slots=True)
class Stat:
    name: str
    state: State
    traced: bool
    parent: int
    group: int
    terminal: bool
    cpu_s: float
    reaped_cpu_s: float
    started: int
    exit_code: int | None
    forked: bool = False  # it has run no other program since its fork


def _base(pid: int, tid: int | None) -> str:
    return str(pid) if tid is None else f"{pid}/task/{tid}"


def _parse_stat(line: str) -> Stat | None:
    head, _, tail = line.rpartition(")")
    fields = tail.split()
    if len(fields) < 20:
        return None
    state = _STATES.get(fields[0], State.SLEEPING)
    status = int(fields[49]) if state is State.EXITED and len(fields) > 49 else None
    return Stat(
        name=head.partition("(")[2],
        state=state,
        traced=fields[0] == "t",
        parent=int(fields[1]),
        group=int(fields[2]),
        terminal=fields[4] != "0",
        cpu_s=(int(fields[11]) + int(fields[12])) * TICK_S,
        reaped_cpu_s=(int(fields[13]) + int(fields[14])) * TICK_S,
        started=int(fields[19]),
        exit_code=None if status is None else -(status & 0x7F) or status >> 8,
        forked=bool(int(fields[6]) & _FORKED_WITHOUT_EXEC),
    )


def _numbers(text: str) -> dict[str, int]:
    pairs = (line.partition(":")[::2] for line in text.splitlines())
    return {name: int(value) for name, value in pairs if value.strip().isdecimal()}


class Proc:
    """Reads our /proc; a subclass reads another container's. A vanished process is no error."""

    local = True  # its pids can be given to py-spy, and signalled

    def _read(self, path: str) -> str:
        try:
            with open(f"/proc/{path}", "rb", buffering=0) as file:
                return file.read(8192).decode(errors="replace")
        except OSError:
            return ""

    def _list(self, path: str) -> list[str]:
        try:
            return os.listdir(f"/proc/{path}")
        except OSError:
            return []

    def _links(self, path: str) -> list[str]:
        targets = []
        for name in self._list(path):
            with contextlib.suppress(OSError):
                targets.append(os.readlink(f"/proc/{path}/{name}"))
        return targets

    def read_at(self, now: float) -> float | None:
        """Returns when its counters were read; None if that was too long ago."""
        return now

    def stat(self, pid: int, tid: int | None = None) -> Stat | None:
        try:
            return _parse_stat(self._read(f"{_base(pid, tid)}/stat"))
        except (ValueError, IndexError, OverflowError):
            return None

    def io_bytes(self, pid: int, tid: int | None = None) -> int:
        """Bytes through system calls, plus the page cache's, which show mmap and one long write."""
        counters = _numbers(self._read(f"{_base(pid, tid)}/io"))
        names = ("rchar", "wchar", "read_bytes", "write_bytes")
        return sum(counters.get(name, 0) for name in names)

    def written_bytes(self, pid: int, tid: int | None = None) -> int:
        """Counts the bytes written to files on a disk or a file server."""
        return _numbers(self._read(f"{_base(pid, tid)}/io")).get("write_bytes", 0)

    def open_files(self, pids: Iterable[int]) -> Iterable[OpenFile]:
        """Returns those open for writing. It may block."""
        return open_files.find(pids)

    def dies_of(self, pid: int, signal: int) -> bool:
        """Says whether the process is known neither to catch nor to ignore the signal."""
        masks = re.findall(r"Sig(?:Cgt|Ign):\s*([0-9a-f]+)", self._read(f"{pid}/status"))
        return bool(masks) and not any(int(mask, 16) >> signal - 1 & 1 for mask in masks)

    def wakeups(self, pid: int, tid: int) -> int:
        return _numbers(self._read(f"{pid}/task/{tid}/status")).get("voluntary_ctxt_switches", 0)

    def tracer_name(self, pid: int) -> str | None:
        tracer = _numbers(self._read(f"{pid}/status")).get("TracerPid")
        found = self.stat(tracer) if tracer else None
        return found.name if found else None

    def pids(self) -> list[int]:
        return [int(name) for name in self._list("") if name.isdecimal()]

    def thread_ids(self, pid: int) -> list[int]:
        return [int(name) for name in self._list(f"{pid}/task") if name.isdecimal()]

    def thread_stats(self, pid: int) -> Iterable[Stat]:
        return filter(None, (self.stat(pid, tid) for tid in self.thread_ids(pid)))

    def descriptors(self, pid: int) -> list[str]:
        return self._list(f"{pid}/fd")

    def open_targets(self, pid: int) -> list[str]:
        return self._links(f"{pid}/fd")

    def socket_inodes(self, pid: int) -> set[int]:
        return {int(m[1]) for link in self._links(f"{pid}/fd") if (m := _SOCKET.fullmatch(link))}

    def ancestors(self, pid: int) -> list[int]:
        found: list[int] = []
        while (current := self.stat(pid)) and current.parent > 1 and current.parent not in found:
            pid = current.parent
            found.append(pid)
        return found

    def is_python(self, pid: int) -> bool:
        if self.local:
            with contextlib.suppress(OSError):
                return "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
        found = self.stat(pid)
        return found is not None and found.name.startswith(("python", "pt_"))


LOCAL = Proc()
stat = LOCAL.stat


def read_whole(path: str) -> str:
    """Returns a file of our own /proc that may be long; empty if it can't be read."""
    try:
        with open(f"/proc/{path}", "rb") as file:
            return file.read(16 << 20).decode(errors="replace")
    except OSError:
        return ""
