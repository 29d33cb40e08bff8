"""Principle 4: a recorder entry that is older than its own timeout is no evidence of a wait.

Had a thread been waiting for it, torch would have raised. It failed and the script went on, or it
was captured in a graph and never ran.
"""

from dataclasses import replace

from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.model import Group, Op, RankSample


def _is_stale(op: Op) -> bool:
    return not op.done and op.timeout_s is not None and op.age_s > op.timeout_s


def _expire(group: Group, still_s: float) -> Group:
    stale = [op for op in group.ops or () if _is_stale(op)]
    if not stale:
        return group
    # A stale entry still counts as issued, but `reused` keeps it from proving a mismatch.
    ops = tuple(replace(op, done=True) if _is_stale(op) else op for op in group.ops or ())
    # A rank that has stood still for longer than the timeout may be waiting for it after all.
    untracked = any((op.timeout_s or 0) < still_s for op in stale)
    return replace(group, ops=ops, reused=True, untracked=untracked)


def _without_stale(rank: RankSample) -> RankSample:
    if not any(_is_stale(op) for group in rank.groups or () for op in group.ops or ()):
        return rank
    return replace(rank, groups=tuple(_expire(g, rank.still_s or 0) for g in rank.groups or ()))


def admit(ranks: Ranks) -> Ranks:
    return {number: _without_stale(rank) for number, rank in ranks.items()}
