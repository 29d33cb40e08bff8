"""The leader: reads every node's ranks for one detector, and proposes the attempt's result."""

import gc
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from ddpwatch import text
from ddpwatch.cluster import members, packing
from ddpwatch.cluster.client import ClusterClient
from ddpwatch.cluster.members import LOST_S, Answer, Member
from ddpwatch.cluster.membership import Membership
from ddpwatch.cluster.state import record_result
from ddpwatch.model import DetailLevel, End, Event, EventName, Outcome, Snapshot, Verdict
from ddpwatch.model.nodes import (
    AttemptResult,
    Broadcast,
    Hold,
    LeaderCommand,
    NodeStage,
    NodeStatus,
    NodeSummary,
    SnapshotRequest,
    VerdictReport,
)
from ddpwatch.watchdog.causes import with_causes
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.detector import Detector
from ddpwatch.watchdog.job_view import Conclusion, Detection
from ddpwatch.watchdog.node import Node

ANSWER_TIMEOUT_S = 2 * LOST_S  # long enough to see that a node which does not answer is lost
RANKS_A_SECOND = 4000  # in snapshots; a long stall of a large job must not keep the store busy
MANY_NODES = 64
MEMBERSHIP_PERIOD_S = 0.625
BROADCAST_S = 3 * LOST_S
MAX_BROADCASTS = 8


class Leader:
    """A RankSource for all nodes. One that is `alone` takes the others for lost, and tells none."""

    def __init__(
        self, context: RunContext, node: Node, client: ClusterClient, *, alone: bool
    ) -> None:
        self._signals = context.signals
        self._node = node
        self._client = client
        self.alone = alone
        self.detector = Detector(context.settings, node.clock, self)
        self.proposed: dict[int, Detection] = {}  # the last, by the number of its evidence
        self._number = secrets.randbits(40)  # random, to differ from another leader's numbers
        self._command = LeaderCommand()
        self._requested_at = 0.0
        self._evidence_number = 0
        self._broadcasts: deque[tuple[float, Broadcast]] = deque(maxlen=MAX_BROADCASTS)
        self._membership = Membership()
        self._next_check = 0.0
        self._spares = 0
        self.gathered: Sequence[NodeSummary] = ()
        if client.config.count > MANY_NODES:
            # Each snapshot is a million objects without cycles, which the collector would walk
            # again and again, along with all of torch's.
            gc.freeze()
            gc.set_threshold(200_000, 50, 50)

    def summaries(self) -> Sequence[NodeSummary]:
        attempt = self._client.status.attempt
        present = [m for m in self._members() if m.present]
        # A node that has yet to begin this attempt has nothing to say of it.
        others = [
            m.status.summary if m.status.attempt == attempt else NodeSummary() for m in present
        ]
        found = [self._node.summary, *others]
        if stopping := next((m for m in present if m.status.stage is NodeStage.STOPPING), None):
            pause = f"{stopping.name} was told to stop"
            return [replace(s, outcome=Outcome.RUNNING, pause=pause, stopping=True) for s in found]
        if self._can_grow() and all(summary.outcome is Outcome.RUNNING for summary in found):
            found[0] = replace(found[0], outcome=Outcome.REGROUP)
        return found

    def _can_grow(self) -> bool:
        client = self._client
        limits = self._client.config.seats
        has_room = limits is not None and client.config.count < limits.most and not self.alone
        return has_room and bool(client.view.free_spares(client.status))

    def hold(self, hold: Hold | None) -> None:
        self._node.hold(hold)
        if hold != self._command.hold:
            self._post(replace(self._command, hold=hold))

    def statuses(self) -> Sequence[NodeStatus]:
        client = self._client
        return () if self.alone else [client.status, *(m.status for m in client.view.present)]

    def set_detail(self, detail: DetailLevel, pause: str | None) -> None:
        self._node.set_detail(detail, pause)
        old = self._command
        new = replace(
            old, detail=detail, pause=pause, request=old.request if detail and not pause else None
        )
        self._post(new, urgent=(detail, bool(pause)) != (old.detail, bool(old.pause)))

    def snapshot(self) -> Snapshot | None:
        """Asked for in rounds, so that what two snapshots agree on held on all nodes at once."""
        now = time.monotonic()
        request = self._command.request
        answers = None
        if self.alone:
            return self._merge({}, self._node.snapshot, now)
        if request and not request.capture:
            if (answers := self._answers()) is None:
                return None
            self._post(replace(self._command, request=None), urgent=False)
        if now - self._requested_at >= (self._world() or 0) / RANKS_A_SECOND:
            self._request(SnapshotRequest())
        return None if answers is None else self._merge(answers, self._node.snapshot, now)

    def evidence(self, request: SnapshotRequest) -> Snapshot:
        own = self._node.evidence(self._request(request))
        self._evidence_number = self._number
        self._wait(lambda: self._answers() is not None)
        whole = self._merge(self._answers() or {}, own, self._node.evidence_at)
        overheating = tuple(gpu.index for gpu in whole.gpus if gpu.overheating)
        return with_causes(replace(whole, failed=request.failed, overheating=overheating))

    def obstacle(self) -> str | None:
        if self.alone and self._client.connection.rounds:
            return "this node can't reach the others to agree on a restart"
        spares = self._client.view.free_spares(self._client.status)
        return members.shortfall(self._members(), self._client.config, len(spares))

    def emit(self, event: Event) -> None:
        self._node.emit(event)
        self._broadcast(event=replace(event, message=text.shorten(event.message, 2000)))

    def bar_rescues(self, why: str | None) -> None:
        self._node.bar_rescues(why)
        if why != self._command.unsound:
            self._post(replace(self._command, unsound=why))

    def tell_followers(self, verdict: Verdict | None) -> None:
        """Tells of the present stall, and of lost nodes. Call it once in each tick."""
        slim = verdict and replace(verdict, where=verdict.where[:4], sites=(), exception=None)
        self._post(
            replace(self._command, packed=packing.shorten(slim) if slim else None), urgent=False
        )
        client = self._client
        node = self._node
        if self.alone or (node.clock.time < self._next_check and node.summary.live):
            return
        self._next_check = node.clock.time + MEMBERSHIP_PERIOD_S
        # Without an agent, nodes start when they like; but all have once the group has formed.
        formed = client.config.world is not None or any(rank.distributed for rank in node.ranks)
        self._check_membership(due=formed and client.view.led_s >= LOST_S)
        self._announce_spares()

    def _announce_spares(self) -> None:
        count = len(self._client.view.free_spares(self._client.status))
        if count != self._spares:
            self._spares = count
            message = f"the job has {text.count(count, 'spare node')}"
            self._node.emit(Event(EventName.SPARES_CHANGED, message, {"spares": count}))

    def commit(self, proposal: Conclusion, restarts: int) -> Conclusion | None:
        """Returns the proposal if this node can carry it out alone. Else offers it to the store."""
        client = self._client
        detection = proposal.detection
        report = None
        barrier = False
        if detection and proposal.decision:
            name = Member(client.config.index, client.status).name
            packed = packing.shorten(detection.verdict)
            report = VerdictReport(
                detection.name, packed, proposal.decision, self._evidence_number, name
            )
        if proposal.end is None:
            self._broadcast(report=report)
            return proposal
        if self.alone:
            return None if proposal.end is End.REGROUP else proposal
        if detection:
            self.proposed = {self._evidence_number: detection}
        else:
            short = (
                client.config.world is not None and len(self._members()) + 1 < client.config.count
            )
            self._check_membership(due=short)
            barrier = short and not any(member.missed for member in self._members())
        view = client.view
        result = AttemptResult(proposal.end, report, barrier)
        client.propose(view.state, record_result(view, client.status, result, restarts))
        self._wait(lambda: not client.proposing)
        return None

    def _check_membership(self, *, due: bool) -> None:
        client = self._client
        for event in self._membership.update(client.view, client.status, self._world(), due=due):
            self.emit(event)

    def _wait(self, done: Callable[[], bool]) -> None:
        while not done() and not self._client.cut_off and not self._signals.stops:
            self._signals.sleep(0.03)
            self._client.connection.check()

    def _members(self) -> list[Member]:
        known = self._client.view.members.values()
        silent_s = self._client.connection.silent_s
        if not self.alone:
            return list(known)
        return [replace(m, unheard_s=max(LOST_S, m.unheard_s + silent_s)) for m in known]

    def _world(self) -> int | None:
        statuses = (self._client.status, *(member.status for member in self._members()))
        return max((status.world for status in statuses if status.world), default=None)

    def _post(self, command: LeaderCommand, *, urgent: bool = True) -> None:
        recent = (each for at, each in self._broadcasts if time.monotonic() - at < BROADCAST_S)
        self._command = replace(command, broadcasts=tuple(recent))
        if not self.alone:
            self._client.post(replace(self._client.status, command=self._command), urgent=urgent)

    def _broadcast(self, event: Event | None = None, report: VerdictReport | None = None) -> None:
        self._number += 1
        self._broadcasts.append((time.monotonic(), Broadcast(self._number, event, report)))
        self._post(self._command)

    def _request(self, request: SnapshotRequest) -> SnapshotRequest:
        self._number += 1
        self._requested_at = time.monotonic()
        request = replace(request, number=self._number)
        self._post(replace(self._command, request=request))
        return request

    def _answers(self) -> dict[int, Answer] | None:
        """Returns None until every node that can answer has."""
        request = self._command.request
        known = {} if self.alone else self._client.view.answers
        answers = {i: a for i, a in known.items() if request and a.number == request.number}
        awaited = any(m.present and m.index not in answers for m in self._members())
        return (
            None
            if awaited and time.monotonic() - self._requested_at < ANSWER_TIMEOUT_S
            else answers
        )

    def _merge(self, answers: dict[int, Answer], own: Snapshot, at: float) -> Snapshot:
        client = self._client
        own = members.placed(own, client.config.index, client.status.host)
        answers = {**answers, client.config.index: Answer(0, own, at)}
        whole = members.merge(answers, self._members(), self._world(), time.monotonic())
        return replace(whole, cut_off=self.alone and client.connection.rounds > 0)
