"""Identical stacks grouped, with the user's frames apart from the libraries'."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ddpwatch import text
from ddpwatch.diagnose.evidence import phases
from ddpwatch.diagnose.verdicts import headline
from ddpwatch.model import Frame, RankSample, Thread, Where
from ddpwatch.page.view import IncidentView
from ddpwatch.report import console

MAX_GROUPS = 16
MAX_THREADS = 16
MAX_FRAMES = 2000  # on the page, after which no further group is shown
FRAMES_PER_RUN = 60


@dataclass(frozen=True, slots=True)
class FrameRun:
    """Consecutive frames that are all the user's, or all a library's."""

    users: bool
    frames: list[Frame]
    left_out: int


@dataclass(frozen=True, slots=True)
class Stack:
    title: str
    runs: list[FrameRun]
    native: tuple[str, ...]
    prominent: bool


@dataclass(frozen=True, slots=True)
class StackGroup:
    ranks: list[int]
    shown: RankSample
    about: str
    where: Where | None
    stacks: list[Stack]
    left_out: int  # threads


@dataclass(frozen=True, slots=True)
class StackGroups:
    shown: list[StackGroup]
    left_out: int  # ranks


def _runs(view: IncidentView, frames: Sequence[Frame]) -> list[FrameRun]:
    runs = []
    for users, found in itertools.groupby(frames, lambda frame: view.is_users(frame.file)):
        run = list(found)
        runs.append(FrameRun(users, run[:FRAMES_PER_RUN], len(run[FRAMES_PER_RUN:])))
    return runs


def _stacks(view: IncidentView, rank: RankSample, where: Where | None) -> list[Stack]:
    delegates = phases.delegates(rank)

    def stack(thread: Thread, owner: str = "") -> Stack:
        innermost = phases.users_frame(thread.frames)
        at = innermost and (innermost.file, innermost.line)
        pointed = where is not None and at == (where.file, where.line)
        title = f"{owner}thread {thread.name}"
        prominent = pointed or (not owner and (thread.training or thread in delegates))
        return Stack(title, _runs(view, thread.frames), thread.native[:FRAMES_PER_RUN], prominent)

    found = [stack(thread) for thread in rank.threads]
    for same in console.alike_children(rank):
        owner = f"child {same[0].name} (pid {text.ranges(child.pid for child in same)}), "
        found += [stack(thread, owner) for thread in same[0].threads]
    if rank.failure:
        title = f"exception {headline(rank.failure)}"
        found.insert(0, Stack(title, _runs(view, rank.failure.frames), (), True))
    return sorted(found, key=lambda stack: not stack.prominent)


def groups(view: IncidentView) -> StackGroups:
    verdict = view.verdict
    alike = console.alike_ranks(list(view.ranks.values()), verdict.culprits or verdict.suspects)
    # The largest group shows what is normal, so it is never left out.
    common = max(alike, key=len, default=None)
    shown: list[StackGroup] = []
    frames = 0
    for group in alike:
        if group is common or (len(shown) < MAX_GROUPS and frames < MAX_FRAMES):
            rank = group[0]
            where = view.where(rank.rank) or phases.where(rank)
            stacks = _stacks(view, rank, where)
            about = console.about_group(group, view.hosts)
            kept = stacks[:MAX_THREADS]
            rest = stacks[MAX_THREADS:]
            shown.append(StackGroup([r.rank for r in group], rank, about, where, kept, len(rest)))
            frames += sum(len(run.frames) for stack in kept for run in stack.runs)
    return StackGroups(shown, len(view.ranks) - sum(len(group.ranks) for group in shown))
