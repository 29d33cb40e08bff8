"""Watches one attempt until it succeeds, fails, hangs or is interrupted."""

import signal

from ddpwatch.diagnose import gate, policy
from ddpwatch.model import Outcome, RankSample, Worker
from ddpwatch.watchdog.blind import Blind
from ddpwatch.watchdog.guard import contained
from ddpwatch.watchdog.joint import Joint
from ddpwatch.watchdog.judge import Ending, Judge, OneNode
from ddpwatch.watchdog.node import Node
from ddpwatch.watchdog.parts import Parts

TICK_S = 0.25
FEW_RANKS = 4


class Attempt:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.node = Node(parts)
        self._judge: Judge | Joint = Judge(parts, self.node, OneNode(self.node))
        self._blind = Blind(parts)

    @property
    def ranks(self) -> tuple[RankSample, ...]:
        return self.node.ranks

    @property
    def hung(self) -> bool:
        """No rank would answer a signal."""
        by_hand = self._parts.signals.stops[:1] == [signal.SIGINT]
        return policy.is_hung(self._judge.verdict, by_hand=by_hand)

    def poll(self) -> tuple[Outcome, list[Worker]]:
        return self.node.poll()

    def has_moved(self) -> bool:
        """Whether this node's ranks have, since the evidence of the verdict that ends them."""
        verdict = self._parts.reporter.verdict
        with contained(self._parts.events):
            if verdict and self.poll()[0] is not Outcome.FAILED:
                self.node.observe()
                return gate.moved(verdict, self.node.judged, self.ranks)
        return False

    def withdraw(self) -> None:
        self._judge.withdraw()

    def watch(self) -> Ending:
        parts, resting = self._parts, False
        while not parts.signals.stops:
            outcome, _ = self.poll()
            if outcome is not Outcome.FAILED:
                self.node.pass_signals_on()
            elif parts.job.max_restarts is not None:
                parts.signals.heed_warning()
                if parts.signals.stops:
                    break
            resting = not resting and outcome is Outcome.RUNNING and self._can_rest()
            if not resting and (ending := self._guarded_tick(outcome)):
                return ending
            parts.signals.sleep(TICK_S)
        return Ending(Outcome.RUNNING)

    def _can_rest(self) -> bool:
        """The ranks of a full node report half as often, and these have all just made progress."""
        ranks = self.node.ranks
        return len(ranks) > FEW_RANKS and all(
            r.idle_s < 3 * TICK_S and not r.activity for r in ranks
        )

    def _guarded_tick(self, outcome: Outcome) -> Ending | None:
        with contained(self._parts.events):
            ending = self._tick(outcome)
            self._parts.board.failed_ticks = 0
            return ending
        self._parts.board.failed_ticks += 1
        return self._blind.tick(outcome)

    def _tick(self, outcome: Outcome) -> Ending | None:
        parts, node = self._parts, self.node
        node.update(outcome)
        if isinstance(self._judge, Judge):
            exchange = parts.team.find(node.observer.beats(), node.ranks)
            self._judge = Joint(parts, node, exchange) if exchange else self._judge
        ending = self._judge.tick()
        if verdict := self._judge.verdict:
            parts.longest_stall_s = max(parts.longest_stall_s, verdict.stalled_s)
        with contained(parts.events):  # what is decided stands, though it can't be shown
            parts.board.show(node.snapshot, self._judge.verdict, self._judge.pause)
            if ending and ending.outcome is Outcome.SUCCEEDED:
                node.name_the_unheard()
        return ending
