"""What a tick is given, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ddpwatch.model import Decision, End, Event, EventName, Snapshot, Verdict
from ddpwatch.model.nodes import Hold, NodeStatus, NodeSummary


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


class WholeJob(Protocol):
    """All of a job's nodes, as the one that judges them sees them: OneNode or Leader."""

    gathered: Sequence[NodeSummary]  # every node's, as this tick found them

    def statuses(self) -> Sequence[NodeStatus]:
        """Returns what each node has posted; nothing if this node is alone."""

    def emit(self, event: Event) -> None:
        """Logs the event on every node."""

    def bar_rescues(self, why: str | None) -> None:
        """Has all ranks refuse to save weights that may be ruined; None allows it again."""

    def hold(self, hold: Hold | None) -> None:
        """Holds all ranks between two steps, for as long as it is called in each tick."""


class JobView(Protocol):
    """The job as one tick sees it: OneNode, ClusterMonitor or ExitCodeFallback."""

    def gather(self) -> WholeJob | None:
        """Exchanges statuses with the other nodes. Returns the job, if this node judges it."""

    def diagnose(self) -> Conclusion | None:
        """Returns what this node proposes, if anything."""

    def commit(self, proposal: Conclusion | None) -> Conclusion | None:
        """Returns what this node must carry out, which may be another node's proposal."""

    def show(self) -> None:
        """Updates the live status."""
