"""Whether a thread is the script's or a library's, and whether it could wake by itself."""

import re
from itertools import takewhile

from ddpwatch.diagnose.evidence import phases
from ddpwatch.model import RankSample, Thread

_PACKAGE = re.compile(r"-packages/(\w+)")
_UNTIMED = re.compile(r"\.(acquire|get|join)\((block(ing)?=True)?\)$|_wait_for_tstate_lock\(\)$")
_WITH_LOCK = re.compile(r"with [\w.]+:")
_FUTURE_FILE = "/concurrent/futures/_base.py"
# Functions of the standard library that run tasks submitted by the script.
_RUNS_TASKS = {
    ("concurrent/futures/thread.py", "run"),
    ("asyncio/base_events.py", "run_forever"),
    ("sched.py", "run"),
}


def is_idle(thread: Thread) -> bool:
    """Says whether it waits with no timeout on a lock, a queue or a join."""
    frames = thread.frames
    if not frames or thread.woke or thread.awaits_tasks or thread.awaits_process:
        return False
    if frames[0].file.endswith("/threading.py") and frames[0].function != "wait":
        # A join passes its timeout on, whether there is one or not.
        codes = [frame.code or "" for frame in frames[:2]]
        return frames[0].function == "_shutdown" or any(map(_UNTIMED.search, codes))
    return bool(_UNTIMED.search(phases.source(thread)) or _WITH_LOCK.match(frames[0].code or ""))


def waits_for_peers(thread: Thread) -> bool:
    return not thread.woke and (thread.awaits_work or phases.in_distributed(thread))


def may_wake(thread: Thread) -> bool:
    """It runs, sleeps, or waits for something outside the job."""
    return not is_idle(thread) and not waits_for_peers(thread)


def _packages(thread: Thread | None) -> set[str]:
    frames = thread.frames if thread else ()
    return {match[1] for frame in frames if (match := _PACKAGE.search(frame.file))}


def _joins(thread: Thread) -> bool:
    return any(f.function == "join" and f.file.endswith("/threading.py") for f in thread.frames)


def _runs_for_script(thread: Thread) -> bool:
    """Says whether it is in the script's code, or in torch.distributed, whoever started it."""
    return any(phases.is_users(f.file) or "/torch/distributed/" in f.file for f in thread.frames)


def _is_scripts(thread: Thread, trainers: set[str], joining: bool) -> bool:
    """`trainers` are the packages on the training thread's stack, for a start that was not seen."""
    # A builtin such as time.sleep does nothing more, but its end wakes a thread that joins it.
    matters = joining or any(not frame.file.endswith("/threading.py") for frame in thread.frames)
    if thread.awaits_tasks or (thread.started_by_script and (matters or thread.timer)):
        return True
    trainers = set() if thread.started_by_library else trainers
    if thread.timer is not None:
        package = _PACKAGE.search(thread.timer)
        return package is None or package[1] in (*trainers, "torch")
    if _runs_for_script(thread) or _packages(thread) & trainers:
        return True
    runs_tasks = any(
        f.file.endswith(file) and f.function == name
        for f in thread.frames
        for file, name in _RUNS_TASKS
    )
    return runs_tasks and not thread.started_by_library


def _waits_for_library(thread: Thread) -> bool:
    """Says whether it waits inside a library, or for a future, so that any thread may wake it."""
    inner = list(takewhile(lambda frame: not phases.is_users(frame.file), thread.frames))
    in_library = any(_PACKAGE.search(f.file) or f.file.endswith(_FUTURE_FILE) for f in inner)
    return in_library and len(inner) < len(thread.frames) and is_idle(thread)


def others(rank: RankSample) -> list[Thread]:
    """Returns the threads, other than the training thread, that may act for the script."""
    trainers = _packages(rank.training_thread) - {"torch"}
    delegates = phases.delegates(rank)
    joining = any(map(_joins, rank.threads))
    beside = [t for t in rank.threads if not t.training and not t.stale and t not in delegates]
    scripts = [thread for thread in beside if _is_scripts(thread, trainers, joining)]
    return beside if any(map(_waits_for_library, scripts)) else scripts


def blocks_exit(rank: RankSample) -> bool:
    """Says whether Python, before any exit handler, must join a thread that can't end by itself."""
    joined = (
        t for t in rank.threads if t.joined_at_exit and t.started_by_script and not t.training
    )
    return any(map(is_idle, joined))
