"""What a rank's child processes are doing, and which of them the rank waits for."""

from itertools import takewhile

from ddpwatch import text
from ddpwatch.diagnose.evidence import phases
from ddpwatch.model import Child, Frame, RankSample, State, WaitKind

_WORKER_LOOPS = ("worker", "_process_worker", "_worker_loop")
_FETCHING_TASK = ("queues.py", "connection.py", "synchronize.py", "selectors.py")


def awaited(rank: RankSample) -> list[Child]:
    pids = set(rank.awaited.pids) if rank.awaited else set()
    return [child for child in rank.children if child.pid in pids]


def own_frames(child: Child) -> tuple[Frame, ...]:
    """Takes its main thread's. A forked process's stack goes on into its parent's frames."""
    main = next((thread for thread in child.threads if thread.training), None)
    return tuple(takewhile(lambda f: f.function != "_bootstrap", main.frames if main else ()))


def has_no_task(child: Child) -> bool:
    """Says whether it is a pool's or a loader's worker that waits to be given something to do."""
    frames = own_frames(child)
    inner = list(takewhile(lambda f: f.file.rpartition("/")[2] in _FETCHING_TASK, frames))
    loop = frames[len(inner)] if len(inner) < len(frames) else None
    in_loop = loop is not None and loop.function in _WORKER_LOOPS and not phases.is_users(loop.file)
    return in_loop and bool(inner) and inner[-1].function == "get"


def flushes_queue(child: Child) -> bool:
    """Says whether it is exiting, and waits for a multiprocessing queue to be flushed."""
    return any(frame.function == "_finalize_join" for frame in own_frames(child))


def in_openmp(child: Child) -> bool:
    return child.awaited is not None and child.awaited.kind is WaitKind.OPENMP


def is_deadlocked(child: Child) -> bool:
    """A fork copies a process's locks, but not the threads that would release them."""
    return child.forked and child.locked and child.state is State.SLEEPING


def line(child: Child) -> str:
    """` at train.py:8 in features`, or nothing if no line of the user's is known."""
    frame = phases.users_frame(own_frames(child))
    if frame is None or not phases.is_users(frame.file):
        return ""
    return f" at {text.shorten(frame.file.rpartition('/')[2], 80)}:{frame.line} in {frame.function}"
