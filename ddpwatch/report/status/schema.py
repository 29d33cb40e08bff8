"""A run's status: what `status --json`, `/status` and status.json hold."""

import json
from dataclasses import dataclass, field

import msgspec

from ddpwatch import masking, text
from ddpwatch.model import StrEnum, Verdict, WorkAtRisk
from ddpwatch.report.job_label import JobLabel

STATUS_SCHEMA = 1


class RunState(StrEnum):
    STARTING = "starting"  # no progress yet in this attempt
    RUNNING = "running"
    PAUSED = "paused"
    WORKING = "working"  # no progress, but the holdout is busy
    STALLED = "stalled"
    HUNG = "hung"  # past its limit, and left running
    RESTARTING = "restarting"
    STOPPING = "stopping"
    WAITING = "waiting"  # for a trainer that somebody else starts
    FINISHED = "finished"


class Role(StrEnum):
    CULPRIT = "culprit"
    SUSPECT = "suspect"
    WORKING = "working"
    WAITING = "waiting"


@dataclass(frozen=True, slots=True)
class RankStatus:
    rank: int
    state: str
    phase: str
    pid: int | None = None
    role: Role | None = None
    step: int | None = None
    step_s: float | None = None
    heartbeats: int | None = None
    last_collective: int | None = None
    idle_s: float | None = None
    exit_code: int | None = None
    gpu: int | None = None  # its index


@dataclass(frozen=True, slots=True)
class GpuStatus:
    index: int
    uuid: str | None = None
    temperature_c: int | None = None
    memory_temperature_c: int | None = None
    throttled: bool | None = None
    clock_mhz: int | None = None
    power_w: float | None = None
    alarms: tuple[str, ...] = ()  # the events that have not been cleared


@dataclass(frozen=True, slots=True)
class VerdictStatus:
    """A verdict in brief."""

    tier: str
    cause: str
    summary: str = ""
    culprits: tuple[int, ...] = ()
    suspects: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()
    file: str | None = None
    line: int | None = None
    incident: str | None = None
    divergence: str | None = None

    @classmethod
    def of(cls, verdict: Verdict, incident: str | None) -> "VerdictStatus":
        where = next(iter(verdict.where), None)
        return cls(
            str(verdict.tier),
            str(verdict.cause),
            text.shorten(masking.redact(text.unicode(verdict.summary)), 500),
            verdict.culprits,
            verdict.suspects,
            verdict.waiting,
            text.unicode(where.file) if where else None,
            where.line if where else None,
            incident and text.unicode(incident),
            verdict.divergence
            and text.shorten(masking.redact(text.unicode(verdict.divergence)), 500),
        )


@dataclass(frozen=True, slots=True)
class AttemptStatus:
    attempt: int
    duration_s: float
    steps: int | None = None
    outcome: str = "running"
    verdict: VerdictStatus | None = None  # that ended it


@dataclass(frozen=True, slots=True)
class RecentEvent:
    timestamp: str
    level: str
    event: str
    message: str


@dataclass(frozen=True, slots=True)
class AlarmStatus:
    """The latest alarm of one name, and how many the run has had."""

    timestamp: str
    level: str
    event: str
    message: str
    count: int = 1


@dataclass(frozen=True, slots=True)
class Totals:
    duration_s: float = 0.0
    training_s: float = 0.0
    lost_s: float = 0.0
    paused_s: float = 0.0
    training_share: float | None = None
    stalls: int = 0
    hangs: int = 0
    crashes: int = 0
    stragglers: int = 0
    redone_s: float = 0.0  # training that a restart did again; `lost_s` includes it


@dataclass(frozen=True, slots=True)
class RunStatus:
    schema: int
    run_id: str
    node: str
    pid: int
    timestamp: str
    state: RunState
    attempt: int = 0
    totals: Totals = Totals()
    stalled_s: float | None = None
    observed_s: float | None = None  # since `ranks` and `gpus` were read
    pause: str | None = None
    verdict: VerdictStatus | None = None
    exit_code: int | None = None
    ranks: tuple[RankStatus, ...] = ()
    gpus: tuple[GpuStatus, ...] = ()
    attempts: tuple[AttemptStatus, ...] = ()
    events: tuple[RecentEvent, ...] = ()
    at_risk: WorkAtRisk | None = None
    alarms: tuple[AlarmStatus, ...] = ()
    last_verdict: VerdictStatus | None = None  # that meant trouble, though it may be over
    job: JobLabel = field(default_factory=JobLabel)
    command_exit_code: int | None = None
    shared_id: str | None = None  # equal in the runs of all nodes of one job
    has_judged: bool = False  # its last incident is the whole job's, and not one node's part
    step: int | None = None  # counted from the start, if the attempt went on from a rescue
    lost_by_cause: dict[str, float] = field(default_factory=dict)  # in seconds


def as_json(status: RunStatus, **more: object) -> str:
    """ASCII only, so that text from the job can't send control codes to a terminal."""
    return json.dumps({**msgspec.to_builtins(status), **more}) + "\n"
