"""Follows the ports that a job uses, and ties a port's fault to the ranks that stall."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ddpwatch.model import Cause, Event, EventName, Level, Snapshot, Verdict
from ddpwatch.model.links import LinkFault, PortReading

USED_BYTES = 256 << 10  # an idle port carries some of the fabric's own traffic
USED_BYTES_PER_S = 16 << 10
BEFORE_STALL_S = 30.0
QUIET_S = 60.0  # without a fault, after which the next is another episode
_TRAFFIC = ("port_xmit_data", "port_rcv_data")  # in units of 4 bytes
_FAULTS = {
    "link_downed": "went down and came back",
    "local_link_integrity_errors": "has physical errors",
    "excessive_buffer_overrun_errors": "has overrun its buffers",
}
_OF_THE_NETWORK = (
    Cause.COLLECTIVE_NEVER_ENDS,
    Cause.COLLECTIVE_TIMEOUT,
    Cause.CONNECTION_BLOCKED,
    Cause.INFINIBAND_ERROR,
    Cause.NCCL_ERROR,
    Cause.NETWORK_CONFIGURATION,
    Cause.PEER_LOST,
    Cause.UNRECORDED_WAIT,
)


@dataclass(slots=True)
class _Port:
    last: PortReading
    moved: int = 0  # bytes, while it was active and busy
    fault: str | None = None
    began_at: float = 0.0
    faulted_at: float = 0.0


class Links:
    """It is told of each reading during one attempt. It has no clock, and does no I/O."""

    def __init__(self) -> None:
        self._ports: dict[tuple[str, int], _Port] = {}
        self._at: float | None = None
        self.bytes_per_s = 0.0  # of every job on this node

    def update(self, now: float, readings: Sequence[PortReading]) -> list[Event]:
        passed_s = max(1e-3, now - (now if self._at is None else self._at))
        self._at = now
        self.bytes_per_s = 0.0
        present = {(reading.device, reading.port): reading for reading in readings}
        # A card that has fallen off the bus takes its ports with it.
        gone = {key: PortReading(*key, False) for key in self._ports.keys() - present.keys()}
        events = []
        for key, reading in (present | gone).items():
            port = self._ports.setdefault(key, _Port(reading))
            if event := self._follow(now, passed_s, port, reading):
                events.append(event)
        return events

    def _follow(self, now: float, passed_s: float, port: _Port, new: PortReading) -> Event | None:
        old = port.last
        port.last = new
        # A counter that falls has been reset, and one at its maximum stays there.
        rises = {name: max(0, n - old.counters.get(name, n)) for name, n in new.counters.items()}
        moved = 4 * sum(rises.get(name, 0) for name in _TRAFFIC)
        self.bytes_per_s += moved / passed_s
        if old.is_active and moved >= USED_BYTES_PER_S * passed_s:
            port.moved += moved
        risen = (reason for name, reason in _FAULTS.items() if rises.get(name))
        reason = "is down" if new.is_active is False else next(risen, None)
        if reason is None or port.moved < USED_BYTES:
            return None
        is_new = port.fault is None or now - port.faulted_at > QUIET_S
        port.fault = reason
        port.faulted_at = now
        if not is_new:
            return None
        port.began_at = now
        fault = LinkFault(new.device, new.port, reason, new.is_active is False)
        fields = {"device": new.device, "port": new.port, "reason": reason}
        message = f"{describe(fault)}, and it has carried traffic during this job"
        return Event(
            EventName.LINK_FAULT, message, fields, None if fault.is_down else Level.WARNING
        )

    def faults(self, now: float) -> tuple[LinkFault, ...]:
        found = []
        for (device, number), port in self._ports.items():
            is_down = port.last.is_active is False
            if port.fault:
                reason = _FAULTS["link_downed"] if port.fault == "is down" else port.fault
                age_s = round(now - port.faulted_at, 3)
                found.append(
                    LinkFault(device, number, "is down" if is_down else reason, is_down, age_s)
                )
        return tuple(found)


def describe(fault: LinkFault) -> str:
    on_host = f" on {fault.host}" if fault.host else ""
    return f"port {fault.port} of {fault.device}{on_host} {fault.reason}"


def at_fault(verdict: Verdict, snapshot: Snapshot) -> list[LinkFault]:
    """Lists the faults that can explain this verdict. A link explains no mismatch or exception."""
    if verdict.cause not in _OF_THE_NETWORK:
        return []
    window_s = verdict.stalled_s + BEFORE_STALL_S
    return [link for link in snapshot.links if link.is_down or link.age_s <= window_s]


def explain(verdict: Verdict, snapshot: Snapshot) -> Verdict:
    faults = at_fault(verdict, snapshot)
    if not faults:
        return verdict
    advice = (
        f"Check that port, its cable and its switch: `ibstat {faults[0].device}` shows its state."
    )
    verdict = replace(
        verdict, link="; ".join(map(describe, faults[:3])), advice=f"{verdict.advice} {advice}"
    )
    nodes = {fault.node for fault in faults}
    suspects = {rank.rank for rank in snapshot.ranks if rank.node in nodes}
    # A fault that most nodes share is a switch's.
    is_rare = len(nodes) == 1 or 2 * len(nodes) < len({rank.node for rank in snapshot.ranks})
    if verdict.culprits or not is_rare or len(suspects) == len(snapshot.ranks):
        return verdict
    waiting = sorted({*verdict.waiting, *verdict.suspects} - suspects)
    return replace(verdict, suspects=tuple(sorted(suspects)), waiting=tuple(waiting))
