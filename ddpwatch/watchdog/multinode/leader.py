"""The leader's sight: every node's ranks. A node that has lost the store leads itself alone."""

import gc
import secrets
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from ddpwatch import text
from ddpwatch.cluster import members, packing, straggler_counts
from ddpwatch.cluster.client import ClusterClient
from ddpwatch.cluster.members import LOST_S, Answer, Member
from ddpwatch.cluster.membership import Membership
from ddpwatch.diagnose.stragglers import BLOCK_S, Stragglers
from ddpwatch.model import (
    Action,
    Decision,
    DetailLevel,
    Event,
    EventName,
    Outcome,
    Snapshot,
    Verdict,
)
from ddpwatch.model.nodes import (
    AttemptResult,
    Broadcast,
    LeaderCommand,
    NodeStage,
    NodeSummary,
    SnapshotRequest,
    VerdictReport,
)
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.monitor import AttemptEnd
from ddpwatch.watchdog.node import Node

ANSWER_S = 2 * LOST_S  # long enough to see that a node which does not answer is lost
RANKS_A_SECOND = 4000  # of details; a long stall of a large job must not keep the store busy
MANY_NODES = 64
BULLETIN_S, MAX_BULLETINS = 3 * LOST_S, 8


class Leader:
    def __init__(
        self, context: RunContext, node: Node, client: ClusterClient, *, alone: bool
    ) -> None:
        self._context, self._node, self._client, self.alone = context, node, client, alone
        self._number = secrets.randbits(40)  # apart from another leader's numbers
        self._command, self._asked_at = LeaderCommand(), 0.0
        self._own = Answer(0, Snapshot(()), 0.0)
        self._broadcasts: deque[tuple[float, Broadcast]] = deque(maxlen=MAX_BULLETINS)
        self._membership, self._stragglers, self._next_tally = Membership(), Stragglers(), 0.0
        if client.config.count > MANY_NODES:
            # Each round of details is a million objects without cycles, which the collector would
            # walk again and again, along with all of torch's.
            gc.freeze()
            gc.set_threshold(200_000, 50, 50)
        self.ruled: tuple[AttemptResult, Verdict, Snapshot] | None = None

    def _members(self) -> list[Member]:
        client = self._client
        if not self.alone:
            return list(client.members.values())
        silent_s = client.connection.silent_s
        return [
            replace(member, unheard_s=max(LOST_S, member.unheard_s + silent_s))
            for member in client.members.values()
        ]

    def _world(self) -> int | None:
        statuses = (self._client.status, *(member.status for member in self._members()))
        return max((status.world for status in statuses if status.world), default=None)

    def _order(self, command: LeaderCommand, *, urgent: bool = True) -> None:
        now = time.monotonic()
        broadcasts = tuple(broadcast for at, broadcast in self._broadcasts if now - at < BULLETIN_S)
        self._command = replace(command, broadcasts=broadcasts)
        if not self.alone:
            self._client.post(replace(self._client.status, command=self._command), urgent=urgent)

    def show(self, verdict: Verdict | None) -> None:
        """Once a tick: tell the others of the present stall, and of each other."""
        packed = None
        if verdict:
            slim = replace(verdict, where=verdict.where[:4], sites=(), exception=None)
            packed = packing.shorten(slim)
        self._order(replace(self._command, packed=packed), urgent=False)
        if self.alone:
            return
        client, node = self._client, self._node
        # Without an agent, nodes start when they like; but not after the group has formed.
        due = client.led_s >= LOST_S and (
            client.config.world is not None or any(rank.distributed for rank in node.ranks)
        )
        if node.clock.time >= self._next_tally or not node.summary.live:
            self._next_tally = node.clock.time + BLOCK_S / 4
            for event in self._membership.call(client, self._world(), due=due):
                self.say(event)
            statuses = [client.status, *(m.status for m in self._members() if m.present)]
            for event in self._stragglers.update(node.clock.time, *straggler_counts.read(statuses)):
                self.say(event)

    def summaries(self) -> Sequence[NodeSummary]:
        attempt, present = self._client.status.attempt, [m for m in self._members() if m.present]
        # One that has yet to begin this attempt has nothing to say of it.
        others = [
            m.status.summary if m.status.attempt == attempt else NodeSummary() for m in present
        ]
        for member in present:
            if member.status.stage is NodeStage.STOPPING:
                pause = f"{member.name} was told to stop"
                return [
                    replace(summary, outcome=Outcome.RUNNING, pause=pause, stopping=True)
                    for summary in (self._node.summary, *others)
                ]
        return [self._node.summary, *others]

    def direct(self, look: DetailLevel, pause: str | None) -> None:
        self._node.direct(look, pause)
        ask = self._command.ask if look and not pause else None
        changed = (look, bool(pause)) != (self._command.look, bool(self._command.pause))
        self._order(replace(self._command, look=look, pause=pause, ask=ask), urgent=changed)

    def _ask(self, ask: SnapshotRequest) -> SnapshotRequest:
        self._number += 1
        self._asked_at = time.monotonic()
        self._order(replace(self._command, ask=(ask := replace(ask, number=self._number))))
        return ask

    def _answers(self) -> dict[int, Answer] | None:
        """None until every node that can answer has."""
        ask = self._command.ask
        answers = {} if self.alone else self._client.answers
        answers = {
            i: answer for i, answer in answers.items() if ask and answer.number == ask.number
        }
        awaited = any(m.present and m.index not in answers for m in self._members())
        if awaited and time.monotonic() - self._asked_at < ANSWER_S:
            return None
        return answers

    def _merge(self, answers: dict[int, Answer], own: Snapshot, at: float) -> Snapshot:
        client = self._client
        own = members.placed(own, client.config.index, client.status.host)
        answers = {**answers, client.config.index: Answer(0, own, at)}
        whole = members.merge(answers, self._members(), self._world(), time.monotonic())
        return replace(whole, cut_off=self.alone and client.connection.rounds > 0)

    def snapshot(self) -> Snapshot | None:
        """Asked for in rounds, so that what two snapshots agree on held on all nodes at once."""
        now, ask = time.monotonic(), self._command.ask
        if self.alone:
            return self._merge({}, self._node.snapshot, now)
        if ask is None or ask.capture:
            if now - self._asked_at >= (self._world() or 0) / RANKS_A_SECOND:
                self._ask(SnapshotRequest())
            return None
        if (answers := self._answers()) is None:
            return None
        self._order(replace(self._command, ask=None), urgent=False)
        if now - self._asked_at >= (self._world() or 0) / RANKS_A_SECOND:
            self._ask(SnapshotRequest())
        return self._merge(answers, self._node.snapshot, now)

    def evidence(self, ask: SnapshotRequest) -> Snapshot:
        client, signals = self._client, self._context.signals
        own = self._node.evidence(self._ask(ask))
        self._own = Answer(self._number, own, self._node.evidence_at)
        while (answers := self._answers()) is None and not signals.stops and not client.cut_off:
            signals.sleep(0.05)
            client.connection.tend()
        whole = self._merge(answers or {}, own, self._own.at)
        overheating = tuple(gpu.index for gpu in whole.gpus if gpu.overheating)
        return replace(whole, failed=ask.failed, overheating=overheating)

    def obstacle(self) -> str | None:
        if self.alone and self._client.connection.rounds:
            return "this node can't agree on it with the others"
        return members.shortfall(self._members(), self._client.config)

    def say(self, event: Event) -> None:
        self._node.say(event)
        self._post(event=replace(event, message=text.shorten(event.message, 2000)))

    def _post(self, event: Event | None = None, report: VerdictReport | None = None) -> None:
        self._number += 1
        self._broadcasts.append((time.monotonic(), Broadcast(self._number, event, report)))
        self._order(self._command)

    def report(
        self, name: EventName, verdict: Verdict, snapshot: Snapshot, decision: Decision
    ) -> AttemptEnd | None:
        leader = text.name_nodes({self._client.config.index: self._client.status.host})
        report = VerdictReport(name, packing.shorten(verdict), decision, self._own.number, leader)
        if decision.action is Action.REPORT:
            self._post(report=report)
        elif not self.alone:
            self.ruled = AttemptResult(Outcome.RUNNING, report), verdict, snapshot
            return self._propose(self.ruled[0])
        self._node.report(name, verdict, snapshot, decision)
        return None if decision.action is Action.REPORT else AttemptEnd(Outcome.RUNNING, decision)

    def end(self, outcome: Outcome) -> AttemptEnd | None:
        if self.alone:
            return AttemptEnd(outcome) if outcome is Outcome.SUCCEEDED else None
        client = self._client
        strangers = (
            client.config.world is not None and len(client.members) + 1 < client.config.count
        )
        for event in self._membership.call(client, self._world(), due=strangers):
            self.say(event)
        lost = any(member.missed for member in self._members())
        return self._propose(AttemptResult(outcome, barrier=strangers and not lost))

    def _propose(self, result: AttemptResult) -> AttemptEnd | None:
        """Nobody acts on a ruling, not even its leader, until the ledger has it."""
        client = self._client
        state = client.state
        if state and client.leads and state.result is None:
            used = self._context.restarts.used
            client.propose(state, replace(state, result=result, restarts=used))
            while client.proposing and not client.cut_off and not self._context.signals.stops:
                self._context.signals.sleep(0.02)
                client.connection.tend()
        return None
