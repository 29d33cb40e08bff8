"""Amends a verdict for unreachable ranks: they are to blame, or they leave the cause unknown."""

from collections.abc import Sequence
from dataclasses import replace

from ddpwatch import text
from ddpwatch.diagnose import crashes
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.verdicts import are, ordered
from ddpwatch.model import Cause, RankSample, Retry, Snapshot, Tier, Verdict

STALL_AFTER_SILENCE_S = 5.0  # a stall this soon after a node fell silent is blamed on that node
# These causes say only that no visible rank holds the job up.
_NO_HOLDOUT = (
    Cause.HOLDOUT_UNSEEN,
    Cause.UNRECORDED_WAIT,
    Cause.CONNECTION_BLOCKED,
    Cause.EXIT_HANG,
)


def name_nodes(ranks: Sequence[RankSample]) -> str:
    return text.name_nodes({rank.node: rank.host for rank in ranks if rank.node is not None})


def locate(verdict: Verdict, snapshot: Snapshot) -> Verdict:
    named = {*verdict.culprits, *verdict.suspects}
    ranks = [rank for rank in snapshot.ranks if rank.rank in named and rank.node is not None]
    return replace(verdict, nodes=name_nodes(ranks)) if ranks else verdict


def explain(verdict: Verdict, seen: Ranks, snapshot: Snapshot) -> Verdict:
    """`verdict` was reached on the ranks that could be `seen`."""
    others = [rank for rank in snapshot.ranks if rank.rank not in seen]
    if not others:
        return verdict
    verdict = replace(verdict, unseen=_unseen(others, snapshot))
    silent = [rank for rank in others if rank.unheard_s is not None]
    if verdict.tier is Tier.CRASH:
        if verdict.culprits or not crashes.only_victims(seen):
            return verdict
        victims = ordered([*verdict.waiting, *verdict.suspects])
        verdict = replace(verdict, suspects=(), waiting=victims)
        return _blame(verdict, silent, snapshot, Tier.CRASH) if silent else verdict
    if verdict.cause not in _NO_HOLDOUT:
        return verdict
    waiting = ordered([*verdict.waiting, *verdict.culprits, *verdict.suspects])
    verdict = replace(verdict, culprits=(), suspects=(), waiting=waiting)
    if left := [rank for rank in silent if rank.left]:
        return _blame(verdict, left, snapshot, Tier.DEADLOCK)
    # If the job went on after a node fell silent, what was lost is its watchdog, not its ranks.
    margin_s = STALL_AFTER_SILENCE_S + 2 * max(
        (rank.gap_s or 0 for rank in seen.values()), default=0
    )
    if lost := [rank for rank in silent if (rank.unheard_s or 0) <= verdict.stalled_s + margin_s]:
        busy = any(rank.worked_s is not None for rank in lost)
        quiet_s = min(verdict.quiet_s, *(rank.unheard_s or 0 for rank in lost))
        verdict = replace(verdict, quiet_s=quiet_s)
        return _blame(verdict, lost, snapshot, Tier.SILENT if busy else Tier.STUCK)
    return replace(
        verdict,
        tier=Tier.SILENT,
        cause=Cause.HOLDOUT_UNSEEN,
        summary=f"{are(waiting)} waiting, and no rank that can be seen holds the job up",
        advice="look at the other nodes' logs, and check that each runs under ddpwatch.",
    )


def _unseen(others: Sequence[RankSample], snapshot: Snapshot) -> str:
    who = are([rank.rank for rank in others])
    if snapshot.cut_off:
        return f"{who} not visible from here, since the store that the nodes share does not answer"
    return f"{who} not visible from here, since no ddpwatch reports on them"


def _blame(
    verdict: Verdict, silent: Sequence[RankSample], snapshot: Snapshot, tier: Tier
) -> Verdict:
    numbers = ordered(rank.rank for rank in silent)
    nodes = name_nodes(silent)
    gone = {rank.node for rank in silent}
    left = all(rank.left for rank in silent)
    # Whoever has lost the store, or most other nodes, may be the one that is cut off.
    few = len(gone) == 1 or 2 * len(gone) < len({rank.node for rank in snapshot.ranks} - {None})
    sure = left or (few and not snapshot.cut_off)
    unheard = text.duration(min(rank.unheard_s or 0 for rank in silent))
    if left:
        happened = "left the job"
        advice = "ddpwatch there was told to stop, or could not go on. Its own log says why."
    elif sure:
        happened = f"fell silent {unheard} ago"
        advice = "it has died, frozen or lost its network. Check it, or leave it out of the job."
    else:
        happened = f"can't be reached from here, for {unheard} now"
        advice = "either side has died, frozen or lost its network. Compare the nodes' logs."
    rest = "failed" if tier is Tier.CRASH else "wait" + ("s" if len(verdict.waiting) == 1 else "")
    tail = f"; {text.name_ranks(verdict.waiting)} {rest}" if verdict.waiting else ""
    return replace(
        verdict,
        tier=tier,
        cause=Cause.NODE_LEFT if left else Cause.NODE_UNREACHABLE,
        culprits=numbers if sure else (),
        suspects=() if sure else numbers,
        summary=f"{nodes}, with {text.name_ranks(numbers)}, {happened}{tail}",
        advice=advice,
        exception=None,
        retry=Retry.YES,
    )
