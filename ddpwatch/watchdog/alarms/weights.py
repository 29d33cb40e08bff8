"""Has the probes check their weights, and raises an alarm if those are ruined."""

import contextlib

from ddpwatch.diagnose.alarms import ruin
from ddpwatch.model import Outcome
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.probe.protocol import WeightsRequest
from ddpwatch.settings import Settings
from ddpwatch.watchdog.alarms.alarm import Alarm
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.job_view import WholeJob
from ddpwatch.watchdog.node import Node

INTERVAL_S = 1.0
NODES_A_SECOND = 8  # whose fingerprints the leader reads


def ask_for_checks(settings: Settings, heartbeats: Heartbeats, nodes: int = 1) -> None:
    how: WeightsRequest = {
        "cuda": settings.check_weights_cuda,
        "interval_s": max(INTERVAL_S, nodes / NODES_A_SECOND),
    }
    with contextlib.suppress(OSError):  # it goes out with the next request
        heartbeats.tell(weights=None if settings.check_weights == "off" else how, unsound=None)


class WeightAlarm(Alarm):
    period_s = 0.0  # no snapshot may be taken of weights that have begun to differ

    def __init__(self, context: RunContext, node: Node) -> None:
        super().__init__(context, node)
        self._ruins = ruin.RuinFinder()

    def check(self, job: WholeJob | None) -> None:
        if job is None:
            return
        reports = [report for node in job.gathered if not node.clash for report in node.weights]
        ended = all(node.outcome is not Outcome.RUNNING for node in job.gathered)
        for found in self._ruins.update(self.node.clock.time, reports, ended=ended):
            job.emit(ruin.alarm(found))
        job.bar_rescues(self._ruins.unsound)
        if self.context.settings.check_weights == "kill":
            self.node.ruin = next((r for r in self._ruins.found.values() if r.certain), None)
