"""Adds the kernel's view to what a blocked rank waits for, and follows it to other processes."""

import time
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple

from ddpwatch import background
from ddpwatch.model import Awaited, Child, InitArgs, RankSample, State, Thread, WaitKind
from ddpwatch.observe import stacks
from ddpwatch.observe.heartbeats import ProcessId
from ddpwatch.observe.processes.procfs import LOCAL
from ddpwatch.observe.waits import descriptors, kernel_waits

INTERVAL_S = 1.0
MAX_AGE_S = 6.0
MAX_CHILDREN = 300
STACKS_A_READING = 8
_ON_PATHS = (WaitKind.FILE, WaitKind.FILE_LOCK, WaitKind.NEW_FILE)
_ON_PROCESSES = (
    WaitKind.CHILD,
    WaitKind.POOL,
    WaitKind.EXECUTOR,
    WaitKind.LOADER,
    WaitKind.QUEUE,
    WaitKind.PIPE,
)


class Family(NamedTuple):
    descendants: dict[int, list[int]]  # of each rank, by its pid
    unowned: list[int]  # the job's processes that are under no rank
    parents: dict[int, int]

    def with_descendants(self, pids: Sequence[int]) -> set[int]:
        found = set(pids)
        while more := {pid for pid, parent in self.parents.items() if parent in found} - found:
            found |= more
        return found

    def besides(self, pid: int) -> list[int]:
        owned = (each for rank, own in self.descendants.items() for each in (rank, *own))
        return [each for each in (*owned, *self.unowned) if each != pid]


@dataclass(frozen=True, slots=True)
class _WaitReading:
    at: float
    awaited: Awaited | None = None
    init: InitArgs | None = None
    children: tuple[Child, ...] = ()


@dataclass(slots=True)
class _Idleness:
    mark: object
    since: float
    threads: tuple[Thread, ...] | None = None


def combine(python: Awaited | None, kernel: Awaited | None) -> Awaited | None:
    """The frames know what a wait is for; the kernel knows paths and peers that they may not."""
    if kernel is None or (python is None and kernel.kind is WaitKind.LOCK):
        return python  # native code waits on a lock for anything, a peer or a GPU included
    if python is None or (python.kind is WaitKind.FILE and kernel.kind is not WaitKind.LOCK):
        return kernel
    if python.kind is WaitKind.PIPE and kernel.kind is WaitKind.SOCKET and kernel.name:
        return kernel  # one of multiprocessing's connections, to an address
    return (
        replace(python, name=python.name or kernel.name) if python.kind is kernel.kind else python
    )


class WaitReader:
    """For one wait of one rank. The loop calls `add_to`, which never waits for a reading.

    Readings are taken on another thread, since parts of /proc block while a process faults on a
    dead mount. No second reading starts until the first has returned.
    """

    def __init__(self, pid: int, has_alarm: Callable[[ProcessId], bool]) -> None:
        self._pid = pid
        self._has_alarm = has_alarm
        self._task: Future[_WaitReading] | None = None
        self._asked_of: object = None  # the wait that the task reads
        self._wait: object = None
        self._next_at = 0.0
        self._reading: _WaitReading | None = None
        self._idle: dict[int, _Idleness] = {}  # used only by the task

    def add_to(
        self, now: float, sample: RankSample, family: Family, libraries: Container[object]
    ) -> RankSample:
        """`libraries` has the pids of the processes that libraries have started."""
        thread = sample.training_thread
        # A loader wakes every few seconds, and a file lock is polled, so stillness is no guide.
        still = (sample.still_s or 0) >= INTERVAL_S
        wait = sample.awaited or sample.init or (still and (thread.frames if thread else True))
        if wait != self._wait:
            self._wait = wait
            self._reading = None
            self._next_at = now + INTERVAL_S / 2
        if self._task and self._task.done():
            task = self._task
            self._task = None
            self._reading = task.result() if self._asked_of is self._wait else None
        if wait and self._task is None and now >= self._next_at:
            self._idle = self._idle if self._asked_of is self._wait else {}
            self._asked_of = self._wait
            self._next_at = now + INTERVAL_S
            self._task = background.start(lambda: self._read(sample, family, libraries))
        reading = self._reading
        if reading is None or now - reading.at > MAX_AGE_S:
            return sample
        return replace(
            sample, awaited=reading.awaited, init=reading.init, children=reading.children
        )

    def _read(
        self, sample: RankSample, family: Family, libraries: Container[object]
    ) -> _WaitReading:
        own = family.descendants.get(self._pid, [])
        pid = self._pid
        now = time.monotonic()
        thread = sample.training_thread
        if sample.init:
            return _WaitReading(now, init=kernel_waits.with_sockets(pid, sample.init))
        kernel = kernel_waits.of_thread(pid, thread.tid if thread and thread.tid else pid)
        awaited = combine(sample.awaited, kernel)
        if awaited and awaited.kind is WaitKind.OPENMP:
            stat = LOCAL.stat(pid)
            awaited = awaited if stat and stat.forked else None
        if awaited and awaited.kind in _ON_PATHS and awaited.name and not awaited.mount:
            awaited = kernel_waits.with_mount(pid, awaited)
        if awaited is None or awaited.kind not in _ON_PROCESSES:
            return _WaitReading(now, awaited)
        if awaited.kind in (WaitKind.QUEUE, WaitKind.PIPE):
            awaited = _with_writers(awaited, kernel, family.besides(pid))
        elif kernel and kernel.kind is WaitKind.CHILD and kernel.pids == awaited.pids:
            awaited = replace(awaited, certain=awaited.certain or kernel.certain)
        if len(own) > MAX_CHILDREN or not awaited.pids:
            return _WaitReading(now, replace(awaited, certain=False))
        children = tuple(
            replace(child, of_library=child.pid in libraries)
            for child in self._children(awaited, own)
        )
        if awaited.certain and not all(map(_is_idle, _orphans(pid, family.unowned))):
            awaited = replace(awaited, certain=False)  # it may yet signal a child, or the rank
        return _WaitReading(now, awaited, children=children)

    def _children(self, awaited: Awaited, own: Sequence[int]) -> tuple[Child, ...]:
        children = []
        before = self._idle
        self._idle = {}
        for pid in sorted({*own, *awaited.pids}):
            stat = LOCAL.stat(pid)
            if stat is None or not (pid in own or stat.parent == self._pid):
                continue
            child, mark = kernel_waits.of_process(pid, stat)
            now = time.monotonic()
            if mark is not None:
                known = before.get(pid)
                idle = self._idle[pid] = (
                    known if known and known.mark == mark else _Idleness(mark, now)
                )
                alarm = child.alarm or self._has_alarm(ProcessId(stat.started, pid))
                child = replace(child, still_s=round(now - idle.since, 3), alarm=alarm)
            children.append(child)
        self._take_stacks([child for child in children if child.pid in awaited.pids])
        taken = {pid: idle.threads for pid, idle in self._idle.items() if idle.threads}
        return tuple(replace(child, threads=taken.get(child.pid, ())) for child in children)

    def _take_stacks(self, awaited: Sequence[Child]) -> None:
        """Once all are idle, only their stacks tell a worker with no task from a blocked one."""
        live = [child for child in awaited if child.state is not State.EXITED]
        if all(child.still_s >= INTERVAL_S for child in live):
            unread = [child.pid for child in live if self._idle[child.pid].threads is None]
            for pid in unread[:STACKS_A_READING]:
                python = LOCAL.is_python(pid)
                self._idle[pid].threads = stacks.spy(pid, limit_s=2.0).threads if python else ()


def _orphans(rank: int, unowned: list[int]) -> list[int]:
    """Returns the job's processes that are under neither a rank nor this rank's launcher."""
    launchers = set(LOCAL.ancestors(rank)) & set(unowned)
    return [pid for pid in unowned if launchers.isdisjoint([pid, *LOCAL.ancestors(pid)])]


def _is_idle(pid: int) -> bool:
    stat = LOCAL.stat(pid)
    return stat is None or kernel_waits.of_process(pid, stat)[0].idle


def _with_writers(awaited: Awaited, kernel: Awaited | None, others: list[int]) -> Awaited:
    """Any process that has a pipe open may write to it, though it is no child of the rank's."""
    if kernel is None or kernel.kind is not WaitKind.PIPE:
        return replace(awaited, certain=False)
    sharers = descriptors.holders(kernel.name, others)
    exited = [pid for pid in awaited.pids if (s := LOCAL.stat(pid)) and s.state is State.EXITED]
    name = awaited.name if awaited.kind is WaitKind.QUEUE else ""
    return replace(awaited, name=name, pids=tuple(sorted({*sharers, *exited})))
