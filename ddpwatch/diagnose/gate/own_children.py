"""Principle 1, for a rank that waits on its own children: who could yet end that wait."""

from ddpwatch.diagnose.evidence import children
from ddpwatch.model import Child, RankSample, State


def _could_act(child: Child, awaited: bool) -> str | None:
    if child.state is State.EXITED or (child.of_library and not awaited):
        return None
    if child.alarm:
        return "has an alarm set"
    # Python runs its handlers when a lock's wait is interrupted, but never inside OpenMP.
    if awaited and child.locked and child.handles_signals and not children.in_openmp(child):
        return "may be woken by a signal"
    # A loader's worker polls for tasks, and has no hold on any other process.
    return None if child.idle or child.is_loader_worker else "may yet act"


def could_end_wait(rank: RankSample) -> str | None:
    if rank.alarm:
        return "has an alarm set"
    if any(thread.timer is not None for thread in rank.threads):  # even a library's may kill one
        return "has a timer that may yet act"
    awaited = {child.pid for child in children.awaited(rank)}
    for child in rank.children:
        if what := _could_act(child, child.pid in awaited):
            return f"has a child, pid {child.pid}, that {what}"
    return None
