"""The steps that all nodes take together when an attempt ends: signal, restart, or leave."""

from collections.abc import Callable
from dataclasses import replace

from ddpwatch.cluster.client import ClusterClient
from ddpwatch.cluster.members import LOST_S
from ddpwatch.cluster.seating import Plan
from ddpwatch.cluster.state import next_attempt, plan_seats, withdraw_result
from ddpwatch.diagnose.gate.grace import WRITE_LIMIT_S
from ddpwatch.model import Action, Decision, Effort
from ddpwatch.model.nodes import LeaderCommand, NodeStage
from ddpwatch.model.seats import Seating
from ddpwatch.watchdog.context import Mode, RunContext
from ddpwatch.watchdog.multinode.session import ClusterSession

WRITE_BEFORE_SIGNAL_S = 60.0
ALL_SAVED_S = 2 * WRITE_BEFORE_SIGNAL_S + LOST_S  # the evidence, and then a checkpoint
ALL_READY_S = 900.0  # a node may wait 300 s for a write, and 300 s for a hot GPU
SPARES_LEAVE_S = 3.0
LEAVE_S = 15.0
HASTY_LEAVE_S = 0.7


class RestartCoordinator:
    """Called by run.py. Each wait ends at its limit, on a signal, or when the store is lost."""

    def __init__(self, context: RunContext, session: ClusterSession) -> None:
        self._context = context
        self._session = session
        self._signals = context.signals
        self.exit_code: int | None = None  # the run's, once it is known
        self._sidecar = context.mode is Mode.SIDECAR

    def await_evidence(self, has_moved: Callable[[], bool], decision: Decision) -> bool:
        """Ranks fail as soon as one peer dies, so none is signalled before all nodes have saved.

        False if the verdict is withdrawn, because the ranks of some node have moved meanwhile.
        """
        session = self._session
        client = self._session.client
        if self._signals.stops:
            return True
        if client is None or session.result is None:
            return not has_moved()

        def settled() -> bool:
            view = client.view
            moved = client.status.moved or has_moved()
            if session.result is None:
                return True
            own = replace(client.status, stage=NodeStage.SAVED, answered=None, moved=moved)
            client.post(replace(own, effort=Effort.WORKING), urgent=own != client.status)
            if not view.leads(own):
                command = view.leader and view.leader.status.command
                return bool(command and command.all_saved)
            if not view.all_past(own, NodeStage.WATCHING):
                return False
            client.propose(view.state, withdrawn := withdraw_result(view, own, decision))
            return withdrawn is None

        used = session.restarts.used
        session.wait(client, settled, ALL_SAVED_S)
        state = client.view.state
        own = client.status
        if state and (state.epoch, state.attempt, state.result) == (
            session.epoch,
            own.attempt,
            None,
        ):
            resumed = replace(own, stage=NodeStage.WATCHING, moved=False, effort=Effort.NONE)
            client.post(resumed, urgent=True)
            session.restarts.used = used
            return False
        if client.leads:
            command = LeaderCommand(all_saved=True, effort=Effort.WORKING)
            client.post(replace(own, command=command), urgent=True)
        return True

    def agree(self, veto: Decision | None = None) -> Decision | None:
        """Agrees on another attempt, once the ranks are gone."""
        session = self._session
        client = self._session.client
        if client is None or not client.connection.rounds:
            return veto
        attempt = client.status.attempt
        epoch = session.epoch
        session.enter(client, NodeStage.READY, veto)

        plans: dict[Seating, Plan] = {}

        def settled() -> bool:
            view = client.view
            if view.standing_result(client.status, session.epoch) is None:
                return True
            after = next_attempt(view, client.status, may_veto=not self._sidecar)
            if after and (plan := plan_seats(view, client.status)):
                plans[plan.seating] = plan
            client.propose(view.state, after)
            return False

        seats = client.config.seats
        session.wait(client, settled, max(ALL_READY_S, seats.wait_s if seats else 0))
        state = client.view.state
        if state and state.epoch == epoch and state.attempt > attempt:
            session.complete = state.complete
            for event in plans[state.seating].events if state.seating in plans else ():
                self._context.emit(event)
            return None if seats and state.seating else veto
        session.epoch = None  # whatever the others decide from here on is not about its next ranks
        lost = Decision(Action.KILL, "the other nodes can't be reached")
        return (state and state.veto) or veto or lost

    def after_last_attempt(self) -> None:
        """A sidecar outlives the job, and must be ready for the next trainer."""
        client = self._session.client
        if client and self._sidecar and not self._signals.stops:
            if self.agree() is None:
                self._session.reset_status(client)
            self._session.enter(client, NodeStage.AWAY)

    def join_exit_barrier(self) -> None:
        """Call it after a success.

        An agent that is not ddpwatch's waits for this one at torch's barrier.
        """
        client = self._session.client
        rendezvous = self._session.rendezvous
        result = client and client.view.state and client.view.state.result
        if rendezvous and (not client or (result and result.barrier)):
            rendezvous.part()

    def leave(self) -> None:
        """Tells the other nodes; and if the store ends with this process, waits until they know."""
        session = self._session
        client = self._session.client
        if client is None:
            return
        concluded = client.view.state and client.view.state.result and not self._signals.stops
        if client.leads and concluded and session.rendezvous:
            session.rendezvous.close()
        if concluded:  # a scheduler may end every node as soon as one exits, so let writers finish
            session.wait(client, lambda: not session.job_effort(client), WRITE_LIMIT_S)
        session.enter(client, NodeStage.AWAY if self._sidecar else NodeStage.LEFT)
        session.wait(client, lambda: _is_heard(client), LEAVE_S if concluded else HASTY_LEAVE_S)
        if concluded and client.leads and (bench := client.bench):
            bench.exit_code = self.exit_code
            rounds = client.connection.rounds
            session.wait(client, lambda: _spares_know(client, rounds), SPARES_LEAVE_S)
        client.connection.close()


def _spares_know(client: ClusterClient, rounds_before: int) -> bool:
    """Keeps the store up for ten rounds, in which each spare makes several of its own."""
    is_written = client.connection.rounds > rounds_before + 1
    has_spares = client.bench is not None and client.bench.waiting > 0
    return is_written and (not has_spares or client.connection.rounds > rounds_before + 10)


def _is_heard(client: ClusterClient) -> bool:
    view = client.view
    if view.sent is None or view.sent.stage is not client.status.stage:
        return not client.connection.rounds
    return not client.leads or not view.present
