"""Watches one attempt until it succeeds, fails, hangs or is interrupted."""

import signal

from ddpwatch.diagnose import gate, policy
from ddpwatch.model import Outcome, RankSample, Worker
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.exit_code_fallback import ExitCodeFallback
from ddpwatch.watchdog.monitor import AttemptEnd, Monitor, OneNode
from ddpwatch.watchdog.multinode.monitor import ClusterMonitor
from ddpwatch.watchdog.node import Node

TICK_S = 0.25
FEW_RANKS = 4


class Attempt:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.node = Node(context)
        self._judge: Monitor | ClusterMonitor = Monitor(context, self.node, OneNode(self.node))
        self._blind = ExitCodeFallback(context)

    @property
    def ranks(self) -> tuple[RankSample, ...]:
        return self.node.ranks

    @property
    def hung(self) -> bool:
        """No rank would answer a signal."""
        by_hand = self._context.signals.stops[:1] == [signal.SIGINT]
        return policy.is_hung(self._judge.verdict, by_hand=by_hand)

    def poll(self) -> tuple[Outcome, list[Worker]]:
        return self.node.poll()

    def has_moved(self) -> bool:
        """Whether this node's ranks have, since the evidence of the verdict that ends them."""
        verdict = self._context.reporter.verdict
        with contained(self._context.events):
            if verdict and self.poll()[0] is not Outcome.FAILED:
                self.node.observe()
                return gate.moved(verdict, self.node.judged, self.ranks)
        return False

    def withdraw(self) -> None:
        self._judge.withdraw()

    def watch(self) -> AttemptEnd:
        context, resting = self._context, False
        while not context.signals.stops:
            outcome, _ = self.poll()
            if outcome is not Outcome.FAILED:
                self.node.pass_signals_on()
            elif context.job.max_restarts is not None:
                context.signals.heed_warning()
                if context.signals.stops:
                    break
            resting = not resting and outcome is Outcome.RUNNING and self._can_rest()
            if not resting and (ending := self._guarded_tick(outcome)):
                return ending
            context.signals.sleep(TICK_S)
        return AttemptEnd(Outcome.RUNNING)

    def _can_rest(self) -> bool:
        """The ranks of a full node report half as often, and these have all just made progress."""
        ranks = self.node.ranks
        return len(ranks) > FEW_RANKS and all(
            r.idle_s < 3 * TICK_S and not r.activity for r in ranks
        )

    def _guarded_tick(self, outcome: Outcome) -> AttemptEnd | None:
        with contained(self._context.events):
            ending = self._tick(outcome)
            self._context.publisher.failed_ticks = 0
            return ending
        self._context.publisher.failed_ticks += 1
        return self._blind.tick(outcome)

    def _tick(self, outcome: Outcome) -> AttemptEnd | None:
        context, node = self._context, self.node
        node.update(outcome)
        if isinstance(self._judge, Monitor):
            client = context.coordinator.find(node.observer.beats(), node.ranks)
            self._judge = ClusterMonitor(context, node, client) if client else self._judge
        ending = self._judge.tick()
        if verdict := self._judge.verdict:
            context.longest_stall_s = max(context.longest_stall_s, verdict.stalled_s)
        with contained(context.events):  # what is decided stands, though it can't be shown
            context.publisher.show(node.snapshot, self._judge.verdict, self._judge.pause)
            if ending and ending.outcome is Outcome.SUCCEEDED:
                node.name_the_unheard()
        return ending
