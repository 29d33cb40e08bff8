"""What every alarm has in common."""

from abc import ABC, abstractmethod

from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.job_view import WholeJob
from ddpwatch.watchdog.node import Node


class Alarm(ABC):
    """Each node makes one for each attempt, and calls it on the loop's thread."""

    period_s = 0.7  # so that a loop which ticks about once a second skips no tick

    def __init__(self, context: RunContext, node: Node) -> None:
        self.context = context
        self.node = node

    @abstractmethod
    def check(self, job: WholeJob | None) -> None:
        """Looks at the latest observation, and emits an event if there is trouble. It never waits.

        `job` is given only on the node that judges the whole job, and has every node's summary.
        """
