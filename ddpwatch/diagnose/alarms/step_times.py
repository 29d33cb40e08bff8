"""Follows the time of a step, and finds when it has become lastingly longer.

Samples of the step counter cut time into intervals of whole steps, and a few intervals make a
block. A block's time is that of its median interval, which leaves out evaluations and checkpoints.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median, median_high

from ddpwatch.diagnose.alarms.slow_lines import StackSample

BLOCK_S = 4.0
BLOCK_INTERVALS = 3
MIN_BLOCKS = 4
MAX_BLOCKS = 64
MAX_SAMPLES = 16  # of each rank in an interval
MAX_BURST = 16  # steps
SLOWER = 1.3  # than usual, to begin a slow run
STILL_SLOWER = 1.15  # to go on with one
LASTING_S = 40.0
MAX_LASTING_S = 600.0
LASTING_SHARE = 0.1  # of the time so far
MIN_Z = 4.1  # 12 intervals that are all slower than 12 others give 4.16
MIN_CREEP_Z = 3.0


@dataclass(slots=True)
class Interval:
    """From the end of one step to the end of a later one."""

    last_step: int
    steps: int
    step_s: float
    all_steps: int  # of all the node's ranks
    samples: list[list[StackSample]]
    single_s: float  # of its last step alone


@dataclass(frozen=True, slots=True)
class _StepBlock:
    intervals: list[Interval]
    step_s: float
    span_s: float


def step_time(intervals: Iterable[Interval]) -> float:
    return median(interval.step_s for interval in intervals)


def _ordinary(blocks: Iterable[_StepBlock]) -> list[Interval]:
    return [i for block in blocks for i in block.intervals if i.step_s < 2 * block.step_s]


def _slower_z(before: Iterable[_StepBlock], after: Iterable[_StepBlock]) -> float:
    """Mann and Whitney's rank test, in standard errors."""
    old, new = (sorted(i.step_s for b in part for i in b.intervals) for part in (before, after))
    pairs = len(old) * len(new)
    slower = sum(bisect_left(old, step_s) for step_s in new)
    return (slower - pairs / 2) / math.sqrt(pairs * (len(old) + len(new) + 1) / 12)


@dataclass(frozen=True, slots=True)
class SlowRun:
    """Ordinary intervals from before the steps became slow, and since."""

    before: list[Interval]
    after: list[Interval]
    step: int
    creeping: bool
    beyond_noise: bool

    @property
    def on_all_ranks(self) -> bool:
        """Returns False if other ranks take more steps for each of this one's than they did."""
        old, new = (
            sum(i.all_steps for i in part) / sum(i.steps for i in part)
            for part in (self.before, self.after)
        )
        return new < old * 1.1

    @property
    def has_breaks(self) -> bool:
        """Says whether most steps are as quick as before, as with frequent evaluation."""
        old, new = (median(i.single_s for i in part) for part in (self.before, self.after))
        # A CPU that runs ahead of its GPU takes most steps at once, and then waits.
        return old > step_time(self.before) / 2 and new < STILL_SLOWER * old


class _LoaderBursts:
    """A DataLoader that can't keep up gives a batch from each worker, and then none for a while.

    That wait is no break. It shares an interval with the quick steps since the last one.
    """

    def __init__(self) -> None:
        self._steps = self._until_step = self._lead = 0

    def includes(self, steps: int, *, loading: bool) -> bool:
        waited = False
        if steps != self._steps:
            waited = self._lead > 0
            self._steps = steps
            self._lead = 0
            if waited:
                self._until_step = steps + MAX_BURST
        self._lead += 1 if loading else -1
        return not waited and steps < self._until_step


class StepTimes:
    """For one training loop of one rank. Its memory is bounded, and covers all of its time."""

    def __init__(self) -> None:
        self._last: tuple[int, float, int] | None = None
        self._samples: list[list[StackSample]] = []
        self._sampled = 0
        self._bursts = _LoaderBursts()
        self._open: list[Interval] = []
        self._open_s = self._usual_s = self._usual_span_s = 0.0
        self._usual: list[_StepBlock] = []  # every `_stride`th block that was not slow
        self._stride = 1
        self._count = 0
        self._previous: list[_StepBlock] = []  # the one before the slow run
        self._slow: list[_StepBlock] = []
        self.slow_s = 0.0  # for how long the present slow run has lasted

    def skip(self) -> None:
        """Leaves out the time since the last step."""
        self._last = None

    def add(
        self, steps: int, at: float, single_s: float, all_steps: int, stacks: list[StackSample]
    ) -> bool:
        """Takes a sample, whose last step ended `at` and took `single_s`. True if a block ended."""
        last = self._last
        loading = any(stack.loader for stack in stacks)
        in_burst = self._bursts.includes(steps, loading=loading)
        if last is None or (steps > last[0] and at > last[1] and not in_burst):
            if last:
                taken = steps - last[0]
                span_s = at - last[1]
                by_all = all_steps - last[2]
                self._open.append(
                    Interval(steps, taken, span_s / taken, by_all, self._samples, single_s)
                )
                self._open_s += span_s
            self._last = (steps, at, all_steps)
            self._samples = []
            self._sampled = 0
        self._sampled += 1
        if self._sampled <= MAX_SAMPLES:
            self._samples.append(stacks)
        else:  # Knuth's multiplicative hash picks for a reservoir that covers the whole step
            slot = self._sampled * (self._sampled * 2654435761 % 2**32) >> 32
            if slot < MAX_SAMPLES:
                self._samples[slot] = stacks
        if self._open_s < BLOCK_S or len(self._open) < BLOCK_INTERVALS:
            return False
        times = sorted([interval.step_s for interval in self._open])
        self._close(_StepBlock(self._open, times[(len(times) - 1) // 2], self._open_s))
        self._open = []
        self._open_s = 0.0
        return True

    def _close(self, block: _StepBlock) -> None:
        limit_s = self._usual_s * (STILL_SLOWER if self._slow else SLOWER)
        if len(self._usual) >= MIN_BLOCKS and block.step_s > limit_s:
            self._slow.append(block)
            self.slow_s += block.span_s
            if len(self._slow) > 4 * MAX_BLOCKS:
                del self._slow[MAX_BLOCKS]  # the first ones date the run
            return
        for each in (*self._slow, block):
            self._keep(each)
        self._previous = [block]
        self.forget_slow_run()

    def _keep(self, block: _StepBlock) -> None:
        self._usual_span_s += block.span_s
        if self._count % self._stride == 0:
            if len(self._usual) == MAX_BLOCKS:
                self._usual = self._usual[::2]
                self._stride = self._stride * 2
            self._usual.append(block)
            self._usual_s = median_high([each.step_s for each in self._usual])
        self._count += 1

    def forget_slow_run(self) -> None:
        self._slow = []
        self.slow_s = 0.0

    @property
    def lasting_s(self) -> float:
        """Returns how long a slow run must be.

        A job that has run for long has earned more patience.
        """
        return min(MAX_LASTING_S, max(LASTING_S, LASTING_SHARE * self._usual_span_s))

    def slow_run(self) -> SlowRun | None:
        """Returns the present one, if it has lasted."""
        if len(self._slow) < MIN_BLOCKS or self.slow_s < self.lasting_s:
            return None
        # Steps that creep have raised the usual time, so the first blocks say what it was.
        early = self._usual[: max(MIN_BLOCKS - 1, len(self._usual) // 8)]
        crept = step_time(_ordinary(early)) * 1.05 < self._usual_s
        crept = crept and _slower_z(early, self._usual[len(early) :]) > MIN_CREEP_Z
        real = _slower_z(self._usual, self._slow) > MIN_Z
        usual = [block for block in self._usual if block.step_s <= SLOWER * self._usual_s]
        before = _ordinary(early if crept else usual)
        after = _ordinary(self._slow)
        before_s = step_time(before)
        first_s = step_time(_ordinary(self._slow[:3]))
        blocks = [*self._usual, *(b for b in self._previous if b is not self._usual[-1])]
        while len(blocks) > 1 and blocks[-1].step_s > math.sqrt(before_s * first_s):
            blocks.pop()
        level_before = median(block.step_s for block in blocks[-3:]) < 1.1 * before_s
        if level_before and first_s > 0.8 * step_time(_ordinary(self._slow[-3:])):
            rest = [*self._usual[len(blocks) :], *self._previous, *self._slow[:3]]
            near = {i.last_step: i for block in (blocks[-1], *rest) for i in block.intervals}
            step = _first_slow_step([near[n] for n in sorted(near)], before_s, first_s)
            return SlowRun(before, after, step, creeping=False, beyond_noise=real)
        while len(blocks) > 1 and blocks[-1].step_s > 1.05 * before_s:
            blocks.pop()
        step = blocks[-1].intervals[-1].last_step
        return SlowRun(before, after, step, creeping=True, beyond_noise=real)


def _first_slow_step(intervals: Sequence[Interval], before_s: float, after_s: float) -> int:
    """Counted from 0. It splits the intervals so that the fewest are on the wrong side."""
    middle_s = (before_s + after_s) / 2
    slow = [interval.step_s > middle_s for interval in intervals]
    split = min(range(1, len(slow)), key=lambda n: sum(slow[:n]) + slow[n:].count(False))
    # The two intervals at the split may each hold steps of both kinds.
    slow_steps = sum(
        i.steps * min(1.0, max(0.0, (i.step_s - before_s) / max(after_s - before_s, 1e-9)))
        for i in intervals[split - 1 : split + 1]
    )
    return intervals[split].last_step - round(slow_steps)
