"""Raises the alarms on the GPUs' heat and health."""

from ddpwatch.watchdog.alarms.alarm import Alarm
from ddpwatch.watchdog.job_view import WholeJob


class GpuAlarm(Alarm):
    """A GPU's trouble outlasts an attempt, so the run's `GpuWatch` keeps the state."""

    def check(self, job: WholeJob | None) -> None:
        if not self.node.has_failed:  # the evidence of a failure takes a fresh reading
            self.node.overheating = self.context.gpus.check(self.node.ranks)
