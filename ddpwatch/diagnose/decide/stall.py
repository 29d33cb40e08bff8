"""One attempt's stalls: their clock, what has been reported, and what is due."""

from collections.abc import Sequence

from ddpwatch import masking, text
from ddpwatch.diagnose.decide import policy
from ddpwatch.diagnose.decide.policy import Due
from ddpwatch.diagnose.evidence import idle
from ddpwatch.diagnose.verdicts import place
from ddpwatch.model import Event, EventName, RankSample, Tier, Verdict
from ddpwatch.settings import Settings

LONGEST_TICK_S = 1.5


class Clock:
    """Stands still during a pause, and skips time in which ddpwatch itself was suspended."""

    def __init__(self, now: float) -> None:
        self.time = 0.0
        self._last = now
        self._pause: str | None = None

    @property
    def idle(self) -> bool:
        """Says whether it stands still because the job waits for work."""
        return self._pause in idle.PAUSES.values()

    def advance(self, now: float) -> None:
        if self._pause is None:
            self.time += min(now - self._last, LONGEST_TICK_S)
        self._last = now

    def set_pause(self, reason: str | None) -> Event | None:
        before = None if self.idle else self._pause
        self._pause = reason
        reason = None if self.idle else reason
        if reason and not before:
            message = f"paused: {reason}; the clocks stand still"
            return Event(EventName.JOB_PAUSED, message, {"reason": reason})
        if before and not reason:
            return Event(EventName.JOB_RESUMED, "the pause is over", {"reason": before})
        return None


def _doubt(verdict: Verdict) -> object:
    waiting = (site.where for site in verdict.sites if site.waiting or verdict.suspects)
    return frozenset(map(place, waiting)) if verdict.doubted else None


class Stall:
    """Told each tick's verdict, it says what is due, and each report only once in a stall."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._key: object = None
        self._since = self._retry_at = self._stalled_s = 0.0
        self._said: set[tuple[Due, Tier]] = set()
        self._warned = False
        self._doubts: set[object] = (
            set()
        )  # where unproved deadlocks have been reported, in any stall

    def clear(self, verdict: Verdict | None, stalled: bool) -> Event | None:
        """If progress has resumed, forgets the stall. Returns an event if it was reported."""
        lasted_s = self._stalled_s
        said = self._said
        if stalled and (verdict is None or verdict.stalled_s >= min(2.0, lasted_s)):
            self._stalled_s = verdict.stalled_s if verdict else lasted_s
            return None
        self._key = None
        self._stalled_s = 0.0
        self._said = set()
        self._warned = self._warned and stalled
        if not said:
            return None
        message = f"progress has resumed after {text.duration(lasted_s)}"
        return Event(EventName.STALL_CLEARED, message, {"stalled_s": lasted_s})

    def due(self, now: float, verdict: Verdict | None, ranks: Sequence[RankSample]) -> Due:
        """Returns what is due and has not been done yet."""
        # A proof must stand on counters that have not moved.
        named = {*verdict.culprits, *verdict.suspects} if verdict else set()
        counters = [(rank.steps, rank.collectives) for rank in ranks if rank.rank in named]
        key = verdict and (
            verdict.tier,
            verdict.cause,
            verdict.culprits,
            verdict.suspects,
            counters,
        )
        if key != self._key:
            self._key = key
            self._since = now
        if verdict is None or now < self._retry_at:
            return Due.NOTHING
        # A pattern that recurs in every step is reported at once only the first time.
        held_s = 0.0 if _doubt(verdict) in self._doubts else now - self._since
        due = policy.due(verdict, ranks, self._settings, held_s)
        if due < Due.END and any(said > due for said, _ in self._said):
            return Due.NOTHING
        return Due.NOTHING if (due, verdict.tier) in self._said else due

    def done(self, due: Due, verdict: Verdict) -> None:
        self._said.add((due, verdict.tier))
        self._doubts |= {_doubt(verdict)} - {None}

    @property
    def reported(self) -> bool:
        return bool(self._said)

    def postpone(self, now: float) -> None:
        """Nothing is due for a while, since the full evidence did not confirm the verdict."""
        self._retry_at = now + 5

    def timeout_warning(self, verdict: Verdict | None) -> Event | None:
        if self._warned or verdict is None or not policy.timeout_is_near(verdict):
            return None
        self._warned = True
        message = (
            f"{verdict.summary}. In {text.duration(max(0.0, verdict.timeout_left_s or 0))} torch's"
            f" own timeout of {text.duration(verdict.timeout_s or 0)} will end the job; raise it"
            " with `timeout=` in init_process_group or new_group"
        )
        return Event(
            EventName.TIMEOUT_NEAR, masking.redact(message), {"timeout_s": verdict.timeout_s}
        )
