"""Turns counters into ages: how long since each rank made progress, and how long is usual."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ddpwatch.diagnose.evidence import phases, work
from ddpwatch.model import RankSample

SAMPLE_S = 0.25  # how often a probe looks for progress
MAX_DELAY_S = 2.5  # a longer one may include a pause, in which the clock stood still


def _moment(now: float, ago_s: float | None) -> float:
    return now - min(ago_s or 0.0, MAX_DELAY_S)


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
            record.under_way = False
            record.was_idle = True

    def _update(self, now: float, rank: RankSample, record: _RankProgress) -> RankSample:
        rank = replace(rank, phase=phases.phase(rank))
        last = record.last
        record.last = rank
        steps = (rank.steps or 0) - (last.steps or 0)
        stepped = steps > 0 or rank.heartbeats != last.heartbeats
        advanced = stepped or (rank.collectives or 0) != (last.collectives or 0)
        if rank.phase is not last.phase:
            record.phase_since = now
        # The probe's own times, since a steady rank's report may be a second old.
        stepped_at = _moment(now, rank.stepped_s)
        progress_at = _moment(now, rank.progress_s)
        if steps > 0:
            if record.step_at is not None and stepped_at > record.step_at:
                record.step_s = (stepped_at - record.step_at) / steps
                record.longest_step_s = max(record.longest_step_s or 0, stepped_at - record.step_at)
            record.step_at = stepped_at
        if advanced and record.under_way:
            gap_s = max(0.0, progress_at - record.progress_at)
            if last.steady:  # there may have been more progress in between than was reported
                moves = steps + rank.heartbeats - last.heartbeats
                moves = moves or (rank.collectives or 0) - (last.collectives or 0)
                gap_s = max(min(gap_s, SAMPLE_S), gap_s / max(1, moves), last.idle_s)
            record.gaps.append(gap_s)
        if stepped:
            record.stepped_at = stepped_at
        # Before training starts, imports are the only progress there is.
        record.was_idle = record.was_idle and not stepped
        starting = record.was_idle or not (rank.steps or rank.heartbeats)
        if advanced or (starting and rank.modules > last.modules):
            record.progress_at = max(record.progress_at, progress_at) if advanced else now
            record.under_way = record.under_way or advanced
            # A background thread's collectives don't excuse a training thread that stands still.
            if stepped or not work.stands_still(rank):
                record.quiet_since = now
                record.worked_at = None
        if rank.activity is None:
            record.quiet_since = now
            record.worked_at = None
        elif work.doing(rank):
            record.quiet_since = record.worked_at = now

        idle_s = now - record.progress_at

        def age(moment: float | None) -> float | None:
            return None if moment is None else round(now - moment, 3)

        return replace(
            rank,
            # What a steady rank has done since its report is not known, but it has not stalled.
            idle_s=round(min(idle_s, rank.idle_s) if rank.steady else idle_s, 3),
            progress_s=None,
            stepped_s=age(record.stepped_at),
            worked_s=age(record.worked_at),
            quiet_s=round(now - record.quiet_since, 3),
            phase_s=round(now - record.phase_since, 3),
            gap_s=sorted(record.gaps)[len(record.gaps) * 3 // 4] if record.gaps else None,
            step_s=record.step_s,
            longest_step_s=record.longest_step_s,
            was_idle=record.was_idle,
        )
