"""What has been heard from the other nodes, and the one snapshot that it adds up to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ddpwatch import text
from ddpwatch.model import Outcome, RankSample, Snapshot, State, members_of
from ddpwatch.model.nodes import NodeConfig, NodeStage, NodeStatus

LOST_S = 10.0


@dataclass(frozen=True, slots=True)
class Member:
    index: int
    status: NodeStatus
    unheard_s: float = 0.0  # counted only while the store answers
    raw: bytes = b""  # the status as it was stored, by which a new one is told

    @property
    def name(self) -> str:
        return text.name_nodes({self.index: self.status.host})

    @property
    def lost(self) -> bool:
        return self.unheard_s >= LOST_S and not self.status.stage.gone

    @property
    def present(self) -> bool:
        return self.unheard_s < LOST_S and not self.status.stage.gone

    @property
    def finished(self) -> bool:
        return self.status.summary.outcome is Outcome.SUCCEEDED

    @property
    def missed(self) -> bool:
        """Returns True if the node is lost or has left, and its ranks had not finished."""
        return not self.finished and (self.lost or self.status.stage is NodeStage.LEFT)


@dataclass(frozen=True, slots=True)
class Answer:
    number: int
    snapshot: Snapshot
    at: float  # when it came, on this node's monotonic clock


def name_all(members: Iterable[Member]) -> str:
    return text.name_nodes({member.index: member.status.host for member in members})


def shortfall(members: Sequence[Member], config: NodeConfig, spares: int = 0) -> str | None:
    """Says why there are too few nodes for another attempt, if there are."""
    gone = [member for member in members if member.lost or member.status.stage is NodeStage.LEFT]
    left = config.count - len(gone) + spares
    if not gone or (config.min_nodes is not None and left >= config.min_nodes):
        return None
    return f"the job can't go on without {name_all(gone)}"


def placed(snapshot: Snapshot, index: int, host: str) -> Snapshot:
    return replace(
        snapshot,
        ranks=tuple(replace(rank, node=index, host=host) for rank in snapshot.ranks),
        gpus=tuple(replace(gpu, node=index, host=host) for gpu in snapshot.gpus),
        links=tuple(replace(link, node=index, host=host) for link in snapshot.links),
    )


def _stand_ins(member: Member) -> Iterable[RankSample]:
    """Samples for the ranks of a node that sent no snapshot."""
    status = member.status
    rank = RankSample(0, State.UNREACHABLE, status.host, node=member.index)
    if member.finished:
        rank = replace(rank, state=State.EXITED, exit_code=0, ended_s=member.unheard_s)
    elif member.missed:
        unheard_s = round(member.unheard_s, 3)
        busy = status.summary.working or status.summary.pause
        rank = replace(
            rank,
            unheard_s=unheard_s,
            worked_s=unheard_s if busy else None,
            left=status.stage is NodeStage.LEFT,
        )
    return (replace(rank, rank=number) for number in members_of(status.ranks))


def aged(snapshot: Snapshot, by_s: float) -> Snapshot:
    """Brings `ended_s` up to date. It orders failures, so all must be of one moment."""
    return replace(
        snapshot,
        ranks=tuple(
            r if r.ended_s is None else replace(r, ended_s=round(r.ended_s + by_s, 3))
            for r in snapshot.ranks
        ),
    )


def _weight(rank: RankSample) -> tuple[bool, ...]:
    """Picks among samples with one number: a launcher is rank 0 until its node's ranks appear."""
    return bool(rank.exit_code), rank.worked_s is not None and rank.alive, rank.distributed


def merge(
    answers: Mapping[int, Answer], members: Iterable[Member], world: int | None, now: float
) -> Snapshot:
    """Every rank of the world is in it. Those that nobody answered for are unreachable."""
    parts = [aged(answer.snapshot, now - answer.at) for _, answer in sorted(answers.items())]
    ranks: dict[int, RankSample] = {}
    for rank in (rank for part in parts for rank in part.ranks):
        if rank.rank not in ranks or _weight(rank) > _weight(ranks[rank.rank]):
            ranks[rank.rank] = rank
    for member in members:
        for rank in _stand_ins(member) if member.index not in answers else ():
            ranks.setdefault(rank.rank, rank)
    for number in range(world or 0):
        if number not in ranks:
            ranks[number] = RankSample(number, State.UNREACHABLE)
    return Snapshot(
        tuple(ranks[number] for number in sorted(ranks)),
        tuple(gpu for part in parts for gpu in part.gpus),
        next((part.versions for part in parts if "torch" in part.versions), {}),
        links=tuple(link for part in parts for link in part.links),
    )
