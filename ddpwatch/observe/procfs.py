"""What /proc says of a process or a thread. psutil has no per-thread I/O and no start ticks."""

import os
from dataclasses import dataclass
from pathlib import Path

from ddpwatch.model import State

_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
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
    cpu_s: float
    reaped_cpu_s: float
    started: int
    exit_code: int | None


def _read(path: str) -> str:
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.read(8192).decode(errors="replace")
    except OSError:
        return ""


def _base(pid: int, tid: int | None) -> str:
    return str(pid) if tid is None else f"{pid}/task/{tid}"


def stat(pid: int, tid: int | None = None) -> Stat | None:
    head, _, tail = _read(f"{_base(pid, tid)}/stat").rpartition(")")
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
        cpu_s=(int(fields[11]) + int(fields[12])) * _TICK_S,
        reaped_cpu_s=(int(fields[13]) + int(fields[14])) * _TICK_S,
        started=int(fields[19]),
        exit_code=None if status is None else -(status & 0x7F) or status >> 8,
    )


def _numbers(text: str, separator: str = ":") -> dict[str, int]:
    pairs = (line.partition(separator)[::2] for line in text.splitlines())
    return {name: int(value) for name, value in pairs if value.strip().isdecimal()}


def io_bytes(pid: int, tid: int | None = None) -> int:
    """Through system calls, and through the page cache, where mmap and one long write show."""
    counters = _numbers(_read(f"{_base(pid, tid)}/io"))
    return sum(counters.get(name, 0) for name in ("rchar", "wchar", "read_bytes", "write_bytes"))


def wakeups(pid: int, tid: int) -> int:
    return _numbers(_read(f"{pid}/task/{tid}/status")).get("voluntary_ctxt_switches", 0)


def tracer_name(pid: int) -> str | None:
    tracer = _numbers(_read(f"{pid}/status")).get("TracerPid")
    found = stat(tracer) if tracer else None
    return found.name if found else None


def thread_ids(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def socket_inodes(pid: int) -> set[int]:
    inodes = set()
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return set()
    for descriptor in descriptors:
        try:
            target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
        except OSError:
            continue
        if target.startswith("socket:["):
            inodes.add(int(target[8:-1]))
    return inodes


def ancestors(pid: int) -> list[int]:
    found: list[int] = []
    while (current := stat(pid)) and current.parent > 1 and current.parent not in found:
        pid = current.parent
        found.append(pid)
    return found


def oom_kills() -> int | None:
    """How often the OOM killer has struck: in our cgroup if that can be read, else anywhere."""
    for line in _read("self/cgroup").splitlines():
        if line.startswith("0::"):
            try:
                events = Path("/sys/fs/cgroup", line[3:].lstrip("/"), "memory.events").read_text()
            except OSError:
                break
            return _numbers(events, " ").get("oom_kill")
    try:
        return _numbers(Path("/proc/vmstat").read_text(), " ").get("oom_kill")
    except OSError:
        return None
