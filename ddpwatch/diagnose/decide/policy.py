"""When to report a stall, when to save its evidence, and when to end the attempt."""

from collections.abc import Sequence
from enum import IntEnum

from ddpwatch.model import Cause, RankSample, Tier, Verdict
from ddpwatch.settings import Settings

REPORT_S = 10.0
STARTUP_REPORT_S = 120.0
STUCK_S = 60.0
MIN_QUIET_BEFORE_SAVE_S = 1.0
NO_TIMEOUT_S = 1800.0
STEPS_TO_TRUST = 3


class Due(IntEnum):
    NOTHING = 0
    REPORT = 1
    SAVE = 2  # the evidence, before torch's timeout fires
    END = 3


def usual_gap_s(ranks: Sequence[RankSample]) -> float:
    return max((rank.gap_s or 0 for rank in ranks), default=0.0)


def second_look_s(verdict: Verdict, ranks: Sequence[RankSample]) -> float:
    """Returns how long a deadlock must last.

    A rank whose script has ended may soon exit, and tell more.
    """
    if verdict.cause == Cause.HOLDOUT_ENDED:
        return 3.0
    if verdict.exception and verdict.exception.fatal:
        return 2.0
    # nccl2 looks for finished operations once a second, so a cycle of them may be over already.
    backends = {group.backend for rank in ranks[:64] for group in rank.groups or ()}
    return 1.2 if verdict.cause == Cause.WAIT_CYCLE and backends - {None, "gloo", "nccl"} else 0.7


def is_hung(verdict: Verdict | None, *, by_hand: bool) -> bool:
    """Says whether the ranks are unlikely to handle a signal, so that idle ones need no grace.

    A rank that might still wake could save a checkpoint, so it gets one, unless stopped `by_hand`.
    """
    if verdict is None or verdict.tier is Tier.WORKING:
        return False
    if (verdict.tier is Tier.SILENT or verdict.unless) and not by_hand:
        return False
    return verdict.tier is Tier.DEADLOCK or verdict.quiet_s >= 3


def _margin_s(timeout_s: float) -> float:
    return min(15.0, max(3.0, timeout_s * 0.02))


def timeout_is_near(verdict: Verdict) -> bool:
    """Says whether torch is about to end a job that is working."""
    timeout_s = verdict.timeout_s
    left_s = verdict.timeout_left_s
    if verdict.tier is not Tier.WORKING or timeout_s is None or left_s is None:
        return False
    return left_s <= min(timeout_s / 2, max(10.0, timeout_s / 5))


def _users_limit_reached(verdict: Verdict, settings: Settings) -> bool:
    if settings.max_stall_s is not None and verdict.stalled_s >= settings.max_stall_s:
        return True
    # A holdout that can't be seen may be working, as may a node that was last seen at work.
    lost_at_work = verdict.cause == Cause.NODE_UNREACHABLE and verdict.tier is not Tier.STUCK
    if verdict.tier is Tier.WORKING or verdict.cause == Cause.HOLDOUT_UNSEEN or lost_at_work:
        return False
    limit_s = settings.hang_timeout_s
    return limit_s is not None and min(verdict.quiet_s, verdict.stalled_s) >= limit_s


def _default_limit_reached(verdict: Verdict, ranks: Sequence[RankSample]) -> bool:
    """Call it only for a verdict that has passed the gate."""
    if verdict.unless or verdict.tier is Tier.WORKING or verdict.cause == Cause.HOLDOUT_UNSEEN:
        return False
    quiet_s = min(verdict.quiet_s, verdict.stalled_s)
    if verdict.tier is Tier.STUCK and max(rank.steps or 0 for rank in ranks) >= STEPS_TO_TRUST:
        longest_s = max(rank.longest_step_s or 0 for rank in ranks)
        if quiet_s >= max(STUCK_S, 10 * longest_s):
            return True
    if verdict.exception is not None and not verdict.waiting:
        return quiet_s >= STUCK_S  # the script has failed, and only lingers
    # If no timer of torch's is known to run, allow what the longest one would.
    longest_s = max(NO_TIMEOUT_S, *(rank.timeout_s or 0 for rank in ranks))
    return verdict.timeout_s is None and quiet_s >= longest_s


def _timeout_is_due(verdict: Verdict) -> bool:
    if verdict.tier is Tier.WORKING or verdict.timeout_s is None or verdict.timeout_left_s is None:
        return False
    # A short timeout may come before there was time to see whether the holdout works.
    seen = min(verdict.quiet_s, verdict.stalled_s) >= MIN_QUIET_BEFORE_SAVE_S
    return seen and verdict.timeout_left_s <= _margin_s(verdict.timeout_s)


def due(verdict: Verdict, ranks: Sequence[RankSample], settings: Settings, held_s: float) -> Due:
    """Returns what a hang's verdict calls for, now that it has stood unchanged for `held_s`."""
    if verdict.tier is Tier.PAUSED:
        return Due.NOTHING
    if verdict.tier is Tier.DEADLOCK:
        return Due.END if held_s >= second_look_s(verdict, ranks) else Due.NOTHING
    if _users_limit_reached(verdict, settings):
        return Due.END
    if settings.hang_timeout_s is None and _default_limit_reached(verdict, ranks):
        return Due.END
    if _timeout_is_due(verdict):
        return Due.SAVE
    if verdict.doubted and held_s >= second_look_s(verdict, ranks):
        return Due.REPORT
    report_s = max(REPORT_S, 5 * usual_gap_s(ranks))
    if verdict.tier is not Tier.WORKING:
        return Due.REPORT if min(verdict.quiet_s, verdict.stalled_s) >= report_s else Due.NOTHING
    # A cell or a request that has yet to take a step may be loading data, as a script does first.
    starting = all(rank.was_idle or not (rank.steps or rank.heartbeats) for rank in ranks)
    if starting and not verdict.waiting and verdict.cause != Cause.LOADER_EMPTY:
        report_s = max(report_s, STARTUP_REPORT_S)
    return Due.REPORT if verdict.stalled_s >= report_s else Due.NOTHING
