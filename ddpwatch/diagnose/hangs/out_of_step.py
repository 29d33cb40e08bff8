"""Traces a verdict back to the first collective at which the ranks differ."""

from dataclasses import replace

from ddpwatch import text
from ddpwatch.diagnose.evidence import first_difference, phases, stack_split
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.hangs import mismatch_advice
from ddpwatch.diagnose.hangs.advice import Advice
from ddpwatch.diagnose.verdicts import minority, ordered, place, with_sites
from ddpwatch.model import Cause, Snapshot, Verdict, members_of
from ddpwatch.model.calls import FirstDifference

_MAY_FOLLOW = (*mismatch_advice.CAUSES, Cause.WAIT_CYCLE)


def explains(verdict: Verdict, snapshot: Snapshot) -> bool:
    return snapshot.difference is not None and verdict.cause in _MAY_FOLLOW


def _threads(difference: FirstDifference) -> str | None:
    """Says which side called on which thread, if they differ in that."""
    sides = [side for side in difference.sides if side.site.frames]
    if len({side.site.in_background for side in sides}) < 2:
        return None
    return "; ".join(
        f"{text.name_ranks(members_of(side.ranks))} called {side.site.name.strip('_')} on"
        f" {'a background' if side.site.in_background else 'the main'} thread"
        for side in sides[: stack_split.MAX_SIDES_SHOWN]
    )


def trace_back(verdict: Verdict, ranks: Ranks, snapshot: Snapshot) -> Verdict:
    """Takes the blame, lines and advice from there, since the last call may be innocent."""
    difference = snapshot.difference
    assert difference
    then = first_difference.ranks_then(difference, ranks.values())
    sides = stack_split.find(then)
    callers = [members_of(side.ranks) for side in difference.sides]
    general = replace(verdict, cause=Cause.COLLECTIVE_MISMATCH)
    advice = mismatch_advice.refine(general, sides, snapshot.blocks).advice
    culprits = minority(callers, difference.undecided)
    if threads := _threads(difference):  # it is chance which rank's thread came first
        advice = Advice.BACKGROUND.says(sides=threads)
        culprits = set()
    involved = {*verdict.culprits, *verdict.suspects, *verdict.waiting}
    involved.update(rank.rank for rank in then)
    suspects = (
        set() if culprits else {*verdict.culprits, *verdict.suspects, *(r.rank for r in then)}
    )
    verdict = replace(
        verdict,
        culprits=ordered(culprits),
        suspects=ordered(suspects),
        waiting=ordered(n for n in involved - culprits - suspects if ranks[n].ended_s is None),
        advice=advice,
        divergence=stack_split.describe(sides),
    )
    verdict = with_sites(verdict, ranks)
    named = (rank for rank in then if rank.rank in culprits | suspects)
    now = {(where.rank, place(where)) for where in verdict.where}
    earlier = [w for w in map(phases.where, named) if w and (w.rank, place(w)) not in now]
    if not earlier:
        return verdict
    at = f"collective {difference.seq}, {difference.group}"
    return replace(
        verdict,
        summary=f"{verdict.summary}; the ranks first differ at {at}",
        divergence=verdict.divergence and f"at {at}, {verdict.divergence}",
        where=(*earlier, *verdict.where),
    )
