"""Finds the one node on which a failure started, and what is broken there."""

from ddpwatch import text
from ddpwatch.diagnose import gpu_health, link_health
from ddpwatch.model import Cause, RankSample, Retry, Snapshot, Tier, Verdict
from ddpwatch.model.seats import Origin

# These say where the job stopped, and not which node made it stop.
_NOT_THE_MACHINES = (Cause.NODE_LEFT, Cause.EXIT_HANG, Cause.HOLDOUT_WORKING, Cause.LAUNCHER_FAILED)
# A restart on the same node is no help with these, but one on another may be.
_OF_THE_NODE = (
    Cause.GPU_CONFIGURATION,
    Cause.CUDA_VERSION,
    Cause.GPU_LIBRARY_FAILED,
    Cause.GPU_OUT_OF_MEMORY,
    Cause.DISK_FULL,
    Cause.LIBRARY_MISMATCH,
)


def _named(verdict: Verdict, snapshot: Snapshot) -> list[RankSample]:
    """Returns the ranks at fault, if they are all on one node."""
    numbers = set(verdict.culprits or verdict.suspects)
    ranks = [rank for rank in snapshot.ranks if rank.rank in numbers]
    return ranks if len({rank.node for rank in ranks}) == 1 else []


def _broken_part(verdict: Verdict, snapshot: Snapshot) -> Origin | None:
    for gpu in gpu_health.gpus_used(snapshot.ranks, snapshot.gpus):
        if reason := gpu_health.unfit([gpu]):
            return Origin(gpu.node, gpu.host, verdict.cause, reason)
    down = [link for link in link_health.at_fault(verdict, snapshot) if link.is_down]
    if len({link.node for link in down}) == 1:
        return Origin(down[0].node, down[0].host, verdict.cause, link_health.describe(down[0]))
    hot = (gpu for gpu in snapshot.gpus if gpu.overheating)
    places = [(part.node, part.host) for part in hot] or [
        (rank.node, rank.host) for rank in _named(verdict, snapshot)
    ]
    if verdict.retry is Retry.ELSEWHERE and places:
        return Origin(*places[0], verdict.cause, text.shorten(verdict.summary, 200))
    return None


def find(verdict: Verdict, snapshot: Snapshot) -> Origin | None:
    """Returns None for a failure that no machine can be the cause of, such as a proved deadlock."""
    if broken := _broken_part(verdict, snapshot):
        return broken
    is_scripts = verdict.retry in (Retry.NO, Retry.NEVER) and verdict.cause not in _OF_THE_NODE
    if is_scripts or verdict.tier in (Tier.DEADLOCK, Tier.RUINED):
        return None
    ranks = _named(verdict, snapshot) if verdict.cause not in _NOT_THE_MACHINES else []
    return Origin(ranks[0].node, ranks[0].host, verdict.cause) if ranks else None


def place(verdict: Verdict, snapshot: Snapshot) -> str | None:
    """Names the host of the ranks at fault; or, in a job on one node, their one GPU of several."""
    ranks = _named(verdict, snapshot)
    if ranks and ranks[0].node is not None:
        return text.name_nodes({ranks[0].node: ranks[0].host})
    own = [gpu for gpu in snapshot.gpus if any(gpu.is_one_of(r.gpu_uuids) for r in ranks)]
    if len(own) != 1 or len(gpu_health.gpus_of(snapshot.ranks, snapshot.gpus)) < 2:
        return None
    return (
        f"GPU {own[0].index} ({own[0].uuid}); reorder CUDA_VISIBLE_DEVICES to see whether they stay"
        " with that GPU"
    )
