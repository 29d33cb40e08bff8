"""What the watchdog needs of a launcher."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from ddpwatch.model import Outcome, Verdict, Worker
from ddpwatch.model.nodes import NodeConfig

SPARE = -1
JOB_VARIABLE = "DDPWATCH_JOB"
_RECORDER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


class LaunchError(Exception):
    """The ranks could not be started, through no fault of the arguments."""


class Rendezvous(Protocol):
    def meet(self, attempt: int, *, together: bool) -> NodeConfig | None:
        """Returns this node's place in the job, if it has several. A spare's index is SPARE."""

    def take_seat(self, meeting: str, seat: int, count: int) -> NodeConfig | None:
        """Meets the other agents that have been given a seat in that meeting."""

    def part(self) -> None: ...

    def close(self) -> None: ...


class Job(Protocol):
    signal_grace_s: float

    @property
    def max_restarts(self) -> int | None:
        """Returns None for a job that ddpwatch does not start."""

    @property
    def rendezvous(self) -> Rendezvous | None:
        """Returns None for a job without an agent."""

    def start(self, attempt: int) -> None: ...

    def poll(self) -> tuple[Outcome, list[Worker]]: ...

    def note_ending(self, verdict: Verdict | None) -> None:
        """The attempt has failed, and its ranks are about to be stopped."""

    def release(self) -> None:
        """Let go of an attempt whose processes have ended."""


def rank_variables(environ: Mapping[str, str], probe: Path, attempt: int) -> dict[str, str]:
    """Says what is added to the ranks' environment."""
    path = environ.get("PYTHONPATH")
    # The recorder is off by default up to torch 2.10. The probe sees to the variable's older name.
    sized = any(environ.get(name) for name in _RECORDER_SIZES)
    return {
        "PYTHONPATH": f"{probe}{os.pathsep}{path}" if path else str(probe),
        "DDPWATCH_ATTEMPT": str(attempt),
        JOB_VARIABLE: str(probe),
        **({} if sized else {"TORCH_FR_BUFFER_SIZE": "2000"}),
    }
