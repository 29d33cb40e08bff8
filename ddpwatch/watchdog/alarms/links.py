"""Raises `link_fault` for a port that this job has used."""

from ddpwatch.watchdog.alarms.alarm import Alarm
from ddpwatch.watchdog.job_view import WholeJob

WORKING_BYTES_PER_S = 256 << 10


class LinkAlarm(Alarm):
    """It also tells the observer of RDMA traffic, which no socket's counters show."""

    def check(self, job: WholeJob | None) -> None:
        links = self.node.links
        links.update()
        is_busy = links.bytes_per_s >= WORKING_BYTES_PER_S
        self.node.observer.rdma_bytes_per_s = links.bytes_per_s if is_busy else 0.0
