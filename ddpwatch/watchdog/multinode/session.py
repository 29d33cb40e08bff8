"""This node's membership of a job on several nodes. On one node, every method does nothing."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from ddpwatch import __version__, text
from ddpwatch.cluster import node_config
from ddpwatch.cluster.client import ClusterClient
from ddpwatch.cluster.keyring import Keyring
from ddpwatch.cluster.members import LOST_S
from ddpwatch.cluster.seating import seat_after
from ddpwatch.cluster.state import attempt_on_joining
from ddpwatch.diagnose.alarms import blind_spots
from ddpwatch.diagnose.decide.restarts import Restarts
from ddpwatch.jobs.job import SPARE, Rendezvous
from ddpwatch.model import Decision, Effort, Event, EventName, RankSample
from ddpwatch.model.nodes import AttemptResult, LeaderCommand, NodeConfig, NodeStage, NodeStatus
from ddpwatch.observe.heartbeats import Heartbeat
from ddpwatch.probe.system import tasks
from ddpwatch.watchdog.context import Mode, RunContext
from ddpwatch.watchdog.multinode.bench import await_seat

RANKS_APPEAR_S = 2.0  # for all of a node's ranks to report, once they have joined their group
LAST_RESULT_S = 4.0


class ClusterSession:
    """Lasts for the run, on the loop's thread, which must call `keep_up` in every wait."""

    def __init__(
        self, context: RunContext, rendezvous: Rendezvous | None, restarts: Restarts
    ) -> None:
        self._context = context
        self.rendezvous = rendezvous
        self.restarts = restarts
        self._identity = context.identity
        self._sidecar = context.mode is Mode.SIDECAR
        self.client: ClusterClient | None = None
        self.epoch: str | None = None  # of the state whose attempt number this node has taken
        self.complete = False  # every node took part in the last attempt's end
        self.stranded = False  # this task has peers, and no address at which to meet them
        self._configured = context.mode is Mode.TORCHRUN  # so the ranks need not be asked
        self._task = tasks.find(os.environ)
        self._partial_since: float | None = None
        self._stopping_since: float | None = None
        self._cut_off = False
        self._keyring: tuple[object, Keyring] | None = None  # with the store that it is for

    @property
    def result(self) -> AttemptResult | None:
        """Returns how the nodes have agreed to end this attempt, if they have."""
        client = self.client
        return client.view.standing_result(client.status, self.epoch) if client else None

    def join(self) -> None:
        """Call it before each attempt.

        Under torchrun, it also takes the attempt number that all use.
        """
        before = self.client
        config = None
        if self.rendezvous:
            config = self._meet(self.rendezvous)
        elif not before:
            config = node_config.from_variables(
                os.environ, self._context.settings.store, self._task
            )
            self._configured = config is not None
        if config and (not before or config != before.config or config.min_nodes is not None):
            self._connect(config)
        elif before:
            self.reset_status(before)
        if self.rendezvous and (client := self.client):
            self.wait(client, lambda: client.connection.rounds > 0, LOST_S)
            self._identity.attempt = client.status.attempt

    def _meet(self, rendezvous: Rendezvous) -> NodeConfig | None:
        """Takes the seat that the last leader has given this node, or else waits for one."""
        client = self.client
        state = client.view.state if client and client.config.seats else None
        if client is None or state is None or state.seating is None:
            config = rendezvous.meet(self._identity.attempt, together=self.complete)
            is_spare = config is not None and config.index == SPARE
            return self._wait_as_spare(rendezvous, config, retired=False) if is_spare else config
        index = client.config.index
        is_next = state.attempt == client.status.attempt + 1
        if is_next and (seat := seat_after(state.seating, index)) is not None:
            self._identity.attempt = state.attempt
            return rendezvous.take_seat(f"{state.epoch}.{state.attempt}", seat, state.seating.count)
        self.client = None
        client.connection.close()
        retired = is_next and index in state.seating.retired
        return self._wait_as_spare(rendezvous, client.config, retired=retired)

    def _wait_as_spare(
        self, rendezvous: Rendezvous, config: NodeConfig | None, *, retired: bool
    ) -> NodeConfig | None:
        assert config
        keyring = self._keyring_for(config)
        summons = await_seat(self._context, config, keyring, retired=retired)
        keyring.take(summons.secret)
        self._identity.attempt = summons.attempt
        meeting = f"{summons.epoch}.{summons.attempt}"
        return rendezvous.take_seat(meeting, summons.seat, summons.count)

    def _keyring_for(self, config: NodeConfig) -> Keyring:
        store = config.host, config.port, config.job
        if self._keyring is None or self._keyring[0] != store:
            self._keyring = store, Keyring(config.job, self._context.settings.token)
        return self._keyring[1]

    def can_spare_a_node(self) -> bool:
        return self.client is not None and self.client.view.can_spare_a_node(self.client.status)

    def is_on_trial(self) -> bool:
        """Says whether this node has been given other ranks, to see if it still fails."""
        state = self.client and self.client.view.state
        streak = state and state.seating and state.seating.streak
        if not (self.client and streak):
            return False
        return streak.former_seat is not None and streak.node == self.client.config.index

    def discover(
        self, beats: Sequence[Heartbeat], ranks: Sequence[RankSample]
    ) -> ClusterClient | None:
        """Returns the client, once the job is known to have other nodes, if only from its ranks."""
        if self._configured:
            return self.client
        store = self._context.settings.store
        now = time.monotonic()
        found = (node_config.from_variables(beat.place, store, self._task) for beat in beats)
        config = next(filter(None, found), None)
        world = max((beat.world or 0 for beat in beats), default=0)
        # With a task for each rank, no other rank will appear here.
        appear_s = 0.0 if self._task and self._task.total == world else RANKS_APPEAR_S
        if len(ranks) >= world or not all(rank.distributed and rank.alive for rank in ranks):
            self._partial_since = None
        elif self._partial_since is None:
            self._partial_since = now
        elif config is None and now - self._partial_since >= appear_s:
            config = node_config.from_ranks(beats[0].place, store, [r.rank for r in ranks], world)
            if config is None and self._task:
                self.stranded = True
                self._context.events.once(blind_spots.no_store())
        # A sidecar's next trainer may have met the others at another address.
        if config and not (self.client and config == self.client.config):
            self._connect(config)
        return self.client

    def _connect(self, config: NodeConfig) -> None:
        before = self.client
        keyring = self._keyring_for(config)
        status = NodeStatus(
            self._identity.node, __version__, self._identity.attempt, world=config.world
        )
        stale = range(config.count, before.config.count if before else 0)
        self.client = ClusterClient(config, keyring, status, self.restarts.used, stale)
        self.epoch = None
        if before:
            before.connection.close()

    def reset_status(self, client: ClusterClient) -> None:
        old = client.status
        state = client.view.state
        attempt = state.attempt if state and state.epoch == self.epoch else self._identity.attempt
        client.post(NodeStatus(old.host, old.release, attempt, ranks=old.ranks, world=old.world))

    def enter(self, client: ClusterClient, stage: NodeStage, veto: Decision | None = None) -> None:
        status = replace(client.status, stage=stage, veto=veto, answered=None, effort=Effort.NONE)
        client.post(status, urgent=True)

    def keep_up(self) -> None:
        """Shows that this node is alive, and takes the store's attempt and restart counts."""
        client = self.client
        if client is None:
            return
        client.connection.check()
        view = client.view
        status = client.status
        if view.leads(status) and status.stage is not NodeStage.WATCHING:
            # While the job is being stopped, the leader tells all whether any node still works.
            effort = max([status.effort, *(member.status.effort for member in view.present)])
            status = replace(
                status, command=replace(status.command or LeaderCommand(), effort=effort)
            )
        client.post(status)
        self._report_connection(client)
        if (state := view.state) is None:
            return
        # A sidecar's trainer may have been restarted along with the other nodes'.
        behind = self._sidecar and state.attempt > status.attempt
        if state.epoch != self.epoch or (behind and status.stage is NodeStage.WATCHING):
            attempt = attempt_on_joining(state, by_rendezvous=self._context.mode is Mode.TORCHRUN)
            self.epoch = state.epoch
            client.post(replace(status, attempt=attempt), urgent=True)
        if state.seating or state.result or client.config.world is None:
            self._context.publisher.shared_id = self._context.publisher.shared_id or state.epoch
        if not view.leads(client.status) or state.restarts > self.restarts.used:
            self.restarts.used = state.restarts

    def _report_connection(self, client: ClusterClient) -> None:
        before = self._cut_off
        self._cut_off = client.cut_off
        store = f"the store at {client.config.host}:{client.config.port}"
        if self._cut_off and not before and not client.view.store_is_closing:
            why = text.shorten(client.connection.error or "it is silent", 200)
            message = f"{store} does not answer ({why}), so this node sees only its own ranks"
            self._context.emit(Event(EventName.STORE_LOST, message))
        elif before and not self._cut_off:
            self._context.emit(
                Event(EventName.STORE_FOUND, f"{store} answers; all nodes are in sight")
            )

    def wait(self, client: ClusterClient, done: Callable[[], bool], limit_s: float) -> None:
        """Waits until it is done, the store is lost, the time is up, or a new signal comes."""
        signals = self._context.signals
        deadline = time.monotonic() + limit_s
        stops = len(signals.stops)
        while True:
            self.keep_up()
            if (
                done()
                or client.cut_off
                or time.monotonic() > deadline
                or len(signals.stops) > stops
            ):
                return
            signals.sleep(0.03)

    def job_effort(self, client: ClusterClient) -> Effort:
        leader = client.view.leader
        status = leader.status if leader and leader.unheard_s < LOST_S else client.status
        return status.command.effort if status.command and not client.cut_off else Effort.NONE

    def share_effort(self, own: Effort) -> Effort:
        """Returns the whole job's: ranks here may wait in a barrier for a writer elsewhere."""
        if (client := self.client) is None:
            return own
        client.post(replace(client.status, effort=own), urgent=own != client.status.effort)
        self.keep_up()
        return self.job_effort(client)

    def announce_stop(self) -> None:
        """This node was signalled, so the others must not take its ranks' end for a fault."""
        self._stopping_since = time.monotonic()
        if self.client and not self._sidecar:
            self.enter(self.client, NodeStage.STOPPING)

    def must_go(self, *, failed: bool) -> bool:
        """Says whether a sidecar that got a signal has waited long enough for the leader."""
        since = self._stopping_since
        return since is not None and (not failed or time.monotonic() - since >= LAST_RESULT_S)
