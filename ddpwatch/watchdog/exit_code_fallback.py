"""The job by its exit codes alone, as torchrun sees it: for a tick that met an error of our own."""

import time
from dataclasses import replace

from ddpwatch.cluster.client import ClusterClient
from ddpwatch.model import Action, Decision, End, Exit, Outcome
from ddpwatch.model.nodes import NodeSummary
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.job_view import Conclusion
from ddpwatch.watchdog.multinode.leader import ANSWER_TIMEOUT_S
from ddpwatch.watchdog.multinode.session import ClusterSession

RECOVERY_S = 1.0  # the error may pass, and the job's end then gets its verdict after all
RESULT_TIMEOUT_S = 2 * ANSWER_TIMEOUT_S  # the leader first waits for this node's snapshot
_NO_RESTART = Decision(Action.KILL, exit_code=Exit.FAILED)


class ExitCodeFallback:
    """A JobView that must not raise, so each use of the cluster is contained."""

    def __init__(self, context: RunContext, session: ClusterSession) -> None:
        self._events = context.events
        self._session = session
        self._outcome = Outcome.RUNNING
        self._ended_s = 0.0
        self._ended_at: float | None = None

    def observe(self, outcome: Outcome) -> "ExitCodeFallback":
        now = time.monotonic()
        self._ended_at = None if outcome is Outcome.RUNNING else self._ended_at or now
        self._outcome = outcome
        self._ended_s = now - (self._ended_at or now)
        return self

    def gather(self) -> None:
        """The other nodes are followed in `commit`."""

    def diagnose(self) -> Conclusion | None:
        if self._ended_s < RECOVERY_S:
            return None
        if self._outcome is Outcome.FAILED:  # one of several nodes can't restart by itself
            return Conclusion(End.FAULT, decision=_NO_RESTART if self._session.client else None)
        return Conclusion(End.REGROUP if self._outcome is Outcome.REGROUP else End.SUCCEEDED)

    def commit(self, proposal: Conclusion | None) -> Conclusion | None:
        client = self._session.client
        with contained(self._events):
            if client and (agreed := self._follow(client)):
                return agreed
        with contained(self._events):
            if client and self._must_stay(client):
                return None
        return proposal

    def show(self) -> None:
        """No rank was observed, so the status keeps the age of its readings."""

    def _follow(self, client: ClusterClient) -> Conclusion | None:
        """Posts a status, so as not to be taken for lost. Returns the leader's result, if any."""
        summary = NodeSummary(self._outcome)
        client.post(replace(client.status, summary=summary, counts=(), command=None))
        self._session.keep_up()
        result = self._session.result
        if result is None or (
            result.end is End.SUCCEEDED and self._outcome is not Outcome.SUCCEEDED
        ):
            return None
        return Conclusion(result.end, decision=result.report.decision if result.report else None)

    def _must_stay(self, client: ClusterClient) -> bool:
        """Returns True while the leader may yet judge the failure, or others may need our store."""
        if client.cut_off:
            return False
        if self._outcome is not Outcome.SUCCEEDED:
            return not client.leads and self._ended_s < RESULT_TIMEOUT_S
        return any(m.status.summary.outcome is Outcome.RUNNING for m in client.view.present)
