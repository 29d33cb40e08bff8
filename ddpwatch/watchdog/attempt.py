"""Watches one attempt until it succeeds, fails, hangs or is interrupted."""

from ddpwatch import text
from ddpwatch.diagnose import policy
from ddpwatch.model import Outcome, RankSample, Worker
from ddpwatch.watchdog.joint import Joint
from ddpwatch.watchdog.judge import Ending, Judge, OneNode
from ddpwatch.watchdog.node import Node
from ddpwatch.watchdog.parts import Parts

TICK_S = 0.25


class Attempt:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._node = Node(parts)
        self._judge: Judge | Joint = Judge(parts, self._node, OneNode(self._node))

    @property
    def ranks(self) -> tuple[RankSample, ...]:
        return self._node.ranks

    @property
    def hung(self) -> bool:
        """No rank would answer a signal."""
        return policy.is_hung(self._judge.verdict)

    def watch(self) -> Ending:
        parts = self._parts
        while not parts.signals.stops:
            outcome, workers = parts.job.poll()
            if outcome is Outcome.FAILED and parts.job.max_restarts is not None:
                parts.signals.heed_warning()
                if parts.signals.stops:
                    break
            try:
                ending = self._tick(outcome, workers)
            except Exception as error:
                parts.events.once(
                    "watchdog_error",
                    "error",
                    "ddpwatch met an error of its own; the job goes on:"
                    f" {text.redact(repr(error))}",
                )
                ending = None if outcome is Outcome.RUNNING else Ending(outcome)
            if ending:
                return ending
            parts.signals.sleep(TICK_S)
        return Ending(Outcome.RUNNING)

    def _tick(self, outcome: Outcome, workers: list[Worker]) -> Ending | None:
        parts, node = self._parts, self._node
        node.update(outcome, workers)
        if isinstance(self._judge, Judge):
            exchange = parts.team.find(node.observer.beats(), node.ranks)
            self._judge = Joint(parts, node, exchange) if exchange else self._judge
        ending = self._judge.tick()
        parts.board.show(node.snapshot, self._judge.verdict, self._judge.pause)
        if ending and ending.outcome is Outcome.SUCCEEDED:
            node.name_the_unheard()
        return ending
