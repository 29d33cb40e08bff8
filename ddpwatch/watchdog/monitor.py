"""The loop that watches one attempt of a job that ddpwatch may end."""

import signal
from dataclasses import replace

from ddpwatch.diagnose import gate
from ddpwatch.diagnose.decide import policy
from ddpwatch.diagnose.decide.forecast import forecast
from ddpwatch.diagnose.decide.restarts import Restarts
from ddpwatch.model import Cause, End, Outcome
from ddpwatch.watchdog.alarms import Alarms
from ddpwatch.watchdog.context import Mode, RunContext
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.exit_code_fallback import ExitCodeFallback
from ddpwatch.watchdog.job_view import Conclusion, JobView
from ddpwatch.watchdog.multinode.monitor import ClusterMonitor
from ddpwatch.watchdog.multinode.session import ClusterSession
from ddpwatch.watchdog.node import Node
from ddpwatch.watchdog.one_node import OneNode
from ddpwatch.watchdog.recovery.rescues import Rescues
from ddpwatch.watchdog.tick import TICK_S, Ticker

# While every rank moves as usual. Other nodes wait for this one's ticks, so those are closer.
STEADY_TICK_S = 1.0
CLUSTER_TICK_S = 0.5


class Monitor:
    """Watches one attempt, on the main thread.

    It never ends a rank. It returns a Conclusion, whose evidence is already saved, and run.py
    carries that out.
    """

    def __init__(
        self,
        context: RunContext,
        node: Node,
        session: ClusterSession,
        restarts: Restarts,
        rescues: Rescues,
    ) -> None:
        self._rescues = rescues
        # The evidence comes with newer steps and saves, so the rescues are updated for a report.
        self._ticker = Ticker(
            context, node, Alarms(context, node), self._decide, lambda: rescues.update(node)
        )
        self._context = context
        self.node = node
        self._session = session
        self._restarts = restarts
        self._view: OneNode | ClusterMonitor = OneNode(context, node)
        self._fallback = ExitCodeFallback(context, session)

    def watch(self) -> Conclusion:
        """Ticks until the attempt is over."""
        context = self._context
        signals = self._context.signals
        alerted = False
        while not signals.stops:
            outcome = self.node.poll()
            if outcome is not Outcome.FAILED:
                if warning := signals.pending_warning():
                    with contained(context.events):
                        self._rescues.before_signal(self.node, warning, self._session.keep_up)
                self.node.pass_signals_on()
                if warning:
                    self._rescues.after_signal()
            elif context.mode is not Mode.SIDECAR and signals.failure_obeys_warning():
                break
            if (conclusion := self._tick_or_fall_back(outcome)) and conclusion.end:
                return conclusion
            alerted = self._sleep(long=self.node.steady and not alerted)
        return Conclusion(End.SIGNALLED)

    def _observe_ranks(self, outcome: Outcome) -> JobView:
        node = self.node
        node.update(outcome)
        if self._session.stranded and self._context.mode is Mode.COMMAND:
            node.summary = replace(node.summary, out_of_reach=True)
        with contained(self._context.events):
            self._rescues.update(node)
        alone = isinstance(self._view, OneNode) and not node.summary.out_of_reach
        if alone and (client := self._session.discover(node.observer.beats(), node.ranks)):
            self._view = ClusterMonitor(self._context, node, self._session, client)
        return self._view

    def _decide(self, proposal: Conclusion) -> Conclusion | None:
        detection = proposal.detection
        decision = proposal.decision
        if proposal.end is None and detection and decision and not self.node.summary.out_of_reach:
            ahead = forecast(detection.verdict, detection.snapshot.ranks, self._context.settings)
            return replace(proposal, decision=replace(decision, forecast=ahead))
        if proposal.end is not End.FAULT or decision:
            return proposal
        if self._context.signals.stops:
            return None  # a scheduler signals the ranks and the watchdog together
        if detection is None:
            return replace(proposal, decision=self._restarts.decide_blindly())
        if detection.verdict.cause is Cause.NODE_LEFT and not proposal.obstacle:
            return Conclusion(End.REGROUP)
        decision = self._restarts.decide(
            detection.verdict,
            detection.snapshot,
            proposal.obstacle,
            can_spare_a_node=self._session.can_spare_a_node(),
        )
        return replace(proposal, decision=decision)

    def _tick_or_fall_back(self, outcome: Outcome) -> Conclusion | None:
        """After an error of our own, the same tick runs on exit codes alone."""
        with contained(self._context.events):
            conclusion = self._ticker.tick(self._observe_ranks(outcome))
            self._context.publisher.failed_ticks = 0
            return conclusion
        self._context.publisher.failed_ticks += 1
        return self._ticker.tick(self._fallback.observe(outcome))

    def _sleep(self, *, long: bool) -> bool:
        """Returns whether a probe's alert has cut it short."""
        alerts = self.node.target.heartbeats.alerts
        signals = self._context.signals
        if not long or self._context.publisher.failed_ticks:
            signals.sleep(TICK_S)
            return False
        period_s = STEADY_TICK_S if isinstance(self._view, OneNode) else CLUSTER_TICK_S
        if alerted := signals.sleep(period_s, alerts.socket.fileno()):
            alerts.clear()
        return alerted

    @property
    def hung(self) -> bool:
        """Returns True if the ranks are not expected to handle the signal that ddpwatch has got."""
        by_hand = self._context.signals.stops[:1] == [signal.SIGINT]
        return policy.is_hung(self._view.verdict, by_hand=by_hand)

    def has_moved(self) -> bool:
        """Says whether this node's ranks have made progress since the last verdict's evidence."""
        verdict = self._context.reporter.verdict
        with contained(self._context.events):
            if verdict and self.node.poll() is not Outcome.FAILED:
                self.node.observe()
                return gate.moved(verdict, self.node.evidence_ranks, self.node.ranks)
        return False

    def withdraw(self) -> None:
        """The last conclusion was not carried out, and `watch` will be called again."""
        self._view.withdraw()
