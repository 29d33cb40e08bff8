"""Where a run's time went. Pure: every method is told the time."""

from ddpwatch.report.status.schema import Totals


class Goodput:
    """Splits a run's time into training, lost and paused.

    The time since the last progress is pending until the next progress or failure shows which it
    was. RunHistory owns it.
    """

    def __init__(self, now: float) -> None:
        self._started = self._last = now
        self._training_s = self._lost_s = self._paused_s = 0.0
        self._pending_s = self._pending_paused_s = 0.0
        self._paused = self._losing = self._ever_moved = False
        self.redone_s = 0.0  # counted as training when it was done, and lost since
        self.under_way = False  # this attempt has made progress

    def _advance(self, now: float) -> None:
        passed_s = max(0.0, now - self._last)
        self._last += passed_s
        if self._paused:
            self._pending_paused_s += passed_s
        else:
            self._pending_s += passed_s

    def pause(self, now: float, paused: bool) -> None:
        self._advance(now)
        self._paused = paused

    def lose(self) -> None:
        """All the time from the last progress to the next is lost."""
        self._losing = True

    def end_attempt(self, now: float, *, failed: bool) -> None:
        self.pause(now, False)
        self._losing = self._losing or failed
        if not self._losing:
            self._training_s += self._pending_s if self.under_way else 0.0
            self._pending_s = 0.0
        self.under_way = False

    def progress(self, now: float) -> None:
        self._advance(now)
        if self._losing:
            self._lost_s += self._pending_s
        elif self.under_way:
            self._training_s += self._pending_s
        if self._paused and self.under_way and not self._losing:  # a snoozed job may train on
            self._training_s += self._pending_paused_s
        else:
            self._paused_s += self._pending_paused_s
        self._pending_s = self._pending_paused_s = 0.0
        self._losing = False
        self.under_way = True
        self._ever_moved = True

    def totals(self, now: float) -> Totals:
        self._advance(now)
        duration_s = self._last - self._started
        # A step under way counts in the share, but not in training_s, which must never fall.
        provisional_s = self._pending_s if self.under_way and not self._losing else 0.0
        share = (
            max(0.0, self._training_s + provisional_s - self.redone_s) / duration_s
            if duration_s
            else 0.0
        )
        return Totals(
            round(duration_s, 3),
            round(self._training_s, 3),
            round(self._lost_s + self.redone_s + (self._pending_s if self._losing else 0.0), 3),
            round(self._paused_s + self._pending_paused_s, 3),
            round(share, 3) if self._ever_moved else None,
            redone_s=round(self.redone_s, 3),
        )
