"""The alarms that rest on a trend: slower steps, and memory or a disk that is running out."""

import time

from ddpwatch.watchdog.alarms.disk_watch import DiskWatch
from ddpwatch.watchdog.alarms.memory_watch import MemoryWatch
from ddpwatch.watchdog.alarms.slowdown_watch import SlowdownWatch
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.multinode.session import ClusterSession
from ddpwatch.watchdog.node import Node

PERIOD_S = 0.7  # so that a loop which ticks about once a second skips no tick


class Trends:
    """Made for each attempt, and used on the loop's thread. It never waits, and ends nothing."""

    def __init__(self, context: RunContext, session: ClusterSession) -> None:
        self._slowdown = SlowdownWatch(context, session)
        self._memory, self._disks = MemoryWatch(context), DiskWatch(context)
        self._due_at = 0.0

    def update(self, node: Node) -> None:
        """After each observation. Whatever happens before the first step is start-up."""
        if (now := time.monotonic()) < self._due_at:
            return
        self._due_at = now + PERIOD_S
        beats, pids, progress = {}, [], 0
        for rank, process in node.observer.process_table.ranks.items():
            beat = process.beat
            if beat and (beat.steps or beat.heartbeats) and process.died_at is None:
                beats[rank] = beat
                pids.append(process.pid)
                progress += beat.steps + beat.heartbeats
        if not beats:
            return
        # A sidecar in another PID namespace can see neither the ranks' limits nor their files.
        visible = pids if node.target.heartbeats.proc.local else []
        self._slowdown.update(node, beats, visible)
        if visible:
            self._memory.update(now, progress, visible)
            self._disks.update(now, beats, visible)
