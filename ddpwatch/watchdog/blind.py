"""Stands in for a tick that met an error. Only exit codes count then, as under torchrun."""

import time
from dataclasses import replace

from ddpwatch.cluster.exchange import Exchange
from ddpwatch.model import Outcome
from ddpwatch.model.nodes import Pulse, Ruling
from ddpwatch.watchdog.guard import contained
from ddpwatch.watchdog.judge import Ending
from ddpwatch.watchdog.lead import ANSWER_S
from ddpwatch.watchdog.parts import Parts

PASSING_S = 1.0  # an error may pass, and the job's end then gets its verdict after all
RULING_S = 2 * ANSWER_S  # the leader first waits for this node's details


class Blind:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._ended_at: float | None = None

    def tick(self, outcome: Outcome) -> Ending | None:
        parts, exchange, now = self._parts, self._parts.team.exchange, time.monotonic()
        self._ended_at = None if outcome is Outcome.RUNNING else self._ended_at or now
        ended_s = now - (self._ended_at or now)
        with contained(parts.events):
            if exchange and (ruling := self._keep_in_touch(exchange, outcome)):
                return Ending(ruling.outcome, ruling.report.decision if ruling.report else None)
        with contained(parts.events):
            if exchange and _must_stay(exchange, outcome, ended_s):
                return None
        if ended_s < PASSING_S:
            return None
        restartable = outcome is Outcome.FAILED and not exchange
        return Ending(outcome, parts.restarts.decide_blindly() if restartable else None)

    def _keep_in_touch(self, exchange: Exchange, outcome: Outcome) -> Ruling | None:
        """A node that fell silent would be taken for lost. Returns the ruling that binds it."""
        team, status = self._parts.team, exchange.status
        exchange.post(replace(status, pulse=Pulse(outcome), tallies=(), orders=None))
        team.keep_up()
        ruling = exchange.ledger.ruling if exchange.ledger else None
        early = ruling and ruling.outcome is Outcome.SUCCEEDED and outcome is not ruling.outcome
        return ruling if team.ruling_stands(exchange) and not early else None


def _must_stay(exchange: Exchange, outcome: Outcome, ended_s: float) -> bool:
    """The other nodes may yet rule on a failure, or train on with this node's store."""
    if exchange.cut_off:
        return False
    if outcome is not Outcome.SUCCEEDED:
        return not exchange.leads and ended_s < RULING_S
    others = (member.status for member in exchange.members.values() if member.present)
    return any(status.pulse.outcome is Outcome.RUNNING for status in others)
