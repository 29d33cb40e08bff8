"""What a probe says of its weights, and the ruin that the watchdog may find in them."""

from dataclasses import dataclass

from ddpwatch.model.base import StrEnum
from ddpwatch.model.calls import Spans
from ddpwatch.model.causes import Cause


class Unsynced(StrEnum):
    """Why DDP averages no gradients."""

    BYPASS = "bypass"  # its forward has never run
    NO_SYNC = "no_sync"


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Of a share of the parameters that must be equal on `members`, after `step` steps."""

    series: str  # equal on the ranks whose steps can be compared
    members: Spans
    step: int
    sums: bytes  # for each parameter, the sum and the norm of some elements, as float32
    names: tuple[str, ...] = ()
    late: tuple[int, ...] = ()  # positions in `names` of those that DDP does not average
    half: bool = False  # some have 16 bits
    earlier_steps: int = 0  # to add to `step`, for people
    sequence: int | None = None  # collectives issued in DDP's group
    lone_steps: int = 0  # steps in which that group had no collective
    rewritten: int = 0  # the last step after which weights changed outside the optimizer
    versions: int = 0  # the sum of these parameters' counts of changes in place
    outside: bool = False  # these parameters are in no DDP module
    unsynced: Unsynced | None = None
    rate: float | None = None  # the first group's learning rate


@dataclass(frozen=True, slots=True)
class NotFinite:
    parameter: str
    step: int  # the first at which it was seen
    confirmed: bool = False  # the script has not mended it


@dataclass(frozen=True, slots=True)
class WeightReport:
    fingerprints: tuple[Fingerprint, ...] = ()
    not_finite: NotFinite | None = None
    skipped: int = 0  # steps in a row, once that was too many


@dataclass(frozen=True, slots=True)
class SharedReport:
    """What several ranks of one node have all reported."""

    ranks: Spans
    report: WeightReport


@dataclass(frozen=True, slots=True)
class Ruin:
    """Why a job that goes on is of no use."""

    cause: Cause
    summary: str
    advice: str
    ranks: Spans = ()
    parameter: str | None = None
    step: int | None = None
    count: int | None = None  # of skipped steps
    certain: bool = True  # if not, it ends nothing
