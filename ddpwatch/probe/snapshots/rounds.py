"""How the ranks agree on the boundary of each snapshot, without waiting for each other.

A *round* begins with a *call*, which names a position a little ahead. The last rank to be ready
makes it, or any rank that is told to stop. Each rank writes its part at the first boundary from
there on, or declines if it has passed that, and then reports. The set is whole if all wrote at
the same place. No round begins before the last one is settled, so a whole set is never written
over until there is another.

Timing decides only how soon a round succeeds, and never whether its set is right.
"""

from __future__ import annotations

from time import monotonic, sleep
from typing import Any, Callable, NamedTuple

from .peers import Peers

_FAILED = 1 << 32  # added to the count of reports by a rank that has no part


class RoundCall(NamedTuple):
    position: list[int]
    keep: bool  # the watchdog is to write this set to disk


class Rounds:
    """One rank's view. `advance` talks to the store, so it runs on a thread that may block.

    The training thread sets `ready`, `proposal` and `refusal`, and calls `report`.
    """

    def __init__(
        self, peers: Peers, share: Callable[[int, bool], bool], settled: Callable[[bool], None]
    ) -> None:
        """`share` hands a part to another node, and returns False if it must be called again."""
        self._peers = peers
        self._share = share
        self._settled = settled
        self.number = 1
        self.call: RoundCall | None = None  # one that this rank has yet to answer
        self.ready = self.urgent = False
        self.proposal = RoundCall([], False)
        self.latest: list[int] = []  # the furthest position that an urgent rank will wait for
        self._called_off = 0
        self.refusal: str | None = None
        self._answer: list[str | None] = []  # where this rank wrote, or None if it did not
        self._said_ready = self._reported = self._answered = self._good = False

    @property
    def is_open(self) -> bool:
        """Says whether this rank has answered a call whose outcome it does not know yet."""
        return bool(self._answer) or self._answered

    def report(self, place: str | None) -> None:
        self._answer = [place]
        self.call = None

    def gather(self, place: str, limit_s: float) -> bool:
        """Waits until every rank has come to this place. The first to give up decides for all."""
        peers = self._peers
        verdict = self._name("go")
        if peers.add(self._name(f"come/{place}"), 1) == peers.size:
            return bool(peers.first(verdict, True))
        deadline = monotonic() + limit_s
        while not peers.has(verdict) and monotonic() < deadline:
            sleep(0.001)
        return bool(peers.first(verdict, False))

    def _name(self, what: str, ago: int = 0) -> str:
        return f"round/{self.number - ago}/{what}"

    def advance(self) -> None:
        peers = self._peers
        if self.refusal or peers.has("refusal"):
            self.refusal = peers.first("refusal", self.refusal)
            return
        if self._answer:
            (place,) = self._answer
            self._good = place is not None and peers.first(self._name("place"), place) == place
            self._answered = True
            self._answer = []
        if self._answered and not self._settle():
            return
        if call := self.call:
            if self.urgent and call.position > self.latest:
                peers.put(self._name("off"), True)
            self._called_off = self.number if peers.has(self._name("off")) else 0
        elif not self._answer:
            self._listen()

    @property
    def is_called_off(self) -> bool:
        """A call is too far ahead for a stop if the steps have become much slower since."""
        return self._called_off == self.number

    def _settle(self) -> bool:
        peers = self._peers
        if not self._reported:
            if not self._share(self.number, self._good):
                return False
            peers.add(self._name("reports"), 1 if self._good else 1 + _FAILED)
            self._reported = True
        failures, reports = divmod(peers.add(self._name("reports"), 0), _FAILED)
        if reports < peers.size:
            return False
        self._settled(not failures)
        if not peers.rank:  # every rank has reported, so all are done with the round before
            keys = ("call", "ready", "go", "off", "place", "reports")
            peers.forget(*(self._name(what, ago=1) for what in keys))
        self.number += 1
        self._said_ready = self._reported = False
        self._answered = False
        return True

    def _listen(self) -> None:
        peers = self._peers
        calls = self.urgent
        if self.ready and not self._said_ready:
            self._said_ready = True
            calls = peers.add(self._name("ready"), 1) == peers.size or calls
        found: Any = None
        if calls:
            found = peers.first(self._name("call"), self.proposal)
        elif peers.has(self._name("call")):
            found = peers.get(self._name("call"))
        self.call = RoundCall(*found) if found else None
