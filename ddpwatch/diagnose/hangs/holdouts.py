"""What a holdout is doing, which sets the tier: working, stuck or silent."""

from collections.abc import Collection

from ddpwatch.diagnose.evidence import phases, work
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.hangs import blocked_on
from ddpwatch.diagnose.verdicts import are, have, headline, ordered
from ddpwatch.model import Cause, Phase, RankSample, State, Tier, Verdict

WORKING_S = 5.0  # work comes in bursts, so it counts for this long
POLLING_S = 3.0  # a rank that runs Python is still stuck if it stays in one phase for this long
_STUCK_IN = (Phase.BACKWARD, Phase.OPTIMIZER, *work.DEVICE_PHASES)
_GPU_ADVICE = (
    "a kernel may never end, or the GPU or its driver may have a fault. Run `ddpwatch doctor"
    " --stress 2m`; CUDA_LAUNCH_BLOCKING=1 finds the kernel."
)
# Cause, place, advice.
_DIAGNOSIS_BY_PHASE = {
    Phase.BACKWARD: (
        Cause.STUCK_IN_BACKWARD,
        "in backward",
        "look for a hook or a custom backward that blocks. Otherwise " + _GPU_ADVICE,
    ),
    Phase.OPTIMIZER: (
        Cause.STUCK_IN_OPTIMIZER,
        "in the optimizer",
        "look for a step hook that blocks. Otherwise " + _GPU_ADVICE,
    ),
    Phase.DEVICE: (Cause.STUCK_ON_DEVICE, "in a wait for the GPU", _GPU_ADVICE),
    Phase.HOST_TO_DEVICE: (
        Cause.STUCK_IN_COPY,
        "in a host-to-device copy",
        "PCIe or the IOMMU may have a fault. A copy also waits for earlier kernels, so "
        + _GPU_ADVICE,
    ),
    Phase.LOADER: (
        Cause.LOADER_BLOCKED,
        "in the data loader",
        "look for a read that never returns, as on a dead mount, or for a lock that fork has"
        " copied. Try num_workers=0, or set the loader's timeout.",
    ),
    Phase.COMPILE: (
        Cause.COMPILE_BLOCKED,
        "in a compiler or on a build lock",
        "a killed run may have left a lock file. Clear the torch extensions or inductor cache.",
    ),
    Phase.STARTUP: (
        Cause.STARTUP_BLOCKED,
        "before training has started",
        "see whether it waits for a file, a server, or something that another rank does only after"
        " init_process_group.",
    ),
    Phase.EXIT: (
        Cause.EXIT_BLOCKED,
        "while exiting",
        "an exit handler, a non-daemon thread, a child process or destroy_process_group"
        " does not end.",
    ),
}
ELSEWHERE = (
    Cause.HOLDOUT_BLOCKED,
    "in the script",
    "it waits in a lock, a queue, a sleep or a read that has not returned. If the wait is meant,"
    " wrap it in ddpwatch.pause().",
)


def works(rank: RankSample) -> bool:
    advancing = rank.idle_s < 1 and not work.stands_still(rank)
    return rank.alive and (advancing or (rank.worked_s is not None and rank.worked_s < WORKING_S))


def _stuck(rank: RankSample) -> bool:
    return (
        rank.phase in _STUCK_IN
        and rank.state is not State.STOPPED
        and rank.reporting
        and (work.stands_still(rank) or rank.phase_s >= POLLING_S)
    )


def diagnose_holdouts(ranks: Ranks, holdouts: Collection[int]) -> Verdict:
    """Returns the verdict on the ranks that the job is waiting for."""
    if working := [n for n in sorted(holdouts) if works(ranks[n])]:
        doing = work.doing(ranks[working[0]]) or "working"
        summary = f"{are(working)} {doing} but making no progress"
        advice = (
            "this may be a checkpoint, an evaluation or a compilation, or a loop that never ends."
            " --max-stall sets a ceiling."
        )
        verdict = Verdict(
            Tier.WORKING, Cause.HOLDOUT_WORKING, ordered(working), summary=summary, advice=advice
        )
        return blocked_on.explain(verdict, ranks)
    if frozen := ordered(n for n in holdouts if ranks[n].state is State.STOPPED):
        advice = f"something sent it SIGSTOP. `kill -CONT {ranks[min(frozen)].pid}` resumes it."
        summary = f"{are(frozen)} frozen"
        return Verdict(Tier.SILENT, Cause.RANK_FROZEN, frozen, summary=summary, advice=advice)
    stuck = [n for n in holdouts if _stuck(ranks[n])]
    named = ordered(stuck or holdouts)
    first = ranks[named[0]]
    if not first.alive:
        summary = f"{have(named)} exited"
        advice = "it ended while the other ranks still needed it."
        return Verdict(Tier.SILENT, Cause.HOLDOUT_ENDED, named, summary=summary, advice=advice)
    alike = all(ranks[n].phase is first.phase for n in named)
    phase = first.phase if alike or stuck else Phase.UNKNOWN
    cause, location, advice = _DIAGNOSIS_BY_PHASE.get(phase, ELSEWHERE)
    if first.phase is Phase.FORWARD and alike:
        location = "in forward"
    summary = f"{are(named)} standing still {location}"
    if first.state is State.DISK_SLEEP:
        summary += ", in uninterruptible sleep"
        advice = (
            "it is blocked in the kernel, as by a dead mount, a bad disk or a driver. See dmesg."
        )
    elif first.reporting and not first.fresh and first.ended_s is None:
        summary += ", in native code that holds the GIL"
    failure = phases.failure_of(first)
    if failure:
        summary += f", after {headline(failure)}"
    shown = failure if first.phase is Phase.EXIT and failure and failure.fatal else None
    tier = Tier.STUCK if stuck else Tier.SILENT
    verdict = Verdict(tier, cause, named, summary=summary, advice=advice, exception=shown)
    return blocked_on.explain(verdict, ranks)
