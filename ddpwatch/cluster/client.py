"""This node's end of the exchange: it posts a status, and keeps the latest of what it reads.

The loop sets `status` and reads the other attributes. The link's thread replaces each of those
whole and never changes one in place, so neither side waits for the other.
"""

import secrets
import time
from dataclasses import replace

from ddpwatch.cluster import packing
from ddpwatch.cluster.codec import MAX_BYTES, MessageCodec, Unreadable
from ddpwatch.cluster.members import LOST_S, Answer, Member
from ddpwatch.cluster.store import BLANK, LONGEST_TICK_S, Store, StoreConnection
from ddpwatch.model import Snapshot
from ddpwatch.model.nodes import ClusterState, NodeConfig, NodeStage, NodeStatus

PERIOD_S, LONGEST_PERIOD_S = 0.25, 2.0
NODES_A_SECOND = 1000  # statuses that a healthy job asks the store to take
DEFER_S = 2.0  # the store's own node gets this long to become the leader
STALE_S = 90.0  # a loop that has posted nothing for so long must not seem alive
DESERTED_S = 1.5
BATCH = 64
_GONE = (NodeStage.LEFT, NodeStage.AWAY)


class ClusterClient:
    def __init__(
        self,
        config: NodeConfig,
        token: str | None,
        status: NodeStatus,
        restarts: int,
        spare: range = range(0),
    ) -> None:
        """`spare` are the indexes of nodes that an elastic job no longer has."""
        self._spare = spare
        self.config, self._codec = config, MessageCodec(token)
        self._status, self._posted_at = status, time.monotonic()
        self._restarts = restarts
        self._ledger_key = f"ddpwatch/{config.job}/ledger-{self._codec.dialect}"
        self._details = self._details_sent = BLANK
        self._proposal: tuple[ClusterState | None, ClusterState] | None = None
        self._raw: dict[int, bytes] = {}
        self._unpacker, self._unpacking = packing.Unpacker(), 0
        self._beat, self._traded_at, self._leaderless_s = (
            secrets.randbits(32),
            time.monotonic(),
            0.0,
        )
        self._store: Store | None = None
        self.state: ClusterState | None = None
        self.members: dict[int, Member] = {}  # all others for the leader; else only the leader
        self.answers: dict[int, Answer] = {}
        self.unreadable: dict[int, str] = {}
        self.led_s = 0.0
        self.sent: NodeStatus | None = None
        self.connection = StoreConnection(config, self.trade)

    @property
    def status(self) -> NodeStatus:
        return self._status

    def post(self, status: NodeStatus, *, urgent: bool = False) -> None:
        self._status, self._posted_at = status, time.monotonic()
        if urgent:
            self.connection.wake()

    def answer(self, number: int, snapshot: Snapshot, world: int) -> None:
        key = self._key("details", self.config.index)
        data = self._codec.seal(key, packing.pack(number, snapshot, world))
        if len(data) > MAX_BYTES:
            data = self._codec.seal(key, packing.pack(number, snapshot, world, thin=True))
        self._details = data[: MAX_BYTES + 1]
        self.post(replace(self._status, answered=number), urgent=True)

    def propose(self, before: ClusterState, after: ClusterState) -> None:
        """It has happened once `ledger` says so. It does not if another change came first."""
        self._proposal = before, after
        self.connection.wake()

    @property
    def proposing(self) -> bool:
        return self._proposal is not None

    @property
    def leads(self) -> bool:
        state = self.state
        own = self.config.index, self._status.attempt
        return state is not None and (state.leader, state.attempt) == own

    @property
    def leader(self) -> Member | None:
        """The leader, if that is another node and it has been heard from."""
        state = self.state
        return None if state is None or state.leader is None else self.members.get(state.leader)

    @property
    def cut_off(self) -> bool:
        return self.connection.silent_s >= (DESERTED_S if self.deserted else LOST_S)

    @property
    def deserted(self) -> bool:
        """The store's node has said that it is going, so its silence is no passing fault."""
        return any(m.status.hosts and m.status.stage in _GONE for m in self.members.values())

    def all_past(self, *stages: NodeStage) -> bool:
        """For the leader: whether no node that can be heard is still in one of these stages."""
        attempt = self._status.attempt
        return self.led_s > 0 and not any(
            member.present and member.status.attempt <= attempt and member.status.stage in stages
            for member in self.members.values()
        )

    def _key(self, kind: str, index: int) -> str:
        return f"ddpwatch/{self.config.job}/{kind}/{index}"

    def trade(self, store: Store) -> float:
        """One round with the store. Returns how long to rest."""
        now = time.monotonic()
        period_s = min(LONGEST_PERIOD_S, max(PERIOD_S, self.config.count / NODES_A_SECOND))
        passed_s, self._traded_at = min(now - self._traded_at, period_s + LONGEST_TICK_S), now
        if store is not self._store:
            self._store, self._details_sent = store, b""
        alive = now - self._posted_at < STALE_S or self._status.stage is NodeStage.STOPPING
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
        command = (leader.status if leader else self._status).command
        busy = self.state is None or self.state.result or (command and command.ask)
        return period_s / 3 if busy else period_s

    def _send(self, store: Store) -> None:
        status, index = self._status, self.config.index
        details = BLANK if status.answered is None else self._details
        self._beat += 1
        key = self._key("status", index)
        values = {} if details is self._details_sent else {self._key("details", index): details}
        store.write(
            {
                **values,
                key: self._codec.seal(
                    key, replace(status, beat=self._beat, hosts=self.config.hosts)
                ),
            }
        )
        self._details_sent, self.sent = details, status

    def _settle(self, store: Store, *, claim: bool) -> None:
        """Read the ledger, and make the change that is wanted of it."""
        key = self._ledger_key
        (raw,) = store.read([key])
        state, forged = self._read_ledger(raw)
        proposal = self._proposal
        wanted = proposal[1] if proposal and proposal[0] == state else None
        wanted = wanted or (self._claim(state) if claim else None)
        wanted = wanted or (state if forged and self.leads else None)
        if wanted:
            state, _ = self._read_ledger(store.swap(key, raw, self._codec.seal(key, wanted)))
        before, self.state = self.state, state
        if (before and before.leader) != (state and state.leader):
            self._leaderless_s = self.led_s = 0.0
        if self._proposal is proposal:
            self._proposal = None

    def _read_ledger(self, raw: bytes) -> tuple[ClusterState | None, bool]:
        try:
            return None if raw == BLANK else self._codec.open(
                self._ledger_key, raw, ClusterState
            ), False
        except Unreadable:
            return self.state, True

    def _claim(self, state: ClusterState | None) -> ClusterState | None:
        """The store's node leads if it can, since nobody could lead without it."""
        config, status = self.config, self._status
        if status.stage in (NodeStage.STOPPING, *_GONE):
            return None
        turn_s = min(config.index, 8) * PERIOD_S
        if state is None or state.leader is None:
            if not config.hosts and self._leaderless_s < DEFER_S + turn_s:
                return None
            state = state or ClusterState(secrets.token_hex(8), status.attempt, self._restarts)
        elif state.leader == config.index or state != self.state:
            return None
        else:
            leader = self.members.get(state.leader)
            if leader and leader.status.stage is NodeStage.LEFT and state.final:
                return None  # it stays for as long as it leads, to keep the store up
            able = leader and leader.present and leader.status.attempt <= state.attempt
            if able or (not leader and self._leaderless_s < LOST_S + turn_s):
                return None
        return replace(state, leader=config.index) if state.attempt == status.attempt else None

    def _listen(self, store: Store, passed_s: float) -> None:
        leads, state, config = self.leads, self.state, self.config
        wanted = range(config.count) if leads else [state.leader] if state else []
        indexes = [index for index in wanted if index not in (None, config.index)]
        keys = {index: self._key("status", index) for index in indexes if index is not None}
        members, unreadable = {}, dict(self.unreadable)
        for (index, key), raw in zip(keys.items(), store.read(list(keys.values())), strict=True):
            member = self.members.get(index)
            member = member and Member(index, member.status, member.unheard_s + passed_s)
            if raw not in (BLANK, self._raw.get(index)):
                try:
                    status = self._codec.open(key, raw, NodeStatus)
                    # Between two attempts of an elastic job, an index may change hands.
                    if config.least is None or status.attempt == self._status.attempt:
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
        command = self._status.command
        number = command.ask.number if self.leads and command and command.ask else 0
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
                    details = self._codec.open(key, raw, packing.Details)
                    if details.number == number:
                        answers[index] = Answer(number, self._unpacker.unpack(details), at)
                except ValueError:
                    continue  # withdrawn or overwritten meanwhile; the wait for it is bounded
            self.answers = {**self.answers, **answers}
            self.connection.rounds += 1  # a long fetch is no silence
