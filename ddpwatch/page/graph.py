"""The picture of who waits for whom: a box for ranks that are alike, and arrows to the holdouts."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from ddpwatch import text
from ddpwatch.diagnose.evidence import waits
from ddpwatch.diagnose.evidence.waits import Wait
from ddpwatch.model import Tier
from ddpwatch.page.view import IncidentView, doing

MAX_COLUMNS = 3
MAX_ROWS = 4
WIDTH = 264
GAP = 92
ROW_GAP = 18
MARGIN = 24
LINE = 19
LANE = 12
LINE_CHARACTERS = 32  # that fit on a line of a box


@dataclass(slots=True, eq=False)
class Box:
    ranks: list[int]
    role: str
    column: int  # how many waits lie between it and the ranks at fault
    lines: list[str] = field(default_factory=list)
    x: int = 0
    y: int = 0


Edges = dict[tuple[Box, Box], bool]  # from waiter to holdout: whether the recorder proves it


@dataclass(frozen=True, slots=True)
class Arrow:
    path: str
    certain: bool
    label_at: tuple[int, int] | None
    caption: str


@dataclass(frozen=True, slots=True)
class Graph:
    boxes: list[Box]
    arrows: list[Arrow]
    width: int
    height: int
    box_width: int
    box_height: int
    notes: list[str]


def _own_call(view: IncidentView, rank: int, wait: Wait) -> str:
    """In a mismatch, one wait holds ranks that called different operations."""
    for group in view.ranks[rank].groups or ():
        for op in waits.pending(group)[:1]:
            if wait.collective == (waits.identity(group), op.seq):
                size = f" of {op.numel}" if view.sizes_differ(group, op.seq) else ""
                return waits.op_name(op) + size
    return wait.operation


def _columns(view: IncidentView, all_waits: list[Wait], calls: dict[int, str]) -> dict[int, int]:
    """Returns each rank's distance in waits from the ranks at fault.

    A cycle starts at its lowest rank.
    """
    verdict = view.verdict
    held = defaultdict(list)
    for wait in all_waits:
        for rank in wait.holdouts:
            held[rank].append(wait)
    waiters = {rank for wait in all_waits for rank in wait.waiters}
    start = set(verdict.culprits) or (held.keys() | view.named) - waiters
    if not start and view.named:
        first = min(view.named)
        start = {rank for rank in view.named if calls.get(rank) == calls.get(first)}
        start = {first} if start == view.named and held else start
    columns = dict.fromkeys(start, 0)
    level = start
    passed: set[int] = set()
    for distance in itertools.count(1):
        ahead = {id(w): w for rank in level for w in held.get(rank, ()) if id(w) not in passed}
        passed.update(ahead)
        level = {rank for wait in ahead.values() for rank in wait.waiters if rank not in columns}
        if not level:
            break
        columns.update(dict.fromkeys(level, min(distance, MAX_COLUMNS - 1)))
    rest = waiters | held.keys() | view.named | set(verdict.waiting)
    return dict.fromkeys(rest, 1 if start else 0) | columns


def _boxes(view: IncidentView, all_waits: list[Wait]) -> list[Box]:
    first = {rank: wait for wait in reversed(all_waits) for rank in wait.waiters}
    calls = {rank: _own_call(view, rank, wait) for rank, wait in first.items()}
    locations = {
        rank: f"{where.file.rpartition('/')[2]}:{where.line}"
        for rank in (*view.named, *view.verdict.waiting)
        if (where := view.where(rank))
    }

    def state(rank: int) -> str:
        if rank in calls:
            return f"in {calls[rank]}"
        return doing(view.ranks[rank]) if rank in view.ranks else "on another node"

    alike = defaultdict(list)
    for rank, column in sorted(_columns(view, all_waits, calls).items()):
        alike[column, view.role(rank), state(rank), locations.get(rank)].append(rank)
    boxes: list[Box] = []
    for column in range(MAX_COLUMNS):
        rows = sorted((r for key, r in alike.items() if key[0] == column), key=view.order)
        if len(rows) > MAX_ROWS:
            rows[MAX_ROWS - 1 :] = [[rank for row in rows[MAX_ROWS - 1 :] for rank in row]]
        for ranks in rows:
            roles = {view.role(rank) for rank in ranks}
            boxes.append(Box(ranks, roles.pop() if len(roles) == 1 else "other", column))
    for box in boxes:
        ranks = box.ranks
        names = (view.name(ranks), text.name_ranks(ranks), text.name_ranks(ranks, 2))
        lines = [
            next((n for n in names if len(n) <= LINE_CHARACTERS - 5), f"{len(ranks):,} ranks"),
            _one_of({state(rank) for rank in ranks}, "different calls"),
            _one_of({first[r].detail for r in ranks if r in first}, "different collectives"),
            _one_of({locations.get(rank, "") for rank in ranks}, "places"),
            view.on_hosts(ranks),
        ]
        box.lines = [text.shorten(text.printable(line), LINE_CHARACTERS) for line in lines if line]
    return boxes


def _one_of(values: set[str], plural: str) -> str:
    values.discard("")
    return f"{len(values):,} {plural}" if len(values) > 1 else next(iter(values), "")


def _edges(view: IncidentView, all_waits: list[Wait], boxes: list[Box]) -> Edges:
    box_of = {rank: box for box in boxes for rank in box.ranks}
    edges: Edges = {}
    for wait in all_waits:
        waiters = dict.fromkeys(box_of[rank] for rank in sorted(wait.waiters))
        holdouts = dict.fromkeys(box_of[rank] for rank in sorted(wait.holdouts) if rank in box_of)
        for pair in itertools.product(waiters, holdouts):
            edges[pair] = edges.get(pair, False) or wait.certain
        if view.verdict.tier is Tier.DEADLOCK:  # each side of a mismatch waits for the other
            called = {box_of[rank]: _own_call(view, rank, wait) for rank in sorted(wait.waiters)}
            for one, other in itertools.permutations(called, 2):
                if called[one] != called[other]:
                    edges[one, other] = True
    linked = {source for source, _ in edges}
    blamed = [box for box in boxes if box.column == 0 and box.role in ("culprit", "suspect")]
    for box in boxes:
        if box.role == "waiting" and box not in linked:
            edges.update({(box, target): False for target in blamed})
    return {pair: certain for pair, certain in edges.items() if pair[0] is not pair[1]}


def draw(view: IncidentView) -> Graph | None:
    all_waits = waits.find(view.ranks)
    if not all_waits and not view.verdict.waiting:
        return None
    boxes = _boxes(view, all_waits)
    edges = _edges(view, all_waits, boxes)
    used = sorted({box.column for box in boxes}, reverse=True)
    columns = [[box for box in boxes if box.column == column] for column in used]
    height = 22 + LINE * max(len(box.lines) for box in boxes)
    rows = max(map(len, columns))
    for index, column in enumerate(columns):
        for row, box in enumerate(column):
            box.x = MARGIN + index * (WIDTH + GAP)
            box.y = 12 + (2 * row + rows - len(column)) * (height + ROW_GAP) // 2
    bottom = rows * (height + ROW_GAP)
    arrows = []
    for (source, target), certain in edges.items():
        apart = 11 if (target, source) in edges else 0
        shift = apart if source.x > target.x else -apart
        y1, y2 = (box.y + height // 2 + shift for box in (source, target))
        label_at = None
        if abs(source.x - target.x) == WIDTH + GAP:
            forward = source.x < target.x
            x1, x2 = (source.x + WIDTH, target.x) if forward else (source.x, target.x + WIDTH)
            middle = (x1 + x2) // 2
            last = x2 + (-12 if forward else 12)
            path = f"M{x1} {y1}C{middle} {y1} {middle} {y2} {last} {y2}H{x2}"
            label_at = (middle, y1 + (-7 if forward else 16)) if y1 == y2 else None
        else:  # round the boxes, in a lane of its own
            bottom += LANE
            path = f"M{source.x + WIDTH} {y1 + 22}h14V{bottom}H{target.x - 20}V{y2 + 22}h20"
        caption = f"{view.name(source.ranks)} → {view.name(target.ranks)}"
        arrows.append(Arrow(path, certain, label_at, caption))
    width = 2 * MARGIN + len(columns) * (WIDTH + GAP) - GAP
    notes = _notes(view, all_waits, boxes, edges)
    return Graph(boxes, arrows, width, bottom + 6, WIDTH, height, notes)


def _notes(view: IncidentView, all_waits: list[Wait], boxes: list[Box], edges: Edges) -> list[str]:
    notes = []
    if not all(edges.values()):
        notes.append("A dashed arrow is inferred: the Flight Recorder does not show that wait.")
    if absent := {rank for wait in all_waits for rank in wait.absent}:
        notes.append(f"Not seen from this node: {view.name(absent)}.")
    elif all_waits and not edges and not any(wait.holdouts for wait in all_waits):
        notes.append("Every member has joined; none is missing.")
    if free := view.ranks.keys() - {rank for box in boxes for rank in box.ranks}:
        notes.append(f"Neither waiting nor waited for: {view.name(free)}.")
    return notes
