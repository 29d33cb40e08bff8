"""The leader's sight: every node's ranks. A node that has lost the store leads itself alone."""

import gc
import secrets
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from ddpwatch import text
from ddpwatch.cluster import members, packing, tallies
from ddpwatch.cluster.exchange import Exchange
from ddpwatch.cluster.members import LOST_S, Answer, Member
from ddpwatch.cluster.roll import Roll
from ddpwatch.diagnose.stragglers import BLOCK_S, Stragglers
from ddpwatch.model import Action, Decision, Look, Notice, Outcome, Snapshot, Verdict
from ddpwatch.model.nodes import Ask, Bulletin, Orders, Pulse, Report, Ruling, Stage
from ddpwatch.watchdog.judge import Ending
from ddpwatch.watchdog.node import Node
from ddpwatch.watchdog.parts import Parts

ANSWER_S = 2 * LOST_S  # long enough to see that a node which does not answer is lost
RANKS_A_SECOND = 4000  # of details; a long stall of a large job must not keep the store busy
MANY_NODES = 64
BULLETIN_S, MOST_BULLETINS = 3 * LOST_S, 8


class Lead:
    def __init__(self, parts: Parts, node: Node, exchange: Exchange, *, alone: bool) -> None:
        self._parts, self._node, self._exchange, self.alone = parts, node, exchange, alone
        self._number = secrets.randbits(40)  # apart from another leader's numbers
        self._orders, self._asked_at = Orders(), 0.0
        self._own = Answer(0, Snapshot(()), 0.0)
        self._bulletins: deque[tuple[float, Bulletin]] = deque(maxlen=MOST_BULLETINS)
        self._roll, self._stragglers, self._next_tally = Roll(), Stragglers(), 0.0
        if exchange.seat.count > MANY_NODES:
            # Each round of details is a million objects without cycles, which the collector would
            # walk again and again, along with all of torch's.
            gc.freeze()
            gc.set_threshold(200_000, 50, 50)
        self.ruled: tuple[Ruling, Verdict, Snapshot] | None = None

    def _members(self) -> list[Member]:
        exchange = self._exchange
        if not self.alone:
            return list(exchange.members.values())
        silent_s = exchange.link.silent_s
        return [
            replace(member, unheard_s=max(LOST_S, member.unheard_s + silent_s))
            for member in exchange.members.values()
        ]

    def _world(self) -> int | None:
        statuses = (self._exchange.status, *(member.status for member in self._members()))
        return max((status.world for status in statuses if status.world), default=None)

    def _order(self, orders: Orders, *, urgent: bool = True) -> None:
        now = time.monotonic()
        bulletins = tuple(bulletin for at, bulletin in self._bulletins if now - at < BULLETIN_S)
        self._orders = replace(orders, bulletins=bulletins)
        if not self.alone:
            self._exchange.post(replace(self._exchange.status, orders=self._orders), urgent=urgent)

    def show(self, verdict: Verdict | None) -> None:
        """Once a tick: tell the others of the present stall, and of each other."""
        brief = None
        if verdict:
            slim = replace(verdict, where=verdict.where[:4], sites=(), exception=None)
            brief = packing.shorten(slim)
        self._order(replace(self._orders, brief=brief), urgent=False)
        if self.alone:
            return
        exchange, node = self._exchange, self._node
        # Without an agent, nodes start when they like; but not after the group has formed.
        due = exchange.led_s >= LOST_S and (
            exchange.seat.world is not None or any(rank.distributed for rank in node.ranks)
        )
        if node.clock.time >= self._next_tally or not node.pulse.live:
            self._next_tally = node.clock.time + BLOCK_S / 4
            for notice in self._roll.call(exchange, self._world(), due=due):
                self.say(notice)
            statuses = [exchange.status, *(m.status for m in self._members() if m.present)]
            for notice in self._stragglers.update(node.clock.time, *tallies.read(statuses)):
                self.say(notice)

    def pulses(self) -> Sequence[Pulse]:
        attempt, present = self._exchange.status.attempt, [m for m in self._members() if m.present]
        # One that has yet to begin this attempt has nothing to say of it.
        others = [m.status.pulse if m.status.attempt == attempt else Pulse() for m in present]
        for member in present:
            if member.status.stage is Stage.STOPPING:
                pause = f"{member.name} was told to stop"
                return [
                    replace(pulse, outcome=Outcome.RUNNING, pause=pause, stopping=True)
                    for pulse in (self._node.pulse, *others)
                ]
        return [self._node.pulse, *others]

    def direct(self, look: Look, pause: str | None) -> None:
        self._node.direct(look, pause)
        ask = self._orders.ask if look and not pause else None
        changed = (look, bool(pause)) != (self._orders.look, bool(self._orders.pause))
        self._order(replace(self._orders, look=look, pause=pause, ask=ask), urgent=changed)

    def _ask(self, ask: Ask) -> Ask:
        self._number += 1
        self._asked_at = time.monotonic()
        self._order(replace(self._orders, ask=(ask := replace(ask, number=self._number))))
        return ask

    def _answers(self) -> dict[int, Answer] | None:
        """None until every node that can answer has."""
        ask = self._orders.ask
        answers = {} if self.alone else self._exchange.answers
        answers = {
            i: answer for i, answer in answers.items() if ask and answer.number == ask.number
        }
        awaited = any(m.present and m.index not in answers for m in self._members())
        if awaited and time.monotonic() - self._asked_at < ANSWER_S:
            return None
        return answers

    def _merge(self, answers: dict[int, Answer], own: Snapshot, at: float) -> Snapshot:
        exchange = self._exchange
        own = members.placed(own, exchange.seat.index, exchange.status.host)
        answers = {**answers, exchange.seat.index: Answer(0, own, at)}
        whole = members.merge(answers, self._members(), self._world(), time.monotonic())
        return replace(whole, cut_off=self.alone and exchange.link.rounds > 0)

    def snapshot(self) -> Snapshot | None:
        """Asked for in rounds, so that what two snapshots agree on held on all nodes at once."""
        now, ask = time.monotonic(), self._orders.ask
        if self.alone:
            return self._merge({}, self._node.snapshot, now)
        if ask is None or ask.capture:
            if now - self._asked_at >= (self._world() or 0) / RANKS_A_SECOND:
                self._ask(Ask())
            return None
        if (answers := self._answers()) is None:
            return None
        self._order(replace(self._orders, ask=None), urgent=False)
        if now - self._asked_at >= (self._world() or 0) / RANKS_A_SECOND:
            self._ask(Ask())
        return self._merge(answers, self._node.snapshot, now)

    def evidence(self, ask: Ask) -> Snapshot:
        exchange, signals = self._exchange, self._parts.signals
        own = self._node.evidence(self._ask(ask))
        self._own = Answer(self._number, own, self._node.evidence_at)
        while (answers := self._answers()) is None and not signals.stops and not exchange.cut_off:
            signals.sleep(0.05)
            exchange.link.tend()
        whole = self._merge(answers or {}, own, self._own.at)
        overheating = tuple(gpu.index for gpu in whole.gpus if gpu.overheating)
        return replace(whole, failed=ask.failed, overheating=overheating)

    def obstacle(self) -> str | None:
        if self.alone and self._exchange.link.rounds:
            return "this node can't agree on it with the others"
        return members.shortfall(self._members(), self._exchange.seat)

    def say(self, notice: Notice) -> None:
        self._node.say(notice)
        self._post(notice=replace(notice, message=text.shorten(notice.message, 2000)))

    def _post(self, notice: Notice | None = None, report: Report | None = None) -> None:
        self._number += 1
        self._bulletins.append((time.monotonic(), Bulletin(self._number, notice, report)))
        self._order(self._orders)

    def report(
        self, event: str, verdict: Verdict, snapshot: Snapshot, decision: Decision
    ) -> Ending | None:
        name = text.name_nodes({self._exchange.seat.index: self._exchange.status.host})
        report = Report(event, packing.shorten(verdict), decision, self._own.number, name)
        if decision.action is Action.REPORT:
            self._post(report=report)
        elif not self.alone:
            self.ruled = Ruling(Outcome.RUNNING, report), verdict, snapshot
            return self._propose(self.ruled[0])
        self._node.report(event, verdict, snapshot, decision)
        return None if decision.action is Action.REPORT else Ending(Outcome.RUNNING, decision)

    def end(self, outcome: Outcome) -> Ending | None:
        if self.alone:
            return Ending(outcome) if outcome is Outcome.SUCCEEDED else None
        exchange = self._exchange
        strangers = (
            exchange.seat.world is not None and len(exchange.members) + 1 < exchange.seat.count
        )
        for notice in self._roll.call(exchange, self._world(), due=strangers):
            self.say(notice)
        lost = any(member.missed for member in self._members())
        return self._propose(Ruling(outcome, barrier=strangers and not lost))

    def _propose(self, ruling: Ruling) -> Ending | None:
        """Nobody acts on a ruling, not even its leader, until the ledger has it."""
        exchange = self._exchange
        ledger = exchange.ledger
        if ledger and exchange.leads and ledger.ruling is None:
            used = self._parts.restarts.used
            exchange.propose(ledger, replace(ledger, ruling=ruling, restarts=used))
            while exchange.proposing and not exchange.cut_off and not self._parts.signals.stops:
                self._parts.signals.sleep(0.02)
                exchange.link.tend()
        return None
