"""This node's end of the exchange: it posts a status, and keeps the latest of what it reads.

The loop sets `status` and reads the other attributes. The link's thread replaces each of those
whole and never changes one in place, so neither side waits for the other.
"""

import secrets
import time
from dataclasses import replace

from ddpwatch.cluster import packing
from ddpwatch.cluster.envelope import MAX_BYTES, Sealer, Unreadable
from ddpwatch.cluster.link import BLANK, LONGEST_TICK_S, Link, Store
from ddpwatch.cluster.members import LOST_S, Answer, Member
from ddpwatch.model import Snapshot
from ddpwatch.model.nodes import Ledger, Seat, Stage, Status

PERIOD_S, LONGEST_PERIOD_S = 0.25, 2.0
NODES_A_SECOND = 1000  # statuses that a healthy job asks the store to take
DEFER_S = 2.0  # the store's own node gets this long to become the leader
STALE_S = 90.0  # a loop that has posted nothing for so long must not seem alive
DESERTED_S = 1.5
BATCH = 64
_GONE = (Stage.LEFT, Stage.AWAY)


class Exchange:
    def __init__(
        self, seat: Seat, token: str | None, status: Status, restarts: int, spare: range = range(0)
    ) -> None:
        """`spare` are the indexes of nodes that an elastic job no longer has."""
        self._spare = spare
        self.seat, self._sealer = seat, Sealer(token)
        self._status, self._posted_at = status, time.monotonic()
        self._restarts = restarts
        self._ledger_key = f"ddpwatch/{seat.job}/ledger-{self._sealer.dialect}"
        self._details = self._details_sent = BLANK
        self._proposal: tuple[Ledger | None, Ledger] | None = None
        self._raw: dict[int, bytes] = {}
        self._unpacker, self._unpacking = packing.Unpacker(), 0
        self._beat, self._traded_at, self._leaderless_s = (
            secrets.randbits(32),
            time.monotonic(),
            0.0,
        )
        self._store: Store | None = None
        self.ledger: Ledger | None = None
        self.members: dict[int, Member] = {}  # all others for the leader; else only the leader
        self.answers: dict[int, Answer] = {}
        self.unreadable: dict[int, str] = {}
        self.led_s = 0.0
        self.sent: Status | None = None
        self.link = Link(seat, self.trade)

    @property
    def status(self) -> Status:
        return self._status

    def post(self, status: Status, *, urgent: bool = False) -> None:
        self._status, self._posted_at = status, time.monotonic()
        if urgent:
            self.link.wake()

    def answer(self, number: int, snapshot: Snapshot, world: int) -> None:
        key = self._key("details", self.seat.index)
        data = self._sealer.seal(key, packing.pack(number, snapshot, world))
        if len(data) > MAX_BYTES:
            data = self._sealer.seal(key, packing.pack(number, snapshot, world, thin=True))
        self._details = data[: MAX_BYTES + 1]
        self.post(replace(self._status, answered=number), urgent=True)

    def propose(self, before: Ledger, after: Ledger) -> None:
        """It has happened once `ledger` says so. It does not if another change came first."""
        self._proposal = before, after
        self.link.wake()

    @property
    def proposing(self) -> bool:
        return self._proposal is not None

    @property
    def leads(self) -> bool:
        ledger = self.ledger
        own = self.seat.index, self._status.attempt
        return ledger is not None and (ledger.leader, ledger.attempt) == own

    @property
    def leader(self) -> Member | None:
        """The leader, if that is another node and it has been heard from."""
        ledger = self.ledger
        return None if ledger is None or ledger.leader is None else self.members.get(ledger.leader)

    @property
    def cut_off(self) -> bool:
        return self.link.silent_s >= (DESERTED_S if self.deserted else LOST_S)

    @property
    def deserted(self) -> bool:
        """The store's node has said that it is going, so its silence is no passing fault."""
        return any(m.status.hosts and m.status.stage in _GONE for m in self.members.values())

    def all_past(self, *stages: Stage) -> bool:
        """For the leader: whether no node that can be heard is still in one of these stages."""
        attempt = self._status.attempt
        return self.led_s > 0 and not any(
            member.present and member.status.attempt <= attempt and member.status.stage in stages
            for member in self.members.values()
        )

    def _key(self, kind: str, index: int) -> str:
        return f"ddpwatch/{self.seat.job}/{kind}/{index}"

    def trade(self, store: Store) -> float:
        """One round with the store. Returns how long to rest."""
        now = time.monotonic()
        period_s = min(LONGEST_PERIOD_S, max(PERIOD_S, self.seat.count / NODES_A_SECOND))
        passed_s, self._traded_at = min(now - self._traded_at, period_s + LONGEST_TICK_S), now
        if store is not self._store:
            self._store, self._details_sent = store, b""
        alive = now - self._posted_at < STALE_S or self._status.stage is Stage.STOPPING
        if alive:
            self._send(store)
        self._settle(store, claim=alive)
        self._listen(store, passed_s)
        self._collect(store)
        for index in self._spare if self.leads else ():
            store.delete(self._key("status", index))
            store.delete(self._key("details", index))
            self._spare = self._spare[1:]
        leader = self.leader
        orders = (leader.status if leader else self._status).orders
        busy = self.ledger is None or self.ledger.ruling or (orders and orders.ask)
        return period_s / 3 if busy else period_s

    def _send(self, store: Store) -> None:
        status, index = self._status, self.seat.index
        details = BLANK if status.answered is None else self._details
        self._beat += 1
        key = self._key("status", index)
        values = {} if details is self._details_sent else {self._key("details", index): details}
        store.write(
            {
                **values,
                key: self._sealer.seal(
                    key, replace(status, beat=self._beat, hosts=self.seat.hosts)
                ),
            }
        )
        self._details_sent, self.sent = details, status

    def _settle(self, store: Store, *, claim: bool) -> None:
        """Read the ledger, and make the change that is wanted of it."""
        key = self._ledger_key
        (raw,) = store.read([key])
        ledger, forged = self._read_ledger(raw)
        proposal = self._proposal
        wanted = proposal[1] if proposal and proposal[0] == ledger else None
        wanted = wanted or (self._claim(ledger) if claim else None)
        wanted = wanted or (ledger if forged and self.leads else None)
        if wanted:
            ledger, _ = self._read_ledger(store.swap(key, raw, self._sealer.seal(key, wanted)))
        before, self.ledger = self.ledger, ledger
        if (before and before.leader) != (ledger and ledger.leader):
            self._leaderless_s = self.led_s = 0.0
        if self._proposal is proposal:
            self._proposal = None

    def _read_ledger(self, raw: bytes) -> tuple[Ledger | None, bool]:
        try:
            return None if raw == BLANK else self._sealer.open(self._ledger_key, raw, Ledger), False
        except Unreadable:
            return self.ledger, True

    def _claim(self, ledger: Ledger | None) -> Ledger | None:
        """The store's node leads if it can, since nobody could lead without it."""
        seat, status = self.seat, self._status
        if status.stage in (Stage.STOPPING, *_GONE):
            return None
        turn_s = min(seat.index, 8) * PERIOD_S
        if ledger is None or ledger.leader is None:
            if not seat.hosts and self._leaderless_s < DEFER_S + turn_s:
                return None
            ledger = ledger or Ledger(secrets.token_hex(8), status.attempt, self._restarts)
        elif ledger.leader == seat.index or ledger != self.ledger:
            return None
        else:
            leader = self.members.get(ledger.leader)
            if leader and leader.status.stage is Stage.LEFT and ledger.final:
                return None  # it stays for as long as it leads, to keep the store up
            able = leader and leader.present and leader.status.attempt <= ledger.attempt
            if able or (not leader and self._leaderless_s < LOST_S + turn_s):
                return None
        return replace(ledger, leader=seat.index) if ledger.attempt == status.attempt else None

    def _listen(self, store: Store, passed_s: float) -> None:
        leads, ledger, seat = self.leads, self.ledger, self.seat
        wanted = range(seat.count) if leads else [ledger.leader] if ledger else []
        indexes = [index for index in wanted if index not in (None, seat.index)]
        keys = {index: self._key("status", index) for index in indexes if index is not None}
        members, unreadable = {}, dict(self.unreadable)
        for (index, key), raw in zip(keys.items(), store.read(list(keys.values())), strict=True):
            member = self.members.get(index)
            member = member and Member(index, member.status, member.unheard_s + passed_s)
            if raw not in (BLANK, self._raw.get(index)):
                try:
                    status = self._sealer.open(key, raw, Status)
                    # Between two attempts of an elastic job, an index may change hands.
                    if seat.least is None or status.attempt == self._status.attempt:
                        member, self._raw[index] = Member(index, status), raw
                except Unreadable as error:
                    unreadable[index] = str(error)
            if member:
                members[index] = member
        self._raw = {index: self._raw[index] for index in members}
        self.members, self.unreadable = members, unreadable
        self.led_s = self.led_s + passed_s if leads else 0.0
        self._leaderless_s = 0.0 if leads or self.leader else self._leaderless_s + passed_s

    def _collect(self, store: Store) -> None:
        """Fetch the details that answer our Ask."""
        orders = self._status.orders
        number = orders.ask.number if self.leads and orders and orders.ask else 0
        if number != self._unpacking:
            self._unpacker, self._unpacking, self.answers = packing.Unpacker(), number, {}
        due = [
            index
            for index, member in self.members.items()
            if member.status.answered == number and index not in self.answers
        ]
        for start in range(0, len(due), BATCH):
            keys = {index: self._key("details", index) for index in due[start : start + BATCH]}
            values, at, answers = store.read(list(keys.values())), time.monotonic(), {}
            for (index, key), raw in zip(keys.items(), values, strict=True):
                try:
                    details = self._sealer.open(key, raw, packing.Details)
                    if details.number == number:
                        answers[index] = Answer(number, self._unpacker.unpack(details), at)
                except ValueError:
                    continue  # withdrawn or overwritten meanwhile; the wait for it is bounded
            self.answers = {**self.answers, **answers}
            self.link.rounds += 1  # a long fetch is no silence
