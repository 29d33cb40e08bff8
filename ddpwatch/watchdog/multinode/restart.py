"""A node's dealings with the others between attempts. On one node, every method does nothing."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from ddpwatch import __version__, text
from ddpwatch.cluster import members, node_config
from ddpwatch.cluster.client import ClusterClient
from ddpwatch.cluster.members import LOST_S
from ddpwatch.diagnose.gate.grace import WRITE_LIMIT_S
from ddpwatch.diagnose.restarts import Restarts
from ddpwatch.jobs.job import Job
from ddpwatch.jobs.signals import Signals
from ddpwatch.model import Action, Decision, Effort, Event, EventName, RankSample
from ddpwatch.model.nodes import ClusterState, LeaderCommand, NodeConfig, NodeStage, NodeStatus
from ddpwatch.observe.heartbeats import Heartbeat
from ddpwatch.report.events.log import EventLog
from ddpwatch.settings import Settings
from ddpwatch.watchdog.errors import contained

SETTLE_S = 2.0  # for all of a node's ranks to show up, once they have joined their group
WRITE_BEFORE_SIGNAL_S = 60.0
SAVE_S = WRITE_BEFORE_SIGNAL_S + LOST_S
READY_S = 900.0  # a node that is heard from is ready sooner: a write and a hot GPU get 300 each
PARTING_S, HASTY_S, LAST_WORD_S = 15.0, 0.7, 4.0


class RestartCoordinator:
    def __init__(
        self, settings: Settings, job: Job, restarts: Restarts, events: EventLog, signals: Signals
    ) -> None:
        self._settings, self._job, self._restarts = settings, job, restarts
        self._events, self._signals = events, signals
        self.client: ClusterClient | None = None
        self._epoch: str | None = None
        self._partial_since: float | None = None
        self._stopping_since: float | None = None
        self._told = False  # its own variables give its seat
        self._cut_off = False
        self._complete = False  # every node took part in the last ending

    @property
    def _starts_ranks(self) -> bool:
        return self._job.max_restarts is not None

    def meet(self) -> None:
        """Before each attempt. Afterwards the attempt has the number that all nodes use."""
        rendezvous, before = self._job.rendezvous, self.client
        config = (
            rendezvous.meet(self._events.identity.attempt, together=self._complete)
            if rendezvous
            else None
        )
        if not rendezvous and not before:
            config = node_config.from_variables(os.environ, self._settings.store)
            self._told = config is not None
        if config and (not before or config != before.config or config.least is not None):
            self._sit(config)
        elif before:
            self._renew(before)
        client = self.client
        if rendezvous and client:
            self._wait(client, lambda: client.connection.rounds > 0, LOST_S)
            self._events.identity.attempt = client.status.attempt

    def _sit(self, config: NodeConfig) -> None:
        before = self.client
        status = NodeStatus(
            self._events.identity.node,
            __version__,
            self._events.identity.attempt,
            world=config.world,
        )
        spare = range(config.count, before.config.count if before else 0)
        self.client = ClusterClient(
            config, self._settings.token, status, self._restarts.used, spare
        )
        self._epoch = None
        if before:
            before.connection.close()

    def _renew(self, client: ClusterClient) -> None:
        old, state = client.status, client.state
        attempt = state.attempt if state and self.knows(state) else self._events.identity.attempt
        client.post(NodeStatus(old.host, old.release, attempt, ranks=old.ranks, world=old.world))

    def find(self, beats: Sequence[Heartbeat], ranks: Sequence[RankSample]) -> ClusterClient | None:
        """The exchange, once the job is known to have other nodes."""
        if self._job.rendezvous or self._told:
            return self.client
        store, now = self._settings.store, time.monotonic()
        config = next(
            filter(None, (node_config.from_variables(b.place, store) for b in beats)), None
        )
        world = max((beat.world or 0 for beat in beats), default=0)
        if len(ranks) >= world or not all(rank.distributed and rank.alive for rank in ranks):
            self._partial_since = None
        elif self._partial_since is None:
            self._partial_since = now
        elif config is None and now - self._partial_since >= SETTLE_S:
            config = node_config.from_ranks(
                beats[0].place, store, [rank.rank for rank in ranks], world
            )
        # A sidecar's next trainer may have met the others at another address.
        if config and not (self.client and config == self.client.config):
            self._sit(config)
        return self.client

    def knows(self, state: ClusterState) -> bool:
        return state.epoch == self._epoch

    def keep_up(self) -> None:
        """Each tick: mind the link, and take the numbers of a ledger that is new to this node."""
        client = self.client
        if client is None:
            return
        client.connection.tend()
        client.post(self._with_effort(client))
        self._mind_link(client)
        state, status = client.state, client.status
        if state is None:
            return
        # A trainer that ddpwatch does not start may have been restarted along with the others.
        behind = not self._starts_ranks and state.attempt > status.attempt
        if not self.knows(state) or (behind and status.stage is NodeStage.WATCHING):
            # An ending that it finds on arrival is not about its ranks, unless it met the others.
            attempt = state.attempt + (state.result is not None and not self._job.rendezvous)
            self._epoch = state.epoch
            client.post(replace(status, attempt=attempt), urgent=True)
        if not client.leads or state.restarts > self._restarts.used:
            self._restarts.used = state.restarts

    def _with_effort(self, client: ClusterClient) -> NodeStatus:
        """While the job is being stopped, the leader passes on whether any node still works."""
        status = client.status
        if not client.leads or status.stage is NodeStage.WATCHING:
            return status
        efforts = (member.status.effort for member in client.members.values() if member.present)
        effort = max([status.effort, *efforts])
        return replace(status, command=replace(status.command or LeaderCommand(), effort=effort))

    def _effort(self, client: ClusterClient) -> Effort:
        leader = client.leader
        status = leader.status if leader and leader.unheard_s < LOST_S else client.status
        return status.command.effort if status.command and not client.cut_off else Effort.NONE

    def share_effort(self, own: Effort) -> Effort:
        """Returns the whole job's: ranks here may wait in a barrier for a writer elsewhere."""
        client = self.client
        if client is None:
            return own
        client.post(replace(client.status, effort=own), urgent=own != client.status.effort)
        self.keep_up()
        return self._effort(client)

    def _mind_link(self, client: ClusterClient) -> None:
        before, self._cut_off = self._cut_off, client.cut_off
        store = f"the store at {client.config.host}:{client.config.port}"
        if self._cut_off and not before and not client.deserted:
            why = text.shorten(client.connection.error or "it is silent", 200)
            self._events.emit(
                Event(
                    EventName.STORE_LOST,
                    f"{store} does not answer ({why}), so this node sees only its own ranks",
                )
            )
        elif before and not self._cut_off:
            self._events.emit(
                Event(EventName.STORE_FOUND, f"{store} answers; all nodes are in sight")
            )

    def _wait(self, client: ClusterClient, done: Callable[[], bool], limit_s: float) -> None:
        deadline, stops = time.monotonic() + limit_s, len(self._signals.stops)
        while True:
            self.keep_up()
            if done() or client.cut_off or time.monotonic() > deadline:
                return
            if len(self._signals.stops) > stops:
                return
            self._signals.sleep(0.03)

    def _enter(self, client: ClusterClient, stage: NodeStage, veto: Decision | None = None) -> None:
        status = replace(client.status, stage=stage, veto=veto, answered=None)
        client.post(replace(status, effort=Effort.NONE), urgent=True)

    def ruling_stands(self, client: ClusterClient) -> bool:
        state = client.state
        if state is None or not self.knows(state) or state.attempt != client.status.attempt:
            return False
        return state.result is not None and state.veto is None

    def stopping(self) -> None:
        """This node was signalled: the others must not take its ranks' end for a fault."""
        self._stopping_since = time.monotonic()
        if self.client and self._starts_ranks:
            self._enter(self.client, NodeStage.STOPPING)

    def must_go(self, *, failed: bool) -> bool:
        """Whether a sidecar that was signalled has waited long enough for the leader's word."""
        since = self._stopping_since
        return since is not None and (not failed or time.monotonic() - since >= LAST_WORD_S)

    def await_saves(self, has_moved: Callable[[], bool], decision: Decision) -> bool:
        """Ranks fail as soon as one peer dies, so none is signalled before all nodes have saved.

        False if the verdict is withdrawn, because the ranks of some node have moved meanwhile.
        """
        client = self.client
        if self._signals.stops:
            return True
        if client is None or not self.ruling_stands(client):
            withdrawn = has_moved()
        else:
            withdrawn = self._agree_on_signal(client, has_moved, decision)
        if withdrawn:
            self._restarts.withdraw(decision)
        return not withdrawn

    def _agree_on_signal(
        self, client: ClusterClient, has_moved: Callable[[], bool], decision: Decision
    ) -> bool:
        """Returns whether the leader has withdrawn its ruling."""

        def settled() -> bool:
            state, moved = client.state, client.status.moved or has_moved()
            if state is None or not self.ruling_stands(client):
                return True
            status = replace(client.status, stage=NodeStage.SAVED, answered=None, moved=moved)
            client.post(replace(status, effort=Effort.WORKING), urgent=status != client.status)
            if not client.leads:
                command = client.leader and client.leader.status.command
                return bool(command and command.all_saved)
            if not client.all_past(NodeStage.WATCHING):
                return False
            if not moved and not any(m.present and m.status.moved for m in client.members.values()):
                return True
            spent = state.restarts - (decision.action is Action.RESTART)
            client.propose(state, replace(state, result=None, restarts=max(0, spent)))
            return False

        used = self._restarts.used
        self._wait(client, settled, SAVE_S)
        state, status = client.state, client.status
        if state and self.knows(state) and (state.attempt, state.result) == (status.attempt, None):
            resumed = replace(status, stage=NodeStage.WATCHING, moved=False, effort=Effort.NONE)
            client.post(resumed, urgent=True)
            self._restarts.used = used
            return True
        if client.leads:
            command = LeaderCommand(all_saved=True, effort=Effort.WORKING)
            client.post(replace(status, command=command), urgent=True)
        return False

    def agree(self, veto: Decision | None = None) -> Decision | None:
        """With the ranks gone, agree on another attempt. Returns the decision against, if any."""
        client = self.client
        if client is None or not client.connection.rounds:
            return veto
        attempt, epoch = client.status.attempt, self._epoch
        self._enter(client, NodeStage.READY, veto)

        def settled() -> bool:
            state = client.state
            if state is None or not self.ruling_stands(client):
                return True
            if client.leads and client.all_past(NodeStage.WATCHING, NodeStage.SAVED):
                client.propose(state, self._next(client, state))
            return False

        self._wait(client, settled, READY_S)
        state = client.state
        if state and state.epoch == epoch and state.attempt > attempt:
            self._complete = state.complete
            return veto
        self._epoch = None  # whatever the others decide from here on is not about its next ranks
        lost = Decision(Action.KILL, "the other nodes can't be reached")
        return (state and state.veto) or veto or lost

    def move_on(self) -> None:
        """After the last attempt. A sidecar outlives it, and must be ready for a next trainer."""
        client = self.client
        if client is None or self._starts_ranks or self._signals.stops:
            return
        if self.agree() is None:
            self._renew(client)
        self._enter(client, NodeStage.AWAY)

    def _next(self, client: ClusterClient, state: ClusterState) -> ClusterState:
        others = list(client.members.values())
        vetoes = [(f"node {client.config.index} ({client.status.host})", client.status.veto)]
        vetoes += [(member.name, member.status.veto) for member in others]
        against = next(
            (replace(v, reason=f"on {name}, {v.reason}") for name, v in vetoes if v), None
        )
        if reason := members.shortfall(others, client.config):
            against = against or Decision(Action.KILL, reason)
        if against and self._starts_ranks:
            return replace(state, veto=against)
        complete = len(others) + 1 == client.config.count
        return ClusterState(state.epoch, state.attempt + 1, state.restarts, complete=complete)

    def part(self) -> None:
        """After success. An agent that is not ddpwatch's waits for this one at torch's barrier."""
        client, rendezvous = self.client, self._job.rendezvous
        result = client and client.state and client.state.result
        if rendezvous and (not client or (result and result.barrier)):
            rendezvous.part()

    def close(self) -> None:
        with contained(self._events):
            if self.client:
                self._leave(self.client)

    def _leave(self, client: ClusterClient) -> None:
        """Say so, and if the store ends with this process, let the others hear it first."""
        ruled = client.state and client.state.result and not self._signals.stops
        if client.leads and ruled and self._job.rendezvous:
            self._job.rendezvous.close()
        if ruled:  # a scheduler may end every node as soon as one fails
            self._wait(client, lambda: not self._effort(client), WRITE_LIMIT_S)
        self._enter(client, NodeStage.LEFT if self._starts_ranks else NodeStage.AWAY)
        last = client.status.stage

        def heard() -> bool:
            if client.sent is None or client.sent.stage is not last:
                return not client.connection.rounds
            return not client.leads or not any(m.present for m in client.members.values())

        self._wait(client, heard, PARTING_S if ruled else HASTY_S)
        client.connection.close()
