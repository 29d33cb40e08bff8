"""What the loop passes between observing, deciding and reporting."""

import os
from dataclasses import dataclass
from enum import IntEnum

from ddpwatch.model.base import StrEnum

HELPER_VARIABLE = "DDPWATCH_HELPER"
HELPER_ENVIRONMENT = {HELPER_VARIABLE: os.urandom(8).hex()}
"""Set for the processes that ddpwatch starts for itself, so that they don't count as the job's.

The value is this ddpwatch's own, since a job that a hook submits inherits another's.
"""


class DetailLevel(IntEnum):
    """How closely ranks are observed. Each level costs more than the one before."""

    STATUS = 0
    THREADS = 1
    OPS = 2


class Effort(IntEnum):
    """The most that any process does after the job was signalled."""

    NONE = 0
    WORKING = 1
    WRITING = 2


class Outcome(StrEnum):
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    REGROUP = "regroup"  # another node waits to join


class End(StrEnum):
    """Why an attempt is over."""

    SUCCEEDED = "succeeded"
    FAULT = "fault"  # a hang or a crash
    REGROUP = "regroup"  # nodes have joined or left
    SIGNALLED = "signalled"
    DETACHED = "detached"  # a sidecar that was told to stop has found the trainer failed


@dataclass(frozen=True, slots=True)
class Worker:
    """A process that the launcher started. It is a rank, or has ranks below it."""

    pid: int
    rank: int | None  # None for a command that makes its own ranks
    exit_code: int | None
