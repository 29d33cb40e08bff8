"""A node's dealings with the others between attempts. On one node, every method does nothing."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from ddpwatch import __version__, text
from ddpwatch.cluster import members, seats
from ddpwatch.cluster.exchange import Exchange
from ddpwatch.cluster.members import LOST_S
from ddpwatch.diagnose.gate.grace import WRITE_LIMIT_S
from ddpwatch.diagnose.restarts import Restarts
from ddpwatch.jobs.job import Job
from ddpwatch.jobs.signals import Signals
from ddpwatch.model import Action, Decision, Effort, RankSample
from ddpwatch.model.nodes import Ledger, Orders, Seat, Stage, Status
from ddpwatch.observe.heartbeats import Beat
from ddpwatch.report.events import Events
from ddpwatch.settings import Settings
from ddpwatch.watchdog.guard import contained

SETTLE_S = 2.0  # for all of a node's ranks to show up, once they have joined their group
WRITE_BEFORE_SIGNAL_S = 60.0
SAVE_S = WRITE_BEFORE_SIGNAL_S + LOST_S
READY_S = 900.0  # a node that is heard from is ready sooner: a write and a hot GPU get 300 each
PARTING_S, HASTY_S, LAST_WORD_S = 15.0, 0.7, 4.0


class Team:
    def __init__(
        self, settings: Settings, job: Job, restarts: Restarts, events: Events, signals: Signals
    ) -> None:
        self._settings, self._job, self._restarts = settings, job, restarts
        self._events, self._signals = events, signals
        self.exchange: Exchange | None = None
        self._epoch: str | None = None
        self._partial_since: float | None = None
        self._stopping_since: float | None = None
        self._told = False  # its own variables give its seat
        self._cut_off = False
        self._complete = False  # every node took part in the last ending

    @property
    def _starts_ranks(self) -> bool:
        return self._job.max_restarts is not None

    def meet(self) -> None:
        """Before each attempt. Afterwards `events.attempt` is the number that all nodes use."""
        meeting, before = self._job.meeting, self.exchange
        seat = meeting.meet(self._events.attempt, together=self._complete) if meeting else None
        if not meeting and not before:
            seat = seats.from_variables(os.environ, self._settings.store)
            self._told = seat is not None
        if seat and (not before or seat != before.seat or seat.least is not None):
            self._sit(seat)
        elif before:
            self._renew(before)
        exchange = self.exchange
        if meeting and exchange:
            self._wait(exchange, lambda: exchange.link.rounds > 0, LOST_S)
            self._events.attempt = exchange.status.attempt

    def _sit(self, seat: Seat) -> None:
        before = self.exchange
        status = Status(self._events.node, __version__, self._events.attempt, world=seat.world)
        spare = range(seat.count, before.seat.count if before else 0)
        self.exchange = Exchange(seat, self._settings.token, status, self._restarts.used, spare)
        self._epoch = None
        if before:
            before.link.close()

    def _renew(self, exchange: Exchange) -> None:
        old, ledger = exchange.status, exchange.ledger
        attempt = ledger.attempt if ledger and self.knows(ledger) else self._events.attempt
        exchange.post(Status(old.host, old.release, attempt, ranks=old.ranks, world=old.world))

    def find(self, beats: Sequence[Beat], ranks: Sequence[RankSample]) -> Exchange | None:
        """The exchange, once the job is known to have other nodes."""
        if self._job.meeting or self._told:
            return self.exchange
        store, now = self._settings.store, time.monotonic()
        seat = next(filter(None, (seats.from_variables(b.place, store) for b in beats)), None)
        world = max((beat.world or 0 for beat in beats), default=0)
        if len(ranks) >= world or not all(rank.distributed and rank.alive for rank in ranks):
            self._partial_since = None
        elif self._partial_since is None:
            self._partial_since = now
        elif seat is None and now - self._partial_since >= SETTLE_S:
            seat = seats.from_ranks(beats[0].place, store, [rank.rank for rank in ranks], world)
        # A sidecar's next trainer may have met the others at another address.
        if seat and not (self.exchange and seat == self.exchange.seat):
            self._sit(seat)
        return self.exchange

    def knows(self, ledger: Ledger) -> bool:
        return ledger.epoch == self._epoch

    def keep_up(self) -> None:
        """Each tick: mind the link, and take the numbers of a ledger that is new to this node."""
        exchange = self.exchange
        if exchange is None:
            return
        exchange.link.tend()
        exchange.post(self._with_effort(exchange))
        self._mind_link(exchange)
        ledger, status = exchange.ledger, exchange.status
        if ledger is None:
            return
        # A trainer that ddpwatch does not start may have been restarted along with the others.
        behind = not self._starts_ranks and ledger.attempt > status.attempt
        if not self.knows(ledger) or (behind and status.stage is Stage.WATCHING):
            # An ending that it finds on arrival is not about its ranks, unless it met the others.
            attempt = ledger.attempt + (ledger.ruling is not None and not self._job.meeting)
            self._epoch = ledger.epoch
            exchange.post(replace(status, attempt=attempt), urgent=True)
        if not exchange.leads or ledger.restarts > self._restarts.used:
            self._restarts.used = ledger.restarts

    def _with_effort(self, exchange: Exchange) -> Status:
        """While the job is being stopped, the leader passes on whether any node still works."""
        status = exchange.status
        if not exchange.leads or status.stage is Stage.WATCHING:
            return status
        efforts = (member.status.effort for member in exchange.members.values() if member.present)
        effort = max([status.effort, *efforts])
        return replace(status, orders=replace(status.orders or Orders(), effort=effort))

    def _effort(self, exchange: Exchange) -> Effort:
        leader = exchange.leader
        status = leader.status if leader and leader.unheard_s < LOST_S else exchange.status
        return status.orders.effort if status.orders and not exchange.cut_off else Effort.NONE

    def share_effort(self, own: Effort) -> Effort:
        """Returns the whole job's: ranks here may wait in a barrier for a writer elsewhere."""
        exchange = self.exchange
        if exchange is None:
            return own
        exchange.post(replace(exchange.status, effort=own), urgent=own != exchange.status.effort)
        self.keep_up()
        return self._effort(exchange)

    def _mind_link(self, exchange: Exchange) -> None:
        before, self._cut_off = self._cut_off, exchange.cut_off
        store = f"the store at {exchange.seat.host}:{exchange.seat.port}"
        if self._cut_off and not before and not exchange.deserted:
            why = text.shorten(exchange.link.error or "it is silent", 200)
            self._events.emit(
                "store_lost",
                "warning",
                f"{store} does not answer ({why}), so this node sees only its own ranks",
            )
        elif before and not self._cut_off:
            self._events.emit("store_found", "info", f"{store} answers; all nodes are in sight")

    def _wait(self, exchange: Exchange, done: Callable[[], bool], limit_s: float) -> None:
        deadline, stops = time.monotonic() + limit_s, len(self._signals.stops)
        while True:
            self.keep_up()
            if done() or exchange.cut_off or time.monotonic() > deadline:
                return
            if len(self._signals.stops) > stops:
                return
            self._signals.sleep(0.03)

    def _enter(self, exchange: Exchange, stage: Stage, veto: Decision | None = None) -> None:
        status = replace(exchange.status, stage=stage, veto=veto, answered=None)
        exchange.post(replace(status, effort=Effort.NONE), urgent=True)

    def ruling_stands(self, exchange: Exchange) -> bool:
        ledger = exchange.ledger
        if ledger is None or not self.knows(ledger) or ledger.attempt != exchange.status.attempt:
            return False
        return ledger.ruling is not None and ledger.veto is None

    def stopping(self) -> None:
        """This node was signalled: the others must not take its ranks' end for a fault."""
        self._stopping_since = time.monotonic()
        if self.exchange and self._starts_ranks:
            self._enter(self.exchange, Stage.STOPPING)

    def must_go(self, *, failed: bool) -> bool:
        """Whether a sidecar that was signalled has waited long enough for the leader's word."""
        since = self._stopping_since
        return since is not None and (not failed or time.monotonic() - since >= LAST_WORD_S)

    def await_saves(self, has_moved: Callable[[], bool], decision: Decision) -> bool:
        """Ranks fail as soon as one peer dies, so none is signalled before all nodes have saved.

        False if the verdict is withdrawn, because the ranks of some node have moved meanwhile.
        """
        exchange = self.exchange
        if self._signals.stops:
            return True
        if exchange is None or not self.ruling_stands(exchange):
            withdrawn = has_moved()
        else:
            withdrawn = self._agree_on_signal(exchange, has_moved, decision)
        if withdrawn:
            self._restarts.withdraw(decision)
        return not withdrawn

    def _agree_on_signal(
        self, exchange: Exchange, has_moved: Callable[[], bool], decision: Decision
    ) -> bool:
        """Returns whether the leader has withdrawn its ruling."""

        def settled() -> bool:
            ledger, moved = exchange.ledger, exchange.status.moved or has_moved()
            if ledger is None or not self.ruling_stands(exchange):
                return True
            status = replace(exchange.status, stage=Stage.SAVED, answered=None, moved=moved)
            exchange.post(replace(status, effort=Effort.WORKING), urgent=status != exchange.status)
            if not exchange.leads:
                orders = exchange.leader and exchange.leader.status.orders
                return bool(orders and orders.all_saved)
            if not exchange.all_past(Stage.WATCHING):
                return False
            if not moved and not any(
                m.present and m.status.moved for m in exchange.members.values()
            ):
                return True
            spent = ledger.restarts - (decision.action is Action.RESTART)
            exchange.propose(ledger, replace(ledger, ruling=None, restarts=max(0, spent)))
            return False

        used = self._restarts.used
        self._wait(exchange, settled, SAVE_S)
        ledger, status = exchange.ledger, exchange.status
        if (
            ledger
            and self.knows(ledger)
            and (ledger.attempt, ledger.ruling) == (status.attempt, None)
        ):
            resumed = replace(status, stage=Stage.WATCHING, moved=False, effort=Effort.NONE)
            exchange.post(resumed, urgent=True)
            self._restarts.used = used
            return True
        if exchange.leads:
            orders = Orders(all_saved=True, effort=Effort.WORKING)
            exchange.post(replace(status, orders=orders), urgent=True)
        return False

    def agree(self, veto: Decision | None = None) -> Decision | None:
        """With the ranks gone, agree on another attempt. Returns the decision against, if any."""
        exchange = self.exchange
        if exchange is None or not exchange.link.rounds:
            return veto
        attempt, epoch = exchange.status.attempt, self._epoch
        self._enter(exchange, Stage.READY, veto)

        def settled() -> bool:
            ledger = exchange.ledger
            if ledger is None or not self.ruling_stands(exchange):
                return True
            if exchange.leads and exchange.all_past(Stage.WATCHING, Stage.SAVED):
                exchange.propose(ledger, self._next(exchange, ledger))
            return False

        self._wait(exchange, settled, READY_S)
        ledger = exchange.ledger
        if ledger and ledger.epoch == epoch and ledger.attempt > attempt:
            self._complete = ledger.complete
            return veto
        self._epoch = None  # whatever the others decide from here on is not about its next ranks
        lost = Decision(Action.KILL, "the other nodes can't be reached")
        return (ledger and ledger.veto) or veto or lost

    def move_on(self) -> None:
        """After the last attempt. A sidecar outlives it, and must be ready for a next trainer."""
        exchange = self.exchange
        if exchange is None or self._starts_ranks or self._signals.stops:
            return
        if self.agree() is None:
            self._renew(exchange)
        self._enter(exchange, Stage.AWAY)

    def _next(self, exchange: Exchange, ledger: Ledger) -> Ledger:
        others = list(exchange.members.values())
        vetoes = [(f"node {exchange.seat.index} ({exchange.status.host})", exchange.status.veto)]
        vetoes += [(member.name, member.status.veto) for member in others]
        against = next(
            (replace(v, reason=f"on {name}, {v.reason}") for name, v in vetoes if v), None
        )
        if reason := members.shortfall(others, exchange.seat):
            against = against or Decision(Action.KILL, reason)
        if against and self._starts_ranks:
            return replace(ledger, veto=against)
        complete = len(others) + 1 == exchange.seat.count
        return Ledger(ledger.epoch, ledger.attempt + 1, ledger.restarts, complete=complete)

    def part(self) -> None:
        """After success. An agent that is not ddpwatch's waits for this one at torch's barrier."""
        exchange, meeting = self.exchange, self._job.meeting
        ruling = exchange and exchange.ledger and exchange.ledger.ruling
        if meeting and (not exchange or (ruling and ruling.barrier)):
            meeting.part()

    def close(self) -> None:
        with contained(self._events):
            if self.exchange:
                self._leave(self.exchange)

    def _leave(self, exchange: Exchange) -> None:
        """Say so, and if the store ends with this process, let the others hear it first."""
        ruled = exchange.ledger and exchange.ledger.ruling and not self._signals.stops
        if exchange.leads and ruled and self._job.meeting:
            self._job.meeting.close()
        if ruled:  # a scheduler may end every node as soon as one fails
            self._wait(exchange, lambda: not self._effort(exchange), WRITE_LIMIT_S)
        self._enter(exchange, Stage.LEFT if self._starts_ranks else Stage.AWAY)
        last = exchange.status.stage

        def heard() -> bool:
            if exchange.sent is None or exchange.sent.stage is not last:
                return not exchange.link.rounds
            return not exchange.leads or not any(m.present for m in exchange.members.values())

        self._wait(exchange, heard, PARTING_S if ruled else HASTY_S)
        exchange.link.close()
