"""One turn of the loop, which is the same under a launcher, a sidecar and `watch()`."""

from collections.abc import Callable
from dataclasses import dataclass

from ddpwatch.watchdog.alarms import Alarms
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.job_view import Conclusion, JobView
from ddpwatch.watchdog.node import Node

TICK_S = 0.25


@dataclass(frozen=True)
class Ticker:
    """It serves one attempt. It never ends a rank: it returns a Conclusion for its caller."""

    context: RunContext
    node: Node
    alarms: Alarms
    decide: Callable[[Conclusion], Conclusion | None]
    before_report: Callable[[], None] = lambda: None

    def tick(self, view: JobView) -> Conclusion | None:
        """Call it after the node has observed its own ranks and GPUs."""
        # Gather: what do any other nodes say of their ranks?
        job = view.gather()
        # Warn: is there trouble in a job that goes on?
        self.alarms.check(job)
        # Diagnose: has the job finished, failed, or stalled for too long?
        proposal = view.diagnose()
        # Decide: is a fault followed by a restart, and when will a stall be ended?
        proposal = self.decide(proposal) if proposal else None
        # Act: make it binding. Among several nodes, only what the store has recorded is.
        conclusion = view.commit(proposal)
        # Report: save the incident, log its event, and update the status.
        if conclusion and conclusion.detection and conclusion.decision:
            with contained(self.context.events):
                self.before_report()
            self.node.report(conclusion.detection, conclusion.decision)
        with contained(self.context.events):  # the conclusion stands even if it can't be shown
            view.show()
        return conclusion
