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
    SAVED = "saved"
    KEPT = "kept"  # nothing was written, since the rescue on disk is at least as good
    FOUND = "found"  # the job's own rescue is on disk
    LOADED = "loaded"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class RescueOutcome:
    number: int  # counted in each process
    kind: RescueResult
    path: str
    step: int | None = None
    reason: str = ""
    took_s: float = 0.0


@dataclass(frozen=True, slots=True)
class RescueReport:
    step: int | None = None  # None if it has nothing to save
    refusal: str | None = None
    holds_sigterm: bool = False  # it will save before SIGTERM ends it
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
    rescuable: bool = False  # some rank will try to save them
