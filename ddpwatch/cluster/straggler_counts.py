"""The counters by which the leader finds a straggler on any node."""

from collections.abc import Iterable
from dataclasses import replace

from ddpwatch.cluster.packing import LARGE_WORLD
from ddpwatch.model import GpuSample, RankSample, Snapshot, State
from ddpwatch.model.nodes import NodeStatus, StragglerCounts


def sampled(world: int | None) -> bool:
    """In a large world the leader compares one rank of each node, and each node its own."""
    return (world or 0) > LARGE_WORLD


def take(snapshot: Snapshot, world: int | None) -> tuple[StragglerCounts, ...]:
    slowed = [gpu for gpu in snapshot.gpus if gpu.throttled]
    return tuple(
        StragglerCounts(
            rank.rank,
            rank.samples,
            rank.wait_samples,
            rank.loader_samples,
            rank.steps,
            rank.collectives,
            next((gpu.throttle for gpu in slowed if gpu.is_one_of(rank.gpu_uuids)), None),
        )
        for rank in snapshot.ranks[: 1 if sampled(world) else None]
        if rank.alive
    )


def read(statuses: Iterable[NodeStatus]) -> tuple[list[RankSample], list[GpuSample]]:
    """Turns them back into samples. A throttled GPU is known by its rank's number."""
    ranks = []
    gpus = []
    for counts in (counts for status in statuses for counts in status.counts):
        rank = RankSample(
            counts.rank,
            State.RUNNING,
            samples=counts.samples,
            wait_samples=counts.wait_samples,
            loader_samples=counts.loader_samples,
            steps=counts.steps,
            collectives=counts.collectives,
        )
        if counts.throttle:
            rank = replace(rank, gpu_uuids=(str(counts.rank),))
            gpus.append(GpuSample(0, f"GPU-{counts.rank}", throttle=counts.throttle))
        ranks.append(rank)
    return ranks, gpus
