"""Readings that matter by how they change: step times, CPU waits, memory and disk space."""

from dataclasses import dataclass

from ddpwatch.model.failures import Frame


@dataclass(frozen=True, slots=True)
class CpuUse:
    """Seconds that a node's job had, or was kept from, a CPU between two readings."""

    running_s: float  # of the busiest training thread; 0 on a GPU, where a wait spins
    denied_s: float  # in a run queue, throttled by a cgroup, or stolen by the hypervisor


@dataclass(frozen=True, slots=True)
class SlowLine:
    """Where the ranks of one node that wait least spend the time that a step has gained."""

    frame: Frame | None
    share: float  # of the time gained
    ranks: tuple[int, ...]
    waiting: float  # the share of their time in which they wait for a collective
    inside: str | None = None  # the library's function that the line calls
    loader: bool = False


@dataclass(frozen=True, slots=True)
class Slowdown:
    """What one node has found. The leader weighs those of all nodes."""

    before_s: float
    after_s: float
    step: int
    creeping: bool
    line: SlowLine
    excused: bool = False  # by a busy machine, or by breaks between steps
    rounds: int = 1  # how often in a row it was found
    gpu: str | None = None  # the heat or throttling that goes with it


@dataclass(frozen=True, slots=True)
class Capacity:
    """Bytes under one limit of memory, or on one file system."""

    name: str  # the limit in words, or a folder of the file system
    used: int
    free: int
    shared: int = 0  # of the memory in use, that in /dev/shm and other tmpfs


@dataclass(frozen=True, slots=True)
class SavedFile:
    """A file or folder that the job has saved, as it is now."""

    path: str
    progress: int
    size: int  # 0 if it is gone
    renamed: bool = False  # it was written under another name, beside any file that it replaced
