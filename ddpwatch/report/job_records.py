"""Joins the runs that a job's nodes have each kept, and picks the jobs that were asked for."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from ddpwatch.report.run_records import RunRecord, most_telling
from ddpwatch.report.status.endings import RunEnding

_NO_FAULT = (RunEnding.FINISHED, RunEnding.STOPPED)


@dataclass(frozen=True, slots=True)
class JobRecord:
    """`lead` speaks for the job, and is one of `parts`."""

    lead: RunRecord
    parts: tuple[RunRecord, ...]

    @property
    def nodes(self) -> list[str]:
        return sorted(part.status.node for part in self.parts if part.status)

    @property
    def alarms(self) -> list[str]:
        """A node's own alarm, such as a hot GPU, is only in that node's run."""
        statuses = (part.status for part in (self.lead, *self.parts) if part.status)
        return list(dict.fromkeys(alarm.event for each in statuses for alarm in each.alarms))

    @property
    def causes(self) -> list[tuple[str, str]]:
        return list(dict.fromkeys([*self.lead.causes, *((name, name) for name in self.alarms)]))

    @property
    def has_failed(self) -> bool:
        return not self.lead.live and self.lead.ending not in _NO_FAULT


@dataclass(frozen=True, slots=True)
class JobFilter:
    since: datetime | None = None
    until: datetime | None = None
    name: str | None = None
    failed: bool = False

    def __call__(self, job: JobRecord) -> bool:
        if self.since or self.until:
            began = job.lead.began
            if (self.since and began < self.since) or (self.until and began >= self.until):
                return False
        is_named = self.name is None or any(part.goes_by(self.name) for part in job.parts)
        return is_named and (job.has_failed or not self.failed)


def join(records: Iterable[RunRecord]) -> list[JobRecord]:
    """Keeps the order of each job's first record."""
    by_job: dict[object, list[RunRecord]] = {}
    for record in records:
        by_job.setdefault(record.shared_id or record.folder, []).append(record)
    return [JobRecord(most_telling(parts), tuple(parts)) for parts in by_job.values()]


def lost_by_cause(jobs: Iterable[JobRecord]) -> list[tuple[str, float]]:
    """Totals the seconds lost, most first. An earlier release kept only a run's last cause."""
    lost: Counter[str] = Counter()
    for record in (job.lead for job in jobs):
        if record.status and record.verdict:
            whole = {record.verdict.cause: record.status.totals.lost_s}
            lost.update(record.status.lost_by_cause or whole)
    return [(cause, seconds) for cause, seconds in lost.most_common() if seconds > 0]
