"""Under `--on-overheat pause`, holds all ranks while a GPU of the job is hot."""

import time

from ddpwatch.diagnose.decide.cooling import Cooling
from ddpwatch.watchdog.alarms.alarm import Alarm
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.job_view import WholeJob
from ddpwatch.watchdog.node import Node


class CoolingAlarm(Alarm):
    period_s = 0.0

    def __init__(self, context: RunContext, node: Node) -> None:
        super().__init__(context, node)
        self._cooling = Cooling()

    def check(self, job: WholeJob | None) -> None:
        if job and self.context.settings.on_overheat == "pause":
            job.hold(self._cooling.update(time.monotonic(), job.gathered))
