"""Which node runs which ranks in the next attempt. A node's index is its seat."""

from dataclasses import dataclass

# Once this key is set, an agent that comes waits as a spare, and stays out of torch's rendezvous.
PULSE_KEY = "ddpwatch/{job}/pulse"


@dataclass(frozen=True, slots=True)
class Origin:
    """The one node on which a failure started."""

    node: int | None  # None in a job on one node
    host: str
    cause: str
    hardware: str | None = None  # what is broken there, if that was seen


@dataclass(frozen=True, slots=True)
class SeatLimits:
    """A job has these if its agents can change seats, which takes c10d's store."""

    least: int
    most: int
    wait_s: float = 0.0  # for how long too few nodes wait for another


@dataclass(frozen=True, slots=True)
class Spare:
    slot: int  # its number in the store
    host: str


@dataclass(frozen=True, slots=True)
class Move:
    """A seat goes to the node that had the seat `source`, or else to the spare in `slot`."""

    seat: int
    source: int | None = None
    slot: int | None = None


@dataclass(frozen=True, slots=True)
class Streak:
    """The latest failures, all of which started on one node and had one cause."""

    node: int
    cause: str
    failures: int = 1
    former_seat: int | None = None  # set once the node has been given other ranks


@dataclass(frozen=True, slots=True)
class Seating:
    """It lists only what has changed since the last attempt, so its size does not grow."""

    count: int
    moves: tuple[Move, ...] = ()
    vacated: tuple[int, ...] = ()  # the last attempt's seats whose nodes now have none
    retired: tuple[int, ...] = ()  # of those, the ones that were excluded
    excluded: tuple[str, ...] = ()  # hosts, in this whole run
    streak: Streak | None = None
    wandering: tuple[str, ...] = ()  # the causes that have started on more than one node


@dataclass(frozen=True, slots=True)
class SpareStatus:
    host: str
    beat: int
    available: bool  # False once it is leaving


@dataclass(frozen=True, slots=True)
class Summons:
    """Tells a spare its seat."""

    secret: bytes
    epoch: str
    attempt: int
    seat: int
    count: int


@dataclass(frozen=True, slots=True)
class Pulse:
    """Shows the spares that the job lives, and at last how it has ended."""

    epoch: str
    beat: int
    exit_code: int | None = None
