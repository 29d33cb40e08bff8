"""Turns a stream of GPU samples into one event per episode."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ddpwatch.diagnose import gpu_health as health
from ddpwatch.model import Event, EventName, GpuEvent, GpuSample, Level, RankSample

RAISE_S = 2.0
CLEAR_S = 10.0
COOLED_HEADROOM_C = 5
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
        self.on = not self.on
        self.since = None
        return True


@dataclass(slots=True)
class _AlarmState:
    gpu: GpuSample
    hot: _Latch = field(default_factory=_Latch)
    throttling: _Latch = field(default_factory=_Latch)
    broken: _Latch = field(default_factory=lambda: _Latch(raise_s=0.0))
    critical_since: float | None = None
    xid_times: dict[int, float] = field(default_factory=dict)
    counters: dict[str, int] = field(default_factory=dict)
    counted_at: dict[str, float] = field(default_factory=dict)


class GpuAlarms:
    """Raises and clears each GPU's alarms, once per episode. Called on the loop's thread."""

    def __init__(self) -> None:
        self._states: dict[tuple[str, int], _AlarmState] = {}
        self._driver = _Latch(raise_s=0.0)

    def update(
        self, now: float, gpus: Sequence[GpuSample], ranks: Sequence[RankSample]
    ) -> list[Event]:
        events = list(self._driver_events(now, gpus))
        known = self._states
        self._states = {}
        for gpu in gpus:
            key = (gpu.host, gpu.index)
            state = self._states[key] = known.get(key) or _AlarmState(gpu)
            state.gpu = gpu
            if not health.near_shutdown(gpu):
                state.critical_since = None
            elif state.critical_since is None:
                state.critical_since = now
            changes = [*_heat(now, state), *_throttling(now, state), *_faults(now, state)]
            for event in changes:  # their messages don't yet name the GPU
                fields = {**_identity(gpu), **event.fields}
                if len(owners := health.ranks_on(gpu, ranks)) == 1:
                    fields["rank"] = owners[0]
                message = f"{health.name_gpu(gpu, ranks)} {event.message}"
                events.append(replace(event, message=message, fields=fields))
        return events

    def hot(self) -> list[GpuSample]:
        return [state.gpu for state in self._states.values() if state.hot.on]

    def overheating(self, now: float) -> tuple[GpuSample, ...]:
        return tuple(
            state.gpu
            for state in self._states.values()
            if state.critical_since is not None and now - state.critical_since >= OVERHEAT_S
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


def _heat(now: float, state: _AlarmState) -> Iterator[GpuEvent]:
    gpu = state.gpu
    headroom = health.headroom_c(state.gpu)
    hot, cool = (
        (False, False) if headroom is None else (headroom <= 0, headroom >= COOLED_HEADROOM_C)
    )
    if not state.hot.flips(now, hot, cool):
        return
    core = gpu.temperature_c
    limit = health.limit_c(gpu)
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
    clause += ": check its cooling"
    yield GpuEvent(EventName.GPU_HOT, clause, {"temperature_c": core}, gpu_index=gpu.index)


def _throttling(now: float, state: _AlarmState) -> Iterator[GpuEvent]:
    gpu = state.gpu
    if not state.throttling.flips(now, gpu.throttled is True, gpu.throttled is False):
        return
    if not gpu.throttled:
        yield _recovered(gpu, EventName.GPU_THROTTLING, "has stopped throttling")
        return
    reason = health.name_throttle(gpu)
    known = gpu.clock_mhz and gpu.max_clock_mhz
    clocks = f", at {gpu.clock_mhz} of {gpu.max_clock_mhz} MHz" if known else ""
    clause = f"is throttling ({reason}){clocks}"
    yield GpuEvent(EventName.GPU_THROTTLING, clause, {"reason": reason}, gpu_index=gpu.index)


def _faults(now: float, state: _AlarmState) -> Iterator[GpuEvent]:
    gpu = state.gpu
    damage = health.damage_of(state.gpu)
    xids = _new_xids(now, state)
    fault = partial(GpuEvent, EventName.GPU_FAULT, gpu_index=gpu.index)
    if state.broken.flips(now, damage is not None, damage is None and not gpu.unresponsive):
        fatal = [xid.code for xid in gpu.xids if health.is_fatal(xid)]
        if damage:
            yield fault(damage, {"xid": fatal[0]} if fatal else {})
        else:
            yield _recovered(gpu, EventName.GPU_FAULT, "no longer reports a fault")
    if damage:
        return  # a failing card's other errors belong to the same episode
    for code in xids:
        note = "; the application is the likely source" if code in health.APPLICATION_XIDS else ""
        yield fault(f"reported {health.name_xid(code)}{note}", {"xid": code}, Level.WARNING)
    counters = {
        "has a new uncorrectable memory error": gpu.ecc_uncorrected,
        "has a new fatal PCIe error": gpu.pcie_fatal_errors,
        "has a memory row to remap at its next reset": gpu.remap_pending,
    }
    for clause, value in counters.items():
        if value is None:
            continue
        # The first reading is the baseline: errors from before this job raise no alarm.
        if value > state.counters.get(clause, value):
            if now - state.counted_at.get(clause, now - XID_EPISODE_S) >= XID_EPISODE_S:
                yield fault(clause, {}, Level.WARNING)
            state.counted_at[clause] = now
        state.counters[clause] = value


def _new_xids(now: float, state: _AlarmState) -> list[int]:
    new = []
    for xid in state.gpu.xids:
        at = now - xid.age_s
        before = state.xid_times.get(xid.code)
        state.xid_times[xid.code] = at
        # Its age is checked too, since the caller's clock may have stood still or leapt.
        again = before is not None and at - before >= XID_EPISODE_S > xid.age_s
        if xid.code not in health.SILENT_XIDS and (before is None or again):
            new.append(xid.code)
    return new
