"""What the watchdog asks of the probes, in the one file that all of them read.

A probe answers with a heartbeat, whose fields are those of `Heartbeat` in observe/heartbeats.py.
A sidecar's probe can be of another release. So every key is optional, unknown keys are ignored, and
VERSION goes up when a key changes its meaning.
"""

from __future__ import annotations

from typing import Sequence, TypedDict

VERSION = 2


class WeightsRequest(TypedDict):
    cuda: bool  # tensors on a GPU may be read
    interval_s: float


class RescueRequest(TypedDict, total=False):
    # These are the same for a whole run.
    run: str  # marks the snapshots that this run takes
    dir: str | None  # where rescues go; None means beside the reports
    unchanged: bool  # a script that calls neither `resumable` nor `resume` is served too
    notes_reads: bool  # --rescue is on, so a job's config files are part of its identity
    keeps_variables: bool  # so are its environment variables
    given: dict[str, list[str]]  # the jobs of --resume-from, by the folder that holds them
    file: str | None  # a rescue.pt that --resume-from names
    cuda: bool
    trainers: bool
    restarts: bool
    every_s: float
    restart_args: Sequence[str]

    ask: int  # goes up when a snapshot is wanted at once
    keep: int  # goes up when the next snapshot is meant for the disk
    warned: bool  # a stop has been announced
    signalling: bool  # the signal follows the snapshot, so wait at the boundary
    ending: bool  # the job is hung or has failed, so hold no signal back


class Request(TypedDict, total=False):
    alerts: str  # the name of the socket that wakes the watchdog
    watcher: int  # the watchdog's pid, which may trace the rank
    namespace: int  # the PID namespace in which that pid is valid

    ranks: Sequence[str]  # the processes that must report all the time
    look: int  # the DetailLevel of their reports
    stacks: int  # goes up when every process must report its stacks once
    final: bool  # the job is about to be ended
    usual_s: float  # how long a rank may go without progress before it must say so

    weights: WeightsRequest | None
    unsound: str | None  # why no snapshot may be taken of the weights
    rescue: RescueRequest
    at_risk: Sequence[str]  # the last attempt's checkpoints, which a save could replace
    copying: bool  # those are being copied, so a save must wait

    # Only a sidecar sets these.
    attempt: int
    launchers: Sequence[str]  # kept for a sidecar that restarts
    deputies: Sequence[str]  # the probes that act in the sidecar's place
    gpu_sampler: Sequence[str] | None  # the probe that must start one, and the name of its log
    ending: bool  # the deputies must end the trainer
    kill: bool  # with SIGKILL
    termination_log: str
    verdict: str  # what to write there
