"""One snapshot in, one verdict out. A saved incident replays through this to the same verdict."""

from dataclasses import replace

from ddpwatch.diagnose import crashes, gpu_health, hangs, places
from ddpwatch.diagnose.verdicts import ordered, with_places
from ddpwatch.model import Retry, Snapshot, Tier, Verdict


def diagnose(snapshot: Snapshot) -> Verdict | None:
    """None if there is nothing to say: every rank has exited, or none can be seen."""
    ranks = {rank.rank: replace(rank, phase=places.phase(rank)) for rank in snapshot.ranks}
    if snapshot.overheating:
        verdict: Verdict | None = _overheating(snapshot)
    else:
        verdict = crashes.diagnose(ranks, snapshot) if snapshot.failed else hangs.diagnose(ranks)
    if verdict is None or verdict.tier is Tier.PAUSED:
        return verdict
    return with_places(gpu_health.explain(verdict, snapshot), ranks)


def _overheating(snapshot: Snapshot) -> Verdict:
    gpus = [gpu for gpu in snapshot.gpus if gpu.index in snapshot.overheating]
    users = [r.rank for r in snapshot.ranks if any(gpu.is_one_of(r.gpu_uuids) for gpu in gpus)]
    return Verdict(
        Tier.CRASH,
        "gpu_overheated",
        suspects=ordered(users),
        summary=" and ".join(f"GPU {gpu.index}" for gpu in gpus)
        + " stayed near its shutdown temperature, and --on-overheat is kill",
        advice="the cooling is not enough.",
        retry=Retry.ELSEWHERE,
    )
