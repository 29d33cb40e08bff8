"""Finds steady growth toward a limit.

A cache that will level off looks like a leak until it does. So growth is projected no further
ahead than it has been seen to last, and less far while that is under a minute.
"""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

MIN_SPAN_S = 15.0
FULL_TRUST_S = 60.0
HORIZON_S = 86400.0
PARTS = 5
MIN_RISE = 0.3  # from one part to the next, as a share of the mean rise
MIN_LAST_RISE = 0.6
PERIOD_S = 12.0
FAST_PERIOD_S = 2.5
FAST_WITHIN_S = 600.0
DETAIL = 16  # readings are merged while they span less than their age over this


class _Range(NamedTuple):
    at: float  # of the first of the merged readings
    low: int
    high: int


@dataclass(frozen=True, slots=True)
class SteadyGrowth:
    span_s: float
    grown: int  # bytes
    rate: float  # bytes a second
    left_s: float


class UsageHistory:
    """The bytes in use under one limit. Weeks of readings take a few hundred records."""

    def __init__(self) -> None:
        self._ranges: list[_Range] = []
        self._lowest = self._added = 0
        self.period_s = FAST_PERIOD_S  # until the next reading; short while the room goes quickly

    def add(self, at: float, used: int, free: int) -> SteadyGrowth | None:
        """Takes a reading. Returns the longest steady growth that will soon reach the limit."""
        self._lowest = min(self._lowest, used) if self._ranges else used
        if self._ranges:
            old = self._ranges[-3:][0]
            fast = (used - old.low) * FAST_WITHIN_S > free * (at - old.at)
            self.period_s = FAST_PERIOD_S if fast else PERIOD_S
        self._ranges.append(_Range(at, used, used))
        self._added += 1
        if self._added % 64 == 0:
            self._merge(at)
        if used - self._lowest < free / 2:
            return None
        first = 0
        while len(self._ranges) - first >= PARTS:
            span_s = at - self._ranges[first].at
            if span_s < MIN_SPAN_S:
                break
            if found := self._growth(first, at, used, free):
                return found
            first = bisect_left(self._ranges, (at - 0.75 * span_s,))
        return None

    def _merge(self, now: float) -> None:
        merged = self._ranges[:1]
        for this, following in pairwise(self._ranges[1:]):
            last = merged[-1]
            if (following.at - last.at) * DETAIL < now - following.at:
                merged[-1] = _Range(last.at, min(last.low, this.low), max(last.high, this.high))
            else:
                merged.append(this)
        self._ranges = [*merged, self._ranges[-1]]

    def _growth(self, first: int, now: float, used: int, free: int) -> SteadyGrowth | None:
        ranges = self._ranges
        began = self._ranges[first].at
        span_s = now - began
        if used - ranges[first].low < free / 2:
            return None
        edges = [bisect_left(ranges, (began + span_s * n / PARTS,)) for n in range(PARTS)]
        parts = [ranges[a:b] for a, b in pairwise([*edges, len(ranges)])]
        if not all(parts):
            return None
        # The lowest reading of each part ignores the teeth of a saw, and other brief use.
        lows = [min(each.low for each in part) for part in parts]
        highs = [max(each.high for each in part) for part in parts]
        rates = [
            (high - low) / (later[0].at - part[0].at)
            for (low, high), (part, later) in zip(pairwise(lows), pairwise(parts), strict=True)
        ]
        rate = (lows[-1] - lows[0]) / (parts[-1][0].at - began)
        latest = (highs[-1] - highs[-2]) / (now - parts[-2][-1].at)
        if rate <= 0 or min(rates) < MIN_RISE * rate:
            return None
        if min(rates[-1], latest) < MIN_LAST_RISE * rate:
            return None
        # Use that has been this high before, and came down, will probably do so again.
        peak = max((each.high for each in ranges[:first]), default=0)
        if span_s < 0.6 * (now - ranges[0].at) and used < peak + (used + free - peak) / 10:
            return None
        trusted_s = min(HORIZON_S, span_s * min(1.0, span_s / FULL_TRUST_S))
        if free > min(rate, rates[-1], latest) * trusted_s:
            return None
        rate = max(rate, rates[-1])
        return SteadyGrowth(span_s, used - lows[0], rate, free / rate)
