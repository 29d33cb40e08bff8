"""This node's reads and writes of the store. cluster/state.py decides what to write."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from ddpwatch.cluster import packing
from ddpwatch.cluster.codec import MAX_BYTES, MessageCodec, Unreadable
from ddpwatch.cluster.keyring import Keyring
from ddpwatch.cluster.members import LOST_S, Answer, Member
from ddpwatch.cluster.spares import Bench
from ddpwatch.cluster.state import ClusterView, after_round, claim_leadership, free_places, seat_all
from ddpwatch.cluster.store import BLANK, LONGEST_TICK_S, Store, StoreConnection
from ddpwatch.model import Snapshot
from ddpwatch.model.nodes import ClusterState, NodeConfig, NodeStage, NodeStatus

PERIOD_S = 0.25
LONGEST_PERIOD_S = 2.0
NODES_A_SECOND = 1000  # statuses that a healthy job asks the store to take
STALE_STATUS_S = 90.0  # a node whose loop has posted nothing for so long must not seem alive
CLOSED_STORE_S = 1.5
BATCH = 64


class ClusterClient:
    """The loop calls `post`, `answer` and `propose`, which never block, and reads `view`.

    The connection's thread calls `sync`, which replaces `view` once in each round.
    """

    def __init__(
        self,
        config: NodeConfig,
        keyring: Keyring,
        status: NodeStatus,
        restarts: int,
        stale_indexes: range = range(0),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`stale_indexes` are of nodes that an elastic job has lost; their keys are deleted."""
        self.config = config
        self.status = status
        self.view = ClusterView(config)
        self._restarts = restarts
        self._stale_indexes = stale_indexes
        self._clock = clock
        self._keyring = keyring
        self.bench = Bench(config.job, keyring) if config.seats else None
        self._state_key = f"ddpwatch/{config.job}/state-{keyring.dialect}"
        self._posted_at = self._synced_at = clock()
        self._details = self._details_sent = BLANK
        self._proposal: tuple[ClusterState | None, ClusterState] | None = None
        self._unpacker = packing.Unpacker()
        self._request_number = 0
        self._beat = secrets.randbits(32)
        self._store: Store | None = None
        self.connection = StoreConnection(config, self.sync)
        self.connection.start()

    @property
    def _codec(self) -> MessageCodec:
        assert self._keyring.codec
        return self._keyring.codec

    def post(self, status: NodeStatus, *, urgent: bool = False) -> None:
        self.status = status
        self._posted_at = self._clock()
        if urgent:
            self.connection.wake()

    def answer(self, number: int, snapshot: Snapshot, world: int) -> None:
        key = self._key("details", self.config.index)
        data = self._codec.seal(key, packing.pack(number, snapshot, world))
        if len(data) > MAX_BYTES:
            data = self._codec.seal(key, packing.pack(number, snapshot, world, thin=True))
        self._details = data[: MAX_BYTES + 1]
        self.post(replace(self.status, answered=number), urgent=True)

    def propose(self, before: ClusterState | None, after: ClusterState | None) -> None:
        """It has taken effect once `view` shows it. It never does if another change came first."""
        if after:
            self._proposal = before, after
            self.connection.wake()

    @property
    def proposing(self) -> bool:
        return self._proposal is not None

    @property
    def leads(self) -> bool:
        return self.view.leads(self.status)

    @property
    def cut_off(self) -> bool:
        if self.view.store_is_closing:
            return self.connection.silent_s >= CLOSED_STORE_S
        # A node that has been started again is admitted once its former self counts as lost.
        is_applying = self._store is not None and self._keyring.codec is None
        return self.connection.silent_s >= (2 * LOST_S if is_applying else LOST_S)

    def _key(self, kind: str, index: int) -> str:
        return f"ddpwatch/{self.config.job}/{kind}/{index}"

    def sync(self, store: Store) -> float | None:
        """Makes one round with the store."""
        now = self._clock()
        view = self.view
        proposal = self._proposal
        own = self.status
        period_s = min(LONGEST_PERIOD_S, max(PERIOD_S, self.config.count / NODES_A_SECOND))
        passed_s = min(now - self._synced_at, period_s + LONGEST_TICK_S)
        self._synced_at = now
        if store is not self._store:
            self._store = store
            self._details_sent = b""
        # Agents end when their store does, so for them no other can come in its place.
        restarts = 0 if self.config.world else self.connection.store_restarts
        if self._keyring.enter(store, self.config.index, restarts) is None:
            return None
        alive = now - self._posted_at < STALE_STATUS_S or own.stage is NodeStage.STOPPING
        if alive:
            self._write_status(store, own)
            view = replace(view, sent=own)
        state = self._update_state(store, own, proposal, may_claim=alive)
        leads = replace(view, state=state).leads(own)
        indexes = range(self.config.count) if leads else [state.leader] if state else []
        heard, unreadable = self._read_statuses(store, indexes)
        view = after_round(view, own, state, heard, passed_s)
        answers = self._read_answers(store, view, own)
        view = self._tend_places(store, view, own, passed_s)
        self.view = replace(view, answers=answers, unreadable={**view.unreadable, **unreadable})
        if self._proposal is proposal:
            self._proposal = None
        for index in self._stale_indexes if leads else ():
            store.delete(self._key("status", index))
            store.delete(self._key("details", index))
            self._stale_indexes = self._stale_indexes[1:]
        command = (view.leader.status if view.leader else self.status).command
        busy = state is None or state.result or (command and command.request)
        return period_s / 3 if busy else period_s

    def _tend_places(
        self, store: Store, view: ClusterView, own: NodeStatus, passed_s: float
    ) -> ClusterView:
        """Admits the nodes that are still missing, and keeps track of the spares."""
        keyring = self._keyring
        state = view.state
        config = self.config
        if state and state.seating and (config.seats or config.min_nodes is None):
            keyring.is_closed = True
        is_leaderless = state is None or state.leader is None
        if view.led_s or (keyring.is_founder and is_leaderless):
            keyring.admit(store, free_places(view, own))
        if self.bench and state and view.leads(own):
            return replace(view, spares=self.bench.sync(store, state, passed_s))
        return view

    def _write_status(self, store: Store, own: NodeStatus) -> None:
        details = BLANK if own.answered is None else self._details
        index = self.config.index
        self._beat += 1
        values = {} if details is self._details_sent else {self._key("details", index): details}
        key = self._key("status", index)
        values[key] = self._codec.seal(
            key, replace(own, beat=self._beat, hosts_store=self.config.hosts_store)
        )
        store.write(values)
        self._details_sent = details

    def _update_state(
        self,
        store: Store,
        own: NodeStatus,
        proposal: tuple[ClusterState | None, ClusterState] | None,
        *,
        may_claim: bool,
    ) -> ClusterState | None:
        """Reads the state, and tries the one change that this node wants. Returns what stands."""
        key = self._state_key
        (raw,) = store.read([key])
        state, forged = self._open_state(raw)
        wanted = proposal[1] if proposal and proposal[0] == state else None
        if wanted is None and may_claim:
            first = ClusterState(secrets.token_hex(8), own.attempt, self._restarts)
            wanted = claim_leadership(self.view, own, state, first) or seat_all(
                self.view, own, state
            )
        wanted = wanted or (state if forged and self.view.leads(own) else None)
        if wanted:
            wanted = replace(wanted, version=state.version + 1 if state else 0)
            before = state
            state, _ = self._open_state(store.swap(key, raw, self._codec.seal(key, wanted)))
            if self.bench and before and state == wanted and wanted.attempt > before.attempt:
                self.bench.summon(store, wanted)
        return state

    def _open_state(self, raw: bytes) -> tuple[ClusterState | None, bool]:
        """Returns the state, and whether it was forged or replayed.

        If it was, the last sound state is returned in its place.
        """
        known = self.view.state
        if raw == BLANK:
            return None, False
        try:
            state = self._codec.open(self._state_key, raw, ClusterState)
        except Unreadable:
            return known, True
        is_old = known and known.epoch == state.epoch and state.version < known.version
        return (known, True) if is_old else (state, False)

    def _read_statuses(
        self, store: Store, indexes: Iterable[int | None]
    ) -> tuple[dict[int, Member | None], dict[int, str]]:
        """Returns each node's status if it is new, and the reason for each that can't be read."""
        keys = {
            i: self._key("status", i) for i in indexes if i is not None and i != self.config.index
        }
        heard: dict[int, Member | None] = dict.fromkeys(keys)
        unreadable = {}
        for (index, key), raw in zip(keys.items(), store.read(list(keys.values())), strict=True):
            known = self.view.members.get(index)
            if raw not in (BLANK, known and known.raw):
                try:
                    heard[index] = Member(index, self._codec.open(key, raw, NodeStatus), raw=raw)
                except Unreadable as error:
                    unreadable[index] = str(error)
        return heard, unreadable

    def _read_answers(self, store: Store, view: ClusterView, own: NodeStatus) -> dict[int, Answer]:
        """Returns the snapshots that answer this node's request, if it leads and has one open."""
        request = own.command.request if own.command and view.leads(own) else None
        number = request.number if request else 0
        if number != self._request_number:
            self._unpacker = packing.Unpacker()
            self._request_number = number
        answers = {index: old for index, old in view.answers.items() if old.number == number}
        due = [
            i for i, m in view.members.items() if m.status.answered == number and i not in answers
        ]
        for start in range(0, len(due), BATCH):
            keys = {index: self._key("details", index) for index in due[start : start + BATCH]}
            values = store.read(list(keys.values()))
            at = self._clock()
            for (index, key), raw in zip(keys.items(), values, strict=True):
                # It may have been overwritten meanwhile. The leader's wait for it is bounded.
                with contextlib.suppress(ValueError):
                    details = self._codec.open(key, raw, packing.Details)
                    if details.number == number:
                        answers[index] = Answer(number, self._unpacker.unpack(details), at)
            self.connection.rounds += 1  # so that a long fetch is not taken for the store's silence
        return answers
