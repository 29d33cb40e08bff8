"""Makes verdicts and snapshots small enough to send. Most ranks stand in the same few places."""

from dataclasses import dataclass, field, replace
from typing import TypeVar

import msgspec

from ddpwatch.model import (
    Frame,
    GpuSample,
    Op,
    RankSample,
    Snapshot,
    Thread,
    Verdict,
    decode,
    encode,
    members_of,
    spans_of,
)
from ddpwatch.model.calls import CallHistory
from ddpwatch.model.nodes import PackedVerdict

T = TypeVar("T")
MAX_PLACES = 32
LARGE_WORLD = 512
HISTORY_POINTS = 100_000  # of all the job's GPUs together
THIN_FRAMES = 12
_STACK = tuple[Frame, ...]
_OPS = tuple[Op, ...] | None


def shorten(verdict: Verdict) -> PackedVerdict:
    sites = verdict.sites[:MAX_PLACES]
    bare = replace(
        verdict,
        culprits=(),
        suspects=(),
        waiting=(),
        where=verdict.where[:MAX_PLACES],
        sites=tuple(replace(site, ranks=()) for site in sites),
    )
    return PackedVerdict(
        bare,
        spans_of(verdict.culprits),
        spans_of(verdict.suspects),
        spans_of(verdict.waiting),
        tuple(spans_of(site.ranks) for site in sites),
    )


def expand(packed: PackedVerdict) -> Verdict:
    return replace(
        packed.verdict,
        culprits=tuple(members_of(packed.culprits)),
        suspects=tuple(members_of(packed.suspects)),
        waiting=tuple(members_of(packed.waiting)),
        sites=tuple(
            replace(site, ranks=tuple(members_of(spans)))
            for site, spans in zip(packed.verdict.sites, packed.sites, strict=False)
        ),
    )


@dataclass(frozen=True, slots=True)
class Details:
    """A node's snapshot, with its stacks, lists of operations and histories moved to `table`."""

    number: int  # of the SnapshotRequest
    snapshot: Snapshot
    table: list[msgspec.Raw] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # in the order in which they were taken out


def pack(number: int, snapshot: Snapshot, world: int, *, thin: bool = False) -> Details:
    """`thin` is for a node whose whole details would be too large."""
    table: dict[bytes, int] = {}
    rows: list[int] = []

    def take(value: object) -> None:
        rows.append(table.setdefault(encode(value), len(table)))

    def threads(own: tuple[Thread, ...]) -> tuple[Thread, ...]:
        kept = [thread for thread in own if thread.training or not thin]
        for thread in kept:
            take(thread.frames[: THIN_FRAMES if thin else None])
        return tuple(replace(thread, frames=()) for thread in kept)

    def rank(sample: RankSample) -> RankSample:
        own = threads(sample.threads)
        children = () if thin else sample.children
        children = tuple(replace(child, threads=threads(child.threads)) for child in children)
        for group in sample.groups or ():
            take(
                group.ops and (tuple(map(_rough, group.ops)) if world > LARGE_WORLD else group.ops)
            )
        groups = sample.groups and tuple(replace(group, ops=None) for group in sample.groups)
        take(None if thin else sample.history)
        return replace(sample, threads=own, children=children, groups=groups, history=None)

    bare = replace(
        snapshot,
        ranks=tuple(map(rank, snapshot.ranks)),
        gpus=tuple(_thinned(gpu, HISTORY_POINTS // max(1, world)) for gpu in snapshot.gpus),
    )
    return Details(number, bare, list(map(msgspec.Raw, table)), rows)


def _rough(op: Op) -> Op:
    return replace(op, age_s=float(round(op.age_s)))


def _thinned(gpu: GpuSample, most: int) -> GpuSample:
    """Keeps the hottest reading of each stretch."""
    step = -(-len(gpu.history) // max(1, most))
    if step <= 1:
        return gpu
    stretches = (gpu.history[start : start + step] for start in range(0, len(gpu.history), step))
    hottest = (max(points, key=lambda point: point.temperature_c or 0) for points in stretches)
    return replace(gpu, history=tuple(hottest))


class Unpacker:
    """For the answers to one request, so that all nodes' equal stacks are one object."""

    def __init__(self) -> None:
        self._stacks: dict[bytes, tuple[Frame, ...]] = {}
        self._ops: dict[bytes, tuple[Op, ...] | None] = {}
        self._histories: dict[bytes, CallHistory | None] = {}

    def unpack(self, details: Details) -> Snapshot:
        """Takes `details` over. Raises ValueError."""
        table = list(map(bytes, details.table))
        rows = iter(details.rows)

        def next_of(known: dict[bytes, T], kind: object) -> T:
            row = next(rows, -1)
            if not 0 <= row < len(table):
                raise ValueError("a stack is missing")
            if table[row] not in known:
                known[table[row]] = decode(table[row], kind)  # type: ignore[arg-type]
            return known[table[row]]

        # Filled in place: nobody else has these records yet, and copies would take twice as long.
        for rank in details.snapshot.ranks:
            for thread in (*rank.threads, *(t for child in rank.children for t in child.threads)):
                object.__setattr__(thread, "frames", next_of(self._stacks, _STACK))
            for group in rank.groups or ():
                object.__setattr__(group, "ops", next_of(self._ops, _OPS))
            object.__setattr__(rank, "history", next_of(self._histories, CallHistory | None))
        return details.snapshot
