"""How the nodes agree, as pure functions: what a node has read goes in, a new state comes out.

All decisions are in one ClusterState in the store, which changes only by compare-and-set. A node
acts on a change only after it has read it back, even the leader that proposed it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ddpwatch.cluster import seating
from ddpwatch.cluster.members import LOST_S, Answer, Member, shortfall
from ddpwatch.model import Action, Decision, Exit
from ddpwatch.model.nodes import AttemptResult, ClusterState, NodeConfig, NodeStage, NodeStatus
from ddpwatch.model.seats import Seating, Spare

STORE_HOST_FIRST_S = 2.0  # for which only the store's node may become the first leader
CLAIM_STAGGER_S = 0.25  # per node index, so that few nodes contend


@dataclass(frozen=True, slots=True)
class ClusterView:
    """What one node knows after a round with the store. `own` is always that node's status."""

    config: NodeConfig
    state: ClusterState | None = None
    members: Mapping[int, Member] = field(default_factory=dict)  # a follower reads only the leader
    answers: Mapping[int, Answer] = field(default_factory=dict)  # to the leader's open request
    unreadable: Mapping[int, str] = field(default_factory=dict)  # why, by node index
    led_s: float = 0.0  # above 0 once it leads and has read every node's status
    leaderless_s: float = 0.0
    sent: NodeStatus | None = None
    spares: tuple[Spare, ...] = ()  # only the leader reads them

    def leads(self, own: NodeStatus) -> bool:
        state = self.state
        return state is not None and (state.leader, state.attempt) == (
            self.config.index,
            own.attempt,
        )

    @property
    def leader(self) -> Member | None:
        """Returns the leader, if that is another node and it has been heard from."""
        index = self.state.leader if self.state else None
        return None if index is None else self.members.get(index)

    @property
    def present(self) -> list[Member]:
        return [member for member in self.members.values() if member.present]

    @property
    def store_is_closing(self) -> bool:
        """The store's node has said that it is leaving, so the store's silence will last."""
        return any(m.status.hosts_store and m.status.stage.gone for m in self.members.values())

    def free_spares(self, own: NodeStatus) -> list[Spare]:
        """Lists the spares that could take a seat in the next attempt."""
        if not (self.state and self.state.seating and self.config.seats):
            return []
        hosts = [own.host, *(member.status.host for member in self.members.values())]
        return seating.usable(self.spares, self.state.seating, hosts)

    def can_spare_a_node(self, own: NodeStatus) -> bool:
        """Says whether the job could go on without one more of its nodes."""
        limits = self.config.seats
        if limits is None or not (self.state and self.state.seating):
            return False
        return len(self.present) + len(self.free_spares(own)) >= limits.least

    def all_past(self, own: NodeStatus, *stages: NodeStage) -> bool:
        """Tells the leader when no node that can be heard is in one of these stages."""
        return self.led_s > 0 and not any(
            m.status.attempt <= own.attempt and m.status.stage in stages for m in self.present
        )

    def standing_result(self, own: NodeStatus, epoch: str | None) -> AttemptResult | None:
        """Returns this attempt's result, unless it was withdrawn, vetoed or left behind."""
        state = self.state
        if state and (state.epoch, state.attempt, state.veto) == (epoch, own.attempt, None):
            return state.result
        return None


def claim_leadership(
    view: ClusterView, own: NodeStatus, stored: ClusterState | None, first: ClusterState
) -> ClusterState | None:
    """Returns the state in which this node leads, if it should try.

    `first` is for an empty store.
    """
    config = view.config
    leader = view.leader
    if own.stage is NodeStage.STOPPING or own.stage.gone:
        return None
    waited_s = view.leaderless_s - min(config.index, 8) * CLAIM_STAGGER_S
    if stored is None or stored.leader is None:
        # The store's node goes first, since nobody could lead without it.
        due = config.hosts_store or waited_s >= STORE_HOST_FIRST_S
    elif stored.leader == config.index or stored != view.state:
        due = False
    elif leader is None:
        due = waited_s >= LOST_S
    elif leader.status.stage is NodeStage.LEFT and stored.final:
        due = False  # it keeps the store up for as long as it leads
    else:
        due = not leader.present or leader.status.attempt > stored.attempt
    state = stored or first
    return replace(state, leader=config.index) if due and state.attempt == own.attempt else None


def free_places(view: ClusterView, own: NodeStatus) -> list[int]:
    """Lists the places at which a node may be admitted. There are none while every rank has one."""
    statuses = [own, *(member.status for member in view.present)]
    world = max(status.world or 0 for status in statuses)
    is_whole = view.config.count >= world > 0 and world <= sum(
        len(range(*span)) for status in statuses for span in status.ranks
    )
    taken = {view.config.index, *(member.index for member in view.present)}
    return [] if is_whole else [index for index in range(view.config.count) if index not in taken]


def seat_all(
    view: ClusterView, own: NodeStatus, stored: ClusterState | None
) -> ClusterState | None:
    """Records that every agent is ddpwatch's, once the leader has heard of each one's ranks."""
    if stored is None or stored != view.state or stored.seating or stored.result:
        return None
    heard = 1 + sum(bool(member.status.ranks) for member in view.members.values())
    is_due = view.config.world and view.leads(own) and heard == view.config.count
    return replace(stored, seating=Seating(heard)) if is_due else None


def after_round(
    view: ClusterView,
    own: NodeStatus,
    state: ClusterState | None,
    heard: Mapping[int, Member | None],
    passed_s: float,
) -> ClusterView:
    """`heard` has each node whose status was read, with None if that was not new."""
    members = {}
    for index, new in heard.items():
        # Between two attempts of an elastic job, an index may pass to another node.
        if new and (view.config.min_nodes is None or new.status.attempt == own.attempt):
            members[index] = new
        elif old := view.members.get(index):
            members[index] = replace(old, unheard_s=old.unheard_s + passed_s)
    if (view.state and view.state.leader) != (state and state.leader):
        view = replace(view, led_s=0.0, leaderless_s=0.0)
    view = replace(view, state=state, members=members)
    return replace(
        view,
        led_s=view.led_s + passed_s if view.leads(own) else 0.0,
        leaderless_s=0.0 if view.leads(own) or view.leader else view.leaderless_s + passed_s,
    )


def record_result(
    view: ClusterView, own: NodeStatus, result: AttemptResult, restarts: int
) -> ClusterState | None:
    """Only the leader ends an attempt, and the first result stands."""
    if view.state and view.leads(own) and view.state.result is None:
        return replace(view.state, result=result, restarts=restarts)
    return None


def withdraw_result(view: ClusterView, own: NodeStatus, decision: Decision) -> ClusterState | None:
    """If any node's ranks have moved since the verdict, the state without it or its restart."""
    if view.state and (own.moved or any(member.status.moved for member in view.present)):
        restarts = view.state.restarts - (decision.action is Action.RESTART)
        return replace(view.state, result=None, restarts=max(0, restarts))
    return None


def _last_attempt(view: ClusterView, own: NodeStatus) -> seating.LastAttempt:
    nodes = [Member(view.config.index, own), *view.members.values()]
    report = view.state and view.state.result and view.state.result.report
    gone = {m.index for m in nodes if m.lost or m.status.stage is NodeStage.LEFT}
    return seating.LastAttempt(
        {member.index: member.status.host for member in nodes},
        gone | set(range(view.config.count)) - {member.index for member in nodes},
        {m.index: m.status.veto.reason for m in nodes if m.status.veto and m.index not in gone},
        report.decision.origin if report else None,
    )


def plan_seats(view: ClusterView, own: NodeStatus) -> seating.Plan | None:
    """Returns None if the job's agents can't change seats, or if too few sound nodes are left."""
    before = view.state.seating if view.state else None
    limits = view.config.seats
    if before is None and len(view.members) + 1 == view.config.count:
        before = Seating(view.config.count)
    if before is None or limits is None:
        return None
    return seating.plan(before, _last_attempt(view, own), view.spares, limits)


def next_attempt(view: ClusterView, own: NodeStatus, *, may_veto: bool) -> ClusterState | None:
    """Gives the leader the next attempt, or a veto of it, once every node's ranks are gone."""
    state = view.state
    config = view.config
    others = list(view.members.values())
    if not (state and view.leads(own) and view.all_past(own, NodeStage.WATCHING, NodeStage.SAVED)):
        return None
    complete = len(others) + 1 == config.count
    after = ClusterState(state.epoch, state.attempt + 1, state.restarts, complete=complete)
    if plan := plan_seats(view, own):
        return replace(after, seating=plan.seating)
    vetoes = [
        replace(veto, reason=f"on {member.name}, {veto.reason}")
        for member in (Member(config.index, own), *others)
        if (veto := member.status.veto)
    ]
    origin = _last_attempt(view, own).origin
    if origin and origin.hardware:
        vetoes.append(Decision(Action.KILL, origin.hardware, Exit.HARDWARE, origin=origin))
    if reason := shortfall(others, config, len(view.free_spares(own))):
        vetoes.append(Decision(Action.KILL, reason))
    if vetoes and may_veto:
        return replace(state, veto=vetoes[0])
    if config.seats and (state.seating or complete):
        return None  # it waits for a node to replace the lost one
    return replace(after, seating=state.seating if config.min_nodes is None else None)


def attempt_on_joining(state: ClusterState, *, by_rendezvous: bool) -> int:
    """A result that a node finds on arrival is not about its ranks, unless it met the others."""
    return state.attempt + (state.result is not None and not by_rendezvous)
