"""Whether a thread is the script's or a library's, and whether it could wake by itself."""

import re
from collections.abc import Iterator

from ddpwatch.diagnose import phases
from ddpwatch.model import RankSample, Thread

_PACKAGE = re.compile(r"-packages/(\w+)")
_UNTIMED = re.compile(r"\.(acquire|get|join)\((block(ing)?=True)?\)$|_wait_for_tstate_lock\(\)$")
_WITH_LOCK = re.compile(r"with [\w.]+:")
# Functions of the standard library that run tasks submitted by the script.
_RUNS_TASKS = {
    ("concurrent/futures/thread.py", "run"),
    ("asyncio/base_events.py", "run_forever"),
    ("sched.py", "run"),
}


def is_idle(thread: Thread) -> bool:
    """On a lock, a queue or a join with no timeout: only another thread can wake it."""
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


def _is_scripts(thread: Thread, trainers: set[str], joining: bool) -> bool:
    """`trainers` are the installed packages that run the training, and so are the script too."""
    # A builtin such as time.sleep does nothing more, but its end wakes a thread that joins it.
    matters = joining or any(not frame.file.endswith("/threading.py") for frame in thread.frames)
    if thread.awaits_tasks or (thread.started_by_script and (matters or thread.timer)):
        return True
    if thread.timer is not None:
        package = _PACKAGE.search(thread.timer)
        return package is None or package[1] in (*trainers, "torch")
    packages = _packages(thread)
    if packages & trainers:
        return True
    for frame in thread.frames:
        runs_tasks = any(frame.file.endswith(f) and frame.function == n for f, n in _RUNS_TASKS)
        if phases.is_users(frame.file) or "/torch/distributed/" in frame.file:
            return True
        if runs_tasks and not packages:
            return True
    return False


def others(rank: RankSample) -> Iterator[Thread]:
    """The script's threads other than the training thread. Libraries' threads are left out."""
    trainers, delegates = _packages(rank.training_thread) - {"torch"}, phases.delegates(rank)
    joining = any(map(_joins, rank.threads))
    for thread in rank.threads:
        beside = not thread.training and not thread.stale and thread not in delegates
        if beside and _is_scripts(thread, trainers, joining):
            yield thread
