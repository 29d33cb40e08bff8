"""Principle 7: after SIGTERM, busy ranks get torchrun's grace period, and longer if they write."""

from collections.abc import Collection, Iterable, Iterator

from ddpwatch.diagnose.evidence import phases, threads, work
from ddpwatch.diagnose.gate import actors
from ddpwatch.model import Effort, RankSample, Thread

REACT_TO_SIGNAL_S = 2.0  # in which a rank must show that it does something about the signal
AFTER_WRITE_S = 10.0  # for an fsync, a rename, a barrier or the next shard
WRITE_LIMIT_S = 300.0  # from the signal

Place = tuple[int | None, bool, str, int]  # pid, whether of the training thread, file and line


def places_of(rank: RankSample, among: Iterable[Thread]) -> Iterator[Place]:
    for thread in among:
        if frame := phases.users_frame(thread.frames):
            yield rank.pid, thread.training, frame.file, frame.line


def at_work(rank: RankSample, stood_at: Collection[Place]) -> bool:
    """Says whether the rank works, or may wake at a line that it has reached since the signal."""
    if not rank.alive or phases.polls(rank):
        return False
    if work.doing(rank):
        return True
    waking = [t for t in threads.others(rank) if threads.may_wake(t)]
    if rank.training_thread and actors.could_continue(rank, holdout=True):
        waking.append(rank.training_thread)
    return any(place not in stood_at for place in places_of(rank, waking))


class Grace:
    """The grace period of one stop. Polled with the time since the signal, it says when to kill."""

    def __init__(self, limit_s: float, *, in_full: bool) -> None:
        """With `in_full`, idle ranks get all of `limit_s` too, as when no hang was diagnosed."""
        self._limit_s = limit_s
        self._in_full = in_full
        self._worked_s = 0.0
        self._wrote_s: float | None = None

    def is_over(self, passed_s: float, effort: Effort) -> bool:
        if effort is not Effort.NONE:
            self._worked_s = passed_s
        if effort is Effort.WRITING:
            self._wrote_s = passed_s
        writes = self._wrote_s is not None and passed_s - self._wrote_s < AFTER_WRITE_S
        if writes and passed_s < WRITE_LIMIT_S:
            return False
        still = not self._in_full and passed_s - self._worked_s >= REACT_TO_SIGNAL_S
        return still or passed_s >= self._limit_s
