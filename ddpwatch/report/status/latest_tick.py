"""The latest tick, and the status rows for its ranks and GPUs."""

from collections import Counter, deque
from collections.abc import Collection, Iterator

from ddpwatch.model import EventName, RankSample, Snapshot, Tier, Verdict, WorkAtRisk
from ddpwatch.report.status.schema import GpuStatus, RankStatus, Role, VerdictStatus

STEP_TIME_POINTS = 16
# As for `stall_detected`, a stall must last this long, and this many usual gaps, to name a rank.
MIN_STALL_S = 10.0
MIN_STALL_GAPS = 5


class LatestTick:
    """One attempt's latest snapshot and step times. StatusPublisher calls it under its lock."""

    def __init__(self) -> None:
        self.snapshot = Snapshot(())
        self.at: float | None = None
        self.pause: str | None = None
        self.at_risk: WorkAtRisk | None = None
        self._verdict: Verdict | None = None
        self._count = 0
        self._moved = False
        self._paces: dict[int, deque[tuple[float, int]]] = {}  # by rank: times and step counts

    def take(
        self, now: float, snapshot: Snapshot, verdict: Verdict | None, pause: str | None
    ) -> bool:
        """Returns whether the job has made progress."""
        self.at = now
        self.snapshot = snapshot
        self._verdict = verdict
        self.pause = pause
        count = 0
        for rank in snapshot.ranks:
            count += (rank.steps or 0) + (rank.collectives or 0) + rank.heartbeats
            pace = self._paces.setdefault(rank.rank, deque(maxlen=STEP_TIME_POINTS))
            if rank.steps and (not pace or rank.steps != pace[-1][1]):
                if pace and rank.steps < pace[-1][1]:  # a new process now has this rank
                    pace.clear()
                pace.append((now - (rank.stepped_s or 0), rank.steps))
        moved = self._moved or count > self._count
        self._count = count
        # Some ranks, or a background thread, can move on while the job is stalled.
        self._moved = moved and verdict is not None and verdict.stalled_s >= 1
        return moved and not self._moved

    def forget_pace(self) -> None:
        """A stall or a pause is not part of a step's time."""
        self._paces.clear()

    @property
    def steps(self) -> int | None:
        return max((r.steps for r in self.snapshot.ranks if r.steps is not None), default=None)

    @property
    def stalled_s(self) -> float | None:
        if self._verdict:
            return self._verdict.stalled_s
        return min((rank.idle_s for rank in self.snapshot.ranks if rank.alive), default=None)

    def current_verdict(self, reported: VerdictStatus | None) -> VerdictStatus | None:
        """Returns the verdict as it stands now, once the stall is old enough to name a rank."""
        verdict = self._verdict
        if verdict is None or verdict.tier is Tier.PAUSED:
            return reported
        age_s = verdict.stalled_s
        age_s = age_s if verdict.tier is Tier.WORKING else min(age_s, verdict.quiet_s)
        gap_s = max((rank.gap_s or 0 for rank in self.snapshot.ranks), default=0)
        if age_s < max(MIN_STALL_S, MIN_STALL_GAPS * gap_s):
            return reported
        return VerdictStatus.of(verdict, reported.incident if reported else None)

    def ranks(self, verdict: VerdictStatus | None) -> Iterator[RankStatus]:
        roles: dict[int, Role] = {}
        if verdict:
            busy = verdict.tier == Tier.WORKING
            roles.update(dict.fromkeys(verdict.waiting, Role.WAITING))
            roles.update(dict.fromkeys(verdict.suspects, Role.WORKING if busy else Role.SUSPECT))
            roles.update(dict.fromkeys(verdict.culprits, Role.WORKING if busy else Role.CULPRIT))
        ranks = self.snapshot.ranks
        visible = self.snapshot.gpus
        used = {r.rank: [gpu for gpu in visible if gpu.is_one_of(r.gpu_uuids)] for r in ranks}
        users = Counter(gpu.index for gpus in used.values() for gpu in gpus)
        for rank in ranks:
            # Ranks often leave a stray context on GPU 0, so a rank's own is its least shared.
            own = sorted(used[rank.rank], key=lambda g: (users[g.index], -(g.temperature_c or 0)))
            yield RankStatus(
                rank.rank,
                str(rank.state),
                str(rank.phase),
                rank.pid,
                roles.get(rank.rank),
                rank.steps,
                self._step_s(rank),
                rank.heartbeats if rank.reporting else None,
                rank.last_collective,
                rank.idle_s,
                rank.exit_code,
                own[0].index if own else None,
            )

    def gpus(self, alarms: Collection[tuple[int | None, str]]) -> Iterator[GpuStatus]:
        for gpu in self.snapshot.gpus:
            raised = {name for index, name in alarms if index == gpu.index}
            if gpu.unresponsive:
                raised.add(EventName.GPU_UNRESPONSIVE)
            yield GpuStatus(
                gpu.index,
                gpu.uuid,
                gpu.temperature_c,
                gpu.memory_temperature_c,
                gpu.throttled,
                gpu.clock_mhz,
                gpu.power_w,
                tuple(sorted(raised)),
            )

    def _step_s(self, rank: RankSample) -> float | None:
        """Over the last few steps: a single one is only known to the nearest tick."""
        pace = self._paces.get(rank.rank)
        if not pace or pace[-1][0] - pace[0][0] < 0.7:
            return None
        began, first = pace[0]
        ended, last = pace[-1]
        return round((ended - began) / (last - first), 6)
