"""Why a job hung or crashed. docs/verdicts.md explains each; the values are public."""

from ddpwatch.model.base import StrEnum


class Cause(StrEnum):
    # Hangs
    COLLECTIVE_MISMATCH = "collective_mismatch"
    WAIT_CYCLE = "wait_cycle"
    HIDDEN_EXCEPTION = "hidden_exception"
    HOLDOUT_ENDED = "holdout_ended"
    STUCK_IN_BACKWARD = "stuck_in_backward"
    STUCK_IN_OPTIMIZER = "stuck_in_optimizer"
    STUCK_ON_DEVICE = "stuck_on_device"
    STUCK_IN_COPY = "stuck_in_copy"
    COLLECTIVE_NEVER_ENDS = "collective_never_ends"
    LOADER_BLOCKED = "loader_blocked"
    COMPILE_BLOCKED = "compile_blocked"
    STARTUP_BLOCKED = "startup_blocked"
    CONNECTION_BLOCKED = "connection_blocked"
    RANK_FROZEN = "rank_frozen"
    HOLDOUT_BLOCKED = "holdout_blocked"
    UNRECORDED_WAIT = "unrecorded_wait"
    HOLDOUT_UNSEEN = "holdout_unseen"
    NODE_UNREACHABLE = "node_unreachable"
    NODE_LEFT = "node_left"
    EXIT_HANG = "exit_hang"
    EXIT_BLOCKED = "exit_blocked"
    HOLDOUT_WORKING = "holdout_working"
    PAUSED = "paused"
    DUPLICATE_RANK = "duplicate_rank"
    STARTUP_MISMATCH = "startup_mismatch"
    FORK_DEADLOCK = "fork_deadlock"
    LOCK_DEADLOCK = "lock_deadlock"
    WORKER_LOST = "worker_lost"
    LOADER_EMPTY = "loader_empty"
    # Crashes, by how the process ended
    EXCEPTION = "exception"
    EXIT_CODE = "exit_code"
    SIGNAL = "signal"
    VANISHED = "vanished"
    LAUNCHER_FAILED = "launcher_failed"
    OOM_KILLED = "oom_killed"
    GPU_OVERHEATED = "gpu_overheated"
    # Crashes, by their error
    GPU_HARDWARE = "gpu_hardware"
    CUDA_VERSION = "cuda_version"
    GPU_OUT_OF_MEMORY = "gpu_out_of_memory"
    DEVICE_ASSERT = "device_assert"
    CUDA_BAD_ARGUMENT = "cuda_bad_argument"
    CUDA_EXECUTION = "cuda_execution"
    GPU_CONFIGURATION = "gpu_configuration"
    GPU_UNAVAILABLE = "gpu_unavailable"
    DDP_UNUSED_PARAMETERS = "ddp_unused_parameters"
    DDP_MARKED_TWICE = "ddp_marked_twice"
    DDP_MODELS_DIFFER = "ddp_models_differ"
    PORT_IN_USE = "port_in_use"
    SCRIPT_MISSING = "script_missing"
    SHARED_MEMORY = "shared_memory"
    LOCKED_MEMORY = "locked_memory"
    LOADER_WORKER_DIED = "loader_worker_died"
    COLLECTIVE_TIMEOUT = "collective_timeout"
    PEER_LOST = "peer_lost"
    NCCL_ERROR = "nccl_error"

    @classmethod
    def _missing_(cls, value: object) -> "Cause":
        """An incident from a later release must open, though it has a cause that is new."""
        member = str.__new__(cls, value)
        member._name_ = member._value_ = str(value)
        return member
