"""Raises `ranks_share_data`, `epochs_repeat_order` and `weights_unchanged`, each at most once."""

import time

from ddpwatch.diagnose.alarms import waste
from ddpwatch.model import Outcome
from ddpwatch.model.waste import SharedWaste
from ddpwatch.watchdog.alarms.alarm import Alarm
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.job_view import WholeJob
from ddpwatch.watchdog.node import Node

PEERS_WAIT_S = 3.0


class WasteAlarm(Alarm):
    def __init__(self, context: RunContext, node: Node) -> None:
        super().__init__(context, node)
        self._rules = [waste.shared_data, waste.repeated_order, waste.still_weights]
        self._first_repeat_at: float | None = None

    def check(self, job: WholeJob | None) -> None:
        if job is None:
            return
        reports = [report for node in job.gathered if not node.clash for report in node.waste]
        for rule in list(self._rules):
            if rule is waste.repeated_order and self._awaits_peers(reports):
                continue
            if event := rule(reports):
                self._rules.remove(rule)
                job.emit(event)

    def _awaits_peers(self, reports: list[SharedWaste]) -> bool:
        """Ranks report a repeated order a heartbeat apart, so the first must not be named alone."""
        repeats = [each.report.repeated is not None for each in reports]
        if all(repeats) or not any(repeats) or self.node.summary.outcome is Outcome.SUCCEEDED:
            return False
        now = time.monotonic()
        self._first_repeat_at = self._first_repeat_at or now
        return now - self._first_repeat_at < PEERS_WAIT_S
