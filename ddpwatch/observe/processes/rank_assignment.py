"""Which process is which rank.

Loader workers, compile workers and helper scripts carry a probe too, and inherit RANK. Under a
shell wrapper the rank is a grandchild, and under `run` only the processes themselves can say.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ddpwatch.model import Frame
from ddpwatch.observe.heartbeats import Heartbeat, ProcessId


@dataclass(slots=True, eq=False)
class Process:
    identity: ProcessId
    ancestors: Sequence[int]
    beat: Heartbeat | None = None
    corrupt: bool = False  # its latest report could not be read, so `beat` is an older one
    last_stack: tuple[Frame, ...] = ()
    died_at: float | None = None
    exit_code: int | None = None

    @property
    def pid(self) -> int:
        return self.identity.pid

    @property
    def ended_well(self) -> bool:
        code = self.exit_code if self.exit_code is not None else self.beat and self.beat.exit_code
        return not code and bool(self.beat and self.beat.ended_s is not None)

    @property
    def failed(self) -> bool:
        return self.died_at is not None and not self.ended_well


def _trains(process: Process) -> bool:
    return bool(process.beat and (process.beat.steps > 0 or process.beat.heartbeats > 0))


def _rank_likelihood(process: Process) -> tuple[bool, bool, bool, int, int]:
    beat = process.beat or Heartbeat(0)
    trains = _trains(process)
    return beat.rank is not None, trains, beat.torch, -process.identity.started, -process.pid


def _is_helper(process: Process, ranks: Mapping[int, Heartbeat]) -> bool:
    """Says whether a rank started it for some side job. `ranks` are those with a group, by pid.

    Under Lightning rank 0 starts the others, which have its world's size or their own variables.
    """
    own = process.beat or Heartbeat(0)
    for parent in (ranks[pid] for pid in process.ancestors if pid in ranks):
        if own.rank is not None:
            return own.rank == parent.rank or own.world != parent.world
        return (own.env_rank, own.env_local_rank) == (parent.env_rank, parent.env_local_rank)
    return False


def without_helpers(candidates: Sequence[Process], among: Iterable[Process]) -> list[Process]:
    ranks = {p.pid: p.beat for p in among if p.beat and p.beat.rank is not None}
    return [process for process in candidates if not _is_helper(process, ranks)]


def under(worker: Process, candidates: Sequence[Process]) -> Process:
    """Returns the rank that a torchrun worker stands for: itself, unless it is a wrapper."""
    below = [p for p in candidates if worker.pid in p.ancestors and p.beat]
    if worker.beat and worker.beat.rank is not None:
        return worker
    if worker.died_at is None:
        below = [p for p in below if p.died_at is None]
    return max([worker, *below] if worker.beat or not below else below, key=_rank_likelihood)


def _renumbered(beats: Sequence[tuple[Process, Heartbeat]]) -> dict[Process, int]:
    """Numbers of their own for processes that wait at one store, if two of them claim one rank.

    They are one job with a fault, which can be diagnosed only if every one of them is a rank.
    """
    claimers = sorted(((p, b) for p, b in beats if b.rank is not None), key=lambda x: x[0].identity)
    stores = {b.joining for _, b in claimers}
    claimed = [b.rank or 0 for _, b in claimers]
    if len(stores) != 1 or "" in stores or len(set(claimed)) == len(claimed):
        return {}
    for labels in ([b.env_rank for _, b in claimers], [b.spawn_index for _, b in claimers]):
        if None not in labels and len(set(labels)) == len(labels):
            return {p: label or 0 for (p, _), label in zip(claimers, labels, strict=True)}
    spare = (number for number in itertools.count() if number not in claimed)
    return {p: next(spare) for i, (p, _) in enumerate(claimers) if claimed[i] in claimed[:i]}


def claims(candidates: Sequence[Process]) -> tuple[dict[int, Process], bool]:
    """Number the ranks of a command that starts its own. The flag is true if two claim one rank."""
    beats = [(p, p.beat) for p in candidates if p.beat]
    ranks: dict[int, Process] = {}
    clash = False
    renumbered = _renumbered(beats)
    for process, beat in beats:
        if beat.rank is not None:
            clash |= ranks.setdefault(renumbered.get(process, beat.rank), process) is not process
    parents = {pid for process in ranks.values() for pid in process.ancestors}

    by_variables = defaultdict(list)
    # Some operators set RANK for a whole container, and so for its launcher.
    launchers = {pid for p, beat in beats if beat.env_local_rank is not None for pid in p.ancestors}
    # Tasks' numbers stand in for RANK only if mpirun is part of the command, so that they differ.
    by_task = len({beat.task for _, beat in beats}) > 1
    for process, beat in beats:
        given = beat.env_rank, beat.env_local_rank
        if by_task and given == (None, None):
            given = beat.task, None
        if beat.env_local_rank is not None or beat.rank is not None or process.pid not in launchers:
            by_variables[given].append((process, beat))
    indexed = ((b.rank, b.spawn_index) for _, b in beats)
    offset = next((r - i for r, i in indexed if r is not None and i is not None), 0)
    for (rank, local_rank), alike in by_variables.items():
        ungrouped = [(p, b.spawn_index) for p, b in alike if b.rank is None]
        spawned = {index + offset: p for p, index in ungrouped if index is not None}
        number = local_rank if rank is None else rank
        if number is not None and not spawned and len(ungrouped) == len(alike):
            spawned = {number: max((p for p, _ in alike), key=_rank_likelihood)}
        ranks = spawned | ranks

    # Whatever trains is watched, or its progress would be missed.
    world = max((beat.world or 0 for _, beat in beats), default=0)
    for process, _ in sorted(beats, key=lambda pair: pair[0].identity):
        if _trains(process) and process not in ranks.values() and process.pid not in parents:
            ranks[max(world - 1, *ranks, -1) + 1] = process  # beyond other nodes' ranks too
    if len(ranks) <= 1 and beats and all(beat.rank is None for _, beat in beats):
        lone = next(iter(ranks.values()), None) or max((p for p, _ in beats), key=_rank_likelihood)
        ranks = {(lone.beat and lone.beat.task) or 0: lone}
    return ranks, clash


def carry_over(before: Mapping[int, Process], now: Mapping[int, Process]) -> dict[int, Process]:
    """Keep ranks that have exited, until the command moves on to other work."""
    # A child that trained may have stood in for its parent, until the parent joined its group.
    joined = {(p.beat.rank, p.pid) for p in now.values() if p.beat}
    gone = {
        rank: p
        for rank, p in before.items()
        if p.died_at is not None and not any((rank, pid) in joined for pid in p.ancestors)
    }
    newcomers = {rank: p for rank, p in now.items() if p not in before.values()}
    claimed = any(
        p.beat and rank in gone and p.identity > gone[rank].identity
        for rank, p in newcomers.items()
    )
    if claimed or (len(gone) == len(before) and now and all(p.ended_well for p in gone.values())):
        return dict(now)
    # Otherwise a newcomer on a dead rank's number is just the launcher, which outlived it.
    kept = {rank: p for rank, p in before.items() if p in now.values() and gone}
    return kept | {rank: p for rank, p in now.items() if p not in kept.values()} | gone


def _has_number(process: Process) -> bool:
    return bool(process.beat and (process.beat.rank, process.beat.spawn_index) != (None, None))


def add_unseen(ranks: Mapping[int, Process], died: Sequence[Process]) -> dict[int, Process]:
    """Add ranks that failed before they were seen as ranks.

    One may replace its launcher, or a process without torch that was taken for a rank because no
    other was left, such as multiprocessing's resource tracker.
    """
    unseen = claims([p for p in died if p.failed and _has_number(p)])[0]
    above = {pid for p in unseen.values() if p.beat for pid in (p.beat.parent, *p.ancestors)}
    doubtful = [p for p in ranks.values() if p.pid in above or (p.beat and not p.beat.torch)]
    kept = {n: p for n, p in ranks.items() if p not in doubtful or _has_number(p) or _trains(p)}
    return {**ranks, **unseen, **kept}
