"""Stands in for a tick that met an error. Only exit codes count then, as under torchrun."""

import time
from dataclasses import replace

from ddpwatch.cluster.client import ClusterClient
from ddpwatch.model import Outcome
from ddpwatch.model.nodes import AttemptResult, NodeSummary
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.monitor import AttemptEnd
from ddpwatch.watchdog.multinode.leader import ANSWER_S

PASSING_S = 1.0  # an error may pass, and the job's end then gets its verdict after all
RULING_S = 2 * ANSWER_S  # the leader first waits for this node's details


class ExitCodeFallback:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._ended_at: float | None = None

    def tick(self, outcome: Outcome) -> AttemptEnd | None:
        context, client, now = self._context, self._context.coordinator.client, time.monotonic()
        self._ended_at = None if outcome is Outcome.RUNNING else self._ended_at or now
        ended_s = now - (self._ended_at or now)
        with contained(context.events):
            if client and (result := self._keep_in_touch(client, outcome)):
                return AttemptEnd(result.outcome, result.report.decision if result.report else None)
        with contained(context.events):
            if client and _must_stay(client, outcome, ended_s):
                return None
        if ended_s < PASSING_S:
            return None
        restartable = outcome is Outcome.FAILED and not client
        return AttemptEnd(outcome, context.restarts.decide_blindly() if restartable else None)

    def _keep_in_touch(self, client: ClusterClient, outcome: Outcome) -> AttemptResult | None:
        """A node that fell silent would be taken for lost. Returns the ruling that binds it."""
        coordinator, status = self._context.coordinator, client.status
        client.post(replace(status, summary=NodeSummary(outcome), counts=(), command=None))
        coordinator.keep_up()
        result = client.state.result if client.state else None
        early = result and result.outcome is Outcome.SUCCEEDED and outcome is not result.outcome
        return result if coordinator.ruling_stands(client) and not early else None


def _must_stay(client: ClusterClient, outcome: Outcome, ended_s: float) -> bool:
    """The other nodes may yet rule on a failure, or train on with this node's store."""
    if client.cut_off:
        return False
    if outcome is not Outcome.SUCCEEDED:
        return not client.leads and ended_s < RULING_S
    others = (member.status for member in client.members.values() if member.present)
    return any(status.summary.outcome is Outcome.RUNNING for status in others)
