"""Principle 6: a verdict is withdrawn if the job moves before the first signal."""

from collections.abc import Sequence

from ddpwatch.diagnose.evidence import phases, work
from ddpwatch.diagnose.verdicts import place
from ddpwatch.model import RankSample, Tier, Verdict


def moved(verdict: Verdict, judged: Sequence[RankSample], now: Sequence[RankSample]) -> bool:
    """Says whether this node's ranks have moved between the samples `judged` and `now`."""
    if verdict.tier in (Tier.CRASH, Tier.RUINED):
        return False
    involved = {*verdict.culprits, *verdict.suspects, *verdict.waiting}
    before = {rank.pid: rank for rank in judged if not involved or rank.rank in involved}
    return any(_moved(verdict, before[rank.pid], rank) for rank in now if rank.pid in before)


def _moved(verdict: Verdict, before: RankSample, now: RankSample) -> bool:
    if (before.steps, before.heartbeats) != (now.steps, now.heartbeats) or now.paused:
        return True
    if not now.alive or (now.ended_s is not None and before.ended_s is None):
        # The exit of a holdout whose script had already ended is not progress.
        departed = verdict.tier is Tier.DEADLOCK and before.ended_s is not None
        return before.alive and not now.exit_code and not now.failure and not departed
    ran = (now.still_s or 0) < (before.still_s or 0) or not work.stands_still(now)
    if not ran or not now.fresh or now.failure:
        return False
    if before.collectives != now.collectives:
        return True
    elsewhere = before.threads and place(phases.where(before)) != place(phases.where(now))
    return work.stands_still(before) and bool(elsewhere)
