"""The wait-for graph: who waits for whom, and where the edges lead."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ddpwatch.diagnose.evidence import phases, threads, work
from ddpwatch.model import Call, Group, Op, Phase, RankSample, State, members_of

Ranks = Mapping[int, RankSample]


@dataclass(slots=True)
class Wait:
    """One operation that some ranks are in. With no holdouts, every member has joined."""

    operation: str
    detail: str = ""
    waiters: set[int] = field(default_factory=set)
    holdouts: set[int] = field(default_factory=set)
    joined: set[int] = field(default_factory=set)  # also those for whom it has finished
    absent: set[int] = field(default_factory=set)  # members that are not in the snapshot
    certain: bool = True  # the holdouts are known not to have joined
    recorded: bool = True
    outside: bool = False  # its group has members that are not this job's ranks
    collective: tuple[object, int] | None = None  # its group's identity, and its number
    on_subgroup: bool = False
    timeout_s: float | None = None
    timeout_left_s: float | None = None

    def expires(self, timeout_s: float | None, waited_s: float) -> None:
        if timeout_s is None or not 0 <= waited_s <= timeout_s:
            return  # a timer that has not fired by now is not running
        if self.timeout_left_s is None or timeout_s - waited_s < self.timeout_left_s:
            self.timeout_s = timeout_s
            self.timeout_left_s = round(timeout_s - waited_s, 3)


def all_waiters(waits: Iterable[Wait]) -> set[int]:
    return {rank for wait in waits for rank in wait.waiters}


def group_of(rank: RankSample, name: str | None) -> Group | None:
    return next((group for group in rank.groups or () if group.name == name), None)


def identity(group: Group) -> object:
    """Equal in all members of one group. Siblings share a name, and so do other worlds' groups."""
    return group.name, group.store, group.spans


def _records(rank: RankSample, group: Group) -> list[Group]:
    """Returns the rank's own records of that group: one for each backend that it has used."""
    return [own for own in rank.groups or () if identity(own) == identity(group)]


def group_label(group: Group) -> str:
    return "default group" if group.default else f"group {group.name[:12]}"


def op_name(op: Op) -> str:
    return "barrier" if op.name == "all_reduce_barrier" else op.name.strip("_").lower()


def pending(group: Group) -> list[Op]:
    return [op for op in group.ops or () if not op.done]


def _joined(member: RankSample, group: Group, op: Op, some_started: bool) -> bool | None:
    creating = member.call and member.call.name in ("init_process_group", "new_group")
    if creating and not member.groups:
        return False
    records = _records(member, group)
    if not records:
        # It has yet to create the group, unless it is in a separate or re-initialised world.
        elsewhere = member.world is not None and member.world.store != group.store
        return None if member.groups is None or elsewhere else False
    own = next((each for each in records if each.backend == group.backend), None)
    if own is None:
        known = all(each.ops is not None and each.overwritten < op.seq for each in records)
        return False if known else None
    if own.ops is None:
        return None
    later = [o for o in own.ops if not o.p2p and o.seq >= op.seq]
    same = next((o for o in later if o.seq == op.seq and not o.done), None)
    if same:
        return same.started or not some_started  # enqueued, but its GPU has not got there
    if later and (group.reused or own.reused) and all(o.done for o in later):
        return None
    return bool(later)


def _set_holdouts(wait: Wait, joined: Mapping[int, bool | None], ranks: Ranks) -> None:
    wait.joined = {rank for rank, has in joined.items() if has}
    missing = {rank for rank, has in joined.items() if has is False}
    unknown = {rank for rank, has in joined.items() if has is None}
    wait.absent = unknown - ranks.keys()
    # A victim's launch queue fills, and it then holds the GIL. That is no sign of guilt.
    unread = {rank for rank in unknown - wait.absent if phases.waits_unread(ranks[rank])}
    unknown -= wait.absent | unread
    frozen = {rank for rank in unknown if ranks[rank].state is State.STOPPED}
    # A rank that can't be asked may be a waiter too, so it is blamed only if nobody else is.
    gone = {rank for rank in unknown if ranks[rank].state is State.EXITED}
    waiting_phases = (Phase.COLLECTIVE, *work.DEVICE_PHASES)
    away = {rank for rank in unknown - gone if ranks[rank].phase not in waiting_phases}
    wait.holdouts = missing | frozen or gone or away or unknown
    wait.certain = bool(missing or gone) or not (unknown or unread or wait.absent)


def _collectives(ranks: Ranks) -> Iterable[Wait]:
    oldest: dict[object, list[tuple[int, Group, Op]]] = defaultdict(list)
    for rank in ranks.values():
        for group in rank.groups or ():
            # Later ones are queued behind the oldest.
            op = next((op for op in pending(group) if not op.p2p), None)
            if op:
                oldest[identity(group), group.backend, op.seq].append((rank.rank, group, op))
    for entries in oldest.values():
        _, group, op = entries[0]
        started = {number for number, _, own in entries if own.started}
        wait = Wait(op_name(op), f"collective {op.seq}, {group_label(group)}")
        wait.collective = identity(group), op.seq
        wait.on_subgroup = not group.default
        wait.waiters = started or {number for number, _, _ in entries}
        for _, _, own in entries:
            wait.expires(own.timeout_s, own.age_s)
        wait.outside = group.foreign
        joined = {
            member: _joined(ranks[member], group, op, bool(started)) if member in ranks else None
            for member in members_of(() if group.foreign else group.spans)
        }
        _set_holdouts(wait, joined, ranks)
        yield wait


class _Transfer(NamedTuple):
    name: str  # send or recv
    group: str | None
    peers: list[int]  # any one of which can complete it; none if they are outside the job
    tag: int | None  # None if it is not known, or the backend ignores it
    timeout_s: float | None
    waited_s: float
    awaited: bool


def _transfers_of(rank: RankSample) -> list[_Transfer]:
    call = rank.call if rank.call and rank.call.name in ("send", "recv") else None
    called = [peer for peer in members_of(call.spans) if peer != rank.rank] if call else []
    recorded = [(g, op) for g in rank.groups or () for op in pending(g) if op.p2p]
    # On a CPU a transfer is seen to finish only when it is waited for, so it may be long done.
    anywhere = bool(recorded) and (
        rank.cuda
        or phases.polls(rank)
        or (call is None and phases.in_collective(rank))
        or any(map(threads.waits_for_peers, threads.others(rank)))
    )
    found = []
    call_recorded = False
    for group, op in recorded:
        peers = [op.peer] if op.peer is not None else members_of(group.spans)
        peers = [] if group.foreign else [peer for peer in peers if peer != rank.rank]
        in_call = call is not None and (call.name, call.group) == (op.name, group.name)
        in_call = in_call and (group.foreign or peers == called)
        call_recorded |= in_call
        tag = call.tag if call and in_call and not rank.cuda else None
        if op.name in ("send", "recv") and (peers or group.foreign):
            awaited = anywhere or in_call
            transfer = _Transfer(op.name, group.name, peers, tag, op.timeout_s, op.age_s, awaited)
            found.append(transfer)
    if call and not call_recorded:
        peers = [] if call.foreign else called
        tag = None if rank.cuda else call.tag
        waited_s = rank.still_s or 0
        found.append(_Transfer(call.name, call.group, peers, tag, call.timeout_s, waited_s, True))
    return found


def _hides_transfers(rank: RankSample, name: str | None) -> bool:
    """Says whether the rank may have posted a send or recv in that group that its sample lacks."""
    if not rank.is_readable or (rank.waiting_s is not None and rank.groups is None):
        return True
    own = [group for group in rank.groups or () if group.name == name]
    unlisted = rank.waiting_s is not None and any(group.ops is None for group in own)
    return unlisted or any(group.cut or group.untracked for group in own)


def _transfers(ranks: Ranks) -> Iterable[Wait]:
    transfers = {number: _transfers_of(rank) for number, rank in ranks.items()}
    tags: dict[object, set[int | None]] = defaultdict(set)
    for number, own in transfers.items():
        for transfer in own:
            for peer in transfer.peers:
                tags[transfer.name, transfer.group, number, peer].add(transfer.tag)
    for number, own in transfers.items():
        for name, group, peers, tag, timeout_s, waited_s, _ in (t for t in own if t.awaited):
            joined: dict[int, bool | None] = {}
            for peer in peers:
                posted = tags.get(("recv" if name == "send" else "send", group, peer, number), ())
                if posted and (tag is None or tag in posted or None in posted):
                    joined[peer] = True
                else:
                    hidden = peer not in ranks or _hides_transfers(ranks[peer], group)
                    joined[peer] = None if hidden else False
            wait = Wait(name, waiters={number}, outside=not peers)
            wait.expires(timeout_s, waited_s)
            if not any(joined.values()):
                _set_holdouts(wait, joined, ranks)
                if len(peers) > 1:  # any one of them can end the wait
                    alive = {peer for peer in peers if peer in ranks and ranks[peer].alive}
                    wait.holdouts = alive or wait.holdouts
                    wait.certain = None not in joined.values()
            yield wait


def _creation(call: Call) -> object:
    return call.name, call.group, call.spans


def _has_created(member: RankSample, call: Call) -> bool | None:
    if member.call and _creation(member.call) == _creation(call):
        return True
    if not member.fresh:
        return None
    if call.name == "init_process_group":
        return None if member.distributed else False  # it may still hold an earlier group
    # Its group of that name may have other members, if it has not made the same calls.
    own = group_of(member, call.group)
    return own is not None and set(members_of(own.spans)) == set(members_of(call.spans))


def _creations(ranks: Ranks) -> Iterable[Wait]:
    waits: dict[object, Wait] = {}
    for rank in ranks.values():
        call = rank.call
        if call is None or call.name in ("send", "recv"):
            continue
        if _creation(call) not in waits:
            wait = waits[_creation(call)] = Wait(call.name, outside=call.foreign)
            joined = {
                m: _has_created(ranks[m], call) if m in ranks else None
                for m in members_of(() if call.foreign else call.spans)
            }
            _set_holdouts(wait, joined, ranks)
            # With a device bound to the default group, NCCL splits it, and all its ranks take part.
            if call.name == "new_group" and rank.cuda and not wait.holdouts and not wait.absent:
                wait.holdouts = {n for n in peers_of(ranks, [rank]) if _is_away(ranks[n])}
                wait.certain = not wait.holdouts
        waits[_creation(call)].waiters.add(rank.rank)
        waits[_creation(call)].expires(call.timeout_s, rank.still_s or 0)
    return waits.values()


def peers_of(ranks: Ranks, of: Iterable[RankSample]) -> set[int]:
    """Returns the ranks that may be in one world with any of these."""
    stores = {rank.world and rank.world.store for rank in of}
    return {
        number
        for number, rank in ranks.items()
        if None in stores or rank.world is None or rank.world.store in stores
    }


def _is_away(rank: RankSample) -> bool:
    """Alive, and plainly in no wait for a peer."""
    waits = rank.phase is Phase.COLLECTIVE or work.inside_torch(rank)
    return rank.alive and not waits and rank.ended_s is None and rank.waiting_s is None


def _unrecorded(ranks: Ranks, waiters: set[int]) -> Iterable[Wait]:
    """Ranks that are plainly waiting, for something that the recorder does not show."""
    away = {n for n, rank in ranks.items() if n not in waiters and _is_away(rank)}

    def waits(rank: RankSample) -> bool:
        if not rank.distributed or not rank.fresh or not work.stands_still(rank):
            return phases.waits_unread(rank)
        unseen = (
            rank.collectives is None
            or bool(rank.unread)
            or (rank.waiting_s is not None and rank.groups is None)
            or any(group.ops is None or group.untracked for group in rank.groups or ())
        )
        return rank.phase is Phase.COLLECTIVE or (unseen and work.inside_torch(rank))

    found = {n for n, rank in ranks.items() if n not in waiters and waits(rank)}
    if away and (waiters or found):
        # Graph replays and libraries such as DeepEP wait for peers in kernels of their own.
        on_device = (n for n, r in ranks.items() if r.cuda and r.distributed)
        found |= {n for n in on_device if n not in waiters and work.blocked(ranks[n])}
    if found and len(ranks) > 1:
        peers = peers_of(ranks, (ranks[n] for n in found))
        free = peers - waiters - found
        wait = Wait("a call of torch.distributed", waiters=found, certain=False, recorded=False)
        wait.holdouts = {n for n in free if ranks[n].alive} or free or waiters & peers
        for rank in (ranks[n] for n in found):
            wait.expires(rank.timeout_s, rank.still_s or 0)
        yield wait


def find(ranks: Ranks) -> list[Wait]:
    waits = [*_collectives(ranks), *_transfers(ranks), *_creations(ranks)]
    return [*waits, *_unrecorded(ranks, all_waiters(waits))]


def roots(waits: list[Wait]) -> set[int]:
    """Holdouts that wait for nobody."""
    return {rank for wait in waits for rank in wait.holdouts} - all_waiters(waits)


def deadlocked_ranks(waits: list[Wait]) -> set[int]:
    """Returns the ranks on cycles from which no edge leads to anything that could still move.

    A rank with several operations pending may be blocked on any one, so a single way out frees it.
    """
    own: dict[int, list[int]] = defaultdict(list)
    held: dict[int, list[int]] = defaultdict(list)
    for index, wait in enumerate(waits):
        for rank in wait.waiters:
            own[rank].append(index)
        for rank in wait.holdouts:
            held[rank].append(index)

    free = roots(waits)
    queue = [i for i, wait in enumerate(waits) if not wait.holdouts or wait.holdouts & free]
    opened = set(queue)
    while queue:
        for rank in waits[queue.pop()].waiters - free:
            free.add(rank)
            queue += [index for index in held[rank] if index not in opened]
            opened.update(held[rank])

    # Remove the ranks that only wait for a cycle, and for whom no rank on it waits.
    deadlocked = own.keys() - free
    left = [len(wait.waiters & deadlocked) for wait in waits]
    wanted = {rank: sum(left[index] > 0 for index in held[rank]) for rank in deadlocked}
    peel = [rank for rank in deadlocked if not wanted[rank]]
    while peel:
        rank = peel.pop()
        deadlocked.remove(rank)
        for index in own[rank]:
            left[index] -= 1
            for holdout in waits[index].holdouts & deadlocked if not left[index] else ():
                wanted[holdout] -= 1
                if not wanted[holdout]:
                    peel.append(holdout)
    return deadlocked
