"""The verdict on a job that makes no progress."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from ddpwatch.diagnose.evidence import node_summary, phases, waits, work
from ddpwatch.diagnose.evidence.waits import Ranks, Wait
from ddpwatch.diagnose.hangs import child_deadlocks, dead_threads, deadlocks, startup
from ddpwatch.diagnose.hangs.holdouts import ELSEWHERE, diagnose_holdouts, works
from ddpwatch.diagnose.verdicts import are, has_failed, ordered, place, with_clocks
from ddpwatch.model import Cause, Phase, State, Tier, Verdict

_TRANSPORT_ADVICE = (
    "no rank is seen to be missing, so look at the transport. Try NCCL_P2P_DISABLE=1 (if that"
    " helps, turn off PCIe ACS or the IOMMU), and check the network and NCCL_SOCKET_IFNAME."
)
# Only the old NCCL backend records when a kernel starts.
_TIMING_ADVICE = (
    " TORCH_NCCL_ENABLE_TIMING=1 finds a wedged GPU, but under CUDA_DEVICE_MAX_CONNECTIONS=1 it"
    " costs the overlap of communication."
)


@dataclass(frozen=True, slots=True)
class Finding:
    """A verdict that has yet to pass the gate, with the waits that it rests on."""

    verdict: Verdict
    waits: list[Wait]
    mismatch: bool = False
    otherwise: Verdict | None = None  # for a wait on a rank's own children, if the proof fails

    @property
    def on_children(self) -> bool:
        return self.otherwise is not None


def _silent(cause: Cause, summary: str, advice: str, suspects: Collection[int] = ()) -> Verdict:
    return Verdict(Tier.SILENT, cause, suspects=ordered(suspects), summary=summary, advice=advice)


def _undecided(verdict: Verdict, suspects: Collection[int]) -> Verdict:
    return replace(verdict, culprits=(), suspects=ordered(suspects))


def _held_up(ranks: Ranks, found: list[Wait], holdouts: set[int]) -> Verdict:
    verdict = diagnose_holdouts(ranks, holdouts)
    culprits = set(verdict.culprits)
    direct = [wait for wait in found if wait.holdouts & culprits]
    if (
        verdict.tier is not Tier.WORKING
        and any(ranks[n].fresh is False and ranks[n].state is not State.STOPPED for n in holdouts)
        and len(holdouts) > 1
        and not any(w.certain for w in direct)
    ):
        verdict = _undecided(verdict, holdouts)  # some of them may be waiters that hold the GIL
    unread = any(ranks[n].unread for wait in direct for n in wait.waiters)
    if unread and verdict.tier is not Tier.WORKING and not any(w.recorded for w in direct):
        verdict = _undecided(verdict, holdouts)
    return _with_waiters(verdict, found, direct)


def _with_waiters(verdict: Verdict, found: list[Wait], direct: list[Wait]) -> Verdict:
    """`direct` are the waits that the verdict's ranks hold up themselves."""
    waiters = waits.all_waiters(found) - set(verdict.culprits)
    if waiters and direct:
        waiting = f"{are(waiters)} waiting in {direct[0].operation}"
        return replace(verdict, summary=f"{verdict.summary}; {waiting}")
    return verdict


def _all_joined(ranks: Ranks, found: list[Wait]) -> tuple[Verdict, set[int]]:
    """Returns the verdict and the ranks to watch, if every visible rank has joined an operation."""
    joined = [wait for wait in found if not wait.holdouts]
    members = waits.all_waiters(joined)
    wait = joined[0]
    inside = f"{are(members)} in {wait.operation}" + (f" ({wait.detail})" if wait.detail else "")
    # A waiter's CPU use means nothing, unless it is not waiting at all.
    busy = [
        n
        for n in members
        if work.transfers(ranks[n])
        or (works(ranks[n]) and not work.blocked(ranks[n]) and not phases.polls(ranks[n]))
    ]
    if busy:
        verdict = diagnose_holdouts(ranks, busy)
        return (_undecided(verdict, ()) if len(busy) == len(members) else verdict), set(busy)
    # The last member may have come only just now, and be through before the others have noticed.
    through = {number for wait in joined for number in wait.joined if ranks[number].alive}
    return _never_returns(ranks, joined, inside), members | through


def _never_returns(ranks: Ranks, joined: list[Wait], inside: str) -> Verdict:
    """Returns why operations with no holdout don't finish. `inside` says who is in which."""
    members = waits.all_waiters(joined)
    if foreign := next((wait for wait in joined if wait.outside), None):
        summary = f"{are(foreign.waiters)} in {foreign.operation}, waiting for another job"
        advice = "the group has members that are not this job's ranks. See whether they are up."
        return _silent(Cause.HOLDOUT_UNSEEN, summary, advice)
    if absent := {rank for wait in joined for rank in wait.absent}:
        summary = f"{inside}, waiting for ranks that can't be seen from here"
        advice = "look at the other nodes' logs, or check that every rank was started."
        unseen = f"{are(absent)} not among this node's processes"
        return replace(_silent(Cause.HOLDOUT_UNSEEN, summary, advice), unseen=unseen)
    if unread := [number for number, rank in ranks.items() if phases.waits_unread(rank)]:
        hidden = f"{are(unread)} waiting for a GPU with the GIL held, which hides what was called"
        summary = f"{inside}; {hidden}" if joined[0].recorded else hidden
        advice = "compare the ranks' stacks, to see whether they have made the same calls."
        return _silent(Cause.UNRECORDED_WAIT, summary, advice)
    if not all(wait.recorded for wait in joined):
        advice = (
            "torch keeps no record of this wait. Look for an isend or irecv without a partner, or a"
            " store key that nobody sets. NCCL_DEBUG=INFO shows whether NCCL fails to connect."
        )
        return _silent(Cause.UNRECORDED_WAIT, f"{inside} that does not return", advice, members)
    if joined[0].operation in ("init_process_group", "new_group"):
        advice = (
            "the ranks have not connected to each other. Check MASTER_ADDR, the firewall, and"
            " GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
        )
        return _silent(Cause.CONNECTION_BLOCKED, f"{inside}, which does not return", advice)
    old_nccl = any(group.backend == "nccl" for n in members for group in ranks[n].groups or ())
    advice = _TRANSPORT_ADVICE + (_TIMING_ADVICE if old_nccl else "")
    if len(joined) > 1:
        advice = (
            "several groups have operations queued: check that the ranks queue them in one order."
            f" If they do, {advice}"
        )
    summary = f"{inside}; every member has joined, but it does not finish"
    return Verdict(Tier.STUCK, Cause.COLLECTIVE_NEVER_ENDS, summary=summary, advice=advice)


def _nobody_waits(ranks: Ranks) -> tuple[Verdict, set[int]] | None:
    live = {n for n, rank in ranks.items() if rank.alive}
    training = {n for n in live if ranks[n].phase is not Phase.EXIT}
    watched = training or live
    if not watched:
        return None
    # A rank that has finished may still be doing what the others wait for.
    watched |= {n for n in live if works(ranks[n])}
    verdict = diagnose_holdouts(ranks, watched)
    if not training and not any(map(has_failed, ranks.values())):
        done = f"training has finished, but {verdict.summary}"
        return replace(verdict, cause=Cause.EXIT_HANG, summary=done), watched
    if verdict.tier is Tier.WORKING or verdict.cause == Cause.RANK_FROZEN or len(watched) == 1:
        return verdict, watched
    if not training and verdict.exception:
        return verdict, watched
    # With no recorded wait, a rank inside torch may be a waiter on a backend that keeps no record.
    inside = [n for n in verdict.culprits if work.inside_torch(ranks[n])]
    if verdict.tier is Tier.STUCK and inside and set(verdict.culprits) != watched:
        summary = f"{are(watched)} standing still, at different places"
        cause, _, advice = ELSEWHERE
        return _silent(cause, summary, advice, watched), watched
    lines = {place(phases.where(ranks[n])) for n in verdict.culprits}
    if len(lines) == 1 and not inside:
        return verdict, watched
    return _undecided(verdict, verdict.culprits), watched


def _abandoned(wait: Wait, ranks: Ranks) -> bool:
    """Returns an async operation that nobody waits for, and that its holdouts will never join."""
    gone = bool(wait.holdouts) and not any(ranks[n].alive for n in wait.holdouts)
    return gone and all(works(ranks[n]) and not work.blocked(ranks[n]) for n in wait.waiters)


def _at_startup(ranks: Ranks) -> Finding | None:
    verdict = startup.diagnose(ranks)
    if verdict is None or any(works(r) and not work.stands_still(r) for r in ranks.values()):
        return None
    wait = Wait("init_process_group", waiters=set(ranks))
    for rank in ranks.values():
        wait.expires(rank.call.timeout_s if rank.call else rank.timeout_s, rank.still_s or 0)
    return Finding(with_clocks(verdict, ranks, [wait], ranks.keys()), [wait])


def _on_children(ranks: Ranks, stall: Finding, watched: Collection[int]) -> Finding | None:
    """Returns any proof that a holdout waits in vain for its own children or threads."""
    proof = child_deadlocks.find(ranks, watched) or dead_threads.find(ranks, watched)
    if not proof or stall.verdict.tier is Tier.WORKING:
        return None
    direct = [wait for wait in stall.waits if wait.holdouts & set(proof.culprits)]
    verdict = _with_waiters(proof, stall.waits, direct)
    verdict = with_clocks(verdict, ranks, stall.waits, proof.culprits)
    return Finding(verdict, stall.waits, otherwise=stall.verdict)


def diagnose(ranks: Ranks) -> Finding | None:
    if reason := node_summary.pause([node_summary.take(list(ranks.values()))]):
        return Finding(Verdict(Tier.PAUSED, Cause.PAUSED, summary=reason), [])
    if not any(rank.reporting for rank in ranks.values() if rank.alive):
        return None
    if finding := _at_startup(ranks):
        return finding
    found = [wait for wait in waits.find(ranks) if not _abandoned(wait, ranks)]
    deadlocked = waits.deadlocked_ranks(found)
    mismatch = deadlocks.mismatch(ranks)
    proof = mismatch or deadlocks.departed(ranks, found)
    if proof := proof or deadlocks.cycle(ranks, found, deadlocked):
        return Finding(with_clocks(proof, ranks, found, ()), found, mismatch is not None)
    # If a cycle is no proof of deadlock, its ranks that are not blocked count as holdouts.
    watched = waits.roots(found) | {n for n in deadlocked if not work.blocked(ranks[n])}
    if watched:
        verdict = _held_up(ranks, found, watched)
    elif deadlocked:
        summary = (
            f"{are(deadlocked)} waiting in different calls of torch.distributed, perhaps"
            " for each other"
        )
        advice = (
            "torch keeps no record of this wait. Look for an isend or irecv without a partner, or a"
            " monitored_barrier that not all ranks call."
        )
        verdict = _silent(Cause.UNRECORDED_WAIT, summary, advice, deadlocked)
        watched = deadlocked
    elif found:
        verdict, watched = _all_joined(ranks, found)
    elif result := _nobody_waits(ranks):
        verdict, watched = result
    else:
        return None
    stall = Finding(with_clocks(verdict, ranks, found, watched), found)
    return _on_children(ranks, stall, watched) or stall
