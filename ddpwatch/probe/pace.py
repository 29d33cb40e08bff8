"""How often a rank reports: once a second while it moves as usual, and at once when it does not."""

from __future__ import annotations

STEADY_PERIOD_S = 0.9
UNSTEADY_S = 0.6  # at least, so that the watchdog's next tick sees it


class Pace:
    """Used under the probe's lock. The watchdog says how long a pause in progress is usual."""

    def __init__(self, now: float) -> None:
        self.progress_at = self._unusual_at = self._sent_at = now
        self.steady = False  # as of the last heartbeat
        self._steps = 0
        self._collectives: int | None = None
        self._polled = True

    def has_stepped(self, steps: int) -> bool:
        return steps != self._steps

    def note(self, now: float, steps: int, collectives: int | None, *, polled: bool) -> None:
        """A sample that saw a step may skip the poll. The next one then finds old collectives."""
        if steps != self._steps or (self._polled and collectives != self._collectives):
            self.progress_at = now
        self._steps = steps
        self._collectives = collectives
        self._polled = polled

    def is_usual(self, now: float, waiting_s: float | None, usual_s: float) -> bool:
        return max(now - self.progress_at, waiting_s or 0) < usual_s

    def is_due(self, now: float) -> bool:
        return not self.steady or now - self._sent_at >= STEADY_PERIOD_S

    def sent(self, now: float, *, usual: bool) -> None:
        self._sent_at = now
        if not usual:
            self._unusual_at = now
        self.steady = now - self._unusual_at >= UNSTEADY_S
