"""What a tick is given, and what it returns."""

from dataclasses import dataclass
from typing import Protocol

from ddpwatch.model import Decision, End, EventName, Snapshot, Verdict


@dataclass(frozen=True, slots=True)
class Detection:
    """A verdict that is to be reported, with its evidence."""

    name: EventName
    verdict: Verdict
    snapshot: Snapshot
    leader: str | None = None  # the node that reached it, if `snapshot` is only this node's part


@dataclass(frozen=True, slots=True)
class Conclusion:
    end: End | None  # None if the attempt goes on
    detection: Detection | None = None
    decision: Decision | None = None
    obstacle: str | None = None  # why no further attempt could be started


class JobView(Protocol):
    """The job as one tick sees it: OneNode, ClusterMonitor or ExitCodeFallback."""

    def diagnose(self) -> Conclusion | None:
        """What this node proposes, if anything."""

    def commit(self, proposal: Conclusion | None) -> Conclusion | None:
        """What this node must carry out, which may be another node's proposal."""

    def show(self) -> None:
        """Updates the live status."""
