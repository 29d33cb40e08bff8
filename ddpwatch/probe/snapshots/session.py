"""Takes the snapshots of one call of `resumable` or `resume`, in one rank."""

from __future__ import annotations

import contextlib
import gc
import json
import math
from typing import Callable, Iterator

from .. import interruptions
from . import job
from .host import Host
from .identity import Identity
from .schedule import Schedule
from .state.encoding import Encoder
from .storage.finder import Found
from .storage.parts import Head, RescueError
from .storage.wards import Ward
from .storage.writer import SMALL_BYTES

GUESSED_BYTES_PER_S = 6e9  # until the cost has been measured
GUESSED_S_PER_TENSOR = 2e-5


class Declined(Exception):
    """This boundary can't be saved, but a later one may. Any message is for the user."""


# Lays the state out and returns its tree, or raises if it must not be saved.
Capture = Callable[[Encoder], bytes]


class Session:
    """It is the Taker of its own schedule."""

    def __init__(self, host: Host, capture: Capture, *, resumes: bool) -> None:
        """`resumes` says whether a restart would load these snapshots."""
        self._host = host
        self._capture = capture
        self.resumes = resumes
        self.schedule = Schedule(host, self)
        self._taken = 0
        self.job: job.JobFolder | None = None
        self._ward: Ward | None = None
        self._sizes: dict[str, int] | None = None  # to be reserved
        self._guess_s = 0.0
        self._has_frozen = False
        self._draft: Head | None = None
        self._written: tuple[Head, int] | None = None  # with the progress by then

    def start(
        self, identity: Identity, refusal: str | None, least_step: int, *, is_small: bool
    ) -> Found | None:
        """Meets the other ranks. Returns None if any refuses. Raises RescueError on all ranks."""
        met = job.meet(self._host, identity, refusal, least_step, load=self.resumes)
        if isinstance(met, str):
            self.schedule.refuse(met)
            return None
        self.job, found = met
        peers = self.job.peers
        nodes = self.job.nodes
        if len(nodes) > 1:
            self._ward = Ward(
                peers, self.job.writer, (peers.rank + max(nodes.values())) % peers.size
            )
        self.schedule.start(peers, at_once=peers.decide(is_small, all))
        return found

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """A snapshot's many short-lived objects would set off a collection of the whole heap."""
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        except RescueError as error:
            self.schedule.refuse(str(error))
        except Exception as error:
            interruptions.pass_on(error)
            self.schedule.refuse(f"the state can't be read: {error!r}")
        finally:
            if was_collecting:
                gc.enable()

    def estimate_s(self) -> float:
        """Lays the state out once without copying it, which also shows if it can be saved."""
        encoder = Encoder(lambda _: False)
        with self._reading(), contextlib.suppress(Declined):
            self._capture(encoder)
        size = sum(encoder.sizes.values())
        self._has_frozen = encoder.has_frozen
        if size >= SMALL_BYTES and not encoder.has_frozen:  # frozen tensors are laid out apart
            self._sizes = encoder.sizes
        self._guess_s = size / GUESSED_BYTES_PER_S + len(encoder.table) * GUESSED_S_PER_TENSOR
        return self._guess_s

    def prepare(self) -> bool:
        """Allocates the memory, which takes several times as long as a copy into it."""
        if is_needed := bool(self._sizes and not self.schedule.costs):
            assert self.job and self._sizes
            self.job.writer.reserve(self._sizes)
        return is_needed

    def take(self, place: object, step: int) -> None:
        """Copies the state. Follow it with `commit`, or with nothing if no item follows."""
        assert self.job
        self._draft = None
        schedule = self.schedule
        expected_s = max(schedule.costs, default=10 * self._guess_s)
        # An untrained tensor that changes, as a moving average does, has memory allocated three
        # times: once as frozen, and then once in each of the two slots.
        self._taken += 1
        next_s = self._guess_s if self._has_frozen and self._taken <= 3 else math.inf
        with self._reading():
            try:
                with schedule.taking(is_slow=expected_s > 1, next_s=next_s):
                    self._draft = self._write(self.job, json.dumps(place), step)
            except (Declined, OSError) as error:
                self._decline(self.job, error)

    def _write(self, own: job.JobFolder, place: str, step: int) -> Head:
        if why := self._host.unsound():
            raise Declined(f"{why}; the last snapshot is kept")
        encoder = own.writer.encoder()
        tree = self._capture(encoder)
        if not own.writer.vacate(by_force=self.schedule.is_pressing()):
            raise Declined
        return own.write(encoder, tree, place, step)

    def _decline(self, own: job.JobFolder, error: Exception) -> None:
        interruptions.pass_on(error)
        reason = str(error)
        if isinstance(error, OSError):
            reason = f"can't write to {own.writer.disk} ({error.strerror})"
        if reason:
            self._host.note("failed", own.writer.disk, None, reason)
        self.schedule.report(None)

    def commit(self) -> None:
        head = self._draft
        self._draft = None
        if head is None or self.job is None:
            return
        try:
            self.job.writer.commit(self.job.set_name(self.schedule.number), head)
        except OSError as error:
            self._decline(self.job, error)
            return
        self._written = head, self._host.progress()
        self.schedule.report(head["place"])

    def share(self, number: int, good: bool) -> bool:
        assert self.job
        head = self._written[0] if good and self._written else None
        return self._ward is None or self._ward.exchange(self.job.set_name(number), head)

    def settle(self, whole: bool, keep: bool) -> None:
        written = self._written
        self._written = None
        if self._ward:
            self._ward.settle(whole)
        if whole and written and self.job:
            self.job.writer.note_whole()
            name = self.job.set_name(self.schedule.number)
            self.job.note_whole(name, written[0]["step"], written[1], keep=keep)

    def close(self) -> None:
        self._capture = _gone
        if self.schedule.close() and self.job:
            self.job.writer.close()


def _gone(_encoder: Encoder) -> bytes:
    """Stands in for the capture of a loop that has ended, whose objects must be freed."""
    raise Declined
