"""What a probe says of a job that may learn less than it seems to."""

from dataclasses import dataclass

from ddpwatch.model.base import StrEnum
from ddpwatch.model.calls import Spans
from ddpwatch.model.failures import Frame


@dataclass(frozen=True, slots=True)
class BatchDigest:
    """It stands for the batches of some early steps, and should differ between `members`."""

    members: Spans
    digest: int
    step: int
    frame: Frame | None = None


@dataclass(frozen=True, slots=True)
class RepeatedOrder:
    step: int
    epochs: int
    distributed: bool = False  # the sampler takes its order from `set_epoch`
    frame: Frame | None = None


class StillBecause(StrEnum):
    SCHEDULE = "schedule"
    ZERO_RATE = "zero_rate"
    NO_GRADIENTS = "no_gradients"
    ZERO_GRADIENTS = "zero_gradients"
    ROUNDED_AWAY = "rounded_away"


@dataclass(frozen=True, slots=True)
class StillWeights:
    cause: StillBecause
    step: int  # since which no optimizer of the rank has changed a weight
    frame: Frame | None = None


@dataclass(frozen=True, slots=True)
class WasteReport:
    batches: BatchDigest | None = None
    repeated: RepeatedOrder | None = None
    still: StillWeights | None = None


@dataclass(frozen=True, slots=True)
class SharedWaste:
    """What several ranks of one node, all of which take steps, have reported."""

    ranks: Spans
    report: WasteReport
