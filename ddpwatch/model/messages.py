"""What the loop passes between observing, deciding and reporting."""

from dataclasses import dataclass, field
from enum import IntEnum

from ddpwatch.model.base import Word

HELPER_VARIABLE = "DDPWATCH_HELPER"
"""Set for the processes that ddpwatch starts for itself, so that they don't count as the job's."""


class Look(IntEnum):
    """How closely ranks are observed. Each level costs more than the one before."""

    STATUS = 0
    THREADS = 1
    OPS = 2


class Outcome(Word):
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Notice:
    """An event to log."""

    event: str
    level: str
    message: str
    fields: dict[str, str | int | float | None] = field(default_factory=dict)
