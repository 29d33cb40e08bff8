"""The verdict on a job that makes no progress."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from ddpwatch.diagnose import deadlocks, node_summary, phases, waits, work
from ddpwatch.diagnose.holdouts import ELSEWHERE, diagnose_holdouts, works
from ddpwatch.diagnose.verdicts import are, ordered, place, with_clocks
from ddpwatch.diagnose.waits import Ranks, Wait
from ddpwatch.model import Cause, Phase, State, Tier, Verdict

_NEVER_ENDS = (
    "the transport, not the script. Try NCCL_P2P_DISABLE=1 (if that helps, turn off PCIe ACS or the"
    " IOMMU), and check the network and NCCL_SOCKET_IFNAME."
)
# Only the old NCCL backend records when a kernel starts.
_TIMING = (
    " TORCH_NCCL_ENABLE_TIMING=1 finds a wedged GPU, but under CUDA_DEVICE_MAX_CONNECTIONS=1 it"
    " costs the overlap of communication."
)


@dataclass(frozen=True, slots=True)
class Finding:
    """A verdict that has yet to pass the gate, with the waits that it rests on."""

    verdict: Verdict
    waits: list[Wait]
    mismatch: bool = False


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
    waiters = {rank for wait in found for rank in wait.waiters} - set(verdict.culprits)
    if waiters and direct:
        verdict = replace(
            verdict, summary=f"{verdict.summary}; {are(waiters)} waiting in {direct[0].operation}"
        )
    return verdict


def _all_joined(ranks: Ranks, found: list[Wait]) -> tuple[Verdict, set[int]]:
    """Every wait leads to an operation that all visible members are in."""
    joined = [wait for wait in found if not wait.holdouts]
    members = {rank for wait in joined for rank in wait.waiters}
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
    if foreign := next((wait for wait in joined if wait.outside), None):
        summary = f"{are(foreign.waiters)} in {foreign.operation}, waiting for another job"
        advice = "the group has members that are not this job's ranks. See whether they are up."
        return Verdict(Tier.SILENT, Cause.HOLDOUT_UNSEEN, summary=summary, advice=advice), members
    if absent := {rank for wait in joined for rank in wait.absent}:
        unseen = f"{are(absent)} not among this node's processes"
        advice = "look at the other nodes' logs, or check that every rank was started."
        return (
            Verdict(
                Tier.SILENT,
                Cause.HOLDOUT_UNSEEN,
                summary=f"{inside}, waiting for ranks that can't be seen from here",
                advice=advice,
                unseen=unseen,
            ),
            members,
        )
    if not all(wait.recorded for wait in joined):
        advice = (
            "an isend or irecv without a partner, a store key that nobody sets, or NCCL failing to"
            " connect (see NCCL_DEBUG=INFO)."
        )
        return (
            Verdict(
                Tier.SILENT,
                Cause.UNRECORDED_WAIT,
                suspects=ordered(members),
                summary=f"{inside} that does not return",
                advice=advice,
            ),
            members,
        )
    if wait.operation in ("init_process_group", "new_group"):
        advice = (
            "the ranks can't reach each other. Check MASTER_ADDR, the firewall, and"
            " GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
        )
        return (
            Verdict(
                Tier.SILENT,
                Cause.CONNECTION_BLOCKED,
                summary=f"{inside}, which does not return",
                advice=advice,
            ),
            members,
        )
    old = any(group.backend == "nccl" for n in members for group in ranks[n].groups or ())
    advice = _NEVER_ENDS + _TIMING * old
    if len(joined) > 1:
        advice = "ranks queued operations of several groups in different orders; or else " + advice
    return (
        Verdict(
            Tier.STUCK,
            Cause.COLLECTIVE_NEVER_ENDS,
            summary=f"{inside}; every member has joined, but it does not finish",
            advice=advice,
        ),
        members,
    )


def _nobody_waits(ranks: Ranks) -> tuple[Verdict, set[int]] | None:
    live = {n for n, rank in ranks.items() if rank.alive}
    training = {n for n in live if ranks[n].phase is not Phase.EXIT}
    watched = training or live
    if not watched:
        return None
    # A rank that has finished may still be doing what the others wait for.
    watched |= {n for n in live if works(ranks[n])}
    verdict = diagnose_holdouts(ranks, watched)
    # An exception that an exit handler has caught is no failure of the training.
    failed = any(r.exit_code or r.raised_fatally for r in ranks.values())
    if not training and not failed:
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
        return (
            Verdict(
                Tier.SILENT,
                ELSEWHERE[0],
                suspects=ordered(watched),
                summary=summary,
                advice=ELSEWHERE[2],
            ),
            watched,
        )
    spots = {place(phases.where(ranks[n])) for n in verdict.culprits}
    return (
        verdict if len(spots) == 1 and not inside else _undecided(verdict, verdict.culprits)
    ), watched


def _abandoned(wait: Wait, ranks: Ranks) -> bool:
    """An async operation that its holdouts will never join, and that nobody is waiting on."""
    gone = bool(wait.holdouts) and not any(ranks[n].alive for n in wait.holdouts)
    return gone and all(works(ranks[n]) and not work.blocked(ranks[n]) for n in wait.waiters)


def diagnose(ranks: Ranks) -> Finding | None:
    if reason := node_summary.pause([node_summary.take(list(ranks.values()))]):
        return Finding(Verdict(Tier.PAUSED, Cause.PAUSED, summary=reason), [])
    if not any(rank.reporting for rank in ranks.values() if rank.alive):
        return None
    found = [wait for wait in waits.find(ranks) if not _abandoned(wait, ranks)]
    deadlocked = waits.deadlocked_ranks(found)
    mismatch = deadlocks.mismatch(ranks)
    if (
        proof := mismatch
        or deadlocks.departed(ranks, found)
        or deadlocks.cycle(ranks, found, deadlocked)
    ):
        return Finding(with_clocks(proof, ranks, found, ()), found, mismatch is not None)
    # In a cycle that proves nothing, those who are free to act hold the others up.
    watched = waits.roots(found) | {n for n in deadlocked if not work.blocked(ranks[n])}
    if watched:
        verdict = _held_up(ranks, found, watched)
    elif deadlocked:
        summary = (
            f"{are(deadlocked)} waiting in different calls of torch.distributed, perhaps"
            " for each other"
        )
        advice = (
            "an isend or irecv without a partner, or a monitored_barrier that not all ranks call."
        )
        verdict, watched = (
            Verdict(
                Tier.SILENT,
                Cause.UNRECORDED_WAIT,
                suspects=ordered(deadlocked),
                summary=summary,
                advice=advice,
            ),
            deadlocked,
        )
    elif found:
        verdict, watched = _all_joined(ranks, found)
    elif result := _nobody_waits(ranks):
        verdict, watched = result
    else:
        return None
    return Finding(with_clocks(verdict, ranks, found, watched), found)
