"""Raises `ranks_share_data`, `epochs_repeat_order` and `weights_unchanged`, each at most once."""

from ddpwatch.diagnose.alarms import waste
from ddpwatch.watchdog.alarms.alarm import Alarm
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.job_view import WholeJob
from ddpwatch.watchdog.node import Node


class WasteAlarm(Alarm):
    def __init__(self, context: RunContext, node: Node) -> None:
        super().__init__(context, node)
        self._rules = [waste.shared_data, waste.repeated_order, waste.still_weights]

    def check(self, job: WholeJob | None) -> None:
        if job is None:
            return
        reports = [report for node in job.gathered if not node.clash for report in node.waste]
        for rule in list(self._rules):
            if event := rule(reports):
                self._rules.remove(rule)
                job.emit(event)
