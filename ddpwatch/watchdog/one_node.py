"""A job on one node, which needs nobody's agreement."""

from collections.abc import Sequence

from ddpwatch.model import DetailLevel, Event, Snapshot, Verdict
from ddpwatch.model.nodes import Hold, NodeStatus, NodeSummary, SnapshotRequest
from ddpwatch.watchdog.causes import with_causes
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.detector import Detector
from ddpwatch.watchdog.job_view import Conclusion
from ddpwatch.watchdog.node import Node


class OneNode:
    """A JobView, the WholeJob for its alarms, and the RankSource of its own detector."""

    def __init__(self, context: RunContext, node: Node) -> None:
        self._node = node
        self._detector = Detector(context.settings, node.clock, self)
        self.withdraw = self._detector.postpone
        self.gathered: Sequence[NodeSummary] = ()

    def gather(self) -> "OneNode":
        self.gathered = self.summaries()
        return self

    def diagnose(self) -> Conclusion | None:
        return self._detector.diagnose(self.gathered, self._node.ruin)

    def statuses(self) -> Sequence[NodeStatus]:
        return ()

    @property
    def verdict(self) -> Verdict | None:
        return self._detector.verdict

    def commit(self, proposal: Conclusion | None) -> Conclusion | None:
        return proposal

    def show(self) -> None:
        self._node.show(self.verdict, self._detector.pause)

    def summaries(self) -> Sequence[NodeSummary]:
        return [self._node.summary]

    def set_detail(self, detail: DetailLevel, pause: str | None) -> None:
        self._node.set_detail(detail, pause)

    def snapshot(self) -> Snapshot | None:
        return self._node.snapshot

    def evidence(self, request: SnapshotRequest) -> Snapshot:
        return with_causes(self._node.evidence(request))

    def obstacle(self) -> str | None:
        return None

    def emit(self, event: Event) -> None:
        self._node.emit(event)

    def bar_rescues(self, why: str | None) -> None:
        self._node.bar_rescues(why)

    def hold(self, hold: Hold | None) -> None:
        self._node.hold(hold)
