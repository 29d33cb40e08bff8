"""Where the ranks made their recent collectives, and the first at which they differ."""

from dataclasses import dataclass

from ddpwatch.model.failures import Frame

Spans = tuple[tuple[int, int, int], ...]
"""Ranks in order, as arguments of `range`: a list per rank would grow with the world squared."""


@dataclass(frozen=True, slots=True)
class CallSite:
    name: str  # of the operation
    frames: tuple[Frame, ...] = ()  # innermost first; none on a thread that runs no Python

    @property
    def in_background(self) -> bool:
        """Says whether a thread other than the main one made the call."""
        return bool(self.frames) and self.frames[-1].file.endswith("/threading.py")


@dataclass(frozen=True, slots=True)
class GroupCalls:
    name: str
    spans: Spans
    first: int  # the sequence number of calls[0]
    calls: tuple[int, ...]  # indices of sites, oldest first
    sizes: tuple[int, ...] = ()  # the elements in each of the last few
    default: bool = False
    store: str = ""
    foreign: bool = False


@dataclass(frozen=True, slots=True)
class CallHistory:
    sites: tuple[CallSite, ...] = ()
    groups: tuple[GroupCalls, ...] = ()


@dataclass(frozen=True, slots=True)
class Callers:
    ranks: Spans
    site: CallSite


@dataclass(frozen=True, slots=True)
class FirstDifference:
    """The collective from which on the ranks of a group were out of step."""

    group: str  # as a summary names it
    seq: int
    sides: tuple[Callers, ...]
    undecided: int = 0  # members whose call there is not known
    later: int = 0  # the most collectives that a member has made since
