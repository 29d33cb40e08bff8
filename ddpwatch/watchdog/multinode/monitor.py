"""One attempt of a job on several nodes: this node leads, follows, or has lost the others."""

import time
from dataclasses import replace

from ddpwatch.cluster import members, packing, straggler_counts
from ddpwatch.cluster.client import ClusterClient
from ddpwatch.cluster.members import Answer
from ddpwatch.diagnose import node_summary
from ddpwatch.diagnose.stragglers import Stragglers
from ddpwatch.model import Event, EventName, Outcome, Snapshot, Verdict, spans_of
from ddpwatch.model.nodes import AttemptResult, LeaderCommand, SnapshotRequest, VerdictReport
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.monitor import AttemptEnd, Monitor
from ddpwatch.watchdog.multinode.leader import Leader
from ddpwatch.watchdog.node import Node


class ClusterMonitor:
    def __init__(self, context: RunContext, node: Node, client: ClusterClient) -> None:
        self._context, self._node, self._client = context, node, client
        self._leading: tuple[Leader, Monitor] | None = None
        self._part: Answer | None = None  # the evidence that the leader last asked for
        self._heard: set[int] = set()
        self._stragglers = Stragglers()
        self.verdict: Verdict | None = None
        self.pause: str | None = None

    def tick(self) -> AttemptEnd | None:
        self._publish()
        if ending := self._ruled():
            return ending
        client = self._client
        state, done = client.state, self._node.summary.outcome is Outcome.SUCCEEDED
        # Left: the others have finished without it. Unmet: it has finished without meeting them.
        left = state and state.result and state.attempt == client.status.attempt
        unmet = done and not client.connection.rounds
        if client.cut_off or left or unmet or self._context.coordinator.must_go(failed=not done):
            return self._lead(alone=True)
        if client.leads and client.led_s:  # it has read every node's status
            return self._lead(alone=False) or self._ruled()
        self._follow()
        return None

    def withdraw(self) -> None:
        if self._leading:
            self._leading[1].withdraw()

    def _publish(self) -> None:
        client, node = self._client, self._node
        beats = node.observer.beats()
        world = client.config.world or max((b.world for b in beats if b.world), default=None)
        status = replace(
            client.status,
            ranks=spans_of(rank.rank for rank in node.ranks),
            world=world,
            summary=node.summary,
            counts=straggler_counts.take(node.snapshot, world),
        )
        client.post(status, urgent=node.summary.outcome is not client.status.summary.outcome)
        self._context.coordinator.keep_up()
        if straggler_counts.sampled(world):
            for event in self._stragglers.update(node.clock.time, node.ranks, node.snapshot.gpus):
                node.say(event)

    def _lead(self, *, alone: bool) -> AttemptEnd | None:
        if self._leading is None or self._leading[0].alone != alone:
            lead = Leader(self._context, self._node, self._client, alone=alone)
            self._leading = lead, Monitor(self._context, self._node, lead)
        lead, judge = self._leading
        ending = judge.tick()
        self.verdict, self.pause = judge.verdict, judge.pause
        lead.show(judge.verdict)
        return ending

    def _command(self) -> LeaderCommand:
        """The leader's, with its news logged."""
        leader, attempt = self._client.leader, self._client.status.attempt
        command = leader.status.command if leader and leader.status.attempt == attempt else None
        if command is None:
            return LeaderCommand()
        for broadcast in command.broadcasts:
            if broadcast.number not in self._heard:
                self._node.say(broadcast.event)
                if broadcast.report:
                    self._keep(broadcast.report)
        self._heard = {broadcast.number for broadcast in command.broadcasts}
        return command

    def _follow(self) -> None:
        client, node = self._client, self._node
        self._leading, command = None, self._command()
        self.verdict = packing.expand(command.packed) if command.packed else None
        self.pause = command.pause or node.summary.pause
        # Its own look counts too, so that the clocks of a stall run while nobody leads.
        node.direct(max(command.look, node_summary.look([node.summary])), self.pause)
        ask, answered = command.ask, client.status.answered
        client.post(
            replace(client.status, command=None, answered=answered if ask or command.look else None)
        )
        if ask and ask.number != answered:
            own = self._capture(ask) if ask.capture else self._placed(node.snapshot)
            client.answer(ask.number, own, client.status.world or 1)

    def _placed(self, snapshot: Snapshot) -> Snapshot:
        return members.placed(snapshot, self._client.config.index, self._client.status.host)

    def _capture(self, ask: SnapshotRequest) -> Snapshot:
        own, now = self._placed(self._node.evidence(ask)), time.monotonic()
        self._part = Answer(ask.number, members.aged(own, now - self._node.evidence_at), now)
        return self._part.snapshot

    def _keep(self, report: VerdictReport) -> None:
        """Log the leader's verdict, and save this node's part of the evidence with it."""
        part = self._part
        own = part.snapshot if part and part.number == report.evidence else None
        own = own or self._capture(SnapshotRequest(capture=True))
        verdict = packing.expand(report.packed)
        self._node.report(report.name, verdict, own, report.decision, report.leader)

    def _ruled(self) -> AttemptEnd | None:
        """The ending, if the ledger has one for this attempt."""
        state, attempt = self._client.state, self._client.status.attempt
        if state is None or state.attempt < attempt or not self._context.coordinator.knows(state):
            return None
        if state.attempt > attempt:
            if self._context.job.max_restarts is None:
                return None  # its trainer may be of the new attempt already
            message = "the other nodes have gone on without this one"
            self._node.say(Event(EventName.NODE_LEFT_BEHIND, message))
        result = state.result if state.attempt == attempt else AttemptResult(Outcome.REGROUP)
        done = self._node.summary.outcome is Outcome.SUCCEEDED
        if result is None or (result.outcome is Outcome.SUCCEEDED and not done):
            return None
        self._command()
        report, ruled = result.report, self._leading and self._leading[0].ruled
        if report is None:
            return AttemptEnd(result.outcome)
        if ruled and ruled[0].report and ruled[0].report.evidence == report.evidence:
            self._node.report(report.name, ruled[1], ruled[2], report.decision)
        else:
            self._keep(report)
        return AttemptEnd(Outcome.RUNNING, report.decision)
