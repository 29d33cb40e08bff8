"""The snapshots of one call of `resumable` or `resume`, in one rank: when, and with whom."""

from __future__ import annotations

import collections
import contextlib
import gc
import json
import os
from _thread import allocate_lock, get_ident, start_new_thread
from time import monotonic, sleep
from typing import Any, Callable, Iterator

from .. import files, reads
from . import parts, signals
from .encoding import Encoder
from .finder import Finder, Found
from .host import Host
from .identity import Identity
from .parts import Head, RescueError, SetName
from .peers import Peers, world_size
from .rounds import Call, Rounds
from .wards import Ward
from .writer import SHARED_FILE, SHARED_FOLDER, SMALL_BYTES, Writer

MAX_SHARE = 0.008  # of the time; the polls take some too
MIN_PERIOD_S, RANKS_A_SECOND = 1.0, 50  # the store serves every rank in each round
POLL_S = 0.25
LEAD_S = 2.5 * POLL_S  # how far ahead a call must be, for every rank to hear of it in time
SLOW_STEP_S = 2.0
GUESSED_BYTES_PER_S, GUESSED_S_PER_TENSOR = 6e9, 3e-5  # until the cost has been measured
MAX_FAILURES = 4  # in a row
SETTLE_S, MAX_HOLD_S = 3.0, 20.0


class Declined(Exception):
    """This boundary can't be saved, but a later one may. Any message is for the user."""


# Lays the state out and returns its tree, or raises if it must not be saved.
Capture = Callable[[Encoder], bytes]


class Session:
    """Its methods run on the training thread, and never wait for a peer unless a stop is near.

    A helper thread, started for each poll, talks to the store. The two never use the writer at
    the same time: it is the training thread's only from a call until the report.
    """

    def __init__(self, host: Host, capture: Capture, *, resumes: bool) -> None:
        """`resumes` says whether a restart would load these snapshots."""
        self._host, self._capture, self.resumes = host, capture, resumes
        self.refusal: str | None = None
        self.job: str | None = None
        self.whole: tuple[SetName, int, int] | None = None  # with its step, and progress by then
        self.kept: SetName | None = None
        self.writing = False
        self._rounds: Rounds | None = None
        self._helper = allocate_lock()
        self._began = self._seen_at = self._polled_at = monotonic()
        self._gap_s = 0.0
        self._ready_at: float | None = None
        self._costs: collections.deque[float] = collections.deque(maxlen=2)
        self._sizes: dict[str, int] | None = None  # to be reserved
        self._passed: list[int] = []
        self._draft: tuple[Head, Call] | None = None
        self._written: tuple[Head, Call, tuple[bool, int, int], int] | None = None
        self._failures = 0
        self._failing_since: float | None = None
        self._retries = False
        self._waited_s = 0.0

    # The start

    def start(self, identity: Identity, refusal: str | None, least_step: int) -> Found | None:
        """Meets the other ranks. Returns None if any refuses. Raises RescueError on all ranks."""
        host = self._host
        self.peers = peers = Peers(None if self.resumes else 60.0)
        peers.meet()
        own = [refusal, f"{identity.family}.{identity.prefix}", host.places.run]
        refusal, name, nodes = peers.decide(own, _first_meeting)
        if refusal:
            self.refuse(refusal)
            return None
        found = Finder(peers, host.places, identity, name).find(least_step, load=self.resumes)
        if found.news:
            host.note("failed", host.places.disk, None, found.news)
        memory, disk = (f"{root}/{found.job}" for root in (host.places.memory, host.places.disk))
        with contextlib.suppress(OSError):
            parts.make_folder(memory, SHARED_FOLDER)
            for marker in (n for n in parts.names_in(memory) if n.startswith(parts.FINISHED)):
                parts.remove(f"{memory}/{marker}")
        neighbours = nodes[host.places.run]
        self._writer = Writer(memory, disk, peers.session, peers.rank, neighbours)
        self._leave_marker(f"{parts.USER}{host.process}")
        other = (peers.rank + max(nodes.values())) % peers.size
        self._ward = Ward(peers, self._writer, other) if len(nodes) > 1 else None
        # The facts stay those of the job's first run, which had not read its own output yet.
        earlier = None if found.given else found.part
        self._facts = (
            earlier.buffers["facts"][:] if earlier else json.dumps(identity.facts).encode()
        )
        self._outputs = earlier.head["written"] if earlier else []
        self._constants = {
            "format": parts.FORMAT,
            "world": peers.size,
            "nodes": len(nodes),
            "run": host.places.run,
            "writer": host.process,
            "call": identity.call,
            "began": earlier.head["began"] if earlier else identity.began,
        }
        self._generation, self.job = found.generation, found.job
        self._rounds = Rounds(peers, self._share, self._settled)
        return found

    def start_in_background(self, start: Callable[[], None]) -> None:
        self._helper.acquire()
        start_new_thread(self._help, (start,))

    def refuse(self, reason: str) -> None:
        """No rank will take another snapshot. The last whole one stays."""
        if not self.refusal:
            self.refusal = reason
            self._host.note("failed", self._host.places.disk, None, reason)
            if self._rounds and not self._rounds.refusal:
                self._rounds.refusal = reason
                self._poll(wait_s=SETTLE_S)
            self._host.release_signals(self)

    # Each boundary

    def is_due(self, position: list[int], ahead: Callable[[float], list[int]]) -> bool:
        """Call it at each boundary. `ahead` gives the position that is some seconds away."""
        now, rounds = monotonic(), self._rounds
        self._gap_s = now - self._seen_at
        self._seen_at = now
        if rounds is None or self.refusal:
            return False
        if now - self._polled_at >= POLL_S or self._ready_at is None:
            self._prepare_poll(rounds, now, position, ahead)
            self._poll(wait_s=POLL_S if self._gap_s >= POLL_S else 0)
        if rounds.refusal:
            self.refuse(rounds.refusal)
        call = rounds.call
        if call is None or self.refusal or position < call.position:
            return False
        if self._passed >= call.position:
            self._retries = True  # this rank is ahead, so it makes the next call
            self._report(None)
            return False
        return True

    def passed(self, position: list[int]) -> None:
        self._passed = position

    def _prepare_poll(
        self, rounds: Rounds, now: float, position: list[int], ahead: Callable[[float], list[int]]
    ) -> None:
        host, pressing = self._host, self._is_pressing()
        if self._ready_at is None:
            self._ready_at = now
            self._estimate()
        if pressing:
            self._sizes = None  # there is no time to reserve memory in the background
        rounds.urgent = pressing or self._retries
        rounds.ready = now >= self._ready_at and not rounds.is_open
        # A stop can't wait for a further slow step. If a rank has passed this one, it is retried.
        at_once = pressing and self._gap_s >= SLOW_STEP_S and not self._failures
        alone = self.peers.size == 1
        lead_s = LEAD_S * 2 ** min(self._failures, MAX_FAILURES)
        target = position if alone or at_once else ahead(lead_s)
        rounds.proposal = Call(target, pressing or host.keep != host.kept)
        if world_size() != self.peers.size and world_size() > 1:
            self.refuse("the process group was made inside the loop; make it before the call")

    def _is_pressing(self) -> bool:
        return self._host.asked != self._host.answered or bool(signals.arrived())

    def _period_s(self, cost_s: float) -> float:
        least_s = max(min(MIN_PERIOD_S, self._host.every_s), self.peers.size / RANKS_A_SECOND)
        return max(least_s, cost_s / MAX_SHARE)

    def _estimate(self) -> None:
        """Lays the state out once without copying it, which also shows if it can be saved."""
        encoder = Encoder(lambda _: False)
        with self._attempt(), _no_collection(), contextlib.suppress(Declined):
            self._capture(encoder)
        size = sum(encoder.sizes.values())
        cost_s = size / GUESSED_BYTES_PER_S + len(encoder.table) * GUESSED_S_PER_TENSOR
        self._ready_at = self._began + self._period_s(cost_s)
        is_large = size >= SMALL_BYTES and not encoder.has_frozen  # which is laid out apart
        self._sizes = encoder.sizes if is_large else None

    @contextlib.contextmanager
    def _attempt(self) -> Any:
        try:
            yield
        except RescueError as error:
            self.refuse(str(error))
        except Exception as error:
            self.refuse(f"the state can't be read: {error!r}")

    def take(self, place: object, step: int) -> None:
        """Copies the state. Follow it with `commit`, or with nothing if no item follows."""
        self._draft, rounds = None, self._rounds
        if rounds is None or (call := rounds.call) is None:
            return
        began, pauses = monotonic(), max(self._costs, default=0) > 1
        self.writing = True
        if pauses:  # or it could pass for a hang
            self._host.pause(+1)
        try:
            with self._attempt(), _no_collection():
                try:
                    self._draft = self._write(json.dumps(place), step), call
                except (Declined, OSError) as error:
                    self._decline(error)
        finally:
            self.writing = False
            if pauses:
                self._host.pause(-1)
        if self._draft:
            self._costs.append(monotonic() - began - self._waited_s)
        self._ready_at = monotonic() + self._period_s(min(self._costs, default=0))

    def _write(self, place: str, step: int) -> Head:
        began = monotonic()
        self._host.await_device()  # queued work is training time, and no part of our cost
        self._waited_s = monotonic() - began
        if why := self._host.unsound():
            raise Declined(f"{why}; the last snapshot is kept")
        encoder = self._writer.encoder()
        tree = self._capture(encoder)
        if not self._writer.vacate(by_force=self._is_pressing()):
            raise Declined
        outputs = list(dict.fromkeys([*self._outputs, *reads.written, *self._host.saved_paths()]))
        return {
            **self._constants,
            "step": step,
            "place": place,
            "sharded": encoder.sharded,
            "written": outputs[-2 * reads.MAX_WRITTEN :],
            "sections": self._writer.write(encoder, {"tree": tree, "facts": self._facts}),
        }

    def _decline(self, error: Exception) -> None:
        reason = str(error)
        if isinstance(error, OSError):
            reason = f"can't write to {self._writer.disk} ({error.strerror})"
        if reason:
            self._host.note("failed", self._writer.disk, None, reason)
        self._report(None)

    def commit(self) -> None:
        draft, self._draft = self._draft, None
        if draft is None or self._rounds is None:
            return
        host, (head, call) = self._host, draft
        try:
            self._writer.commit(self._set_name(self._rounds.number), head)
        except OSError as error:
            self._decline(error)
            return
        self._written = (
            head,
            call,
            (bool(signals.arrived()), host.asked, host.keep),
            host.progress(),
        )
        self._report(head["place"])
        if self._is_pressing():
            self._await_outcome(self._rounds)

    def _set_name(self, number: int) -> SetName:
        return SetName(self._generation, number, self.peers.session)

    def _report(self, place: str | None) -> None:
        if self._rounds:
            self._rounds.ready = self._rounds.urgent = False
            self._rounds.report(place)
            self._poll(wait_s=0)

    def _await_outcome(self, rounds: Rounds) -> None:
        """A peer that had passed this boundary waits for us in a collective, so don't wait long."""
        deadline = monotonic() + SETTLE_S + 3 * max(self._costs, default=0)
        self.writing = True
        while rounds.is_open and not rounds.refusal and monotonic() < deadline:
            self._poll(wait_s=POLL_S)
            sleep(0.002 * rounds.is_open)
        self.writing = False

    # The helper thread

    def _poll(self, *, wait_s: float) -> None:
        self._polled_at = monotonic()
        if self._helper.acquire(timeout=wait_s):
            if self.peers.size == 1 and not self._sizes:  # nothing can block
                self._helper.release()
                self._advance()
                return
            try:
                start_new_thread(self._help, (self._advance,))
            except RuntimeError:  # at exit, or at the limit of threads
                self._helper.release()
            self.await_helper(wait_s)

    def await_helper(self, wait_s: float) -> None:
        if wait_s and self._helper.acquire(timeout=wait_s):
            self._helper.release()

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
        if rounds.ready and rounds.call is None and (sizes := self._sizes):
            if not self._costs:
                self._writer.reserve(sizes)
            self._sizes = None
            return  # that may have taken long, so the proposal is out of date
        rounds.advance()

    def _share(self, number: int, good: bool) -> bool:
        head = self._written[0] if good and self._written else None
        return self._ward is None or self._ward.exchange(self._set_name(number), head)

    def _settled(self, whole: bool) -> None:
        host, written, self._written = self._host, self._written, None
        if self._ward:
            self._ward.settle(whole)
        self._failures = 0 if whole else self._failures + 1
        if self._failures >= MAX_FAILURES:
            host.answered, self._retries = host.asked, False
        if not whole or written is None or self._rounds is None:
            if self._failures == 4 * MAX_FAILURES and not host.has_failed:
                host.note("failed", self._writer.disk, None, _OUT_OF_STEP)
            return
        head, call, (signalled, asked, keep), progress = written
        name, self._retries = self._set_name(self._rounds.number), False
        self._writer.note_whole()
        self.whole = name, head["step"], progress
        if call.keep or not self._writer.in_memory:
            self.kept = name
            news = host.answered != asked
            host.answered, host.kept = asked, keep
            if news or signalled:
                host.report_now()
        if signalled:
            signals.deliver()

    def may_hold_signal(self, since: float) -> bool:
        """For the probe's thread: whether a snapshot may yet come of waiting."""
        now = monotonic()
        moves = now - max(since, self._seen_at) < SETTLE_S + 2 * self._gap_s
        hopeful = not self.refusal and self._failures < MAX_FAILURES
        return self.writing or (hopeful and moves and now - since < MAX_HOLD_S)

    # The end

    def mark(self, *, finished: bool = False, retired: bool = False) -> None:
        """Tells the watchdog that the loop has run to its end, or that another has followed."""
        if self._rounds is None:
            return
        if finished:
            self._leave_marker(f"{parts.FINISHED}{self._host.places.attempt}.{self.peers.rank}")
        if retired:
            self._leave_marker(f"{parts.RETIRED}{self.peers.session}.{self.peers.rank}")
            with contextlib.suppress(OSError):
                os.unlink(f"{self._writer.memory}/{parts.USER}{self._host.process}")

    def _leave_marker(self, name: str) -> None:
        with contextlib.suppress(OSError):
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
            os.close(os.open(f"{self._writer.memory}/{name}", flags, SHARED_FILE))

    def abandon(self) -> None:
        """In a forked child, where the helper's lock may be held for good."""
        self.refusal, self._rounds, self._helper = "this is a forked child", None, allocate_lock()

    def close(self) -> None:
        """A thread that is inside torch at exit would abort the process, so it is awaited."""
        self.refusal = self.refusal or "the loop has ended"
        self._capture = _gone
        if self._helper.acquire(timeout=SETTLE_S):
            if self._rounds:
                self._writer.close()
            self._helper.release()
        self._host.release_signals(self)


_OUT_OF_STEP = "the ranks are never at the same item of their loops, so no snapshot is whole"


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A snapshot makes many short-lived objects, which would set off a search of the whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _gone(_encoder: Encoder) -> bytes:
    raise Declined


def _first_meeting(offers: list[list[Any]]) -> list[Any]:
    refusal = next((refusal for refusal, _, _ in offers if refusal), None)
    return [refusal, offers[0][1], collections.Counter(run for _, _, run in offers)]
