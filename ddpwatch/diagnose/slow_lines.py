"""Finds the line at which a step has gained time, from stacks sampled before and after."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ddpwatch.diagnose import phases
from ddpwatch.model import Frame
from ddpwatch.model.trends import SlowLine

_WAITS_IN = ("/torch/distributed/", "/torch/autograd/", "/torch/nn/parallel/", "/torch/futures/")
MIN_Z = 2.0
MIN_SHARE = 0.25  # of the time gained
WAITS_ALIKE = 0.4  # ranks whose waiting differs by less, as a share of the time gained


class StackSample(NamedTuple):
    """The little of a stack that is kept."""

    rank: int
    frame: Frame  # the innermost of the user's own
    innermost: Frame
    loader: bool
    waiting: float  # by the probe's own count, the share of time since the last sample


def take(rank: int, frames: Sequence[Frame], waiting: float) -> StackSample:
    loader = False
    for frame in frames:
        if phases.is_users(frame.file):
            return StackSample(rank, frame, frames[0], loader, waiting)
        loader = loader or frame.file.endswith("/torch/utils/data/dataloader.py")
    return StackSample(rank, phases.users_frame(frames) or frames[0], frames[0], loader, waiting)


@lru_cache(maxsize=256)
def _may_wait_in(file: str) -> bool:
    return any(part in file for part in _WAITS_IN)


def _waiting(samples: Sequence[StackSample]) -> float:
    """The probe's count knows of a GPU's collectives, but is 0 where there is no recorder."""
    counted = sum(sample.waiting for sample in samples)
    return (counted or sum(_may_wait_in(s.innermost.file) for s in samples)) / len(samples)


def _place(sample: StackSample) -> tuple[str, int]:
    return sample.frame.file, sample.frame.line


def find(
    before: Sequence[StackSample], after: Sequence[StackSample], before_s: float, after_s: float
) -> SlowLine:
    """Only the ranks that wait least count, since the others lose their time to those."""
    by_rank: dict[int, list[StackSample]] = {}
    for sample in after:
        by_rank.setdefault(sample.rank, []).append(sample)
    waiting = {rank: _waiting(samples) for rank, samples in by_rank.items()}
    least, gained_s = min(waiting.values(), default=0.0), after_s - before_s
    ranks = sorted(r for r in waiting if waiting[r] <= least + WAITS_ALIKE * gained_s / after_s)
    old = Counter(_place(sample) for sample in before if sample.rank in ranks)
    new = Counter(_place(sample) for rank in ranks for sample in by_rank[rank])
    if not old or not new or gained_s <= 0:
        return SlowLine(None, 0.0, tuple(ranks), least)

    def added_s(place: tuple[str, int], z: float = 0.0) -> float:
        """Less `z` standard errors."""
        was, now = old[place] / old.total(), new[place] / new.total()
        error = math.sqrt(
            before_s**2 * max(was * (1 - was), 1 / old.total()) / old.total()
            + after_s**2 * now * (1 - now) / new.total()
        )
        return now * after_s - was * before_s - z * error

    place = max(new, key=lambda place: added_s(place, MIN_Z))
    if added_s(place, MIN_Z) <= 0 or added_s(place) < MIN_SHARE * gained_s:
        return SlowLine(None, 0.0, tuple(ranks), least)
    there = [s for rank in ranks for s in by_rank[rank] if _place(s) == place]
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
