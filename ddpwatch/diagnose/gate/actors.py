"""Principle 1: a wait is hopeless only if nothing in the job could end it."""

from ddpwatch import text
from ddpwatch.diagnose.evidence import gpu_waits, phases, threads, work
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.gate import own_children
from ddpwatch.diagnose.hangs.findings import Finding
from ddpwatch.model import Cause, Phase, RankSample, State, Thread, Tier

# In these phases a library waits for a worker or a lock file; it is not a timed wait of the script.
_LIBRARY_WAITS = (Phase.LOADER, Phase.COMPILE)


def objection(finding: Finding, ranks: Ranks) -> str | None:
    verdict = finding.verdict
    if finding.mismatch:
        return None  # no later call can mend it
    named = {*verdict.culprits, *verdict.suspects}
    # A rank that has died of an exception fails the job as a crash does. No thread can undo that.
    has_failed = any(ranks[number].raised_fatally for number in verdict.culprits)
    for rank in sorted(ranks.values(), key=lambda rank: rank.rank not in named):
        if rank.state is State.UNREACHABLE and not rank.left:
            return f"rank {rank.rank}, which can't be seen from here, may be at work"
        # A holdout may be blocked on anything: that is what the verdict says. Every other rank
        # must be waiting for it, or the short limit does not apply.
        holdout = verdict.tier is Tier.SILENT or (verdict.tier is Tier.STUCK and rank.rank in named)
        on_children = finding.on_children and rank.rank in named
        # Nothing that a rank's CPU does can finish an operation that is queued on every GPU.
        queued = verdict.cause == Cause.COLLECTIVE_NEVER_ENDS and rank.rank in verdict.waiting
        if queued and gpu_waits.gpu_spins(rank) and not work.doing(rank):
            continue
        if rank.alive and (what := _could_act(rank, holdout, on_children, has_failed)):
            return f"rank {rank.rank} {what}"
    return None


def _could_act(rank: RankSample, holdout: bool, on_children: bool, has_failed: bool) -> str | None:
    """`on_children` says that its training thread is proved to wait for its own children."""
    died = rank.raised_fatally
    if not died and (doing := work.doing(rank)):
        return f"is {doing}"
    if what := own_children.could_end_wait(rank) if on_children else could_continue(rank, holdout):
        return what
    helpers = rank.awaited.helpers if on_children and rank.awaited else ()
    holds_gil = not rank.fresh and rank.phase in work.DEVICE_PHASES
    for thread in () if died or has_failed or holds_gil else threads.others(rank):
        if thread.tid in helpers:
            continue
        if thread.awaits_tasks:
            return "has a pool with unfinished tasks"
        if threads.may_wake(thread):
            kind = "timer" if thread.timer is not None else "thread"
            return f"has a {kind} that may yet act{_at(thread)}"
    return None


def could_continue(rank: RankSample, holdout: bool) -> str | None:
    """Says how its training thread could go on with no peer's help, if it could."""
    thread, frames = phases.acting(rank)
    if rank.ended_s is not None and (not frames or phases.joins_at_exit(frames)):
        runs = rank.exit_handler and not (rank.raised_fatally or threads.blocks_exit(rank))
        return "has an exit handler to run" if runs and not holdout else None
    activity = rank.activity
    if activity and work.computes(activity) and not work.waits_spin(rank):
        return "uses its CPU, with no device to wait for"
    if work.stands_still(rank) and (phases.in_collective(rank) or work.inside_torch(rank)):
        return None
    if rank.alarm:
        return "has an alarm set"
    idle = thread is not None and threads.is_idle(thread)
    if rank.ended_s is not None:
        return None if idle else f"is in an exit handler{_at(thread)}"
    halted = rank.state in (State.STOPPED, State.DISK_SLEEP) or not rank.fresh
    if holdout and (idle or halted or rank.phase in _LIBRARY_WAITS):
        return None
    return f"may wake{_at(thread)}"


def _at(thread: Thread | None) -> str:
    frame = phases.users_frame(thread.frames) if thread else None
    if frame is None or not phases.is_users(frame.file):
        return ""
    return f", at {text.shorten(frame.file.rpartition('/')[2], 80)}:{frame.line}"
