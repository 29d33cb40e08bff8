"""When a rank takes its next snapshot: as often as 1% of the time allows, and before a stop."""

from __future__ import annotations

import collections
import contextlib
import math
from _thread import allocate_lock, get_ident, start_new_thread
from time import monotonic, sleep
from typing import Callable, Iterator, NamedTuple, Protocol

from .. import files
from . import signals
from .host import Host
from .peers import Peers, world_size
from .rounds import RoundCall, Rounds

MAX_SHARE = 0.008  # of the time; the polls take some too
MIN_PERIOD_S = 1.0
RANKS_A_SECOND = 50  # the store serves every rank in each round
POLL_S = 0.25
LEAD_S = 2.5 * POLL_S  # how far ahead a call must be, for every rank to hear of it in time
SLOW_STEP_S = 2.0
MAX_FAILURES = 4  # in a row
SETTLE_S = 3.0
MAX_HOLD_S = 20.0
_OUT_OF_STEP = "the ranks are never at the same item of their loops, so no snapshot is whole"


class Taker(Protocol):
    """What takes the snapshots. All but `estimate_s` are called on the helper thread."""

    def estimate_s(self) -> float:
        """Guesses what the first snapshot will cost."""

    def prepare(self) -> bool:
        """Does slow work before the first snapshot. Returns False if there was none."""

    def share(self, number: int, good: bool) -> bool:
        """Hands the part to another node. Returns False if it must be called again."""

    def settle(self, whole: bool, keep: bool) -> None:
        """Learns how the round has ended, and whether its set is meant for the disk."""


class _Asked(NamedTuple):
    """What was being asked of the rank when it wrote its part."""

    call: RoundCall
    signalled: bool
    asked: int
    keep: int


class Schedule:
    """Its methods run on the training thread, and never wait for a peer unless a stop is near.

    A helper thread, started for each poll, talks to the store. The taker belongs to the training
    thread from a call until the report, and to the helper at all other times.
    """

    def __init__(self, host: Host, taker: Taker) -> None:
        self._host = host
        self._taker = taker
        self.refusal: str | None = None
        self.busy = False  # the training thread is taking a snapshot, or awaits its outcome
        self.costs: collections.deque[float] = collections.deque(maxlen=2)
        self._rounds: Rounds | None = None
        self._helper = allocate_lock()
        self._began = self._seen_at = self._polled_at = monotonic()
        self._gap_s = 0.0
        self._gaps_s: collections.deque[float] = collections.deque(maxlen=2)
        self._boundaries = 0
        self._ready_at: float | None = None
        self._passed: list[int] = []
        self._answer: _Asked | None = None
        self._failures = 0
        self._failing_since: float | None = None
        self._retries = self._is_prepared = False

    def start(self, peers: Peers, *, at_once: bool = False) -> None:
        """With `at_once`, on which all ranks must agree, the first boundary has a snapshot."""
        self._peers = peers
        rounds = Rounds(peers, self._taker.share, self._settled)
        rounds.call = RoundCall([0], False) if at_once else None
        self._rounds = rounds

    @property
    def number(self) -> int:
        """Returns the number of the round that is under way."""
        return self._rounds.number if self._rounds else 0

    def refuse(self, reason: str) -> None:
        """No rank will take another snapshot. The last whole one stays."""
        if not self.refusal:
            self.refusal = reason
            self._host.note("failed", self._host.places.disk, None, reason)
            if self._rounds and not self._rounds.refusal:
                self._rounds.refusal = reason
                self._poll(wait_s=SETTLE_S)
            self._host.release_signals(self)

    def refuse_quietly(self) -> None:
        """Acts like `refuse`, where the user has been told why."""
        self.refusal = self.refusal or "the adapter has failed"
        if self._rounds:
            self._rounds.refusal = self._rounds.refusal or self.refusal
            self._poll(wait_s=0)
        self._host.release_signals(self)

    # Each boundary

    def is_due(self, position: list[int], ahead: Callable[[float], list[int]]) -> bool:
        """Call it at each boundary. `ahead` gives the position that is some seconds away."""
        now = monotonic()
        rounds = self._rounds
        self._gap_s = now - self._seen_at
        self._seen_at = now
        self._gaps_s.append(self._gap_s)
        self._boundaries += 1
        if rounds is None or self.refusal:
            return False
        if now - self._polled_at >= POLL_S or self._ready_at is None:
            self._propose(rounds, now, position, ahead)
            self._poll(wait_s=POLL_S if self._gap_s >= POLL_S else 0)
        if rounds.refusal:
            self.refuse(rounds.refusal)
        call = rounds.call
        if call is None or self.refusal or (position < call.position and not rounds.is_called_off):
            return False
        if self._passed >= call.position or rounds.is_called_off:
            self._retries = True  # this rank may be ahead, so it makes the next call
            self.report(None)
            return False
        return True

    def passed(self, position: list[int]) -> None:
        self._passed = position

    def _propose(
        self, rounds: Rounds, now: float, position: list[int], ahead: Callable[[float], list[int]]
    ) -> None:
        host = self._host
        pressing = self.is_pressing()
        if self._ready_at is None:
            self._ready_at = now  # in case the estimate leads to a refusal
            self._ready_at = self._began + self._period_s(self._taker.estimate_s())
        self._is_prepared = self._is_prepared or pressing
        rounds.ready = now >= self._ready_at and not rounds.is_open
        # A stop can't wait for a further slow step. If a rank has passed this one, it is retried.
        at_once = pressing and self._gap_s >= SLOW_STEP_S and not self._failures
        lead_s = LEAD_S * 2 ** min(self._failures, MAX_FAILURES)
        # `ahead` goes by the mean pace. If steps are now far slower, it would name a distant one.
        mean_s = (now - self._began) / self._boundaries
        lead_s *= min(1.0, 4 * mean_s / max(min(self._gaps_s), 1e-9))
        target = position if self._peers.size == 1 or at_once else ahead(lead_s)
        rounds.proposal = RoundCall(target, pressing or host.keep != host.kept)
        rounds.latest = ahead(4 * lead_s) if pressing or self._retries else []
        rounds.urgent = pressing or self._retries
        if world_size() > self._peers.size:
            self.refuse("the process group was made inside the loop; make it before the call")

    def is_pressing(self) -> bool:
        return self._host.asked != self._host.answered or bool(signals.arrived())

    def _period_s(self, cost_s: float) -> float:
        least_s = max(min(MIN_PERIOD_S, self._host.every_s), self._peers.size / RANKS_A_SECOND)
        return max(least_s, cost_s / MAX_SHARE)

    @contextlib.contextmanager
    def taking(self, *, is_slow: bool, next_s: float = math.inf) -> Iterator[None]:
        """Times a snapshot. A slow one stops the watchdog's clocks, or it could pass for a hang.

        `next_s` is what the next should cost, if this one pays for work that is done only once.
        """
        self.busy = True
        if is_slow:
            self._host.pause(+1)
        try:
            self._host.await_device()  # queued work is training time, and no part of our cost
            began = monotonic()
            yield
            self.costs.append(monotonic() - began)
        finally:
            self.busy = False
            self._ready_at = monotonic() + self._period_s(min(next_s, min(self.costs, default=0)))
            if is_slow:
                self._host.pause(-1)

    def all_have_come(self, place: str) -> bool:
        """Serves a writer that makes collectives. Every rank that comes gets the same answer."""
        rounds = self._rounds
        self.await_helper(SETTLE_S)
        return rounds is not None and rounds.gather(place, SETTLE_S + self._gap_s)

    def first_problem(self, problem: str | None) -> str | None:
        """Once all ranks have come, gives each of them the first problem that any has."""
        found = self._peers.decide(problem, lambda problems: next(filter(None, problems), None))
        return None if found is None else str(found)

    def report(self, place: str | None) -> None:
        """Answers the call: with the place where this rank has written its part, or with None."""
        host = self._host
        rounds = self._rounds
        if rounds is None or rounds.call is None:
            return
        self._answer = _Asked(rounds.call, bool(signals.arrived()), host.asked, host.keep)
        is_pressing = self.is_pressing()
        rounds.ready = rounds.urgent = False
        rounds.report(place)
        self._poll(wait_s=0)
        if place and is_pressing:
            self._await_outcome(rounds)

    def _await_outcome(self, rounds: Rounds) -> None:
        """A peer that had passed this boundary waits for us in a collective, so don't wait long."""
        deadline = monotonic() + SETTLE_S + 3 * max(self.costs, default=0)
        self.busy = True
        while rounds.is_open and not rounds.refusal and monotonic() < deadline:
            self._poll(wait_s=POLL_S)
            sleep(0.002 * rounds.is_open)
        self.busy = False
        # The watchdog's signal follows at once, and any step until then would be done twice.
        deadline = monotonic() + SETTLE_S
        while not self._failures and self._host.awaits_signal() and monotonic() < deadline:
            sleep(0.01)
        if not self._failures and not rounds.is_open and signals.arrived():
            signals.deliver()

    # The helper thread

    def in_background(self, action: Callable[[], None]) -> None:
        self._helper.acquire()
        start_new_thread(self._help, (action,))

    def _poll(self, *, wait_s: float) -> None:
        self._polled_at = monotonic()
        if not self._helper.acquire(timeout=wait_s):
            return
        if self._peers.size == 1 and self._is_prepared:  # nothing can block
            self._helper.release()
            self._advance()
            return
        try:
            start_new_thread(self._help, (self._advance,))
        except RuntimeError:  # at exit, or at the limit of threads
            self._helper.release()
        self.await_helper(wait_s)

    def await_helper(self, wait_s: float) -> bool:
        if is_done := bool(wait_s) and self._helper.acquire(timeout=wait_s):
            self._helper.release()
        return is_done

    def _help(self, action: Callable[[], None]) -> None:
        files.testers.add(get_ident())
        try:
            action()
            self._failing_since = None
        except Exception as error:
            # The store ends with its host. That is news only if the job goes on without it.
            self._failing_since = self._failing_since or monotonic()
            if self._rounds and self._seen_at - self._failing_since > MAX_HOLD_S:
                self._rounds.refusal = f"the ranks can't agree on a snapshot: {error!r}"
        finally:
            files.testers.discard(get_ident())
            self._helper.release()

    def _advance(self) -> None:
        if (rounds := self._rounds) is None:
            return
        if rounds.ready and rounds.call is None and not self._is_prepared:
            took_long = self._taker.prepare()
            self._is_prepared = True
            if took_long:
                return  # the proposal is out of date by now
        rounds.advance()

    def _settled(self, whole: bool) -> None:
        host = self._host
        answer = self._answer
        assert answer
        self._taker.settle(whole, answer.call.keep)
        self._failures = 0 if whole else self._failures + 1
        if self._failures == 4 * MAX_FAILURES and not host.has_failed:
            host.note("failed", host.places.disk, None, _OUT_OF_STEP)
        if whole or self._failures >= MAX_FAILURES:
            self._retries = False
        if (whole and answer.call.keep) or self._failures >= MAX_FAILURES:
            is_news = host.answered != answer.asked or answer.signalled
            host.answered = answer.asked
            host.kept = answer.keep
            if is_news:
                host.report_now()
        if whole and answer.signalled:
            signals.deliver()

    def may_hold_signal(self, since: float) -> bool:
        """Tells the probe's thread whether a snapshot may yet come of waiting."""
        now = monotonic()
        moves = now - max(since, self._seen_at) < SETTLE_S + 2 * self._gap_s
        hopeful = not self.refusal and self._failures < MAX_FAILURES
        return self.busy or (hopeful and moves and now - since < MAX_HOLD_S)

    # The end

    def abandon(self) -> None:
        """Call it in a forked child, where the helper's lock may be held for good."""
        self.refusal = "this is a forked child"
        self._rounds = None
        self._helper = allocate_lock()

    def close(self) -> bool:
        """Awaits the helper, which would abort the process if it were inside torch at exit."""
        self.refusal = self.refusal or "the loop has ended"
        is_idle = self.await_helper(SETTLE_S)
        self._host.release_signals(self)
        return is_idle
