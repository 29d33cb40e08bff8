"""From evidence to action: snapshot, verdict, decision and incident."""

from dataclasses import dataclass, field
from enum import IntEnum

from ddpwatch.model.base import StrEnum
from ddpwatch.model.calls import FirstDifference
from ddpwatch.model.causes import Cause
from ddpwatch.model.failures import Failure, Frame
from ddpwatch.model.gpus import GpuSample
from ddpwatch.model.links import LinkFault
from ddpwatch.model.ranks import Phase, RankSample
from ddpwatch.model.rescues import WorkAtRisk
from ddpwatch.model.seats import Origin
from ddpwatch.model.weights import Ruin

SCHEMA = 1


class Exit(IntEnum):
    SUCCESS = 0
    FAILED = 1
    USAGE = 2
    HARDWARE = 75
    RUINED = 122
    HUNG_AT_EXIT = 123
    HUNG = 124


class Tier(StrEnum):
    PAUSED = "paused"
    DEADLOCK = "deadlock"
    WORKING = "working"
    STUCK = "stuck"
    SILENT = "silent"
    CRASH = "crash"
    RUINED = "ruined"


class Action(StrEnum):
    REPORT = "report"
    KILL = "kill"
    RESTART = "restart"


class Retry(StrEnum):
    """Whether a restart can help."""

    YES = "yes"
    MAYBE = "maybe"
    NO = "no"
    ELSEWHERE = "elsewhere"
    NEVER = "never"  # the job cannot even start, so restarts are not spent on it


@dataclass(frozen=True, slots=True)
class Block:
    """A loop or a condition that decides whether a line of source runs."""

    line: int
    loop: bool
    condition: str = ""  # its source, with secrets masked; for a loop, only `True`
    taken: bool = True  # False in an `else`, or after a body that returns or continues


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Everything that a diagnosis may use."""

    ranks: tuple[RankSample, ...]
    gpus: tuple[GpuSample, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    failed: bool = False  # the launcher says that the job failed
    overheating: tuple[int, ...] = ()  # GPUs, by index, for which the job is to be ended
    cut_off: bool = False  # this node has lost the store, and so sight of every other
    # By `file:line`, outermost first, for the frames at and inside which the ranks' stacks part
    blocks: dict[str, tuple[Block, ...]] = field(default_factory=dict)
    ruin: Ruin | None = None  # for which the job is to be ended
    difference: FirstDifference | None = None
    links: tuple[LinkFault, ...] = ()


@dataclass(frozen=True, slots=True)
class Where:
    rank: int
    phase: Phase
    file: str
    line: int
    function: str
    code: str | None = None


@dataclass(frozen=True, slots=True)
class Site:
    """Ranks that stand at one place, for display."""

    ranks: tuple[int, ...]
    waiting: bool
    where: Where | None
    callers: tuple[Frame, ...] = ()  # in the user's code, innermost first; none for waiters


@dataclass(frozen=True, slots=True)
class Verdict:
    tier: Tier
    cause: Cause
    culprits: tuple[int, ...] = ()
    suspects: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()
    where: tuple[Where, ...] = ()
    summary: str = ""
    advice: str = ""
    exception: Failure | None = None
    gpu: str | None = None
    unseen: str | None = None
    retry: Retry = Retry.YES
    sites: tuple[Site, ...] = ()
    stalled_s: float = 0.0  # since the ranks in question made progress
    quiet_s: float = 0.0  # since they were seen to work
    timeout_s: float | None = None  # torch's own, for the wait that expires first
    timeout_left_s: float | None = None
    nodes: str | None = None  # where the named ranks run, if the job has several nodes
    unless: str | None = None  # what could yet end the wait; the defaults then end nothing
    doubted: bool = False  # it looks like a deadlock, but for `unless`
    divergence: str | None = None  # the last frame that the ranks share, and each side's call
    link: str | None = None  # the faults of the ports that the job used


@dataclass(frozen=True, slots=True)
class Decision:
    action: Action
    reason: str = ""
    exit_code: int = 0
    delay_s: float = 0.0
    origin: Origin | None = None
    forecast: str | None = None  # for a report: when the job will be ended, and how to sooner


@dataclass(frozen=True, slots=True)
class Excerpt:
    """The source around a line that the verdict points at, as it was then, with secrets masked."""

    file: str
    line: int
    first: int  # the number of lines[0]
    lines: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Incident:
    schema: int
    attempt: int
    action: Action
    verdict: Verdict
    ranks: tuple[RankSample, ...]
    gpus: tuple[GpuSample, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    failed: bool = False
    overheating: tuple[int, ...] = ()  # GPUs, by index, for which the job is to be ended
    run_id: str = ""
    node: str = ""
    timestamp: str = ""
    outcome: str = ""
    command: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    cut_off: bool = False
    leader: str | None = None  # the node with the whole incident, if this is one node's part
    excerpts: tuple[Excerpt, ...] = ()
    trimmed: int = 0  # how many ranks lost detail, to keep the file within its size
    blocks: dict[str, tuple[Block, ...]] = field(default_factory=dict)
    forecast: str | None = None
    at_risk: WorkAtRisk | None = None
    ruin: Ruin | None = None
    difference: FirstDifference | None = None
    links: tuple[LinkFault, ...] = ()

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(
            self.ranks,
            self.gpus,
            self.versions,
            self.failed,
            self.overheating,
            self.cut_off,
            self.blocks,
            self.ruin,
            self.difference,
            self.links,
        )
