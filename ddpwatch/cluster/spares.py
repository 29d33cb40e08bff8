"""The two sides of the bench: an agent that waits for a seat, and the leader that calls it."""

import secrets
from dataclasses import dataclass

from ddpwatch.cluster.keyring import Keyring
from ddpwatch.cluster.members import LOST_S
from ddpwatch.cluster.store import Store, StoreConnection
from ddpwatch.model.nodes import ClusterState, NodeConfig
from ddpwatch.model.seats import PULSE_KEY, Pulse, Spare, SpareStatus, Summons

MAX_SPARES = 1024  # the latest to have come
PERIOD_S = 0.1


class SpareClient:
    """The connection's thread writes `summons` and `pulse`, and the loop reads them."""

    def __init__(self, config: NodeConfig, keyring: Keyring, host: str, *, available: bool) -> None:
        self._pulse_key = PULSE_KEY.format(job=config.job)
        self._keyring = keyring
        self._host = host
        self._slot: int | None = None
        self._beat = 0
        self.available = available
        self.summons: Summons | None = None
        self.pulse: Pulse | None = None
        self.connection = StoreConnection(config, self.sync)
        self.connection.start()

    def sync(self, store: Store) -> float:
        keyring = self._keyring
        if not keyring.learn_job_key(store):
            return PERIOD_S
        if self._slot is None:
            self._slot = store.add(f"{keyring.prefix}/spares", 1) - 1
        self._beat += 1
        status = SpareStatus(self._host, self._beat, self.available)
        store.write({f"{keyring.prefix}/spare/{self._slot}": keyring.seal_for_job(status)})
        pulse, summons = store.read([self._pulse_key, f"{keyring.prefix}/summons/{self._slot}"])
        self.pulse = keyring.verify(pulse, Pulse) or self.pulse
        self.summons = keyring.open_from_job(summons, Summons)
        return PERIOD_S


@dataclass(slots=True)
class _Waiting:
    public: bytes
    status: SpareStatus
    unheard_s: float


class Bench:
    """The leader's side. The loop uses `exit_code` and `waiting`, and the connection the rest."""

    def __init__(self, job: str, keyring: Keyring) -> None:
        self._pulse_key = PULSE_KEY.format(job=job)
        self._keyring = keyring
        self._known: dict[int, _Waiting] = {}
        self._beat = secrets.randbits(32)
        self.exit_code: int | None = None
        self.waiting = 0  # spares that have yet to leave, retired ones included

    def sync(self, store: Store, state: ClusterState, passed_s: float) -> tuple[Spare, ...]:
        """Returns the spares that have shown a sign of life lately, and could take a seat."""
        keyring = self._keyring
        if state.seating or self.exit_code is not None:
            self._beat += 1
            pulse = Pulse(state.epoch, self._beat, self.exit_code)
            store.write({self._pulse_key: keyring.sign(pulse)})
        count = store.add(f"{keyring.prefix}/spares", 0)
        slots = range(max(0, count - MAX_SPARES), count)
        stored = store.read([f"{keyring.prefix}/spare/{slot}" for slot in slots])
        for slot, raw in zip(slots, stored, strict=True):
            if opened := keyring.open_from_spare(raw, SpareStatus):
                self._note(slot, *opened)
        for each in self._known.values():
            each.unheard_s += passed_s
        live = {slot: w for slot, w in self._known.items() if w.unheard_s < LOST_S / 2}
        self.waiting = len(live)
        return tuple(Spare(slot, w.status.host) for slot, w in live.items() if w.status.available)

    def _note(self, slot: int, public: bytes, status: SpareStatus) -> None:
        """The first status that is read may be a dead spare's last, so it counts as old."""
        known = self._known.setdefault(slot, _Waiting(public, status, LOST_S))
        if known.public == public and status.beat > known.status.beat:
            self._known[slot] = _Waiting(public, status, 0.0)

    def summon(self, store: Store, state: ClusterState) -> None:
        """Tells each spare that has a seat in this new attempt."""
        keyring = self._keyring
        seating = state.seating
        for move in seating.moves if seating else ():
            if seating and move.slot is not None and (spare := self._known.get(move.slot)):
                summons = Summons(
                    keyring.secret, state.epoch, state.attempt, move.seat, seating.count
                )
                sealed = keyring.seal_for(spare.public, summons)
                store.write({f"{keyring.prefix}/summons/{move.slot}": sealed})
