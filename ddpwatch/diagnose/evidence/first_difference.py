"""Finds the first collective at which the ranks' call sites differ, and put them out of step.

Ranks may well make one collective from different lines, as in `if rank == 0: ... else: ...`. So a
difference counts only if one rank's site is one that the other uses too, at another time.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ddpwatch.diagnose.evidence import phases
from ddpwatch.model import RankSample, State, Thread, members_of, spans_of
from ddpwatch.model.calls import Callers, CallHistory, CallSite, FirstDifference, GroupCalls

MAX_COMPARED = 8  # different histories
_EQUAL_SIZES = ("all_reduce", "broadcast", "all_gather_base", "reduce_scatter_base")


@dataclass(frozen=True, slots=True)
class _Calls:
    """One history of one group, and the ranks that have it. A site's key is the same in all."""

    ranks: list[int]
    group: GroupCalls
    sites: Sequence[CallSite]
    keys: Sequence[int]

    @property
    def end(self) -> int:
        return self.group.first + len(self.keys)

    def since(self, seq: int) -> Sequence[int]:
        return self.keys[seq - self.group.first :]

    def site(self, seq: int) -> CallSite:
        return self.sites[self.group.calls[seq - self.group.first]]

    def size(self, seq: int) -> int | None:
        back = self.end - seq
        is_fixed = self.site(seq).name.strip("_") in _EQUAL_SIZES
        return self.group.sizes[-back] if is_fixed and back <= len(self.group.sizes) else None


def _is_extra(own: Sequence[int], other: Sequence[int], others_sites: set[int]) -> bool:
    """Says whether `own` is `other` after some calls from sites that the other never uses."""
    extra = next((n for n, key in enumerate(own) if key in others_sites), len(own))
    rest = list(zip(own[extra:], other, strict=False))
    return extra > 0 and bool(rest) and all(first == second for first, second in rest)


def _between(one: _Calls, other: _Calls) -> int | None:
    """Returns the sequence number of the first difference that they have not made up for."""
    first = max(one.group.first, other.group.first)
    pairs = list(zip(one.since(first), other.since(first), strict=False))
    ours = set(one.keys)
    theirs = set(other.keys)
    agreed = max((n for n, (a, b) in enumerate(pairs) if a == b), default=-1)
    for index, (a, b) in enumerate(pairs):
        seq = first + index
        if a == b or not (a in theirs or b in ours):
            continue
        sizes = one.size(seq), other.size(seq)
        clashes = one.site(seq).name == other.site(seq).name and None not in sizes
        if index > agreed or (clashes and sizes[0] != sizes[1]):
            return seq
        if _is_extra(one.since(seq), other.since(seq), theirs) and one.end > other.end:
            return seq
        if _is_extra(other.since(seq), one.since(seq), ours) and other.end > one.end:
            return seq
    return None


def _by_group(ranks: Iterable[RankSample]) -> Iterable[list[_Calls]]:
    alike: dict[CallHistory, list[int]] = defaultdict(list)
    by_identity: dict[int, list[int]] = {}  # in a large job, equal histories are one object
    for rank in ranks:
        if rank.history:
            if id(rank.history) not in by_identity:
                by_identity[id(rank.history)] = alike[rank.history]
            by_identity[id(rank.history)].append(rank.rank)
    numbers: dict[object, int] = {}
    groups: dict[object, list[_Calls]] = defaultdict(list)
    for history, members in alike.items():
        keys = [numbers.setdefault(_key(site), len(numbers)) for site in history.sites]
        for group in history.groups:
            if not group.foreign and all(0 <= call < len(keys) for call in group.calls):
                calls = _Calls(members, group, history.sites, [keys[c] for c in group.calls])
                groups[group.name, group.store, group.spans].append(calls)
    return groups.values()


def _key(site: CallSite) -> object:
    """A file's folder may differ between nodes."""
    return site.name, *((f.file.rpartition("/")[2], f.function, f.line) for f in site.frames)


def _describe(histories: list[_Calls], seq: int) -> FirstDifference:
    there = [each for each in histories if each.group.first <= seq < each.end]
    sides: dict[int, list[_Calls]] = defaultdict(list)
    for each in there:
        sides[each.since(seq)[0]].append(each)
    group = histories[0].group
    return FirstDifference(
        "default group" if group.default else f"group {group.name[:12]}",
        seq,
        tuple(
            Callers(spans_of(rank for each in side for rank in each.ranks), side[0].site(seq))
            for side in sides.values()
        ),
        undecided=len(members_of(group.spans)) - sum(len(each.ranks) for each in there),
        later=max(each.end for each in there) - seq - 1,
    )


def find(ranks: Iterable[RankSample]) -> FirstDifference | None:
    """If several groups are out of step, takes the one that has gone on the longest since."""
    found = []
    for histories in _by_group(ranks):
        usual, *others = sorted(histories, key=lambda each: -len(each.ranks))
        compared = others[: MAX_COMPARED // 2] + others[MAX_COMPARED // 2 :][-MAX_COMPARED // 2 :]
        numbers = [seq for other in compared if (seq := _between(usual, other)) is not None]
        if numbers:
            found.append(_describe(histories, min(numbers)))
    return max(found, key=lambda difference: difference.later, default=None)


def ranks_then(difference: FirstDifference, ranks: Iterable[RankSample]) -> list[RankSample]:
    """Puts each rank back at the call that it made there.

    On a GPU, autograd's own thread makes the calls of a backward pass, and they have no stack. A
    rank that made such a call stays where it is now.
    """
    by_number = {rank.rank: rank for rank in ranks}
    found = []
    for side in difference.sides:
        thread = Thread("", side.site.frames, training=True)
        for rank in filter(None, map(by_number.get, members_of(side.ranks))):
            then = RankSample(rank.rank, State.SLEEPING, steps=rank.steps, threads=(thread,))
            found.append(replace(then, phase=phases.phase(then)) if thread.frames else rank)
    return found
