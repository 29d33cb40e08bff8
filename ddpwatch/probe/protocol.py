"""The watchdog's request, which is one file for all probes, and the report that each writes.

A sidecar's probe can be of another release. So every key is optional, unknown keys are ignored, and
VERSION goes up when a key changes its meaning.
"""

from __future__ import annotations

from typing import Any, Dict, Sequence, TypedDict

VERSION = 2
Record = Dict[str, Any]  # the fields of the class in ddpwatch/model that a comment names


class WeightsRequest(TypedDict):
    cuda: bool  # tensors on a GPU may be read
    interval_s: float


class HoldRequest(TypedDict):
    step: int  # wait once this many steps are taken
    until: float  # on the machine's monotonic clock
    whole: bool  # every rank waits, so none waits for another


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
    hold: HoldRequest | None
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


class Report(TypedDict, total=False):
    """The watchdog reads it as a `Heartbeat`, which says what the less obvious keys mean."""

    format: int  # VERSION
    at: float
    look: int
    stacks: int
    error: str | None
    losses: Sequence[str]

    # Which process this is
    parent: int
    job: str | None
    probe_tid: int
    forked: bool
    torch: bool
    rank: int | None
    world: int | None
    spawn_index: int | None
    env_rank: int | None
    env_local_rank: int | None
    store_port: int | None
    task: int | None
    store: str
    joining: str
    place: dict[str, str]
    joined_ray: bool
    distributed: bool
    cuda: bool
    gpu_uuids: Sequence[str]
    versions: dict[str, str]

    # Its progress
    steady: bool
    progress_at: float | None
    counted_at: float | None
    steps: int
    stepped_at: float | None
    last_step_s: float
    loop: int
    heartbeats: int
    collectives: int | None
    last_collective: int | None
    unread: Sequence[str]
    modules: int
    samples: int
    wait_samples: int
    loader_samples: int
    waiting_s: float | None
    still_s: float
    paused: bool
    held: bool
    exit_handler: bool
    threads: Sequence[Record]  # Thread

    # Its state
    saves: Sequence[Record]  # CheckpointUse
    loads: Sequence[Record]  # CheckpointUse
    restored: bool
    about_to_save: bool
    rescue: Record | None  # RescueReport
    weights: Record | None  # WeightReport
    waste: Record | None  # WasteReport

    # These come only during a stall.
    threads_cut: bool
    libraries_children: Sequence[int]
    fork_server: int | None
    alarm: bool
    has_more_to_do: bool
    timeout_s: float | None
    groups: Sequence[Record] | None  # Group
    call: Record | None  # Call
    init: Record | None  # InitArgs
    awaited: Record | None  # Awaited

    # These come during a stall, and at the end.
    environment: dict[str, str]
    failure: Record | None  # Failure
    position: str | None
    in_loop: bool
    ended_s: float
    exit_code: int
    history: Record | None  # CallHistory
