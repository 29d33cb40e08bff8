"""Follows the GPUs' health for a whole run, and waits until they are fit to restart on."""

import os
import time
from collections.abc import Callable, Sequence

import psutil

from ddpwatch import text
from ddpwatch.diagnose import gpu_health
from ddpwatch.diagnose.alarms.gpu_alarms import GpuAlarms
from ddpwatch.jobs.signals import Signals
from ddpwatch.model import Event, EventName, GpuSample, RankSample
from ddpwatch.observe.gpu.monitor import GpuMonitor
from ddpwatch.report.events.log import EventLog
from ddpwatch.settings import Settings

COOL_TIMEOUT_S = 300.0
FREE_TIMEOUT_S = 20.0
MEMORY_SLACK = 256 << 20


class GpuWatch:
    """Used on the loop's thread, for the whole run."""

    def __init__(self, settings: Settings, events: EventLog, *, warn_if_absent: bool) -> None:
        self._settings = settings
        self._events = events
        self.warn_if_absent = warn_if_absent
        self.monitor = GpuMonitor(dict(os.environ))
        self._alarms = GpuAlarms()
        self.hot: str | None = None  # says which GPUs the job must pause for
        self._first_memory: dict[int, int] = {}  # by GPU index, from before the job took any

    def check(self, ranks: Sequence[RankSample], *, fresh: bool = False) -> tuple[int, ...]:
        """Raises the alarms that are due. Returns the GPUs that --on-overheat ends the job for.

        `fresh` waits for a new reading, since a job can die of a fault that came after the last.
        """
        if fresh:
            self.monitor.refresh()
            deadline = time.monotonic() + 0.5
            while not self.monitor.ready and time.monotonic() < deadline:
                time.sleep(0.02)
        now = time.monotonic()
        gpus = self.monitor.poll()
        if self.monitor.absent and self.warn_if_absent:
            self.note_absence()
        for gpu in gpus:
            if gpu.memory_used is not None:
                self._first_memory.setdefault(gpu.index, gpu.memory_used)
        for event in self._alarms.update(now, gpus, ranks):
            self._events.emit(event)
        if self._settings.on_overheat == "warn":
            return ()
        used = {gpu.index for gpu in gpu_health.gpus_of(ranks, gpus)}
        if self._settings.on_overheat == "pause":
            hot = [gpu.index for gpu in self._alarms.hot() if gpu.index in used]
            on_host = f"on {self._events.identity.node}"
            self.hot = f"GPU {text.ranges(hot)} {on_host} must cool" if hot else None
            return ()
        return tuple(gpu.index for gpu in self._alarms.overheating(now) if gpu.index in used)

    def note_absence(self) -> None:
        message = f"no GPU readings: {self.monitor.absent}"
        self._events.once(Event(EventName.GPU_UNAVAILABLE, message))

    def await_fit(
        self,
        ranks: Sequence[RankSample],
        delay_s: float,
        signals: Signals,
        each: Callable[[], None],
    ) -> str | None:
        """Backs off, and lets the GPUs cool and empty. Returns why one is unfit to restart on."""
        began = time.monotonic()
        announced = False
        pids = {rank.pid for rank in ranks}
        while not signals.stops:
            waited_s = time.monotonic() - began
            self.check(ranks)
            each()
            gpus = gpu_health.gpus_of(ranks, self.monitor.poll())
            if reason := gpu_health.unfit(gpu_health.gpus_used(ranks, gpus)):
                return reason
            hot = [g.index for g in gpus if gpu_health.is_hot(g) and waited_s < COOL_TIMEOUT_S]
            full = [g.index for g in gpus if self._is_held(g, pids) and waited_s < FREE_TIMEOUT_S]
            if not hot and not full and waited_s >= delay_s:
                break
            if not announced and (hot or (full and waited_s > 2)):
                announced = True
                limit = text.duration(COOL_TIMEOUT_S if hot else FREE_TIMEOUT_S)
                freed = f"the memory of GPU {text.ranges(full)} to be freed"
                what = f"GPU {text.ranges(hot)} to cool" if hot else freed
                self._events.emit(
                    Event(EventName.AWAITING_GPU, f"waiting up to {limit} for {what}")
                )
            signals.sleep(0.1 if hot or full else min(0.1, delay_s - waited_s))
        return None

    def _is_held(self, gpu: GpuSample, job_pids: set[int | None]) -> bool:
        """Says whether more memory is in use than before the job, besides live neighbours'."""
        first = self._first_memory.get(gpu.index)
        pids = gpu.pids or ()
        if first is None or (gpu.memory_used or 0) <= first + MEMORY_SLACK:
            return False
        return not pids or bool(job_pids & set(pids)) or not all(map(psutil.pid_exists, pids))
