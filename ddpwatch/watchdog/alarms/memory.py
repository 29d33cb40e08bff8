"""Raises `memory_running_out`, once, if the job's own growth will reach a limit."""

import time
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass

from ddpwatch import background
from ddpwatch.diagnose.alarms import running_out
from ddpwatch.diagnose.alarms.growth import PERIOD_S, SteadyGrowth, UsageHistory
from ddpwatch.model.trends import Capacity
from ddpwatch.observe.resources.job_memory import JobMemory, job_memory
from ddpwatch.probe.system.memory_limits import ADDRESS_SPACE, MemoryLimits
from ddpwatch.watchdog.alarms.alarm import Alarm
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.job_view import WholeJob
from ddpwatch.watchdog.node import Node

LIMITS_PERIOD_S = 300.0


@dataclass(frozen=True, slots=True)
class _Suspicion:
    at: float
    growth: SteadyGrowth
    capacity: Capacity
    job: Future[JobMemory]


class MemoryAlarm(Alarm):
    def __init__(self, context: RunContext, node: Node) -> None:
        super().__init__(context, node)
        self._limits: tuple[MemoryLimits, int, float] | None = None  # whose, and until when
        self._histories: defaultdict[str, UsageHistory] = defaultdict(UsageHistory)
        self._due_at = 0.0
        self._progress = 0
        self._suspicion: _Suspicion | None = None
        self._earlier: _Suspicion | None = None
        self._raised = False

    def check(self, job: WholeJob | None) -> None:
        now = time.monotonic()
        beats, pids = self.node.training()
        if not pids:
            return
        progress = sum(beat.steps + beat.heartbeats for beat in beats.values())
        if self._suspicion:
            if self._suspicion.job.done():
                suspicion = self._suspicion
                self._suspicion = None
                self._settle(suspicion)
        # What grows between two steps, as in an evaluation, is no trend of training.
        elif now >= self._due_at and progress != self._progress and not self._raised:
            self._due_at = now + PERIOD_S
            self._progress = progress
            self._read(now, pids)

    def _read(self, now: float, pids: list[int]) -> None:
        if self._limits is None or self._limits[1] != pids[0] or now > self._limits[2]:
            self._limits = MemoryLimits(pids[0]), pids[0], now + LIMITS_PERIOD_S
        found = []
        for capacity in (Capacity(*limit) for limit in self._limits[0].read()):
            history = self._histories[capacity.name]
            if growth := history.add(now, capacity.used, capacity.free):
                found.append((growth, capacity))
            self._due_at = min(self._due_at, now + history.period_s)
        if found:
            growth, capacity = min(found, key=lambda pair: pair[0].left_s)
            if not self._earlier or now - self._earlier.at >= growth.span_s / 20:
                job = background.start(lambda: job_memory(pids))
                self._suspicion = _Suspicion(now, growth, capacity, job)

    def _settle(self, suspicion: _Suspicion) -> None:
        """Other programs may be under the same limit, and the growth may be theirs."""
        earlier = self._earlier
        self._earlier = suspicion
        growth = suspicion.growth
        capacity = suspicion.capacity
        job = suspicion.job.result()
        others = _others(suspicion)
        ours = capacity.name == ADDRESS_SPACE or others < growth.grown / 2
        if not ours and earlier and earlier.capacity.name == capacity.name:
            expected = growth.rate * (suspicion.at - earlier.at)
            own = capacity.used - earlier.capacity.used - (others - _others(earlier))
            ours = own >= expected / 2
        if ours:
            self._raised = True
            shared = capacity.shared > growth.grown / 2
            workers = job.children > job.ranks
            self.context.emit(running_out.memory(growth, capacity, shared=shared, workers=workers))


def _others(suspicion: _Suspicion) -> int:
    """Shared memory counts as the job's, since a file in /dev/shm belongs to no process."""
    capacity = suspicion.capacity
    job = suspicion.job.result()
    return capacity.used - capacity.shared - job.ranks - job.children
