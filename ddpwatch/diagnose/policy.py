"""When to look closer, when to report, when to end an attempt, and whether to start another."""

from collections.abc import Sequence
from enum import IntEnum

from ddpwatch import text
from ddpwatch.diagnose import gpu_health
from ddpwatch.model import (
    Action,
    Decision,
    Exit,
    RankSample,
    Retry,
    Snapshot,
    Tier,
    Verdict,
)
from ddpwatch.settings import Settings

REPORT_S = 10.0
STARTUP_REPORT_S = 120.0
STUCK_S = 60.0
SEEN_QUIET_S = 1.0
NO_TIMEOUT_S = 1800.0
STEPS_TO_TRUST = 3
SAME_FAILURES = 3
MAX_BACKOFF_S = 30.0


class Due(IntEnum):
    NOTHING = 0
    REPORT = 1
    END = 2


def usual_gap_s(ranks: Sequence[RankSample]) -> float:
    return max((rank.gap_s or 0 for rank in ranks), default=0.0)


def second_look_s(verdict: Verdict) -> float:
    """How long a proof must stand. A rank that has ended is often about to exit, and say more."""
    return (
        3.0
        if verdict.cause == "holdout_ended"
        else 2.0
        if verdict.exception and verdict.exception.fatal
        else 0.7
    )


def is_hung(verdict: Verdict | None, *, by_hand: bool) -> bool:
    """Whether it is idle to wait long for the ranks to act on a signal.

    A rank that only sleeps can still save, and gets a scheduler's time for that, but not Ctrl+C's.
    """
    if verdict is None or verdict.tier is Tier.WORKING:
        return False
    if verdict.tier is Tier.SILENT and not by_hand:
        return False
    return verdict.tier is Tier.DEADLOCK or verdict.quiet_s >= 3


def _margin_s(timeout_s: float) -> float:
    return min(15.0, max(1.5, timeout_s * 0.02))


def timeout_is_near(verdict: Verdict) -> bool:
    """Whether torch is about to end a job that is working."""
    if (
        verdict.tier is not Tier.WORKING
        or verdict.timeout_s is None
        or verdict.timeout_left_s is None
    ):
        return False
    return verdict.timeout_left_s <= min(verdict.timeout_s / 2, max(10.0, verdict.timeout_s / 5))


def _limit_reached(verdict: Verdict, ranks: Sequence[RankSample], settings: Settings) -> bool:
    if settings.max_stall_s is not None and verdict.stalled_s >= settings.max_stall_s:
        return True
    # A holdout that can't be seen may be working.
    if verdict.tier is Tier.WORKING or verdict.cause == "holdout_unseen":
        return False
    quiet_s = min(verdict.quiet_s, verdict.stalled_s)
    lost = verdict.cause == "node_unreachable"
    if lost and verdict.tier is Tier.STUCK:
        return quiet_s >= (settings.hang_timeout_s or STUCK_S)
    # A node that was last seen at work may still be.
    if settings.hang_timeout_s is not None and not lost:
        return quiet_s >= settings.hang_timeout_s
    if verdict.tier is Tier.STUCK and max(rank.steps or 0 for rank in ranks) >= STEPS_TO_TRUST:
        longest_s = max(rank.longest_step_s or 0 for rank in ranks)
        if quiet_s >= max(STUCK_S, 10 * longest_s):
            return True
    if verdict.exception is not None and not verdict.waiting:
        return quiet_s >= STUCK_S  # the script has failed, and only lingers
    if verdict.timeout_s is not None and verdict.timeout_left_s is not None:
        # A short timeout may come before there was time to see whether the holdout works.
        return verdict.timeout_left_s <= _margin_s(verdict.timeout_s) and quiet_s >= SEEN_QUIET_S
    # No timer of torch's is known to run, so allow what the longest one would.
    return quiet_s >= max(NO_TIMEOUT_S, *(rank.timeout_s or 0 for rank in ranks))


def due(verdict: Verdict, ranks: Sequence[RankSample], settings: Settings, held_s: float) -> Due:
    """What a hang's verdict calls for, now that it has stood unchanged for `held_s`."""
    if verdict.tier is Tier.PAUSED:
        return Due.NOTHING
    if verdict.tier is Tier.DEADLOCK:
        return Due.END if held_s >= second_look_s(verdict) else Due.NOTHING
    if _limit_reached(verdict, ranks, settings):
        return Due.END
    report_s = max(REPORT_S, 5 * usual_gap_s(ranks))
    if verdict.tier is not Tier.WORKING:
        return Due.REPORT if min(verdict.quiet_s, verdict.stalled_s) >= report_s else Due.NOTHING
    if not any(rank.steps or rank.heartbeats for rank in ranks) and not verdict.waiting:
        report_s = max(report_s, STARTUP_REPORT_S)
    return Due.REPORT if verdict.stalled_s >= report_s else Due.NOTHING


class Restarts:
    """The budget, the back-off, and the reasons not to try again."""

    def __init__(self, budget: int | None, settings: Settings) -> None:
        """With no budget, restarts are somebody else's business."""
        self.budget, self.used = budget, 0
        self._settings = settings
        self._signatures: list[object] = []
        self._fruitless = 0

    def decide(self, verdict: Verdict, snapshot: Snapshot, obstacle: str | None = None) -> Decision:
        """Call it once for each attempt that is being ended. An `obstacle` bars a restart."""
        crashed = verdict.tier is Tier.CRASH
        code = Exit.FAILED if crashed else Exit.HUNG
        steps = max((rank.steps or rank.heartbeats for rank in snapshot.ranks), default=0)
        self._fruitless = 0 if steps >= STEPS_TO_TRUST else self._fruitless + 1
        self._signatures.append(_signature(verdict, snapshot))
        repeats = self._signatures[-SAME_FAILURES:].count(self._signatures[-1])
        if verdict.cause == "exit_hang":
            return Decision(Action.KILL, "training had finished", Exit.HUNG_AT_EXIT)
        if reason := gpu_health.unfit(gpu_health.gpus_of(snapshot.ranks, snapshot.gpus)):
            return Decision(Action.KILL, reason, Exit.HARDWARE)
        if verdict.retry is Retry.ELSEWHERE:
            return Decision(Action.KILL, "try another node", Exit.HARDWARE)
        if verdict.retry is Retry.NEVER:
            return Decision(Action.KILL, "a restart can't help", code)
        if not crashed and self._settings.on_hang == "kill":
            return Decision(Action.KILL, "--on-hang is kill", code)
        if self.budget is None:
            return Decision(Action.KILL, "that is up to whoever started the trainer", code)
        if self.used >= self.budget:
            spent = (
                f"all {text.count(self.budget, 'restart')} used"
                if self.budget > 1
                else "the one restart is used"
            )
            return Decision(Action.KILL, spent if self.budget else "--max-restarts is 0", code)
        if obstacle:
            return Decision(Action.KILL, obstacle, code)
        if repeats >= SAME_FAILURES:
            return Decision(
                Action.KILL,
                f"{repeats} attempts in a row failed the same way at the same step",
                code,
            )
        self.used += 1
        # An attempt that trained has earned a prompt restart.
        delay_s = min(
            MAX_BACKOFF_S,
            0.25 * 2 ** min(10, max(self._fruitless + 1 if self._fruitless else 0, repeats - 1)),
        )
        return Decision(Action.RESTART, f"{self.used} of {self.budget}", code, delay_s)

    def decide_blindly(self) -> Decision:
        """For a crash that has no verdict, only the budget counts."""
        if self.used >= (self.budget or 0):
            return Decision(Action.KILL, "no restart is left", Exit.FAILED)
        self.used += 1
        return Decision(Action.RESTART, f"{self.used} of {self.budget}", Exit.FAILED, 1.0)


def _signature(verdict: Verdict, snapshot: Snapshot) -> object:
    """Equal for two attempts that failed the same way at the same step.

    A resumed job counts optimizer steps from 0, so the script's own counters are compared too.
    """
    numbers = set(verdict.culprits or verdict.suspects)
    named = [rank for rank in snapshot.ranks if rank.rank in numbers]
    # A rank that was killed or froze could not be asked, and its count of steps is out of date.
    known = (
        [r for r in named if r.position] or [r for r in snapshot.ranks if r.position][:1] or named
    )
    lines = {(where.file, where.line) for where in verdict.where}
    return (
        verdict.tier,
        verdict.cause,
        verdict.culprits,
        lines,
        [(r.steps, r.position) for r in known],
    )
