"""Finds that a job which goes on is ruined, from what its ranks say of their weights."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ddpwatch import text
from ddpwatch.diagnose.alarms.replicas import Series
from ddpwatch.model import (
    AlarmEvent,
    Cause,
    EventName,
    Retry,
    Ruin,
    SharedReport,
    Tier,
    Verdict,
    WeightReport,
    members_of,
    spans_of,
)

MAX_SERIES = 4096


def share(reports: Mapping[int, WeightReport]) -> tuple[SharedReport, ...]:
    """Returns one node's reports by rank, with each finding only once.

    Only a group's first rank gives the names, so that a node's message stays small.
    """
    found: dict[WeightReport, list[int]] = defaultdict(list)
    for rank, report in sorted(reports.items()):
        for each in report.fingerprints:
            named = not each.members or each.members[0][0] in reports
            found[WeightReport((each if named else replace(each, names=()),))].append(rank)
        if report.not_finite or report.skipped:
            found[replace(report, fingerprints=())].append(rank)
    return tuple(SharedReport(spans_of(ranks), report) for report, ranks in found.items())


class RuinFinder:
    """One attempt's. Gives each kind of ruin once."""

    def __init__(self) -> None:
        self._series: dict[str, Series] = {}
        self._last: Sequence[SharedReport] = ()
        self._diverged: Ruin | None = None  # of parameters that DDP must keep equal
        self.found: dict[Cause, Ruin] = {}

    @property
    def unsound(self) -> str | None:
        """Says why no rescue may be made of the weights.

        One that is not finite is refused anyway.
        """
        if self._diverged:
            return self._diverged.summary
        suspect = any(series.suspect for series in self._series.values())
        return "the ranks' weights differ" if suspect else None

    def update(self, now: float, reports: Sequence[SharedReport], *, ended: bool) -> list[Ruin]:
        if reports != self._last:
            self._last = reports
            self._compare(now, reports)
        self._diverged = self._diverged or self._find_drift(now, ended, is_ddps=True)
        drift = self._diverged or self._find_drift(now, ended, is_ddps=False)
        ruins = (_not_finite(reports), _skipped(reports), drift)
        new = [ruin for ruin in ruins if ruin and ruin.cause not in self.found]
        self.found |= {ruin.cause: ruin for ruin in new}
        return new

    def _find_drift(self, now: float, ended: bool, *, is_ddps: bool) -> Ruin | None:
        chosen = (series for series in self._series.values() if series.is_ddps == is_ddps)
        return next(filter(None, (series.ruin(now, ended=ended) for series in chosen)), None)

    def _compare(self, now: float, reports: Iterable[SharedReport]) -> None:
        changed = {}
        for shared in reports:
            for each in shared.report.fingerprints:
                series = changed[each.series] = self._series.setdefault(each.series, Series())
                series.add(shared.ranks, each)
        for series in changed.values():
            series.compare(now)
        for key in list(self._series)[:-MAX_SERIES]:
            del self._series[key]


def _not_finite(reports: Sequence[SharedReport]) -> Ruin | None:
    found = [(each.report.not_finite, each.ranks) for each in reports if each.report.not_finite]
    if not any(report.confirmed for report, _ in found):
        return None
    first = min((report for report, _ in found), key=lambda report: report.step)
    ranks = [rank for _, spans in found for rank in members_of(spans)]
    return Ruin(
        Cause.WEIGHTS_NOT_FINITE,
        f"`{first.parameter}` holds NaN or infinity on {text.name_ranks(ranks)}, as first seen at"
        f" step {first.step}",
        "go back to a checkpoint from well before that step. Look for a batch whose loss divides by"
        " zero or takes log(0), or lower the learning rate; clip_grad_norm_ with"
        " error_if_nonfinite=True stops at the first bad gradient.",
        spans_of(ranks),
        first.parameter,
        first.step,
    )


def _skipped(reports: Sequence[SharedReport]) -> Ruin | None:
    count = max((each.report.skipped for each in reports), default=0)
    if not count:
        return None
    return Ruin(
        Cause.STEPS_SKIPPED,
        f"the loss scaler has skipped {count} steps in a row, so nothing is learnt",
        "no scale makes these gradients finite, so the forward pass itself overflows or gives NaN."
        " Run that part in float32, or use bfloat16.",
        count=count,
    )


def alarm(ruin: Ruin) -> AlarmEvent:
    fields: dict[str, object] = {"count": ruin.count}
    if ruin.count is None:
        fields = {"parameter": ruin.parameter, "step": ruin.step, "ranks": members_of(ruin.ranks)}
    advice = ruin.advice[0].upper() + ruin.advice[1:]
    return AlarmEvent(EventName(ruin.cause), f"{ruin.summary}. {advice}", fields)


def verdict(ruin: Ruin) -> Verdict:
    """It blames no rank: the one whose weights differ may be the only one that is right."""
    return Verdict(
        Tier.RUINED, ruin.cause, summary=ruin.summary, advice=ruin.advice, retry=Retry.NEVER
    )
