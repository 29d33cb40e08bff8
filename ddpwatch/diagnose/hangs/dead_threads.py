"""The proof that a rank waits, with no timeout, for a thread that has died of an exception."""

from collections.abc import Collection

from ddpwatch.diagnose.evidence import threads
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.hangs import blocked_on
from ddpwatch.diagnose.verdicts import ordered
from ddpwatch.model import Cause, RankSample, Tier, Verdict

STILL_S = 3.0


def _waits_in_vain(rank: RankSample) -> bool:
    dead = rank.awaited and rank.awaited.dead_thread
    thread = rank.training_thread
    still = rank.fresh and (rank.still_s or 0) >= STILL_S
    return bool(dead and dead.alone and still and thread and threads.is_idle(thread))


def find(ranks: Ranks, holdouts: Collection[int]) -> Verdict | None:
    culprits = ordered(number for number in holdouts if _waits_in_vain(ranks[number]))
    awaited = ranks[culprits[0]].awaited if culprits else None
    if awaited is None or awaited.dead_thread is None:
        return None
    return Verdict(
        Tier.DEADLOCK,
        Cause.HIDDEN_EXCEPTION,
        culprits,
        summary=f"rank {culprits[0]} waits for {blocked_on.subject(awaited)}"
        + blocked_on.death(awaited.dead_thread),
        advice=blocked_on.DEAD_THREAD_ADVICE,
        exception=awaited.dead_thread.failure,
    )
