"""Summarises a node's ranks, and tells from all nodes' summaries how closely to observe them."""

from collections.abc import Sequence

from ddpwatch.diagnose.evidence import idle, work
from ddpwatch.diagnose.hangs.holdouts import WORKING_S
from ddpwatch.model import DetailLevel, Phase, RankSample, State
from ddpwatch.model.nodes import NodeSummary


def _pause(rank: RankSample) -> str | None:
    debugged = rank.phase is Phase.DEBUGGER
    return rank.paused or (f"rank {rank.rank} is in a debugger" if debugged else None)


def _may_wait(rank: RankSample) -> bool:
    """On a GPU, equal counters don't show that nothing is pending."""
    on_device = rank.cuda and rank.distributed and work.stands_still(rank)
    return rank.phase is Phase.COLLECTIVE or (on_device and work.inside_torch(rank))


def take(ranks: Sequence[RankSample]) -> NodeSummary:
    live = [rank for rank in ranks if rank.alive]
    return NodeSummary(
        live=len(live),
        gap_s=round(max((rank.gap_s or 0 for rank in ranks), default=0.0), 3),
        idle_s=min((rank.idle_s for rank in live), default=0.0),
        waiting_s=max((r.waiting_s for r in live if r.waiting_s is not None), default=None),
        blocked_s=max((r.idle_s for r in live if _may_wait(r)), default=None),
        working=any(
            r.worked_s is not None and r.worked_s < WORKING_S and not work.blocked(r) for r in live
        ),
        stopped=all(rank.state is State.STOPPED for rank in live),
        pause=next(filter(None, map(_pause, live)), None),
        idle=next(filter(None, map(idle.of, live)), None),
        awaits_work=all(idle.of(rank) or idle.follows(rank) for rank in live),
    )


def pause(summaries: Sequence[NodeSummary]) -> str | None:
    if reason := next((summary.pause for summary in summaries if summary.pause), None):
        return reason
    live = [summary for summary in summaries if summary.live]
    suspended = live and all(summary.stopped for summary in live)
    return "the whole job is suspended" if suspended else idle.pause(summaries)


def _limit_s(gap_s: float) -> float:
    """Returns how long without progress is worth a closer look."""
    return min(4.0, max(0.75, min(2 * gap_s, gap_s + 0.6)))


def usual_s(summary: NodeSummary) -> float:
    """Returns how long a rank may go without progress before it must say so.

    In steps of 0.2 s, since each change costs every probe a reading; and 0 until the job's pace is
    known.
    """
    return round((_limit_s(summary.gap_s) - 0.15) * 5) / 5 if summary.gap_s else 0.0


def detail(summaries: Sequence[NodeSummary]) -> DetailLevel:
    live = [summary for summary in summaries if summary.live]
    gap_s = max((summary.gap_s for summary in summaries), default=0.0)
    limit = _limit_s(gap_s)
    waiting = any((summary.waiting_s or 0) >= limit for summary in live)
    blocked = any((summary.blocked_s or 0) >= limit for summary in live)
    # Only a detailed report says that a rank is idle.
    still = idle.pause(summaries) or all(summary.idle_s >= limit for summary in live)
    if not live or not (waiting or blocked or still):
        return DetailLevel.STATUS
    # Entries cost the GIL for tens of milliseconds, and matter only if somebody waits.
    return (
        DetailLevel.OPS
        if blocked or any(p.waiting_s is not None for p in live)
        else DetailLevel.THREADS
    )
