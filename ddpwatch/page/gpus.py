"""Each GPU's temperature, clock and throttling up to the stall, as small charts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ddpwatch import text
from ddpwatch.diagnose import gpu_health
from ddpwatch.model import GpuPoint, GpuSample
from ddpwatch.page.view import IncidentView

MAX_CARDS = 16
MIN_CARDS = 4  # if not all GPUs fit, healthy ones only fill up to this
LEFT = 44  # of the plots
RIGHT = 452
HEAT = (22, 102)  # the top and the bottom of that plot
CLOCK = (134, 174)


@dataclass(frozen=True, slots=True)
class Plot:
    name: str
    top: int
    bottom: int
    low: int
    high: int
    path: str  # empty if it could not be read

    def y(self, value: int) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.bottom - share * (self.bottom - self.top), 1)


@dataclass(frozen=True, slots=True)
class Card:
    gpu: GpuSample
    title: str
    troubles: list[str]
    limit_c: int
    heat: Plot
    clock: Plot
    throttled: list[tuple[float, float]]  # left edge and width
    stall_x: float | None
    span_s: float


@dataclass(frozen=True, slots=True)
class Cards:
    shown: list[Card]
    rest: str  # a sentence on the GPUs that are not shown
    left: int = LEFT
    right: int = RIGHT


def _points(gpu: GpuSample) -> list[GpuPoint]:
    return [*gpu.history, GpuPoint(0.0, gpu.temperature_c, gpu.clock_mhz, gpu.throttled)]


def _peak_c(gpu: GpuSample) -> int:
    return max(point.temperature_c or 0 for point in _points(gpu))


def _troubles(gpu: GpuSample) -> list[str]:
    hot = _peak_c(gpu) >= gpu_health.limit_c(gpu) or gpu_health.is_hot(gpu)
    found = [
        gpu_health.damage_of(gpu),
        "the driver does not answer" if gpu.unresponsive else None,
        f"hot: up to {_peak_c(gpu)} °C" if hot else None,
    ]
    if gpu.throttled:
        found.append(f"throttled: {gpu_health.name_throttle(gpu)}")
    elif any(point.throttled for point in gpu.history):
        found.append("throttled earlier")
    # damage_of has already named the fatal Xids.
    codes = [x.code for x in gpu.xids[:4] if not gpu_health.is_fatal(x)]
    found += [gpu_health.name_xid(code) for code in codes if code not in gpu_health.SILENT_XIDS]
    return [trouble for trouble in found if trouble]


def _plot(
    name: str, band: tuple[int, int], low: int, high: int, xy: Sequence[tuple[float, int | None]]
) -> Plot:
    y = Plot(name, *band, low, high, "").y
    # A reading that is missing leaves a gap. `h0` makes a lone one a dot.
    runs = [list(run) for _, run in itertools.groupby(xy, lambda point: point[1] is None)]
    lines = [" ".join(f"{x} {y(v)}" for x, v in run if v is not None) for run in runs]
    return Plot(name, *band, low, high, "".join(f"M{line}h0" for line in lines if line))


def _card(view: IncidentView, gpu: GpuSample, show_host: bool, range_c: tuple[int, int]) -> Card:
    points = _points(gpu)
    span_s = max(1.0, *(point.age_s for point in points))

    def x(age_s: float) -> float:
        return round(RIGHT - (RIGHT - LEFT) * age_s / span_s, 1)

    xs = [x(point.age_s) for point in points]
    throttled = []
    for slowed, run in itertools.groupby(range(len(points)), lambda i: points[i].throttled):
        indices = list(run)
        if slowed:
            start = min(xs[indices[0]], RIGHT - 3)
            end = xs[min(indices[-1] + 1, len(xs) - 1)]
            throttled.append((start, round(max(3, end - start), 1)))
    heat = [(at, point.temperature_c) for at, point in zip(xs, points, strict=True)]
    clock = [(at, point.clock_mhz) for at, point in zip(xs, points, strict=True)]
    fastest = max(1, gpu.max_clock_mhz or 0, *(mhz or 0 for _, mhz in clock))
    owners = gpu_health.ranks_on(gpu, view.ranks.values())
    title = f"GPU {gpu.index}" + (f" on {gpu.host}" if show_host and gpu.host else "")
    stalled_s = view.verdict.stalled_s
    return Card(
        gpu,
        f"{title}, {view.name(owners)}" if owners else title,
        _troubles(gpu),
        gpu_health.limit_c(gpu),
        _plot("temperature, °C", HEAT, *range_c, heat),
        _plot("clock, MHz", CLOCK, 0, fastest, clock),
        throttled,
        x(stalled_s) if 0 < stalled_s <= span_s else None,
        span_s,
    )


def cards(view: IncidentView) -> Cards:
    """GPUs in trouble first, then those of the ranks at fault."""
    # Indices repeat from node to node.
    gpus = list({gpu.uuid or (gpu.host, gpu.index): gpu for gpu in view.incident.gpus}.values())
    named = {uuid for n in view.named & view.ranks.keys() for uuid in view.ranks[n].gpu_uuids}
    troubled = {id(gpu) for gpu in gpus if _troubles(gpu)}
    gpus.sort(
        key=lambda gpu: (
            id(gpu) not in troubled,
            named.isdisjoint(own[4:] for own in (gpu.uuid or "", *gpu.mig_uuids)),
            -_peak_c(gpu) if len(gpus) > MAX_CARDS else 0,
        )
    )
    most = MAX_CARDS if len(gpus) <= MAX_CARDS else min(MAX_CARDS, max(MIN_CARDS, len(troubled)))
    shown = gpus[:most]
    rest = gpus[most:]
    # One scale for all, so that they can be compared.
    readings = [p.temperature_c for g in shown for p in _points(g) if p.temperature_c is not None]
    readings += [30, *map(gpu_health.limit_c, shown)]
    range_c = min(readings) // 10 * 10, max(readings) // 10 * 10 + 10
    several_hosts = len({gpu.host for gpu in gpus}) > 1
    footnote = ""
    if rest:
        peak = max(map(_peak_c, rest))
        in_trouble = sum(id(gpu) in troubled for gpu in rest)
        hottest = f", the hottest at {peak} °C" if peak else ""
        more = text.count(len(rest), "more GPU")
        footnote = f"{more}, {in_trouble or 'none'} in trouble{hottest}. See incident.json."
    return Cards([_card(view, gpu, several_hosts, range_c) for gpu in shown], footnote)
