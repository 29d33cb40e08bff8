"""What a probe says of checkpoints and rescues, and what the watchdog makes of it."""

from dataclasses import dataclass

from ddpwatch.model.base import StrEnum


@dataclass(frozen=True, slots=True)
class CheckpointUse:
    path: str
    at: float  # on the wall clock: when it was saved, or a loaded file's time of change
    progress: int = 0  # the attempt's steps and heartbeats by then
    renamed: bool = False  # it was written under another name


class RescueResult(StrEnum):
    LOADED = "loaded"
    INEXACT = "inexact"  # it was loaded, but the job will not be quite the same
    FAILED = "failed"
    SKIPPED = "skipped"  # a trainer's adapter has left the script as it is


@dataclass(frozen=True, slots=True)
class RescueOutcome:
    number: int  # counted in each process
    kind: RescueResult
    path: str
    step: int | None = None
    reason: str = ""


@dataclass(frozen=True, slots=True)
class RescueReport:
    """A rank's account of the snapshots of its current loop."""

    job: str | None = None  # the name of their folder
    active: bool = False  # it will take more
    resumes: bool = False  # a restart would load them
    refusal: str | None = None
    whole: str | None = None  # the newest whole set
    step: int | None = None  # of that set
    progress: int = 0  # the attempt's steps and heartbeats by then
    kept: str | None = None  # the newest set that is meant for the disk
    on_disk: bool = False  # it writes its parts there itself
    busy: bool = False
    answered: int = 0  # the number of the last request that it is done with
    outcomes: tuple[RescueOutcome, ...] = ()


@dataclass(frozen=True, slots=True)
class WorkAtRisk:
    """What a restart would do again."""

    steps: int
    training_s: float
    checkpoint: str | None = None  # the last checkpoint or rescue that this node has seen
    age_s: float | None = None
    rescuable: bool = False  # the steps are counted from the last snapshot, which a restart loads
