"""Turns counters into ages: how long since each rank made progress, and how long is usual."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ddpwatch.diagnose import phases, work
from ddpwatch.model import RankSample


@dataclass(slots=True)
class _RankProgress:
    last: RankSample
    progress_at: float
    quiet_since: float
    phase_since: float
    stepped_at: float | None = None
    step_at: float | None = None
    worked_at: float | None = None
    under_way: bool = False
    was_idle: bool = False
    gaps: deque[float] = field(default_factory=lambda: deque(maxlen=64))
    step_s: float | None = None
    longest_step_s: float | None = None


class RankHistory:
    """Fills in each sample's phase and ages. The loop's thread calls `update` on every sampling."""

    def __init__(self) -> None:
        self._records: dict[int | None, _RankProgress] = {}

    def update(self, now: float, ranks: Sequence[RankSample]) -> tuple[RankSample, ...]:
        self._records = {
            r.pid: self._records.get(r.pid) or _RankProgress(r, now, now, now) for r in ranks
        }
        return tuple(self._update(now, rank, self._records[rank.pid]) for rank in ranks)

    def start_afresh(self, now: float) -> None:
        """The job is idle. The time until its next progress is no stall so far, and no step."""
        for record in self._records.values():
            record.progress_at = record.quiet_since = record.phase_since = now
            record.step_at = record.worked_at = None
            record.under_way, record.was_idle = False, True

    def _update(self, now: float, rank: RankSample, record: _RankProgress) -> RankSample:
        rank = replace(rank, phase=phases.phase(rank))
        last, record.last = record.last, rank
        steps = (rank.steps or 0) - (last.steps or 0)
        stepped = steps > 0 or rank.heartbeats != last.heartbeats
        advanced = stepped or (rank.collectives or 0) != (last.collectives or 0)
        if rank.phase is not last.phase:
            record.phase_since = now
        if steps > 0:
            if record.step_at is not None:
                record.step_s = (now - record.step_at) / steps
                record.longest_step_s = max(record.longest_step_s or 0, now - record.step_at)
            record.step_at = now
        if stepped:
            record.stepped_at = now
        if advanced and record.under_way:
            record.gaps.append(now - record.progress_at)
        # Before training starts, imports are the only progress there is.
        record.was_idle = record.was_idle and not stepped
        starting = record.was_idle or not (rank.steps or rank.heartbeats)
        if advanced or (starting and rank.modules > last.modules):
            record.progress_at = now
            record.under_way = record.under_way or advanced
            # A background thread's collectives don't excuse a training thread that stands still.
            if stepped or not work.stands_still(rank):
                record.quiet_since, record.worked_at = now, None
        if rank.activity is None:
            record.quiet_since, record.worked_at = now, None
        elif work.doing(rank):
            record.quiet_since = record.worked_at = now

        def age(moment: float | None) -> float | None:
            return None if moment is None else round(now - moment, 3)

        return replace(
            rank,
            idle_s=round(now - record.progress_at, 3),
            stepped_s=age(record.stepped_at),
            worked_s=age(record.worked_at),
            quiet_s=round(now - record.quiet_since, 3),
            phase_s=round(now - record.phase_since, 3),
            gap_s=sorted(record.gaps)[len(record.gaps) * 3 // 4] if record.gaps else None,
            step_s=record.step_s,
            longest_step_s=record.longest_step_s,
            was_idle=record.was_idle,
        )
