"""The records that cross module borders."""
# ruff: noqa: F401

from ddpwatch.model.base import StrEnum, UsageError, decode, encode
from ddpwatch.model.calls import Spans
from ddpwatch.model.causes import Cause
from ddpwatch.model.events import (
    GPU_ALARMS,
    JOB_ALARMS,
    AlarmEvent,
    Event,
    EventName,
    FinishEvent,
    GpuEvent,
    KeptEvent,
    Level,
    LoadedEvent,
    RunIdentity,
    VerdictEvent,
)
from ddpwatch.model.failures import Failure, Frame
from ddpwatch.model.gpus import GpuPoint, GpuSample, Throttle, Xid
from ddpwatch.model.messages import (
    HELPER_ENVIRONMENT,
    HELPER_VARIABLE,
    DetailLevel,
    Effort,
    End,
    Outcome,
    Worker,
)
from ddpwatch.model.ranks import (
    NAMELESS,
    Activity,
    Call,
    Child,
    Group,
    Op,
    Phase,
    RankSample,
    State,
    Thread,
    World,
    members_of,
    spans_of,
)
from ddpwatch.model.rescues import (
    CheckpointUse,
    RescueOutcome,
    RescueReport,
    RescueResult,
    WorkAtRisk,
)
from ddpwatch.model.verdicts import (
    SCHEMA,
    Action,
    Block,
    Decision,
    Excerpt,
    Exit,
    Incident,
    Retry,
    Site,
    Snapshot,
    Tier,
    Verdict,
    Where,
)
from ddpwatch.model.waits import Awaited, DeadThread, InitArgs, WaitKind
from ddpwatch.model.weights import Fingerprint, Ruin, SharedReport, Unsynced, WeightReport
