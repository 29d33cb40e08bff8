"""Finds the line at which a step has gained time, from stacks sampled before and after."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

from ddpwatch.diagnose.evidence import phases
from ddpwatch.model import Frame
from ddpwatch.model.trends import SlowLine

_WAITS_IN = ("/torch/distributed/", "/torch/autograd/", "/torch/nn/parallel/", "/torch/futures/")
MIN_Z = 2.0
MIN_SHARE = 0.25  # of the time gained
WAITS_ALIKE = 0.4  # ranks whose waiting differs by less, as a share of the time gained
PARTS = 5
MIN_LOCKED_STEP_S = 0.22

Place = tuple[str, int]


class StackSample(NamedTuple):
    """The little of a stack that is kept."""

    rank: int
    frame: Frame  # the innermost of the user's own
    innermost: Frame
    loader: bool
    waiting: float  # by the probe's own count, the share of time since the last sample
    age_s: float  # since the last step


def take(rank: int, frames: Sequence[Frame], waiting: float, age_s: float) -> StackSample:
    loader = False
    for frame in frames:
        if phases.is_users_line(frame):
            return StackSample(rank, frame, frames[0], loader, waiting, age_s)
        loader = loader or frame.file.endswith("/torch/utils/data/dataloader.py")
    frame = phases.users_frame(frames) or frames[0]
    return StackSample(rank, frame, frames[0], loader, waiting, age_s)


@lru_cache(maxsize=256)
def _may_wait_in(file: str) -> bool:
    return any(part in file for part in _WAITS_IN)


def _waiting(samples: Sequence[StackSample]) -> float:
    """The probe's count knows of a GPU's collectives, but is 0 where there is no recorder."""
    counted = sum(sample.waiting for sample in samples)
    return (counted or sum(_may_wait_in(s.innermost.file) for s in samples)) / len(samples)


def _place(sample: StackSample) -> Place:
    return sample.frame.file, sample.frame.line


def _shares(samples: Sequence[StackSample], step_s: float) -> tuple[Counter[Place], bool]:
    """Returns each line's part of the samples, and whether these cover the whole step.

    If even steps keep time with the heartbeat, most samples fall in one part of the step. So
    each part gets the same weight.
    """
    parts: defaultdict[int, list[Place]] = defaultdict(list)
    even = step_s > MIN_LOCKED_STEP_S and fmean(s.age_s < 1.05 * step_s for s in samples) > 0.95
    for sample in samples:
        parts[min(PARTS - 1, int(sample.age_s / step_s * PARTS)) * even].append(_place(sample))
    shares: Counter[Place] = Counter()
    for places in parts.values():
        shares.update({p: n * len(samples) // len(places) for p, n in Counter(places).items()})
    return shares, not even or sum(len(places) > 1 for places in parts.values()) == PARTS


def find(
    before: Sequence[StackSample],
    after: Sequence[StackSample],
    before_s: float,
    after_s: float,
    *,
    patient: bool,
) -> SlowLine:
    """Only the ranks that wait least count, since the others lose their time to those.

    With `patient`, a line is named only if the samples cover the whole step.
    """
    by_rank: dict[int, list[StackSample]] = {}
    for sample in after:
        by_rank.setdefault(sample.rank, []).append(sample)
    waiting = {rank: _waiting(samples) for rank, samples in by_rank.items()}
    least = min(waiting.values(), default=0.0)
    gained_s = after_s - before_s
    ranks = sorted(r for r in waiting if waiting[r] <= least + WAITS_ALIKE * gained_s / after_s)
    unknown = SlowLine(None, 0.0, tuple(ranks), least)
    before, after = ([s for s in part if s.rank in ranks] for part in (before, after))
    if not before or not after or gained_s <= 0:
        return unknown
    old, _ = _shares(before, before_s)
    new, covered = _shares(after, after_s)
    if patient and not covered:
        return unknown

    def added_s(place: Place, z: float = 0.0) -> float:
        """Less `z` standard errors."""
        was = old[place] / old.total()
        now = new[place] / new.total()
        error = math.sqrt(
            before_s**2 * max(was * (1 - was), 1 / len(before)) / len(before)
            + after_s**2 * now * (1 - now) / len(after)
        )
        return now * after_s - was * before_s - z * error

    place = max(new, key=lambda place: added_s(place, MIN_Z))
    if added_s(place, MIN_Z) <= 0 or added_s(place) < MIN_SHARE * gained_s:
        return unknown
    there = [s for s in after if _place(s) == place]
    inside, count = Counter(
        s.innermost.function if s.innermost != s.frame else None for s in there
    ).most_common(1)[0]

    def also_there(rank: int) -> bool:
        share = sum(_place(sample) == place for sample in by_rank[rank]) / len(by_rank[rank])
        return share * after_s - old[place] / old.total() * before_s > added_s(place) / 3

    return SlowLine(
        Frame(*place, there[0].frame.function),
        added_s(place) / gained_s,
        tuple(sorted(rank for rank in by_rank if also_there(rank))),
        least,
        inside if count * 2 > len(there) else None,
        loader=sum(sample.loader for sample in there) * 2 > len(there),
    )
