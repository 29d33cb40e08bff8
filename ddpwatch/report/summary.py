"""The closing summary of a run that had trouble."""

from dataclasses import dataclass

from ddpwatch import text
from ddpwatch.report.course import Course
from ddpwatch.report.events import Events
from ddpwatch.report.status import Totals

MOST_CAUSES_SHOWN = 5


def time_spent(totals: Totals) -> str:
    """`14 s lost; training 82% of 3 min`"""
    whole, share = text.duration(totals.duration_s), totals.training_share
    parts = [
        f"{text.duration(totals.lost_s)} lost" if totals.lost_s else "no time lost",
        f"no progress seen in {whole}" if share is None else f"training {share:.0%} of {whole}",
    ]
    if totals.paused_s >= 1:
        parts.append(f"paused for {text.duration(totals.paused_s)}")
    return "; ".join(parts)


@dataclass(frozen=True, slots=True)
class Summary:
    attempts: int
    incidents: int
    causes: tuple[str, ...]
    totals: Totals

    def announce(self, events: Events) -> None:
        totals = self.totals
        headline = f"{text.count(self.attempts, 'attempt')}; {time_spent(totals)}"
        events.emit(
            "job_summary",
            "info",
            "; ".join([headline, *self.causes]),
            lines=[f"summary: {headline}", *(f"  {text.printable(c)}" for c in self.causes)],
            attempts=self.attempts,
            incidents=self.incidents,
            causes=self.causes,
            duration_s=totals.duration_s,
            lost_s=totals.lost_s,
            training_s=totals.training_s,
            paused_s=totals.paused_s,
            training_share=totals.training_share,
        )


def of(course: Course, now: float) -> Summary | None:
    """None for a run that had no trouble."""
    if not course.causes and course.started < 2:
        return None
    ranked = course.causes.most_common()
    causes = [f"{times} × {cause}" for cause, times in ranked[:MOST_CAUSES_SHOWN]]
    if rest := sum(times for _, times in ranked[MOST_CAUSES_SHOWN:]):
        causes.append(f"{rest} more")
    return Summary(course.started, course.causes.total(), tuple(causes), course.totals(now))
