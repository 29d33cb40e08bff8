"""What lasts from one attempt to the next."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ddpwatch import text
from ddpwatch.diagnose import gpu_health
from ddpwatch.diagnose.gpu_alarms import GpuAlarms
from ddpwatch.diagnose.restarts import Restarts
from ddpwatch.jobs.job import Job
from ddpwatch.jobs.reaper import Reaper
from ddpwatch.jobs.signals import Signals
from ddpwatch.model import Event, EventName, GpuSample, RankSample
from ddpwatch.observe.gpu.monitor import GpuMonitor
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.report.events.log import EventLog
from ddpwatch.report.incidents.reporter import Reporter
from ddpwatch.report.run_folder import RunFolder
from ddpwatch.report.status.publisher import StatusPublisher
from ddpwatch.settings import Settings
from ddpwatch.watchdog.multinode.restart import RestartCoordinator


@dataclass
class RunContext:
    settings: Settings
    job: Job
    signals: Signals
    reaper: Reaper
    heartbeats: Heartbeats
    gpus: GpuMonitor
    run: RunFolder
    events: EventLog
    reporter: Reporter
    publisher: StatusPublisher
    restarts: Restarts
    coordinator: RestartCoordinator
    alarms: GpuAlarms = field(default_factory=GpuAlarms)
    first_seen: dict[int, GpuSample] = field(default_factory=dict)  # by index, before the job grew
    # This node's ranks that have ever reported, by pid: one may be renumbered as it joins a group.
    watched: dict[int | None, int] = field(default_factory=dict)
    longest_stall_s: float = 0.0
    gpus_are_the_trainers: bool = False  # a sidecar says itself if it has no readings

    def snoozed(self) -> str | None:
        left_s = self.run.snooze_left_s()
        return f"snoozed for {text.duration(left_s)}" if left_s > 0 else None

    def refresh_gpus(self) -> None:
        """Get a new reading: a job can die of a fault that is younger than the last one."""
        self.gpus.refresh()
        deadline = time.monotonic() + 0.5
        while not self.gpus.ready and time.monotonic() < deadline:
            time.sleep(0.02)

    def watch_gpus(self, ranks: Sequence[RankSample]) -> tuple[int, ...]:
        """Raise the alarms that are due. Returns the GPUs that --on-overheat ends the job for."""
        now, gpus = time.monotonic(), self.gpus.poll()
        if self.gpus.absent and not self.gpus_are_the_trainers:
            self.events.once(
                Event(EventName.GPU_UNAVAILABLE, f"no GPU readings: {self.gpus.absent}")
            )
        for gpu in gpus:
            if gpu.memory_used is not None:
                self.first_seen.setdefault(gpu.index, gpu)
        for event in self.alarms.update(now, gpus, ranks):
            self.events.emit(event)
        if self.settings.on_overheat != "kill":
            return ()
        used = {gpu.index for gpu in gpu_health.gpus_of(ranks, gpus)}
        return tuple(gpu.index for gpu in self.alarms.overheating(now) if gpu.index in used)
