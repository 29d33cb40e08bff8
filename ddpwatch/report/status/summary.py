"""The closing summary of a run that had trouble."""

from ddpwatch import text
from ddpwatch.model import Event, EventName
from ddpwatch.report import console
from ddpwatch.report.status.history import RunHistory
from ddpwatch.report.status.schema import Totals

MAX_CAUSES_SHOWN = 5


def time_spent(totals: Totals) -> str:
    """`14 s lost; training 82% of 3 min`"""
    whole = text.duration(totals.duration_s)
    share = totals.training_share
    parts = [
        f"{text.duration(totals.lost_s)} lost" if totals.lost_s else "no time lost",
        f"no progress seen in {whole}" if share is None else f"training {share:.0%} of {whole}",
    ]
    if totals.redone_s >= 1:
        parts[0] += f", {text.duration(totals.redone_s)} of it in steps done again"
    if totals.paused_s >= 1:
        parts.append(f"paused for {text.duration(totals.paused_s)}")
    return "; ".join(parts)


def of(history: RunHistory, now: float) -> tuple[Event, list[str]] | None:
    """Returns the summary's event and its lines for a console.

    None for a run that had no trouble.
    """
    if not history.causes and not history.alarms and history.started < 2:
        return None
    ranked = history.causes.most_common()
    causes = [f"{times} × {cause}" for cause, times in ranked[:MAX_CAUSES_SHOWN]]
    if rest := sum(times for _, times in ranked[MAX_CAUSES_SHOWN:]):
        causes.append(f"{rest} more")
    totals = history.totals(now)
    headline = f"{text.count(history.started, 'attempt')}; {time_spent(totals)}"
    fields = {
        "attempts": history.started,
        "incidents": history.causes.total(),
        "causes": causes,
        "alarms": list(history.alarms),
        "duration_s": totals.duration_s,
        "lost_s": totals.lost_s,
        "redone_s": totals.redone_s,
        "training_s": round(max(0.0, totals.training_s - totals.redone_s), 3),
        "paused_s": totals.paused_s,
        "training_share": totals.training_share,
    }
    lines = [text.printable(cause) for cause in causes]
    for name, alarm in history.alarms.items():
        lines += console.alarm_lines(name, alarm.message)
    message = "; ".join([headline, *causes, *(f"alarm: {name}" for name in history.alarms)])
    event = Event(EventName.JOB_SUMMARY, message, fields)
    return event, [f"summary: {headline}", *(f"  {line}" for line in lines)]
