"""The watchdog's side of GPU sampling. Nothing here waits for the driver."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from time import monotonic

from ddpwatch.model import GpuPoint, GpuSample, Xid, decode
from ddpwatch.observe.gpu.kernel_log import KernelLog, pci_address
from ddpwatch.observe.gpu.source import START_S, ChildSampler, Source

UNRESPONSIVE_S = 5.0
LONGEST_TICK_S = 2.0  # a longer gap between calls is our own suspension, not the driver's silence
MAX_STARTS = 3
FULL_HISTORY_S = 60.0
BUCKET_S = 30.0
HISTORY_S = 1800.0
# A sidecar's sampler writes to a folder that the trainer can write to as well.
MAX_GPUS = 256
MAX_XID = 1000
MAX_LINE_BYTES = 1 << 20
MAX_READS = 16


@dataclass(frozen=True, slots=True)
class SamplerMessage:
    at: float
    absent: str | None = None
    mismatch: bool = False
    driver: str | None = None
    found: tuple[GpuSample, ...] = ()  # the GPUs, with what never changes
    asking: int | None = None
    gpu: GpuSample | None = None
    xids: tuple[tuple[int, int], ...] = ()  # GPU index and code
    answered: int | None = None  # a round is done, which began after this many requests


class GpuHistory:
    """Every point of the last minute, and the extremes of each half minute before it."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, GpuPoint]] = deque()
        self._old: deque[tuple[float, GpuPoint]] = deque()

    def add(self, at: float, gpu: GpuSample) -> None:
        self._recent.append((at, GpuPoint(0.0, gpu.temperature_c, gpu.clock_mhz, gpu.throttled)))
        if at - self._recent[0][0] >= FULL_HISTORY_S + BUCKET_S:
            bucket = []
            while at - self._recent[0][0] > FULL_HISTORY_S:
                bucket.append(self._recent.popleft())
            bucket.sort(key=lambda entry: (entry[1].temperature_c or 0, bool(entry[1].throttled)))
            self._old.extend(sorted({bucket[0], bucket[-1]}, key=lambda entry: entry[0]))
        while self._old and at - self._old[0][0] > HISTORY_S:
            self._old.popleft()

    def points(self, now: float) -> tuple[GpuPoint, ...]:
        entries = (*self._old, *self._recent)
        return tuple(replace(point, age_s=_age(now, at)) for at, point in entries)


class _GpuRecord:
    """One GPU over time."""

    def __init__(self, facts: GpuSample) -> None:
        self.facts = self.latest = facts
        self.history = GpuHistory()
        self.xids: dict[int, float] = {}  # by code, so that two sources or a storm make one entry
        self.fatal_xids: set[int] = set()  # those that the kernel log calls fatal

    def unread(self) -> GpuSample:
        """Returns the sample for a silent driver, which keeps the faults but no readings."""
        last = self.latest
        return replace(
            self.facts, lost=last.lost, needs_reset=last.needs_reset, remap_failed=last.remap_failed
        )


class GpuMonitor:
    """Reads the sampler, and restarts it if it ends. For one thread; never waits for NVML."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.absent: str | None = None
        self.version_mismatch = False  # of NVIDIA's library and driver, as the reason for `absent`
        self.driver: str | None = None
        self._open: Callable[[], Source] = lambda: ChildSampler(environ)
        self._host = os.uname().nodename
        self._records: dict[int, _GpuRecord] = {}
        self._source: Source | None = None
        self._kernel_log = KernelLog()
        self._starts = 0
        self._reset()
        hidden = environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
        if hidden in ("", "NoDevFiles") or hidden.startswith("-"):
            self._give_up("CUDA_VISIBLE_DEVICES hides every GPU")
        else:
            self._start()

    def read_from(self, open_source: Callable[[], Source]) -> None:
        """Replace the sampler with one from `open_source`, which also serves for its restarts."""
        self._stop()
        self._open = open_source
        self._starts = 0
        self.absent = None
        self._start()

    @property
    def ready(self) -> bool:
        """Says whether there is nothing more to wait for, since the start or the last `refresh`."""
        self._receive()
        return self._source is None or self._answered >= self._requests or self._unresponsive

    def refresh(self) -> None:
        """Ask for a reading now: the fault that killed a job may be newer than the last reading."""
        if self._source:
            self._requests += self._source.ask()

    def poll(self) -> tuple[GpuSample, ...]:
        return self._samples(history=False)

    def evidence(self) -> tuple[GpuSample, ...]:
        self.refresh()  # too late for this evidence, but in time for the check before a restart
        return self._samples(history=True)

    def close(self) -> None:
        self._stop()
        self._kernel_log.close()

    @property
    def _unresponsive(self) -> bool:
        limit = UNRESPONSIVE_S if self._heard else START_S
        return self._source is not None and self._silent_s >= limit

    def _samples(self, history: bool) -> tuple[GpuSample, ...]:
        self._receive()
        now = monotonic()
        silent = self._unresponsive
        if silent and not self._records:  # it blocked before it had listed its GPUs
            return (GpuSample(0, host=self._host, unresponsive=True),)
        if self._answered < 0 and self._starts == 1 and not silent:
            return ()  # a first round that is half done would read as missing sensors
        return tuple(
            replace(
                record.unread() if silent else record.latest,
                host=self._host,
                unresponsive=silent,
                blocking=silent and index == self._asking,
                xids=tuple(
                    Xid(code, _age(now, at), code in record.fatal_xids or None)
                    for code, at in record.xids.items()
                ),
                history=record.history.points(now) if history else (),
            )
            for index, record in self._records.items()
        )

    def _reset(self) -> None:
        self._buffer = b""
        self._heard = False
        self._asking: int | None = None
        self._requests = 0
        self._answered = -1
        self._silent_s = 0.0
        self._polled_at = monotonic()

    def _start(self) -> None:
        self._reset()
        self._starts += 1
        try:
            self._source = self._open()
        except (OSError, ValueError) as error:
            self._give_up(f"the GPU sampler could not start: {error}")

    def _stop(self) -> None:
        source = self._source
        self._source = None
        if source:
            source.close()

    def _give_up(self, reason: str) -> None:
        self._stop()
        if not self._records:
            self.absent = reason

    def _receive(self) -> None:
        now = monotonic()
        self._silent_s += min(now - self._polled_at, LONGEST_TICK_S)
        self._polled_at = now
        for _ in range(MAX_READS):
            data = self._source.read() if self._source else b""
            if data is None:
                self._sampler_ended()
            if not data:
                break
            *lines, self._buffer = (self._buffer[-MAX_LINE_BYTES:] + data).split(b"\n")
            for line in lines:
                with contextlib.suppress(ValueError):
                    self._handle(decode(line, SamplerMessage))
        for address, xid in self._kernel_log.xids() if self._records else ():
            for record in self._records.values():
                if pci_address(record.facts.pci) == address:
                    record.xids[xid.code] = now
                    record.fatal_xids |= {xid.code} if xid.fatal else set()

    def _sampler_ended(self) -> None:
        self._stop()
        for record in self._records.values():
            record.latest = record.unread()
        if self._starts < MAX_STARTS:
            self._start()
        else:
            self._give_up("the GPU sampler keeps ending; see whether nvidia-smi works")

    def _handle(self, message: SamplerMessage) -> None:
        self._heard = True
        self._silent_s = 0.0
        self._asking = message.asking
        self.driver = message.driver or self.driver
        if message.absent:
            self.version_mismatch = message.mismatch
            self._give_up(message.absent)
        for facts in message.found:
            if 0 <= facts.index < MAX_GPUS:
                self._records.setdefault(facts.index, _GpuRecord(facts))
        if message.gpu and (record := self._records.get(message.gpu.index)):
            record.latest = message.gpu
            record.history.add(message.at, message.gpu)
        for index, code in message.xids:
            if index in self._records and 0 <= code < MAX_XID:
                self._records[index].xids[code] = message.at
        if message.answered is not None:
            self._answered = message.answered


def _age(now: float, at: float) -> float:
    return round(max(0.0, now - at), 1)
