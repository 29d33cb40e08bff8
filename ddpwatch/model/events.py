"""Events. docs/events.md says when each is emitted; names and fields are public."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ddpwatch.model.base import StrEnum
from ddpwatch.model.verdicts import Incident


class Level(StrEnum):
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class AlarmOn(StrEnum):
    JOB = "job"  # it is raised once, and then notified, counted and kept in view
    GPU = "gpu"  # it lasts until that GPU has recovered


class EventName(StrEnum):
    """Each name has its usual level, and says if it is an alarm."""

    level: Level
    alarm: AlarmOn | None

    def __new__(
        cls, name: str, level: Level = Level.INFO, alarm: AlarmOn | None = None
    ) -> "EventName":
        member = str.__new__(cls, name)
        member._value_ = name
        member.level = level
        member.alarm = alarm
        return member

    JOB_STARTED = "job_started", Level.INFO
    SETTING_IGNORED = "setting_ignored", Level.WARNING
    JOB_PAUSED = "job_paused", Level.INFO
    JOB_RESUMED = "job_resumed", Level.INFO
    AWAITING_WRITE = "awaiting_write", Level.INFO
    AWAITING_GPU = "awaiting_gpu", Level.INFO
    WRITE_CUT_OFF = "write_cut_off", Level.ERROR
    JOB_RESTARTING = "job_restarting", Level.WARNING
    RESTART_CANCELLED = "restart_cancelled", Level.ERROR
    KILL_FAILED = "kill_failed", Level.ERROR
    LAUNCH_FAILED = "launch_failed", Level.ERROR
    JOB_STOPPING = "job_stopping", Level.WARNING
    PROCESSES_LEFT = "processes_left", Level.INFO
    JOB_SUMMARY = "job_summary", Level.INFO
    JOB_FINISHED = "job_finished", Level.INFO
    RESCUE_SAVED = "rescue_saved", Level.INFO
    RESCUE_LOADED = "rescue_loaded", Level.INFO
    RESCUE_FAILED = "rescue_failed", Level.WARNING
    RESCUE_KEPT = "rescue_kept", Level.WARNING
    RESUME_INEXACT = "resume_inexact", Level.WARNING
    ADAPTER_SKIPPED = "adapter_skipped", Level.WARNING
    CHECKPOINT_KEPT = "checkpoint_kept", Level.WARNING
    RESTART_FROM_SCRATCH = "restart_from_scratch", Level.WARNING
    STALL_DETECTED = "stall_detected", Level.WARNING
    STALL_CLEARED = "stall_cleared", Level.INFO
    HANG_DETECTED = "hang_detected", Level.ERROR
    VERDICT_WITHDRAWN = "verdict_withdrawn", Level.WARNING
    RANK_CRASHED = "rank_crashed", Level.ERROR
    JOB_OVERHEATED = "job_overheated", Level.ERROR
    JOB_RUINED = "job_ruined", Level.ERROR
    TIMEOUT_NEAR = "timeout_near", Level.WARNING
    STRAGGLER_DETECTED = "straggler_detected", Level.WARNING
    REPLICAS_DIVERGED = "replicas_diverged", Level.ERROR, AlarmOn.JOB
    WEIGHTS_NOT_FINITE = "weights_not_finite", Level.ERROR, AlarmOn.JOB
    STEPS_SKIPPED = "steps_skipped", Level.ERROR, AlarmOn.JOB
    RANKS_SHARE_DATA = "ranks_share_data", Level.WARNING, AlarmOn.JOB
    EPOCHS_REPEAT_ORDER = "epochs_repeat_order", Level.WARNING, AlarmOn.JOB
    WEIGHTS_UNCHANGED = "weights_unchanged", Level.WARNING, AlarmOn.JOB
    SLOWDOWN_DETECTED = "slowdown_detected", Level.WARNING, AlarmOn.JOB
    MEMORY_RUNNING_OUT = "memory_running_out", Level.WARNING, AlarmOn.JOB
    DISK_RUNNING_OUT = "disk_running_out", Level.WARNING, AlarmOn.JOB
    GPU_HOT = "gpu_hot", Level.WARNING, AlarmOn.GPU
    GPU_THROTTLING = "gpu_throttling", Level.WARNING, AlarmOn.GPU
    GPU_FAULT = "gpu_fault", Level.ERROR, AlarmOn.GPU
    GPU_UNRESPONSIVE = "gpu_unresponsive", Level.WARNING, AlarmOn.GPU
    GPU_RECOVERED = "gpu_recovered", Level.INFO
    GPU_UNAVAILABLE = "gpu_unavailable", Level.INFO
    GPU_UNWATCHED = "gpu_unwatched", Level.WARNING
    LINK_FAULT = "link_fault", Level.ERROR
    NODE_EXCLUDED = "node_excluded", Level.ERROR
    NODE_WAITING = "node_waiting", Level.INFO
    SPARES_CHANGED = "spares_changed", Level.INFO
    RANKS_MOVED = "ranks_moved", Level.WARNING
    FAULT_FOLLOWED_RANKS = "fault_followed_ranks", Level.WARNING
    NODE_UNREACHABLE = "node_unreachable", Level.WARNING
    NODE_REACHABLE = "node_reachable", Level.INFO
    STORE_LOST = "store_lost", Level.WARNING
    STORE_FOUND = "store_found", Level.INFO
    NODE_UNWATCHED = "node_unwatched", Level.WARNING
    NODE_MISMATCHED = "node_mismatched", Level.WARNING
    NODE_LEFT_BEHIND = "node_left_behind", Level.WARNING
    STANDBY_READY = "standby_ready", Level.INFO
    STANDBY_UNAVAILABLE = "standby_unavailable", Level.WARNING
    WARM_RESTART = "warm_restart", Level.INFO
    COLD_RESTART = "cold_restart", Level.WARNING
    SIDECAR_STARTED = "sidecar_started", Level.INFO
    SIDECAR_STOPPED = "sidecar_stopped", Level.INFO
    SIDECAR_LIMITED = "sidecar_limited", Level.WARNING
    PROBE_MISSING = "probe_missing", Level.WARNING
    TORCH_LIMITED = "torch_limited", Level.WARNING
    RANKS_AMBIGUOUS = "ranks_ambiguous", Level.WARNING
    PROBE_ERROR = "probe_error", Level.WARNING
    WATCHDOG_ERROR = "watchdog_error", Level.ERROR
    WRITE_FAILED = "write_failed", Level.WARNING
    COLLECTOR_UNREACHABLE = "collector_unreachable", Level.WARNING
    EVENTS_DROPPED = "events_dropped", Level.INFO
    HOOK_FAILED = "hook_failed", Level.WARNING


JOB_ALARMS = tuple(name for name in EventName if name.alarm is AlarmOn.JOB)
GPU_ALARMS = tuple(name for name in EventName if name.alarm is AlarmOn.GPU)


@dataclass(frozen=True)
class Event:
    """`message` and `fields` are only written out. Code reads a subclass's attributes instead."""

    name: EventName
    message: str
    fields: dict[str, Any] = field(default_factory=dict)
    level_override: Level | None = None

    @property
    def level(self) -> Level:
        return self.level_override or self.name.level


@dataclass(frozen=True, kw_only=True)
class VerdictEvent(Event):
    incident: Incident
    folder: Path


@dataclass(frozen=True)
class AlarmEvent(Event):
    """A job that goes on is ruined or at risk. It is also notified, counted and kept in view."""

    relayed: bool = False  # another node raised it, and has notified


@dataclass(frozen=True, kw_only=True)
class GpuEvent(Event):
    gpu_index: int
    cleared: EventName | None = None  # the alarm that GPU_RECOVERED ends


@dataclass(frozen=True, kw_only=True)
class KeptEvent(Event):
    """A run that was stopped or has failed has left a rescue of this step."""

    step: int


@dataclass(frozen=True, kw_only=True)
class LoadedEvent(Event):
    """The attempt goes on from this step."""

    step: int


@dataclass(frozen=True, kw_only=True)
class FinishEvent(Event):
    exit_code: int


@dataclass
class RunIdentity:
    """What every event, incident and status names. Only the loop's thread changes `attempt`."""

    run_id: str
    node: str
    attempt: int = 0
