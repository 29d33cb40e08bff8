"""Principle 4: an entry that has outlived its own timeout shows no wait.

Had a thread been waiting for it, torch would have raised. It failed and the script went on, or it
was captured in a graph and never ran.
"""

from dataclasses import replace

from ddpwatch.diagnose.waits import Ranks
from ddpwatch.model import Op, RankSample


def _is_stale(op: Op) -> bool:
    return not op.done and op.timeout_s is not None and op.age_s > op.timeout_s


def _without_stale(rank: RankSample) -> RankSample:
    if not any(_is_stale(op) for group in rank.groups or () for op in group.ops or ()):
        return rank
    # Its number stays, as issued. What it was can no longer be held against the other ranks'.
    groups = tuple(
        replace(
            group,
            ops=tuple(replace(op, done=True) if _is_stale(op) else op for op in group.ops or ()),
            reused=True,
            # A rank that has stood still for as long may be waiting for it after all.
            untracked=any(
                _is_stale(op) and (op.timeout_s or 0) < (rank.still_s or 0)
                for op in group.ops or ()
            ),
        )
        if any(map(_is_stale, group.ops or ()))
        else group
        for group in rank.groups or ()
    )
    return replace(rank, groups=groups)


def admit(ranks: Ranks) -> Ranks:
    return {number: _without_stale(rank) for number, rank in ranks.items()}
