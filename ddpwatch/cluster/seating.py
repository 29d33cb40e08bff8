"""Who sits where in the next attempt, as pure functions: spares, exclusions and trial moves.

A sound node keeps its seat, and with it its snapshot. A node is excluded for broken hardware, or
for a failure that stays with it after its ranks have been moved to another node.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ddpwatch import text
from ddpwatch.model import Event, EventName
from ddpwatch.model.seats import Move, Origin, Seating, SeatLimits, Spare, Streak

FAILURES_TO_MOVE = 2


@dataclass(frozen=True, slots=True)
class LastAttempt:
    """What the leader knows once every node's ranks are gone. All keys are seats."""

    hosts: Mapping[int, str]
    gone: Collection[int] = ()  # lost, or left
    unfit: Mapping[int, str] = field(default_factory=dict)  # why
    origin: Origin | None = None


@dataclass(frozen=True, slots=True)
class Plan:
    seating: Seating
    events: tuple[Event, ...] = ()


def exclusion(host: str, reason: str) -> Event:
    message = f"excluding {text.shorten(host, 64)}: {reason}"
    return Event(EventName.NODE_EXCLUDED, message, {"host": host, "reason": reason})


def failures_to_exclude(count: int) -> int:
    """Failures that strike nodes at random make such a streak in at most one case of eight."""
    return 4 if count == 2 else 3


def usable(spares: Sequence[Spare], seating: Seating, hosts: Collection[str]) -> list[Spare]:
    """Leaves out an agent that has been started again on an excluded host."""
    barred = set(seating.excluded) - set(hosts)
    return [spare for spare in spares if spare.host not in barred]


def _follow(seating: Seating, last: LastAttempt) -> tuple[Seating, Event | None]:
    """Adds the last failure to the streak, or begins another."""
    origin = last.origin
    streak = seating.streak
    if origin is None or origin.node is None or origin.hardware:
        return replace(seating, streak=None), None
    if streak is None or streak.cause != origin.cause:
        return replace(seating, streak=Streak(origin.node, origin.cause)), None
    if streak.node == origin.node:
        return replace(seating, streak=replace(streak, failures=streak.failures + 1)), None
    wandering = tuple(sorted({*seating.wandering, origin.cause}))
    seating = replace(seating, streak=Streak(origin.node, origin.cause), wandering=wandering)
    if streak.former_seat != origin.node:
        return seating, None
    message = (
        f"the failure has followed its ranks from {last.hosts.get(streak.node, 'one node')} to"
        f" {origin.host}, so it is the script's or the data's, and no node is excluded"
    )
    return seating, Event(EventName.FAULT_FOLLOWED_RANKS, message)


def _suspect(seating: Seating) -> Streak | None:
    streak = seating.streak
    return streak if streak and streak.cause not in seating.wandering else None


def _bad_nodes(seating: Seating, last: LastAttempt) -> dict[int, str]:
    bad = dict(last.unfit)
    if last.origin and last.origin.hardware and last.origin.node is not None:
        bad[last.origin.node] = last.origin.hardware
    return bad


def _fill(count: int, out: set[int], spares: Sequence[Spare], most: int) -> tuple[int, list[Move]]:
    """Spares take the empty seats, and then new ones. The last nodes close any gap that is left."""
    size = min(most, count - len(out) + len(spares))
    empty = [seat for seat in range(size) if seat in out or seat >= count]
    beyond = [seat for seat in range(size, count) if seat not in out]
    moves = [Move(seat, source) for seat, source in zip(empty, beyond, strict=False)]
    rest = zip(empty[len(beyond) :], spares, strict=False)
    return size, moves + [Move(seat, slot=spare.slot) for seat, spare in rest]


def _trial(seating: Seating, streak: Streak, hosts: Mapping[int, str]) -> Plan:
    """Swaps the suspect's ranks with another node's, and leaves rank 0 in place if it can."""
    other = max(seat for seat in range(seating.count) if seat != streak.node)
    moves = Move(other, streak.node), Move(streak.node, other)
    moved = replace(streak, node=other, former_seat=streak.node)
    message = (
        f"{streak.failures} failures in a row started on {hosts[streak.node]}; it swaps ranks with"
        f" {hosts[other]}, to show whether the fault is the node's or the script's"
    )
    return Plan(
        replace(seating, moves=moves, streak=moved), (Event(EventName.RANKS_MOVED, message),)
    )


def plan(
    before: Seating, last: LastAttempt, spares: Sequence[Spare], limits: SeatLimits
) -> Plan | None:
    """Returns None if too few sound nodes are left."""
    seating, followed = _follow(replace(before, moves=(), vacated=(), retired=()), last)
    bad = _bad_nodes(seating, last)
    gone = set(last.gone)
    if len(bad) > max(1, before.count // 2):
        return None  # what most nodes share is not their fault, and another would have it too
    spares = usable(spares, before, last.hosts.values())
    left = before.count - len(gone | bad.keys()) + len(spares)
    suspect = _suspect(seating) if left > limits.least and before.count > 1 else None
    is_proved = suspect and suspect.failures >= failures_to_exclude(before.count)
    if suspect and is_proved and suspect.former_seat is not None:
        bad[suspect.node] = (
            f"{suspect.failures} failures in a row ({suspect.cause}) started there, also after it"
            " had been given other ranks"
        )
    out = gone | bad.keys()
    count, moves = _fill(before.count, out, spares, limits.most)
    if count < limits.least:
        return None
    is_untried = suspect and suspect.former_seat is None and suspect.failures >= FAILURES_TO_MOVE
    if suspect and is_untried and not out and not moves:
        return _trial(seating, suspect, last.hosts)
    retired = sorted(bad)
    events = [exclusion(last.hosts.get(seat, ""), bad[seat]) for seat in retired]
    seating = replace(
        seating,
        count=count,
        moves=tuple(moves),
        vacated=tuple(sorted(out)),
        retired=tuple(retired),
        excluded=(*seating.excluded, *(last.hosts.get(seat, "") for seat in retired)),
        streak=None if out else seating.streak,
    )
    return Plan(seating, (*filter(None, [followed]), *events))


def seat_after(seating: Seating, seat: int) -> int | None:
    """Returns the new seat of the node that had this one in the last attempt, if it has one."""
    if seat in seating.vacated:
        return None
    return next((move.seat for move in seating.moves if move.source == seat), seat)
