"""The verdict on a job that makes no progress."""

from collections.abc import Collection
from dataclasses import replace

from ddpwatch.diagnose import deadlocks, places, waits, work
from ddpwatch.diagnose.verdicts import are, have, headline, ordered, place, with_clocks
from ddpwatch.diagnose.waits import Ranks, Wait
from ddpwatch.model import Phase, RankSample, State, Tier, Verdict

WORKING_S = 5.0  # work comes in bursts, so it counts for this long
POLLING_S = 3.0  # a rank that wakes, but has not left the phase for this long
_STUCK_IN = (Phase.BACKWARD, Phase.OPTIMIZER, *work.DEVICE_PHASES)
_GPU_ADVICE = (
    "a kernel that never ends, or a GPU or driver fault. Run `ddpwatch doctor --stress 2m`;"
    " CUDA_LAUNCH_BLOCKING=1 finds the kernel."
)
# Cause, place, advice.
_STANDING = {
    Phase.BACKWARD: (
        "stuck_in_backward",
        "in backward",
        "a hook or a custom backward that blocks, or else " + _GPU_ADVICE,
    ),
    Phase.OPTIMIZER: (
        "stuck_in_optimizer",
        "in the optimizer",
        "a step hook that blocks, or else " + _GPU_ADVICE,
    ),
    Phase.DEVICE: ("stuck_on_device", "in a wait for the GPU", _GPU_ADVICE),
    Phase.HOST_TO_DEVICE: (
        "stuck_in_copy",
        "in a host-to-device copy",
        "a copy waits for earlier kernels, so: a PCIe or IOMMU fault, " + _GPU_ADVICE,
    ),
    Phase.LOADER: (
        "loader_blocked",
        "in the data loader",
        (
            "a read that never returns (a dead mount?) or a lock copied by fork. Try num_workers=0,"
            " or the loader's timeout."
        ),
    ),
    Phase.COMPILE: (
        "compile_blocked",
        "in a compiler or on a build lock",
        "a lock file left by a killed run. Clear the torch extensions or inductor cache.",
    ),
    Phase.STARTUP: (
        "startup_blocked",
        "before training has started",
        (
            "it waits for something that another rank does only after init_process_group, or for a"
            " file or a server."
        ),
    ),
    Phase.EXIT: (
        "exit_blocked",
        "while exiting",
        (
            "an exit handler, a thread that is no daemon, a child process or destroy_process_group"
            " does not end."
        ),
    ),
}
_ELSEWHERE = (
    "holdout_blocked",
    "in the script",
    (
        "a lock, a queue, a sleep or a read that never returns. If the wait is meant, wrap it in"
        " ddpwatch.pause()."
    ),
)
_NEVER_ENDS = (
    "the transport, not the script. Try NCCL_P2P_DISABLE=1 (if that helps, turn off PCIe ACS or the"
    " IOMMU), check the network and NCCL_SOCKET_IFNAME, and set TORCH_NCCL_ENABLE_TIMING=1 to find"
    " a wedged GPU."
)


def paused(ranks: Collection[RankSample]) -> str | None:
    live = [rank for rank in ranks if rank.alive]
    for rank in live:
        if rank.paused:
            return rank.paused
        if rank.phase is Phase.DEBUGGER:
            return f"rank {rank.rank} is in a debugger"
    return (
        "the whole job is suspended"
        if live and all(r.state is State.STOPPED for r in live)
        else None
    )


def _works(rank: RankSample) -> bool:
    advancing = rank.idle_s < 1 and not work.stands_still(rank)
    return rank.alive and (advancing or (rank.worked_s is not None and rank.worked_s < WORKING_S))


def _stuck(rank: RankSample) -> bool:
    return (
        rank.phase in _STUCK_IN
        and rank.state is not State.STOPPED
        and rank.reporting
        and (work.stands_still(rank) or rank.phase_s >= POLLING_S)
    )


def _standing(ranks: Ranks, holdouts: Collection[int]) -> Verdict:
    """Judge the ranks that the job is waiting for."""
    if working := [n for n in sorted(holdouts) if _works(ranks[n])]:
        summary = (
            f"{are(working)} {work.doing(ranks[working[0]]) or 'working'} but making no progress"
        )
        advice = (
            "a checkpoint, an evaluation or a compilation; if not, a loop that never ends."
            " --max-stall sets a ceiling."
        )
        return Verdict(
            Tier.WORKING, "holdout_working", ordered(working), summary=summary, advice=advice
        )
    if frozen := [n for n in holdouts if ranks[n].state is State.STOPPED]:
        advice = f"something sent it SIGSTOP. `kill -CONT {ranks[min(frozen)].pid}` resumes it."
        return Verdict(
            Tier.SILENT,
            "rank_frozen",
            ordered(frozen),
            summary=f"{are(frozen)} frozen",
            advice=advice,
        )
    stuck = [n for n in holdouts if _stuck(ranks[n])]
    named = ordered(stuck or holdouts)
    first = ranks[named[0]]
    if not first.alive:
        return Verdict(
            Tier.SILENT,
            "holdout_ended",
            named,
            summary=f"{have(named)} exited",
            advice="it ended before its peers were done with it.",
        )
    alike = all(ranks[n].phase is first.phase for n in named)
    cause, location, advice = (
        _STANDING.get(first.phase, _ELSEWHERE) if alike or stuck else _ELSEWHERE
    )
    if first.phase is Phase.FORWARD and alike:
        location = "in forward"
    summary = f"{are(named)} standing still {location}"
    if first.state is State.DISK_SLEEP:
        summary, advice = (
            f"{summary}, in uninterruptible sleep",
            "a dead mount, a failing disk or a driver. See dmesg.",
        )
    elif first.reporting and not first.fresh and first.ended_s is None:
        summary += ", in native code that holds the GIL"
    failure = places.failure_of(first)
    if failure:
        summary += f", after {headline(failure)}"
    shown = failure if first.phase is Phase.EXIT else None
    return Verdict(
        Tier.STUCK if stuck else Tier.SILENT,
        cause,
        named,
        summary=summary,
        advice=advice,
        exception=shown,
    )


def _undecided(verdict: Verdict, suspects: Collection[int]) -> Verdict:
    return replace(verdict, culprits=(), suspects=ordered(suspects))


def _held_up(ranks: Ranks, found: list[Wait], holdouts: set[int]) -> Verdict:
    verdict = _standing(ranks, holdouts)
    direct = [wait for wait in found if wait.holdouts & set(verdict.culprits)]
    if (
        verdict.tier is not Tier.WORKING
        and any(ranks[n].fresh is False and ranks[n].state is not State.STOPPED for n in holdouts)
        and len(holdouts) > 1
        and not any(w.certain for w in direct)
    ):
        verdict = _undecided(verdict, holdouts)  # some of them may be waiters that hold the GIL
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
        or (_works(ranks[n]) and not work.blocked(ranks[n]) and not _polls(ranks[n]))
    ]
    if busy:
        verdict = _standing(ranks, busy)
        return (_undecided(verdict, ()) if len(busy) == len(members) else verdict), set(busy)
    if absent := {rank for wait in joined for rank in wait.absent}:
        unseen = f"{are(absent)} not among this node's processes"
        advice = "look at the other nodes' logs, or check that every rank was started."
        return (
            Verdict(
                Tier.SILENT,
                "holdout_unseen",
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
                "unrecorded_wait",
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
                "connection_blocked",
                summary=f"{inside}, which does not return",
                advice=advice,
            ),
            members,
        )
    advice = _NEVER_ENDS
    if len(joined) > 1:
        advice = "ranks queued operations of several groups in different orders; or else " + advice
    return (
        Verdict(
            Tier.STUCK,
            "collective_never_ends",
            summary=f"{inside}; every member has joined, but it does not finish",
            advice=advice,
        ),
        members,
    )


def _polls(rank: RankSample) -> bool:
    return any("is_completed" in (frame.code or "") for frame in places.acting(rank)[1][:1])


def _nobody_waits(ranks: Ranks) -> tuple[Verdict, set[int]] | None:
    live = {n for n, rank in ranks.items() if rank.alive}
    training = {n for n in live if ranks[n].phase is not Phase.EXIT}
    watched = training or live
    if not watched:
        return None
    # A rank that has finished may still be doing what the others wait for.
    watched |= {n for n in live if _works(ranks[n])}
    verdict = _standing(ranks, watched)
    failed = any(rank.exit_code or places.failure_of(rank) for rank in ranks.values())
    if not training and not failed:
        done = f"training has finished, but {verdict.summary}"
        return replace(verdict, cause="exit_hang", summary=done), watched
    if verdict.tier is Tier.WORKING or verdict.cause == "rank_frozen" or len(watched) == 1:
        return verdict, watched
    if not training and verdict.exception:
        return verdict, watched
    # With no recorded wait, a rank inside torch may be a waiter on a backend that keeps no record.
    inside = [
        n
        for n in verdict.culprits
        if places.in_engine(places.acting(ranks[n])[1]) or ranks[n].phase in work.DEVICE_PHASES
    ]
    if verdict.tier is Tier.STUCK and inside and set(verdict.culprits) != watched:
        summary = f"{are(watched)} standing still, at different places"
        return (
            Verdict(
                Tier.SILENT,
                _ELSEWHERE[0],
                suspects=ordered(watched),
                summary=summary,
                advice=_ELSEWHERE[2],
            ),
            watched,
        )
    spots = {place(places.where(ranks[n])) for n in verdict.culprits}
    return (
        verdict if len(spots) == 1 and not inside else _undecided(verdict, verdict.culprits)
    ), watched


def _abandoned(wait: Wait, ranks: Ranks) -> bool:
    """An async operation that its holdouts will never join, and that nobody is waiting on."""
    gone = bool(wait.holdouts) and not any(ranks[n].alive for n in wait.holdouts)
    return gone and all(_works(ranks[n]) and not work.blocked(ranks[n]) for n in wait.waiters)


def diagnose(ranks: Ranks) -> Verdict | None:
    if reason := paused(ranks.values()):
        return Verdict(Tier.PAUSED, "paused", summary=reason)
    if not any(rank.reporting for rank in ranks.values() if rank.alive):
        return None
    found = [wait for wait in waits.find(ranks) if not _abandoned(wait, ranks)]
    knot = waits.knot(found)
    proof = (
        deadlocks.mismatch(ranks)
        or deadlocks.departed(ranks, found)
        or deadlocks.cycle(ranks, found, knot)
    )
    if proof:
        return with_clocks(proof, ranks, found, ())
    # In a cycle that proves nothing, those who are free to act hold the others up.
    watched = waits.roots(found) | {n for n in knot if not work.blocked(ranks[n])}
    if watched:
        verdict = _held_up(ranks, found, watched)
    elif knot:
        summary = (
            f"{are(knot)} waiting in different calls of torch.distributed, perhaps for each other"
        )
        advice = (
            "an isend or irecv without a partner, or a monitored_barrier that not all ranks call."
        )
        verdict, watched = (
            Verdict(
                Tier.SILENT,
                "unrecorded_wait",
                suspects=ordered(knot),
                summary=summary,
                advice=advice,
            ),
            knot,
        )
    elif found:
        verdict, watched = _all_joined(ranks, found)
    elif result := _nobody_waits(ranks):
        verdict, watched = result
    else:
        return None
    return with_clocks(verdict, ranks, found, watched)
