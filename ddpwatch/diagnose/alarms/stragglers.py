"""Finds the rank that keeps the others waiting: it is the one that waits least.

Time is cut into blocks, each of a few seconds and at least one step, so that a long pause is a
single block. A rank is named only if its lead is large, is beyond sampling noise, and shows in
block after block.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from ddpwatch.diagnose.gpu_health import name_throttle
from ddpwatch.model import Event, EventName, GpuSample, RankSample

BLOCK_S = 2.5
WINDOWS = (12, 15, 18, 40)  # in blocks: short ones are quick, and the long one sees a smaller lead
MIN_LOST_SHARE = 0.15  # a rank that is 1.2 times slower costs the others 0.17
MIN_SAMPLES = 60
MIN_Z = 4.3  # the lead in standard errors, over samples
MIN_T = 4.5  # the same, over blocks
MAX_NAMED = 4  # at a time: a slow node is several slow ranks


@dataclass(frozen=True, slots=True)
class _Counts:
    samples: int
    waits: int
    loads: int
    steps: int
    collectives: int

    def __sub__(self, other: "_Counts") -> "_Counts":
        return _Counts(
            self.samples - other.samples,
            self.waits - other.waits,
            self.loads - other.loads,
            self.steps - other.steps,
            self.collectives - other.collectives,
        )

    @property
    def waiting(self) -> float:
        return self.waits / self.samples


@dataclass(frozen=True, slots=True)
class _BlockEnd:
    at: float
    ranks: dict[int, _Counts]
    samples: int
    waits: int


class Stragglers:
    """Names each straggler once per episode. Only one thread may call `update`."""

    def __init__(self) -> None:
        self._block_ends: deque[_BlockEnd] = deque(maxlen=WINDOWS[-1] + 1)
        self._named: set[int] = set()

    def update(
        self, now: float, ranks: Sequence[RankSample], gpus: Sequence[GpuSample]
    ) -> list[Event]:
        if not self._close_block(now, ranks):
            return []
        ends = list(self._block_ends)
        events = list[Event]()
        slow = set[int]()
        for blocks in (size for size in WINDOWS if size < len(ends)):
            window = ends[-blocks - 1 :]
            counts = _participants(window[0], window[-1])
            for rank, usual in _usual_waiting(counts).items():
                share = usual - counts[rank].waiting
                if share >= MIN_LOST_SHARE / 2:
                    slow.add(rank)
                if (
                    share >= MIN_LOST_SHARE
                    and rank not in self._named
                    and len(events) < MAX_NAMED
                    and _beyond_noise(counts[rank], usual, len(counts))
                    and _steady(rank, window)
                ):
                    self._named.add(rank)
                    own = next(sample for sample in ranks if sample.rank == rank)
                    why = _why(own, share, counts, gpus)
                    events.append(_event(rank, share, now - window[0].at, why))
        if len(ends) > WINDOWS[-1]:
            self._named &= slow  # an episode ends when no window shows it any more
        return events

    def _close_block(self, now: float, ranks: Sequence[RankSample]) -> bool:
        if len(ranks) < 2 or (self._block_ends and now - self._block_ends[-1].at < BLOCK_S):
            return False
        counts = {
            r.rank: _Counts(
                r.samples, r.wait_samples, r.loader_samples, r.steps or 0, r.collectives or 0
            )
            for r in ranks
            if r.alive and r.samples
        }
        last = self._block_ends[-1].ranks if self._block_ends else {}
        if last.keys() != counts.keys() or any(counts[r].samples < last[r].samples for r in last):
            self._block_ends.clear()
        else:
            moved = sum(
                own.steps != last[r].steps if own.steps else own.collectives != last[r].collectives
                for r, own in counts.items()
            )
            if moved * 2 <= len(counts):
                return False
        samples = sum(c.samples for c in counts.values())
        waits = sum(c.waits for c in counts.values())
        self._block_ends.append(_BlockEnd(now, counts, samples, waits))
        return True


def _participants(first: _BlockEnd, last: _BlockEnd) -> dict[int, _Counts]:
    """A rank without collectives never waits, and nobody waits for it."""
    counts = {rank: last.ranks[rank] - first.ranks[rank] for rank in last.ranks}
    return {r: c for r, c in counts.items() if c.samples >= MIN_SAMPLES and c.collectives}


def _usual_waiting(counts: dict[int, _Counts]) -> dict[int, float]:
    """Gives each rank that waits less than most the median of the others.

    Not their mean, by which one idle rank would make all the rest look slow.
    """
    order = sorted(counts, key=lambda rank: counts[rank].waiting)
    middle = len(order) // 2
    return dict.fromkeys(order[:middle], counts[order[middle]].waiting) if order else {}


def _beyond_noise(own: _Counts, usual: float, ranks: int) -> bool:
    """Two proportions, on the arcsine scale, where the variance does not depend on them."""
    gap = 2 * (math.asin(math.sqrt(min(1.0, usual))) - math.asin(math.sqrt(own.waiting)))
    error = math.sqrt((1 + min(1.0, 1.5 / (ranks - 1))) / own.samples)
    # Each further rank is another chance of a fluke.
    return gap / error >= math.sqrt(MIN_Z**2 + 2 * math.log(ranks))


def _steady(rank: int, window: Sequence[_BlockEnd]) -> bool:
    """Makes a t-test over blocks: samples within one step or one pause are not independent."""
    leads = []
    for before, after in pairwise(window):
        own = after.ranks[rank] - before.ranks[rank]
        samples = after.samples - before.samples - own.samples
        if own.samples and samples:
            leads.append((after.waits - before.waits - own.waits) / samples - own.waiting)
    if len(leads) < WINDOWS[0] or median(leads) < MIN_LOST_SHARE * 0.8:
        return False
    mean = fmean(leads)
    error = math.sqrt(fmean((lead - mean) ** 2 for lead in leads) / (len(leads) - 1))
    steps = window[-1].ranks[rank].steps - window[0].ranks[rank].steps
    # With few steps per block, random step times don't average out, so the threshold rises.
    return mean >= error * MIN_T * (1 + len(leads) / max(steps, len(leads)))


def _why(
    own: RankSample, share: float, counts: dict[int, _Counts], gpus: Sequence[GpuSample]
) -> tuple[str, str] | None:
    """Returns a reason for machines, and one for people."""
    loading = {rank: c.loads / c.samples for rank, c in counts.items()}
    mine = loading.pop(own.rank)
    if mine - median(loading.values()) >= share / 2:
        return "data loading", f"it spends {mine:.0%} of its time in data loading"
    for gpu in gpus:
        if gpu.throttled and gpu.is_one_of(own.gpu_uuids):
            return "throttling", f"its GPU is throttling ({name_throttle(gpu)})"
    return None


def _event(rank: int, share: float, span_s: float, why: tuple[str, str] | None) -> Event:
    message = (
        f"rank {rank} is a straggler: the others lost {share:.0%} of the last {span_s:.0f} s "
        "waiting for it"
    )
    fields = {"rank": rank, "lost_share": round(share, 2), "reason": why[0] if why else None}
    return Event(EventName.STRAGGLER_DETECTED, f"{message}; {why[1]}" if why else message, fields)
