"""What is known of one rank. `None` always means "could not be observed"."""

from collections.abc import Iterable
from dataclasses import dataclass

from ddpwatch.model.base import StrEnum
from ddpwatch.model.calls import CallHistory, Spans
from ddpwatch.model.failures import Failure, Frame
from ddpwatch.model.waits import Awaited, Idle, InitArgs

NAMELESS = "(unnamed)"  # how a native frame with no symbol begins; its library may follow


class State(StrEnum):
    RUNNING = "running"
    SLEEPING = "sleeping"
    STOPPED = "stopped"
    DISK_SLEEP = "disk-sleep"
    EXITED = "exited"
    UNREACHABLE = "unreachable"


class Phase(StrEnum):
    STARTUP = "startup"
    SCRIPT = "script"
    LOADER = "loader"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    COLLECTIVE = "collective"
    COMPILE = "compile"
    HOST_TO_DEVICE = "host-to-device copy"
    DEVICE = "device call"
    EXIT = "exit"
    DEBUGGER = "debugger"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Thread:
    name: str
    frames: tuple[Frame, ...] = ()  # innermost first
    tid: int | None = None
    training: bool = False
    foreign: bool = False  # started by native code, as autograd's threads are
    stale: bool = False  # the last stack seen of a rank that has none now; not evidence
    call: str | None = None  # source of the expression that the innermost frame is evaluating
    tests_truth: bool = False  # that frame asks whether a value is true, as in `if tensor:`
    native: tuple[str, ...] = ()  # native functions inside the innermost frame, innermost first
    cpu: float | None = None  # cores
    woke: bool | None = None
    timer: str | None = None  # for a threading.Timer, the file of the function that it will call
    awaits_work: bool = False  # it is in `wait()` on a Work of torch.distributed
    awaits_tasks: bool = False  # it collects the results of a pool that has unfinished tasks
    awaits_process: bool = False  # it waits on a lock or a queue that another process can release
    started_by_script: bool = False  # or by an installed trainer; or it may run the script's task
    started_by_library: bool = False  # if neither is set, its start was not seen
    joined_at_exit: bool = False  # it is no daemon
    catches: bool = False  # a group has a short timeout, and this thread would survive it
    idle: Idle | None = None  # it waits for work, and no other thread of its process is at any


@dataclass(frozen=True, slots=True)
class Child:
    pid: int
    name: str = ""
    state: State = State.SLEEPING
    threads: tuple[Thread, ...] = ()

    # Filled in while its rank waits for another process
    awaited: Awaited | None = None  # by its main thread
    forked: bool = False  # and it has run no other program since
    idle: bool = False  # each thread waits, with no timeout, on a lock, a pipe or a child
    locked: bool = False  # each waits, with no timeout, on a lock that no other process can reach
    still_s: float = 0.0  # for how long it has been idle without waking once
    alarm: bool = False  # a timer's signal may be due
    handles_signals: bool = False  # it has a handler for a signal that another process may send
    exit_code: int | None = None  # negative for a signal
    of_library: bool = False  # a library started it for its own ends, as a logger does its service

    @property
    def is_loader_worker(self) -> bool:
        return self.name == "pt_data_worker"  # as torch names the process


def members_of(spans: Spans) -> list[int]:
    return [rank for span in spans for rank in range(*span)]


def spans_of(ranks: Iterable[int]) -> Spans:
    numbers = sorted(set(ranks))
    spans = []
    first = 0
    while first < len(numbers):
        end = first + 1
        step = numbers[end] - numbers[first] if end < len(numbers) else 1
        while end < len(numbers) and numbers[end] - numbers[end - 1] == step:
            end += 1
        spans.append((numbers[first], numbers[end - 1] + 1, step))
        first = end
    return tuple(spans)


@dataclass(frozen=True, slots=True)
class Op:
    """One Flight Recorder entry."""

    seq: int
    name: str
    done: bool
    numel: int | None = None
    dtype: str | None = None
    p2p: bool = False
    peer: int | None = None
    started: bool = False  # NCCL says so only under TORCH_NCCL_ENABLE_TIMING=1
    age_s: float = 0.0
    timeout_s: float | None = None


@dataclass(frozen=True, slots=True)
class Group:
    name: str
    spans: Spans
    default: bool = False
    backend: str | None = None
    ops: tuple[Op, ...] | None = None  # the latest, oldest first
    reused: bool = False  # a destroyed group had this name, so finished ops may be that one's
    store: str = ""  # its rendezvous store; the same name at another store is another group
    foreign: bool = False  # `spans` may number processes that are not this job's ranks
    cut: bool = False  # some pending transfers may be missing from `ops`
    overwritten: int = 0  # collectives up to this number may have left the recorder's ring
    untracked: bool = False  # its latest operation counts as finished, though it may not be


@dataclass(frozen=True, slots=True)
class World:
    """A rank's default group. A job can have several, each with its own numbering."""

    store: str
    rank: int
    size: int


@dataclass(frozen=True, slots=True)
class Call:
    """A blocking call that the recorder does not show, read from its Python frame."""

    name: str  # send, recv, init_process_group or new_group
    group: str | None = None
    spans: Spans = ()  # the members; for send and recv, the possible peers
    tag: int = 0
    timeout_s: float | None = None
    rank: int | None = None  # the argument of init_process_group
    foreign: bool = False  # as for a group


@dataclass(frozen=True, slots=True)
class Activity:
    """Rates over the last seconds: CPU in cores, I/O in bytes a second. The probe is left out."""

    cpu: float = 0.0  # of the training thread
    wakeups: float = 0.0  # of the training thread, a second
    io: float = 0.0  # of the training thread
    native_cpu: float = 0.0  # of threads that run no Python
    child_cpu: float = 0.0
    other_io: float = 0.0  # of other threads and of children
    socket_io: float | None = None
    gpu_busy: bool | None = None  # kernels are resident
    gpu_computing: bool | None = None  # and they touch memory, which a spin-wait does not


@dataclass(frozen=True, slots=True)
class RankSample:
    rank: int
    state: State
    host: str = ""
    pid: int | None = None
    reporting: bool = False  # its probe has been heard from
    fresh: bool = False  # its last heartbeat is recent enough to be evidence
    steady: bool = False  # it moves as usual, and so reports only once a second
    phase: Phase = Phase.UNKNOWN
    paused: str | None = None
    distributed: bool = False
    timeout_s: float | None = None  # of the default group
    cuda: bool = False
    gpu_uuids: tuple[str, ...] = ()
    world: World | None = None  # its latest default group
    unread: tuple[str, ...] = ()  # for each backend whose waits can't be seen, the reason

    # In a job on several nodes
    node: int | None = None
    unheard_s: float | None = None  # since its node was last heard from, if it is unreachable
    left: bool = False  # its node said that it was leaving, and ended its ranks

    # Counters
    steps: int | None = None
    heartbeats: int = 0  # calls of heartbeat(), and replays of CUDA graphs
    collectives: int | None = None  # changes whenever one completes
    last_collective: int | None = None  # the latest that it issued, numbered within its group
    modules: int = 0
    samples: int = 0
    wait_samples: int = 0
    loader_samples: int = 0

    # Ages on the watchdog's clock, which stands still during a pause
    idle_s: float = 0.0  # since progress
    progress_s: float | None = None  # the same by the probe's clock, until RankHistory has used it
    stepped_s: float | None = None  # since an optimizer step or heartbeat()
    worked_s: float | None = None  # since it was seen to work, if it was in this stall
    quiet_s: float = 0.0  # for how long it has been seen not to work
    phase_s: float = 0.0  # since its phase last changed
    still_s: float | None = None  # since the training thread ran Python
    waiting_s: float | None = None  # since a group with an unfinished operation last moved
    gap_s: float | None = None  # usual time between signs of progress
    step_s: float | None = None
    longest_step_s: float | None = None
    was_idle: bool = False  # the job has been idle since this rank's last step

    # The end
    ended_s: float | None = None  # since the script ended or the process died
    exit_code: int | None = None  # negative for a signal
    oom_killed: bool = False
    failure: Failure | None = None
    position: str | None = None  # a digest of the script's loop counters

    # Filled in during a stall
    threads: tuple[Thread, ...] = ()
    children: tuple[Child, ...] = ()
    groups: tuple[Group, ...] | None = None
    call: Call | None = None
    init: InitArgs | None = None
    awaited: Awaited | None = None  # by the training thread, outside torch.distributed
    activity: Activity | None = None
    threads_cut: bool = False  # `threads` omits some, which are at other lines
    exit_handler: bool = False  # the script has registered one, which may be yet to run
    in_loop: bool = False  # it stands, or failed, inside one of the script's own loops
    alarm: bool = False  # a SIGALRM is due
    history: CallHistory | None = None  # only until the first difference has been found
    has_more_to_do: bool = False  # the script goes on after the destroy_process_group that it is in

    @property
    def alive(self) -> bool:
        return self.state not in (State.EXITED, State.UNREACHABLE)

    @property
    def is_readable(self) -> bool:
        """Says whether its operations are known, from its probe or else from torch's own server."""
        return self.fresh or self.groups is not None

    @property
    def training_thread(self) -> Thread | None:
        return next((thread for thread in self.threads if thread.training), None)

    @property
    def raised_fatally(self) -> bool:
        """An exception has ended its script, though the process may linger."""
        return self.failure is not None and self.failure.fatal
