"""Proofs that a rank waits, with no timeout, for child processes that will never answer."""

from collections.abc import Collection

from ddpwatch import text
from ddpwatch.diagnose.evidence import children
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.hangs import blocked_on
from ddpwatch.diagnose.verdicts import ordered
from ddpwatch.model import Cause, Phase, RankSample, Retry, State, Tier, Verdict, WaitKind

STILL_S = 5.0  # for which neither the rank nor any thread of those children may have woken
_POOLS = (WaitKind.POOL, WaitKind.EXECUTOR)
_LOST_TASK_ADVICE = (
    "a Pool replaces a worker that dies, and waits for its task for ever. See dmesg for the OOM"
    " killer, and the task for a crash or an exit. ProcessPoolExecutor raises in such a case."
)


def _proof(rank: RankSample) -> tuple[Cause, str, str] | None:
    """Returns the cause, what the rank waits for, and the advice."""
    wait = rank.awaited
    awaited = children.awaited(rank)
    if not (wait and wait.certain and awaited and len(awaited) == len(wait.pids)):
        return None
    # A loader wakes every 5 s, to see whether its workers live.
    still = wait.kind is WaitKind.LOADER or (rank.still_s or 0) >= STILL_S
    if not (still and rank.fresh) or rank.phase in (Phase.EXIT, Phase.COLLECTIVE):
        return None
    live = [child for child in awaited if child.state is not State.EXITED]
    if not all(child.still_s >= STILL_S for child in live):
        return None
    blocked = [c for c in live if not (wait.kind in _POOLS and children.has_no_task(c))]
    if not all(map(children.is_deadlocked, blocked)):
        return None
    what = blocked_on.subject(wait)
    if blocked:
        where, advice = blocked_on.deadlock(blocked[0])
        who = blocked_on.label(blocked[0])
        link = f"; its child ({who})" if wait.kind is WaitKind.QUEUE else f" ({who}), which"
        return Cause.FORK_DEADLOCK, f"{what}{link} {where}", advice
    if wait.kind is WaitKind.POOL and live == awaited:
        lost = "a pool's task that will never finish: the worker that took it has died"
        return Cause.WORKER_LOST, lost, _LOST_TASK_ADVICE
    # A child that ended well may have nothing to do with the queue, which a library may fill.
    last = max(awaited, key=lambda child: bool(child.exit_code))
    if wait.kind is WaitKind.QUEUE and not live and last.exit_code:
        fate = f"its child (pid {last.pid}) {blocked_on.fate(last)}"
        lost = f"{what}, which nobody is left to fill: {fate}"
        return Cause.WORKER_LOST, lost, blocked_on.DEATH_ADVICE
    return None


def find(ranks: Ranks, holdouts: Collection[int]) -> Verdict | None:
    proofs = {n: proof for n in sorted(holdouts) if (proof := _proof(ranks[n]))}
    if not proofs:
        return None
    first, (cause, what, advice) = next(iter(proofs.items()))
    others = proofs.keys() - {first}
    summary = f"rank {first} waits for {what}"
    if others:
        summary += f"; a wait of {text.name_ranks(others)} is as hopeless"
    return Verdict(
        Tier.DEADLOCK, cause, ordered(proofs), summary=summary, advice=advice, retry=Retry.MAYBE
    )
