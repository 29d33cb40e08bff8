"""One attempt of a job on several nodes: this node leads, follows, or has lost the others."""

import time
from dataclasses import replace

from ddpwatch.cluster import members, packing, tallies
from ddpwatch.cluster.exchange import Exchange
from ddpwatch.cluster.members import Answer
from ddpwatch.diagnose import pulses
from ddpwatch.diagnose.stragglers import Stragglers
from ddpwatch.model import Notice, Outcome, Snapshot, Verdict, spans_of
from ddpwatch.model.nodes import Ask, Orders, Report, Ruling
from ddpwatch.watchdog.judge import Ending, Judge
from ddpwatch.watchdog.lead import Lead
from ddpwatch.watchdog.node import Node
from ddpwatch.watchdog.parts import Parts


class Joint:
    def __init__(self, parts: Parts, node: Node, exchange: Exchange) -> None:
        self._parts, self._node, self._exchange = parts, node, exchange
        self._leading: tuple[Lead, Judge] | None = None
        self._part: Answer | None = None  # the evidence that the leader last asked for
        self._heard: set[int] = set()
        self._stragglers = Stragglers()
        self.verdict: Verdict | None = None
        self.pause: str | None = None

    def tick(self) -> Ending | None:
        self._publish()
        if ending := self._ruled():
            return ending
        exchange = self._exchange
        ledger, done = exchange.ledger, self._node.pulse.outcome is Outcome.SUCCEEDED
        # Left: the others have finished without it. Unmet: it has finished without meeting them.
        left = ledger and ledger.ruling and ledger.attempt == exchange.status.attempt
        unmet = done and not exchange.link.rounds
        if exchange.cut_off or left or unmet or self._parts.team.must_go(failed=not done):
            return self._lead(alone=True)
        if exchange.leads and exchange.led_s:  # it has read every node's status
            return self._lead(alone=False) or self._ruled()
        self._follow()
        return None

    def withdraw(self) -> None:
        if self._leading:
            self._leading[1].withdraw()

    def _publish(self) -> None:
        exchange, node = self._exchange, self._node
        beats = node.observer.beats()
        world = exchange.seat.world or max((b.world for b in beats if b.world), default=None)
        status = replace(
            exchange.status,
            ranks=spans_of(rank.rank for rank in node.ranks),
            world=world,
            pulse=node.pulse,
            tallies=tallies.take(node.snapshot, world),
        )
        exchange.post(status, urgent=node.pulse.outcome is not exchange.status.pulse.outcome)
        self._parts.team.keep_up()
        if tallies.sampled(world):
            for notice in self._stragglers.update(node.clock.time, node.ranks, node.snapshot.gpus):
                node.say(notice)

    def _lead(self, *, alone: bool) -> Ending | None:
        if self._leading is None or self._leading[0].alone != alone:
            lead = Lead(self._parts, self._node, self._exchange, alone=alone)
            self._leading = lead, Judge(self._parts, self._node, lead)
        lead, judge = self._leading
        ending = judge.tick()
        self.verdict, self.pause = judge.verdict, judge.pause
        lead.show(judge.verdict)
        return ending

    def _orders(self) -> Orders:
        """The leader's, with its news logged."""
        leader, attempt = self._exchange.leader, self._exchange.status.attempt
        orders = leader.status.orders if leader and leader.status.attempt == attempt else None
        if orders is None:
            return Orders()
        for bulletin in orders.bulletins:
            if bulletin.number not in self._heard:
                self._node.say(bulletin.notice)
                if bulletin.report:
                    self._keep(bulletin.report)
        self._heard = {bulletin.number for bulletin in orders.bulletins}
        return orders

    def _follow(self) -> None:
        exchange, node = self._exchange, self._node
        self._leading, orders = None, self._orders()
        self.verdict = packing.expand(orders.brief) if orders.brief else None
        self.pause = orders.pause or node.pulse.pause
        # Its own look counts too, so that the clocks of a stall run while nobody leads.
        node.direct(max(orders.look, pulses.look([node.pulse])), self.pause)
        ask, answered = orders.ask, exchange.status.answered
        exchange.post(
            replace(exchange.status, orders=None, answered=answered if ask or orders.look else None)
        )
        if ask and ask.number != answered:
            own = self._capture(ask) if ask.capture else self._placed(node.snapshot)
            exchange.answer(ask.number, own, exchange.status.world or 1)

    def _placed(self, snapshot: Snapshot) -> Snapshot:
        return members.placed(snapshot, self._exchange.seat.index, self._exchange.status.host)

    def _capture(self, ask: Ask) -> Snapshot:
        own, now = self._placed(self._node.evidence(ask)), time.monotonic()
        self._part = Answer(ask.number, members.aged(own, now - self._node.evidence_at), now)
        return self._part.snapshot

    def _keep(self, report: Report) -> None:
        """Log the leader's verdict, and save this node's part of the evidence with it."""
        part = self._part
        own = part.snapshot if part and part.number == report.evidence else None
        own = own or self._capture(Ask(capture=True))
        verdict = packing.expand(report.brief)
        self._node.report(report.event, verdict, own, report.decision, report.leader)

    def _ruled(self) -> Ending | None:
        """The ending, if the ledger has one for this attempt."""
        ledger, attempt = self._exchange.ledger, self._exchange.status.attempt
        if ledger is None or ledger.attempt < attempt or not self._parts.team.knows(ledger):
            return None
        if ledger.attempt > attempt:
            if self._parts.job.max_restarts is None:
                return None  # its trainer may be of the new attempt already
            message = "the other nodes have gone on without this one"
            self._node.say(Notice("node_left_behind", "warning", message))
        ruling = ledger.ruling if ledger.attempt == attempt else Ruling(Outcome.REGROUP)
        done = self._node.pulse.outcome is Outcome.SUCCEEDED
        if ruling is None or (ruling.outcome is Outcome.SUCCEEDED and not done):
            return None
        self._orders()
        report, ruled = ruling.report, self._leading and self._leading[0].ruled
        if report is None:
            return Ending(ruling.outcome)
        if ruled and ruled[0].report and ruled[0].report.evidence == report.evidence:
            self._node.report(report.event, ruled[1], ruled[2], report.decision)
        else:
            self._keep(report)
        return Ending(Outcome.RUNNING, report.decision)
