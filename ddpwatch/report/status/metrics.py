"""A status as Prometheus metrics. What could not be observed has no series."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ddpwatch import __version__
from ddpwatch.model import GPU_ALARMS, JOB_ALARMS, State, Tier
from ddpwatch.report.status.schema import GpuStatus, RankStatus, RunState, RunStatus

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_READING_AGE_S = 30.0  # no tick runs between attempts, and old readings would seem new
MAX_CULPRITS = 64

Series = tuple[Mapping[str, object], float | None]

_GONE = (State.EXITED, State.UNREACHABLE)
_OF_RANKS: Sequence[tuple[str, str, Callable[[RankStatus], float | None]]] = (
    ("rank_up", "Whether the rank's process is alive.", lambda r: r.state not in _GONE),
    ("rank_steps_total", "Optimizer steps in this attempt.", lambda r: r.step),
    ("rank_heartbeats_total", "Calls of heartbeat() in this attempt.", lambda r: r.heartbeats),
    ("rank_step_seconds", "Mean time of the last few steps.", lambda r: r.step_s),
    ("rank_last_collective", "Number of its latest collective.", lambda r: r.last_collective),
    ("rank_idle_seconds", "Time since the rank made progress.", lambda r: r.idle_s),
)
_OF_GPUS: Sequence[tuple[str, str, Callable[[GpuStatus], float | None]]] = (
    ("gpu_temperature_celsius", "Of the core.", lambda g: g.temperature_c),
    ("gpu_memory_temperature_celsius", "Of the memory.", lambda g: g.memory_temperature_c),
    ("gpu_throttled", "Whether more than a power cap slows it.", lambda g: g.throttled),
    ("gpu_clock_hertz", "The core's clock.", lambda g: g.clock_mhz and g.clock_mhz * 1e6),
    ("gpu_power_watts", "Power drawn.", lambda g: g.power_w),
)


def _family(name: str, meaning: str, series: Iterable[Series]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"ddpwatch_{name}", meaning)
    for labels, value in series:
        if value is not None:
            family.add_sample(f"ddpwatch_{name}", {k: str(v) for k, v in labels.items()}, value)
    return family


def _run(status: RunStatus, healthy: bool) -> Iterator[Metric]:
    totals = status.totals
    verdict = status.verdict
    identity = {"run_id": status.run_id, "hostname": status.node, "version": __version__}
    yield _family("run_info", "Which run this is.", [(identity, 1)])
    states = [({"state": state}, state is status.state) for state in RunState]
    yield _family("state", "1 for the state that the run is in.", states)
    for name, meaning, value in (
        ("healthy", "Whether the watchdog's own loop is alive.", healthy),
        ("stall_seconds", "Time since the job made progress.", status.stalled_s),
        ("restarts_total", "Attempts after the first.", status.attempt),
        ("stalls_total", "Reports of a stall.", totals.stalls),
        ("hangs_total", "Stalls that reached their limit.", totals.hangs),
        ("crashes_total", "Attempts in which a rank failed.", totals.crashes),
        ("stragglers_total", "Reports of a straggler.", totals.stragglers),
        ("run_seconds_total", "Time since the run began.", totals.duration_s),
        ("training_seconds_total", "Time spent making progress.", totals.training_s),
        ("lost_seconds_total", "Time lost to stalls, crashes and restarts.", totals.lost_s),
    ):
        yield _family(name, meaning, [({}, value)])
    # Each starts at 0, since Prometheus sees no increase in a series that starts at 1.
    counts = dict.fromkeys(map(str, JOB_ALARMS), 0) | {a.event: a.count for a in status.alarms}
    alarms = [({"alarm": name}, count) for name, count in counts.items()]
    yield _family("alarms_total", "Alarms about a job that goes on, by event.", alarms)
    culprits: list[Series] = []
    if verdict and verdict.tier != Tier.WORKING:
        labels = {"tier": verdict.tier, "cause": verdict.cause}
        culprits = [({"rank": rank, **labels}, 1) for rank in verdict.culprits[:MAX_CULPRITS]]
    meaning = "1 for each rank that the current verdict blames, on any node."
    yield _family("culprit", meaning, culprits)


def _ranks(ranks: Sequence[RankStatus]) -> Iterator[Metric]:
    for name, meaning, read in _OF_RANKS:
        yield _family(name, meaning, [({"rank": rank.rank}, read(rank)) for rank in ranks])
    used = [({"rank": rank.rank, "gpu": rank.gpu}, 1) for rank in ranks if rank.gpu is not None]
    yield _family("rank_gpu_info", "Which GPU the rank uses.", used)


def _gpus(gpus: Sequence[GpuStatus]) -> Iterator[Metric]:
    labelled = [({"gpu": gpu.index, "uuid": gpu.uuid or ""}, gpu) for gpu in gpus]
    for name, meaning, read in _OF_GPUS:
        yield _family(name, meaning, [(labels, read(gpu)) for labels, gpu in labelled])
    alarms = [
        ({**labels, "alarm": alarm}, alarm in gpu.alarms)
        for labels, gpu in labelled
        for alarm in GPU_ALARMS
    ]
    yield _family("gpu_alarm", "1 from the event of this name until its all-clear.", alarms)


@dataclass(frozen=True, eq=False)
class _Collector:
    status: RunStatus
    healthy: bool

    def collect(self) -> Iterator[Metric]:
        status = self.status
        fresh = (status.observed_s or 0) < MAX_READING_AGE_S
        ended = status.state in (RunState.RESTARTING, RunState.WAITING, RunState.FINISHED)
        yield from _run(status, self.healthy)
        yield from _ranks(status.ranks if fresh and not ended else ())
        yield from _gpus(status.gpus if fresh else ())


def page(status: RunStatus, *, healthy: bool) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector(status, healthy))
    return generate_latest(registry)
