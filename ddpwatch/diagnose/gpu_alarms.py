"""Turns a stream of GPU samples into one event per episode."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ddpwatch.diagnose import gpu_health as health
from ddpwatch.model import Event, EventName, GpuEvent, GpuSample, Level, RankSample

RAISE_S, CLEAR_S = 2.0, 10.0
COOLER_C = 5
OVERHEAT_S = 10.0
XID_EPISODE_S = 60.0


@dataclass(slots=True)
class _Latch:
    """On once a condition has held for a while, and off once its opposite has."""

    raise_s: float = RAISE_S
    on: bool = False
    since: float | None = None

    def flips(self, now: float, bad: bool, good: bool) -> bool:
        if not (good if self.on else bad):
            self.since = None
            return False
        if self.since is None:
            self.since = now
        if now - self.since < (CLEAR_S if self.on else self.raise_s):
            return False
        self.on, self.since = not self.on, None
        return True


@dataclass(slots=True)
class _Watch:
    gpu: GpuSample
    hot: _Latch = field(default_factory=_Latch)
    throttling: _Latch = field(default_factory=_Latch)
    broken: _Latch = field(default_factory=lambda: _Latch(raise_s=0.0))
    critical_since: float | None = None
    xid_times: dict[int, float] = field(default_factory=dict)
    counters: dict[str, int] = field(default_factory=dict)
    counted_at: dict[str, float] = field(default_factory=dict)


class GpuAlarms:
    def __init__(self) -> None:
        self._watches: dict[tuple[str, int], _Watch] = {}
        self._driver = _Latch(raise_s=0.0)

    def update(
        self, now: float, gpus: Sequence[GpuSample], ranks: Sequence[RankSample]
    ) -> list[Event]:
        events = list(self._driver_events(now, gpus))
        known, self._watches = self._watches, {}
        for gpu in gpus:
            key = (gpu.host, gpu.index)
            watch = self._watches[key] = known.get(key) or _Watch(gpu)
            watch.gpu = gpu
            if not health.near_shutdown(gpu):
                watch.critical_since = None
            elif watch.critical_since is None:
                watch.critical_since = now
            changes = [*_heat(now, watch), *_throttling(now, watch), *_faults(now, watch)]
            for event in changes:  # whose messages lack their subject, the GPU
                fields = {**_identity(gpu), **event.fields}
                if len(owners := health.ranks_on(gpu, ranks)) == 1:
                    fields["rank"] = owners[0]
                message = f"{health.name_gpu(gpu, ranks)} {event.message}"
                events.append(replace(event, message=message, fields=fields))
        return events

    def overheating(self, now: float) -> tuple[GpuSample, ...]:
        return tuple(
            watch.gpu
            for watch in self._watches.values()
            if watch.critical_since is not None and now - watch.critical_since >= OVERHEAT_S
        )

    def _driver_events(self, now: float, gpus: Sequence[GpuSample]) -> Iterator[Event]:
        """One call that blocks silences every GPU, which is one episode."""
        silent = [gpu for gpu in gpus if gpu.unresponsive]
        if not self._driver.flips(now, bool(silent), bool(gpus) and not silent):
            return
        if not silent:
            message = "the GPU driver answers again"
            yield Event(EventName.GPU_RECOVERED, message, {"alarm": EventName.GPU_UNRESPONSIVE})
            return
        asked = [gpu for gpu in silent if gpu.uuid and (gpu.blocking or len(silent) == 1)]
        about = f" about GPU {asked[0].index}" if asked else ""
        message = f"the GPU driver does not answer{about}; GPU readings are unknown until it does"
        yield Event(EventName.GPU_UNRESPONSIVE, message, _identity(asked[0]) if asked else {})


def _identity(gpu: GpuSample) -> dict[str, str | int | float | None]:
    return {"gpu_index": gpu.index, **({"gpu_uuid": gpu.uuid} if gpu.uuid else {})}


def _recovered(gpu: GpuSample, alarm: EventName, clause: str, **fields: object) -> GpuEvent:
    fields = {"alarm": alarm, **fields}
    return GpuEvent(EventName.GPU_RECOVERED, clause, fields, gpu_index=gpu.index, cleared=alarm)


def _heat(now: float, watch: _Watch) -> Iterator[GpuEvent]:
    gpu, headroom = watch.gpu, health.headroom_c(watch.gpu)
    hot, cool = (False, False) if headroom is None else (headroom <= 0, headroom >= COOLER_C)
    if not watch.hot.flips(now, hot, cool):
        return
    core, limit = gpu.temperature_c, health.limit_c(gpu)
    if cool:
        clause = "has cooled" if core is None else f"has cooled to {core} °C"
        yield _recovered(gpu, EventName.GPU_HOT, clause, temperature_c=core)
        return
    if core is None or core < limit:
        clause = f"has its memory at {gpu.memory_temperature_c} °C (limit {gpu.memory_max_c} °C)"
    elif gpu.shutdown_c:
        clause = f"is at {core} °C (limit {limit} °C, shutdown at {gpu.shutdown_c} °C)"
    else:
        clause = f"is at {core} °C"
    yield GpuEvent(
        EventName.GPU_HOT,
        f"{clause}: check its cooling",
        {"temperature_c": core},
        gpu_index=gpu.index,
    )


def _throttling(now: float, watch: _Watch) -> Iterator[GpuEvent]:
    gpu = watch.gpu
    if not watch.throttling.flips(now, gpu.throttled is True, gpu.throttled is False):
        return
    if not gpu.throttled:
        yield _recovered(gpu, EventName.GPU_THROTTLING, "has stopped throttling")
        return
    reason = health.name_throttle(gpu)
    known = gpu.clock_mhz and gpu.max_clock_mhz
    clocks = f", at {gpu.clock_mhz} of {gpu.max_clock_mhz} MHz" if known else ""
    yield GpuEvent(
        EventName.GPU_THROTTLING,
        f"is throttling ({reason}){clocks}",
        {"reason": reason},
        gpu_index=gpu.index,
    )


def _faults(now: float, watch: _Watch) -> Iterator[GpuEvent]:
    gpu, damage = watch.gpu, health.damage_of(watch.gpu)
    xids = _new_xids(now, watch)
    if watch.broken.flips(now, damage is not None, damage is None and not gpu.unresponsive):
        fatal = [xid.code for xid in gpu.xids if health.is_fatal(xid)]
        if damage:
            yield GpuEvent(
                EventName.GPU_FAULT, damage, {"xid": fatal[0]} if fatal else {}, gpu_index=gpu.index
            )
        else:
            yield _recovered(gpu, EventName.GPU_FAULT, "no longer reports a fault")
    if damage:
        return  # a dying card reports much else, all of one episode
    for code in xids:
        note = "; the application is the likely source" if code in health.APPLICATION_XIDS else ""
        yield GpuEvent(
            EventName.GPU_FAULT,
            f"reported {health.name_xid(code)}{note}",
            {"xid": code},
            Level.WARNING,
            gpu_index=gpu.index,
        )
    counters = {
        "has a new uncorrectable memory error": gpu.ecc_uncorrected,
        "has a new fatal PCIe error": gpu.pcie_fatal_errors,
        "has a memory row to remap at its next reset": gpu.remap_pending,
    }
    for clause, value in counters.items():
        if value is None:
            continue
        # What was counted before we started is not this job's news.
        if value > watch.counters.get(clause, value):
            if now - watch.counted_at.get(clause, now - XID_EPISODE_S) >= XID_EPISODE_S:
                yield GpuEvent(EventName.GPU_FAULT, clause, {}, Level.WARNING, gpu_index=gpu.index)
            watch.counted_at[clause] = now
        watch.counters[clause] = value


def _new_xids(now: float, watch: _Watch) -> list[int]:
    new = []
    for xid in watch.gpu.xids:
        at, before = now - xid.age_s, watch.xid_times.get(xid.code)
        watch.xid_times[xid.code] = at
        # Its age is checked too, since the caller's clock may have stood still or leapt.
        again = before is not None and at - before >= XID_EPISODE_S > xid.age_s
        if xid.code not in health.SILENT_XIDS and (before is None or again):
            new.append(xid.code)
    return new
