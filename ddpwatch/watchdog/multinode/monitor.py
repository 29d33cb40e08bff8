"""A job on several nodes: this node leads, follows, or has lost the others and judges alone."""

import time
from dataclasses import replace

from ddpwatch.cluster import members, packing, straggler_counts
from ddpwatch.cluster.client import ClusterClient
from ddpwatch.cluster.members import Answer
from ddpwatch.diagnose.evidence import node_summary
from ddpwatch.model import End, Event, EventName, Outcome, Snapshot, Verdict, spans_of
from ddpwatch.model.nodes import AttemptResult, LeaderCommand, SnapshotRequest, VerdictReport
from ddpwatch.watchdog.alarms.weights import ask_for_checks
from ddpwatch.watchdog.context import Mode, RunContext
from ddpwatch.watchdog.job_view import Conclusion, Detection
from ddpwatch.watchdog.multinode.leader import Leader
from ddpwatch.watchdog.multinode.session import ClusterSession
from ddpwatch.watchdog.node import Node


class ClusterMonitor:
    """The JobView of one attempt. Only the leader diagnoses; all nodes obey the stored result."""

    def __init__(
        self, context: RunContext, node: Node, session: ClusterSession, client: ClusterClient
    ) -> None:
        self._context = context
        self._node = node
        self._session = session
        self._client = client
        self._leader: Leader | None = None  # while this node leads
        self._judge: Leader | None = None  # the same, unless this tick has found a result
        node.cluster = client
        self._captured: Answer | None = None  # the evidence that the leader last asked for
        self._broadcasts_seen: set[int] = set()
        ask_for_checks(context.settings, node.target.heartbeats, client.config.count)
        self._pause: str | None = None
        self.verdict: Verdict | None = None

    @property
    def _finished(self) -> bool:
        return self._node.summary.outcome is Outcome.SUCCEEDED

    def gather(self) -> Leader | None:
        self._judge = self._take_role()
        if self._judge:
            self._judge.gathered = self._judge.summaries()
        return self._judge

    def _take_role(self) -> Leader | None:
        """Returns this node's Leader if it must judge; else it follows, or has a result to obey."""
        self._post_status()
        if self._stored_result():
            return None
        client = self._client
        view = self._client.view
        others_done = (
            view.state and view.state.result and view.state.attempt == client.status.attempt
        )
        never_met = self._finished and not client.connection.rounds
        must_go = self._session.must_go(failed=not self._finished)
        alone = bool(client.cut_off or others_done or never_met or must_go)
        if not alone and not (view.leads(client.status) and view.led_s):
            self._follow()
            return None
        if self._leader is None or self._leader.alone != alone:
            self._leader = Leader(self._context, self._node, client, alone=alone)
        return self._leader

    def diagnose(self) -> Conclusion | None:
        if (leader := self._judge) is None:
            return None
        proposal = leader.detector.diagnose(leader.gathered, self._node.ruin)
        self.verdict = leader.detector.verdict
        self._pause = leader.detector.pause
        leader.tell_followers(self.verdict)
        return proposal

    def commit(self, proposal: Conclusion | None) -> Conclusion | None:
        leader = self._leader
        if leader and proposal and (own := leader.commit(proposal, self._session.restarts.used)):
            return own
        if (result := self._stored_result()) is None:
            return None
        state = self._client.view.state
        if state and state.attempt > self._client.status.attempt:
            message = "the other nodes have gone on without this one"
            self._node.emit(Event(EventName.NODE_LEFT_BEHIND, message))
        self._read_command()
        if (report := result.report) is None:
            return Conclusion(result.end)
        detection = (leader and leader.proposed.get(report.evidence)) or self._own_part(report)
        return Conclusion(End.FAULT, detection, report.decision)

    def show(self) -> None:
        self._node.show(self.verdict, self._pause)

    def withdraw(self) -> None:
        if self._leader:
            self._leader.detector.postpone()

    def _post_status(self) -> None:
        client = self._client
        node = self._node
        beats = node.observer.beats()
        world = client.config.world or max((b.world for b in beats if b.world), default=None)
        ranks = spans_of(rank.rank for rank in node.ranks)
        counts = straggler_counts.take(node.snapshot, world)
        status = replace(
            client.status, ranks=ranks, world=world, summary=node.summary, counts=counts
        )
        # Until the leader knows a node's ranks, it can't charge their loss to that node.
        is_news = (ranks, node.summary.outcome) != (
            client.status.ranks,
            client.status.summary.outcome,
        )
        client.post(status, urgent=is_news)
        self._session.keep_up()

    def _stored_result(self) -> AttemptResult | None:
        """Returns the result that ends this node's attempt, if the store has one."""
        state = self._client.view.state
        attempt = self._client.status.attempt
        if state is None or state.attempt < attempt or state.epoch != self._session.epoch:
            return None
        if state.attempt > attempt:  # a sidecar's trainer may be of the new attempt already
            return None if self._context.mode is Mode.SIDECAR else AttemptResult(End.REGROUP)
        early = state.result and state.result.end is End.SUCCEEDED and not self._finished
        return None if early else state.result

    def _read_command(self) -> LeaderCommand:
        """Returns the leader's command. Logs the events and reports in it that are new."""
        leader = self._client.view.leader
        attempt = self._client.status.attempt
        command = leader.status.command if leader and leader.status.attempt == attempt else None
        if command is None:
            return LeaderCommand()
        for new in (b for b in command.broadcasts if b.number not in self._broadcasts_seen):
            if new.event:
                self._node.emit(new.event)
            if new.report:
                self._node.report(self._own_part(new.report), new.report.decision)
        self._broadcasts_seen = {broadcast.number for broadcast in command.broadcasts}
        return command

    def _follow(self) -> None:
        client = self._client
        node = self._node
        self._leader = None
        command = self._read_command()
        self.verdict = packing.expand(command.packed) if command.packed else None
        self._pause = command.pause or node.summary.pause
        node.bar_rescues(command.unsound)
        node.hold(command.hold)
        # This node's own stall counts too, so that its clocks run while nobody leads.
        node.set_detail(max(command.detail, node_summary.detail([node.summary])), self._pause)
        request = command.request
        answered = client.status.answered
        kept = answered if request or command.detail else None
        client.post(replace(client.status, command=None, answered=kept))
        if request and request.number != answered:
            own = self._capture(request) if request.capture else self._placed(node.snapshot)
            client.answer(request.number, own, client.status.world or 1)

    def _placed(self, snapshot: Snapshot) -> Snapshot:
        return members.placed(snapshot, self._client.config.index, self._client.status.host)

    def _capture(self, request: SnapshotRequest) -> Snapshot:
        own = self._placed(self._node.evidence(request))
        now = time.monotonic()
        self._captured = Answer(
            request.number, members.aged(own, now - self._node.evidence_at), now
        )
        return self._captured.snapshot

    def _own_part(self, report: VerdictReport) -> Detection:
        """Returns the leader's verdict, with this node's part of the evidence."""
        last = self._captured
        own = last.snapshot if last and last.number == report.evidence else None
        own = own or self._capture(SnapshotRequest(capture=True))
        return Detection(report.name, packing.expand(report.packed), own, report.leader)
