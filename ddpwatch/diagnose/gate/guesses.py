"""Principle 3: a short limit needs each waiting thread to be known to wait for a peer."""

from ddpwatch.diagnose.evidence import phases, threads, waits, work
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.hangs.findings import Finding
from ddpwatch.model import RankSample, Thread, Tier, members_of

# torch.distributed's own waits that a store, a server or a timer ends.
_NOT_ON_PEERS = ("/rpc/", "/rendezvous.py", "/futures/")
_STORE_FUNCTIONS = ("_store_based_barrier", "monitored_barrier")


def objection(finding: Finding, ranks: Ranks) -> str | None:
    if finding.mismatch:
        return None
    proof = finding.verdict.tier is not Tier.SILENT
    # Only one transfer is listed per peer, and traffic over RDMA or NVLink can't be measured.
    matched = any(w.operation in ("send", "recv") and not w.holdouts for w in finding.waits)
    if matched and finding.verdict.tier is Tier.STUCK:
        return "a send has met its receive, and may only be slow"
    for rank in (rank for rank in ranks.values() if rank.alive):
        if what := _unread_gpu(rank) or (proof and _guess(rank, ranks)):
            return f"rank {rank.rank} {what}"
        if proof and _could_end_it(rank, finding) and phases.only_seems_to_wait(rank):
            return f"rank {rank.rank} may be in a long native call, and not in a wait for its GPU"
    return None


def _could_end_it(rank: RankSample, finding: Finding) -> bool:
    """Says whether the stall would end if this rank went on."""
    awaited = any(rank.rank in wait.holdouts for wait in finding.waits)
    return awaited or rank.rank not in waits.all_waiters(finding.waits)


def _unread_gpu(rank: RankSample) -> str | None:
    unread = rank.cuda and (rank.activity is None or rank.activity.gpu_computing is None)
    if unread and (work.inside_torch(rank) or (phases.in_collective(rank) and rank.call is None)):
        return "may wait for a long kernel, since there are no readings of its GPU"
    return None


def _guess(rank: RankSample, ranks: Ranks) -> str | None:
    if rank.threads_cut:
        return "has more threads than were listed"
    thread = phases.acting(rank)[0]
    unrecorded = any(map(threads.waits_for_peers, threads.others(rank)))
    if thread and phases.in_collective(rank):
        if not _waits_on_peers(thread, rank):
            return "waits for something that the recorder does not show"
        unrecorded |= thread.awaits_work or not (rank.call or _has_pending(rank))
    if unrecorded and _has_unseen_peers(rank, ranks):
        return "may wait for a process that can't be seen from here"
    return None


def _has_pending(rank: RankSample) -> bool:
    return any(map(waits.pending, rank.groups or ()))


def _waits_on_peers(thread: Thread, rank: RankSample) -> bool:
    if thread.awaits_work or rank.call:
        return True
    frame = thread.frames[0]
    on_store = frame.function in _STORE_FUNCTIONS or "store" in phases.source(thread).lower()
    elsewhere = on_store or any(part in frame.file for part in _NOT_ON_PEERS)
    return phases.in_distributed(thread) and not elsewhere


def _has_unseen_peers(rank: RankSample, ranks: Ranks) -> bool:
    return any(
        group.foreign or not all(member in ranks for member in members_of(group.spans))
        for group in rank.groups or ()
    )
