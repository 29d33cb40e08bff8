"""Watches a running job for trouble other than hangs and crashes. Each alarm has a file here."""

import time

from ddpwatch.model import Outcome
from ddpwatch.watchdog.alarms.alarm import Alarm
from ddpwatch.watchdog.alarms.blind_spots import BlindSpotAlarm
from ddpwatch.watchdog.alarms.cooling import CoolingAlarm
from ddpwatch.watchdog.alarms.disk import DiskAlarm
from ddpwatch.watchdog.alarms.gpus import GpuAlarm
from ddpwatch.watchdog.alarms.links import LinkAlarm
from ddpwatch.watchdog.alarms.memory import MemoryAlarm
from ddpwatch.watchdog.alarms.slowdown import SlowdownAlarm
from ddpwatch.watchdog.alarms.stragglers import StragglerAlarm
from ddpwatch.watchdog.alarms.waste import WasteAlarm
from ddpwatch.watchdog.alarms.weights import WeightAlarm
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.job_view import WholeJob
from ddpwatch.watchdog.node import Node

ALARMS: tuple[type[Alarm], ...] = (
    BlindSpotAlarm,
    GpuAlarm,
    CoolingAlarm,
    LinkAlarm,
    WeightAlarm,
    WasteAlarm,
    StragglerAlarm,
    SlowdownAlarm,
    MemoryAlarm,
    DiskAlarm,
)


class Alarms:
    """Runs each alarm of one attempt when it is due. An error in one does not stop the others."""

    def __init__(self, context: RunContext, node: Node) -> None:
        self._events = context.events
        self._node = node
        self._due_at = {kind(context, node): 0.0 for kind in ALARMS}

    def check(self, job: WholeJob | None) -> None:
        """A job that has just succeeded gets a last look, since it may have been very brief."""
        now = time.monotonic()
        for alarm, due_at in self._due_at.items():
            if now >= due_at or self._node.summary.outcome is Outcome.SUCCEEDED:
                self._due_at[alarm] = now + alarm.period_s
                with contained(self._events):
                    alarm.check(job)
