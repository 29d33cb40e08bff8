"""Principle 2: a group counts only if all members report the same name, members and store."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from ddpwatch.diagnose.evidence import waits
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.hangs.findings import Finding
from ddpwatch.model import Group, RankSample, Spans, members_of

# As new_group and split_group make them: a count or a hash, perhaps with more after a colon.
_TORCHS_NAME = re.compile(r"(\d+|[0-9a-f]{40})(:|$)")


def admit(ranks: Ranks) -> Ranks:
    """Renumbers each group's members as this job's ranks, or else marks the group as foreign."""
    size = len(ranks)
    if any(r.world and (r.world.rank != r.rank or r.world.size < size) for r in ranks.values()):
        ranks = _renumbered(ranks)
    held = Counter(
        identity
        for rank in ranks.values()
        for identity in {waits.identity(g) for g in rank.groups or () if _is_custom(g, rank)}
    )

    def agreed(rank: RankSample) -> RankSample:
        foreign = {
            g.name
            for g in rank.groups or ()
            if g.foreign
            or (_is_custom(g, rank) and held[waits.identity(g)] < len(members_of(g.spans)))
        }
        call = rank.call
        if call and (call.group in foreign or _joins_another_world(rank, size)):
            rank = replace(rank, call=replace(call, foreign=True))
        if not foreign:
            return rank
        groups = tuple(replace(g, foreign=g.name in foreign) for g in rank.groups or ())
        return replace(rank, groups=groups)

    return {number: agreed(rank) for number, rank in ranks.items()}


def _is_custom(group: Group, rank: RankSample) -> bool:
    """Says whether the group was made without new_group, and so may have members from outside."""
    elsewhere = rank.world is not None and group.store != rank.world.store
    return elsewhere or not (group.default or _TORCHS_NAME.match(group.name))


def _joins_another_world(rank: RankSample, size: int) -> bool:
    """Says whether the rank is joining a separate world, whose members are not known yet."""
    call = rank.call
    if call is None or call.name != "init_process_group":
        return False
    return call.rank not in (None, rank.rank) or 0 < len(members_of(call.spans)) < size


def _renumbered(ranks: Ranks) -> Ranks:
    claims: dict[tuple[str, int], list[RankSample]] = defaultdict(list)
    for rank in ranks.values():
        if rank.world:
            claims[rank.world.store, rank.world.rank].append(rank)

    def renumber(rank: RankSample) -> RankSample:
        world = rank.world

        def to_job_rank(member: int) -> int | None:
            found = claims.get((world.store, member), []) if world else []
            # Each node may have a world of its own, at the same port.
            found = found if len(found) == 1 else [r for r in found if r.node == rank.node]
            return found[0].rank if len(found) == 1 else None

        return _with_members(rank, to_job_rank) if world else rank

    return {number: renumber(rank) for number, rank in ranks.items()}


def _with_members(rank: RankSample, to_job_rank: Callable[[int], int | None]) -> RankSample:
    def spans(theirs: Spans) -> Spans | None:
        members = [
            number for member in members_of(theirs) if (number := to_job_rank(member)) is not None
        ]
        whole = len(members) == len(members_of(theirs))
        return tuple((number, number + 1, 1) for number in members) if whole else None

    def group(own: Group) -> Group:
        members = spans(own.spans)
        if members is None:
            return replace(own, foreign=True)
        ops = own.ops and tuple(
            op if op.peer is None else replace(op, peer=to_job_rank(op.peer)) for op in own.ops
        )
        return replace(own, spans=members, ops=ops)

    call = rank.call
    if call and call.name != "init_process_group":
        members = spans(call.spans)
        call = replace(call, foreign=True) if members is None else replace(call, spans=members)
    return replace(rank, call=call, groups=rank.groups and tuple(map(group, rank.groups)))


def objection(finding: Finding, _ranks: Ranks) -> str | None:
    outside = None if finding.mismatch else next((w for w in finding.waits if w.outside), None)
    if outside is None:
        return None
    return f"a process outside the job may join rank {min(outside.waiters)}'s {outside.operation}"
