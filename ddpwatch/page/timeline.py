"""Each rank's last collectives, side by side, and the point at which they diverge."""

from collections import defaultdict
from dataclasses import dataclass

from ddpwatch import text
from ddpwatch.diagnose.evidence import waits
from ddpwatch.model import Group, Op, RankSample, Tier, members_of
from ddpwatch.page.view import IncidentView, doing

MAX_GROUPS = 4
MAX_ROWS = 12
BEFORE = 5  # collectives before the mark
AFTER = 1


@dataclass(frozen=True, slots=True)
class Cell:
    kind: str  # done, pending, missing or unknown
    name: str
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Row:
    ranks: list[int]
    cells: list[Cell]
    now: str


@dataclass(frozen=True, slots=True)
class Timeline:
    title: str
    numbers: range
    mark: int | None
    mark_caption: str
    rows: list[Row]
    left_out: int  # ranks


@dataclass(frozen=True, slots=True)
class Timelines:
    shown: list[Timeline]
    left_out: int  # groups


OpsBySeq = dict[int, Op] | None  # a rank's collectives by number; None if they are not known


def _ops_by_seq(rank: RankSample, name: str) -> OpsBySeq:
    group = waits.group_of(rank, name)
    if rank.groups is None or (group and group.ops is None):
        return None
    return {op.seq: op for op in (group and group.ops) or () if not op.p2p}


def _mark(view: IncidentView, group: Group, records: list[dict[int, Op]]) -> tuple[int | None, str]:
    """Returns the collective to point at, and what to say of it."""
    unfinished = sorted({n for record in records for n, op in record.items() if not op.done})
    # Ranks may have queued more before the call that does not match.
    for number in unfinished if view.verdict.tier is Tier.DEADLOCK else ():
        names = {waits.op_name(record[number]) for record in records if number in record}
        if len(names) > 1 or view.sizes_differ(group, number):
            return number, "diverges here"
    lasts = {max(record, default=0) for record in records}
    if unfinished:
        diverged = min(lasts) < unfinished[0]
        return unfinished[0], "diverges here" if diverged else "unfinished"
    return (min(lasts) + 1, "diverges here") if len(lasts) > 1 else (None, "")


def _kind(record: OpsBySeq, number: int) -> tuple[str, str]:
    if record is not None and (op := record.get(number)):
        return "done" if op.done else "pending", waits.op_name(op)
    if record is None or number < max(record, default=0):
        return "unknown", "no record"
    return "missing", "not called"


def _cell(record: OpsBySeq, number: int, sized: bool) -> Cell:
    op = record.get(number) if record else None
    if op is None:
        return Cell(*_kind(record, number))
    age = text.duration(op.age_s)
    detail = f"{age} ago" if op.done else f"waiting {age}"
    return Cell(*_kind(record, number), text.count(op.numel or 0, "element") if sized else detail)


def _now(rank: RankSample) -> str:
    for group in rank.groups or ():
        for op in waits.pending(group):
            if op.p2p and rank.alive:
                return f"in {waits.op_name(op)}"
    return doing(rank)


def _table(view: IncidentView, group: Group) -> Timeline | None:
    members = members_of(group.spans)
    records = {n: _ops_by_seq(view.ranks[n], group.name) for n in members if n in view.ranks}
    known = [record for record in records.values() if record is not None]
    if not any(known):
        return None
    mark, caption = _mark(view, group, known)
    sized = mark is not None and view.sizes_differ(group, mark)
    last = max(max(record, default=0) for record in known)
    last = last if mark is None else min(last, mark + AFTER)
    first = min(min(record) for record in known if record)
    numbers = range(max(min(first, mark or first), (mark or last) - BEFORE), last + 1)
    alike = defaultdict(list)
    for rank, record in records.items():
        size = op.numel if sized and record and (op := record.get(mark or 0)) else None
        kinds = [_kind(record, number) for number in numbers]
        alike[(view.role(rank), _now(view.ranks[rank]), size, *kinds)].append(rank)
    cohorts = sorted(alike.values(), key=view.order)
    # The largest cohort shows what is normal, so it is never left out.
    common = max(cohorts, key=len)
    shown = cohorts[:MAX_ROWS]
    shown[-1] = shown[-1] if common in shown else common
    rows = []
    for ranks in shown:
        cells = [_cell(records[ranks[0]], number, sized and number == mark) for number in numbers]
        rows.append(Row(ranks, cells, _now(view.ranks[ranks[0]])))
    title = ", ".join(filter(None, [waits.group_label(group), group.backend, view.name(members)]))
    return Timeline(title, numbers, mark, caption, rows, len(records) - sum(map(len, shown)))


def tables(view: IncidentView) -> Timelines:
    """Groups with an unfinished operation first, and of those, the groups of the ranks at fault."""
    groups: dict[str, Group] = {}
    stalled = set()
    involved = set()
    for rank in view.ranks.values():
        for group in rank.groups or ():
            if group.ops:
                groups.setdefault(group.name, group)
            if waits.pending(group):
                stalled.add(group.name)
            if rank.rank in view.named:
                involved.add(group.name)
    order = list(groups.values())
    order.sort(key=lambda g: (g.name not in stalled, g.name not in involved, not g.default))
    shown = [table for group in order[:MAX_GROUPS] if (table := _table(view, group))]
    return Timelines(shown, len(order[MAX_GROUPS:]))
