"""What a blocked thread waits for, and what a rank passed to init_process_group."""

from dataclasses import dataclass

from ddpwatch.model.base import StrEnum
from ddpwatch.model.failures import Failure


class WaitKind(StrEnum):
    STDIN = "stdin"
    OUTPUT = "output"  # standard output or error is a pipe that is full
    FILE = "file"
    FIFO = "fifo"
    FILE_LOCK = "file lock"
    NEW_FILE = "new file"  # a loop polls until it exists
    CONNECT = "connect"
    ACCEPT = "accept"
    SOCKET = "socket"
    PIPE = "pipe"
    LOCK = "lock"
    EVENT = "event"  # also a condition or a barrier
    QUEUE = "queue"
    FULL_QUEUE = "full queue"
    THREAD = "thread"
    FUTURE = "future"
    OPENMP = "openmp"
    CHILD = "child"
    POOL = "pool"
    EXECUTOR = "executor"
    LOADER = "loader"
    EMPTY_LOADER = "empty loader"


class Idle(StrEnum):
    """What a process with nothing to do waits for."""

    USER = "user"
    REQUEST = "request"


@dataclass(frozen=True, slots=True)
class DeadThread:
    """A thread that used what is waited for, and has died of an exception."""

    name: str
    failure: Failure
    alone: bool = False  # no other live thread uses it


@dataclass(frozen=True, slots=True)
class Awaited:
    kind: WaitKind
    name: str = ""  # the prompt, path, address, variable, or a loader's settings
    mount: str = ""  # that the path is on
    pids: tuple[int, ...] = ()  # the processes that are waited for, or that hold the file lock
    certain: bool = False  # it has no timeout, and only `pids` can end it
    helpers: tuple[int, ...] = ()  # the pool's own threads, all of which wait for its workers
    dead_thread: DeadThread | None = None


@dataclass(frozen=True, slots=True)
class InitArgs:
    """A call of init_process_group that has not returned, with the variables that it read."""

    rank: int
    size: int
    method: str = "env"  # the scheme of init_method; "store" if the script passed its own
    host: str = ""
    port: int | None = None
    path: str = ""
    namespaces: str = ""  # in another, the same loopback port or path is another store
    has_store: bool = False  # the rendezvous is over, and the backend is connecting
    agent_store: bool = False  # torch expects torchrun's agent to serve the port, not rank 0
    env_rank: int | None = None
    env_size: int | None = None
    local_rank: int | None = None
    spawn_index: int | None = None
    several_nodes: bool = False  # its launcher's variables speak of other nodes
    catches: bool = False  # the script would survive this call's timeout
    listening: bool | None = None  # some process on its machine listens on the port
    reached: bool | None = None  # it has a connection to the port
