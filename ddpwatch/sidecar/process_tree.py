"""Which processes belong with a trainer's ranks, by what the kernel says of them."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from ddpwatch.background import call_with_deadline
from ddpwatch.observe.heartbeats import ProcessId
from ddpwatch.observe.processes import procfs
from ddpwatch.observe.processes.procfs import Proc


def _variable(pid: int, name: bytes) -> str:
    """Returns an environment variable of the process, as it was at its start."""
    with contextlib.suppress(OSError):
        for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            if entry.startswith(name + b"="):
                return os.fsdecode(entry[len(name) + 1 :])
    return ""


def _loads_probe(pid: int, folder: Path) -> bool:
    """Says whether `folder` is on the process's PYTHONPATH.

    It compares inodes, since the process may have another mount point.
    """
    found: list[bool] = []

    def compare() -> None:
        for entry in filter(None, _variable(pid, b"PYTHONPATH").split(os.pathsep)):
            with contextlib.suppress(OSError):
                base = "root" if os.path.isabs(entry) else "cwd"
                found.append(os.path.samefile(f"/proc/{pid}/{base}/{entry}", folder))

    call_with_deadline(compare, 0.5, None)  # an entry may be on a dead mount
    return any(found)


def _starts_container(pid: int) -> bool:
    """In a pod that shares its processes, each container's first process has no parent."""
    stat = procfs.stat(pid)
    with contextlib.suppress(OSError):
        if stat and stat.parent == 0:
            return not os.path.samefile(f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt")
    return False


def lineage(process: ProcessId, probed: Collection[ProcessId], folder: Path) -> list[ProcessId]:
    """Returns the process, and then the launchers and shells of the trainer that are above it."""
    ours = {os.getpid(), *procfs.LOCAL.ancestors(os.getpid())}
    above = procfs.LOCAL.ancestors(process.pid)
    contained = bool(above) and _starts_container(above[-1])
    found = [process]
    below = procfs.stat(process.pid)
    for pid in above:
        stat = procfs.stat(pid)
        if stat is None or below is None or pid in ours:
            break
        parent = ProcessId(stat.started, pid)
        # An interactive shell gives each command a process group of its own.
        interactive = stat.terminal and below.terminal and stat.group != below.group
        if parent not in probed and (interactive or not (contained or _loads_probe(pid, folder))):
            break
        found.append(parent)
        below = stat
    return found


def members(
    proc: Proc, known: Collection[ProcessId], jobs: Collection[str]
) -> dict[ProcessId, int]:
    """Maps to its parent each live process of `known`, orphan of `jobs`, and their descendants."""
    stats = {ProcessId(s.started, pid): s for pid in proc.pids() if (s := proc.stat(pid))}
    if proc.local:  # leave out the sidecar, even if the trainer started it
        stats = {p: stat for p, stat in stats.items() if p.pid != os.getpid()}
    oldest = min((process.started for process in known), default=0)
    found = {process.pid for process in stats if process in known}
    if proc.local:
        found |= {
            process.pid
            for process in stats
            if process.started >= oldest and _variable(process.pid, b"DDPWATCH_JOB") in jobs
        }
    while more := {p.pid for p, stat in stats.items() if stat.parent in found} - found:
        found |= more
    # A main thread can be a zombie while others still hold the GPU.
    return {
        process: stat.parent
        for process, stat in stats.items()
        if process.pid in found and (stat.exit_code is None or proc.thread_ids(process.pid)[1:])
    }
