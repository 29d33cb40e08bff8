"""Raises `straggler_detected` for a rank that the others keep waiting for."""

from ddpwatch.cluster import straggler_counts
from ddpwatch.diagnose.alarms.stragglers import BLOCK_S, Stragglers
from ddpwatch.watchdog.alarms.alarm import Alarm
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.job_view import WholeJob
from ddpwatch.watchdog.node import Node


class StragglerAlarm(Alarm):
    """The leader compares all ranks; in a large world, one of each node, and each node its own."""

    period_s = 0.0

    def __init__(self, context: RunContext, node: Node) -> None:
        super().__init__(context, node)
        self._on_this_node = Stragglers()
        self._on_all_nodes = Stragglers()
        self._compared_at = -BLOCK_S

    def check(self, job: WholeJob | None) -> None:
        node = self.node
        now = node.clock.time
        if node.cluster is None or straggler_counts.sampled(node.cluster.status.world):
            for event in self._on_this_node.update(now, node.ranks, node.snapshot.gpus):
                node.emit(event)
        if job and now >= self._compared_at + BLOCK_S / 4 and (statuses := job.statuses()):
            self._compared_at = now
            for event in self._on_all_nodes.update(now, *straggler_counts.read(statuses)):
                job.emit(event)
