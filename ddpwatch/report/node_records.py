"""Counts the hardware faults in the kept runs, by host and by part."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from ddpwatch.model import EventName, Level, decode
from ddpwatch.report import run_finder

EXPIRY_S = 14 * 86400.0
MOST_TO_AVOID = 8
_COUNTED = (EventName.GPU_FAULT, EventName.GPU_HOT, EventName.LINK_FAULT, EventName.NODE_EXCLUDED)
_MARKS = tuple(f'"event":"{name}"'.encode() for name in (*_COUNTED, EventName.JOB_STARTED))


@dataclass(frozen=True, slots=True)
class _HostEvent:
    timestamp: datetime
    level: str
    event: str
    node: str
    message: str
    host: str | None = None
    machine: str | None = None
    gpu_index: int | None = None
    gpu_uuid: str | None = None
    device: str | None = None
    port: int | None = None

    @property
    def part(self) -> str:
        if self.gpu_index is not None:
            return f"GPU {self.gpu_index}" + (f" ({self.gpu_uuid})" if self.gpu_uuid else "")
        return f"{self.device} port {self.port}" if self.device else "node"

    @property
    def is_grave(self) -> bool:
        """Heat is the room's as often as the node's."""
        is_error = self.level == Level.ERROR and self.event != EventName.GPU_HOT
        return is_error or self.event == EventName.NODE_EXCLUDED


@dataclass(slots=True)
class NodeRecord:
    host: str
    last_at: datetime
    last: str
    is_pod: bool = False  # if so, `host` is the Kubernetes node that its pods ran on
    faults: Counter[tuple[str, str]] = field(default_factory=Counter)  # by part and event
    grave: int = 0
    avoid: bool = False


def _events(run: Path) -> Iterator[_HostEvent]:
    with contextlib.suppress(OSError):
        for line in run_finder.read_file(run / run_finder.EVENTS).splitlines():
            if any(mark in line for mark in _MARKS):
                with contextlib.suppress(ValueError):
                    yield decode(line, _HostEvent)


def _is_counted(event: _HostEvent) -> bool:
    """A GPU's fault that is only a warning, such as Xid 13, is usually the script's."""
    is_scripts = event.event == EventName.GPU_FAULT and event.level != Level.ERROR
    return event.event in _COUNTED and not is_scripts


def count(runs: Iterable[Path], now: datetime) -> list[NodeRecord]:
    """Lists the hosts that have had a fault lately, worst first."""
    logged = (event for run in runs for event in _events(run) if event.timestamp.tzinfo)
    recent = [event for event in logged if (now - event.timestamp).total_seconds() < EXPIRY_S]
    machines = {event.node: event.machine for event in recent if event.machine}
    records: dict[str, NodeRecord] = {}
    for event in sorted(filter(_is_counted, recent), key=lambda event: event.timestamp):
        name = event.host or event.node
        host = machines.get(name, name)
        at = event.timestamp.astimezone(timezone.utc)
        record = records.setdefault(host, NodeRecord(host, at, event.message, name in machines))
        record.last_at = at
        record.last = event.message
        record.faults[event.part, event.event] += 1
        record.grave += event.is_grave
    ordered = sorted(records.values(), key=lambda r: (r.grave, r.last_at), reverse=True)
    # What strikes most hosts is a driver's or a switch's fault, and no reason to avoid them.
    hosts = {machines.get(event.node, event.node) for event in recent}
    for record in ordered[: min(MOST_TO_AVOID, max(1, len(hosts) // 2))]:
        record.avoid = record.grave > 0
    return ordered
