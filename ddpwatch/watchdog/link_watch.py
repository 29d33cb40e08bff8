"""Reads this node's InfiniBand and RoCE ports in the background, during one attempt."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from ddpwatch.background import TaskQueue
from ddpwatch.diagnose.link_health import Links
from ddpwatch.model import Event
from ddpwatch.model.links import LinkFault, PortReading
from ddpwatch.observe.resources import ports

FRESH_S = 0.5
STALE_S = 5.0


class LinkWatch:
    """Only another thread reads the ports. While one of its reads blocks, no other is begun."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._links = Links()
        self._tasks = TaskQueue() if ports.exist() else None
        self._reading: Future[tuple[list[PortReading], float]] | None = None
        self._read_at = 0.0

    @property
    def bytes_per_s(self) -> float:
        return self._links.bytes_per_s if time.monotonic() - self._read_at < STALE_S else 0.0

    def update(self) -> None:
        if self._reading and self._reading.done():
            readings, self._read_at = self._reading.result()
            self._reading = None
            for event in self._links.update(self._read_at, readings):
                self._emit(event)
        if self._tasks and self._reading is None:
            self._reading = self._tasks.submit(lambda: (ports.read_all(), time.monotonic()))

    def evidence(self) -> tuple[LinkFault, ...]:
        """Takes a new reading, since a job can die of a fault that came after the last."""
        self.update()
        if self._reading:
            wait([self._reading], FRESH_S)
            self.update()
        return self._links.faults(time.monotonic())
