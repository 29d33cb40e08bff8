"""What the nodes of one job tell each other. Every time in here is an age, never a clock's."""

from dataclasses import dataclass

from ddpwatch.model.base import StrEnum
from ddpwatch.model.calls import Spans
from ddpwatch.model.events import Event, EventName
from ddpwatch.model.gpus import Throttle
from ddpwatch.model.messages import DetailLevel, Effort, End, Outcome
from ddpwatch.model.seats import Seating, SeatLimits
from ddpwatch.model.trends import Slowdown
from ddpwatch.model.verdicts import Action, Decision, Verdict
from ddpwatch.model.waits import Idle
from ddpwatch.model.waste import SharedWaste
from ddpwatch.model.weights import SharedReport


@dataclass(frozen=True, slots=True)
class NodeConfig:
    """A node's place in the job."""

    host: str  # of the store
    port: int
    job: str
    index: int
    count: int  # of the nodes, or a bound on it
    world: int | None = None
    hosts_store: bool = False  # the store runs in this process
    starts_store: bool = False  # and ddpwatch must start it, since there is no agent
    min_nodes: int | None = None  # that an elastic job can go on with; None if it needs all
    seats: SeatLimits | None = None


@dataclass(frozen=True, slots=True)
class NodeSummary:
    """Enough of a node's ranks to tell whether the job has stalled."""

    outcome: Outcome = Outcome.RUNNING
    live: int = 0
    gap_s: float = 0.0  # the longest usual gap
    idle_s: float = 0.0  # of the live rank that last made progress
    waiting_s: float | None = None  # the longest wait for an operation
    blocked_s: float | None = None  # the longest that a rank in a collective call has been idle
    working: bool = False  # some rank is seen to work in a stall
    stopped: bool = False  # every live rank is stopped by a signal
    pause: str | None = None
    stopping: bool = False  # the pause is because a node was signalled
    overheating: bool = False
    clash: bool = False  # two processes claim one rank
    weights: tuple[SharedReport, ...] = ()
    hot: str | None = None  # names a GPU of the job's, under --on-overheat pause
    steps: int = 0  # of the rank that is furthest
    held: int = 0  # ranks, for a GPU to cool
    waste: tuple[SharedWaste, ...] = ()
    idle: Idle | None = None  # of some live rank
    awaits_work: bool = False  # every live rank is idle, or waits for another to pass work on
    out_of_reach: bool = False  # the command has its ranks started elsewhere


@dataclass(frozen=True, slots=True)
class StragglerCounts:
    """One rank's counters, by which the leader finds a straggler."""

    rank: int
    samples: int
    wait_samples: int
    loader_samples: int
    steps: int | None
    collectives: int | None
    throttle: tuple[Throttle, ...] | None = None  # of its GPU, if that is slowed


@dataclass(frozen=True, slots=True)
class SnapshotRequest:
    """The leader's request for every node's details. Each is answered once."""

    number: int = 0
    capture: bool = False
    final: bool = False
    failed: bool = False
    native: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class PackedVerdict:
    """A verdict whose size does not grow with the world: its lists of ranks are spans."""

    verdict: Verdict
    culprits: Spans
    suspects: Spans
    waiting: Spans
    sites: tuple[Spans, ...]


@dataclass(frozen=True, slots=True)
class VerdictReport:
    name: EventName
    packed: PackedVerdict
    decision: Decision
    evidence: int  # the number of the SnapshotRequest that it rests on
    leader: str


@dataclass(frozen=True, slots=True)
class Broadcast:
    """Something for every node to log, once."""

    number: int
    event: Event | None = None
    report: VerdictReport | None = None


@dataclass(frozen=True, slots=True)
class Hold:
    """Every rank must wait once it has taken `step` steps."""

    reason: str
    step: int
    whole: bool = False  # every rank does, so none waits for another


@dataclass(frozen=True, slots=True)
class LeaderCommand:
    detail: DetailLevel = DetailLevel.STATUS
    request: SnapshotRequest | None = None
    pause: str | None = None
    packed: PackedVerdict | None = None  # of the present stall
    broadcasts: tuple[Broadcast, ...] = ()
    unsound: str | None = None  # why no rank may save a rescue
    hold: Hold | None = None
    all_saved: bool = False
    effort: Effort = Effort.NONE  # of the whole job, while it is being stopped


class NodeStage(StrEnum):
    WATCHING = "watching"
    STOPPING = "stopping"  # it was signalled, and its ranks may be saving
    SAVED = "saved"  # it has saved its evidence of the verdict
    READY = "ready"  # its ranks are gone
    LEFT = "left"  # its ranks are gone, and it will start no others
    AWAY = "away"  # it has stopped watching ranks that are not its own to stop

    @property
    def gone(self) -> bool:
        return self in (NodeStage.LEFT, NodeStage.AWAY)


@dataclass(frozen=True, slots=True)
class NodeStatus:
    host: str
    release: str
    attempt: int = 0
    beat: int = 0  # differs in each message
    hosts_store: bool = False  # the store runs in its process
    stage: NodeStage = NodeStage.WATCHING
    ranks: Spans = ()
    world: int | None = None
    summary: NodeSummary = NodeSummary()
    counts: tuple[StragglerCounts, ...] = ()
    slowdown: Slowdown | None = None
    answered: int | None = None  # the request that its details answer
    veto: Decision | None = None  # why it can't restart
    command: LeaderCommand | None = None  # the leader's
    moved: bool = False  # its ranks have made progress since the verdict's evidence
    effort: Effort = Effort.NONE


@dataclass(frozen=True, slots=True)
class AttemptResult:
    """How an attempt ends."""

    end: End
    report: VerdictReport | None = None
    barrier: bool = False  # agents that are not ddpwatch's wait at torch's exit barrier


@dataclass(frozen=True, slots=True)
class ClusterState:
    """The one record that decides. It changes only by the store's compare-and-set."""

    epoch: str  # new whenever the store is
    attempt: int
    restarts: int  # spent from the budget
    leader: int | None = None
    result: AttemptResult | None = None
    veto: Decision | None = None  # the restart that the result promised will not happen
    complete: bool = True  # every node of the last attempt took part in its ending
    seating: Seating | None = None  # once every agent is known to be ddpwatch's
    version: int = 0  # goes up with each change, so that an old state can't be replayed

    @property
    def final(self) -> bool:
        """No attempt will follow."""
        result = self.result
        killed = result and result.report and result.report.decision.action is Action.KILL
        return bool(killed or self.veto or (result and result.end is End.SUCCEEDED))
