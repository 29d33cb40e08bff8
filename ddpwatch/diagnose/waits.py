"""The wait-for graph: who waits for whom, and where the edges lead."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ddpwatch.diagnose import work
from ddpwatch.model import Call, Group, Op, Phase, RankSample, State, members_of

Ranks = Mapping[int, RankSample]


@dataclass(slots=True)
class Wait:
    """One operation that some ranks are in. With no holdouts, every member has joined."""

    operation: str
    detail: str = ""
    waiters: set[int] = field(default_factory=set)
    holdouts: set[int] = field(default_factory=set)
    absent: set[int] = field(default_factory=set)  # members that are not in the snapshot
    certain: bool = True  # the holdouts are known not to have joined
    recorded: bool = True
    timeout_s: float | None = None
    timeout_left_s: float | None = None

    def expires(self, timeout_s: float | None, waited_s: float) -> None:
        if timeout_s and (
            self.timeout_left_s is None or timeout_s - waited_s < self.timeout_left_s
        ):
            self.timeout_s, self.timeout_left_s = timeout_s, round(timeout_s - waited_s, 3)


def group_of(rank: RankSample, name: str | None) -> Group | None:
    return next((group for group in rank.groups or () if group.name == name), None)


def group_label(group: Group) -> str:
    return "default group" if group.default else f"group {group.name[:12]}"


def op_name(op: Op) -> str:
    return "barrier" if op.name == "all_reduce_barrier" else op.name.strip("_").lower()


def pending(group: Group) -> list[Op]:
    return [op for op in group.ops or () if not op.done]


def _joined(member: RankSample, group: Group, op: Op, some_started: bool) -> bool | None:
    if (
        member.call
        and member.call.name in ("init_process_group", "new_group")
        and not member.groups
    ):
        return False
    own = group_of(member, group.name)
    if own is None:
        return None if member.groups is None or group.reused else False
    if own.ops is None or own.backend not in (None, group.backend):
        return None
    later = [o for o in own.ops if not o.p2p and o.seq >= op.seq]
    same = next((o for o in later if o.seq == op.seq and not o.done), None)
    if same:
        return same.started or not some_started  # enqueued, but its GPU has not got there
    if later and group.reused and all(o.done for o in later):
        return None
    return bool(later)


def _set_holdouts(wait: Wait, joined: Mapping[int, bool | None], ranks: Ranks) -> None:
    missing = {rank for rank, has in joined.items() if has is False}
    unknown = {rank for rank, has in joined.items() if has is None}
    wait.absent = unknown - ranks.keys()
    unknown -= wait.absent
    frozen = {rank for rank in unknown if ranks[rank].state is State.STOPPED}
    # A rank that can't be asked may be a waiter too, so it is blamed only if nobody else is.
    gone = {rank for rank in unknown if ranks[rank].state is State.EXITED}
    away = {
        r
        for r in unknown - gone
        if ranks[r].phase is not Phase.COLLECTIVE and ranks[r].phase not in work.DEVICE_PHASES
    }
    wait.holdouts = missing | frozen or gone or away or unknown
    wait.certain = bool(missing or gone) or not (unknown or wait.absent)


def _collectives(ranks: Ranks) -> Iterable[Wait]:
    oldest: dict[tuple[str, int], list[tuple[int, Group, Op]]] = defaultdict(list)
    for rank in ranks.values():
        for group in rank.groups or ():
            # Later ones are queued behind the oldest.
            op = next((op for op in pending(group) if not op.p2p), None)
            if op:
                oldest[group.name, op.seq].append((rank.rank, group, op))
    for entries in oldest.values():
        _, group, op = entries[0]
        started = {number for number, _, own in entries if own.started}
        wait = Wait(op_name(op), f"collective {op.seq}, {group_label(group)}")
        wait.waiters = started or {number for number, _, _ in entries}
        for _, _, own in entries:
            wait.expires(own.timeout_s, own.age_s)
        joined = {
            member: _joined(ranks[member], group, op, bool(started)) if member in ranks else None
            for member in members_of(group.spans)
        }
        _set_holdouts(wait, joined, ranks)
        yield wait


def _transfers_of(
    rank: RankSample,
) -> list[tuple[str, str | None, list[int], int, float | None, float]]:
    """Its sends and receives: name, group, possible peers, tag, timeout, and time waited."""
    found: list[tuple[str, str | None, list[int], int, float | None, float]] = [
        (op.name, group.name, [op.peer], 0, op.timeout_s, op.age_s)
        for group in rank.groups or ()
        for op in pending(group)
        if op.peer is not None
    ]
    call = rank.call
    if call and call.name in ("send", "recv") and not found:
        peers = [peer for peer in members_of(call.spans) if peer != rank.rank]
        found.append((call.name, call.group, peers, call.tag, call.timeout_s, rank.still_s or 0))
    return found


def _transfers(ranks: Ranks) -> Iterable[Wait]:
    transfers = {number: _transfers_of(rank) for number, rank in ranks.items()}
    for number, own in transfers.items():
        for name, group, peers, tag, timeout_s, waited_s in own:
            joined: dict[int, bool | None] = {}
            for peer in peers:
                other = ranks.get(peer)
                if (
                    other is None
                    or not other.fresh
                    or (other.waiting_s is not None and other.groups is None)
                ):
                    joined[peer] = None
                else:
                    joined[peer] = any(
                        n != name and g == group and number in p and t == tag
                        for n, g, p, t, _, _ in transfers[peer]
                    )
            wait = Wait(name, waiters={number})
            wait.expires(timeout_s, waited_s)
            if not any(joined.values()):
                _set_holdouts(wait, joined, ranks)
                if len(peers) > 1:  # any one of them can end the wait
                    wait.holdouts = {
                        peer for peer in peers if peer in ranks and ranks[peer].alive
                    } or wait.holdouts
                    wait.certain = None not in joined.values()
            yield wait


def _has_created(member: RankSample, call: Call) -> bool | None:
    if member.call and (member.call.name, member.call.group) == (call.name, call.group):
        return True
    if not member.fresh:
        return None
    if call.name == "init_process_group":
        return None if member.distributed else False  # it may still hold an earlier group
    return bool(group_of(member, call.group)) if member.groups is not None else False


def _creations(ranks: Ranks) -> Iterable[Wait]:
    waits: dict[tuple[str, str | None], Wait] = {}
    for rank in ranks.values():
        call = rank.call
        if call is None or call.name in ("send", "recv"):
            continue
        if (call.name, call.group) not in waits:
            wait = waits[call.name, call.group] = Wait(call.name)
            joined = {
                m: _has_created(ranks[m], call) if m in ranks else None
                for m in members_of(call.spans)
            }
            _set_holdouts(wait, joined, ranks)
        waits[call.name, call.group].waiters.add(rank.rank)
        waits[call.name, call.group].expires(call.timeout_s, rank.still_s or 0)
    return waits.values()


def _unrecorded(ranks: Ranks, waiters: set[int]) -> Iterable[Wait]:
    """Ranks that are plainly waiting, for something that the recorder does not show."""

    def waits(rank: RankSample) -> bool:
        if not rank.distributed or not rank.fresh or not work.stands_still(rank):
            return False
        unseen = rank.collectives is None or (rank.waiting_s is not None and rank.groups is None)
        return rank.phase is Phase.COLLECTIVE or (unseen and work.inside_torch(rank))

    found = {n for n, rank in ranks.items() if n not in waiters and waits(rank)}
    if found and len(ranks) > 1:
        free = {n for n, rank in ranks.items() if n not in waiters and n not in found}
        holdouts = {n for n in free if ranks[n].alive} or free or set(waiters)
        yield Wait(
            "a call of torch.distributed",
            waiters=found,
            holdouts=holdouts,
            certain=False,
            recorded=False,
        )


def find(ranks: Ranks) -> list[Wait]:
    waits = [*_collectives(ranks), *_transfers(ranks), *_creations(ranks)]
    return [*waits, *_unrecorded(ranks, {rank for wait in waits for rank in wait.waiters})]


def roots(waits: list[Wait]) -> set[int]:
    """Holdouts that wait for nobody."""
    waiters = {rank for wait in waits for rank in wait.waiters}
    return {rank for wait in waits for rank in wait.holdouts} - waiters


def knot(waits: list[Wait]) -> set[int]:
    """The ranks on cycles from which no edge leads to anything that could still move.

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

    # Peel off the bystanders, for whom nobody in the knot waits.
    tied = own.keys() - free
    left = [len(wait.waiters & tied) for wait in waits]
    wanted = {rank: sum(left[index] > 0 for index in held[rank]) for rank in tied}
    peel = [rank for rank in tied if not wanted[rank]]
    while peel:
        rank = peel.pop()
        tied.remove(rank)
        for index in own[rank]:
            left[index] -= 1
            for holdout in waits[index].holdouts & tied if not left[index] else ():
                wanted[holdout] -= 1
                if not wanted[holdout]:
                    peel.append(holdout)
    return tied
