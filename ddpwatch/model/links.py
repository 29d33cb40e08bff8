"""InfiniBand and RoCE ports."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class PortReading:
    """A counter that can't be read is left out, and so is a state."""

    device: str
    port: int
    is_active: bool | None = None
    counters: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class LinkFault:
    """A fault of a port that has carried traffic during this attempt."""

    device: str
    port: int
    reason: str
    is_down: bool  # still
    age_s: float = 0.0
    node: int | None = None
    host: str = ""
